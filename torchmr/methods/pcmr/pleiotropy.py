"""The pleiotropy test: is D larger than in data with one slope?"""

import math

import torch
from torch import Tensor

from torchmr.inference.draws import Draws
from torchmr.inference.execution import Plan, join
from torchmr.inference.resample import replicate
from torchmr.inference.tails import chi2_log_p
from torchmr.methods.pcmr.background import Background
from torchmr.methods.pcmr.bootstrap import bootstrap
from torchmr.methods.pcmr.fitting import Fitter
from torchmr.methods.pcmr.sample import Sample

# The search for c. A parabola through the best three points is right to about 0.1%.
DF_RANGE, DF_POINTS = (0.01, 10.0), 128
DF_RESAMPLES = 200


@torch.no_grad()
def null_separations(
    fitter: Fitter, sample: Sample, slope: Tensor, noise: Background | Tensor, draws: Draws, sets: int, times: int
) -> tuple[Tensor, ...]:
    """D in `sets` data sets whose only slope is `slope`, and the share of refits that failed: [pair, set].

    Outcome noise comes from the background, or else from the model with `noise` as its σ².
    """
    width = sample.x.shape[1]

    def separation(source: Tensor, draws: Draws) -> tuple[Tensor, ...]:
        part = sample[source]
        if isinstance(noise, Background):
            picks = noise.first[source, None] + draws.fork("variant").integers(noise.size[source], width)
            y, sy = (values[picks] / part.unit_y[:, None] for values in (noise.y, noise.sy))
        else:
            direct = noise[source, None] * (draws.fork("state").uniform(width) < 0.5)
            y, sy = (part.sy.square() + direct).sqrt() * draws.fork("outcome").normal(width), part.sy
        x = part.x + part.sx * draws.fork("exposure").normal(width)
        null = part.with_outcome(slope[source, None] * x + y, sy)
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
