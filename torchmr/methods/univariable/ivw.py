"""The inverse-variance weighted estimate."""

import math
from collections.abc import Mapping
from typing import Literal

import torch
from torch import Tensor

from torchmr.data.block import Block
from torchmr.data.declarations import Needs, Shows
from torchmr.data.options import one_of
from torchmr.data.pairs import Pairs
from torchmr.data.status import Status, flag
from torchmr.data.summary import Row, number, probability
from torchmr.engine.fitter import Fit, Job, Runs
from torchmr.engine.ld import ld_factor, whiten
from torchmr.engine.likelihood import Likelihood, flat_block, typical_size
from torchmr.engine.method import Method
from torchmr.engine.regression import block_sums
from torchmr.engine.strength import flag_diluted, mean_f
from torchmr.engine.terms import blank, heterogeneity, spread_df, t_term


class IVW(Method):
    """Regress the outcome effects on the exposure effects through the origin, with weights 1/se_outcome².

    It assumes that pleiotropy averages out, and needs one variant, for which it is the Wald ratio. With
    `Pairs(ld=...)` it is generalised least squares. See docs/ivw.md.

    Parameters
    ----------
    effects : "random" or "fixed"
        "random" multiplies the standard error by max(1, √(Q/(n − 1))), as TwoSampleMR's default does.
    small_sample : bool
        Allow in the test and interval for how little the spread of up to 21 variants says. TwoSampleMR does not.
    """

    name = "ivw"
    assumes = "the variants' direct effects on the outcome average out, and their effects on the exposure are precise"
    paper = (
        "Burgess, Butterworth and Thompson (2013). Mendelian randomization analysis with multiple genetic variants "
        "using summarized data. Genetic Epidemiology."
    )
    needs = Needs(ld="optional")
    shows = Shows(codes={"estimator": ("wald_ratio", "fixed_effect", "random_effects")}, regression_on="all")
    runs = Runs(closed_form=True, shares_blocks=True, reweighted_by="weights")

    def __init__(self, effects: Literal["random", "fixed"] = "random", *, small_sample: bool = True) -> None:
        super().__init__()
        self.small_sample = one_of("small_sample", small_sample, False, True)
        self.effects = one_of("effects", effects, "random", "fixed")

    def fit_block(self, block: Block, job: Job) -> Fit:
        n, (sums, status) = block["n_snps"], job.once("sums", lambda: block_sums(block))
        status = flag(Status.NO_EXPOSURE_EFFECT, sums.xx == 0, status)
        failed, single, df = status != 0, n < 2, (n - 1).clamp(min=1).double()
        line, random = sums.line(failed), self.effects == "random"
        estimate, se_fixed, q = line.slope, line.se_fixed, line.q.masked_fill(single, math.nan)
        se = line.se(n - 1) if random else se_fixed
        columns = {
            **t_term(estimate, se, spread_df(n - 1, q / df) if random and self.small_sample else None),
            "se_fixed": se_fixed,
            **heterogeneity(q, df, estimate, block),
            "mean_f": mean_f(block),
        }
        if "ld" in block:
            status = flag_diluted(columns["mean_f"], estimate, se, status)
        estimator = torch.full_like(status, 2 if random else 1).masked_fill(single, 0)
        return Fit({"causal": blank(columns, failed) | {"estimator": estimator, "status": status}})

    def likelihood(self, pairs: Pairs) -> "IVWLikelihood":
        """The fixed-effect likelihood, y ~ N(slope·x, sy²), with a slope for each pair that starts at 0."""
        return IVWLikelihood(self, pairs)

    @staticmethod
    def describe(rows: Mapping[str, Row]) -> list[str]:
        row = rows["causal"]
        strength = f"mean F = {number(row['mean_f'], 3)}."
        if row["estimator"] == "wald_ratio":
            return [f"one variant, so this is the Wald ratio; {strength}"]
        spread = f"Cochran's Q = {number(row['q'])} on {row['n_snps'] - 1} df, p = {probability(row, 'q_')}"
        if row.get("q_adjusted_pvalue", 0) > 2 * row["q_pvalue"]:
            spread += f" ({probability(row, 'q_adjusted_')} allowing for the exposure's errors)"
        return [f"{row['estimator'].replace('_', ' ')}; {spread}; {strength}"]


class IVWLikelihood(Likelihood):
    unit: Tensor
    raw_slope: Tensor

    def __init__(self, method: IVW, pairs: Pairs) -> None:
        super().__init__(method, pairs)
        block = flat_block(pairs)
        x, y = (typical_size(block[name], block["mask"]) for name in ("beta_exposure", "beta_outcome"))
        self.register_buffer("unit", self.shaped(y / x))
        self.add_parameter("raw_slope", torch.zeros_like(x))

    @property
    def slope(self) -> Tensor:
        return self.raw_slope * self.unit

    def log_likelihood(self, block: Block) -> Tensor:
        mask, sy = block["mask"], block["se_outcome"]
        z = (block["beta_outcome"] - self.flat(self.slope)[:, None] * block["beta_exposure"]) * mask / sy
        spread = sy.log() + math.log(2 * math.pi) / 2
        if "ld" not in block:
            return -(z.square() / 2 + spread * mask).sum(1)
        factor, valid = ld_factor(block["ld"], mask)
        (z,) = whiten(factor, z)
        terms = z.square() / 2 + spread * mask + factor.diagonal(dim1=1, dim2=2).log()
        return -terms.sum(1).masked_fill(~valid, math.nan)
