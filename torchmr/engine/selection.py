"""Which threshold chose a pair's variants, and what that does to their errors."""

import math
from collections.abc import Mapping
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
MOST_APART = 1.5  # a p-value whose z is further than this factor from beta/se is about something else
# An edge has this share of the variants within this width of it, and more than this count as near as the gap below it.
EDGE_SHARE, EDGE_WIDTH, EDGE_COUNT, LOWEST_EDGE = 0.15, 0.5, 6, 3.0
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
        cls, z: Tensor, used: Tensor, columns: Mapping[str, Tensor], selection: Selection | None, p: float | None = None
    ) -> "Threshold":
        """From a stated `p`; else from the `columns` and the `selection` that were recorded; else from the z-scores."""
        size, n, scale = z.abs(), used.sum(-1), None
        if "z_from_p" in columns:  # the choice was by p, which rounding or genomic control can set apart from beta/se
            scale = size / columns["z_from_p"]
            scale = torch.where(scale.log().abs() < math.log(MOST_APART), scale, 1.0)
        judged = size if scale is None else size / scale
        source, known = ("given", None) if selection is None else (selection.source, selection.p)
        if p is None and source != "given":
            least = z.new_full(n.shape, z_of(known or defaults.P) if source == "exposure" else 0.0)
        else:
            least = z.new_full(n.shape, z_of(p or known or 1))
        recorded = columns.get("selection_z") if p != 1 and used.shape[-1] else None
        if p is None and source == "given":
            usual = (used & (judged > z_of(defaults.P))).sum(-1) >= (1 - MOST_MISSING) * n - 1e-9
            least = torch.where(usual, least.clamp(min=z_of(defaults.P)), least)
        floor = least if p is not None else torch.zeros_like(least)
        if recorded is not None:
            lowest = (recorded if scale is None else recorded / scale).masked_fill(~used, math.inf).amin(-1)
            least = torch.where(
                lowest.isfinite() & ((least == 0) | (lowest < 0.8 * least)), torch.maximum(lowest, floor), least
            )
        if p is None and source in ("given", "exposure") and used.shape[-1]:
            edge = _edge(judged.masked_fill(~used, math.inf), n, least)
            floor = edge if recorded is None else edge * (least > 0)
            least = torch.maximum(least, floor)
        each, floor = (
            (own[..., None] if scale is None else own[..., None] * scale).expand_as(used) for own in (least, floor)
        )
        if recorded is not None:
            each = torch.where(recorded.isnan(), each, torch.maximum(recorded, floor))
        passed = used & ((size > each) | (each == 0))
        return cls(each, passed, least, n - passed.sum(-1) > (MOST_MISSING * n).clamp(min=1))

    @property
    def p(self) -> Tensor:
        return normal_log_p(self.least).exp()


def _edge(size: Tensor, n: Tensor, least: Tensor) -> Tensor:
    """Where the z-scores stop abruptly above `least`, as only a threshold makes them do; or else 0."""
    lowest = size.amin(-1)
    above = size - lowest[..., None]
    crowd = (above < EDGE_WIDTH).sum(-1)
    # As many would be expected in the empty stretch below the lowest.
    as_near = (above < (lowest - least).clamp(max=EDGE_WIDTH)[..., None]).sum(-1)
    abrupt = (lowest > LOWEST_EDGE) & (crowd >= EDGE_SHARE * n) & (as_near > EDGE_COUNT)
    return torch.where(abrupt, lowest - EDGE_WIDTH / crowd.double().clamp(min=1), 0.0)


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
        return "the variants are taken to have been chosen in other people, so there is no winner's curse to correct"
    return f"the variants are taken to have been chosen at p < {row['p_selection']:.2g} in the exposure's own study"
