"""Rank-normalised R-hat and effective sample sizes (Vehtari, Gelman, Simpson, Carpenter and Bürkner 2021).

Draws are [..., chain, draw], and each leading entry is judged on its own.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchmr.inference.resample import quantiles


class Mixing(NamedTuple):
    ess: Tensor  # bulk
    ess_tail: Tensor
    r_hat: Tensor


def mixing(draws: Tensor) -> Mixing:
    half = draws.shape[-1] // 2
    split = torch.cat([draws[..., :half], draws[..., draws.shape[-1] - half :]], -2)
    low, middle, high = quantiles(split.flatten(-2), (0.05, 0.5, 0.95))[..., None, None]
    bulk, folded = _normal_scores(split), _normal_scores((split - middle).abs())
    ess = effective_size(torch.stack([bulk, (split <= low).double(), (split <= high).double()]))
    return Mixing(ess[0], ess[1:].amin(0), torch.maximum(_r_hat(bulk), _r_hat(folded)))


def _normal_scores(draws: Tensor) -> Tensor:
    """Normal quantiles of the pooled ranks. A rejected proposal repeats a value, and ties share their rank."""
    ordered, order = draws.flatten(-2).sort(-1)
    ordered = ordered.contiguous()
    doubled = torch.searchsorted(ordered, ordered) + torch.searchsorted(ordered, ordered, right=True) + 1
    scores = torch.special.ndtri((doubled.double() / 2 - 3 / 8) / (ordered.shape[-1] + 1 / 4))
    return torch.empty_like(scores).scatter_(-1, order, scores).view(draws.shape)


def _variances(draws: Tensor) -> tuple[Tensor, Tensor]:
    """The variance within chains, and the estimate that adds the spread between them."""
    length = draws.shape[-1]
    within = draws.var(-1).mean(-1)
    return within, within * (length - 1) / length + draws.mean(-1).var(-1)


def _r_hat(draws: Tensor) -> Tensor:
    within, total = _variances(draws)
    return (total / within).sqrt()


def effective_size(draws: Tensor) -> Tensor:
    """By Geyer's initial monotone sequence of autocorrelations, pooled over chains."""
    chains, length = draws.shape[-2:]
    spectrum = torch.fft.rfft(draws - draws.mean(-1, keepdim=True), 2 * length)
    power = (spectrum.real.square() + spectrum.imag.square()).mean(-2)
    autocovariance = torch.fft.irfft(power)[..., : 2 * ((length - 1) // 2)] / length
    within, total = (value[..., None] for value in _variances(draws))
    correlation = 1 - (within - autocovariance) / total
    correlation[..., 0] = 1
    pairs = correlation.unflatten(-1, (-1, 2)).sum(-1)
    initial = (pairs > 0).cumprod(-1)
    initial[..., -1] = 0
    # The first lag past the sequence steadies the estimate for chains that are anticorrelated.
    next_lag = correlation.gather(-1, 2 * initial.sum(-1, keepdim=True))[..., 0].clamp(min=0)
    time = 2 * (pairs.cummin(-1).values * initial).sum(-1) - 1 + next_lag
    return chains * length / time.clamp(min=1 / math.log10(chains * length))
