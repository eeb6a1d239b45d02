"""Which rows of a GWAS to keep while it is read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from torchmr.io.gwas.values import each_other_id, rs_numbers


@dataclass(frozen=True, eq=False)
class Wanted:
    """Rows with a small enough p, which also have one of the ids or positions if any are given."""

    p: float | None = None
    snps: pa.Array | None = None
    positions: np.ndarray | None = None
    either: bool = False  # one of the two conditions is enough
    spans: tuple[tuple[int, int], ...] = ()  # further positions, from and to
    first: int = 0  # the file's first rows are wanted too
    most: int | None = None  # more rows than this mean that the file is not a list of instruments

    @classmethod
    def of(cls, p: float | None, snps: Any, positions: Any, **others: Any) -> "Wanted":
        ids = None if snps is None else pc.unique(pa.array(snps, pa.large_string())).drop_null()
        return cls(p, ids, None if positions is None else np.unique(np.asarray(positions, dtype=np.int64)), **others)

    @classmethod
    def rows_of(
        cls,
        tables: Sequence[pd.DataFrame | None],
        or_p: float | None = None,
        spans: tuple[tuple[int, int], ...] = (),
        first: int = 0,
    ) -> "Wanted":
        """The variants of some tables, and those in some spans or with a p up to `or_p`."""
        given = [table[["snp", "pos"]] for table in tables if table is not None]
        for table in tables:
            if table is not None and "other_ids" in table and table["other_ids"].notna().any():
                given.append(pd.DataFrame({"snp": table["other_ids"].dropna().str.split(",").explode()}))
        if not given and not spans:
            return cls(or_p)
        listed = pd.concat(given) if given else pd.DataFrame({"snp": pd.array([], "string"), "pos": []})
        return cls.of(or_p, listed["snp"], listed["pos"].dropna(), either=or_p is not None, spans=spans, first=first)

    @property
    def listed(self) -> bool:
        return self.snps is not None or self.positions is not None

    def within_spans(self, positions: np.ndarray) -> np.ndarray:
        starts, ends = np.sort(np.array(self.spans).reshape(-1, 2), axis=0).T
        return np.searchsorted(starts, positions, side="right") > np.searchsorted(ends, positions)

    def check_count(self, rows: int, source: object) -> None:
        if self.most is not None and rows > self.most:
            raise ValueError(f"{source} has over {self.most:,} rows. Give a reference panel (--ld) to clump it.")

    @cached_property
    def ids(self) -> tuple[np.ndarray, pa.Array]:
        """The rsIDs' numbers, and the other ids."""
        snps = pa.array([], pa.large_string()) if self.snps is None else self.snps
        numbers = rs_numbers(snps).to_numpy()
        return numbers[numbers >= 0], snps.filter(numbers < 0)

    def keeps(self, column: Callable[[str], pa.ChunkedArray], rows: np.ndarray) -> np.ndarray:
        """Which of the file's `rows` are wanted. It asks only for the standard columns that it needs, and for "rs"."""
        strong, listed = np.ones(len(rows), dtype=bool), np.full(len(rows), not self.listed)
        if self.p is not None:
            strong = column("neg_log10_p").to_numpy() >= -np.log10(self.p)
        for name, values in zip(("rs", "snp", "pos"), (*self.ids, self.positions), strict=True) if self.listed else ():
            if values is not None and len(values):
                cells = column(name)
                listed |= pc.is_in(cells, pa.array(values).cast(cells.type)).to_numpy()
        if self.snps is not None and (others := column("other_ids")).null_count < len(others):
            places, ids = each_other_id(others)
            listed[places[pc.is_in(ids, self.snps).to_numpy()]] = True
        if self.spans:
            listed |= self.within_spans(column("pos").to_numpy())
        return (strong | listed if self.either else strong & listed) | (rows < self.first)

    def select(self, gwas: pd.DataFrame, rows: np.ndarray) -> pd.DataFrame:
        def column(name: str) -> pa.ChunkedArray:
            return pa.chunked_array(rs_numbers(column("snp")) if name == "rs" else pa.array(gwas[name]))

        return gwas if self.p is None and not self.listed else gwas[self.keeps(column, rows)]
