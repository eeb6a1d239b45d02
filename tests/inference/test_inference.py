import math
import os
import subprocess
import sys
from dataclasses import dataclass, replace

import mpmath
import numpy as np
import pytest
import torch
from helpers import ROOT, close
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

import torchmr as mr
from torchmr.engine.driver import make_plan
from torchmr.inference import linalg, tails
from torchmr.inference.draws import Draws
from torchmr.inference.execution import Plan, choose_device
from torchmr.inference.implicit import attach_gradient
from torchmr.inference.objective import Objective, Problems
from torchmr.inference.resample import mean_and_variance, quantiles, replicate
from torchmr.inference.solve import solve

PLAN = Plan.make(torch.device("cpu"))


def double(values):
    return torch.tensor(values, dtype=torch.float64)


@dataclass(frozen=True)
class Rosenbrock(Objective):
    def value(self, theta, target):
        return -((target[:, 0] - theta[0]) ** 2) - 10 * (theta[1] - theta[0] ** 2) ** 2


@dataclass(frozen=True)
class Ridge(Objective):
    """Only the parameters' sum matters, so the Hessian is singular."""

    def value(self, theta, target):
        return -((theta.sum(0) - target[:, 0]) ** 2)


def problems_of(objective, target, upper=math.inf):
    start = torch.zeros(2, len(target), dtype=torch.float64)
    return Problems(objective, [target], start, start - math.inf, start + double([[upper], [math.inf]]))


@pytest.mark.parametrize("solver", ["newton", "gradient"])
def test_optima_and_their_gradients_inside_and_on_a_bound(solver):
    target = double([[-1.0], [0.5], [2.0], [math.nan]]).requires_grad_()
    problems = problems_of(Rosenbrock(), target, upper=1.0)
    solution = solve(problems, solver, PLAN)
    assert solution.converged.tolist() == [True, True, True, False]
    theta = attach_gradient(problems, solution, PLAN)
    close(theta[:, :3], [[-1, 0.5, 1], [1, 0.25, 1]], atol=1e-6)
    theta[1].sum().backward()
    close(target.grad, [-2, 1, 0, 0], atol=1e-5)


@pytest.mark.parametrize("solver", ["newton", "gradient"])
def test_a_singular_hessian_converges_and_has_the_shortest_gradient(solver):
    target = double([[3.0]]).requires_grad_()
    problems = problems_of(Ridge(), target)
    solution = solve(problems, solver, PLAN)
    assert solution.converged.all()
    theta = attach_gradient(problems, solution, PLAN)
    close(theta.sum(), 3, atol=1e-7)
    close(torch.autograd.grad(theta[0, 0], target)[0], 0.5)


def test_finished_problems_leave_the_batch():
    sizes = []

    class Counted(Rosenbrock):
        def derivatives(self, theta, target):
            sizes.append(theta.shape[1])
            return super().derivatives(theta, target)

    solve(problems_of(Counted(), double([[0.0], [0.1], [3.0]])), "newton", PLAN)
    assert sizes == sorted(sizes, reverse=True)
    assert set(sizes) == {1, 2, 3}


def test_em_needs_latent_variables():
    with pytest.raises(ValueError, match="latent"):
        solve(problems_of(Ridge(), double([[1.0]])), "em", PLAN)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(1, 7))
def test_the_batched_solve_matches_lapack(seed, size):
    generator = np.random.default_rng(seed)
    root, target, held = (
        generator.normal(size=(size, size + 2)),
        generator.normal(size=size),
        generator.random(size) < 0.3,
    )
    rest = [torch.from_numpy(part)[..., None] for part in (target, held, np.full(size, 1e-12))]
    matrix = root @ root.T
    wanted = np.zeros(size)
    wanted[~held] = np.linalg.solve(matrix[~held][:, ~held], target[~held])
    close(linalg.solve(torch.from_numpy(matrix)[..., None], *rest), wanted, rtol=1e-7)
    shifted = matrix - np.eye(size)
    definite = (np.linalg.eigvalsh(shifted[~held][:, ~held]) > 0).all()
    assert linalg.is_definite(torch.from_numpy(shifted)[..., None], rest[1]).item() == definite


def test_one_bounded_step_solves_a_bounded_quadratic():
    curvature, gradient = np.array([[2.0, 1.0], [1.0, 2.0]]), np.array([1.0, -4.0])
    wanted = optimize.minimize(lambda d: d @ curvature @ d / 2 - gradient @ d, [0, 0], bounds=[(-9, 9), (-1, 9)]).x
    vectors = (double(v)[:, None] for v in (gradient, [0, 0], [-9, -1], [9, 9], [1e-12, 1e-12]))
    close(linalg.bounded_step(double(curvature)[..., None], *vectors), wanted, atol=1e-5)


def test_draws_are_splitmix64():
    # The generator's published first outputs from the state 0.
    words = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert Draws(torch.tensor([0])).uniform(3)[0].tolist() == [((word >> 12) + 0.5) / 2**52 for word in words]


def test_draws_have_their_distributions_and_forks_are_independent(device):
    draws = Draws(torch.zeros(1, dtype=torch.int64, device=device)).fork(torch.arange(300, device=device))
    normal = draws.normal(300).cpu()
    assert stats.kstest(normal.flatten(), "norm").pvalue > 0.01
    for other in (normal.roll(1, 0), normal.roll(1, 1), draws.fork("other").normal(300).cpu()):
        assert abs((normal * other).mean()) < 4 / 300
    size = torch.full((300,), 7, device=device)
    counts, orders = draws.counts(size, 10).cpu(), draws.permutation(size, 10).cpu()
    assert (counts[:, :7].sum(1) == 7).all()
    assert stats.chisquare(counts[:, :7].sum(0)).pvalue > 0.01
    assert (orders.sort(1).values == torch.arange(10)).all()
    assert (orders[:, 7:] == torch.arange(7, 10)).all()
    assert stats.chisquare(orders[:, 0].bincount()).pvalue > 0.01
    assert torch.equal(draws.counts(size, 7).cpu(), counts[:, :7])


def test_replicates_do_not_depend_on_chunks_or_neighbours():
    def statistic(source, draws):
        return (draws.normal(5).sum(1),)

    draws = Draws(torch.tensor([5, 6, 7]))
    (together,) = replicate(statistic, draws, 11, 5, PLAN)
    assert torch.equal(replicate(statistic, draws, 11, 5, replace(PLAN, memory=20))[0], together)
    assert torch.equal(replicate(statistic, draws[1:2], 4, 5, PLAN)[0], together[1:2, :4])


def test_summaries_leave_out_failed_replicates():
    values = torch.randn(4, 25, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    values[1, ::3] = math.nan
    close(quantiles(values, (0.025, 0.5, 1.0)), np.nanquantile(values, [0.025, 0.5, 1], axis=1))
    close(mean_and_variance(values)[1], np.nanvar(values.numpy(), axis=1, ddof=1))
    assert quantiles(values * math.nan, (0.5,)).isnan().all()


@pytest.mark.parametrize("z", [0, 1e-3, 1.96, 8, 9, 38, 40, 1e4])
def test_normal_tail(z):
    close(tails.normal_log_p(double(-z)), float(mpmath.log(mpmath.erfc(z / mpmath.sqrt(2)))), rtol=1e-12)


@pytest.mark.parametrize("df", [0.01, 1, 2.67, 30, 45, 230, 5000])
def test_chi2_tail(df):
    for statistic in (0, df / 2, df, 1.2 * df + 3, 2 * df + 50, 1300, 3 * df + 1500, 1e6):
        wanted = mpmath.log(mpmath.gammainc(df / 2, statistic / 2, mpmath.inf, regularized=True))
        close(tails.chi2_log_p(double(statistic), double(df)), float(wanted), rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("df", [1, 5, 230, 5000])
def test_t_tail(df):
    for t in (0, 2, 30, 45, 400, 1e8, 1e150):
        with mpmath.workdps(40):
            wanted = mpmath.log(mpmath.betainc(df / 2, 0.5, 0, df / (df + mpmath.mpf(t) ** 2), regularized=True))
        close(tails.t_log_p(double(-t), double(df)), float(wanted), rtol=1e-9)


def test_only_large_jobs_compile():
    assert not make_plan([mr.PCMR()], 231, "cpu", None).compiled
    assert make_plan([mr.PCMR()], 1000 * 231, "cpu", None).compiled
    assert not make_plan([mr.PCMR()], 10**12, "cpu", False).compiled
    assert not make_plan([mr.WeightedMedian()], 1000 * 231, "cpu", None).compiled


@pytest.mark.parametrize("name", ["tpu", "cuda:99", "cuda:x", "meta"])
def test_a_missing_device_is_a_clear_error(name):
    with pytest.raises(ValueError, match="cpu"):
        choose_device(name)


COMPARE = """
import sys, torch, torchmr as mr
data = mr.simulate.pcmr(4, device=sys.argv[1]).data
model = mr.PCMR(n_boot=40, n_null=0)
eager, compiled = (model(data, compile=flag) for flag in (False, True))
for column in ("slopes", "se", "pvalue", "discernible_prob"):
    torch.testing.assert_close(getattr(compiled, column), getattr(eager, column), rtol=1e-6, atol=1e-9, equal_nan=True)
"""


def compare_compiled(device, **environment):
    command = [sys.executable, "-c", COMPARE, str(device)]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


def test_compiled_matches_eager_in_whole_graphs(device):
    log = compare_compiled(device, TORCH_LOGS="graph_breaks,recompiles")
    assert "Recompiling" not in log
    assert "Graph break" not in log
    assert "torch.compile failed" not in log


def test_a_machine_without_a_compiler_still_works(tmp_path):
    log = compare_compiled("cpu", CXX=str(tmp_path / "missing"), TORCHINDUCTOR_CACHE_DIR=str(tmp_path))
    assert "torch.compile failed" in log


def test_the_t_tail_of_a_large_batch(device):
    from torchmr.inference.tails import t_log_p

    t, df = torch.linspace(-9, 9, 301, dtype=torch.float64)[:, None], torch.arange(1, 201, dtype=torch.float64)
    close(t_log_p(t.to(device), df.to(device)), math.log(2) + stats.t.logsf(t.abs().numpy(), df.numpy()), atol=1e-10)


def test_the_t_tail_that_a_gpu_uses_agrees_with_scipy(device):
    from torchmr.inference.tails import _t_by_fraction

    t = torch.tensor([0, 1e-9, 0.3, 1.7, 2.999, 3, 4, 9, 30, math.inf, math.nan], dtype=torch.float64)[:, None]
    df = torch.tensor([0, 1, 2, 3, 7, 30, 231, 5000, 10**6], dtype=torch.float64)
    wanted = math.log(2) + stats.t.logsf(t.numpy(), df.numpy())
    close(_t_by_fraction(*(v.to(device) for v in torch.broadcast_tensors(t, df))), wanted, rtol=1e-7, atol=1e-9)
