"""Names along the batch or variant axes, kept as codes so that a large grid repeats no strings."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd


@dataclass(frozen=True)
class Labels:
    codes: np.ndarray  # broadcasts against what it labels; -1 is no name
    names: pd.Index

    @classmethod
    def of(cls, values: Any) -> "Labels":
        if isinstance(values, Labels):
            return values
        array = np.asarray(values, dtype=object)
        codes, names = pd.factorize(array.ravel())
        return cls(codes.reshape(array.shape), pd.Index(pd.Series(list(names))))

    @classmethod
    def numbered(cls, shape: tuple[int, ...]) -> "Labels":
        """Positions, for data that came without names."""
        size = int(np.prod(shape))
        return cls(np.arange(size).reshape(shape), pd.RangeIndex(size))

    def flat(self, shape: tuple[int, ...]) -> np.ndarray:
        return np.broadcast_to(self.codes, shape).ravel()

    def text(self, codes: np.ndarray) -> pd.Index:
        if (codes < 0).any():
            return self.names.astype(str).take(codes, fill_value=np.nan)
        return self.names.take(codes)
