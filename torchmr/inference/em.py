"""EM, with each M step maximised by Fisher scoring within the bounds.

One loop serves both levels: a problem that finishes an M step starts its next at once, whatever the others do.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchmr.inference.execution import Plan
from torchmr.inference.linalg import quadratic
from torchmr.inference.loop import iterate
from torchmr.inference.newton import MAX_STEPS, Ascent, scoring_step, start_ascent
from torchmr.inference.objective import LatentObjective, Matrix, Problems, Solution, Value, Vector

ASCENT_FIELDS = 9  # those that scoring uses


class Progress(NamedTuple):
    # The current M step, as in `Ascent`.
    trial: Vector
    theta: Vector
    value: Value
    gradient: Vector
    curvature: Matrix
    damping: Value
    lower: Vector
    upper: Vector
    last_step: Value

    anchor: Vector  # where the E step was taken
    gain: Value  # at which to stop
    steps_left: Value


@dataclass(frozen=True)
class _Surrogate:
    objective: LatentObjective

    def __call__(self, points: Tensor, *data: Tensor) -> tuple[Tensor, ...]:
        # Repeating the E step in each pass costs about as much as storing it, and fuses with the pass.
        trial, anchor = points
        return self.objective.surrogate(trial, *data, *self.objective.expectation(anchor, *data))


def em(problems: Problems, plan: Plan, gain: Value, max_steps: int) -> tuple[Solution, Matrix]:
    """Take EM steps until one gains less than `gain`. Also gives the complete-data information there."""
    assert isinstance(problems.objective, LatentObjective)
    surrogate = _Surrogate(problems.objective)

    def step(state: Progress, rows: Tensor) -> tuple[Progress, Tensor]:
        evaluated = plan.evaluate(surrogate, torch.stack([state.trial, state.anchor]), problems.data, rows)
        *moved, last_step, anchor, steps_left, done = plan.call(_advance, [*state, *evaluated])
        changes = dict(zip(Progress._fields, moved, strict=False))
        return state._replace(**changes, last_step=last_step, anchor=anchor, steps_left=steps_left), done

    first = start_ascent(problems, 1.0, _last_step(gain, torch.ones_like(gain)), gain, gain)
    state = Progress._make([*first[:ASCENT_FIELDS], problems.start, gain, torch.full_like(gain, max_steps)])
    wanted, replay_from = ["trial", "curvature", "steps_left"], plan.replay_from(problems)
    finished, theta, information, steps_left = iterate(step, state, max_steps * MAX_STEPS, wanted, replay_from)
    return Solution.of(theta, finished & (steps_left > 0)), information


def _last_step(gain: Value, gained: Value) -> Value:
    """An M step need only be precise beside the length of the EM step, once those have become short."""
    return (2 * torch.maximum(gain / 40, (gained / 20).clamp(max=1e-6))).sqrt()


def _advance(*tensors: Tensor) -> tuple[Tensor, ...]:
    state = Progress(*tensors[:-3])
    ascent = Ascent._make([*state[:ASCENT_FIELDS], state.gain, state.gain])
    trial, theta, value, gradient, curvature, damping, maximised = scoring_step(ascent, *tensors[-3:])
    gained = quadratic(curvature, trial - state.anchor) / 2
    going_on = maximised & (gained >= state.gain)
    steps_left = torch.where(going_on, state.steps_left - 1, state.steps_left)
    return (
        trial,
        theta,
        value.masked_fill(maximised, -math.inf),
        gradient,
        curvature,
        damping.masked_fill(maximised, 1.0),
        torch.where(maximised, _last_step(state.gain, gained), state.last_step),
        torch.where(maximised, trial, state.anchor),
        steps_left,
        (maximised & ~going_on) | (steps_left <= 0),
    )
