"""The pleiotropy test: is D larger than in data with one slope?"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchmr.inference.draws import Draws
from torchmr.inference.execution import Plan, join
from torchmr.inference.resample import MOST_FAILED, replicate
from torchmr.inference.tails import Z_95, chi2_log_p
from torchmr.methods.pcmr.background import Background
from torchmr.methods.pcmr.bootstrap import bootstrap
from torchmr.methods.pcmr.fitting import Fitted, Fitter
from torchmr.methods.pcmr.mixture import Mixture
from torchmr.methods.pcmr.sample import Sample

# The search for c. A parabola through the best three points is right to about 0.1%.
DF_RANGE, DF_POINTS = (0.01, 10.0), 128
DF_RESAMPLES = 200
VERDICTS, MOST_SETS = (0.05, 0.2), 1000  # the levels at which the paper reads the test
# The search for the direct effects, whose variances are in units of the typical sy².
SHARES, VARIANCES = (0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.5, 0.75, 1.0), tuple(0.1 * 1.7**step for step in range(24))


class Direct(NamedTuple):
    """The share of each pair's variants that have a direct effect, and its variance."""

    share: Tensor
    variance: Tensor

    def select(self, rows: Tensor) -> "Direct":
        return Direct(self.share[rows], self.variance[rows])

    @classmethod
    @torch.no_grad()
    def of(cls, mixture: Mixture, fitted: Fitted, sample: Sample) -> "Direct":
        """The likeliest, given the fitted clusters.

        The model's own share is fixed at a half, which turns a few large direct effects into many small ones. Null
        data made so have no outliers to split the clusters, and the test then rejects too often.
        """
        (x, y, vx, vy, overlap, count), theta = sample.variants, fitted.theta[..., None]
        slopes, spread = theta[: mixture.clusters], theta[mixture.clusters : mixture.direct] if mixture.random else 0
        squares = (y - slopes * x - (theta[mixture.direct + 1] if mixture.intercept else 0)).square()
        noise, shares = vy + slopes * (slopes * vx + 2 * overlap) + spread * x.square(), x.new_tensor(SHARES)

        def density(variance: Tensor) -> Tensor:
            return ((-squares / variance / 2).exp() * variance.rsqrt()).sum(0) + 1e-300

        plain = density(noise)
        values = [
            (torch.lerp(plain, density(noise + variance), shares[:, None, None]).log() * count).sum(2)
            for variance in VARIANCES
        ]
        best = torch.cat(values).T.argmax(1)
        return cls(shares[best % len(SHARES)], x.new_tensor(VARIANCES)[best // len(SHARES)])


class NullSets(NamedTuple):
    """For each pair: c and its standard error, the number of sets, and whether too many of their refits failed."""

    degrees: Tensor
    se: Tensor
    sets: Tensor
    failed: Tensor

    def p_range(self, separation: Tensor) -> tuple[Tensor, Tensor]:
        low, high = ((self.degrees + sign * Z_95 * self.se).clamp(*DF_RANGE) for sign in (-1, 1))
        return chi2_log_p(separation, low).exp(), chi2_log_p(separation, high).exp()


@torch.no_grad()
def null_sets(
    fitter: Fitter,
    sample: Sample,
    slope: Tensor,
    noise: Background | Direct,
    separation: Tensor,
    draws: Draws,
    first: int,
    times: int,
) -> NullSets:
    """Fit c to `first` null data sets, and to more for each pair whose verdict they leave to chance."""
    found = NullSets._make([*slope.new_empty(3, len(slope)), torch.zeros_like(slope, dtype=torch.bool)])
    rows, most = torch.arange(len(slope), device=slope.device), max(first, min(MOST_SETS, 10 * first))
    null, failed = slope.new_empty(2, len(slope), 0)
    while True:
        drawn, own = null.shape[1], draws[rows]
        more = null_separations(
            fitter,
            sample[rows],
            slope[rows],
            noise.select(rows),
            own.fork("null").fork(drawn),
            min(most - drawn, max(first, drawn)),
            times,
        )
        null, failed = (torch.cat(each, 1) for each in zip((null, failed), more, strict=True))
        found.degrees[rows], found.se[rows] = fit_degrees(null, own.fork("degrees"), fitter.plan)
        found.sets[rows] = null.shape[1]
        found.failed[rows] = (failed.mean(1) > MOST_FAILED) | ~null.isfinite().all(1)
        low, high = (end[rows, None] for end in found.p_range(separation))
        open_ = ((low <= slope.new_tensor(VERDICTS)) & (slope.new_tensor(VERDICTS) <= high)).any(1) & ~found.failed[
            rows
        ]
        if null.shape[1] >= most or not open_.any():
            return found
        rows, null, failed = rows[open_], null[open_], failed[open_]


@torch.no_grad()
def null_separations(
    fitter: Fitter, sample: Sample, slope: Tensor, noise: Background | Direct, draws: Draws, sets: int, times: int
) -> tuple[Tensor, ...]:
    """D in `sets` data sets whose only slope is `slope`, and the share of refits that failed: [pair, set].

    Outcome noise comes from the background, or else is the data's own with `Direct` effects.
    """
    width = sample.x.shape[1]

    def separation(source: Tensor, draws: Draws) -> tuple[Tensor, ...]:
        part = sample[source]
        own = 1 - part.rho[:, None].square()  # the share of y's error that is not x's too
        if isinstance(noise, Background):
            picks = noise.first[source, None] + draws.fork("variant").integers(noise.size[source], width)
            y, sy = (values[picks] / part.unit_y[:, None] for values in (noise.y, noise.sy))
            y = y * own.sqrt()
        else:
            direct = noise.variance[source, None] * (draws.fork("state").uniform(width) < noise.share[source, None])
            y, sy = (own * part.sy.square() + direct).sqrt() * draws.fork("outcome").normal(width), part.sy
        error = draws.fork("exposure").normal(width)
        y = y - part.rho[:, None] * sy * error
        null = part.with_outcome(slope[source, None] * (part.x + part.sx * error) + y, sy)
        refits = bootstrap(fitter, null, draws.fork("bootstrap"), times, shares=False)
        return refits.separation, refits.failed

    # A null data set stays in memory beside its refits, so these get a part of it.
    return replicate(separation, draws, sets, 8 * width, fitter.plan)


def fit_degrees(null: Tensor, draws: Draws, plan: Plan) -> tuple[Tensor, ...]:
    """The c for which χ²(c) best matches the null values of D, and its standard error by resampling them."""
    runs = plan.chunks(len(null), null.shape[1] * DF_RESAMPLES * 4)
    return join([_fit_degrees(null[run], draws[run], plan) for run in runs])


def _fit_degrees(null: Tensor, draws: Draws, plan: Plan) -> tuple[Tensor, Tensor]:
    pairs, sets = null.shape
    low, high = map(math.log, DF_RANGE)
    grid = torch.linspace(low, high, DF_POINTS, dtype=null.dtype, device=null.device)
    observed = -chi2_log_p(null.sort(1).values[..., None], grid.exp())
    expected = -(torch.arange(sets, 0, -1, dtype=null.dtype, device=null.device) / sets).log()

    size = torch.full_like(draws.key, sets)
    (counts,) = replicate(lambda rows, d: (d.counts(size[rows], sets),), draws, DF_RESAMPLES, sets, plan)
    counts = torch.cat([counts.new_ones(pairs, 1, sets), counts], 1)
    # A value drawn k times takes k ranks in a row, so each sum of squares is two matrix products.
    ranks, running = counts.cumsum(2).long(), torch.cat([expected.new_zeros(1), expected.cumsum(0)])
    matched = running[ranks] - running[ranks - counts.long()]
    loss = counts @ observed.square() - 2 * matched @ observed

    best = loss.argmin(2, keepdim=True).clamp(1, DF_POINTS - 2)
    before, at, after = (loss.gather(2, best + shift) for shift in (-1, 0, 1))
    bend = (before - 2 * at + after).clamp(min=1e-300)
    place = best + ((before - after) / (2 * bend)).clamp(-1, 1)
    degrees = (low + place[..., 0] * (high - low) / (DF_POINTS - 1)).exp()
    resampled = degrees[:, 1:]
    spread = (resampled - resampled.mean(1, keepdim=True)).square().sum(1) / (DF_RESAMPLES - 1)
    return degrees[:, 0], spread.sqrt()
