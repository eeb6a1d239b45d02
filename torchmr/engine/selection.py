"""Which threshold chose a pair's variants, and what that does to their errors."""

import math
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor

from torchmr import defaults
from torchmr.data.arrays import is_concrete
from torchmr.data.declarations import Selection
from torchmr.data.summary import Row
from torchmr.inference.tails import mills_ratio, normal_log_p

MOST_MISSING = 0.2  # of the variants; rounding makes a few miss the threshold that chose them
SMALLEST_SPREAD = 1e-8
FAR = -20.0  # standard deviations; a bound this far away cuts nothing off


def z_of(p: float) -> float:
    return abs(NormalDist().inv_cdf(p / 2))


class Threshold(NamedTuple):
    """`z` and `passed` are [..., snp], and the others have an entry for each pair. A z of 0 is no selection."""

    z: Tensor
    passed: Tensor
    least: Tensor  # the threshold before clumping raised that of each lead
    missed: Tensor  # whether too many variants miss it

    @classmethod
    @torch.no_grad()
    def of(
        cls, z: Tensor, used: Tensor, recorded: Tensor | None, selection: Selection | None, p: float | None = None
    ) -> "Threshold":
        """From a stated `p`; else from the `recorded` thresholds and the `selection`; else from the z-scores."""
        size, n = z.abs(), used.sum(-1)
        source, known = ("given", None) if selection is None else (selection.source, selection.p)
        if p is None and source != "given":
            least = z.new_full(n.shape, z_of(known or defaults.P) if source == "exposure" else 0.0)
        else:
            least = z.new_full(n.shape, z_of(p or known or 1))
        if p is None and source == "given":
            usual = (used & (size > z_of(defaults.P))).sum(-1) >= (1 - MOST_MISSING) * n - 1e-9
            least = torch.where(usual, least.clamp(min=z_of(defaults.P)), least)
        each = least[..., None].expand_as(used)
        if recorded is not None and p != 1 and used.shape[-1]:
            own = torch.where(recorded.isnan(), each, recorded)
            each = own if p is None else torch.maximum(own, each)
            lowest = each.masked_fill(~used, math.inf).amin(-1).nan_to_num(posinf=0.0)
            least = torch.where(least > 0, torch.minimum(least, lowest), lowest)
        passed = used & ((size > each) | (each == 0))
        return cls(each, passed, least, n - passed.sum(-1) > (MOST_MISSING * n).clamp(min=1))

    @property
    def p(self) -> Tensor:
        return normal_log_p(self.least).exp()


class Tails(NamedTuple):
    """A standard normal error e, given that |t + h·e| passed a threshold, for t ≥ 0 and h > 0."""

    above: Tensor  # e exceeds this,
    below: Tensor  # or is under minus this
    upper: Tensor  # the density at those two bounds
    lower: Tensor

    @classmethod
    def of(cls, t: Tensor, h: Tensor, threshold: Tensor | float) -> "Tails":
        above, below = (threshold - t) / h, (threshold + t) / h
        # Everything is divided by the density at the nearer bound, so that nothing underflows.
        exponent, above = (above - below) * (above + below) / 2, above.clamp(min=FAR)
        if exponent.is_cpu and is_concrete(exponent) and exponent.numel() and exponent.max() < -FAR * FAR / 8:
            return cls(above, below, mills_ratio(above).reciprocal(), exponent.new_zeros(()))  # as is usual
        ratio = exponent.clamp(min=-300).exp()
        upper = torch.addcmul(mills_ratio(above), ratio, mills_ratio(below)).reciprocal()
        return cls(above, below, upper, upper * ratio)

    @property
    def mean(self) -> Tensor:
        return self.upper - self.lower

    @property
    def square(self) -> Tensor:
        return torch.addcmul(self.above * self.upper, self.below, self.lower) + 1


def describe_selection(row: Row) -> str:
    if row["p_selection"] == 1:
        return "the variants are taken to have been chosen in another study; if they were not, state p_selection"
    return f"the variants are taken to have been chosen at p < {row['p_selection']:.2g} in the exposure's own study"
