"""Corrections for a whole scan's tests, and which pairs go on to the second tier."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.parquet as pq

from torchmr.data.result import on_outcome


def adjusted(pvalues: np.ndarray, tests: float | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Benjamini-Hochberg and Bonferroni p-values. A missing p is no test. Further `tests` count as p = 1."""
    order = np.argsort(pvalues)[: np.count_nonzero(~np.isnan(pvalues))]
    count, false_discovery = max(tests or 0, len(order)), np.full(len(pvalues), np.nan)
    steps = pvalues[order] * count / np.arange(1, len(order) + 1)
    false_discovery[order] = np.minimum.accumulate(steps[::-1])[::-1].clip(max=1)
    return false_discovery, (pvalues * count).clip(max=1)


def followed(files: Sequence[Path], p: float | None, fdr: float | None) -> tuple[pd.DataFrame, dict[str, Any]]:
    """The pairs whose main term under the first method passes, and how many had a test."""
    parts = []
    for file in files:
        table = pq.read_table(file, columns=["pair", "method", "term", "outcome", "pvalue"]).to_pandas()
        main = on_outcome(table, table["pair"])
        main &= (table["method"] == table["method"][0]) & (table["term"] == table["term"][0])
        parts.append(table.loc[main, ["pair", "pvalue"]].dropna())
    tests = pd.concat(parts)
    pvalues = tests["pvalue"].to_numpy()
    passing = (pvalues <= (p or 1)) & (adjusted(pvalues)[0] <= (fdr or 1))
    return pd.DataFrame({"pair": tests["pair"][passing].unique()}), {"tested": tests["pair"].nunique()}
