"""What the commands share: `--set`, notes, and safe destinations."""

import inspect
import json
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

Settings = Annotated[tuple[str, ...], Parameter(name="--set", negative=(), json_list=False)]
Several = Annotated[tuple[str, ...], Parameter(negative=(), consume_multiple=True, json_list=False)]
Listed = Annotated[tuple[str, ...], Parameter(negative=(), json_list=False)]
Switch = Annotated[bool, Parameter(negative=())]
READ_OPTIONS = {"trait": str, "n": float, "case_fraction": float, "scale": str, "chain": str, "rsids": str}


class Failed(Exception):
    """The command finished, but some of its inputs could not be used."""


def note(text: str) -> None:
    from torchmr.data.summary import printable

    print(printable(text), file=sys.stderr)


def listed(entries: Sequence[str]) -> list[str]:
    """The parts of an option whose values are separated by commas."""
    return [part.strip() for entry in entries for part in entry.split(",") if part.strip()]


def configured(methods: Sequence[str], settings: Iterable[str]) -> list[Any]:
    """Modules from `--method` and `--set`."""
    from torchmr.methods.registry import method_class

    classes = {cls.name: cls for cls in map(method_class, listed(methods))}
    return [classes[name](**options) for name, options in distribute(settings, classes).items()]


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
    from torchmr.io.export import check_destination

    taken = [path.resolve() for path in inputs if path is not None]
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise ValueError(f"Cannot write {path}: the command already uses that file. Choose another name.")
        check_destination(path, overwrite)
        taken.append(path.resolve())


def number(flag: str, text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"{flag} needs numbers, not {text!r}.") from None


def named_columns(entries: tuple[str, ...]) -> dict[str, str | None]:
    if any("=" not in entry for entry in entries):
        raise ValueError("Write --column ROLE=NAME, or ROLE= to take a role away.")
    return {role: name or None for role, _, name in (entry.partition("=") for entry in entries)}


def study_options(studies: Collection[str], columns: Sequence[str], others: Sequence[str]) -> dict[str, Any]:
    """Each study's reading options, from `--column` and `--read`. One that names no study is for all."""
    options: dict[str, Any] = {name: {"columns": {}} for name in studies}
    for flag, entry in [*(("--column", each) for each in columns), *(("--read", each) for each in others)]:
        key, equals, value = entry.partition("=")
        study, _, option = key.rpartition(".")
        if not equals or study not in ("", *studies) or (flag == "--read" and option not in READ_OPTIONS):
            raise ValueError(
                f"Cannot use {flag} {entry}. Write STUDY.OPTION=VALUE; the studies are {', '.join(studies)}."
            )
        for name in [study] if study else studies:
            if flag == "--column":
                options[name]["columns"][option] = value or None
            else:
                options[name][option] = number(flag, value) if READ_OPTIONS[option] is float else value
    return options


def named_options(columns: Sequence[str], others: Sequence[str]) -> dict[str, Any]:
    """As `study_options`, where the studies are not yet known: the two sides, and any that are named."""
    named = (entry.partition("=")[0].rpartition(".")[0] for entry in (*columns, *others))
    options = study_options(dict.fromkeys(["exposure", "outcome", *filter(None, named)]), columns, others)
    return {study: own for study, own in options.items() if own != {"columns": {}}}
