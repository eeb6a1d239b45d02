"""Fit the mixture to the data."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchmr.inference.execution import Plan
from torchmr.inference.implicit import attach_gradient, covariance
from torchmr.inference.objective import Problems, Solution
from torchmr.inference.solve import Solver, solve
from torchmr.methods.pcmr.mixture import Mixture, MixtureData
from torchmr.methods.pcmr.sample import Sample

# Slopes and shares this close are equal but for the solver's tolerance.
SAME_SLOPE, SAME_SHARE = 1e-5, 1e-6


class Fitted(NamedTuple):
    """A fit with its clusters in ascending slope. The problem axis is last."""

    theta: Tensor
    converged: Tensor
    value: Tensor
    shares: Tensor  # [cluster, problem]: mean responsibilities
    states: Tensor  # [2, problem]: the same without and with a direct effect

    @property
    def largest(self) -> Tensor:
        return self.shares.T.argmax(1)

    @property
    def tied(self) -> Tensor:
        return (self.shares > self.shares.amax(0) - SAME_SHARE).sum(0) > 1


@dataclass(frozen=True)
class Fitter:
    mixture: Mixture
    solver: Solver
    plan: Plan

    def problems(self, variants: MixtureData, slopes: Tensor, direct: Tensor) -> Problems:
        start = self.mixture.start(slopes, direct)
        return Problems(self.mixture, variants, start, *self.mixture.bounds(start))

    def fit(self, sample: Sample) -> Fitted:
        """The reported fit. Its parameters are differentiable in the sample."""
        problems = self.problems(sample.variants, sample.start_slopes(self.mixture.clusters), sample.direct_start)
        solution = solve(problems, self.solver, self.plan)
        theta = self.ascending(attach_gradient(problems, solution, self.plan))
        return self.describe(Solution(theta, solution.converged), sample.variants)

    def ascending(self, theta: Tensor) -> Tensor:
        mixture = self.mixture
        order = theta[: mixture.clusters].detach().argsort(dim=0, stable=True)
        places = torch.arange(mixture.size, device=theta.device)[:, None].repeat(1, theta.shape[1])
        firsts = [0]  # of each run of parameters that has one for each cluster
        if mixture.random:
            firsts.append(mixture.clusters)
        if mixture.weighted:
            firsts.append(mixture.weights)
        for first in firsts:
            places[first : first + mixture.clusters] = first + order
        return theta.gather(0, places)

    @torch.no_grad()
    def describe(self, solution: Solution, variants: MixtureData) -> Fitted:
        data = [column.detach() for column in variants]
        value, expected = self.plan.evaluate(self.mixture.summary, solution.theta.detach(), data)
        expected = expected / variants.count.sum(1)
        return Fitted(*solution, value, expected.sum(1), expected.sum(0))

    @torch.no_grad()
    def membership(self, fitted: Fitted, sample: Sample) -> Tensor:
        """Each variant's probability of each component, as [pair, snp, cluster, state]."""
        shares = self.plan.eager().evaluate(self.mixture.expectation, fitted.theta, sample.variants, axis=0)
        return torch.stack(list(shares), 2).unflatten(2, (self.mixture.clusters, 2))

    @torch.no_grad()
    def slope_se(self, fitted: Fitted, sample: Sample) -> Tensor:
        """The first slope's standard error, from the observed information."""
        lower, upper = self.mixture.bounds(fitted.theta)
        curvature = self.plan.eager().evaluate(self.mixture.derivatives, fitted.theta, sample.variants)[2]
        return covariance(curvature, (fitted.theta > lower) & (fitted.theta < upper))[0, 0].sqrt()
