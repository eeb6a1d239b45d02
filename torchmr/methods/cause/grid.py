"""The axes of CAUSE's quadrature, and summaries of a density on them."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

FINER = 16  # points between two nodes, for quantiles


class Axis(NamedTuple):
    """Nodes at centre + width·sinh(z), for equally spaced z. They crowd at the centre, and still reach the ends."""

    centre: Tensor
    width: Tensor
    z: Tensor

    @classmethod
    def of(cls, place: Sequence[Tensor], low: Tensor | float, high: Tensor | float, size: int) -> "Axis":
        centre, width = place
        first, last = (((end - centre) / width).asinh() for end in (low, high))
        return cls(
            centre, width, torch.lerp(first, last, torch.linspace(0, 1, size, dtype=centre.dtype, device=centre.device))
        )

    @property
    def nodes(self) -> Tensor:
        return self.centre + self.width * self.z.sinh()

    @property
    def log_weights(self) -> Tensor:
        return self.z.cosh().log()

    def cumulative(self, masses: Tensor) -> Tensor:
        """[..., node] masses as their distribution function, on a grid that is finer, and not scaled to end at 1."""
        smooth = (masses @ torch.as_tensor(_spline(len(self.z)), device=masses.device)).clamp(min=0)
        return torch.nn.functional.pad(torch.cumulative_trapezoid(smooth), (1, 0))

    def quantiles(self, masses: Tensor, levels: tuple[float, ...]) -> Tensor:
        total = self.cumulative(masses)
        place = places_of(total, total[-1] * total.new_tensor(levels))
        return self.centre + self.width * torch.lerp(self.z[0], self.z[-1], place / (len(total) - 1)).sinh()

    def below(self, cumulative: Tensor, values: Tensor) -> Tensor:
        """Each row of `cumulative` at its row of `values`."""
        last = cumulative.shape[1] - 1
        share = (((values - self.centre) / self.width).asinh() - self.z[0]) / (self.z[-1] - self.z[0])
        place = (share * last).nan_to_num(0.0).clamp(0, last - 1e-9)
        first = place.long()
        return torch.lerp(cumulative.gather(1, first), cumulative.gather(1, first + 1), place - first)


def places_of(rising: Tensor, values: Tensor) -> Tensor:
    """The fractional positions of some values in a rising sequence."""
    after = torch.searchsorted(rising.detach(), values.detach()).clamp(1, len(rising) - 1)
    return after - (rising[after] - values) / (rising[after] - rising[after - 1]).clamp(min=math.ulp(0))


@functools.cache
def _spline(size: int) -> np.ndarray:
    """[node, point]: what each node adds to a cubic spline through all of them."""
    from scipy.interpolate import CubicSpline

    return CubicSpline(np.arange(size), np.eye(size))(np.linspace(0, size - 1, FINER * (size - 1) + 1)).T.copy()
