"""Which rows of a GWAS to keep while it is read."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from torchmr.gwas.lookup import rs_numbers


@dataclass(frozen=True, eq=False)
class Wanted:
    """Rows with a small enough p, which also have one of the ids or positions if any are given."""

    p: float | None = None
    snps: pa.Array | None = None
    positions: np.ndarray | None = None
    either: bool = False  # one of the two conditions is enough

    @classmethod
    def of(cls, p: float | None, snps: Any, positions: Any, either: bool = False) -> "Wanted":
        ids = None if snps is None else pc.unique(pa.array(snps, pa.large_string())).drop_null()
        return cls(p, ids, None if positions is None else np.unique(np.asarray(positions, dtype=np.int64)), either)

    @classmethod
    def rows_of(cls, table: pd.DataFrame, or_p: float | None = None) -> "Wanted":
        return cls.of(or_p, table["snp"], table["pos"].dropna(), or_p is not None)

    @property
    def listed(self) -> bool:
        return self.snps is not None or self.positions is not None

    @cached_property
    def ids(self) -> tuple[np.ndarray, pa.Array]:
        """The rsIDs' numbers, and the other ids."""
        snps = pa.array([], pa.large_string()) if self.snps is None else self.snps
        numbers = rs_numbers(snps).to_numpy()
        return numbers[numbers >= 0], snps.filter(numbers < 0)

    def keeps(self, column: Callable[[str], pa.ChunkedArray], rows: int) -> np.ndarray:
        """Which rows of a standard table are wanted. It asks only for the columns that it needs, and for "rs"."""
        strong, listed = np.ones(rows, dtype=bool), np.full(rows, not self.listed)
        if self.p is not None:
            strong = column("neg_log10_p").to_numpy() >= -np.log10(self.p)
        for name, values in zip(("rs", "snp", "pos"), (*self.ids, self.positions), strict=True) if self.listed else ():
            if values is not None and len(values):
                cells = column(name)
                listed |= pc.is_in(cells, pa.array(values).cast(cells.type)).to_numpy()
        return strong | listed if self.either else strong & listed

    def select(self, gwas: pd.DataFrame) -> pd.DataFrame:
        def column(name: str) -> pa.ChunkedArray:
            return pa.chunked_array(rs_numbers(column("snp")) if name == "rs" else pa.array(gwas[name]))

        return gwas if self.p is None and not self.listed else gwas[self.keeps(column, len(gwas))]
