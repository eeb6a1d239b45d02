"""The likelihood ratio test of the largest cluster's slope, and the interval of the slopes that it does not reject."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchmr.inference.execution import join
from torchmr.inference.objective import Problems
from torchmr.inference.solve import solve
from torchmr.inference.tails import Z_95
from torchmr.methods.pcmr.fitting import Fitted, Fitter
from torchmr.methods.pcmr.mixture import MixtureData
from torchmr.methods.pcmr.sample import Sample

# What takes up the variants that the held slope no longer fits, at each start of a refit.
SPREADS = ("nothing", "held cluster", "other clusters", "direct effects")
# The slopes that are tried on either side of the estimate, in its least possible standard errors.
DISTANCES = (1, 2, 3, 4.5, 6.5, 9, 12, 16, 22, 30, 45, 70, 120, 300, 1000)
REFINEMENTS = 4
HANDOVER = 1.0  # from EM to Newton; with so many starts, it need not be late
LAST_STEP = 1e-3  # the statistic is then right to about 1e-10


class Interval(NamedTuple):
    low: Tensor
    high: Tensor
    pieces: Tensor


@dataclass(frozen=True)
class Causality:
    fitter: Fitter
    fitted: Fitted
    sample: Sample

    @torch.no_grad()
    def statistic(self, slopes: Tensor) -> Tensor:
        """χ²(1) for each of the [pair, value] slopes. NaN where no refit converged."""
        pairs, held = (
            torch.arange(len(slopes), device=slopes.device).repeat_interleave(slopes.shape[1]),
            slopes.flatten(),
        )
        mixture = self.fitter.mixture
        width = len(SPREADS) * mixture.clusters * max(self.sample.x.shape[1], mixture.solver_width)
        (restricted,) = join(
            [(self._best(pairs[run], held[run]),) for run in self.fitter.plan.chunks(len(held), width)]
        )
        whole = _score(self.fitted, self.fitted.shares, self.sample.n)
        return (2 * (whole[:, None] - restricted.view_as(slopes))).clamp(min=0)

    def _best(self, pairs: Tensor, held: Tensor) -> Tensor:
        """The likelihood has several optima. So each fitted slope is given up in turn, from each of the `SPREADS`."""
        fitter, fitted, mixture = self.fitter, self.fitted, self.fitter.mixture
        clusters, cluster = mixture.clusters, torch.arange(mixture.clusters, device=held.device)[:, None]
        spreads = [
            each
            for each in SPREADS
            if (mixture.random or "cluster" not in each) and (clusters > 1 or "other" not in each)
        ]
        theta, largest = fitted.theta.detach()[:, pairs], fitted.largest[pairs]
        pinned, own, n = cluster == largest, theta.gather(0, largest[None]), self.sample.n[pairs].double()
        # The variance of slopes about the held one, were that all that the clusters had.
        gap = (theta[:clusters] - held).square().mean(0) + 1 / n
        size = self.sample.x.detach().square().sum(1)[pairs] / n

        starts = []
        for given_up in range(clusters):
            slopes = torch.where(pinned, held, torch.where(cluster == given_up, own, theta[:clusters]))
            for spread in spreads:
                start = mixture.start(slopes, self.sample.direct_start[pairs])
                if spread == "direct effects":
                    start[mixture.direct] = theta[mixture.direct] + 2 * gap * size + 1
                elif spread != "nothing":
                    start[clusters : mixture.direct] = (pinned == (spread == "held cluster")) * (gap + 1 / size)
                starts.append(start)
        source, start = pairs.repeat(len(starts)), torch.cat(starts, 1)
        variants = MixtureData(*(column.detach()[source] for column in self.sample.variants))
        lower, upper = mixture.bounds(start)
        for bound in (lower, upper):
            bound[:clusters] = torch.where(pinned.repeat(1, len(starts)), start[:clusters], bound[:clusters])
        solution = solve(
            Problems(mixture, variants, start, lower, upper), fitter.solver, fitter.plan, HANDOVER, LAST_STEP
        )
        null = fitter.describe(solution, variants)
        fitter.plan.advance(len(source))
        scores = _score(null, fitted.shares[:, source], self.sample.n[source]).masked_fill(~null.converged, -math.inf)
        return scores.view(len(starts), len(pairs)).amax(0).nan_to_num(math.nan, neginf=math.nan)

    @torch.no_grad()
    def interval(self, at_zero: Tensor) -> Interval:
        """The piece of the 95% set that holds the estimate, extended to 0 if the statistic `at_zero` accepts that."""
        estimate = self.fitted.theta.detach().gather(0, self.fitted.largest[None])[0]
        x, sx, sy = (values.detach() for values in (self.sample.x, self.sample.sx, self.sample.sy))
        least = (x.square() / (sy.square() + (estimate[:, None] * sx).square())).sum(1).rsqrt()
        sides = x.new_tensor([-1.0, 1.0])[:, None]
        # A narrow piece about another cluster's slope could lie between two of the usual distances.
        others = self.fitted.theta.detach()[: self.fitter.mixture.clusters].T - estimate[:, None]
        farthest = (sides * others[:, None]).amax(2, keepdim=True).clamp(min=least[:, None, None] / 2)
        distances = torch.cat([(least[:, None, None] * x.new_tensor(DISTANCES)).expand(-1, 2, -1), farthest], 2)

        def excess(distances: Tensor) -> Tensor:
            """Above 0 where the test rejects. A refit that fails rejects nothing."""
            slopes = estimate[:, None, None] + sides * distances
            return self.statistic(slopes.flatten(1)).sqrt().nan_to_num(0.0).view_as(distances) - Z_95

        # 0 joins the slopes of its side, so that the interval cannot pass over it.
        towards, away = sides * estimate[:, None, None] <= 0, estimate.abs()[:, None, None]
        values = torch.cat([excess(distances), torch.where(towards, at_zero.sqrt()[:, None, None] - Z_95, -Z_95)], 2)
        distances, order = torch.cat([distances, towards * away], 2).sort(2)
        distances = torch.nn.functional.pad(distances, (1, 0))
        values = torch.nn.functional.pad(values.gather(2, order), (1, 0), value=-Z_95)

        rejected = values > 0
        first = rejected.byte().argmax(2, keepdim=True).clamp(min=1)
        inner, outer, below, above = (each.gather(2, at) for each in (distances, values) for at in (first - 1, first))
        for step in range(REFINEMENTS + 1):  # false position, since the statistic's root is nearly straight
            share = (below / (below - above)).nan_to_num(0.5)
            middle = torch.lerp(
                inner, outer, share.clamp(0.1, 0.9) if step < REFINEMENTS - 2 else share.clamp(1e-9, 1 - 1e-9)
            )
            if step < REFINEMENTS:
                inside = (found := excess(middle)) <= 0
                inner, below = torch.where(inside, middle, inner), torch.where(inside, found, below)
                outer, above = torch.where(inside, outer, middle), torch.where(inside, above, found)
        reach = middle.masked_fill(~rejected.any(2, keepdim=True), math.inf)
        reach = torch.where(towards & (at_zero <= Z_95**2)[:, None, None], torch.maximum(reach, away), reach)
        pieces = (rejected[..., :-1] & ~rejected[..., 1:] & (distances[..., 1:] > reach)).sum((1, 2))
        low, high = (estimate[:, None] + (sides * reach)[..., 0]).unbind(1)
        return Interval(low, high, 1.0 + pieces.double())


def _score(fit: Fitted, shares: Tensor, n: Tensor) -> Tensor:
    return fit.value + n * (fit.shares.xlogy(shares).sum(0) + fit.states.xlogy(fit.states).sum(0))
