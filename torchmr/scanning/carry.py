"""Rows that an earlier run of the folder has already fitted, under this run's numbers."""

from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from torchmr.io.folder import RESULTS, VARIANTS
from torchmr.io.pieces import plain
from torchmr.scanning.runs import Run
from torchmr.scanning.store import Store


class PairIndex:
    """Which row groups of some files hold which pairs."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.groups = []
        for file in files:
            metadata = pq.read_metadata(file)
            column = metadata.schema.names.index("pair")
            for number in range(metadata.num_row_groups):
                if metadata.row_group(number).num_rows:
                    known = metadata.row_group(number).column(column).statistics
                    self.groups.append((file, number, known.min, known.max))

    def rows(self, old: np.ndarray, new: np.ndarray) -> list[pa.Table]:
        """The rows of the ascending pairs `old`, as the pairs `new`."""
        tables = []
        for file, number, first, last in self.groups:
            if np.searchsorted(old, first) < np.searchsorted(old, last, side="right"):
                with pq.ParquetFile(file) as opened:
                    table = opened.read_row_group(number)
                table = plain(table.filter(np.isin(table["pair"].to_numpy(), old)))
                numbers = new[np.searchsorted(old, table["pair"].to_numpy())]
                tables.append(table.set_column(table.column_names.index("pair"), "pair", pa.array(numbers)))
        return tables


class Fitted:
    """One tier of an earlier run."""

    def __init__(self, run: Run, tier: str, labels: Collection[str]) -> None:
        self.run, self.tier, self.labels = run, tier, pa.array(list(labels), pa.string())
        store = Store(run.path, run.settings)
        self.results = PairIndex([run.path / RESULTS] if run.published else sorted(store.work.glob(f"{tier}-*")))

    @cached_property
    def variants(self) -> PairIndex:
        return PairIndex(sorted((self.run.path / VARIANTS).glob(f"{self.run.settings['id']}-{self.tier}-*")))

    def take(self, old: np.ndarray, new: np.ndarray) -> tuple[list[pa.Table], list[pa.Table], np.ndarray]:
        """The results and per-variant output of those pairs that it has, and which those are. -1 is no pair."""
        order = np.argsort(old)[np.count_nonzero(old < 0) :]
        old, new = old[order], new[order]
        tables = [table.filter(pc.is_in(table["method"], self.labels)) for table in self.results.rows(old, new)]
        if self.run.published:  # its table has the other tier's columns too, and the adjusted p-values
            tables = [table.select(self.run.summary["columns"][self.tier]) for table in tables]
        tables = [table for table in tables if len(table)]
        found = np.isin(new, np.concatenate([new[:0], *(table["pair"].to_numpy() for table in tables)]))
        return tables, self.variants.rows(old[found], new[found]), new[found]
