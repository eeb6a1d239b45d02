"""What a model gives the solvers: its formulas, and a batch of problems to apply them to.

Parameters have the problem axis last, so that each small matrix operation is a vector operation across the
batch. Data have it first, so that one problem's variants lie together.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from torchmr.inference.draws import Draws

Value = Float[Tensor, " problem"]
Vector = Float[Tensor, "param problem"]
Matrix = Float[Tensor, "param param problem"]

DIFFERENCE = 2e-6
DIFFERENCED_TOGETHER = 300_000  # elements


class Objective(ABC):
    """A function to maximise, one value per problem. Subclasses must be hashable, and hold no tensors."""

    @property
    def never_waits(self) -> bool:
        """Whether the gradient runs on a GPU without a wait for it, so that a CUDA graph can record it."""
        return False

    @property
    def fuses(self) -> bool:
        """Whether torch.compile can trace its derivatives, as it cannot trace a call to autograd."""
        return False

    @abstractmethod
    def value(self, theta: Vector, *data: Tensor) -> Value:
        """The objective, in operations that autograd can differentiate twice."""

    def gradient(self, theta: Vector, *data: Tensor) -> tuple[Value, Vector]:
        with torch.enable_grad():
            theta = theta.detach().requires_grad_()
            value = self.value(theta, *data)
            return value.detach(), torch.autograd.grad(value.sum(), theta)[0]

    def derivatives(self, theta: Vector, *data: Tensor) -> tuple[Value, Vector, Matrix]:
        """The value, gradient and curvature (minus the Hessian). Override with formulas for speed."""
        return _by_autograd(lambda at: self.value(at, *data), theta)


def _by_autograd(function: Callable[[Vector], Value], theta: Vector) -> tuple[Value, Vector, Matrix]:
    with torch.enable_grad():
        theta = theta.detach().requires_grad_()
        value = function(theta)
        (gradient,) = torch.autograd.grad(value.sum(), theta, create_graph=True)
        rows = [
            torch.autograd.grad(-entry.sum(), theta, retain_graph=True, materialize_grads=True)[0] for entry in gradient
        ]
    return value.detach(), gradient.detach(), torch.stack(rows)


class Differenced(Objective):
    """An objective with a hand-written gradient, whose central differences give the curvature.

    That is right to about eight digits for parameters of order 1, and ten times as fast as autograd. The
    optimum itself depends on the gradient alone, and so is exact.
    """

    def derivatives(self, theta: Vector, *data: Tensor) -> tuple[Value, Vector, Matrix]:
        size, count = theta.shape
        step = DIFFERENCE * (1 + theta.abs())
        shifts = torch.eye(size, dtype=theta.dtype, device=theta.device)[..., None] * step
        points = theta[:, None] + torch.cat([torch.zeros_like(shifts[:, :1]), shifts, -shifts], 1)
        together = max(1, DIFFERENCED_TOGETHER // max(1, *(column.numel() for column in data)))
        values, gradients = [], []
        for group in points.split(together, 1):
            copies = group.shape[1]
            repeated = [torch.cat([column] * copies) for column in data] if copies > 1 else data
            value, gradient = self.gradient(group.flatten(1), *repeated)
            values.append(value[:count])
            gradients.append(gradient.unflatten(1, (copies, count)))
        centre, ahead, behind = torch.cat(gradients, 1).split([1, size, size], 1)
        curvature = (behind - ahead) / (2 * step)
        return values[0], centre[:, 0], (curvature + curvature.transpose(0, 1)) / 2


class LatentObjective(Objective):
    """A mixture, which EM can maximise. The last of its data is how often each variant counts, [problem, snp].

    It needs only `components`: the rest comes from autograd. Override all three of the others with formulas for speed.
    """

    def components(self, theta: Vector, *data: Tensor) -> Float[Tensor, "component problem snp"]:
        """The log of each component's weight times its density."""
        raise NotImplementedError

    def value(self, theta: Vector, *data: Tensor) -> Value:
        return (self.components(theta, *data).logsumexp(0) * data[-1]).sum(1)

    def expectation(self, theta: Vector, *data: Tensor) -> tuple[Tensor, ...]:
        """The E step: tensors shaped like the data."""
        return ((self.components(theta, *data).softmax(0) * data[-1]).transpose(0, 1),)

    def surrogate(self, theta: Vector, *data: Tensor) -> tuple[Value, Vector, Matrix]:
        """The M step's objective, its gradient and its information. The E step follows the data."""
        *columns, shares = data

        def expected(at: Vector) -> Value:
            return (self.components(at, *columns) * shares.transpose(0, 1)).sum((0, 2))

        value, gradient, curvature = _by_autograd(expected, theta)
        # Far from the maximum a curvature may be negative. Its size still tells how long a step is safe.
        sizes, axes = torch.linalg.eigh(curvature.permute(2, 0, 1).nan_to_num(0.0, 0.0, 0.0))
        return value, gradient, (axes * sizes.abs()[:, None] @ axes.mT).permute(1, 2, 0)


class Conditional(Objective):
    """A log density given latent variables, which are the last of the data and are sampled with it."""

    @abstractmethod
    def refresh(self, theta: Tensor, draws: Draws, *data: Tensor) -> tuple[Tensor, Tensor]:
        """New parameters, here [problem, param], and latent variables, by a move that keeps their posterior."""


@dataclass(frozen=True)
class Problems:
    """Independent maximisations of one objective, each within its own bounds."""

    objective: Objective
    data: Sequence[Tensor]
    start: Vector
    lower: Vector
    upper: Vector

    @classmethod
    def unbounded(cls, objective: Objective, data: Sequence[Tensor], start: Tensor) -> "Problems":
        return cls(objective, data, start, torch.full_like(start, -math.inf), torch.full_like(start, math.inf))

    def detach(self) -> "Problems":
        return replace(self, data=[column.detach() for column in self.data], start=self.start.detach())


class Solution(NamedTuple):
    theta: Vector
    converged: Bool[Tensor, " problem"]

    @classmethod
    def of(cls, theta: Tensor, finished: Tensor) -> "Solution":
        return cls(theta, finished & theta.isfinite().all(0))
