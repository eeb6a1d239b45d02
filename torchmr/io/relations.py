"""The options that say how a table's studies or traits relate, in a form that JSON holds."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from torchmr.data.batch import Batch
from torchmr.data.grouped import GroupedPairs
from torchmr.data.options import between
from torchmr.data.pairs import Pairs
from torchmr.data.ragged import VariantRows
from torchmr.data.table import Table
from torchmr.data.traits import Traits
from torchmr.io.tables import read_correlations

ALLOWED: dict[type, tuple[str, ...]] = {
    Pairs: ("rho", "p_selection"),
    GroupedPairs: ("proportion", "noise_corr"),
    Traits: ("traits", "stages", "noise_corr"),
}


def make_relations(
    kind: type[Batch],
    proportion: Mapping[str, float] | None = None,
    traits: Sequence[str] | None = None,
    stages: Sequence[float] | None = None,
    noise_corr: Any = None,
    rho: float | None = None,
    p_selection: float | None = None,
) -> dict[str, Any]:
    options = {"proportion": proportion, "traits": traits, "stages": stages, "noise_corr": noise_corr, "rho": rho}
    options |= {"p_selection": p_selection}
    given = {option: value for option, value in options.items() if value is not None}
    for option in (option for option in given if option not in ALLOWED.get(kind, ())):
        advice = " For several studies, give --noise-corr." * (option == "rho")
        raise ValueError(f"--{option.replace('_', '-')} does not apply to a method that takes {kind.__name__}.{advice}")
    if isinstance(noise_corr, str | Path):
        given["noise_corr"] = read_correlations(Path(noise_corr))
    plain: dict[str, Any] = {
        "proportion": lambda shares: {str(name): float(share) for name, share in shares.items()},
        "traits": list,
        "p_selection": lambda value: between("p_selection", value, 1e-300, 1, ends=True),
        "rho": lambda value: between("rho", value, -1, 1),
        "stages": lambda values: list(map(float, values)),
        "noise_corr": lambda matrix: pd.DataFrame(matrix).to_dict("split"),
    }
    return {option: plain[option](value) for option, value in given.items()}


def build(kind: type[Batch], relations: Mapping[str, Any], source: Table | VariantRows) -> Batch:
    """A batch from a user's table, or from rows that are already checked."""
    options = {"names" if option == "traits" else option: value for option, value in relations.items()}
    if "noise_corr" in options:
        options["noise_corr"] = pd.DataFrame(**options["noise_corr"])
    return kind.from_table(source, **options) if isinstance(source, Table) else kind.from_rows(source, **options)
