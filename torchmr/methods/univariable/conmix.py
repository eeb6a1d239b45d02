"""The contamination mixture."""

import math

import torch
from torch import Tensor

from torchmr.data.batch import Batch
from torchmr.data.block import Block
from torchmr.data.options import between
from torchmr.engine.corrected import without_attenuation
from torchmr.engine.fitter import Fit, Job, Runs
from torchmr.engine.method import Method
from torchmr.engine.ratios import Ratios, screen_ratios
from torchmr.engine.regression import Sums
from torchmr.engine.terms import only_estimate, p_columns
from torchmr.inference.tails import Z_95, chi2_log_p


class ConMix(Method):
    """Let each variant's ratio be valid, N(θ, s²), or not, N(0, ψ² + s²), whichever is likelier.

    It assumes that the valid variants are the largest group with one ratio, and needs three variants. The
    likelihood is quadratic between the points where a variant changes sides, so its maximum and the confidence set
    are exact. The estimate is differentiable for its valid set. See docs/classical.md.

    Parameters
    ----------
    psi : float, optional
        The sd of invalid ratios, in the estimate's units. By default 1.5 times the sd of all the ratios.
    """

    name = "conmix"
    assumes = "valid variants are the largest group with one ratio"
    paper = (
        "Burgess, Foley, Allara, Staley and Howson (2020). A robust and efficient method for Mendelian "
        "randomization with hundreds of genetic variants. Nature Communications."
    )
    runs = Runs(shares_blocks=True)

    def __init__(self, psi: float | None = None) -> None:
        super().__init__()
        self.psi = None if psi is None else between("psi", psi, 0, math.inf)

    def min_snps(self, data: Batch) -> int:
        return 3

    def breadth(self, data: Batch) -> int:
        return 3

    def screen(self, block: Block, job: Job, status: Tensor) -> Tensor:
        return screen_ratios(block, status, 3)

    def fit_block(self, block: Block, job: Job) -> Fit:
        block = without_attenuation(block)
        ratio, variance, _, used = Ratios.of_block(block)
        with torch.no_grad():
            n = used.sum(1, keepdim=True)
            spread = ((ratio - ratio.sum(1, keepdim=True) / n).square() * used).sum(1, keepdim=True) / (n - 1)
            psi = 1.5 * spread.sqrt() if self.psi is None else torch.full_like(spread, self.psi)
            # Twice the log-likelihood that a variant gains by being valid, when θ is its own ratio.
            gain = ((psi.square() / variance).log1p() + ratio.square() / (psi.square() + variance)) * used
            ends, peaks, information, heights = _pieces(ratio, variance, gain)
            best = peaks.gather(1, heights.argmax(1, keepdim=True))
            valid = used & ((ratio - best).square() <= gain * variance)
        weights, count = valid / variance, valid.sum(1).double()
        total = weights.sum(1).masked_fill(count == 0, 1.0)
        estimate = (weights * ratio).sum(1) / total
        with torch.no_grad():
            q = (weights * (ratio - estimate[:, None]).square()).sum(1)
            dispersion, top = (q / (count - 1).clamp(min=1)).clamp(min=1), (gain * valid).sum(1) - q
            floor = (top - Z_95**2 * dispersion)[:, None]
            half = ((heights - floor) / information).sqrt()
            low, high = peaks - half, peaks + half
            inside, unbounded = (half >= 0) & (information > 0), floor[:, 0] <= 0
            pieces = (inside & (low > ends[:, :-1]) & (low <= ends[:, 1:])).sum(1).double().masked_fill(unbounded, 1.0)
            low, high = (
                -(-side * end).masked_fill(~inside, -math.inf).amax(1).masked_fill(unbounded, math.inf) * side
                for side, end in ((1, low), (-1, high))
            )
            statistic = (top - (gain - ratio.square() / variance).clamp(min=0).sum(1)).clamp(min=0) / dispersion
            # Without heterogeneity, which variants seem invalid is chance, so the slope of them all cannot be rejected.
            line = Sums.of(used.double(), ratio, used / variance).line()
            alike = chi2_log_p(line.q, n[:, 0] - 1) > math.log(0.05)
            low = torch.where(alike, torch.minimum(low, line.slope - Z_95 * line.se_fixed), low)
            high = torch.where(alike, torch.maximum(high, line.slope + Z_95 * line.se_fixed), high)
            statistic = torch.where(alike, torch.minimum(statistic, (line.slope / line.se_fixed).square()), statistic)
        columns = {"estimate": estimate, "se": (dispersion / total.detach()).sqrt(), "ci_low": low, "ci_high": high}
        columns |= p_columns(chi2_log_p(statistic, statistic.new_ones(())))
        return Fit(
            {"causal": only_estimate(columns) | {"n_valid": count, "n_intervals": pieces, "psi": psi[:, 0]}},
            variants={"valid": valid},
        )


def _pieces(ratio: Tensor, variance: Tensor, gain: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The ends of the stretches with one valid set, and each one's parabola: its peak, curvature and height.

    A parabola never exceeds the likelihood, even outside its own stretch.
    """
    weight, reach = (gain > 0) / variance, (gain * variance).sqrt()
    centre = (weight * ratio).sum(1, keepdim=True) / weight.sum(1, keepdim=True).clamp(min=1e-300)
    offset = ratio - centre
    ends, order = torch.cat([ratio - reach, ratio + reach], 1).sort(dim=1, stable=True)
    terms = torch.stack([(gain > 0).double(), weight, weight * offset, gain - weight * offset.square()])
    members, information, pull, level = (
        torch.cat([terms, -terms], 2).gather(2, order.expand(4, -1, -1)).cumsum(2)[..., :-1]
    )
    # Adding and removing weights leaves rounding where no variant is valid.
    empty = (members < 0.5) | (information <= 1e-12 * weight.sum(1, keepdim=True))
    peaks = (pull / information).masked_fill(empty, 0.0)
    return ends, peaks + centre, information.masked_fill(empty, 0.0), (level + pull * peaks).masked_fill(empty, 0.0)
