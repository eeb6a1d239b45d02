"""What clumping and harmonising share: checked GWAS tables, and repeated records."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from torchmr.data.table import TableError
from torchmr.io.gwas.values import COLUMNS, chromosomes

NUMBERS = ("beta", "se", "eaf", "neg_log10_p", "n")
COPY = "a copy of another record"


def completed(gwas: pd.DataFrame, name: str, needed: Sequence[str]) -> pd.DataFrame:
    """A table with every standard column, in plain types, and a fresh index."""
    if not isinstance(gwas, pd.DataFrame):
        raise TypeError(f"{name} must be a DataFrame from read_gwas, not {type(gwas).__name__}.")
    absent = [column for column in needed if column not in gwas]
    if absent or not ("snp" in gwas or {"chrom", "pos"} <= set(gwas.columns)):
        raise TableError(f"{name} has no column {', '.join(absent or ['snp'])}. Use read_gwas, or its column names.")
    own = dict(pd.DataFrame(gwas).reset_index(drop=True).items())  # without attrs, which pandas copies at every step
    for column in (*COLUMNS, "dropped"):
        kind: Any = "Int64" if column == "pos" else "float64" if column in NUMBERS else "string"
        if column not in own:
            own[column] = pd.Series(np.nan, range(len(gwas)), kind)
        elif own[column].dtype != kind or getattr(own[column].dtype, "na_value", pd.NA) is not pd.NA:
            own[column] = own[column].astype(kind)
    for column in ("effect_allele", "other_allele"):
        own[column] = pd.Series(pc.utf8_upper(pc.utf8_trim_whitespace(pa.array(own[column]))), dtype="string")
    own["chrom"] = chromosomes(own["chrom"])
    frequency = own["eaf"].to_numpy()
    for column, wrong in (
        ("eaf", (frequency < 0) | (frequency > 1)),
        *((name, (own[name].array == "").to_numpy(bool, na_value=False)) for name in ("snp", "dropped")),
    ):
        own[column] = own[column].mask(wrong) if wrong.any() else own[column]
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
