"""What a model gives the solvers: its formulas, and a batch of problems to apply them to.

Parameters have the problem axis last, so that each small matrix operation is a vector operation across the
batch. Data have it first, so that one problem's variants lie together.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

Value = Float[Tensor, " problem"]
Vector = Float[Tensor, "param problem"]
Matrix = Float[Tensor, "param param problem"]


class Objective(ABC):
    """A function to maximise, one value per problem. Subclasses must be hashable, and hold no tensors."""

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
        with torch.enable_grad():
            theta = theta.detach().requires_grad_()
            value = self.value(theta, *data)
            (gradient,) = torch.autograd.grad(value.sum(), theta, create_graph=True)
            rows = [
                torch.autograd.grad(-entry.sum(), theta, retain_graph=True, materialize_grads=True)[0]
                for entry in gradient
            ]
        return value.detach(), gradient.detach(), torch.stack(rows)


class LatentObjective(Objective):
    """A likelihood with latent variables, which EM can maximise."""

    @abstractmethod
    def expectation(self, theta: Vector, *data: Tensor) -> tuple[Tensor, ...]:
        """The E step: tensors shaped like the data."""

    @abstractmethod
    def surrogate(self, theta: Vector, *data: Tensor) -> tuple[Value, Vector, Matrix]:
        """The M step's objective, its gradient and its Fisher information. The E step follows the data."""


@dataclass(frozen=True)
class Problems:
    """Independent maximisations of one objective, each within its own bounds."""

    objective: Objective
    data: Sequence[Tensor]
    start: Vector
    lower: Vector
    upper: Vector

    def detach(self) -> "Problems":
        return replace(self, data=[column.detach() for column in self.data], start=self.start.detach())


class Solution(NamedTuple):
    theta: Vector
    converged: Bool[Tensor, " problem"]

    @classmethod
    def of(cls, theta: Tensor, finished: Tensor) -> "Solution":
        return cls(theta, finished & theta.isfinite().all(0))
