"""Refit the mixture to bootstrap samples of the variants."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchmr.inference.draws import Draws
from torchmr.inference.objective import Problems, Solution
from torchmr.inference.resample import mean_and_variance, replicate
from torchmr.inference.solve import solve
from torchmr.methods.pcmr.fitting import SAME_SLOPE, Fitted, Fitter
from torchmr.methods.pcmr.mixture import MixtureData
from torchmr.methods.pcmr.sample import Sample, ratio_quantiles

LAST_STEP = 3e-4  # which leaves a refit about 1e-7 standard errors from its optimum


class Refits(NamedTuple):
    slopes: Tensor  # [pair, replicate, cluster], ascending; NaN where the refit failed
    largest: Tensor  # [pair, replicate]
    tied: Tensor

    @classmethod
    def blank(cls, fitted: Fitted) -> "Refits":
        """No bootstrap: one failed refit for each pair, so that all that rests on it is NaN."""
        slopes = torch.full_like(fitted.shares.T[:, None], math.nan)
        return cls(slopes, fitted.largest[:, None], torch.ones_like(fitted.converged)[:, None])

    def without(self, pairs: Tensor) -> "Refits":
        return Refits(self.slopes.masked_fill(pairs[:, None, None], math.nan), self.largest, self.tied | pairs[:, None])

    @property
    def failed(self) -> Tensor:
        """The share of each pair's refits that did not converge."""
        return self.slopes[..., 0].isnan().double().mean(1)

    @property
    def separation(self) -> Tensor:
        """D: the squared distance between the smallest and largest slope, over their variances."""
        mean, variance = mean_and_variance(self.slopes.mT)
        distance = (mean[:, -1] - mean[:, 0]).square()
        return torch.where(distance == 0, 0.0, distance / (variance[:, -1] + variance[:, 0]))


def resampled(fitter: Fitter, sample: Sample, source: Tensor, draws: Draws) -> Problems:
    """Bootstrap samples of the pairs `source`, each holding a variant once with its count.

    About 37% of the variants are not drawn, and leaving them out saves as much of every pass.
    """
    data = [*sample.ratios, sample.mask]
    count = _Counted(fitter.mixture.clusters)
    counts, place, slopes = fitter.plan.call(count, [draws.key], data, rows=source, axis=0)
    most = int(place[:, -1].max()) if len(source) else 1
    # Column 0 takes the variants that were not drawn. Unfilled places keep the first variant, with no count.
    slots = torch.arange(counts.shape[1], device=source.device).expand_as(place)
    slots = place.new_zeros(len(source), most + 1).scatter_(1, place * (counts > 0), slots)[:, 1:]
    kept = counts.gather(1, slots) * (torch.arange(most, device=source.device) < place[:, -1:])
    flat = (slots + source[:, None] * counts.shape[1]).flatten()
    columns = [column.flatten().index_select(0, flat).view_as(kept) for column in sample.variants[:-1]]
    return fitter.problems(MixtureData._make([*columns, kept]), slopes.T, sample.direct_start[source])


@dataclass(frozen=True)
class _Counted:
    """How often each variant is drawn, how many have been drawn up to it, and the slopes to start from."""

    clusters: int

    def __call__(self, key: Tensor, ratios: Tensor, order: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
        counts = Draws(key).counts(mask.sum(1), mask.shape[1])
        return counts, (counts > 0).cumsum(1), ratio_quantiles(ratios, counts.gather(1, order), self.clusters)


def handover(n: Tensor) -> Tensor:
    """The gain at which a refit leaves EM. Few variants give many optima, so they stay with it longer."""
    return torch.minimum(n.double() / 500, (n.double() / 300).square())


@torch.no_grad()
def bootstrap(fitter: Fitter, sample: Sample, draws: Draws, times: int, *, shares: bool = True) -> Refits:
    """Without `shares`, the largest cluster is not looked for."""
    clusters = fitter.mixture.clusters

    def refit(source: Tensor, draws: Draws) -> tuple[Tensor, ...]:
        problems = resampled(fitter, sample, source, draws)
        solution = solve(problems, fitter.solver, fitter.plan, handover(sample.n[source]), LAST_STEP)
        theta = fitter.ascending(solution.theta)
        slopes = theta[:clusters].masked_fill(~solution.converged, math.nan)
        coincide = slopes[-1] - slopes[0] < SAME_SLOPE * (1 + slopes[0].abs())
        slopes = torch.where(coincide, slopes.mean(0), slopes).T
        fitter.plan.advance(len(source))
        if not shares:
            return slopes, torch.zeros_like(source), coincide
        fitted = fitter.describe(Solution(theta, solution.converged), MixtureData(*problems.data))
        return slopes, fitted.largest, fitted.tied | ~solution.converged

    width = max(sample.x.shape[1], fitter.mixture.solver_width)
    return Refits(*replicate(refit, draws, times, width, fitter.plan))
