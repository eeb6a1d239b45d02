"""Gradients of an optimum with respect to the data, by the implicit function theorem."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchmr.inference.execution import Plan, join
from torchmr.inference.objective import Matrix, Problems, Solution, Vector

# Directions whose curvature is this small a share of the largest count as flat.
FLAT = 1e-9


def covariance(curvature: Matrix, free: Tensor) -> Matrix:
    """Invert the curvature over the `free` parameters. Flat directions and held parameters get 0."""
    both = (free[:, None] & free & curvature.isfinite().all(0).all(0)).permute(2, 0, 1)
    matrix = torch.where(both, curvature.permute(2, 0, 1), 0.0)
    # Scaled to a unit diagonal, so that what counts as flat does not depend on the parameters' units. An
    # entry that is itself lost in rounding must not be scaled up.
    size = matrix.diagonal(dim1=1, dim2=2).abs()
    scale = torch.maximum(size, FLAT * size.amax(1, keepdim=True)).clamp(min=1e-200).rsqrt()
    outer = scale[:, :, None] * scale[:, None]
    return (torch.linalg.pinv(matrix * outer, rtol=FLAT, hermitian=True) * outer * both).permute(1, 2, 0)


def attach_gradient(problems: Problems, solution: Solution, plan: Plan) -> Vector:
    """The solution as a differentiable function of `problems.data`; the start where there is no solution.

    A parameter on a bound stays there, and a problem that did not converge passes no gradient back. Only
    the data and the optimum are kept for the backward pass, whatever the number of iterations.
    """
    theta = torch.where(solution.converged, solution.theta, problems.start.detach())
    free = solution.converged & (theta > problems.lower) & (theta < problems.upper)
    return _Optimum.apply(problems.objective, plan.eager(), theta, free, *problems.data)


class _Optimum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, objective: Any, plan: Plan, theta: Tensor, free: Tensor, *data: Tensor) -> Tensor:
        ctx.objective, ctx.plan = objective, plan
        ctx.save_for_backward(theta, free, *data)
        return theta.clone()

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_order()
        theta, free, *data = ctx.saved_tensors
        needed = ctx.needs_input_grad[4:]
        curvature = ctx.plan.evaluate(ctx.objective.derivatives, theta, data)[2]
        weights = (covariance(curvature, free) * torch.where(free, incoming, 0.0)).sum(1)
        parts = []
        for run in ctx.plan.chunks(theta.shape[-1], max(column.shape[1:].numel() for column in data), cached=True):
            with torch.enable_grad():
                point = theta[:, run].detach().requires_grad_()
                part = [c[run].detach().requires_grad_(need) for c, need in zip(data, needed, strict=True)]
                value = ctx.objective.value(point, *part).sum()
                (score,) = torch.autograd.grad(value, point, create_graph=True)
                inputs = [column for column in part if column.requires_grad]
                parts.append(torch.autograd.grad(score, inputs, weights[:, run], materialize_grads=True))
        silent = (weights == 0).all(0)
        gradients = (g.masked_fill(silent.view(-1, *[1] * (g.ndim - 1)), 0.0) for g in join(parts))
        return None, None, None, None, *(next(gradients) if need else None for need in needed)


def attach_root(equations: Callable[[Tensor], Tensor], theta: Vector, free: Tensor) -> Vector:
    """A near root of estimating equations, after one exact Newton step that also carries its gradient.

    `equations(theta)` has an entry for each parameter, and closes over the data. Parameters that are not `free` stay.
    """
    with torch.enable_grad():
        point = theta.detach().requires_grad_()
        rows = [torch.autograd.grad(entry.sum(), point, retain_graph=True)[0] for entry in equations(point)]
    identity = torch.eye(len(theta), dtype=theta.dtype, device=theta.device)
    jacobian = torch.where((free[:, None] & free).permute(2, 0, 1), torch.stack(rows).permute(2, 0, 1), identity)
    inverse, failure = torch.linalg.inv_ex(jacobian)
    inverse = torch.where(((failure == 0) & inverse.flatten(1).isfinite().all(1))[:, None, None], inverse, 0.0)
    return first_order_only(theta - (inverse.permute(1, 2, 0) * torch.where(free, equations(theta), 0.0)).sum(1))


def first_order_only(value: Tensor) -> Tensor:
    """For a value whose graph gives the right gradient, but would give wrong second derivatives."""
    return _FirstOrder.apply(value) if value.requires_grad else value


class _FirstOrder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> Tensor:
        _refuse_second_order()
        return incoming


def _refuse_second_order() -> None:
    # Not once_differentiable, under which torch's hessian takes the missing derivatives to be 0.
    if torch.is_grad_enabled():
        raise RuntimeError("An optimum has first derivatives only. Leave out create_graph, or use a likelihood.")
