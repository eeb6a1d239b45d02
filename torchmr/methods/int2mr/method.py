"""int2MR's options, rows and result."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from torchmr.data.batch import Batch
from torchmr.data.block import Block
from torchmr.data.declarations import Needs, Picture, Shows
from torchmr.data.grouped import GroupedPairs
from torchmr.data.options import between, one_of
from torchmr.data.result import Result
from torchmr.data.status import Status, flag
from torchmr.data.summary import Row, number, probability
from torchmr.engine.bayes.method import Bayesian, Inference, describe_inference, row_of
from torchmr.engine.bayes.result import PosteriorResult
from torchmr.engine.fitter import Fit, Job
from torchmr.engine.ld import screen_ld
from torchmr.engine.selection import Threshold, describe_selection
from torchmr.engine.terms import Columns, p_columns, screen_exposure
from torchmr.methods.int2mr.likelihood import Int2Likelihood, pyro_model
from torchmr.methods.int2mr.posterior import Int2Posterior, Prior
from torchmr.methods.int2mr.selection import Chosen, conditioned

TERMS = ("interaction", "group0", "group1")


def _terms(effects: Tensor) -> Tensor:
    return torch.stack([effects[..., 1], effects[..., 0], effects.sum(-1)], -1)


class Int2Result(PosteriorResult):
    """`effects` is (β, β_int)."""

    def contrast(self, group0: float = 0.0, interaction: float = 0.0, group1: float = 0.0) -> Result:
        """A weighted sum of the terms. `contrast(1, 0.3)` is the effect where 30% of people are in group 1."""
        first, second = group0 + group1, interaction + group1
        return self.derive("contrast", lambda effects: first * effects[..., 0] + second * effects[..., 1])

    def _drawn_effects(self, draws: Columns) -> Tensor:
        return torch.stack([draws["group0"], draws["interaction"]], -1)

    def _axes(self) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
        return {"direct_sd": ["study"]}, {"study": list(self.data.sources[1:])}


class Int2MR(Bayesian):
    """Estimate how an exposure's effect differs between two groups, from outcome studies that mix them differently.

    It assumes that the variants' effects on the exposure are the same in both groups, and that their direct
    effects average out and are independent between studies. It needs three variants. Call it on `GroupedPairs`,
    with `background=` to estimate the studies' overlap. See docs/int2mr.md.

    Parameters
    ----------
    inference : "hmc" or "laplace"
        Laplace inference is the mode and its curvature: differentiable, and quick enough for scans.
    prior : "scaled" or "inverse_gamma"
        The authors' inverse gamma depends on units and swamps effects of GWAS size.
    exposure_scale, direct_scale : float, optional
        Fix the scaled prior's half-Cauchy scales, which otherwise come from the data.
    effect_scale : float, optional
        Fix the prior sd of β and β_int.
    shape, scale : float
        Of the inverse gamma prior on every variance.
    p_selection : float, optional
        The threshold that chose the variants in the exposure's study, or 1 if another study chose them. By default it
        is the one that `prepare` recorded, or else 5e-8 if the variants' z-scores stop abruptly there.
    target_ess, max_draws : int
        HMC stops at this effective sample size, or with a status at the cap (by default 50 times the target).
    """

    name = "int2mr"
    assumes = "variants act on the exposure alike in both groups, and direct effects average out"
    paper = (
        "Integrative Mendelian randomization for detecting exposure-by-group interactions using group-specific and "
        "combined summary statistics."
    )
    result_type = Int2Result
    needs = Needs(GroupedPairs, ld="optional", background="pruned", overlap=True)
    shows = Shows(
        codes={"overlap": ("assumed_none", "given", "background", "estimated")},
        pictures=(Picture("groups", "The effect in each group, and their difference."),),
    )

    def __init__(
        self,
        inference: Inference = "hmc",
        *,
        prior: Literal["scaled", "inverse_gamma"] = "scaled",
        exposure_scale: float | None = None,
        direct_scale: float | None = None,
        effect_scale: float | None = None,
        shape: float = 0.1,
        scale: float = 0.1,
        p_selection: float | None = None,
        target_ess: int = 1000,
        max_draws: int | None = None,
    ) -> None:
        super().__init__(inference, target_ess, max_draws)
        self.prior = one_of("prior", prior, "scaled", "inverse_gamma")
        scales = {"exposure_scale": exposure_scale, "direct_scale": direct_scale, "effect_scale": effect_scale}
        self.exposure_scale, self.direct_scale, self.effect_scale = (
            None if value is None else between(option, value, 0, math.inf) for option, value in scales.items()
        )
        self.shape, self.scale = between("shape", shape, 0, math.inf), between("scale", scale, 0, math.inf)
        self.p_selection = None if p_selection is None else between("p_selection", p_selection, 1e-300, 1, ends=True)
        if (shape, scale) != (0.1, 0.1) if prior == "scaled" else exposure_scale or direct_scale:
            raise ValueError(
                "shape and scale are for prior='inverse_gamma'; exposure_scale and direct_scale for 'scaled'."
            )

    def min_snps(self, data: Batch) -> int:
        return 3

    @property
    def footprint(self) -> int:
        return 200

    def screen(self, block: Block, job: Job, status: Tensor) -> Tensor:
        status = screen_exposure(block, status)
        return super().screen(block, job, screen_ld(block, status))

    def _prior(self, block: Block) -> Prior:
        if self.prior == "scaled":
            return Prior.scaled(block, self.exposure_scale, self.direct_scale, self.effect_scale)
        return Prior.inverse_gamma(block, self.shape, self.scale, self.effect_scale)

    def _conditioned(
        self, block: Block, noise_corr: Tensor | None, data: Batch
    ) -> tuple[Block, Chosen | None, Threshold]:
        published = 1.0 if self.prior == "inverse_gamma" else None
        return conditioned(block, noise_corr, data.selection, self.p_selection or published)

    def fit_block(self, block: Block, job: Job) -> Fit:
        noise_corr = self.noise_corr(block, job.shared)
        prior, (moved, chosen, threshold) = self._prior(block), self._conditioned(block, noise_corr, job.data)
        summary = self.infer(Int2Posterior(moved, noise_corr, prior, chosen), _terms, block, job)
        summary.status = flag(Status.SELECTION_MISMATCH, threshold.missed, summary.status)
        terms = {term: row_of(summary, place) for place, term in enumerate(TERMS)}
        # Wald's test that the effect is 0 in both groups, against F(2, df), whose tail has a closed form.
        effects = summary.effects.detach()
        solved = torch.linalg.solve_ex(summary.covariance, effects[..., None])[0][..., 0]
        statistic = (effects * solved).sum(1)
        source = 0 if noise_corr is None else 1 if job.shared is None else 2
        df = job.data.residual_df(block["n_snps"]).double()
        joint = {"joint_chi2": statistic, **p_columns(-df / 2 * (statistic / df).log1p(), "joint_")}
        overlap = torch.full_like(summary.status, source)
        if "noise_estimated" in block:
            overlap = overlap.masked_fill(overlap == 1, 0).masked_fill(block["noise_estimated"] > 0, 3)
        terms["interaction"] |= joint | {"overlap": overlap, "p_selection": threshold.p}
        details = {"effects": summary.effects, "covariance": summary.covariance}
        return Fit(terms, details | ({} if noise_corr is None else {"noise_corr": noise_corr}), chains=summary.chains)

    def likelihood(self, data: GroupedPairs, background: GroupedPairs | None = None) -> Int2Likelihood:
        """The marginal log-likelihood as a module with one set of parameters for each pair."""
        return Int2Likelihood(self, data, *self.flat_inputs(data, background))

    def pyro_model(self, data: GroupedPairs, background: GroupedPairs | None = None) -> Callable[[], Columns]:
        """The same posterior as an ordinary Pyro model without arguments, which returns its parameters.

        Its sites, in a plate over the flattened batch, are `group0`, `interaction`, and `sd` (or `variance`
        under the inverse gamma prior) for the exposure and then each study.
        """
        block, noise_corr = self.flat_inputs(data, background)
        moved, chosen, _ = self._conditioned(block, noise_corr, data)
        return pyro_model(moved, noise_corr, self._prior(block), chosen)

    @staticmethod
    def describe(rows: Mapping[Any, Row]) -> list[str]:
        row = rows["interaction"]
        joint = f"joint test of no effect in either group: chi-square {number(row['joint_chi2'])} on 2 df"
        notes = [describe_inference(rows), f"{joint}, p = {probability(row, 'joint_')}."]
        if row.get("p_selection", 1) < 1:
            notes.append(f"{describe_selection(row)}.")
        if row["overlap"] == "assumed_none":
            notes.append("the studies are taken to share no samples. If they do, give noise_corr or a background.")
        return notes
