"""Hamiltonian Monte Carlo for many problems and chains at once, as a Pyro kernel.

Pyro's own HMC has one step size and one accept decision, so it cannot run independent chains as a batch.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel
from pyro.ops.dual_averaging import DualAveraging
from torch import Tensor

from torchmr.inference.draws import Draws
from torchmr.inference.execution import Plan, join
from torchmr.inference.objective import Conditional, Objective
from torchmr.inference.replay import Replay

ACCEPTANCE = 0.82
# In units of the metric. A normal posterior forgets its start after π/2.
DURATIONS = (1.2, 2.6)
MOST_LEAPS = 48
DIVERGENCE = 1000.0  # an energy error beyond which the integrator has broken down
# As shares of the warm-up: where the metric's windows start and end.
WINDOWS = (0.15, 0.4, 0.75)


class BatchedHMC(MCMCKernel):
    """Samples `theta` as [problem, chain, param]. Run it with `pyro.infer.MCMC` and `num_chains=1`.

    Every chain has its own step size, trajectory length and accept decision. The metric starts as `covariance`
    [problem, param, param], such as the Laplace approximation's, and is then learned from all of a problem's
    chains. A later run with no warm-up continues the chains.
    """

    leaps: int | None

    def __init__(
        self,
        objective: Objective,
        data: Sequence[Tensor],
        mode: Tensor,
        covariance: Tensor,
        chains: int,
        draws: Draws,
        plan: Plan,
    ) -> None:
        self.transforms: dict = {}  # without this, MCMC looks for a model to derive them from
        # A gradient is many operations on small tensors, so larger pieces than usual repay their cache misses.
        self.objective, self.chains = objective, chains
        self.plan = replace(plan, cache=3 * plan.cache, compiled=plan.compiled and objective.fuses)
        self.data = [column.detach().repeat_interleave(chains, 0) for column in data]
        count, size = mode.shape
        source = torch.arange(count * chains, device=mode.device)
        self.draws, self.iteration = draws[source // chains].fork(source % chains), source.new_zeros(())
        self.factor = _power(covariance, 0.5)
        self.step = mode.new_full((count, chains), size**-0.25)
        self.divergences = torch.zeros(count, dtype=torch.int64, device=mode.device)

        # Start spread over the approximation, drawing in any chain that it sends far below the mode.
        top = self._evaluate(mode[:, None].expand(-1, chains, -1))[0]
        offset = self.draws.fork("start").normal(size).view(count, chains, size) @ self.factor.mT
        for _ in range(8):
            self.theta = mode[:, None] + offset
            self.value, self.gradient = self._evaluate(self.theta)
            lost = ~(self.value > top - 2 * size - 10)
            if not lost.any():
                break
            offset = torch.where(lost[..., None], offset / 4, offset)
        self._prepare()

    @property  # type: ignore[misc]
    def initial_params(self) -> dict[str, Tensor]:
        return {"theta": self.theta}

    def setup(self, warmup_steps: int, *args: Any, **kwargs: Any) -> None:
        self.warm_up, self.warmed = warmup_steps, 0
        self.history: list[tuple[Tensor, Tensor]] = []
        self._restart_averaging()

    def keep(self, problems: Tensor) -> None:
        """Go on with only some of the problems."""
        rows = (problems[:, None] * self.chains + torch.arange(self.chains, device=problems.device)).flatten()
        self.data, self.draws = [column[rows] for column in self.data], self.draws[rows]
        for name in ("theta", "value", "gradient", "factor", "step", "divergences"):
            setattr(self, name, getattr(self, name)[problems])
        if len(problems):
            self._prepare()

    @torch.no_grad()
    def sample(self, params: dict[str, Tensor]) -> dict[str, Tensor]:
        self.iteration = self.iteration + 1
        warming, latent = self.warmed < self.warm_up, self.data[-1:] if isinstance(self.objective, Conditional) else []
        if self.leaps is None:
            # One loop serves all chains, so they share the number of leaps and differ in their length. This is the
            # only wait for the device, and only while the steps still change.
            self.leaps = min(MOST_LEAPS, math.ceil(sum(DURATIONS) / 2 / max(float(self.step.median()), 1e-3)))
        state = self.theta, self.value, self.gradient, self.step, self.factor, self.iteration, *latent
        self.theta, self.value, self.gradient, error, *latent = self.transition((self.leaps, warming), *state)
        self.data[len(self.data) - len(latent) :] = latent
        if warming:
            self._adapt((-error).clamp(max=0).exp())
        else:
            self.divergences += (error > DIVERGENCE).sum(1)
        return {"theta": self.theta}

    def _prepare(self) -> None:
        """For the problems that there are now."""
        small = max(column.numel() for column in self.data) <= self.plan.cache // 4
        replayed = self.theta.is_cuda and self.objective.never_waits and small
        transition = partial(_transition, self.objective, self.draws, list(self.data), self.plan)
        self.transition: Callable[..., Sequence[Tensor]] = Replay(transition) if replayed else transition
        self.leaps = None

    def _evaluate(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        return _evaluate(self.objective, theta, self.data, self.plan)

    def _restart_averaging(self) -> None:
        # Gentler than Stan's settings, since a warm-up here is short and starts near the answer.
        self.averaging = DualAveraging(prox_center=self.step.log(), t0=5, gamma=0.3)

    def _adapt(self, acceptance: Tensor) -> None:
        # A chain leans on its siblings' acceptance, which is far less noisy than its own.
        self.averaging.step(ACCEPTANCE - torch.lerp(acceptance, acceptance.mean(1, keepdim=True), 0.7))
        self.warmed += 1
        first, *ends = (round(share * self.warm_up) for share in WINDOWS)
        current, average = self.averaging.get_state()
        self.step, self.leaps = (average if self.warmed in (*ends, self.warm_up) else current).exp(), None
        if first < self.warmed <= ends[-1]:
            self.history.append((self.theta, self.gradient))
        if self.warmed in ends:
            self._learn_metric(*join(self.history, 1))
            self.history = []
            self._restart_averaging()

    def _learn_metric(self, thetas: Tensor, gradients: Tensor) -> None:
        """Use the geometric mean of the draws' covariance and the inverse of their gradients'.

        For a normal posterior this is exact, however few and correlated the draws. A conditional density is
        narrower than the draws are spread, so there only the gradients count.
        """
        count, size = thetas.shape[1:]
        conditional = isinstance(self.objective, Conditional)
        prior = (4 * size if conditional else size + 5) * torch.eye(size, dtype=thetas.dtype, device=thetas.device)

        def covariance(values: Tensor) -> Tensor:
            centred = (values - values.mean(1, keepdim=True)).nan_to_num(0, 0, 0).clamp(-1e6, 1e6)
            return (centred.mT @ centred + prior) / (count + prior[0, 0])

        steepness = covariance(gradients @ self.factor)
        change = _power(steepness, -0.5)
        if not conditional:
            spread, root = covariance(torch.linalg.solve_ex(self.factor, thetas.mT)[0].mT), _power(steepness, 0.5)
            change = change @ _power(root @ spread @ root, 0.25)
        self.factor = self.factor @ change


def _evaluate(objective: Objective, theta: Tensor, data: Sequence[Tensor], plan: Plan) -> tuple[Tensor, Tensor]:
    value, gradient = plan.evaluate(objective.gradient, theta.flatten(0, 1).T, data)
    return value.view(theta.shape[:2]), gradient.T.reshape(theta.shape)


def _transition(
    objective: Objective, draws: Draws, data: list[Tensor], plan: Plan, variant: tuple[int, bool], *state: Tensor
) -> tuple[Tensor, ...]:
    """One step of every chain: its new point, value and gradient, the energy error, and any latent variables."""
    (leaps, warming), (theta, value, gradient, step, factor, iteration, *latent) = variant, state
    draws, (count, chains, size) = draws.fork(iteration), theta.shape
    if isinstance(objective, Conditional):
        data, flat, moves = [*data[:-1], *latent], theta.flatten(0, 1), draws.fork("latent")
        runs = plan.chunks(len(flat), max(column.shape[1:].numel() for column in data) // 8, cached=True)
        flat, data[-1] = join([objective.refresh(flat[run], moves[run], *(c[run] for c in data)) for run in runs])
        theta, latent = flat.view_as(theta), data[-1:]
        value, gradient = _evaluate(objective, theta, data, plan)
    uniform = draws.uniform(size + 2).view(count, chains, -1)
    momentum, jitter, toss = torch.special.ndtri(uniform[..., :size]), uniform[..., -2], uniform[..., -1]
    step = step * (0.7 + 0.4 * jitter)
    if not warming:
        step = torch.minimum(step, (DURATIONS[0] + (DURATIONS[1] - DURATIONS[0]) * jitter) / leaps)

    # Leapfrog, with momenta in coordinates where the metric is the identity. Pyro's integrator would get each
    # gradient through autograd, which makes a single problem a fifth slower.
    end, final, new_gradient, step = theta, momentum, gradient, step[..., None]
    for leap in range(leaps):
        final = torch.addcmul(final, step, torch.bmm(new_gradient, factor), value=1 if leap else 0.5)
        end = torch.baddbmm(end, final * step, factor.mT)
        new_value, new_gradient = _evaluate(objective, end, data, plan)
    final = torch.addcmul(final, step, torch.bmm(new_gradient, factor), value=0.5)

    error = (value - new_value + (final.square() - momentum.square()).sum(2) / 2).nan_to_num(
        math.inf, math.inf, math.inf
    )
    accepted = toss < (-error).exp()
    theta, gradient = (
        torch.where(accepted[..., None], end, theta),
        torch.where(accepted[..., None], new_gradient, gradient),
    )
    return theta, torch.where(accepted, new_value, value), gradient, error, *latent


def _power(matrix: Tensor, exponent: float) -> Tensor:
    values, vectors = torch.linalg.eigh(matrix)
    return vectors * values.clamp(min=1e-30)[:, None] ** exponent @ vectors.mT
