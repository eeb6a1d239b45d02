"""A model's posterior for one block, and the two ways to summarise it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from torchmr.data.status import Status, flag
from torchmr.engine.terms import Columns, only_estimate, p_columns, t_term
from torchmr.inference.draws import Draws
from torchmr.inference.execution import Plan
from torchmr.inference.implicit import attach_gradient
from torchmr.inference.objective import Problems, Solution
from torchmr.inference.resample import quantiles
from torchmr.inference.sampling import Effort, sample
from torchmr.inference.solve import solve
from torchmr.inference.tails import normal_log_p

# From the effect parameters [..., effect] to the reported quantities [..., quantity], in the input's units.
Quantities = Callable[[Tensor], Tensor]
DIAGNOSTICS = ("ess", "ess_tail", "r_hat", "divergences", "n_draws")


class Posterior(ABC):
    """The log posterior over unconstrained parameters, of which the effects come first."""

    problems: Problems
    units: Tensor  # [pair, effect]: what turns the effect parameters into the input's units

    @abstractmethod
    def parameters(self, theta: Tensor, rows: Tensor) -> Columns:
        """Draws [pair, chain, draw, param] of the pairs `rows`, by name and in the input's units."""

    def widening(self) -> Tensor | float:
        """The factor by which the curvature at the mode understates the effects' covariance."""
        return 1.0

    def mode(self, plan: Plan) -> tuple[Problems, Solution]:
        return self.problems, solve(self.problems, "newton", plan)


@dataclass
class Summary:
    columns: Columns  # each [pair, quantity]
    effects: Tensor  # [pair, effect]: the mode or the posterior mean
    covariance: Tensor
    status: Tensor
    chains: dict[int, Columns] = field(default_factory=dict)  # by row of the block


def _approximate(posterior: Posterior, plan: Plan) -> tuple[Problems, Solution, Tensor]:
    """The mode, and the inverse of the curvature there. A mode without curvature counts as not converged."""
    plan = plan.eager()
    problems, solution = posterior.mode(plan)
    with torch.no_grad():
        fixed = problems.detach()
        curvature = plan.evaluate(problems.objective.derivatives, solution.theta, fixed.data)[2].permute(2, 0, 1)
        factor, failure = torch.linalg.cholesky_ex(curvature)
        found = solution.converged & (failure == 0) & curvature.flatten(1).isfinite().all(1)
        identity = torch.eye(len(solution.theta), dtype=curvature.dtype, device=curvature.device)
        covariance = torch.cholesky_inverse(torch.where(found[:, None, None], factor, identity))
    return problems, Solution(solution.theta, found), covariance


def laplace(posterior: Posterior, quantities: Quantities, df: Tensor, plan: Plan) -> Summary:
    """The curvature takes the variances as known, for which the t distribution with `df` makes up."""
    problems, solution, covariance = _approximate(posterior, plan)
    units, size = posterior.units, posterior.units.shape[1]
    effects = attach_gradient(problems, solution, plan)[:size].T * units
    covariance = covariance[:, :size, :size] * (units[:, :, None] * units[:, None]).detach() * posterior.widening()
    columns = from_normal(quantities, effects, covariance, df)
    columns |= {name: torch.full_like(columns["se"], math.nan) for name in DIAGNOSTICS}
    failed = ~solution.converged
    return Summary(
        {name: value.masked_fill(failed[:, None], math.nan) for name, value in columns.items()},
        effects.masked_fill(failed[:, None], math.nan),
        covariance.masked_fill(failed[:, None, None], math.nan),
        flag(Status.NOT_CONVERGED, failed, torch.zeros_like(failed, dtype=torch.int8)),
    )


def hmc(posterior: Posterior, quantities: Quantities, effort: Effort, draws: Draws, plan: Plan, keep: bool) -> Summary:
    problems, solution, covariance = _approximate(posterior, plan)
    units, size = posterior.units, posterior.units.shape[1]
    missing = torch.full_like(units, math.nan)
    names = (*from_draws(missing.new_zeros(1, 2)), *DIAGNOSTICS)
    summary = Summary(
        {name: torch.full_like(quantities(torch.zeros_like(units)), math.nan) for name in names},
        missing,
        missing[:, None] * missing[:, :, None],
        flag(Status.NOT_CONVERGED, ~solution.converged, torch.zeros_like(solution.converged, dtype=torch.int8)),
    )
    good = solution.converged.nonzero()[:, 0]
    started = replace(problems, data=[column[good] for column in problems.data], start=solution.theta[:, good])

    def effects(theta: Tensor, rows: Tensor) -> Tensor:
        return theta[..., :size] * units[good[rows], None, None]

    for chains in sample(started, covariance[good], lambda *at: quantities(effects(*at)), effort, draws[good], plan):
        rows, pooled = good[chains.problems], effects(chains.theta, chains.problems).flatten(1, 2)
        columns = from_draws(chains.watched.flatten(1, 2).mT) | chains.mixing._asdict()
        columns["divergences"] = chains.divergences[:, None].double()
        columns["n_draws"] = torch.full_like(columns["se"], pooled.shape[1])
        for name, values in columns.items():
            summary.columns[name][rows] = values
        summary.effects[rows] = pooled.mean(1)
        centred = pooled - pooled.mean(1, keepdim=True)
        summary.covariance[rows] = centred.mT @ centred / (pooled.shape[1] - 1)
        status = flag(Status.POOR_MIXING, ~chains.mixed, summary.status[rows])
        summary.status[rows] = flag(Status.DIVERGENT, chains.divergent, status)
        if keep:
            named = posterior.parameters(chains.theta, rows)
            summary.chains |= {row: {k: v[i] for k, v in named.items()} for i, row in enumerate(rows.tolist())}
    return summary


def over_particles(likelihood: Callable[..., Tensor], *sites: tuple[Tensor, int]) -> Tensor:
    """For Pyro, which may put axes of particles before the pairs'. Each site comes with its own number of axes."""
    particles = torch.broadcast_shapes(*(value.shape[: value.ndim - axes] for value, axes in sites))
    if not particles:
        return likelihood(*(value for value, _ in sites))
    values = [value.expand(*particles, *value.shape[-axes:]).flatten(0, -axes - 1) for value, axes in sites]
    return torch.vmap(likelihood)(*values).unflatten(0, particles)


def from_draws(values: Tensor) -> Columns:
    """The standard columns from draws along the last axis. The p-value is the normal tail of mean/sd."""
    mean, sd = values.mean(-1), values.std(-1)
    low, high = quantiles(values, (0.025, 0.975))
    return {"estimate": mean, "se": sd, "ci_low": low, "ci_high": high, **p_columns(normal_log_p(mean / sd))}


def from_normal(quantities: Quantities, effects: Tensor, covariance: Tensor, df: Tensor) -> Columns:
    """The standard columns from a normal approximation, by the delta method."""
    estimate, size = quantities(effects), effects.shape[-1]
    with torch.inference_mode(False), torch.enable_grad():
        # Each copy of the effects carries the gradient of one quantity.
        copies = effects.detach()[:, None].expand(-1, estimate.shape[-1], size).clone().requires_grad_()
        (slopes,) = torch.autograd.grad(quantities(copies).diagonal(dim1=1, dim2=2).sum(), copies)
    se = ((slopes @ covariance) * slopes).sum(-1).sqrt()
    return only_estimate(t_term(estimate, se, df[:, None].double()))
