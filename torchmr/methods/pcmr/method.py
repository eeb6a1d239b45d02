"""PCMR's options, the order of its analysis, and its rows."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from torchmr.data.batch import Batch
from torchmr.data.block import Block
from torchmr.data.declarations import Needs, Picture, Shows
from torchmr.data.options import between, one_of, replicates, whole_number
from torchmr.data.pairs import Pairs
from torchmr.data.status import Status, flag
from torchmr.data.summary import Row
from torchmr.engine.background import LEAST_VARIANTS
from torchmr.engine.driver import check_whole
from torchmr.engine.fitter import Fit, Job, Runs
from torchmr.engine.likelihood import flat_block
from torchmr.engine.method import Method
from torchmr.engine.overlap import Overlap
from torchmr.engine.terms import blank
from torchmr.inference.draws import Draws
from torchmr.inference.execution import Plan
from torchmr.inference.resample import MOST_FAILED
from torchmr.inference.solve import Solver
from torchmr.inference.tails import chi2_log_p
from torchmr.methods.pcmr import rows
from torchmr.methods.pcmr.background import Background
from torchmr.methods.pcmr.bootstrap import Refits, bootstrap
from torchmr.methods.pcmr.causality import Causality, Interval
from torchmr.methods.pcmr.fitting import Fitted, Fitter
from torchmr.methods.pcmr.likelihood import PCMRLikelihood
from torchmr.methods.pcmr.mixture import Mixture
from torchmr.methods.pcmr.pleiotropy import Direct, NullSets, null_sets
from torchmr.methods.pcmr.sample import Sample


class PCMR(Method):
    """Cluster the variants by slope, test for correlated pleiotropy, and test the largest cluster's slope.

    It assumes independent variants, of which the largest cluster is free of correlated pleiotropy, and needs
    more variants than parameters (six by default). Call it as `model(pairs, background=None, seed=0)`, the
    background being `Pairs` of random, LD-pruned variants of the same studies. docs/pcmr.md gives the
    formulas, the columns and the departures from the authors' software.

    Slopes, variances and the intercept are differentiable in the data. They jump where the data cross into
    another optimum's basin, and the `causal` estimate also where another cluster becomes the largest.

    Parameters
    ----------
    clusters : int
    effects : "random" or "fixed"
        Whether slopes vary within a cluster.
    intercept : bool
        True reproduces the paper, but makes the answer depend on allele coding.
    weights : "equal" or "estimated"
        Estimated weights are for clustering and AIC or BIC. They give no causal p-value.
    rho : float, optional
        The correlation of the two studies' errors. By default the data's `rho`, or the background's, or 0.
    solver : "newton", "em" or "gradient"
    n_boot : int
        Bootstrap samples. 0 skips them, with the intervals and the pleiotropy test.
    n_null, n_null_boot : int
        Null data sets for the pleiotropy test (0 skips it), and bootstrap samples of each. Up to ten times as many
        are drawn while the p-value's range holds 0.05 or 0.2.
    """

    name = "pcmr"
    assumes = "the largest cluster is free of correlated pleiotropy"
    paper = (
        "Leveraging pleiotropic clustering to address high proportion correlated horizontal pleiotropy in Mendelian"
        " randomization studies."
    )
    needs = Needs(background="pruned", overlap=True)
    shows = Shows(
        codes={"preferred": ("causal", "single")},
        pictures=(Picture("clusters", "Each variant's likeliest cluster. A band holds 95% of its cluster's slopes."),),
    )
    runs = Runs(compiles_from={"cpu": 1.2e8, "cuda": 6e8}, reweighted_by="counts")

    def __init__(
        self,
        clusters: int = 2,
        *,
        effects: Literal["random", "fixed"] = "random",
        intercept: bool = False,
        weights: Literal["equal", "estimated"] = "equal",
        rho: float | None = None,
        solver: Solver = "newton",
        n_boot: int = 1000,
        n_null: int = 100,
        n_null_boot: int = 30,
    ) -> None:
        super().__init__()
        self.clusters = whole_number("clusters", clusters, 1, 50)
        self.effects = one_of("effects", effects, "random", "fixed")
        self.intercept = one_of("intercept", intercept, False, True)
        self.weights = one_of("weights", weights, "equal", "estimated")
        self.rho = None if rho is None else between("rho", rho, -1, 1)
        self.solver = one_of("solver", solver, "newton", "em", "gradient")
        self.n_boot = replicates("n_boot", n_boot)
        self.n_null = whole_number("n_null", n_null, 5, 10_000, or_zero=True)
        self.n_null_boot = whole_number("n_null_boot", n_null_boot, 2, 10_000)

    @property
    def mixture(self) -> Mixture:
        return Mixture(self.clusters, self.effects == "random", self.intercept, self.weights == "estimated")

    @property
    def null_sets(self) -> int:
        return self.n_null if self.n_boot and self.clusters > 1 else 0

    @property
    def fits(self) -> int:
        return 5 + 4 * self.clusters + (400 + self.n_boot) * bool(self.n_boot) + self.null_sets * self.n_null_boot

    @property
    def footprint(self) -> int:
        return max(self.n_boot * self.clusters // 2, self.null_sets, self.clusters * self.mixture.solver_width)

    def min_snps(self, data: Batch) -> int:
        return self.mixture.free + 1

    def prepare(self, data: Batch, plan: Plan, background: Any = None, **inputs: Any) -> Background | None:
        return None if background is None else Background.of(background, data, plan)

    def screen(self, block: Block, job: Job, status: Tensor) -> Tensor:
        status = flag(Status.NO_EXPOSURE_EFFECT, (block["beta_exposure"] != 0).sum(1) <= self.mixture.free, status)
        if job.shared is None:
            return status
        status = flag(Status.BACKGROUND_TOO_SMALL, job.shared.size[block.index] < LEAST_VARIANTS, status)
        return flag(Status.BACKGROUND_MISMATCH, job.shared.mismatched(block), status)

    def fit_block(self, block: Block, job: Job) -> Fit:
        background = None if job.shared is None else job.shared.select(block.index)
        sample = Sample.of(block, *self._noise(background, block))
        fitter = Fitter(self.mixture, self.solver, job.plan)
        fitted, test, interval = self._fit_and_test(fitter, sample)
        one = Fitter(replace(self.mixture, clusters=1), self.solver, job.plan.eager())
        single, single_test, single_interval = (
            self._fit_and_test(one, sample) if self.clusters > 1 else (fitted, test, interval)
        )

        draws = job.draws(block)
        refits = (
            bootstrap(fitter, sample, draws.fork("bootstrap"), self.n_boot) if self.n_boot else Refits.blank(fitted)
        )
        null = self._null(fitter, sample, fitted, single, background, refits.separation, draws)
        unstable = null.failed | (refits.failed > MOST_FAILED) & bool(self.n_boot)
        refits = refits.without(unstable)

        terms = {"causal": rows.causal(fitter.mixture, sample, fitted, test, interval, refits, null)}
        terms |= rows.clusters(fitter.mixture, sample, fitted, refits)
        terms["single"] = rows.single(
            one.mixture, sample, single, one.slope_se(single, sample), single_test, single_interval
        )
        terms["causal"]["preferred"] = rows.preferred(terms["causal"], terms["single"])
        for term, columns in terms.items():
            fit = single if term == "single" else fitted
            untested = columns["pvalue"].isnan() & (term in ("causal", "single") and self.weights == "equal")
            status = flag(Status.NOT_CONVERGED, ~fit.converged | untested, torch.zeros_like(unstable, dtype=torch.int8))
            terms[term] = blank(columns, ~fit.converged)
            terms[term]["status"] = flag(Status.UNSTABLE_RESAMPLING, unstable & (term != "single"), status)
        membership = fitter.membership(fitted, sample)
        variants = {"membership": membership.sum(3), "direct_prob": membership[..., 1].sum(2)}
        details = rows.by_cluster(fitter.mixture, sample, fitted)
        if self.n_boot and not job.brief:
            details["bootstrap_slopes"] = refits.slopes * (sample.unit_y / sample.unit_x)[:, None, None]
        return Fit(terms, blank(details, ~fitted.converged), blank(variants, ~fitted.converged))

    def _noise(self, background: Background | None, block: Block) -> tuple[Tensor, Tensor]:
        """ρ and the starting σ² of a block's pairs, to which the background is already cut."""
        zero = torch.zeros_like(block.index, dtype=torch.float64)
        rho, direct = (zero, zero) if background is None else (background.rho, background.direct)
        overlap = Overlap.of(block, self.rho)
        return torch.where(overlap.known, overlap.rho, rho), direct

    def _fit_and_test(self, fitter: Fitter, sample: Sample) -> tuple[Fitted, Tensor, Interval | None]:
        """The fit, the causality test's log p, and its interval."""
        fitted = fitter.fit(sample)
        if self.weights == "estimated":  # the test would reject a true null far too often
            return fitted, torch.full_like(fitted.value, math.nan), None
        test = Causality(fitter, fitted, sample)
        statistic = test.statistic(torch.zeros_like(fitted.value)[:, None])[:, 0]
        return fitted, chi2_log_p(statistic, statistic.new_ones(())), test.interval(statistic) if self.n_boot else None

    def _null(
        self,
        fitter: Fitter,
        sample: Sample,
        fitted: Fitted,
        single: Fitted,
        background: Background | None,
        separation: Tensor,
        draws: Draws,
    ) -> NullSets:
        if not self.null_sets:
            missing = torch.full_like(fitted.value, math.nan)
            return NullSets(missing, missing, missing, torch.zeros_like(fitted.converged))
        noise = Direct.of(self.mixture, fitted, sample) if background is None else background
        null = null_sets(fitter, sample, single.theta[0], noise, separation, draws, self.null_sets, self.n_null_boot)
        return null._replace(failed=null.failed | ~single.converged)

    def likelihood(self, pairs: Pairs, background: Pairs | None = None) -> PCMRLikelihood:
        """The mixture's log-likelihood as a module with one set of parameters for each pair."""
        check_whole(self, pairs)
        learned = self.prepare(pairs, Plan.make(pairs.device), background)
        if learned is not None and (learned.size < LEAST_VARIANTS).any():
            raise ValueError(f"Cannot use the background: {Status.BACKGROUND_TOO_SMALL.meaning}.")
        return PCMRLikelihood(self, pairs, self.mixture, *self._noise(learned, flat_block(pairs)))

    @staticmethod
    def describe(terms: Mapping[str, Row]) -> list[str]:
        return rows.describe(terms)
