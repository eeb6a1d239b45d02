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


def solve(matrix: Matrix, target: Vector, held: Flags, floor: Vector) -> tuple[Vector, Flags]:
    """Solve for the entries that are not `held`, which are 0, and say which pivots were positive.

    A pivot is replaced by its size, and by `floor` if that is larger. This solves a nearby positive
    definite system, so the answer points uphill even at a saddle.
    """
    floor = floor.masked_fill(held, math.inf)
    rest = torch.cat([matrix, target[:, None]], 1)
    pivots, rows = [], []
    for k in range(len(target)):
        pivots.append(rest[0, 0])
        rows.append(rest[0, 1:] / torch.maximum(rest[0, 0].abs(), floor[k]))
        rest = torch.addcmul(rest[1:, 1:], rest[1:, :1], rows[-1], value=-1)
    answer = rows.pop()
    for row in reversed(rows):
        answer = torch.cat([row[-1:] - (row[:-1] * answer).sum(0, keepdim=True), answer])
    return answer, held | (torch.stack(pivots) > 0)


def pressed(gradient: Vector, theta: Vector, lower: Vector, upper: Vector) -> Flags:
    """The parameters that sit on a bound which the gradient pushes them against."""
    return ((theta <= lower) & (gradient <= 0)) | ((theta >= upper) & (gradient >= 0))


def bounded_step(
    curvature: Matrix, gradient: Vector, theta: Vector, lower: Vector, upper: Vector, floor: Vector
) -> tuple[Vector, Bool[Tensor, " problem"]]:
    """A Newton step that stays within the bounds, and whether the curvature was positive definite."""
    held = pressed(gradient, theta, lower, upper)
    below, above = lower - theta, upper - theta
    free_step, positive = solve(curvature, gradient, held, floor)
    # Stop on its bound each parameter that would cross it, and let the others adapt.
    clipped = free_step.clamp(below, above)
    crossed = clipped != free_step
    forced = clipped * crossed
    step, _ = solve(curvature, gradient - times(curvature, forced), held | crossed, floor)
    return (step + forced).clamp(below, above), positive.all(0)
