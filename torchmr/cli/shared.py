"""What the commands share: `--set`, notes, and safe destinations."""

import inspect
import json
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

Settings = Annotated[tuple[str, ...], Parameter(name="--set", negative=(), json_list=False)]
Several = Annotated[tuple[str, ...], Parameter(negative=(), consume_multiple=True, json_list=False)]
Switch = Annotated[bool, Parameter(negative=())]


class Failed(Exception):
    """The command finished, but some of its inputs could not be used."""


def note(text: str) -> None:
    from torchmr.data.summary import printable

    print(printable(text), file=sys.stderr)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def configured(methods: str, settings: Iterable[str]) -> list[Any]:
    """Modules from `--method` and `--set`."""
    from torchmr.methods.registry import method_class

    classes = {cls.name: cls for cls in map(method_class, filter(str.strip, methods.split(",")))}
    return [classes[name](**options) for name, options in distribute(settings, classes).items()]


def layout(
    proportion: Sequence[str], traits: str | None, stages: str | None, noise_corr: Path | None
) -> dict[str, Any]:
    """The options that say how several studies or traits relate."""
    return {
        "proportion": _shares(proportion) or None,
        "traits": traits and [name.strip() for name in traits.split(",")],
        "stages": [_number("--stages", stage) for stage in stages.split(",")] if stages else None,
        "noise_corr": noise_corr,
    }


def _shares(settings: Sequence[str]) -> dict[str, float]:
    shares = {}
    for setting in ",".join(settings).split(",") if settings else ():
        name, equals, share = setting.partition("=")
        if not equals or name.strip() in shares:
            raise ValueError(f"Cannot use --proportion {setting}. Write NAME=SHARE once for each study, as in men=1.")
        shares[name.strip()] = _number("--proportion", share)
    return shares


def _number(flag: str, text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"{flag} needs numbers, not {text!r}.") from None


def distribute(
    settings: Iterable[str], targets: Mapping[str, Callable[..., Any]], reserved: Iterable[str] = ()
) -> dict[str, dict[str, Any]]:
    """Give each `[target.]option=value` to the target it names, or to all that have the option."""
    known = {name: [p for p in inspect.signature(f).parameters if p not in reserved] for name, f in targets.items()}
    options: dict[str, dict[str, Any]] = {name: {} for name in targets}
    for setting in settings:
        key, equals, text = setting.partition("=")
        target, _, option = key.strip().lower().replace("-", "_").rpartition(".")
        takers = [name for name in targets if option in known[name] and target in ("", name)]
        if not (equals and takers):
            offered = "; ".join(f"{name}: {', '.join(names) or 'none'}" for name, names in known.items())
            raise ValueError(f"Cannot use --set {setting}. Write OPTION=VALUE, with an option of {offered}.")
        for name in takers:
            options[name][option] = _value(text.strip())
    return options


def _value(text: str) -> Any:
    if "," in text:
        return [_value(part.strip()) for part in text.split(",")]
    for parse in (int, float, lambda word: json.loads(word.lower().replace("none", "null"))):
        try:
            return parse(text)
        except ValueError:
            continue
    return text


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | None], overwrite: bool) -> None:
    from torchmr.data.export import check_destination

    taken = [path.resolve() for path in inputs if path is not None]
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise ValueError(f"Cannot write {path}: the command already uses that file. Choose another name.")
        check_destination(path, overwrite)
        taken.append(path.resolve())
