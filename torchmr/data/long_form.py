"""TwoSampleMR's long table, with a row for each variant and exposure, as one with a column for each exposure."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from torchmr.data.instruments import Instruments
from torchmr.data.table import Table, TableError, canonical


def widened(table: Table, traits: Sequence[str] | None) -> Table:
    """The table itself, unless it has several exposures in its rows and no columns for some of the wanted `traits`."""
    if traits is not None and all(canonical(f"beta_{name}") in table for name in traits):
        return table
    if sorted(map(canonical, table.traits())) != ["exposure", "outcome"]:
        return table
    instruments = Instruments(table, ["exposure", "outcome"])
    rows = instruments.tidy()
    for side in ("exposure", "outcome"):
        names = instruments.labels[side]
        rows[side] = names.names[np.broadcast_to(names.codes, len(instruments.rows.sizes))[rows["pair"]]]
    exposures, rows = rows["exposure"].unique().tolist(), rows[rows["dropped"].isna()]
    if len(exposures) < 2:
        return table
    if "snp" not in rows or rows["snp"].isna().any():
        raise TableError(f"{table.source} has several exposures. To fit them together, name every row's variant.")
    if len({canonical(name) for name in [*exposures, "outcome"]}) <= len(exposures):
        raise TableError(f"{table.source}: exposures that are fitted together need clearly different names.")

    variant = rows.groupby(["outcome", "snp"], sort=False, observed=True).ngroup().to_numpy()
    first = rows[~pd.Index(variant).duplicated()]
    theirs = first["beta_outcome"].to_numpy()[variant]
    # Each exposure may have its own effect allele, and then the outcome's effect is turned too.
    sign = np.where(rows["beta_outcome"].to_numpy() * theirs < 0, -1, 1)
    if "effect_allele" in rows and rows["effect_allele"].notna().all():
        alleles = rows["effect_allele"].astype("str").str.upper().to_numpy()
        turned = alleles != alleles[~pd.Index(variant).duplicated()][variant]
        sign = np.where(theirs == 0, np.where(turned, -1, 1), sign)
    differs = ~np.isclose(sign * rows["beta_outcome"].to_numpy(), theirs, rtol=1e-3, atol=0)
    if differs.any():
        name = rows["snp"].iloc[int(differs.argmax())]
        raise TableError(f"{table.source}: the effect of {name} on the outcome differs between its exposures' rows.")

    wide = {name: first[name].array for name in ("outcome", "snp", "chrom", "pos") if name in first}
    for name in exposures:
        own = (rows["exposure"] == name).to_numpy()
        beta, se = np.full((2, len(first)), np.nan)
        beta[variant[own]], se[variant[own]] = sign[own] * rows["beta_exposure"][own], rows["se_exposure"][own]
        if np.isnan(beta).mean() > 0.2:
            raise TableError(
                f"{table.source} has no effect on {name} for {np.isnan(beta).sum():,} of its {len(first):,} variants, "
                f"such as {first['snp'].iloc[int(np.isnan(beta).argmax())]}. To fit exposures together, look up every "
                "variant in every exposure, as torchmr prepare does."
            )
        wide |= {f"beta_{name}": beta, f"se_{name}": se}
    wide |= {name: first[name].array for name in ("beta_outcome", "se_outcome", "scale_outcome") if name in first}
    result = Table(pd.DataFrame(wide), table.source, lambda row: f"variant {first['snp'].iloc[row]}")
    result.is_standard = True
    return result
