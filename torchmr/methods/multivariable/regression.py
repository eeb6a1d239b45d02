"""Multivariable IVW and Egger regression."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from torchmr.data.batch import Batch
from torchmr.data.block import Block
from torchmr.data.declarations import Needs
from torchmr.data.options import one_of
from torchmr.data.status import Status, flag
from torchmr.data.summary import Row, number, probability
from torchmr.data.traits import Traits
from torchmr.engine.fitter import Fit, Job, Runs
from torchmr.engine.method import Method
from torchmr.engine.strength import LEAST_F, conditional_f, describe_strength
from torchmr.engine.terms import blank, p_columns, t_term
from torchmr.inference.tails import chi2_log_p, t_log_p

COLLINEAR = 1e-10
MOST_BIAS, MOST_SHARE_OF_ESTIMATE = 0.5, 0.1  # in standard errors, and of the estimate


class MultivariableIVW(Method):
    """Regress the last trait's effects on all the others', which gives each exposure's direct effect.

    It takes `Traits`, ignores their stages, and needs more variants than exposures. See docs/classical.md.

    Parameters
    ----------
    effects : "random" or "fixed"
        "random" multiplies the standard errors by max(1, √(Q/df)), and refers to t(df).
    """

    name = "mv_ivw"
    assumes = "pleiotropy runs through the other exposures, or averages out"
    paper = (
        "Burgess and Thompson (2015). Multivariable Mendelian randomization: the use of pleiotropic genetic "
        "variants to estimate causal effects. American Journal of Epidemiology."
    )
    needs = Needs(Traits)
    runs = Runs(reweighted_by="weights")
    intercept: ClassVar[bool] = False

    def __init__(self, effects: Literal["random", "fixed"] = "random") -> None:
        super().__init__()
        self.effects = one_of("effects", effects, "random", "fixed")

    def min_snps(self, data: Batch) -> int:
        return len(data.sources) + 1 if self.intercept else len(data.sources)

    def breadth(self, data: Batch) -> int:
        return len(data.sources) ** 2 // 2

    def fit_block(self, block: Block, job: Job) -> Fit:
        beta, se, (*exposures, outcome) = block.stacked("beta"), block.stacked("se"), job.data.sources
        used = block["mask"] & (beta[:, 0] != 0) if self.intercept else block["mask"]
        x = torch.cat([beta[:, :-1], beta[:, :1].detach().sign()], 1) if self.intercept else beta[:, :-1]
        x, y = x * (used / se[:, -1])[:, None], beta[:, -1] * used / se[:, -1]
        df, sizes = used.sum(1).double() - x.shape[1], x.detach().square().sum(2).sqrt()
        status = flag(Status.NO_EXPOSURE_EFFECT, (sizes == 0).any(1) | (df < 1), torch.zeros_like(df, dtype=torch.int8))
        sizes, df = sizes.masked_fill(sizes == 0, 1.0), df.clamp(min=1)
        x = x / sizes[..., None]
        normal = x @ x.mT
        status = flag(Status.COLLINEAR, torch.linalg.eigvalsh(normal.detach())[:, 0] < COLLINEAR, status)
        identity = torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
        inverse = torch.linalg.inv(torch.where((status == 0)[:, None, None], normal, identity))
        slopes = (inverse @ (x @ y[..., None]))[..., 0]
        q = (y - (slopes[..., None] * x).sum(1)).square().sum(1)
        scale = (q / df).clamp(min=1) if self.effects == "random" else torch.ones_like(q)
        slopes, errors = slopes / sizes, (inverse.diagonal(dim1=1, dim2=2) * scale[:, None]).sqrt() / sizes

        reference = df if self.effects == "random" else torch.full_like(df, math.inf)
        shared = {"q": q, **p_columns(chi2_log_p(q, df), "q_")}
        if self.intercept:
            shared |= {"intercept": slopes[:, -1], "intercept_se": errors[:, -1]}
            shared |= p_columns(t_log_p(slopes[:, -1] / errors[:, -1], reference), "intercept_")
        noise_corr = block["noise_corr"][:, :-1, :-1] if "noise_corr" in block else None
        strength = conditional_f(beta[:, :-1], se[:, :-1], used, noise_corr)
        # One exposure that is measured badly biases the others' effects too.
        weak, terms = flag(Status.WEAK_INSTRUMENTS, (strength < LEAST_F).any(1), status), {}
        with torch.no_grad():
            relative = se[:, :-1] * (used / se[:, -1])[:, None]
            bias = _dilution(relative, noise_corr, inverse / sizes[:, None] / sizes[..., None], slopes)
        # Many variants make the errors small but leave the bias, which matters if it could change what is concluded.
        swayed = (bias.abs() > MOST_BIAS * errors) & (bias.abs() > MOST_SHARE_OF_ESTIMATE * slopes.abs())
        weak = flag(Status.WEAK_INSTRUMENTS, swayed[:, : len(exposures)].any(1), weak)
        for k, exposure in enumerate(exposures):
            columns = t_term(slopes[:, k], errors[:, k], reference) | {"conditional_f": strength[:, k]} | shared
            terms["causal", exposure, outcome] = blank(columns, status != 0) | {"status": weak}
        return Fit(terms, left_out=block["n_snps"] - used.sum(1))

    @staticmethod
    def describe(rows: Mapping[Any, Row]) -> list[str]:
        row = next(iter(rows.values()))
        notes = [f"Q = {number(row['q'])}, p = {probability(row, 'q_')}; {describe_strength(rows)}"]
        if row["status"] == Status.WEAK_INSTRUMENTS.label:
            notes.append(
                "the instruments are too weak to tell the exposures apart, so these can be biased either way. Use "
                "flowmr, which allows for the errors in the exposures' effects, or fit fewer exposures."
            )
        if row.get("intercept_se", 0) > 0:
            notes.append(f"intercept {number(row['intercept'], 3)}, p = {probability(row, 'intercept_')}.")
        return notes


def _dilution(relative: Tensor, noise_corr: Tensor | None, inverse: Tensor, slopes: Tensor) -> Tensor:
    """The slopes' bias from the exposures' errors, which are [pair, exposure, snp] `relative` to the outcome's."""
    size = relative.shape[1]
    noise = relative @ relative.mT
    noise = noise * (torch.eye(size, dtype=noise.dtype, device=noise.device) if noise_corr is None else noise_corr)
    return -(inverse[..., :size] @ noise @ slopes[:, :size, None])[..., 0]


class MultivariableEgger(MultivariableIVW):
    """Multivariable IVW with an intercept, for the alleles that raise the first exposure.

    A variant with no effect at all on that exposure is left out. See docs/classical.md.
    """

    name = "mv_egger"
    assumes = "other direct effects are independent of the variants' strength"
    paper = (
        "Rees, Wood and Burgess (2017). Extending the MR-Egger method for multivariable Mendelian randomization to "
        "correct for both measured and unmeasured pleiotropy. Statistics in Medicine."
    )
    intercept = True
