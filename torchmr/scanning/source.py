"""Where a scan's instruments come from. Pairs are numbered, and each stored part holds a fixed run of them."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from torchmr.scanning.analysis import Analysis
from torchmr.scanning.folder import INSTRUMENTS, part_name
from torchmr.scanning.store import Piece, Store


class Source:
    """Preparing comes first. Then each part of the instruments is made by itself."""

    store: Store
    preparations = 1
    ld: pd.DataFrame | None = None

    def __init__(self, analysis: Analysis) -> None:
        self.analysis, self.given = analysis, analysis.source

    def files(self) -> list[str]:
        raise NotImplementedError

    def size(self) -> dict[str, int]:
        """`pairs`, `pairs_per_part`, and a pair's `variants` and `background`. It raises if the source is unusable."""
        raise NotImplementedError

    def preview(self) -> pd.DataFrame:
        """Each file's `role`, `name`, `format` and any `problem`, from its first rows."""
        raise NotImplementedError

    def prepare(self, index: int, wait: bool = False) -> Path:
        return self.store.once(self.store.work / part_name(index, "prepared"), lambda: self._prepared(index), wait)

    def part(self, index: int) -> Path:
        return self.store.once(self.store.path / INSTRUMENTS / part_name(index), lambda: self._part(index))

    def describe(self, pairs: np.ndarray) -> pd.DataFrame:
        """Each pair's `exposure`, `outcome` and `outcome_scale`, and any `status` and `reason` that rule it out."""
        raise NotImplementedError

    def rows(self, pairs: np.ndarray) -> np.ndarray:
        """Each pair's stored variants."""
        raise NotImplementedError

    def background(self, pairs: np.ndarray) -> pd.DataFrame | None:
        """Random variants' effects, with their `pair`."""
        raise NotImplementedError

    def _prepared(self, index: int) -> Piece:
        raise NotImplementedError

    def _part(self, index: int) -> Piece:
        raise NotImplementedError


def dropped_counts(table: pd.DataFrame) -> dict[str, Any]:
    counts = table["dropped"].value_counts()
    return {"rows": len(table), "dropped": {str(reason): int(count) for reason, count in counts.items() if count}}
