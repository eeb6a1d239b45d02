"""Sorting many short rows, which most rank-based estimators spend their time on."""

import numpy as np
import torch
from torch import Tensor

from torchmr.inference.operators import operator


def _sort(values: Tensor) -> Tensor:
    if values.is_cpu:  # NumPy's vectorised sort is about ten times as fast as torch's on short rows
        return torch.from_numpy(np.sort(values.contiguous().numpy()))
    return values.contiguous().sort(-1).values


_sort_rows = operator("sort_rows(Tensor values) -> Tensor", _sort, lambda values: values.new_empty(values.shape))


def sort_rows(values: Tensor) -> Tensor:
    """Sort along the last axis, without a gradient. NaN comes last."""
    return _sort_rows(values.detach())


def order_rows(values: Tensor) -> Tensor:
    """The order that sorts float64 rows without NaN. Values equal to about 11 digits may come in either order.

    Each value carries its position in its last bits, since sorting values is far quicker than sorting positions.
    """
    width = values.shape[-1]
    low = _position_bits(width)
    bits = values.detach().clamp(-1e300, 1e300).view(torch.int64).bitwise_and_(~low)
    bits.bitwise_or_(torch.arange(width, device=values.device))
    return sort_rows(bits.view(torch.float64)).view(torch.int64).bitwise_and_(low)


def _position_bits(width: int) -> int:
    """A mask that holds every position. It has few values, so that few builds serve all widths."""
    for bits in (12, 16, 20, 24):
        if width <= 1 << bits:
            return (1 << bits) - 1
    return (1 << 32) - 1
