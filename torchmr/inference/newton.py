"""Damped projected Newton, and Fisher scoring, which is the same ascent with a simpler step."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchmr.inference.execution import Plan
from torchmr.inference.linalg import bounded_step, diagonal, diagonal_matrix, is_definite, pressed, quadratic
from torchmr.inference.loop import iterate
from torchmr.inference.objective import Matrix, Problems, Solution, Value, Vector

FIRST_DAMPING = 0.6
LADDER, MARGIN = (0.0, 1e-3, 5e-3, 0.02, 0.06, 0.15, 0.3, 0.55), 0.85
FLAT_GRADIENT = 1e-10
MAX_STEPS = 250


class Ascent(NamedTuple):
    trial: Vector  # the next point to evaluate; the answer, once done
    theta: Vector  # the best point so far, which the next three fields describe
    value: Value
    gradient: Vector
    curvature: Matrix
    damping: Value
    lower: Vector
    upper: Vector
    last_step: Value  # a step shorter than this ends the ascent, unchecked
    longest: Value  # this and the metric are not used in scoring
    metric: Tensor


def newton(problems: Problems, plan: Plan, metric: Matrix, longest: Value, last_step: float) -> Solution:
    """Maximise from `problems.start`, damping the curvature towards the positive definite `metric`.

    With the complete-data information as the metric, a fully damped step is an EM step, so the path stays
    close to EM's and ends at the same one of several optima. Steps are measured in the metric's standard errors:
    they stay within `longest`, and the error is near the square of `last_step`.
    """

    def step(state: Ascent, rows: Tensor) -> tuple[Ascent, Tensor]:
        evaluated = plan.evaluate(problems.objective.derivatives, state.trial, problems.data, rows)
        *fields, done = plan.call(_newton_step, [*state, *evaluated])
        return Ascent._make([*fields, *state[len(fields) :]]), done

    state = start_ascent(problems, FIRST_DAMPING, torch.full_like(problems.start[0], last_step), longest, metric)
    finished, theta = iterate(step, state, MAX_STEPS, ["trial"], plan.replay_from(problems))
    return Solution.of(theta, finished)


def start_ascent(problems: Problems, damping: float, last_step: Value, longest: Value, metric: Tensor) -> Ascent:
    start = problems.start
    return Ascent(
        start,
        start.clone(),
        torch.full_like(start[0], -math.inf),
        torch.zeros_like(start),
        start.new_zeros(len(start), *start.shape),
        torch.full_like(start[0], damping),
        problems.lower,
        problems.upper,
        last_step,
        longest,
        metric,
    )


def _judge(state: Ascent, value: Value, gradient: Vector, curvature: Matrix) -> tuple[Ascent, Tensor, Value]:
    """Keep the trial point if it is no worse. Also gives that choice, and the gain over the forecast."""
    step = state.trial - state.theta
    slope = (state.gradient * step).sum(0)
    # Near the top, rounding hides the change in value, but the gradients at both ends still measure it.
    gain = torch.where(
        (slope.abs() < 1e-7) & ((value - state.value).abs() < 1e-5),
        (slope + (gradient * step).sum(0)) / 2,
        value - state.value,
    )
    accepted = (gain >= 0) & curvature.sum((0, 1)).isfinite()
    ratio = torch.where(state.value.isinf(), 1.0, gain / (slope - quadratic(state.curvature, step) / 2))
    state = state._replace(
        theta=torch.where(accepted, state.trial, state.theta),
        value=torch.where(accepted, value, state.value),
        gradient=torch.where(accepted, gradient, state.gradient),
        curvature=torch.where(accepted, curvature, state.curvature),
    )
    return state, accepted, ratio


def _move(state: Ascent, step: Vector, damping: Value, done: Tensor) -> tuple[Tensor, ...]:
    """The changing fields of the next state, then `done`. A problem that cannot be evaluated ends as NaN."""
    broken = ~(state.value + step.sum(0)).isfinite()
    trial = (state.theta + step).clamp(state.lower, state.upper).masked_fill(broken, math.nan)
    return trial, state.theta, state.value, state.gradient, state.curvature, damping, done | broken


def _newton_step(*tensors: Tensor) -> tuple[Tensor, ...]:
    before = Ascent(*tensors[:-3])
    state, accepted, ratio = _judge(before, *tensors[-3:])
    # The metric dates from the start. Where the surface has become steeper since, it is raised to match.
    information = torch.maximum(diagonal(state.metric), diagonal(state.curvature)) + 1e-100
    metric = state.metric + diagonal_matrix(information - diagonal(state.metric))
    free = ~pressed(state.gradient, state.theta, state.lower, state.upper)
    steepness = (state.gradient.square() * free / information).sum(0).sqrt()

    error = (ratio - 1).abs()
    factor = torch.full_like(error, 2.0).masked_fill(error < 0.5, 1.0).masked_fill(error < 0.25, 1 / 3)
    # Damping that fades with the gradient keeps convergence quadratic, and a singular curvature solvable.
    damping = torch.where(accepted, torch.minimum(state.damping * factor, 3 * steepness), 4 * state.damping)
    damping = damping.clamp(max=1)
    weight = _least_definite(state.curvature, metric, ~free, damping)
    blend = torch.lerp(state.curvature, metric, weight)
    step = bounded_step(blend, state.gradient, state.theta, state.lower, state.upper, information * 1e-12)

    # A much longer step than EM's could land in another optimum's basin, unless the last one went as forecast.
    length, last = (quadratic(metric, move).clamp(min=0).sqrt() for move in (step, before.trial - before.theta))
    reach = torch.maximum(torch.maximum(2 * steepness, state.longest), 1.5 * last * (error < 0.1))
    reach = torch.where(accepted, reach, last / 3)
    flat = steepness < FLAT_GRADIENT
    done = flat | ((length < state.last_step) & (weight == damping) & (damping < 0.01))
    step = (step * (reach / length).clamp(max=1)).masked_fill(flat | (length == 0), 0.0)
    return _move(state, step, torch.where(accepted, damping, weight), done)


def _least_definite(curvature: Matrix, metric: Matrix, held: Tensor, damping: Value) -> Value:
    """The least weight on the metric, from `damping` up, that leaves the blend safely positive definite."""
    weights = torch.stack([damping.clamp(min=rung) for rung in LADDER])
    blends = torch.lerp(curvature[:, :, None], metric[:, :, None], MARGIN * weights)
    return torch.where(is_definite(blends, held[:, None]), weights, 1.0).amin(0)


def scoring_step(state: Ascent, value: Value, gradient: Vector, information: Matrix) -> tuple[Tensor, ...]:
    """The changing fields of the next state, then whether its step was shorter than `last_step`."""
    state, accepted, ratio = _judge(state, value, gradient, information)
    # The information understates the curvature when the model fits badly; shorter steps then do better.
    damping = state.damping * torch.ones_like(ratio).masked_fill(ratio < 0.4, 1.6).masked_fill(~accepted, 2.0)
    floor = diagonal(state.curvature) * 1e-10 + 1e-100
    step = bounded_step(state.curvature, state.gradient, state.theta, state.lower, state.upper, floor)
    step = step / damping
    return _move(state, step, damping, quadratic(state.curvature, step) < state.last_step.square())
