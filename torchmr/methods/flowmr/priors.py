"""The priors of each trait's spike and slab: wide ones, or the authors' empirical Bayes."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

STEPS = 100  # with the starts below, these define the priors: the likelihood is too flat to settle
START_SHARE, START_SPIKE, START_SLAB = 0.05, 0.1, 100.0
LEAST_VARIANCE = 1e-8  # as a share of the mean squared estimate
COMPARABLE = (2.5, 5.0)  # ratios to the median trait's scale, from left alone to wholly rescaled
WIDE_SHARE, WIDE_SD = 0.2, 1.3  # the slab's prior share, and the prior sd of a log variance
WIDER_EFFECTS = 2.0  # times the authors' prior, which pulls weakly measured effects of 1 or more towards 0
POWER_STEPS, POWER_PRIOR, LARGEST_EXCESS = 12, 8.0, 6.0
SHARE_RANGE = (1e-4, 0.999)


class Priors(NamedTuple):
    """Prior means and units, each [pair, trait]."""

    share: Tensor  # of variants in the slab
    spike: Tensor  # variance
    slab: Tensor
    unit: Tensor  # the effects' prior applies to each trait divided by this


def wide_priors(beta: Tensor, noise: Tensor, mask: Tensor, earliest: int) -> Priors:
    """Medians of log-normal priors that span all that a trait's own effects could be, from unmeasurable to the whole.

    Priors that are fitted to a trait's estimates take what earlier traits cause for its own, and so bias the effects.
    That cannot happen to the `earliest` traits.
    """
    used, n = mask[:, None].double(), mask.sum(1).clamp(min=1).double()[:, None]
    typical = ((noise.log() * used).sum(2) / n).exp()
    # The variance of the true effects, kept above what so many variants could tell from 0.
    least = typical * (2 / n).sqrt()
    whole = torch.hypot((((beta.square() - noise) * used).sum(2) / n).clamp(min=0), least)
    unit = _prior_units((whole + typical / 4).log() / 2)
    first = torch.arange(beta.shape[1], device=beta.device) < earliest
    spike, slab = torch.where(first, whole / 2, (least * whole).sqrt()), torch.where(first, 3 * whole, whole)
    return Priors(torch.full_like(whole, WIDE_SHARE), spike, slab, unit)


def variant_sizes(own: Tensor, noise: Tensor, se: Tensor, mask: Tensor) -> Tensor:
    """[pair, snp]: the factor by which a variant's own effects are larger than most, as a power of its errors.

    A rarer variant has larger errors, and often larger effects too. The power is fitted to the `own` effects
    [pair, trait, snp], whose variances from error are `noise`.
    """
    used, n = mask[:, None].double(), mask.sum(1).clamp(min=1)[:, None, None]
    errors = (se.log() * used).mean(1, keepdim=True)
    errors = 2 * (errors - errors.sum(2, keepdim=True) / n) * used
    squares, power = own.square(), torch.full_like(errors[..., :1], 0.5)
    level = ((squares * used).sum(2, keepdim=True) / n + (noise * used).sum(2, keepdim=True) / n / 10).log()
    for _ in range(POWER_STEPS):  # Fisher scoring, with a weak prior on both
        genetic = (level + power * errors).exp()
        share = genetic / (genetic + noise) * used
        # A few large effects must not decide.
        excess = share * (squares / (genetic + noise) - 1).div(LARGEST_EXCESS).tanh() * LARGEST_EXCESS
        information = share.square().sum(2, keepdim=True) + 2
        centred = errors - (share.square() * errors).sum(2, keepdim=True) / information
        step = (excess * centred).sum((1, 2), keepdim=True) - POWER_PRIOR * (power - 0.5)
        step = step / ((share * centred).square().sum((1, 2), keepdim=True) + POWER_PRIOR)
        level, power = level + (excess.sum(2, keepdim=True) / information).tanh(), (power + step.tanh() / 2).clamp(0, 1)
    return (power * errors / 2).exp()[:, 0]


def empirical_priors(beta: Tensor, noise: Tensor, mask: Tensor) -> Priors:
    """Fit beta ~ p·N(0, slab + noise) + (1 − p)·N(0, spike + noise) by EM, for each [pair, trait] over variants."""
    used, n = mask[:, None].double(), mask.sum(1).clamp(min=1)[:, None, None]
    size = (beta.square() * used).sum(2, keepdim=True) / n
    size = torch.where(size > 0, size, (noise * used).sum(2, keepdim=True) / n)
    squares, noise = beta.square() / size, noise / size
    share = torch.full_like(size, START_SHARE)
    variances = torch.stack([torch.full_like(size, START_SPIKE), torch.full_like(size, START_SLAB)])
    for _ in range(STEPS):
        total = noise + variances
        loss = total.log() + squares / total
        slab = (share.logit() + (loss[0] - loss[1]) / 2).sigmoid() * used
        share = (slab.sum(2, keepdim=True) / n).clamp(*SHARE_RANGE)
        variances = _best_variances(torch.stack([used - slab, slab]), squares, noise, variances)
    # A trait's genetic scale, kept from 0 by a part of its noise, since so small a scale could not be measured.
    spread = torch.lerp(variances[0], variances[1], share) + ((noise.log() * used).sum(2, keepdim=True) / n).exp() / 4
    spike, slab = (variances * size)[..., 0]
    return Priors(share[..., 0], spike, slab, _prior_units((spread * size)[..., 0].log() / 2))


def _prior_units(log_scales: Tensor) -> Tensor:
    """1 for traits of comparable scale, as the model assumes. A trait in other units is brought into line.

    Without this, the large effects of a trait in small units are shrunk, and their intervals miss.
    """
    distance = log_scales - log_scales.sort(1).values[:, log_scales.shape[1] // 2, None]
    low, high = map(math.log, COMPARABLE)
    return (distance * ((distance.abs() - low) / (high - low)).clamp(0, 1)).exp()


def _best_variances(weights: Tensor, squares: Tensor, noise: Tensor, last: Tensor) -> Tensor:
    """Maximise −Σ weight·(log(v + noise) + square/(v + noise)), below ten times the `last` v."""

    def improved(variance: Tensor, exact: bool) -> Tensor:
        precision = (noise + variance).reciprocal()
        weighted, ratio = weights * precision, squares * precision
        excess, information = weighted * (ratio - 1), (weighted * precision).sum(-1, keepdim=True)
        curvature = torch.add(information, (excess * precision).sum(-1, keepdim=True), alpha=2).detach()
        # Newton's step near the top. Far from it the curvature may be wrong in sign, and Fisher's is safer.
        least = information.detach() * (1e-3 if exact else 0.3) + 1e-300
        step = excess.sum(-1, keepdim=True) / torch.maximum(curvature, least)
        return torch.minimum((variance + step).clamp(min=LEAST_VARIANCE), 10 * last)

    with torch.no_grad():
        variance = last
        for _ in range(60):
            variance, before = torch.maximum(improved(variance, False), variance / 10), variance
            if not ((variance - before).abs() > 1e-6 * variance).any():
                break
    # One more step squares the error, and carries the gradient of the maximum.
    return improved(variance, True)
