"""The weighted median."""

import math
from typing import Literal

import torch
from torch import Tensor

from torchmr.data.batch import Batch
from torchmr.data.block import Block
from torchmr.data.options import one_of, replicates
from torchmr.engine.corrected import without_attenuation
from torchmr.engine.fitter import Fit, Job, Runs
from torchmr.engine.method import Method
from torchmr.engine.ratios import Ratios, screen_ratios, weighted_median
from torchmr.engine.terms import normal_term, only_estimate
from torchmr.inference.resample import mean_and_variance, perturb


class WeightedMedian(Method):
    """The median of the variants' ratios, which is right if valid variants carry over half of the weight.

    It needs three variants. The standard error is the sd over redraws of both effects, with the weights held
    fixed. The estimate is differentiable except where two ratios change places. See docs/classical.md.

    Parameters
    ----------
    weights : "second_order" or "first_order"
        The inverse variance of a ratio, with the exposure's error (TwoSampleMR) or without (MendelianRandomization).
    n_boot : int
        Redraws. 0 leaves only the estimate.
    """

    name = "weighted_median"
    assumes = "valid variants carry over half of the weight"
    paper = (
        "Bowden, Davey Smith, Haycock and Burgess (2016). Consistent estimation in Mendelian randomization with "
        "some invalid instruments using a weighted median estimator. Genetic Epidemiology."
    )
    runs = Runs(shares_blocks=True)

    def __init__(self, weights: Literal["second_order", "first_order"] = "second_order", *, n_boot: int = 1000) -> None:
        super().__init__()
        self.weights = one_of("weights", weights, "second_order", "first_order")
        self.n_boot = replicates("n_boot", n_boot)

    def min_snps(self, data: Batch) -> int:
        return 3

    @property
    def footprint(self) -> int:
        return self.n_boot

    @property
    def fits(self) -> int:
        return self.n_boot

    def screen(self, block: Block, job: Job, status: Tensor) -> Tensor:
        return screen_ratios(block, status, 3)

    def fit_block(self, block: Block, job: Job) -> Fit:
        ratios = Ratios.of_block(block := without_attenuation(block))
        weights = ratios.used / getattr(ratios, self.weights)
        estimate = weighted_median(ratios.ratio.masked_fill(~ratios.used, math.inf), weights)
        (x, sx, y, sy), unused = block.pair(), ~ratios.used
        data = [x.masked_fill(unused, 1.0), sx.masked_fill(unused, 0.0), y.masked_fill(unused, math.inf), sy, weights]
        _, variance = mean_and_variance(perturb(_redrawn, data, self.n_boot, 2, job.seed, job.plan))
        return Fit({"causal": only_estimate(normal_term(estimate, variance.sqrt()))})


def _redrawn(x: Tensor, sx: Tensor, y: Tensor, sy: Tensor, weights: Tensor, *noise: Tensor) -> tuple[Tensor]:
    values = torch.addcmul(y[:, None], sy[:, None], noise[0]).div_(torch.addcmul(x[:, None], sx[:, None], noise[1]))
    return (weighted_median(values, weights[:, None]),)
