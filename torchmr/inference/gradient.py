"""First-order ascent: autograd's gradient, preconditioned, stepped by torch.optim's SGD with momentum."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.sgd import sgd

from torchmr.inference.execution import Plan
from torchmr.inference.linalg import bounded_step, diagonal, quadratic
from torchmr.inference.loop import iterate
from torchmr.inference.objective import Matrix, Problems, Solution, Value, Vector

RATE, MOMENTUM = 0.5, 0.9
LAST_GAIN = 1e-17
MAX_STEPS = 20_000


class Descent(NamedTuple):
    theta: Vector
    previous: Vector
    value: Value
    velocity: Vector
    rate: Value
    lower: Vector
    upper: Vector
    metric: Matrix


def gradient_ascent(problems: Problems, plan: Plan, metric: Matrix) -> Solution:
    """Maximise with steps along the gradient in the `metric`. Each problem has its own rate and momentum."""
    plan = plan.eager()  # the kernel calls autograd

    def step(state: Descent, rows: Tensor) -> tuple[Descent, Tensor]:
        value, gradient = plan.evaluate(problems.objective.gradient, state.theta, problems.data, rows)
        floor = diagonal(state.metric) * 1e-10 + 1e-100
        direction = bounded_step(state.metric, gradient, state.theta, state.lower, state.upper, floor)
        done = ~(quadratic(state.metric, direction) / 2 >= LAST_GAIN)
        # A loss undoes the step. Momentum is dropped once it points downhill.
        lost = ~(value >= state.value - 1e-13 * state.value.abs() - 1e-11)
        overshot = (gradient * state.velocity).sum(0) > 0
        growing = quadratic(state.metric, state.rate * direction) > quadratic(state.metric, state.velocity) / 2
        rate = torch.where(lost | (overshot & growing), state.rate * 0.7, (state.rate * 1.01).clamp(max=RATE))
        theta = torch.where(lost, state.previous, state.theta)
        previous, velocity = theta.clone(), state.velocity * ~(lost | overshot)
        # The functional form, because an Optimizer's state cannot shrink with the batch.
        sgd(
            [theta],
            [torch.where(lost | done, 0.0, -rate * direction)],
            [velocity.masked_fill_(done, 0.0)],
            lr=1.0,
            momentum=MOMENTUM,
            dampening=0.0,
            weight_decay=0.0,
            nesterov=False,
            maximize=False,
            foreach=False,
        )
        theta = theta.clamp(state.lower, state.upper)
        broken = lost & state.value.isinf()
        state = state._replace(
            theta=theta.masked_fill(broken, math.nan),
            previous=previous,
            value=torch.where(lost, state.value, value),
            velocity=previous - theta,
            rate=rate,
        )
        return state, (done & ~lost) | broken

    start = problems.start
    state = Descent(
        start,
        start,
        torch.full_like(start[0], -math.inf),
        torch.zeros_like(start),
        torch.full_like(start[0], RATE),
        problems.lower,
        problems.upper,
        metric,
    )
    finished, theta = iterate(step, state, MAX_STEPS, ["theta"])
    return Solution.of(theta, finished)
