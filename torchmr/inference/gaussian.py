"""Log densities of centred normals and of their mixtures, many small ones at a time.

Each can be differentiated twice by autograd, and has a hand-written gradient that is several times faster.
"""

import math

import torch
from torch import Tensor

LOG_2, LOG_2PI = math.log(2), math.log(2 * math.pi)


def bordered(values: Tensor, covariance: Tensor) -> Tensor:
    """[[covariance, values], [valuesᵀ, 0]], from [problem, axis, point] and [problem, axis, axis, point].

    Eliminating the covariance leaves minus the quadratic form in the corner.
    """
    last_row = torch.nn.functional.pad(values, (0, 0, 0, 1))[:, None]
    return torch.cat([torch.cat([covariance, values[:, :, None]], 2), last_row], 1)


def mixture_log_density(matrix: Tensor, variances: Tensor, weights: Tensor) -> Tensor:
    """The log density at each [problem, point] when every axis, on its own, gains one of several variances.

    `matrix` is `bordered`; `variances` is [problem, axis, choice, point or 1] and `weights` [problem, axis,
    choice]. Components that agree on the first axes share those steps of the elimination, so all
    choices ** axes of them cost about as much as their last steps.
    """
    return _eliminate(matrix, variances, weights)[0]


def _eliminate(matrix: Tensor, variances: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor, list[Tensor]]:
    rest, height, steps = matrix[:, :, :, None], None, []  # the fourth axis counts components
    for variance, weight in zip(variances.unbind(1), weights.unbind(1), strict=True):
        root = (rest[:, 0, 0, None] + variance[:, :, None]).rsqrt()
        inverse, column = root * root, rest[:, 0, 1:, None]
        factor = column * inverse[:, None]
        rest = torch.addcmul(rest[:, 1:, 1:, None], column[:, :, None], factor[:, None], value=-1).flatten(3, 4)
        gained = weight[:, :, None, None] if height is None else weight[:, :, None, None] * height[:, None]
        height = (root * gained).flatten(1, 2)
        steps += [inverse, factor]
    assert height is not None
    corner = rest[:, 0, 0]
    nearest = corner.detach().amax(1) * (0.5 / LOG_2)
    densities = torch.add(-nearest[:, None], corner, alpha=0.5 / LOG_2).exp2_() * height
    total = densities.sum(1)
    return (total.log2() + nearest) * LOG_2 - variances.shape[1] * LOG_2PI / 2, densities, total, steps


def mixture_gradient(matrix: Tensor, variances: Tensor, weights: Tensor, counts: Tensor) -> tuple[Tensor, ...]:
    """Σ count · log density, and its gradients in the matrix, in each point's variances, and in the log weights."""
    value, densities, total, steps = _eliminate(matrix, variances, weights)
    half = densities.mul_((0.5 * counts / total)[:, None])  # half of each component's responsibility
    adjoint, by_variance, by_weight = half[:, None, None], [], []
    for inverse, factor in zip(steps[-2::-2], steps[::-2], strict=True):
        adjoint, half = adjoint.unflatten(3, inverse.shape[1:3]), half.view_as(inverse)
        edge = _sum(adjoint * factor[:, None], 2)
        pivot = _sum(edge * factor, 1).addcmul_(half, inverse, value=-1)
        by_variance.append(_sum(pivot, 2))
        by_weight.append(half.sum((2, 3)))
        border = -_sum(edge, 2)
        top = torch.cat([_sum(pivot, 1)[:, None], border], 1)
        below = torch.cat([border[:, :, None], _sum(adjoint, 3)], 2)
        adjoint, half = torch.cat([top[:, None], below], 1), _sum(half, 1)
    by_variances, by_weights = (torch.stack(parts[::-1], 1) for parts in (by_variance, by_weight))
    return (value * counts).sum(1), adjoint[:, :, :, 0], by_variances, 2 * by_weights


def _sum(tensor: Tensor, axis: int) -> Tensor:
    """torch's sum is slow along an outer axis of one or two."""
    if tensor.shape[axis] > 2:
        return tensor.sum(axis)
    if tensor.shape[axis] == 2:
        return tensor.select(axis, 0) + tensor.select(axis, 1)
    return tensor.squeeze(axis)


def inverse_bordered(matrix: Tensor) -> Tensor:
    """From a `bordered` matrix, the precision with precision·values as its last column."""
    size = matrix.shape[1] - 1
    swept = matrix[:, :size].clone()
    for k in range(size):  # Gauss-Jordan, in place
        row, column = swept[:, k].clone(), swept[:, :, k].clone()
        row[:, k], swept[:, :, k] = 1.0, 0.0
        row /= column[:, k, None]
        swept.addcmul_(column[:, :, None], row[:, None], value=-1)
        swept[:, k] = row
    return swept


def dense_log_density(values: Tensor, covariance: Tensor) -> Tensor:
    """The log density of [..., axis] values, for matrices large enough for LAPACK. NaN if one is singular."""
    return _factorised(values, covariance)[0]


def _factorised(values: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
    factor, failure = torch.linalg.cholesky_ex(covariance)
    white = torch.linalg.solve_triangular(factor, values[..., None], upper=False)[..., 0]
    value = -(white.square() / 2 + factor.diagonal(dim1=-2, dim2=-1).log() + LOG_2PI / 2).sum(-1)
    return value.masked_fill(failure != 0, math.nan), factor


def dense_gradient(values: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
    """The log density, and its gradient in the covariance."""
    value, factor = _factorised(values, covariance)
    # cholesky_inverse would raise for the whole batch.
    factor.diagonal(dim1=-2, dim2=-1).masked_fill_(~value.isfinite()[..., None], 1.0)
    precision = torch.cholesky_inverse(factor)
    pull = precision @ values[..., None]
    return value, precision.addcmul_(pull, pull.mT, value=-1).mul_(-0.5)
