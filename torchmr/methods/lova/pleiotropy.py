"""LOVA's two tests of the direct effects u: is their mean 0, and are they unrelated to the variants' strength?"""

import math

import torch
from torch import Tensor

from torchmr.engine.terms import Columns, p_columns
from torchmr.inference.tails import t_log_p
from torchmr.methods.lova.selection import Validity, variance
from torchmr.methods.lova.variants import Variants

BIWEIGHT, STEPS = 3.5, 30  # the standard errors from which a variant has no say in the tests' slope


def authors_tests(direct: Tensor, x: Tensor, kept: Tensor, prefix: str) -> Columns:
    """The t-test of the direct effects' mean, and Pearson's test against x, for the alleles that raise the exposure."""
    n, mean, u, _, r = _described(direct, x, kept)
    first = t_log_p(mean * (n * (n - 1) / u.square().sum(1)).sqrt(), n - 1)
    return _columns(prefix, mean, first, r, t_log_p(r * ((n - 2) / (1 - r.square()).clamp(min=0)).sqrt(), n - 2))


def pleiotropy_tests(variants: Variants, estimate: Tensor, validity: Validity) -> Columns:
    """Among all variants and among the valid ones.

    y − τx shares the errors of x and of τ. So each variant's strength is taken from the part of x that is
    independent of u, τ is refitted free of weak-instrument bias, and its error enters the tests' variances.
    """
    x, y, spread, mask = variants.x / variants.sy, variants.y / variants.sy, variants.spread, variants.count > 0
    slope = estimate[:, None]
    for step in range(STEPS + 1):
        noise = variance(slope, *spread)
        u = y - slope * x
        strength = (x - (spread[2] - slope * spread[1]) * u / noise) * mask
        room = (1 - u.square() / noise / BIWEIGHT**2).clamp(min=0)
        scores, weights = strength * u * room.square() / noise, strength.square() / noise
        if step < STEPS:
            slope = slope + (scores.sum(1, keepdim=True) / (weights * room.square()).sum(1, keepdim=True)).nan_to_num(
                0.0
            )
    # How far each variant moves the slope. The floor is for a few variants, whose own curvature could be anything.
    curvature = (weights * room * (5 * room - 4)).sum(1, keepdim=True)
    influence = scores / torch.maximum(curvature, (weights * room.square()).sum(1, keepdim=True) / 2)

    limit = math.sqrt(validity.limit)
    valid = mask & (u.square() < validity.limit * noise) & (strength.square() > variants.least_f * spread[1])
    # As the slope moves, variants enter and leave the valid set, so its direct effects follow only in part.
    following = 1 - 2 * limit * math.exp(-validity.limit / 2) / math.sqrt(2 * math.pi) / math.erf(limit / math.sqrt(2))
    columns: Columns = {}
    for prefix, kept, share in (("", mask, 1.0), ("valid_", valid, following)):
        size = strength * variants.sy
        n, mean, centred, sizes, r = _described(u * variants.sy, size, kept)
        log_p = []
        for contrast, values, df in ((kept.double(), centred + mean[:, None] * kept, n - 1), (sizes, centred, n - 2)):
            leverage = share * (contrast * size.abs()).sum(1, keepdim=True)
            parts = contrast * centred - leverage * influence
            scale = (
                contrast * size.sign() * variants.sy - leverage * strength / noise / weights.sum(1, keepdim=True)
            ) * noise.sqrt()
            total = parts.square().sum(1) * n / df.clamp(min=1) * _design_effect(scale * mask, variants.correlation)
            log_p.append(t_log_p((contrast * values).sum(1) / total.sqrt(), (n - 2).masked_fill(n < 3, math.nan)))
        columns |= _columns(prefix, mean, log_p[0], r, log_p[1])
    return columns


def _design_effect(scale: Tensor, correlation: Tensor | None) -> Tensor | float:
    """What LD does to the variance of a sum of standard errors with these scales."""
    if correlation is None:
        return 1.0
    return (scale[:, None] @ correlation @ scale[..., None])[:, 0, 0] / scale.square().sum(1)


def _described(direct: Tensor, x: Tensor, kept: Tensor) -> tuple[Tensor, ...]:
    """For the exposure-raising alleles: the count, u's mean, u and x about their means, and their correlation."""
    kept = kept & (x != 0)
    n, values = kept.sum(1).double(), torch.stack([direct * x.sign(), x.abs()]) * kept
    means = values.sum(2) / n
    u, x = (values - means[..., None]) * kept
    return n, means[0], u, x, (u * x).sum(1) / (u.square().sum(1) * x.square().sum(1)).sqrt()


def _columns(prefix: str, mean: Tensor, directional: Tensor, r: Tensor, inside: Tensor) -> Columns:
    columns = {f"{prefix}direct_mean": mean, **p_columns(directional, f"{prefix}directional_")}
    return columns | {f"{prefix}inside_r": r, **p_columns(inside, f"{prefix}inside_")}
