"""Run the batched sampler until each problem has enough effective draws."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchmr.inference.diagnostics import Mixing, mixing
from torchmr.inference.draws import Draws
from torchmr.inference.execution import Plan
from torchmr.inference.objective import Problems

GOOD_R_HAT, WORST_R_HAT = 1.01, 1.05
WARM_UP = 30  # iterations, and more for each parameter; short, since chains start at the Laplace approximation
MOST_DIVERGENT = 0.005  # as a share of the draws


@dataclass(frozen=True)
class Effort:
    """`max_draws` counts all of a problem's chains together, after the warm-up."""

    target_ess: int
    max_draws: int

    @property
    def chains(self) -> int:
        # Many chains cost little more than one, but each needs its own warm-up, and R-hat needs long ones.
        return min(16, max(4, self.target_ess // 60))


class Chains(NamedTuple):
    """The problems that finished in one round."""

    problems: Tensor
    theta: Tensor  # [problem, chain, draw, param]
    watched: Tensor  # [problem, chain, draw, quantity]
    mixing: Mixing  # [problem, quantity]
    divergences: Tensor
    mixed: Tensor  # whether the target was reached, with chains that agree

    @property
    def divergent(self) -> Tensor:
        return self.divergences > MOST_DIVERGENT * self.theta.shape[1] * self.theta.shape[2]


def sample(
    problems: Problems,
    covariance: Tensor,
    watch: Callable[[Tensor, Tensor], Tensor],
    effort: Effort,
    draws: Draws,
    plan: Plan,
) -> Iterator[Chains]:
    """Sample the objective as a log density, starting around `problems.start` with the given covariance.

    `watch(theta, problems)` gives the quantities whose mixing decides when a problem leaves the batch.
    """
    size, count = problems.start.shape
    width = max(effort.chains * sum(column.shape[1:].numel() for column in problems.data), effort.max_draws * size // 2)
    for run in plan.chunks(count, width // 4) if count else ():
        rows = torch.arange(run.start, run.stop, device=covariance.device)
        yield from _sample(problems, rows, covariance[run], watch, effort, draws[run], plan)


def _sample(
    problems: Problems,
    rows: Tensor,
    covariance: Tensor,
    watch: Callable[[Tensor, Tensor], Tensor],
    effort: Effort,
    draws: Draws,
    plan: Plan,
) -> Iterator[Chains]:
    from pyro.infer import MCMC

    from torchmr.inference.hmc import BatchedHMC

    chains, mode = effort.chains, problems.start.detach().T[rows]
    data = [column[rows] for column in problems.data]
    kernel = BatchedHMC(problems.objective, data, mode, covariance, chains, draws, plan)
    limit = max(8, effort.max_draws // chains)
    warm_up, length = WARM_UP + mode.shape[1] * 3 // 2, min(limit, math.ceil(1.4 * effort.target_ess / chains))
    theta = mode.new_empty(len(rows), chains, 0, mode.shape[1])
    while len(rows):
        run = MCMC(
            kernel, length, warm_up, hook_fn=lambda *_: plan.advance(0), disable_progbar=True, disable_validation=None
        )
        run.run()
        theta = torch.cat([theta, run.get_samples()["theta"].permute(1, 2, 0, 3)], 2)
        watched = watch(theta, rows)
        found = _mixing(watched, plan)
        # The tails need half as many draws as the bulk: enough for a 95% interval.
        reached = torch.minimum(found.ess, 2 * found.ess_tail).amin(1).nan_to_num(0) / effort.target_ess
        r_hat = found.r_hat.amax(1)
        mixed = (reached >= 1) & (r_hat <= WORST_R_HAT)
        done = (mixed & ((r_hat <= GOOD_R_HAT) | (reached >= 3))) | (theta.shape[2] >= limit)
        if done.any():
            own = Mixing(*(values[done] for values in found))
            plan.advance(int(done.sum()) * effort.target_ess)
            yield Chains(rows[done], theta[done], watched[done], own, kernel.divergences[done], mixed[done])
        rest = done.logical_not().nonzero()[:, 0]
        rows, theta = rows[rest], theta[rest]
        kernel.keep(rest)
        if len(rest):
            growth = min(3.0, max(0.3, 1.1 / max(float(reached[rest].median()), 1e-3) - 1))
            warm_up, length = 0, min(limit - theta.shape[2], math.ceil(growth * theta.shape[2]))


def _mixing(watched: Tensor, plan: Plan) -> Mixing:
    series = watched.permute(0, 3, 1, 2).flatten(0, 1)
    parts = [mixing(series[run].contiguous()) for run in plan.chunks(len(series), 8 * series[0].numel())]
    return Mixing(*(torch.cat(values).view(len(watched), -1) for values in zip(*parts, strict=True)))
