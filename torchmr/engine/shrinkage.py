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
    logits, covariance = _fit(chances.detach(), counts)
    if chances.requires_grad:
        pull = _score(logits, _shares(logits, chances), counts)
        logits = first_order_only(logits + (covariance @ (pull - pull.detach())[..., None])[..., 0])
    shares = _shares(logits, chances)
    factor = shares @ factors
    with torch.no_grad():
        leverage = factor * z.square() * passed
        leverage = leverage / (leverage * factor).sum(1, keepdim=True).clamp(min=1e-300)
        slope = (leverage[..., None] * shares * (factors - factor[..., None])).sum(1)
        se = (slope[:, None] @ covariance @ slope[..., None])[:, 0, 0].clamp(min=0).sqrt()
    return Shrinkage(factor, se)


def _shares(logits: Tensor, chances: Tensor) -> Tensor:
    joint = chances * logits.softmax(1)[:, None]
    return joint / joint.sum(2, keepdim=True)


def _score(logits: Tensor, shares: Tensor, counts: Tensor) -> Tensor:
    found = (shares * counts).sum(1) + PSEUDO_COUNT
    return found - found.sum(1, keepdim=True) * logits.softmax(1)


def _fit(chances: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """The logarithms of the likeliest weights, and their covariance. EM gets near, and Newton's method finishes."""
    total = counts.sum(1) + PSEUDO_COUNT * len(SPREADS)
    weights = chances.new_full((len(chances), len(SPREADS)), 1 / len(SPREADS))
    for _ in range(EM_STEPS):
        weights = (weights * ((counts / (chances @ weights[..., None])).mT @ chances)[:, 0] + PSEUDO_COUNT) / total
    for _ in range(NEWTON_STEPS):
        # With the weights' sum left free, the objective is concave, and its optimum still sums to 1.
        joint = chances * weights[:, None]
        shares = joint * counts / joint.sum(2, keepdim=True)
        curvature = shares.mT @ shares + torch.diag_embed(torch.full_like(weights, PSEUDO_COUNT))
        step = torch.linalg.solve(curvature, shares.sum(1) + PSEUDO_COUNT - total * weights)
        weights = weights * (1 + step / (-step.amin(1, keepdim=True) / 0.8).clamp(min=1))
    return weights.log(), torch.linalg.inv(curvature)
