"""What clumping and harmonising share: checked GWAS tables, repeated records, and finding a variant elsewhere."""

import functools
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from torchmr.data.table import TableError
from torchmr.gwas.alleles import Record, match
from torchmr.gwas.values import COLUMNS, chromosomes

LEAST_OPPOSITE, MOST_OPPOSITE = 3, 0.25  # variants whose frequencies contradict their letters: a count and a share
LEAST_OVERLAP, OVERLAP_FROM = 0.1, 10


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


def records(gwas: pd.DataFrame, frequencies: bool = True) -> list[Record]:
    effect, other = (gwas[column].fillna("").tolist() for column in ("effect_allele", "other_allele"))
    return list(map(Record, effect, other, (gwas["eaf"] * (1 if frequencies else np.nan)).tolist()))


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
    mark(table, table.index.isin(copies.index[copies]), "a copy of another record")
    mark(table, table.index.isin(conflicts.index[conflicts]), "its records disagree")


def candidates(first: pd.DataFrame, second: pd.DataFrame, names: str | None, by: str = "auto") -> pd.DataFrame:
    """Rows (`left`, `right`) that may be one variant: by id, or else by position if the builds can be trusted.

    With the tables' `names`, builds that seem to differ are an error where ids are not enough.
    """
    columns = ["snp", "chrom", "pos"]
    left = first[columns].assign(left=np.arange(len(first)))
    near = second["snp"].isin(first["snp"].dropna()) | second["pos"].isin(first["pos"].dropna())
    right = second.loc[near, columns].assign(right=np.flatnonzero(near))
    by_id = left.dropna(subset="snp").merge(right, on="snp")
    shared = by_id[by_id["snp"].str.startswith("rs")].dropna(subset=["pos_x", "pos_y"])
    builds_differ = len(shared) > 0 and (shared["pos_x"] != shared["pos_y"]).mean() > 0.5
    rest = left if by == "position" else left[~left["left"].isin(by_id["left"])]
    if by == "id" or (by == "auto" and rest.empty):
        return by_id[["left", "right"]]
    needed = by == "position" or not (rest["snp"].str.startswith("rs").all() and len(shared))
    by_place = rest.dropna(subset=["chrom", "pos"]).merge(right, on=["chrom", "pos"])
    found = pd.concat([by_place] if by == "position" else [by_id] if builds_differ else [by_id, by_place])
    sparse = not len(shared) and len(first) >= OVERLAP_FROM and found["left"].nunique() < LEAST_OVERLAP * len(first)
    if names and ((builds_differ and needed) or sparse):
        evidence = "their shared rsIDs have different positions" if builds_differ else "few of the variants are in both"
        raise ValueError(
            f"{names} seem to be on different genome builds, or to cover different variants: {evidence}. Give them "
            "rsIDs, or lift one over."
        )
    return found[["left", "right"]]


@functools.lru_cache(maxsize=4096)
def _sign_of_letters(*alleles: str) -> int:
    """The sign where the letters alone settle it, or 0."""
    first, second = Record(alleles[0], alleles[1], np.nan), Record(alleles[2], alleles[3], np.nan)
    return match(first, second, "drop").sign if first.single_base and second.single_base else 0


def frequencies_inverted(pairs: Iterable[tuple[Record, Record]]) -> bool:
    """Whether frequencies contradict the letters too often, as when one is of the other allele or of the minor one."""
    offsets = [
        (first.frequency - 0.5, _sign_of_letters(*first[:2], *second[:2]) * (second.frequency - 0.5))
        for first, second in pairs
    ]
    opposite = [a * b < 0 for a, b in offsets if abs(a) > 0.1 and abs(b) > 0.1]
    return sum(opposite) >= LEAST_OPPOSITE and sum(opposite) > MOST_OPPOSITE * len(opposite)
