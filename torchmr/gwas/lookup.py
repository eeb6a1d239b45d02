"""Finding one table's variants in another, by id or by position."""

from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd
import pyarrow as pa

from torchmr.gwas.alleles import Records
from torchmr.io.gwas.values import NO_PLACE, each_other_id, place_keys, rs_numbers

LEAST_OVERLAP, OVERLAP_FROM = 0.1, 10
MISSING = NO_PLACE


class Index(NamedTuple):
    """Each row's whole-number key, and all keys in order with their rows. A row may have several, or none."""

    keys: np.ndarray
    rows: np.ndarray
    ordered: np.ndarray

    @classmethod
    def of(cls, keys: np.ndarray, further: tuple[np.ndarray, ...] | None = None) -> "Index":
        """`further` gives more keys, after their rows."""
        every = keys if further is None else np.concatenate([keys, further[1]])
        order = np.argsort(every)
        ordered = every[order]
        low, high = np.searchsorted(ordered, [MISSING, MISSING + 1])
        if high > low:
            order, ordered = (np.delete(each, slice(low, high)) for each in (order, ordered))
        if further is not None:
            order[order >= len(keys)] = further[0][order[order >= len(keys)] - len(keys)]
        return cls(keys, order, ordered)

    def join(self, other: "Index") -> tuple[np.ndarray, np.ndarray]:
        """Every two rows with the same key."""
        low = np.searchsorted(other.ordered, self.ordered)
        counts = np.searchsorted(other.ordered, self.ordered, side="right") - low
        places = np.repeat(low - counts.cumsum() + counts, counts) + np.arange(counts.sum())
        return np.repeat(self.rows, counts), other.rows[places]


def id_keys(ids: pa.Array) -> np.ndarray:
    """An rsID's number, or a negative 62-bit hash of any other id."""
    keys = rs_numbers(ids).fill_null(MISSING).to_numpy(zero_copy_only=False).copy()
    others = np.flatnonzero((keys < 0) & ids.is_valid().to_numpy(zero_copy_only=False))
    if len(others):
        hashes = pd.util.hash_array(ids.take(others).to_numpy(zero_copy_only=False), categorize=False)
        keys[others] = -2 - (hashes >> 2).astype(np.int64)
    return keys


def other_id_keys(table: pd.DataFrame) -> tuple[np.ndarray, np.ndarray] | None:
    if "other_ids" not in table or table["other_ids"].isna().all():
        return None
    rows, ids = each_other_id(pa.array(table["other_ids"], pa.large_string()))
    return rows, id_keys(ids)


class Searchable(Protocol):
    @property
    def ids(self) -> Index: ...

    @property
    def places(self) -> Index: ...

    @property
    def pos(self) -> np.ndarray: ...


class IndexedGwas:
    """A GWAS table in the forms that matching needs, each worked out once. Each `trait` is a group of its own."""

    def __init__(self, table: pd.DataFrame) -> None:
        self.table = table

    def __len__(self) -> int:
        return len(self.table)

    @cached_property
    def ids(self) -> Index:
        return Index.of(id_keys(pa.array(self.table["snp"], pa.large_string())), other_id_keys(self.table))

    @cached_property
    def pos(self) -> np.ndarray:
        return self.table["pos"].to_numpy(np.int64, na_value=MISSING)

    @cached_property
    def places(self) -> Index:
        return Index.of(place_keys(self.table["chrom"], self.table["pos"]))

    @cached_property
    def records(self) -> Records:
        return Records.of(self.table)

    @cached_property
    def group(self) -> np.ndarray:
        if "trait" not in self.table:
            return np.zeros(len(self), dtype=np.int64)
        return pd.factorize(self.table["trait"], use_na_sentinel=False)[0]

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.group, minlength=1)

    def count(self, rows: np.ndarray) -> np.ndarray:
        """How many of some rows each group has."""
        return np.bincount(self.group[rows], minlength=len(self.sizes))


class Candidates(NamedTuple):
    """Rows of two tables that may be one variant, and the first table's groups that cannot be matched."""

    left: np.ndarray
    right: np.ndarray
    other_build: np.ndarray
    sparse: np.ndarray

    def troubles(self, names: str) -> dict[int, str]:
        advice = "Give the study in the other build a chain file or a table of rsIDs, with its option chain or rsids."
        sparse = f"{names} have few variants in common. One may be incomplete, or they are on different genome builds."
        moved = f"{names} are on different genome builds: their shared rsIDs have different positions."
        return {
            group: f"{moved if self.other_build[group] else sparse} {advice}"
            for group in np.flatnonzero(self.other_build | self.sparse).tolist()
        }


def refuse(troubles: dict[int, str]) -> None:
    if troubles:
        raise ValueError(next(iter(troubles.values())))


def candidates(first: IndexedGwas, second: Searchable, by: str = "auto") -> Candidates:
    """By id, or else by position if the builds can be trusted."""
    left, right = first.ids.join(second.ids)
    if len(first.ids.rows) > np.count_nonzero(first.ids.keys != MISSING):  # two rows may share several ids
        left, right = np.unique([left, right], axis=1)
    rest = np.ones(len(first), dtype=bool)
    rest[left] = by == "position"
    if by == "id" or not rest.any():
        return Candidates(left, right, first.sizes < 0, first.sizes < 0)
    named, ours, theirs = first.ids.keys >= 0, first.pos[left], second.pos[right]
    placed = named[left] & (ours >= 0) & (theirs >= 0)
    shared = first.count(left[placed])
    differ = 2 * first.count(left[placed & (ours != theirs)]) > shared
    # Between builds, ids alone serve a table in which most variants have one.
    needed = (2 * first.count(rest & ~named) > first.sizes) | (by == "position")
    at_left, at_right = first.places.join(second.places)
    kept = rest[at_left] & ~differ[first.group[at_left]]
    if by == "auto":  # two rsIDs are one variant only if others show that the builds agree
        kept &= ~(named[at_left] & (second.ids.keys[at_right] >= 0)) | (shared[first.group[at_left]] > 0)
    by_id = slice(0 if by == "position" else None)
    left, right = np.concatenate([left[by_id], at_left[kept]]), np.concatenate([right[by_id], at_right[kept]])
    found = np.zeros(len(first), dtype=bool)
    found[left] = True
    sparse = (shared == 0) & (first.sizes >= OVERLAP_FROM) & (first.count(found) < LEAST_OVERLAP * first.sizes)
    return Candidates(left, right, differ & needed, sparse)


def best(left: np.ndarray, right: np.ndarray, rank: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """For each of `size` rows, its first candidate of the highest rank or -1, and whether one above rank 0 ties."""
    top, chosen = np.zeros(size, dtype=rank.dtype), np.full(size, np.iinfo(np.int64).max)
    np.maximum.at(top, left, rank)
    leading = rank == top[left]
    np.minimum.at(chosen, left[leading], right[leading])
    count = np.bincount(left[leading], minlength=size)
    return np.where(count > 0, chosen, -1), (count > 1) & (top > 0)
