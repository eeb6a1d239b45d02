"""MR-APSS's likelihood: a background that every variant has, and a foreground that some have too."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchmr.inference.objective import Matrix, Objective, Value, Vector


class Variants(NamedTuple):
    """Each is [pair, snp]. Effects are divided by the root of the LD score, which leaves one foreground for all."""

    x: Tensor
    y: Tensor
    xx: Tensor  # the background's covariance
    xy: Tensor
    yy: Tensor
    bound: Tensor  # the |x| that a variant had to pass
    background: Tensor  # its log density there
    counts: Tensor

    def with_background(self) -> "Variants":
        return self._replace(background=Normal.of(*self[:6]).log_density)


class Normal(NamedTuple):
    """The density of (x, y − β·x) for a chosen variant, with its precision P and the scores u = P·(x, y − β·x)."""

    log_density: Tensor
    p11: Tensor
    p12: Tensor
    p22: Tensor
    u1: Tensor
    u2: Tensor
    reach: Tensor  # the bound, in sds of x
    passing: Tensor  # the chance of passing it, over exp(−reach²/2)

    @classmethod
    def of(cls, x: Tensor, y: Tensor, xx: Tensor, xy: Tensor, yy: Tensor, bound: Tensor) -> "Normal":
        inverse = torch.addcmul(xx * yy, xy, xy, value=-1).reciprocal()
        p11, p12, p22 = yy * inverse, -xy * inverse, xx * inverse
        u1, u2 = torch.addcmul(p11 * x, p12, y), torch.addcmul(p12 * x, p22, y)
        reach = bound * xx.rsqrt()
        passing = torch.special.erfcx(reach * math.sqrt(0.5))
        squares = torch.addcmul(torch.addcmul(u1 * x, u2, y), reach, reach, value=-1)
        return cls(((inverse / passing.square()).log() - squares) / 2, p11, p12, p22, u1, u2, reach, passing)


@dataclass(frozen=True)
class Foreground(Objective):
    """The parameters are β, σ², τ² and π. The value is the log-likelihood over that of the background alone."""

    def _parts(self, theta: Tensor, variants: Variants) -> tuple[Normal, Tensor, Tensor]:
        (x, y, xx, xy, yy, bound, background, _), (slope, effect, direct, share) = variants, theta[..., None]
        turned = torch.addcmul(xy, xx, slope, value=-1)
        spread = torch.addcmul(yy + direct, xy + turned, slope, value=-1)
        normal = Normal.of(x, torch.addcmul(y, x, slope, value=-1), xx + effect, turned, spread, bound)
        return normal, normal.log_density - background + share.logit(), share

    def value(self, theta: Vector, *data: Tensor) -> Value:
        _, odds, share = self._parts(theta, Variants(*data))
        return _total(odds, share, data[-1])

    def shares(self, theta: Vector, *data: Tensor) -> Tensor:
        """Each variant's probability of being in the foreground."""
        return self._parts(theta, Variants(*data))[1].sigmoid()

    def derivatives(self, theta: Vector, *data: Tensor) -> tuple[Value, Vector, Matrix]:
        variants, effect = Variants(*data), theta[1, :, None]
        (_, p11, p12, p22, u1, u2, reach, passing), odds, share = self._parts(theta, variants)
        inside = odds.sigmoid()
        counted, twice = inside * variants.counts, 2 * (variants.xx + effect)
        hazard = math.sqrt(2 / math.pi) / passing
        selection = hazard * reach / twice
        bend = selection * (reach * (hazard - reach) + 3) / twice
        s11, s12, s22 = u1 * u1 - p11, u1 * u2 - p12, u2 * u2 - p22
        scores = torch.stack([effect * s12, s11 / 2 - selection, s22 / 2], 1)

        def total(values: Tensor) -> Tensor:
            return torch.linalg.vecdot(values, counted)

        size, q11, q12, q22 = theta[1], s11 + p11 / 2, s12 + p12 / 2, s22 + p22 / 2
        slope_slope = size.square() * total(p11 * q22 + 2 * p12 * q12 + p22 * q11) - size * total(s22)
        slope_effect = size * total(p12 * q11 + p11 * q12) - total(s12)
        slope_direct, effect_direct = size * total(p12 * q22 + p22 * q12), total(p12 * q12)
        rows = [slope_slope, slope_effect, slope_direct, slope_effect, total(p11 * q11 - bend), effect_direct]
        own = torch.stack([*rows, slope_direct, effect_direct, total(p22 * q22)], 1).view(-1, 3, 3)

        # Not knowing which variants are in the foreground takes information away.
        variance, doubt = share * (1 - share), (counted * (1 - inside))[:, None] * scores
        by_share, across = (inside - share) / variance * variants.counts, -doubt.sum(2) / variance
        last = torch.cat([across, torch.linalg.vecdot(by_share, (inside - share) / variance)[:, None]], 1)
        curvature = torch.cat([torch.cat([own - doubt @ scores.mT, across[..., None]], 2), last[:, None]], 1)
        gradient = torch.cat([(scores @ counted[..., None])[..., 0], by_share.sum(1, keepdim=True)], 1)
        return _total(odds, share, variants.counts), gradient.T, curvature.permute(1, 2, 0)


def _total(odds: Tensor, share: Tensor, counts: Tensor) -> Tensor:
    return ((torch.nn.functional.softplus(odds, threshold=40) + (-share).log1p()) * counts).sum(1)
