"""Replayed and fused work gives the answers of plain work, and a replayed step never waits for the device."""

import os
import subprocess
import sys
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
from helpers import ROOT, close
from scipy import optimize, stats
from torch.utils._python_dispatch import TorchDispatchMode

import torchmr as mr
from torchmr.inference import execution, loop
from torchmr.inference.objective import LatentObjective, Problems
from torchmr.inference.solve import solve

MODELS = {
    "pcmr": (mr.PCMR(n_boot=20, n_null=0), lambda: mr.simulate.pcmr(3).data),
    "lova": (mr.LOVA(n_boot=50, n_perm=50), lambda: mr.simulate.lova(5).data),
    "raps": (mr.RAPS(), lambda: mr.simulate.lova(5).data),
    "int2mr": (mr.Int2MR("laplace"), lambda: mr.simulate.int2mr(3, overlap=0.4).data),
    "flowmr": (mr.FlowMR("laplace"), lambda: mr.simulate.flowmr(3).data),
}


class Countdown(NamedTuple):
    left: torch.Tensor
    taken: torch.Tensor


@pytest.mark.parametrize("replay_from", [0, 3, 100])
@pytest.mark.parametrize("max_steps", [2, 3, 4, 9, 50])
def test_each_problem_keeps_the_state_in_which_it_finished(replay_from, max_steps, device):
    def step(state, rows):
        return Countdown(state.left - 1, state.taken + rows), state.left <= 1

    needed = torch.tensor([1, 12, 4, 3, 8, 9, 20], device=device)
    finished, taken = loop.iterate(step, Countdown(needed, 0 * needed), max_steps, ["taken"], replay_from)
    assert torch.equal(finished, needed <= max_steps)
    assert torch.equal(taken, needed.clamp(max=max_steps) * torch.arange(7, device=device))


class Waits(TorchDispatchMode):
    """Collects the operations that would make a GPU's host wait, or copy from it, which a graph cannot record."""

    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        dynamic = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
        from_host = operation is torch.ops.aten.lift_fresh.default and args[0].ndim > 0
        if dynamic or from_host or operation is torch.ops.aten._linalg_check_errors.default:
            self.found.add(operation.__name__)
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", MODELS)
def test_replayed_steps_give_the_same_answers_and_never_wait(name, device, monkeypatch):
    model, data = MODELS[name][0], MODELS[name][1]().to(device)
    monkeypatch.setitem(execution.REPLAYED_UP_TO, device.type, 0)
    wanted, real, waits, recorded = mr.fit(data, model), loop.record, Waits(), []

    def record(function, where):
        def watched():
            with waits:
                function()

        recorded.append(function)
        return real(watched, where)

    monkeypatch.setitem(execution.REPLAYED_UP_TO, device.type, 10**6)
    monkeypatch.setattr(loop, "record", record)
    close(
        mr.fit(data, model).select_dtypes("float").to_numpy(),
        wanted.select_dtypes("float").to_numpy(),
        rtol=1e-6,
        atol=1e-9,
    )
    assert (len(recorded) > 0, waits.found) == (True, set())


FUSED = """
import sys, pandas as pd, torchmr as mr
methods = [mr.WeightedMedian(n_boot=50), mr.SimpleMode(n_boot=50), mr.WeightedMode(n_boot=50), mr.PRESSO(n_boot=50)]
methods += [mr.LOVA(n_boot=50, n_perm=50), mr.CML(n_boot=5)]
for pairs, variants in ((6, 100), (3, 57)):
    data = mr.simulate.lova(pairs, variants=variants, device=sys.argv[1]).data
    tables = [mr.fit(data, methods, compile=flag) for flag in (False, True)]
    pd.testing.assert_frame_equal(*tables, rtol=1e-6, atol=1e-9)
"""


def test_fused_resampling_matches_eager_with_one_build_for_all_sizes(device):
    environment = os.environ | {"TORCH_LOGS": "graph_breaks,recompiles"}
    command = [sys.executable, "-c", FUSED, str(device)]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for trouble in ("Recompiling", "Graph break", "torch.compile failed"):
        assert trouble not in done.stderr


@dataclass(frozen=True)
class TwoNormals(LatentObjective):
    """A mixture that gives nothing but its components: two means, and the log odds of the second."""

    def components(self, theta, values, counts):
        weights = torch.nn.functional.logsigmoid(torch.stack([-theta[2], theta[2]]))
        return weights[..., None] - (values - theta[:2, :, None]).square() / 2


@pytest.mark.parametrize("solver", ["em", "newton", "gradient"])
def test_em_has_an_autograd_default(solver):
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(2, 300, generator=generator, dtype=torch.float64) + 3 * (torch.arange(300) < 90)
    start = torch.tensor([[-1.0], [1.0], [0.0]], dtype=torch.float64).repeat(1, 2)
    problems = Problems.unbounded(TwoNormals(), [values, torch.ones_like(values)], start)
    solution = solve(problems, solver, execution.Plan.make("cpu"))
    assert solution.converged.all()
    for own, theta in zip(values.numpy(), solution.theta.T, strict=True):

        def loss(at, own=own):
            share = stats.logistic.cdf(at[2])
            return (
                -torch.as_tensor((1 - share) * stats.norm.pdf(own, at[0]) + share * stats.norm.pdf(own, at[1]))
                .log()
                .sum()
                .item()
            )

        close(theta, optimize.minimize(loss, [0, 3, -1], tol=1e-10).x, atol=1e-5)
