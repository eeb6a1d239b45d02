"""Read a table as the kind of data that the chosen methods take."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torchmr.cli.shared import counted, note
from torchmr.data.batch import Batch
from torchmr.data.correlation import read_correlations
from torchmr.data.grouped import GroupedPairs
from torchmr.data.table import Table
from torchmr.data.traits import Traits
from torchmr.methods.base import Method
from torchmr.methods.registry import data_kind


def reader(
    models: Sequence[Method], proportion: Sequence[str], traits: str | None, stages: str | None, noise_corr: Path | None
) -> Callable[[Path, Batch | None], Batch]:
    """A function that reads a table, or one laid out like data already read, and notes what it leaves out."""
    kind = data_kind(models)
    flags = {"--proportion": proportion, "--traits": traits, "--stages": stages, "--noise-corr": noise_corr}
    allowed: dict[Any, tuple[str, ...]] = {
        GroupedPairs: ("--proportion", "--noise-corr"),
        Traits: ("--traits", "--stages", "--noise-corr"),
    }
    for flag, value in flags.items():
        if value and flag not in allowed.get(kind, ()):
            raise ValueError(f"{flag} does not apply to --method {','.join(model.name for model in models)}.")
    options = {
        "proportion": _shares(proportion),
        "names": traits and [name.strip() for name in traits.split(",")],
        "stages": stages and [_number("--stages", stage) for stage in stages.split(",")],
    }
    given: dict[str, Any] = {name: value for name, value in options.items() if value}
    if noise_corr is not None:
        given["noise_corr"] = read_correlations(noise_corr)

    def read(path: Path, like: Batch | None) -> Batch:
        table = Table.read(path)
        data = kind.from_table(table, **given) if like is None else like.like(table)
        for reason, count in data.rows.reasons.items() if data.rows else ():
            note(f"{path}: left out {counted(count, 'row')}: {reason}.")
        if like is None and isinstance(data, Traits):
            pairs = zip(data.names, data.stages, strict=True)
            note(f"Stages: {', '.join(f'{name} {stage:g}' for name, stage in pairs)}.")
        return data

    return read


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
