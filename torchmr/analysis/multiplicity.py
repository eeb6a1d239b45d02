"""Corrections for a whole scan's tests, and which pairs go on to the second tier."""

import numpy as np
import pandas as pd
from scipy import special


def adjusted(pvalues: np.ndarray, tests: float | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Benjamini-Hochberg and Bonferroni p-values. A missing p is no test. Further `tests` count as p = 1."""
    order = np.argsort(pvalues)[: np.count_nonzero(~np.isnan(pvalues))]
    count, false_discovery = max(tests or 0, len(order)), np.full(len(pvalues), np.nan)
    steps = pvalues[order] * count / np.arange(1, len(order) + 1)
    false_discovery[order] = np.minimum.accumulate(steps[::-1])[::-1].clip(max=1)
    return false_discovery, (pvalues * count).clip(max=1)


def passing(pvalues: np.ndarray, p: float | None, fdr: float | None) -> np.ndarray:
    return (pvalues <= (p or 1)) & (adjusted(pvalues)[0] <= (fdr or 1))


def lenient_p(rows: pd.DataFrame) -> np.ndarray:
    """For choosing the genes to colocalise. With two or three instruments, t can hide an overwhelming association."""
    return np.fmin(rows["pvalue"].to_numpy(), 2 * special.ndtr(-(rows["estimate"] / rows["se"]).abs().to_numpy()))
