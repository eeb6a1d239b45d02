"""MR-PRESSO: the global, outlier and distortion tests."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchmr.data.batch import Batch
from torchmr.data.block import Block
from torchmr.data.options import between, replicates
from torchmr.data.status import Status, flag
from torchmr.data.summary import Row, number
from torchmr.engine.fitter import Fit, Job, Runs
from torchmr.engine.method import Method
from torchmr.engine.regression import Sums
from torchmr.engine.terms import Columns, blank, t_term
from torchmr.inference.draws import Draws
from torchmr.inference.resample import perturb, replicate
from torchmr.inference.tails import normal_log_p

LEAST_KEPT = 3


class PRESSO(Method):
    """Test for pleiotropy, find the outlying variants, and estimate the slope without them.

    It assumes that most variants are valid, and needs four. Outlier p-values are exact, so they resolve at any
    number of variants. The estimate is differentiable for its set of outliers. See docs/classical.md.

    Parameters
    ----------
    threshold : float
        For the global test, and for the Bonferroni-corrected outlier tests.
    n_boot : int
        Simulations for the global and distortion tests. 0 skips them, and so removes no outlier.
    """

    name = "presso"
    assumes = "all but a few outlying variants are valid"
    paper = (
        "Verbanck, Chen, Neale and Do (2018). Detection of widespread horizontal pleiotropy in causal relationships"
        " inferred from Mendelian randomization between complex traits and diseases. Nature Genetics."
    )
    runs = Runs(shares_blocks=True)

    def __init__(self, threshold: float = 0.05, *, n_boot: int = 1000) -> None:
        super().__init__()
        self.threshold, self.n_boot = between("threshold", threshold, 0, 1), replicates("n_boot", n_boot)
        if self.n_boot and 1 / (1 + self.n_boot) >= self.threshold:
            raise ValueError(
                f"With n_boot={n_boot}, the global p can never be below the threshold {threshold}. Raise it."
            )

    def min_snps(self, data: Batch) -> int:
        return LEAST_KEPT + 1

    @property
    def footprint(self) -> int:
        return self.n_boot

    @property
    def fits(self) -> int:
        return self.n_boot

    def screen(self, block: Block, job: Job, status: Tensor) -> Tensor:
        return flag(Status.NO_EXPOSURE_EFFECT, (block["beta_exposure"] != 0).sum(1) < 2, status)

    def fit_block(self, block: Block, job: Job) -> Fit:
        (x, sx, y, sy), mask = block.pair(), block["mask"]
        x, sx, y = x / sy, sx * mask / sy, y / sy
        with torch.no_grad():
            slopes = without_each(x, y)
            residuals = y - slopes * x
            observed, data = residuals.square().sum(1), [x, sx, slopes * x, mask.double()]
            simulated = perturb(_simulated_rss, data, self.n_boot, 2, job.seed, job.plan)
            global_p = self._share(simulated > observed[:, None])
            log_p = (
                normal_log_p(residuals / (1 + (slopes * sx).square()).sqrt()) + block["n_snps"][:, None].double().log()
            )
            outlier_p = log_p.clamp(max=0).exp()
            outliers = mask & (global_p[:, None] < self.threshold) & (outlier_p <= self.threshold)
        raw, corrected, kept = _regression(x, y, mask), _regression(x, y, mask & ~outliers), (mask & ~outliers).sum(1)
        failed = (kept < LEAST_KEPT) | ((x != 0) & ~outliers).sum(1).eq(0)
        with torch.no_grad():
            distortion = (raw["estimate"] - corrected["estimate"]) / corrected["estimate"].abs()
            distortion_p = self._distortion_p(x, y, mask, outliers, raw["estimate"], distortion, job.draws(block), job)
        tests = {"rss_observed": observed, "global_pvalue": global_p, "n_outliers": outliers.sum(1).double()}
        changed = blank(
            {"distortion_percent": 100 * distortion, "distortion_pvalue": distortion_p}, failed | ~outliers.any(1)
        )
        status = flag(Status.TOO_FEW_VALID, failed, torch.zeros_like(failed, dtype=torch.int8))
        terms = {"causal": blank(corrected, failed) | tests | changed | {"status": status}, "raw": raw}
        return Fit(terms, variants={"outlier": outliers, "outlier_pvalue": outlier_p})

    def _share(self, larger: Tensor) -> Tensor:
        """A Monte Carlo p-value, which counts the data among the simulations and so is never 0."""
        return (1 + larger.sum(1).double()) / (1 + self.n_boot if self.n_boot else math.nan)

    def _distortion_p(
        self, x: Tensor, y: Tensor, mask: Tensor, outliers: Tensor, raw: Tensor, seen: Tensor, draws: Draws, job: Job
    ) -> Tensor:
        """Compare with refits on the outliers and n − 2k other variants drawn with replacement."""
        pairs, others = outliers.any(1).nonzero()[:, 0], mask & ~outliers
        products = torch.stack([x * y, x * x])[:, pairs]
        fixed, count = (products * outliers[pairs]).sum(2), others[pairs].sum(1)
        products = products.gather(2, others[pairs].logical_not().argsort(dim=1, stable=True).expand(2, -1, -1))
        drawn = torch.arange(x.shape[1], device=x.device) < (count - outliers[pairs].sum(1))[:, None]

        def exceeds(rows: Tensor, draws: Draws) -> tuple[Tensor]:
            picks = draws.integers(count[rows], x.shape[1])
            xy, xx = (
                own[rows] + (values[rows].gather(1, picks) * drawn[rows]).sum(1)
                for own, values in zip(fixed, products, strict=True)
            )
            return ((raw[pairs[rows]] * xx / xy - 1).abs() > seen[pairs[rows]].abs(),)

        (larger,) = replicate(exceeds, draws[pairs], self.n_boot, 16 * x.shape[1], job.plan)
        return torch.full_like(raw, math.nan).index_copy(0, pairs, self._share(larger))

    @staticmethod
    def describe(rows: Mapping[Any, Row]) -> list[str]:
        row = rows["causal"]
        note = f"global test p = {number(row['global_pvalue'], 3)}; {row['n_outliers']:.0f} outliers removed"
        distortion = f"; distortion {row['distortion_percent']:.1f}%, p = {number(row['distortion_pvalue'], 3)}"
        return [f"{note}{distortion}." if row["n_outliers"] else f"{note}."]


def without_each(x: Tensor, y: Tensor) -> Tensor:
    """The slope through the origin with each variant left out in turn."""
    xy, xx = x * y, x * x
    return (xy.sum(-1, keepdim=True) - xy).div_(xx.sum(-1, keepdim=True) - xx)


def _regression(x: Tensor, y: Tensor, kept: Tensor) -> Columns:
    """Least squares with its residual variance, as PRESSO defines it: without IVW's floor of 1."""
    sums, df = Sums.of(x, y, kept), (kept.sum(1) - 1).clamp(min=1)
    line = sums.line()
    # A perfect fit would have no error at all, and keeps that of the weights.
    return t_term(line.slope, line.se_fixed * torch.where(line.q > 1e-12 * (1 + sums.yy), line.q / df, 1.0).sqrt(), df)


def _simulated_rss(x: Tensor, sx: Tensor, expected: Tensor, sy: Tensor, *noise: Tensor) -> tuple[Tensor]:
    new_x = torch.addcmul(x[:, None], sx[:, None], noise[0])
    new_y = torch.addcmul(expected[:, None], sy[:, None], noise[1])
    return (new_y.addcmul_(without_each(new_x, new_y), new_x, value=-1).square_().sum(2),)
