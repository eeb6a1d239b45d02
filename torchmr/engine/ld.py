"""Generalised least squares for correlated variants, as a change of coordinates."""

import torch
from torch import Tensor

from torchmr.data.block import Block
from torchmr.data.status import Status, flag

ROUNDING = 1e-3  # LD matrices are often saved with few digits
LEAST_PIVOT = 1e-8  # the share of a variant's variance that the others must leave unexplained


def ld_factor(ld: Tensor, used: Tensor) -> tuple[Tensor, Tensor]:
    """The Cholesky factor of the used variants' correlations, and whether they have one.

    Where they do not, the factor is the identity, so that no NaN reaches a gradient.
    """
    identity = torch.eye(ld.shape[-1], dtype=ld.dtype, device=ld.device)
    matrix = torch.where((used[..., None] * used[..., None, :]) != 0, ld, identity)
    fixed = matrix.detach()
    factor, failure = torch.linalg.cholesky_ex((fixed + fixed.mT) / 2)
    valid = (
        (failure == 0)
        & (factor.diagonal(dim1=-2, dim2=-1).square() > LEAST_PIVOT).all(-1)
        & ((fixed - fixed.mT).abs() < ROUNDING).flatten(-2).all(-1)
        & ((fixed.diagonal(dim1=-2, dim2=-1) - 1).abs() < ROUNDING).all(-1)
    )
    if matrix.requires_grad:
        return torch.linalg.cholesky(torch.where(valid[..., None, None], (matrix + matrix.mT) / 2, identity)), valid
    return torch.where(valid[..., None, None], factor, identity), valid


def whiten(factor: Tensor, *columns: Tensor) -> tuple[Tensor, ...]:
    """Turn correlated z-scale columns into independent ones."""
    stacked = torch.stack(torch.broadcast_tensors(*columns), -1)
    return torch.linalg.solve_triangular(factor, stacked, upper=False).unbind(-1)


def screen_ld(block: Block, status: Tensor) -> Tensor:
    return (
        flag(Status.SINGULAR_LD, ~ld_factor(block["ld"].detach(), block["mask"])[1], status)
        if "ld" in block
        else status
    )
