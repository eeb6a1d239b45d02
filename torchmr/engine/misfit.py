"""Whether z-scores fit an LD matrix, and which variants' signs look reversed."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchmr.inference.mixture import mixture_weights

LEAST_EIGENVALUE, LEAST_MISFIT = 1e-8, 1e-8
LARGE_MISFIT, FAIR_MISFIT, CLEAR_LOG_LR = 0.5, 0.25, 10.0
POINTS, ZOOMS = 13, 6
LEAST_LOG_LR, LEAST_Z = 2.0, 2.0
NARROWEST, SPACING = 0.8, 1.05  # of the sds in the residuals' mixture


def adjusted_z(z: Tensor, n: Tensor) -> Tensor:
    """[trait, snp] z-scores of a regression on the scale of its correlations. A size of NaN changes nothing."""
    known = (n > 2)[:, None]
    n = torch.where(known, n[:, None], 3.0)
    return torch.where(known, z * ((n - 1) / (z.square() + n - 2)).sqrt(), z)


class Misfit(NamedTuple):
    s: Tensor  # [trait]: how far the matrix must be shrunk towards independence
    residual: Tensor  # [trait, snp]: each z-score's, given all the others
    log_lr: Tensor  # for its sign being reversed; 0 for a trait in which none could be flagged
    flagged: Tensor
    poor: Tensor  # [trait]: whether the misfit is large, and clearly above what a fair panel gives


@torch.no_grad()
def misfit(z: Tensor, ld: Tensor, every_ratio: bool = False) -> Misfit:
    """For any number of traits with one matrix."""
    values, vectors = torch.linalg.eigh(ld)
    values, scores = values * (values >= LEAST_EIGENVALUE), z @ vectors
    low, high = (z.new_full((len(z), 1), end) for end in (math.log(LEAST_MISFIT), 0.0))
    steps, squares = torch.linspace(0, 1, POINTS, dtype=z.dtype, device=z.device), scores.square()[:, None]
    for _ in range(ZOOMS):
        points = torch.lerp(low, high, steps)
        spread = torch.addcmul(values, points.exp()[..., None], 1 - values)
        best = torch.addcdiv(spread.log(), squares, spread).sum(2).argmin(1, keepdim=True)
        low, high = (points.gather(1, (best + side).clamp(0, POINTS - 1)) for side in (-1, 1))
    s = points.gather(1, best).exp()
    inverse = torch.addcmul(values, s, 1 - values).reciprocal()
    root = (inverse @ vectors.square().T).sqrt()
    residual = (scores * inverse) @ vectors.T / root
    turned, log_lr = 2 * z * root - residual, torch.zeros_like(z)
    # No mixture of these sds can give a larger ratio than its narrowest part would.
    possible = (z.abs() > LEAST_Z) & (
        residual.square() - turned.square() > 2 * LEAST_LOG_LR * (NARROWEST / SPACING) ** 2
    )
    for trait in (possible.any(1) | every_ratio).nonzero()[:, 0].tolist():
        log_lr[trait] = _log_ratios(residual[trait], turned[trait])
    spreads = torch.stack([torch.lerp(values, torch.ones_like(values), FAIR_MISFIT).expand_as(z), 1 / inverse])
    fair, found = (spreads.log() + scores.square() / spreads).sum(2) / 2
    poor = (s[:, 0] > LARGE_MISFIT) & (fair - found > CLEAR_LOG_LR)
    return Misfit(s[:, 0], residual, log_lr, (log_lr > LEAST_LOG_LR) & (z.abs() > LEAST_Z), poor)


def _log_ratios(residual: Tensor, turned: Tensor) -> Tensor:
    """Real residuals have heavy tails, so they are judged by a mixture of normals that is fitted to them."""
    widest = 2 * max(1.0, float(residual.abs().max()))
    if not widest < 1e9:
        return torch.zeros_like(residual)
    count = 1 + math.ceil(math.log(widest / NARROWEST) / math.log(SPACING))
    sds = widest * SPACING ** -torch.arange(count, dtype=residual.dtype, device=residual.device)[:, None]
    ours, theirs = (-(each / sds).square() / 2 - sds.log() for each in (residual, turned))
    weights = (mixture_weights(ours, torch.full_like(sds[:, 0], 1 / count)) + 1e-15).log()[:, None]
    return (theirs + weights).logsumexp(0) - (ours + weights).logsumexp(0)
