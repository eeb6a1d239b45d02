"""Small symmetric systems, written across the batch: several times faster than batched LAPACK."""

import math

import torch
from jaxtyping import Bool
from torch import Tensor

from torchmr.inference.objective import Matrix, Value, Vector

Flags = Bool[Tensor, "param problem"]


def diagonal(matrix: Matrix) -> Vector:
    return matrix.diagonal().T


def diagonal_matrix(entries: Vector) -> Matrix:
    return torch.eye(len(entries), dtype=entries.dtype, device=entries.device)[..., None] * entries


def times(matrix: Matrix, vector: Vector) -> Vector:
    return (matrix * vector).sum(1)


def quadratic(matrix: Matrix, vector: Vector) -> Value:
    return (times(matrix, vector) * vector).sum(0)


def symmetric(lower_triangle: list[list[Tensor]]) -> Matrix:
    """Build the matrices from rows of their lower triangle."""
    size = len(lower_triangle)
    entries = [lower_triangle[max(i, j)][min(i, j)] for i in range(size) for j in range(size)]
    return torch.stack(entries).unflatten(0, (size, size))


def solve(matrix: Matrix, target: Vector, held: Flags, floor: Vector) -> Vector:
    """Solve for the entries that are not `held`, which are 0. No pivot is taken to be below `floor`."""
    floor = floor.masked_fill(held, math.inf)
    rest, rows = torch.cat([matrix, target[:, None]], 1), []
    for k in range(len(target)):
        rows.append(rest[0, 1:] / torch.maximum(rest[0, 0], floor[k]))
        rest = torch.addcmul(rest[1:, 1:], rest[1:, :1], rows[-1], value=-1)
    answer = rows.pop()
    for row in reversed(rows):
        answer = torch.cat([row[-1:] - (row[:-1] * answer).sum(0, keepdim=True), answer])
    return answer


def is_definite(matrix: Tensor, held: Tensor) -> Tensor:
    """Whether the rows and columns that are not `held` are positive definite. There may be several batch axes."""
    pivots = []
    for k in range(len(matrix)):
        pivots.append(matrix[0, 0].masked_fill(held[k], math.inf))
        matrix = torch.addcmul(matrix[1:, 1:], matrix[1:, :1], matrix[0, 1:] / pivots[-1], value=-1)
    return (torch.stack(pivots) > 0).all(0)


def pressed(gradient: Vector, theta: Vector, lower: Vector, upper: Vector) -> Flags:
    """The parameters that sit on a bound which the gradient pushes them against."""
    return ((theta <= lower) & (gradient <= 0)) | ((theta >= upper) & (gradient >= 0))


def bounded_step(
    curvature: Matrix, gradient: Vector, theta: Vector, lower: Vector, upper: Vector, floor: Vector
) -> Vector:
    """A Newton step that stays within the bounds."""
    held = pressed(gradient, theta, lower, upper)
    below, above = lower - theta, upper - theta
    free_step = solve(curvature, gradient, held, floor)
    # Stop on its bound each parameter that would cross it, and let the others adapt.
    clipped = free_step.clamp(below, above)
    crossed = clipped != free_step
    forced = clipped * crossed
    step = solve(curvature, gradient - times(curvature, forced), held | crossed, floor)
    step = (step + forced).clamp(below, above)
    # That guess at the bounds can be wrong. A short step along the gradient always gains.
    safe = (gradient / (len(gradient) * torch.maximum(diagonal(curvature), floor))).clamp(below, above)
    gain = (step * (gradient - times(curvature, step) / 2)).sum(0)
    return torch.where(gain >= (safe * gradient).sum(0) / 2, step, safe)
