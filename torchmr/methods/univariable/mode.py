"""The simple and weighted modes: the highest point of a kernel density of the variants' ratios."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from torchmr.data.batch import Batch
from torchmr.data.block import Block
from torchmr.data.options import between, replicates
from torchmr.engine.fitter import Fit, Job, Runs
from torchmr.engine.method import Method
from torchmr.engine.ratios import Ratios, screen_ratios
from torchmr.engine.terms import only_estimate, t_term
from torchmr.inference.execution import Plan
from torchmr.inference.implicit import first_order_only
from torchmr.inference.ordering import order_rows
from torchmr.inference.resample import perturb, quantiles

MAD_TO_SD = 1.4826
ROOT = math.sqrt(0.5 / math.log(2))  # in units of h/ROOT the kernel is 2^(−d²), and exp2 is the quick exponential
FAR = 1e6  # in bandwidths: where unused variants are put
# (quantiles at which the density is compared, peaks climbed from the best of those, Newton steps). A climb ends
# within rounding for the estimate, and within about a thousandth of a bandwidth for a redraw.
SEARCH, REDRAW_SEARCH = (256, 8, 40), (20, 2, 3)


class Mode(Method):
    """The most common ratio, which is right if the largest group of variants with one ratio is valid.

    It needs three variants. The estimate is the density's true maximum, not a point of a grid, and is
    differentiable except where two peaks tie. The standard error is 1.4826 times the median absolute deviation
    over redraws of the ratios. See docs/classical.md.

    Parameters
    ----------
    bandwidth : float
        A multiple of the modified Silverman rule.
    n_boot : int
        Redraws. 0 leaves only the estimate.
    """

    weighted: ClassVar[bool]
    runs = Runs(shares_blocks=True, reweighted_by="counts")
    assumes = "valid variants are the largest group with one ratio"
    paper = (
        "Hartwig, Davey Smith and Bowden (2017). Robust inference in summary data Mendelian randomization via the "
        "zero modal pleiotropy assumption. International Journal of Epidemiology."
    )

    def __init__(self, bandwidth: float = 1.0, *, n_boot: int = 1000) -> None:
        super().__init__()
        self.bandwidth = between("bandwidth", bandwidth, 0, math.inf)
        self.n_boot = replicates("n_boot", n_boot)

    def min_snps(self, data: Batch) -> int:
        return 3

    @property
    def footprint(self) -> int:
        return 2 * self.n_boot

    @property
    def fits(self) -> int:
        return self.n_boot

    def screen(self, block: Block, job: Job, status: Tensor) -> Tensor:
        return screen_ratios(block, status, 3)

    def weights(self, ratios: Ratios, counts: Tensor) -> Tensor:
        weights = ratios.used * counts / (ratios.second_order if self.weighted else 1)
        return weights / weights.sum(1, keepdim=True)

    def fit_block(self, block: Block, job: Job) -> Fit:
        ratios = Ratios.of_block(block)
        # The two modes redraw the same ratios, so one pass sorts them for both.
        twins = [m for m in job.together if isinstance(m, Mode) and m.options == self.options] or [self]
        weights = [twin.weights(ratios, block.counts()) for twin in twins]
        spreads = job.once(f"redraws {self.options}", lambda: self._redraw(ratios, weights, job))
        estimate = self._estimate(ratios, weights[twins.index(self)], job.plan)
        return Fit({"causal": only_estimate(t_term(estimate, spreads[:, twins.index(self)], ratios.used.sum(1) - 1))})

    def _estimate(self, ratios: Ratios, weights: Tensor, plan: Plan) -> Tensor:
        values, order = ratios.ratio.masked_fill(~ratios.used, math.inf).sort(1)
        used, weights = ratios.used.gather(1, order), weights.gather(1, order)
        points, centre, unit = _standardise(values, used, self.bandwidth)
        with torch.no_grad():
            runs = plan.chunks(len(points), points.shape[1] * SEARCH[0] // 8, cached=True)
            peak = torch.cat([_highest(points[run], weights[run], *SEARCH) for run in runs])
        # A step of length 0 that carries the peak's gradient.
        _, slope, curvature = _derivatives(peak[:, None], points, weights)
        step = (slope - slope.detach()) / curvature.detach().clamp(min=1e-12)
        return centre[:, 0] + unit[:, 0] * first_order_only(peak + step[:, 0])

    def _redraw(self, ratios: Ratios, weights: Sequence[Tensor], job: Job) -> Tensor:
        """The standard error under each set of weights, as [pair, set]."""
        if not self.n_boot:
            return ratios.ratio.new_full((len(ratios.ratio), len(weights)), math.nan)
        centres = ratios.ratio.masked_fill(~ratios.used, math.inf)
        used = torch.arange(centres.shape[1], device=centres.device) < ratios.used.sum(1, keepdim=True)
        data = [centres, ratios.second_order.sqrt(), used, *weights]
        modes = perturb(_Redrawn(self.bandwidth, len(weights)), data, self.n_boot, 1, job.seed, job.plan).mT
        return MAD_TO_SD * quantiles((modes - quantiles(modes, (0.5,))[0][..., None]).abs(), (0.5,))[0]


class SimpleMode(Mode):
    __doc__ = Mode.__doc__
    name, weighted = "simple_mode", False


class WeightedMode(Mode):
    __doc__ = Mode.__doc__
    name, weighted = "weighted_mode", True


@dataclass(frozen=True)
class _Redrawn:
    """The modes of redrawn ratios under each of several sets of weights, as [pair, replicate, set]."""

    bandwidth: float
    sets: int

    def __call__(self, centres: Tensor, errors: Tensor, used: Tensor, *rest: Tensor) -> tuple[Tensor]:
        weights, noise = rest[: self.sets], rest[-1]
        values = torch.addcmul(centres[:, None], errors[:, None], noise)
        order = order_rows(values)
        points, centre, unit = _standardise(values.gather(2, order), used[:, None], self.bandwidth)
        ordered = [own[:, None].expand_as(order).gather(2, order).flatten(0, 1) for own in weights]
        peaks = [_highest(points.flatten(0, 1), own, *REDRAW_SEARCH).view(order.shape[:2]) for own in ordered]
        return (centre + unit * torch.stack(peaks, 2),)


def _standardise(values: Tensor, used: Tensor, bandwidth: float) -> tuple[Tensor, Tensor, Tensor]:
    """Sorted values as kernel units from their median; that median; and the unit."""
    n = used.sum(-1, keepdim=True)
    middle = torch.cat([(n - 1) // 2, n // 2], -1).expand(*values.shape[:-1], 2)
    centre = values.gather(-1, middle).mean(-1, keepdim=True)
    offsets = values - centre
    deviation = MAD_TO_SD * _median_size(offsets, n)
    offsets = offsets.masked_fill(~used, 0.0)
    variance = (offsets.square().sum(-1, keepdim=True) - offsets.sum(-1, keepdim=True).square() / n) / (n - 1)
    # If over half of the ratios are equal the rule gives 0, and they are the mode.
    unit = torch.minimum(variance.clamp(min=1e-300).sqrt(), deviation) * (0.9 * bandwidth / ROOT * n.double() ** -0.2)
    points = (offsets / unit.masked_fill(unit == 0, 1.0)).clamp(-FAR, FAR)
    return points.masked_fill(~used, FAR), centre, unit


def _median_size(offsets: Tensor, n: Tensor) -> Tensor:
    """The median of |offset| over the first `n` of sorted offsets, after which they are inf.

    The k smallest in size lie side by side, so no second sort is needed: the k-th is the least reach of any k in a row.
    """
    width, sizes = offsets.shape[-1], []
    for span, starts in (((n - 1) // 2, width // 2 + 1), (n // 2, (width + 1) // 2)):
        ends = (torch.arange(starts, device=n.device) + span).expand(*offsets.shape[:-1], starts)
        sizes.append(torch.maximum(-offsets[..., :starts], offsets.gather(-1, ends)).amin(-1, keepdim=True))
    return (sizes[0] + sizes[1]) / 2


def _derivatives(at: Tensor, points: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The density at [row, start], and its slope and minus its curvature, both over 2·log 2."""
    distance = points[:, None] - at[..., None]
    kernel = (
        torch.addcmul(distance.new_zeros(()), distance, distance, value=-1).clamp(min=-700).exp2() * weights[:, None]
    )
    pull, density = kernel * distance, kernel.sum(2)
    return density, pull.sum(2), density - (pull * distance).sum(2) / ROOT**2


def _highest(points: Tensor, weights: Tensor, levels: int, peaks: int, steps: int) -> Tensor:
    """The density's maximum for sorted [row, snp] points.

    The highest peak holds far more than 1/levels of the weight, so weighted quantiles cannot all miss it, and no
    outlier can spread them out as it would a grid.
    """
    shares = (torch.arange(levels, dtype=points.dtype, device=points.device) + 0.5) / levels
    places = torch.searchsorted(weights.cumsum(1), shares.expand(len(points), -1).contiguous())
    starts = points.gather(1, places.clamp(max=points.shape[1] - 1))
    # Starts need only be ranked roughly, which single precision does at twice the speed.
    narrow, light = points.float(), weights.float()
    heights = torch.cat(
        [
            (narrow[:, None] - group[..., None]).square_().clamp_(max=100).neg_().exp2_().mul_(light[:, None]).sum(2)
            for group in starts.float().split(max(2, levels // 5), 1)
        ],
        1,
    )
    beside = torch.nn.functional.pad(heights, (1, 1))
    # Local peaks first, then the other starts by height, which finds peaks that hide between two starts.
    ranks = heights + ((heights > beside[:, :-2]) & (heights >= beside[:, 2:])) * 0.2 * heights.amax(1, keepdim=True)
    ranks = ranks.masked_fill(torch.nn.functional.pad(starts.diff() == 0, (1, 0)), -1.0)
    best = []
    for _ in range(peaks):  # topk would give each short row a whole block of a GPU's threads
        best.append(ranks.argmax(1, keepdim=True))
        ranks = ranks.masked_fill(torch.arange(levels, device=ranks.device) == best[-1], -2.0)
    at = starts.gather(1, torch.cat(best, 1))
    for _ in range(steps):
        density, slope, curvature = _derivatives(at, points, weights)
        step = (slope / torch.maximum(curvature, 0.02 * density + 1e-300)).clamp(-0.4, 0.4)
        at = at + step
        if steps > REDRAW_SEARCH[2] and not (step.abs() > 1e-8).any():
            break
    return at.gather(1, (density + slope * step / (2 * ROOT**2)).argmax(1, keepdim=True))[:, 0]
