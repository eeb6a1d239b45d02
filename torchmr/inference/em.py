"""EM, with each M step maximised numerically within the bounds."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchmr.inference.execution import Plan
from torchmr.inference.linalg import quadratic
from torchmr.inference.loop import iterate
from torchmr.inference.newton import scoring
from torchmr.inference.objective import LatentObjective, Matrix, Problems, Solution, Value, Vector


class Progress(NamedTuple):
    theta: Vector
    information: Matrix
    lower: Vector
    upper: Vector
    gain: Value  # at which to stop
    gained: Value  # by the last step


def em(problems: Problems, plan: Plan, gain: Value, max_steps: int) -> tuple[Solution, Matrix]:
    """Take EM steps until one gains less than `gain`. Also gives the complete-data information there."""
    objective = problems.objective
    assert isinstance(objective, LatentObjective)
    size, count = problems.start.shape
    expected: Sequence[Tensor] = ()

    def step(state: Progress, rows: Tensor) -> tuple[Progress, Tensor]:
        nonlocal expected
        expected = plan.transform(objective.expectation, state.theta, problems.data, rows, expected)
        inner = Problems(objective, [*problems.data, *expected], state.theta, state.lower, state.upper)
        # An M step need only be precise beside the length of the EM step, once those have become short.
        precision = torch.maximum(state.gain / 40, (state.gained / 20).clamp(max=1e-6))
        theta, information = scoring(objective.surrogate, inner, rows, plan, precision)
        gained = quadratic(information, theta - state.theta) / 2
        return state._replace(theta=theta, information=information, gained=gained), ~(gained >= state.gain)

    unknown = problems.start.new_zeros(size, size, count)
    state = Progress(problems.start, unknown, problems.lower, problems.upper, gain, torch.ones_like(gain))
    finished, theta, information = iterate(step, state, max_steps, ["theta", "information"])
    return Solution.of(theta, finished), information
