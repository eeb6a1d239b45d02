"""FLOW-MR's options and rows."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchmr.data.batch import Batch
from torchmr.data.block import Block
from torchmr.data.declarations import Needs, Picture, Shows
from torchmr.data.options import between, one_of
from torchmr.data.result import Term
from torchmr.data.status import Status, flag
from torchmr.data.summary import Row
from torchmr.data.traits import Traits
from torchmr.engine.bayes.method import Bayesian, Inference, describe_inference, row_of
from torchmr.engine.bayes.posterior import Summary
from torchmr.engine.fitter import Fit, Job
from torchmr.engine.strength import LEAST_F, conditional_f, describe_strength
from torchmr.engine.terms import Columns
from torchmr.inference.execution import Plan
from torchmr.methods.flowmr.likelihood import FlowLikelihood, pyro_model
from torchmr.methods.flowmr.network import Network
from torchmr.methods.flowmr.posterior import Estimates, FlowPosterior
from torchmr.methods.flowmr.priors import Priors, empirical_priors, variant_sizes, wide_priors
from torchmr.methods.flowmr.result import FlowResult
from torchmr.methods.flowmr.selection import threshold

MOST_ENUMERATED = 8  # traits; the cost doubles with each
SAMPLED_FROM = 8  # from here, HMC is quicker when it samples the slab indicators
MOST_TRAITS = 30


class FlowMR(Bayesian):
    """Estimate the direct, indirect and total effects among traits in time order.

    It assumes linear effects, independent variants whose own effects on the traits are independent, and no
    effect between traits of one stage. It needs more variants than traits. Call it on `Traits`, with
    `background=` to estimate the studies' overlap. The prior takes the traits to be of comparable scale, so
    changing one's units changes the answer a little. See docs/flowmr.md.

    Parameters
    ----------
    inference : "hmc" or "laplace"
        Laplace inference is the mode and its curvature: differentiable, and for up to eight traits.
    second_stage : bool
        Learn the spread of each trait's own effects with the model. False keeps the authors' one-stage priors, which
        are fitted to each trait's estimates.
    slab_share, spike_variance, slab_variance : number or one for each trait, optional
        Fix the prior means, all three together, instead of estimating them.
    target_ess, max_draws : int
        HMC stops at this effective sample size, or with a status at the cap (by default 50 times the target).
    """

    name = "flowmr"
    assumes = "effects are linear and in time order, and a variant's own effects on the traits are independent"
    paper = "The paper of FLOW-MR, the Framework for Life-cOurse pathWay analysis using Mendelian Randomization."
    needs = Needs(Traits, background="pruned", overlap=True)
    shows = Shows(pictures=(Picture("paths", "Direct effects, from left to right in time."),))
    result_type = FlowResult

    def __init__(
        self,
        inference: Inference = "hmc",
        *,
        second_stage: bool = True,
        slab_share: Any = None,
        spike_variance: Any = None,
        slab_variance: Any = None,
        target_ess: int = 1000,
        max_draws: int | None = None,
    ) -> None:
        super().__init__(inference, target_ess, max_draws)
        self.second_stage = one_of("second_stage", second_stage, False, True)
        self.slab_share = _per_trait("slab_share", slab_share, 1)
        self.spike_variance = _per_trait("spike_variance", spike_variance, math.inf)
        self.slab_variance = _per_trait("slab_variance", slab_variance, math.inf)
        fixed = [value is not None for value in (slab_share, spike_variance, slab_variance)]
        if any(fixed) and not all(fixed):
            raise ValueError("To fix the priors, give all of slab_share, spike_variance and slab_variance.")

    def min_snps(self, data: Batch) -> int:
        return len(data.sources) + 2

    def breadth(self, data: Batch) -> int:
        return (len(data.sources) + 1) ** 2 // 2

    @property
    def footprint(self) -> int:
        return 200

    def prepare(self, data: Batch, plan: Plan, background: Any = None, **inputs: Any) -> tuple[Tensor, Tensor] | None:
        traits = len(data.sources)
        if traits > MOST_TRAITS:
            raise ValueError(f"flowmr takes up to {MOST_TRAITS} traits, not {traits}. Are the axes [snp, trait]?")
        if self.inference == "laplace":
            _check_enumerable(data, "inference='laplace'")
        for option in ("slab_share", "spike_variance", "slab_variance"):
            if len(getattr(self, option) or [0]) not in (1, traits):
                raise ValueError(f"{option} needs one number, or one for each of the {traits} traits.")
        return super().prepare(data, plan, background)

    def screen(self, block: Block, job: Job, status: Tensor) -> Tensor:
        status = flag(Status.NO_EXPOSURE_EFFECT, (block["beta"][..., :-1] == 0).all(1).any(1), status)
        return super().screen(block, job, status)

    @property
    def wide(self) -> bool:
        return self.second_stage and self.slab_share is None

    def _modelled(self, block: Block, network: Network, noise_corr: Tensor | None) -> tuple[Estimates, Priors]:
        """The estimates of the variants that pass the threshold, each divided by its size, and the priors."""
        if not self.wide:
            return Estimates.of(block, noise_corr), self._priors(block)
        z, kept = threshold(block.stacked("beta")[:, :-1], block.stacked("se")[:, :-1], block["mask"])
        block = replace(block, columns=block.columns | {"mask": kept})
        estimates, earliest = Estimates.of(block, noise_corr), network.stages.count(network.stages[0])
        own, noise = estimates.own_effects(network, estimates.rough_totals(network) * estimates.edge_units(network))
        sizes = variant_sizes(own[:, earliest:], noise[:, earliest:], block.stacked("se"), block["mask"])[..., None]
        block = replace(block, columns=block.columns | {name: block[name] / sizes for name in ("beta", "se")})
        priors = wide_priors(block.stacked("beta"), block.stacked("se").square(), kept, earliest)
        return Estimates.of(block, noise_corr)._replace(z=z), priors

    def _priors(self, block: Block) -> Priors:
        beta = block.stacked("beta")
        if self.slab_share is None:
            return empirical_priors(beta, block.stacked("se").square(), block["mask"])
        fixed = (self.slab_share, self.spike_variance, self.slab_variance, 1.0)
        return Priors(*(beta.new_tensor(values).expand(beta.shape[:2]) for values in fixed))

    def fit_block(self, block: Block, job: Job) -> Fit:
        assert isinstance(job.data, Traits)
        network, noise_corr = Network(job.data.stages), self.noise_corr(block, job.shared)
        sampled = self.inference == "hmc" and network.size >= SAMPLED_FROM
        draws = job.draws(block).fork("slabs") if sampled else None
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.inference == "laplace"):
            estimates, priors = self._modelled(block, network, noise_corr)
            posterior = FlowPosterior(network, estimates, priors, self.wide, draws)
            summary = self.infer(posterior, network.quantities, block, job)

        exposures = block.stacked("beta")[:, :-1], block.stacked("se")[:, :-1], block["mask"]
        strength = conditional_f(*exposures, None if noise_corr is None else noise_corr[:, :-1, :-1])
        if self.inference == "laplace":  # the posterior is then too skewed for a normal approximation at its mode
            summary.status = flag(Status.WEAK_INSTRUMENTS, (strength < LEAST_F).any(1), summary.status)
        details = {"effects": summary.effects, "covariance": summary.covariance, "strength": strength}
        details |= {"selection_z": estimates.z.detach().round(decimals=9)}
        details |= {f"prior_{name}": values for name, values in priors._asdict().items()}
        details |= {} if noise_corr is None else {"noise_corr": noise_corr}
        return Fit(_terms(network, job.data.names, summary, strength), details, chains=summary.chains)

    def likelihood(self, data: Traits, background: Traits | None = None) -> FlowLikelihood:
        """The marginal log-likelihood as a module with one set of parameters for each problem."""
        block, noise_corr = self.flat_inputs(data, background)
        _check_enumerable(data, "The likelihood module")
        with torch.no_grad():
            return FlowLikelihood(self, data, block, noise_corr, self._priors(block))

    def pyro_model(self, data: Traits, background: Traits | None = None) -> Callable[[], Columns]:
        """The posterior as an ordinary Pyro model without arguments, which returns its parameters.

        Its sites, in a plate over the flattened batch, are `effect_variance`, `total` [edge], `variances`
        [trait, 2] and `slab_share` [trait]. Edges are in the order of a result's `edges`.
        """
        block, noise_corr = self.flat_inputs(data, background)
        _check_enumerable(data, "The Pyro model")
        estimates, priors = self._modelled(block, network := Network(data.stages), noise_corr)
        return pyro_model(network, estimates, priors, self.wide)

    @staticmethod
    def describe(rows: Mapping[Any, Row]) -> list[str]:
        notes = [describe_inference(rows), describe_strength(rows)]
        if next(iter(rows.values()))["status"] == Status.WEAK_INSTRUMENTS.label:
            notes.append("Laplace inference needs a conditional F of 10. The default, inference='hmc', does not.")
        return notes


def _terms(network: Network, names: tuple[str, ...], summary: Summary, strength: Tensor) -> dict[Term, Columns]:
    terms: dict[Term, Columns] = {}
    edges, mediated = len(network.edges), network.mediated
    for place, (a, b) in enumerate(network.edges):
        direct = row_of(summary, place)
        if place in mediated:
            indirect, total = (row_of(summary, edges + skip + mediated.index(place)) for skip in (0, len(mediated)))
        else:  # with no stage between them, the indirect effect is exactly 0
            zero = direct["se"] * 0
            indirect = direct | dict.fromkeys(("estimate", "se", "ci_low", "ci_high", "neg_log10_p"), zero)
            indirect, total = indirect | {"pvalue": zero + 1}, direct
        for term, row in (("direct", direct), ("indirect", indirect), ("total", total)):
            terms[term, names[a], names[b]] = row | {"conditional_f": strength[:, a]}
    return terms


def _check_enumerable(data: Batch, what: str) -> None:
    if len(data.sources) > MOST_ENUMERATED:
        raise ValueError(
            f"{what} sums over 2^traits components, and takes up to {MOST_ENUMERATED} traits, not "
            f"{len(data.sources)}. Use inference='hmc'."
        )


def _per_trait(option: str, given: Any, below: float) -> tuple[float, ...] | None:
    if given is None:
        return None
    values = given.tolist() if hasattr(given, "tolist") else given
    return tuple(
        between(option, value, 0, below) for value in (values if isinstance(values, list | tuple) else [values])
    )
