"""What clumping and harmonising share: checked GWAS tables, and repeated records."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from torchmr.data.table import TableError
from torchmr.gwas.values import COLUMNS, chromosomes

COPY = "a copy of another record"


def completed(gwas: pd.DataFrame, name: str, needed: Sequence[str]) -> pd.DataFrame:
    """A table with every standard column, in plain types, and a fresh index."""
    if not isinstance(gwas, pd.DataFrame):
        raise TypeError(f"{name} must be a DataFrame from read_gwas, not {type(gwas).__name__}.")
    absent = [column for column in needed if column not in gwas]
    if absent or not ("snp" in gwas or {"chrom", "pos"} <= set(gwas.columns)):
        raise TableError(f"{name} has no column {', '.join(absent or ['snp'])}. Use read_gwas, or its column names.")
    own = dict(pd.DataFrame(gwas).reset_index(drop=True))  # without attrs, which pandas copies at every step
    blank = pd.Series(np.nan, index=range(len(gwas)))
    own |= {column: own.get(column, blank).astype(float) for column in ("beta", "se", "eaf", "neg_log10_p", "n")}
    own |= {c: own.get(c, blank).astype("string").str.strip().str.upper() for c in ("effect_allele", "other_allele")}
    own |= {"chrom": chromosomes(own.get("chrom", blank)), "pos": own.get("pos", blank).astype("Int64")}
    own |= {column: own.get(column, blank).astype("string").replace({"": pd.NA}) for column in ("snp", "dropped")}
    own["eaf"] = own["eaf"].where(own["eaf"].between(0, 1))
    if own["snp"].isna().any():
        own["snp"] = own["snp"].fillna(own["chrom"] + ":" + own["pos"].astype("string"))
    table = pd.DataFrame({column: own[column] for column in dict.fromkeys([*COLUMNS, *own])})
    table.attrs = dict(gwas.attrs)
    return table


def mark(table: pd.DataFrame, rows: object, reason: str) -> None:
    """Give a reason to the rows that have none yet."""
    chosen = np.asarray(rows, dtype=bool)
    if chosen.any():
        table.loc[chosen & table["dropped"].isna().to_numpy(), "dropped"] = reason


def mark_repeats(table: pd.DataFrame) -> None:
    """An exact copy counts once. Records of one variant that disagree cannot be trusted."""
    key = ["trait", "snp"] if "trait" in table else ["snp"]
    if table["snp"].is_unique or (rows := table[table.duplicated(key, keep=False)]).empty:
        return
    effect, other = rows["effect_allele"].fillna(""), rows["other_allele"].fillna("")
    # The order of an indel's alleles can tell two variants apart.
    turned = (effect > other) & (effect.str.len() == other.str.len())
    rows = rows[[*key, "se"]].assign(
        pair=(effect + "/" + other).mask(turned, other + "/" + effect), beta=rows["beta"].mask(turned, -rows["beta"])
    )
    copies = rows.duplicated()
    conflicts = rows[~copies].duplicated([*key, "pair"], keep=False)
    mark(table, table.index.isin(copies.index[copies]), COPY)
    mark(table, table.index.isin(conflicts.index[conflicts]), "its records disagree")
