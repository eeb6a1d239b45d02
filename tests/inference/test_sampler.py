"""The batched sampler and its diagnostics, on densities with known answers."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from helpers import close
from pyro.infer import MCMC
from scipy import stats

from torchmr.inference import gaussian
from torchmr.inference.diagnostics import mixing
from torchmr.inference.draws import Draws
from torchmr.inference.execution import Plan
from torchmr.inference.hmc import BatchedHMC
from torchmr.inference.objective import Objective, Problems
from torchmr.inference.sampling import Effort, sample

PLAN = Plan.make("cpu")


@dataclass(frozen=True)
class LogGamma(Objective):
    """A skewed first parameter, the logarithm of a gamma variable, and a second that follows it closely."""

    def value(self, theta, shape, spread):
        return shape * theta[0] - theta[0].exp() - ((theta[1] - theta[0]) / spread) ** 2 / 2


@dataclass(frozen=True)
class Funnel(Objective):
    def value(self, theta, depth):
        return -((theta[0] / depth) ** 2) / 2 - (theta[1:] ** 2 / 2 * (-theta[0]).exp() + theta[0] / 2).sum(0)


def run(objective, data, start, effort):
    count = start.shape[1]
    covariance = torch.eye(len(start), dtype=torch.float64).expand(count, -1, -1)
    rounds = sample(
        Problems.unbounded(objective, data, start),
        covariance,
        lambda theta, _: theta,
        effort,
        Draws(torch.arange(count)),
        PLAN,
    )
    return {row: (chains, i) for chains in rounds for i, row in enumerate(chains.problems.tolist())}


def test_each_problem_gets_its_own_posterior_from_a_poor_metric():
    shape, spread = torch.tensor([[1.0, 3.0, 400.0], [1.0, 0.05, 0.1]], dtype=torch.float64)
    found = run(LogGamma(), [shape, spread], shape.log().expand(2, -1), Effort(2000, 100_000))
    for row, (chains, i) in found.items():
        first, second = chains.theta[i].flatten(0, 1).T
        truth = stats.loggamma(shape[row].item())
        assert chains.mixed[i]
        assert chains.mixing.ess[i].min() >= 2000
        close(first.mean(), truth.mean(), atol=4 * truth.std() / math.sqrt(2000))
        close([first.std(), (second - first).std()], [truth.std(), spread[row]], rtol=0.08)
        close(truth.cdf(np.quantile(first, [0.025, 0.975])), [0.025, 0.975], atol=0.015)
    assert len(found) == 3


def test_a_hard_problem_is_flagged_and_an_easy_one_stops_early():
    found = run(
        Funnel(),
        [torch.tensor([0.1, 9.0], dtype=torch.float64)],
        torch.zeros(6, 2, dtype=torch.float64),
        Effort(300, 3000),
    )
    (easy, i), (hard, j) = found[0], found[1]
    assert easy.mixed[i]
    assert not easy.divergent[i]
    assert not hard.mixed[j]
    assert easy.theta.shape[2] < hard.theta.shape[2] == 3000 // 5


def test_pyros_mcmc_drives_the_kernel_and_every_chain_decides_for_itself():
    data = [torch.tensor([2.0, 5.0], dtype=torch.float64), torch.ones(2, dtype=torch.float64)]
    start, metric = torch.zeros(2, 2, dtype=torch.float64), torch.eye(2, dtype=torch.float64).expand(2, 2, 2)
    kernel = BatchedHMC(LogGamma(), data, start, metric, 4, Draws(torch.arange(2)), PLAN)
    chain = MCMC(kernel, 60, 40, disable_progbar=True)
    chain.run()
    theta = chain.get_samples()["theta"]
    assert theta.shape == (60, 2, 4, 2)
    moved = (theta.diff(dim=0) != 0).any(3).flatten(1)
    assert (moved.any(1) & ~moved.all(1)).any()
    assert kernel.step.unique().numel() == 8
    assert not torch.equal(kernel.factor[0], kernel.factor[1])


@pytest.mark.parametrize(("correlation", "shift"), [(0.0, 0), (0.9, 0), (-0.6, 0), (0.5, 2.0)])
def test_diagnostics_match_arviz(correlation, shift):
    arviz = pytest.importorskip("arviz")
    noise = np.random.default_rng(0).standard_t(3, size=(4, 401))
    for draw in range(1, 401):
        noise[:, draw] += correlation * noise[:, draw - 1]
    noise[0] += shift
    noise[:, 1::7] = noise[:, 0:-1:7]  # rejected proposals
    found = mixing(torch.from_numpy(noise))
    close(found.r_hat, float(arviz.rhat(noise)), rtol=1e-9)
    close(found.ess, float(arviz.ess(noise, method="bulk")), rtol=0.01)
    close(found.ess_tail, float(arviz.ess(noise, method="tail", prob=(0.05, 0.95))), rtol=0.03)


def test_a_stuck_problem_spoils_only_its_own_diagnostics():
    draws = torch.randn(2, 4, 200, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    draws[0] = torch.arange(4.0)[:, None]
    found = mixing(draws)
    assert found.r_hat[0] > 2
    close(found.ess[1], mixing(draws[1]).ess)


def test_the_mixture_density_its_gradient_and_the_inverse():
    generator = torch.Generator().manual_seed(0)
    root, values, variances, weights = (
        torch.rand(shape, generator=generator, dtype=torch.float64)
        for shape in ((2, 5, 3, 3), (2, 3, 5), (2, 3, 2, 5), (2, 3, 2))
    )
    covariance = root @ root.mT + 0.1 * torch.eye(3)
    matrix = gaussian.bordered(values, covariance.permute(0, 2, 3, 1))
    wanted = 0
    for choice in np.ndindex(2, 2, 2):
        added = torch.diag(variances[1, range(3), choice, 4])
        wanted += weights[1, range(3), choice].prod() * stats.multivariate_normal.pdf(
            values[1, :, 4], cov=covariance[1, 4] + added
        )
    leaves = [part.clone().requires_grad_() for part in (matrix, variances, weights)]
    density = gaussian.mixture_log_density(*leaves)
    close(density[1, 4], wanted.log())
    by_matrix, by_variance, by_weight = torch.autograd.grad(density.sum(), leaves)
    found = gaussian.mixture_gradient(matrix, variances, weights, torch.ones(2, 5, dtype=torch.float64))
    for own, reference in zip(
        found[1:], ((by_matrix + by_matrix.transpose(1, 2)) / 2, by_variance, by_weight * weights), strict=True
    ):
        close(own, reference)
    inverse = gaussian.inverse_bordered(matrix)[1, :, :, 4]
    close(inverse, torch.linalg.solve(covariance[1, 4], torch.column_stack([torch.eye(3), values[1, :, 4]])))


@pytest.mark.parametrize("design", ["independent", "overlapping", "three traits", "eight traits"])
def test_cuda_graphs_give_the_same_chains(design, cuda, monkeypatch):
    import torchmr as mr
    from torchmr.inference import hmc

    if design.endswith("traits"):
        model = mr.FlowMR(target_ess=50, max_draws=400)
        data = mr.simulate.flowmr(2, traits=3 if design == "three traits" else 8, variants=200, device=cuda).data
    else:
        model, data = (
            mr.Int2MR(target_ess=200),
            mr.simulate.int2mr(3, overlap=0.4 * (design == "overlapping"), device=cuda).data,
        )
    made, real = [], hmc.Replay
    monkeypatch.setattr(hmc, "Replay", lambda function: made.append(real(function)) or made[-1])
    replayed = model(data)
    assert made[0].graphs
    monkeypatch.setattr(hmc, "Replay", lambda function: function)
    close(replayed.estimate, model(data).estimate, rtol=1e-6)
