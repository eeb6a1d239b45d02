"""Hamiltonian Monte Carlo for many problems and chains at once, as a Pyro kernel.

Pyro's own HMC has one step size and one accept decision, so it cannot run independent chains as a batch.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel
from pyro.ops.dual_averaging import DualAveraging
from pyro.ops.integrator import velocity_verlet
from torch import Tensor

from torchmr.inference.draws import Draws
from torchmr.inference.execution import Plan, join
from torchmr.inference.objective import Conditional, Objective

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
        self.objective, self.chains, self.plan = objective, chains, replace(plan.eager(), cache=3 * plan.cache)
        self.data = [column.detach().repeat_interleave(chains, 0) for column in data]
        count, size = mode.shape
        source = torch.arange(count * chains, device=mode.device)
        self.draws, self.iteration = draws[source // chains].fork(source % chains), 0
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

    @torch.no_grad()
    def sample(self, params: dict[str, Tensor]) -> dict[str, Tensor]:
        self.iteration += 1
        draws, (count, chains, size) = self.draws.fork(self.iteration), self.theta.shape
        if isinstance(self.objective, Conditional):
            self._refresh(self.objective, draws.fork("latent"))
        uniform = draws.uniform(size + 2).view(count, chains, -1)
        momentum, jitter, toss = torch.special.ndtri(uniform[..., :size]), uniform[..., -2], uniform[..., -1]

        # One loop serves all chains, so they share the number of leaps and differ in their length.
        warming = self.warmed < self.warm_up
        leaps = min(MOST_LEAPS, math.ceil(sum(DURATIONS) / 2 / max(float(self.step.median()), 1e-3)))
        if warming:
            step = self.step * (0.7 + 0.4 * jitter)
        else:
            duration = DURATIONS[0] + (DURATIONS[1] - DURATIONS[0]) * jitter
            step = torch.minimum(self.step * (0.7 + 0.4 * jitter), duration / leaps)
        theta, value, gradient, final = self._integrate(momentum, step, leaps)

        error = self.value - value + (final.square() - momentum.square()).sum(2) / 2
        error = error.nan_to_num(math.inf, math.inf, math.inf)
        acceptance = (-error).clamp(max=0).exp()
        accepted = toss < acceptance
        self.theta = torch.where(accepted[..., None], theta, self.theta)
        self.gradient = torch.where(accepted[..., None], gradient, self.gradient)
        self.value = torch.where(accepted, value, self.value)
        if warming:
            self._adapt(acceptance)
        else:
            self.divergences += (error > DIVERGENCE).sum(1)
        return {"theta": self.theta}

    def _evaluate(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        value, gradient = self.plan.evaluate(self.objective.gradient, theta.flatten(0, 1).T, self.data)
        return value.view(theta.shape[:2]), gradient.T.reshape(theta.shape)

    def _integrate(self, momentum: Tensor, step: Tensor, leaps: int) -> tuple[Tensor, ...]:
        """Follow a trajectory in coordinates where the metric is the identity and the start is 0."""
        end: list[Tensor] = []

        def potential(position: dict[str, Tensor]) -> Tensor:
            with torch.no_grad():
                theta = torch.baddbmm(self.theta, position["z"], self.factor.mT)
                end[:] = theta, *self._evaluate(theta)
            # Pyro differentiates what this returns. A linear form hands it the gradient already known.
            return torch.vdot(position["z"].flatten(), -(end[2] @ self.factor).flatten())

        start, pull = {"z": torch.zeros_like(momentum)}, {"z": -(self.gradient @ self.factor)}
        with torch.enable_grad():
            final = velocity_verlet(start, {"z": momentum}, potential, dict, step[..., None], leaps, pull)[1]
        return *end, final["z"]

    def _refresh(self, objective: Conditional, draws: Draws) -> None:
        theta, width = self.theta.flatten(0, 1), max(column.shape[1:].numel() for column in self.data)
        runs = self.plan.chunks(len(theta), width // 8, cached=True)
        parts = [objective.refresh(theta[run], draws[run], *(column[run] for column in self.data)) for run in runs]
        theta, self.data[-1] = join(parts)
        self.theta = theta.view_as(self.theta)
        self.value, self.gradient = self._evaluate(self.theta)

    def _restart_averaging(self) -> None:
        # Gentler than Stan's settings, since a warm-up here is short and starts near the answer.
        self.averaging = DualAveraging(prox_center=self.step.log(), t0=5, gamma=0.3)

    def _adapt(self, acceptance: Tensor) -> None:
        # A chain leans on its siblings' acceptance, which is far less noisy than its own.
        self.averaging.step(ACCEPTANCE - torch.lerp(acceptance, acceptance.mean(1, keepdim=True), 0.7))
        self.warmed += 1
        first, *ends = (round(share * self.warm_up) for share in WINDOWS)
        current, average = self.averaging.get_state()
        self.step = (average if self.warmed in (*ends, self.warm_up) else current).exp()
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


def _power(matrix: Tensor, exponent: float) -> Tensor:
    values, vectors = torch.linalg.eigh(matrix)
    return vectors * values.clamp(min=1e-30)[:, None] ** exponent @ vectors.mT
