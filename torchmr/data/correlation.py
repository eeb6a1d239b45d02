"""Correlation matrices of the studies' errors: checking them, and making them from sample counts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmr.data.columns import overlap_names
from torchmr.data.ragged import VariantRows
from torchmr.data.table import canonical

ROUNDING = 1e-6
LEAST_EIGENVALUE, LEAST_ESTIMATED = 1e-6, 0.01


def check_noise_corr(matrix: Tensor | None) -> None:
    if matrix is None:
        return
    values = matrix.detach().double()
    diagonal = values.diagonal(dim1=-2, dim2=-1)
    if not (((values - values.mT).abs() < ROUNDING).all() and ((diagonal - 1).abs() < ROUNDING).all()):
        raise ValueError("noise_corr must be a correlation matrix: symmetric, without gaps, and 1 on its diagonal.")
    least = torch.linalg.eigvalsh(values)[..., 0]
    if (least < LEAST_EIGENVALUE).any():
        raise ValueError(
            f"noise_corr is not positive definite: its smallest eigenvalue is {float(least.min()):.3g}. Check its "
            "entries. A study made up wholly of the others' samples adds nothing, and must be left out."
        )


def definite(matrix: Tensor) -> Tensor:
    """Estimated correlations, shrunk towards independence as little as makes them positive definite."""
    least = torch.linalg.eigvalsh(matrix)[..., :1, None]
    shrinkage = (LEAST_ESTIMATED - least).clamp(min=0) / (1 - least).clamp(min=LEAST_ESTIMATED)
    return torch.lerp(matrix, torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device), shrinkage)


def overlap_matrices(rows: VariantRows, studies: Sequence[str]) -> tuple[Tensor, Tensor]:
    """Each problem's matrix from a table's columns, and whether it has all of them. If not, it has the identity."""
    sizes, starts = rows.rows.sizes.numpy(), rows.rows.starts.numpy()
    matrices = np.tile(np.eye(len(studies)), (len(sizes), 1, 1))
    for (a, b), name in overlap_names([canonical(study) for study in studies]).items():
        values = np.full(len(sizes), np.nan)
        if name in rows.numbers:
            values[sizes > 0] = rows.numbers[name][starts[sizes > 0]]
        if (np.abs(values) >= 1).any():
            raise ValueError(f"{name} is a correlation, and must lie between -1 and 1.")
        matrices[:, a, b] = matrices[:, b, a] = values
    known = np.isfinite(matrices).all((1, 2))
    matrices[~known] = np.eye(len(studies))
    return definite(torch.from_numpy(matrices)), torch.from_numpy(known)


def by_name(matrix: Any, names: list[str]) -> Any:
    """A DataFrame's rows and columns in the order of `names`. Any other matrix is taken to be in that order."""
    if not hasattr(matrix, "columns") or all(isinstance(label, int) for label in matrix.columns):
        return matrix
    matrix, wanted = matrix.rename(index=canonical, columns=canonical), [canonical(name) for name in names]
    missing = [name for name in wanted if name not in matrix.columns or name not in matrix.index]
    if missing:
        raise ValueError(f"noise_corr has no row and column for {', '.join(missing)}.")
    return matrix.loc[wanted, wanted].to_numpy()


def overlap_correlation(shared: Any, trait_correlation: Any = 1.0) -> np.ndarray:
    """The studies' noise correlation from their sample counts.

    `shared[k, l]` is the number of people in both studies k and l, with the sample sizes on the diagonal.
    `trait_correlation` is that of the measured traits: a matrix, or 1 where the studies measure one trait.
    """
    counts = np.asarray(shared, dtype=float)
    if counts.ndim < 2 or counts.shape[-1] != counts.shape[-2]:
        raise ValueError(f"shared must be a square matrix of counts, not of shape {list(counts.shape)}.")
    sizes = np.diagonal(counts, axis1=-2, axis2=-1)[..., None]
    if not ((sizes > 0).all() and (counts >= 0).all() and (counts <= sizes).all() and (counts == counts.mT).all()):
        raise ValueError("shared must be symmetric, and two studies cannot share more people than either has.")
    matrix = counts / np.sqrt(sizes * sizes.mT) * np.asarray(trait_correlation, dtype=float)
    return np.where(np.eye(counts.shape[-1], dtype=bool), 1.0, matrix)
