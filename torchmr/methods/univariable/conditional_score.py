"""The estimating equations of `conditional`, for variants that are turned so that their z-scores are positive."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchmr.engine.selection import SMALLEST_SPREAD, Tails


class Variants(NamedTuple):
    """Each is [pair, snp]. An unused variant has `counts` of 0."""

    z: Tensor
    outcome_z: Tensor
    ratio: Tensor  # sx/sy
    precision: Tensor  # 1/sy²
    rho: Tensor
    threshold: Tensor
    counts: Tensor


class Score:
    """At one slope and τ² for each pair.

    A variant's standardised residual r has the correlation s with the error of its z. So t = z − s·r is independent
    of r, and given t, all that selection did to r is to cut off one of its tails.
    """

    def __init__(self, slope: Tensor, tau2: Tensor, *columns: Tensor) -> None:
        z, outcome_z, ratio, precision, rho, threshold, self.count = Variants(*columns)
        moved = slope[:, None] * ratio
        shared = rho - moved
        root = (torch.addcmul(1 - rho.square(), precision, tau2[:, None]) + shared.square()).rsqrt()
        self.r, self.s = torch.addcmul(outcome_z, moved, z, value=-1) * root, shared * root
        self.t = torch.addcmul(z, self.s, self.r, value=-1)
        self.root, self.k, self.precision = root, ratio * root, precision
        self.h = self.s.abs().clamp(min=SMALLEST_SPREAD)
        self.tails = Tails.of(self.t.abs(), self.h, threshold)
        self.sign = (self.s * self.t).sign()
        self.mean, self.square = self.tails.mean, self.tails.square
        self.lever, self.centred = self.t * self.k * self.count, torch.addcmul(self.r, self.sign, self.mean, value=-1)

    @property
    def value(self) -> Tensor:
        return (self.lever * self.centred).sum(1)

    def variance(self, rho_error: Tensor) -> Tensor:
        """`rho_error` is how far one standard error of ρ moves each variant's mean z·r."""
        spread = torch.addcmul(self.square, self.mean, self.mean, value=-1).clamp(min=1e-12)
        return (self.lever.square() * spread).sum(1) + (rho_error * self.k * self.root).sum(1).square()

    def _spread_terms(self) -> tuple[Tensor, Tensor, Tensor]:
        n = self.count.sum(1, keepdim=True)
        weight, kept = self.precision * self.root.square(), (n - 1) / n.clamp(min=1)
        return weight, torch.addcmul(self.r.square(), self.square, kept, value=-1), kept

    def equations(self) -> Tensor:
        """For the slope and for τ², as [2, pair]."""
        weight, excess, _ = self._spread_terms()
        return torch.stack([self.value, (weight * excess * self.count).sum(1)])

    def jacobian(self) -> Tensor:
        """[equation, parameter, pair]."""
        (weight, excess, kept), r, s, t, k = self._spread_terms(), self.r, self.s, self.t, self.k
        (above, below, upper, lower), counted, turn = self.tails, weight * self.count, t.sign()
        # How the two moments move with either bound.
        by_above = upper * (self.mean - above), upper * (self.square - above.square())
        by_below = lower * (self.mean + below), lower * (self.square - below.square())

        def along(widening: Tensor, dr: Tensor, ds: Tensor) -> Tensor:
            """`widening` is the change in the logarithm of the residual's sd."""
            dt = -torch.addcmul(s * dr, r, ds)
            shift, stretch = dt * turn / self.h, ds * s.sign() / self.h
            d_above, d_below = -torch.addcmul(shift, above, stretch), torch.addcmul(shift, below, stretch, value=-1)
            d_mean, d_square = (torch.addcmul(a * d_above, b, d_below) for a, b in zip(by_above, by_below, strict=True))
            d_lever = k * self.count * dt - self.lever * widening
            first = torch.addcmul(d_lever * self.centred, self.lever, dr - self.sign * d_mean)
            second = counted * (2 * (r * dr - widening * excess) - kept * d_square)
            return torch.stack([first.sum(1), second.sum(1)])

        half = weight / 2
        return torch.stack([along(-k * s, -k * t, k * (s.square() - 1)), along(half, -r * half, -s * half)], 1)

    def information(self) -> Tensor:
        """Roughly minus the Jacobian's diagonal, but always positive."""
        weight = self.precision * self.root.square()
        return torch.stack([self.lever.square().sum(1), (weight.square() * self.count).sum(1)])
