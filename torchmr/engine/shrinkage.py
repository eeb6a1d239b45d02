"""How much of a chosen variant's z-score is real: its posterior mean, under a prior fitted to the chosen variants."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchmr.inference.implicit import first_order_only
from torchmr.inference.tails import normal_log_p

SPREADS = (1.0, 1.5, 2.2, 3.3, 5.0, 8.0, 13.0, 25.0, 60.0)  # of the true z-scores, in the prior's components
PSEUDO_COUNT = 0.2
EM_STEPS, NEWTON_STEPS = 30, 8


class Shrinkage(NamedTuple):
    factor: Tensor  # [problem, snp]: the posterior mean over the estimate
    se: Tensor  # [problem]: the relative error that the prior's own uncertainty leaves in a slope


def shrink(z: Tensor, threshold: Tensor, passed: Tensor) -> Shrinkage:
    """For [problem, snp] z-scores, of which those that `passed` their thresholds teach the prior."""
    variances = 1 + z.new_tensor(SPREADS).square()
    factors, counts = 1 - 1 / variances, passed.double()[..., None]
    densities = -z[..., None].square() / (2 * variances) - variances.log() / 2
    # A component counts by how many variants it would have had before the threshold.
    chances = (densities - normal_log_p(threshold[..., None] / variances.sqrt())).softmax(2) + 1e-300
    weights = _weights(chances.detach(), counts)
    if chances.requires_grad:  # one more step carries the gradient
        step = _newton_step(weights, chances, counts)
        weights = first_order_only(weights * (1 + step - step.detach()))
    shares = _shares(weights, chances)
    factor = shares @ factors
    leverage = factor * z.square() * passed
    leverage = leverage / ((leverage * factor).sum(1, keepdim=True) + 1e-100)
    slope = (leverage[..., None] * shares * (factors - factor[..., None])).sum(1)
    variance = (slope * torch.linalg.solve(_curvature(shares * counts), slope)).sum(1)
    return Shrinkage(factor, (variance + 1e-30).sqrt())


def _shares(weights: Tensor, chances: Tensor) -> Tensor:
    joint = chances * weights[:, None]
    return joint / joint.sum(2, keepdim=True)


def _curvature(shares: Tensor) -> Tensor:
    """In relative changes of the weights. With their sum left free, it is positive, and the optimum still sums to 1."""
    return shares.mT @ shares + PSEUDO_COUNT * torch.eye(len(SPREADS), dtype=shares.dtype, device=shares.device)


def _newton_step(weights: Tensor, chances: Tensor, counts: Tensor) -> Tensor:
    shares, total = _shares(weights, chances) * counts, counts.sum(1) + PSEUDO_COUNT * len(SPREADS)
    return torch.linalg.solve(_curvature(shares), shares.sum(1) + PSEUDO_COUNT - total * weights)


def _weights(chances: Tensor, counts: Tensor) -> Tensor:
    """The likeliest. EM gets near, and Newton's method finishes."""
    total = counts.sum(1) + PSEUDO_COUNT * len(SPREADS)
    weights = chances.new_full((len(chances), len(SPREADS)), 1 / len(SPREADS))
    for _ in range(EM_STEPS):
        weights = (weights * ((counts / (chances @ weights[..., None])).mT @ chances)[:, 0] + PSEUDO_COUNT) / total
    for _ in range(NEWTON_STEPS):
        step = _newton_step(weights, chances, counts)
        weights = weights * (1 + step / (-step.amin(1, keepdim=True) / 0.8).clamp(min=1))
    return weights
