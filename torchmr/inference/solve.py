"""Choose a solver by name and run it."""

from dataclasses import replace
from typing import Literal

import torch

from torchmr.inference.em import em
from torchmr.inference.execution import Plan
from torchmr.inference.gradient import gradient_ascent
from torchmr.inference.linalg import diagonal, diagonal_matrix
from torchmr.inference.newton import newton
from torchmr.inference.objective import LatentObjective, Problems, Solution, Value

Solver = Literal["newton", "em", "gradient"]

EM_LAST_GAIN = 1e-17
EM_MAX_STEPS = 50_000
WARM_UP_STEPS = 100


@torch.no_grad()
def solve(
    problems: Problems, solver: Solver, plan: Plan, handover: Value | float = 0.01, last_step: float = 1e-6
) -> Solution:
    """Maximise every problem. The solution carries no gradient: see `implicit.attach_gradient`.

    For a latent-variable model, EM's first long steps decide which optimum is reached. So the other solvers
    follow EM until a step gains less than `handover`, and replace only its slow approach. Newton stops after
    a step of `last_step` standard errors; the default leaves only rounding, as finite differences need.
    """
    problems, plan = problems.detach(), plan if problems.objective.fuses else plan.eager()
    ones = torch.ones_like(problems.start[0])
    if isinstance(problems.objective, LatentObjective):
        if solver == "em":
            return em(problems, plan, ones * EM_LAST_GAIN, EM_MAX_STEPS)[0]
        warm, metric = em(problems, plan, ones * handover, WARM_UP_STEPS)
        problems = replace(problems, start=warm.theta)
    elif solver == "em":
        raise ValueError("This model has no latent variables for EM. Use solver='newton' or 'gradient'.")
    else:
        curvature = plan.evaluate(problems.objective.derivatives, problems.start, problems.data)[2]
        metric = diagonal_matrix(diagonal(curvature).abs().clamp(min=1e-3))
    if solver == "gradient":
        return gradient_ascent(problems, plan, metric)
    return newton(problems, plan, metric, (4 * ones * handover).sqrt().clamp(min=1), last_step)
