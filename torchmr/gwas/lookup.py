"""Finding one table's variants in another, by id or by position."""

import zlib
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from torchmr.gwas.alleles import Records
from torchmr.io.gwas.values import rs_numbers

LEAST_OVERLAP, OVERLAP_FROM = 0.1, 10
MISSING = -1


class Index:
    """Whole-number keys in order, without the missing ones."""

    def __init__(self, keys: np.ndarray) -> None:
        present = np.flatnonzero(keys != MISSING)
        self.keys, self.rows = keys, present[np.argsort(keys[present])]
        self.ordered = keys[self.rows]

    def join(self, other: "Index") -> tuple[np.ndarray, np.ndarray]:
        """Every two rows with the same key."""
        low = np.searchsorted(other.ordered, self.ordered)
        counts = np.searchsorted(other.ordered, self.ordered, side="right") - low
        places = np.repeat(low - counts.cumsum() + counts, counts) + np.arange(counts.sum())
        return np.repeat(self.rows, counts), other.rows[places]


class IndexedGwas:
    """A GWAS table in the forms that matching needs, each worked out once. Each `trait` is a group of its own."""

    def __init__(self, table: pd.DataFrame) -> None:
        self.table = table

    def __len__(self) -> int:
        return len(self.table)

    @cached_property
    def ids(self) -> Index:
        """An rsID's number, or a negative 62-bit hash of any other id."""
        snp = self.table["snp"]
        keys = rs_numbers(pa.array(snp, pa.large_string())).fill_null(MISSING).to_numpy(zero_copy_only=False).copy()
        others = np.flatnonzero((keys < 0) & snp.notna().to_numpy())
        if len(others):
            hashes = pd.util.hash_array(snp.iloc[others].to_numpy(object), categorize=False)
            keys[others] = -2 - (hashes >> 2).astype(np.int64)
        return Index(keys)

    @cached_property
    def pos(self) -> np.ndarray:
        return self.table["pos"].to_numpy(np.int64, na_value=MISSING)

    @cached_property
    def places(self) -> Index:
        codes, names = pd.factorize(self.table["chrom"])
        chrom = np.array([*(zlib.crc32(name.encode()) >> 1 for name in names), 0], dtype=np.int64)[codes]
        return Index(np.where((codes < 0) | (self.pos < 0), MISSING, (chrom << 32) + self.pos))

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
        return {
            group: f"{names} seem to be on different genome builds, or to cover different variants: "
            + ("their shared rsIDs have different positions" if moved else "few of the variants are in both")
            + ". Give them rsIDs, or lift one over."
            for group in np.flatnonzero(self.other_build | self.sparse).tolist()
            for moved in [self.other_build[group]]
        }


def refuse(troubles: dict[int, str]) -> None:
    if troubles:
        raise ValueError(next(iter(troubles.values())))


def candidates(first: IndexedGwas, second: IndexedGwas, by: str = "auto") -> Candidates:
    """By id, or else by position if the builds can be trusted."""
    left, right = first.ids.join(second.ids)
    rest = np.ones(len(first), dtype=bool)
    rest[left] = by == "position"
    if by == "id" or not rest.any():
        return Candidates(left, right, first.sizes < 0, first.sizes < 0)
    named, ours, theirs = first.ids.keys >= 0, first.pos[left], second.pos[right]
    placed = named[left] & (ours >= 0) & (theirs >= 0)
    shared = first.count(left[placed])
    differ = 2 * first.count(left[placed & (ours != theirs)]) > shared
    needed = (first.count(rest & ~named) > 0) | (by == "position")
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
