"""LOVA's options, the order of its analysis, and its rows."""

import math
from collections.abc import Mapping
from dataclasses import replace
from statistics import NormalDist
from typing import Any, Literal

import torch
from torch import Tensor

from torchmr.data.batch import Batch
from torchmr.data.block import Block
from torchmr.data.cohort import Cohort
from torchmr.data.declarations import Needs, Picture, Shows
from torchmr.data.options import between, one_of, replicates
from torchmr.data.pairs import Pairs
from torchmr.data.result import Result
from torchmr.data.status import Status, flag
from torchmr.data.summary import Row, number, probability
from torchmr.engine.fitter import Fit, Job
from torchmr.engine.ld import screen_ld
from torchmr.engine.likelihood import Likelihood, flat_block, typical_size
from torchmr.engine.method import Method
from torchmr.engine.terms import Columns, blank, only_estimate, p_columns, screen_exposure, t_term
from torchmr.inference.draws import Draws
from torchmr.inference.execution import Plan
from torchmr.inference.resample import MOST_FAILED, mean_and_variance, replicate
from torchmr.methods.lova.pleiotropy import authors_tests, pleiotropy_tests
from torchmr.methods.lova.selection import LEAST_VALID, Regression, Selector, Validity, variance
from torchmr.methods.lova.variants import Variants

# How large another group must be, beside the one found, to make the answer ambiguous. Counts vary by chance, and
# after a restart nothing but its weight favours the group that was found.
RIVAL_SHARE, RIVAL_SHARE_AFTER_RESTART = 0.8, 0.25
MOST_WEAK = 0.5


class LOVA(Method):
    """Alternate between choosing the variants without a direct effect and estimating the slope from them.

    It assumes that the valid variants are the group reached from a slope of 0, and needs three of them. Call it
    on `Pairs`, with or without `ld`, or on a `Cohort`. The estimate is differentiable for its valid set, and jumps
    where that set changes. See docs/lova.md.

    Parameters
    ----------
    variance : "summary" or "latent"
        The variance of a direct effect: from both standard errors, or the authors' form, which needs sample sizes.
    rho : float, optional
        The correlation of the two studies' errors, or in the latent form of the two traits.
    start : float
        The slope to start from, in the input's units.
    p_direct, p_exposure : float
        A valid variant's direct effect has a p above the first, and its exposure effect a p below the second.
    solver : "em" or "gradient"
    n_boot, n_perm : int
        Bootstrap refits (0 leaves the naive standard error, which is too small) and permutations (0 skips them).
    """

    name = "lova"
    assumes = "the valid variants are the group reached from a slope of 0"
    paper = "The paper of MR-LOVA, which augments Mendelian randomization with latent phenotypes of the outcome."
    needs = Needs(cohort=True, ld="optional", overlap=True, optional_columns=("n_exposure", "n_outcome"))
    shows = Shows(
        optional_terms=("alternative",),
        pictures=(
            Picture("valid_set", "The variants judged valid, and the line through them with its 95% interval."),
            Picture("direct_effects", "What is left of each outcome effect after the causal part is taken out."),
        ),
    )

    def __init__(
        self,
        variance: Literal["summary", "latent"] = "summary",
        *,
        rho: float | None = None,
        start: float = 0.0,
        p_direct: float = 0.05,
        p_exposure: float = 5e-8,
        solver: Literal["em", "gradient"] = "em",
        n_boot: int = 200,
        n_perm: int = 1000,
    ) -> None:
        super().__init__()
        self.variance = one_of("variance", variance, "summary", "latent")
        if variance == "summary":
            self.shows = replace(self.shows, regression_on="valid")
        self.rho = None if rho is None else between("rho", rho, -1, 1)
        self.start = between("start", start, -math.inf, math.inf)
        self.p_direct = between("p_direct", p_direct, 1e-300, 1)
        self.p_exposure = between("p_exposure", p_exposure, 1e-300, 1, ends=True)
        self.solver = one_of("solver", solver, "em", "gradient")
        self.n_boot, self.n_perm = replicates("n_boot", n_boot), replicates("n_perm", n_perm, 1)

    def forward(self, data: Batch | Cohort, **arguments: Any) -> Result:
        self.check_weights(arguments.get("weights"))
        return super().forward(_summarised(data), **arguments)

    def check_weights(self, weights: Any) -> None:
        if weights is not None and self.variance == "latent":
            raise ValueError("variance='latent' takes its standard errors from the sample sizes, so it has no weights.")

    def min_snps(self, data: Batch) -> int:
        return LEAST_VALID

    @property
    def fits(self) -> int:
        return 2 + self.n_boot + self.n_perm

    @property
    def footprint(self) -> int:
        return max(self.n_boot, self.n_perm)

    def prepare(self, data: Batch, plan: Plan, **inputs: Any) -> None:
        if self.variance == "latent" and not (data.has("n_exposure") and data.has("n_outcome")):
            raise ValueError("variance='latent' needs the sample sizes n_exposure and n_outcome.")

    def screen(self, block: Block, job: Job, status: Tensor) -> Tensor:
        status = screen_exposure(block, status)
        if self.variance == "latent":
            status = flag(Status.NO_SAMPLE_SIZE, ~block.sized(), status)
        return screen_ld(block, status)

    @property
    def relevance(self) -> float:
        return -NormalDist().inv_cdf(self.p_exposure / 2)

    def variants(self, block: Block, relevance: float) -> tuple[Variants, Tensor]:
        return Variants.of(block, self.variance == "latent", self.rho, relevance)

    def selector(self, plan: Plan, overlapping: bool = False) -> Selector:
        return Selector(Validity(NormalDist().inv_cdf(self.p_direct / 2) ** 2, overlapping), self.solver, plan)

    def fit_block(self, block: Block, job: Job) -> Fit:
        variants, units = self.variants(block, self.relevance)
        selector, unit = self.selector(job.plan, variants.overlapping), units[:, 1] / units[:, 0]
        start = self.start / unit.detach()
        first = selector.select(variants.columns, start)
        restarted = first.size < LEAST_VALID
        found, widened = selector.with_restart(variants, start, first)
        used = variants.widened(widened)
        fit = selector.regress(found, used.columns)
        second = selector.rival(variants, fit)
        other = selector.regress(second, variants.columns)
        share = torch.where(restarted, RIVAL_SHARE_AFTER_RESTART, RIVAL_SHARE)
        rivalled = (second.size >= LEAST_VALID) & (widened | (second.size >= share * found.size))
        spread, unstable, permutation = self._resample(selector, variants, used, start, fit, job.draws(block))

        with torch.no_grad():
            valid, rival = (
                selector.validity.valid(each.slope, *own.columns) > 0
                for each, own in ((found, used), (second, variants))
            )
            weak = block["mask"] & (selector.validity.strong(found.slope, *used.columns) == 0)
            direct = (variants.y - fit.estimate[:, None] * variants.x) * units[:, 1:]
            direct_se = variants.sy * variance(fit.estimate[:, None], *variants.spread).sqrt() * units[:, 1:]
            if self.variance == "latent":
                tests = authors_tests(direct, variants.x, block["mask"], "") | authors_tests(
                    direct, variants.x, valid, "valid_"
                )
            else:
                tests = pleiotropy_tests(used, fit.estimate, selector.validity)
            f = (variants.x / variants.sx).square()
            strengths = [(f * group).sum(1) / group.sum(1) for group in (valid, rival)]
        failed = (found.size < LEAST_VALID) | ~found.converged
        status = flag(Status.NOT_CONVERGED, ~found.converged, torch.zeros_like(failed, dtype=torch.int8))
        status = flag(Status.UNSTABLE_RESAMPLING, unstable, flag(Status.TOO_FEW_VALID, failed, status))
        status = flag(Status.AMBIGUOUS, rivalled | widened, status)
        status = flag(Status.WEAK_INSTRUMENTS, weak.sum(1) > MOST_WEAK * block["n_snps"], status)
        main = _row(fit, torch.fmax(fit.se.detach(), spread).masked_fill(unstable, math.nan), unit) | {
            "estimate_standardised": fit.estimate if self.variance == "latent" else torch.full_like(unit, math.nan),
            "permutation_pvalue": permutation,
            "mean_f_valid": strengths[0],
            **tests,
        }
        flags = {
            "n_valid": found.size,
            "n_below_threshold": weak.sum(1).double(),
            "restarted": (restarted & ~widened).double(),
            "widened": widened.double(),
            "cycled": found.cycled.double(),
        }
        alternative = _row(other, other.se.detach(), unit) | {"n_valid": second.size, "mean_f_valid": strengths[1]}
        absent = torch.full_like(status, Status.NOT_APPLICABLE).masked_fill(rivalled, Status.AMBIGUOUS)
        terms = {
            "causal": blank(main, failed) | flags | {"status": status},
            "alternative": blank(alternative, ~rivalled | failed)
            | {"status": absent.masked_fill(failed, Status.NOT_APPLICABLE)},
        }
        by_variant = blank({"valid": valid, "direct_effect": direct, "direct_se": direct_se}, failed)
        return Fit(terms, variants=by_variant | {"weak": weak})

    @torch.no_grad()
    def _resample(
        self, selector: Selector, variants: Variants, used: Variants, start: Tensor, fit: Regression, draws: Draws
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The procedure's sd over bootstrap samples, whether too many failed, and the permutation p-value."""

        plan, linked = selector.plan, variants.correlation is not None
        separate, plain = used.without_overlap(), self.selector(plan)

        def refit(source: Tensor, draws: Draws) -> tuple[Tensor]:
            sample = variants.resampled(source, draws, plan)
            first = selector.select(sample.columns, start[source])
            found, widened = selector.with_restart(sample, start[source], first)
            plan.advance(len(source))
            again = selector.regress(found, sample.widened(widened).columns)
            return (again.estimate.masked_fill(found.size == 0, math.nan),)

        def permuted(source: Tensor, draws: Draws) -> tuple[Tensor, ...]:
            columns = separate.shuffled_columns(source, draws, plan)
            found = plain.select(columns, start[source])
            plan.advance(len(source))
            again = plain.regress(found, columns)
            return again.estimate.masked_fill(found.size < LEAST_VALID, 0.0), again.se, again.df

        # Eager work copies its data several times, and so takes smaller chunks.
        width = variants.x.shape[1] * (variants.x.shape[1] if linked else 1 if plan.compiled else 4)
        (estimates,) = replicate(refit, draws.fork("bootstrap"), self.n_boot, width, plan)
        permutations = Regression(*replicate(permuted, draws.fork("permutation"), self.n_perm, width, plan))
        as_small = permutations.log_p_below(fit.log_p[:, None] * (1 - 1e-9)).sum(1).double()
        unstable = estimates.isnan().sum(1) > MOST_FAILED * self.n_boot
        return (
            mean_and_variance(estimates)[1].sqrt(),
            unstable,
            (1 + as_small) / (1 + self.n_perm if self.n_perm else math.nan),
        )

    def likelihood(self, data: Pairs | Cohort, temperature: float = 0.1) -> "LOVALikelihood":
        """The smooth objective as a module with a slope for each pair. Lower its `temperature` as it trains."""
        return LOVALikelihood(self, _summarised(data), between("temperature", temperature, 0, math.inf))

    @staticmethod
    def describe(rows: Mapping[Any, Row]) -> list[str]:
        row = rows["causal"]
        origin = ", from the weighted median" if row["restarted"] else ""
        notes = [
            f"{row['n_valid']:.0f} valid variants{origin}; naive se "
            f"{number(row['se_naive'])}; permutation p = {number(row['permutation_pvalue'], 3)}.",
            f"directional pleiotropy p = {probability(row, 'directional_')} and InSIDE p = "
            f"{probability(row, 'inside_')}; among the valid, "
            f"{probability(row, 'valid_directional_')} and {probability(row, 'valid_inside_')}.",
        ]
        if (other := rows.get("alternative")) is not None:
            wording = "{:.0f} variants of mean F {:.3g} have the slope {:.3g}"
            groups = (
                wording.format(each["n_valid"], each.get("mean_f_valid", math.nan), each["estimate"])
                for each in (row, other)
            )
            notes.append(f"{', and '.join(groups)}. These data cannot say which group is the valid one.")
        if row.get("n_below_threshold"):
            advice = " If they were chosen in another study, set p_exposure=1." * (row["status"] == "weak_instruments")
            notes.append(
                f"{row['n_below_threshold']:.0f} variants miss p_exposure, and are too weak to be used.{advice}"
            )
        if row["widened"]:
            notes.append("too few valid variants pass p_exposure, so those with F above 10 are used.")
        if row["cycled"]:
            notes.append("the valid set cycled, and its largest state is reported.")
        return notes


class LOVALikelihood(Likelihood):
    unit: Tensor
    raw_slope: Tensor
    method: LOVA

    def __init__(self, method: LOVA, pairs: Batch, temperature: float) -> None:
        super().__init__(method, pairs)
        method.prepare(pairs, Plan.make(pairs.device))
        block, self.temperature, self.relevance = flat_block(pairs), temperature, method.relevance
        self.selectors = [method.selector(Plan.make("cpu"), overlapping) for overlapping in (False, True)]
        unit = typical_size(block["se_outcome"], block["mask"]) / typical_size(block["beta_exposure"], block["mask"])
        self.register_buffer("unit", self.shaped(unit))
        self.add_parameter("raw_slope", method.start / unit)

    @property
    def slope(self) -> Tensor:
        return self.raw_slope * self.unit

    def forward(self, data: Batch | Cohort, weights: Any = None) -> Tensor:
        self.method.check_weights(weights)
        return super().forward(_summarised(data), weights)

    def log_likelihood(self, block: Block) -> Tensor:
        variants, units = self.method.variants(block, self.relevance)
        slope = self.flat(self.slope) * units[:, 0] / units[:, 1]
        return self.selectors[1 if variants.overlapping else 0].objective(slope, self.temperature, *variants.columns)


def _summarised(data: Batch | Cohort) -> Batch:
    """Regressing outcome − τ·exposure on a variant gives what its summary statistics and their correlation do."""
    return data.to_pairs() if isinstance(data, Cohort) else data


def _row(fit: Regression, se: Tensor, unit: Tensor) -> Columns:
    naive = {"se_naive": fit.se * unit, **p_columns(fit.log_p, "naive_")}
    return only_estimate(t_term(fit.estimate * unit, se * unit, fit.df) | naive)
