"""Sorting many short rows, which most rank-based estimators spend their time on."""

import numpy as np
import torch
from torch import Tensor


def sort_rows(values: Tensor) -> Tensor:
    """Sort along the last axis, without a gradient. NaN comes last."""
    if values.device.type != "cpu":
        return values.detach().sort(-1).values
    # NumPy's vectorised sort is about ten times as fast as torch's on short rows.
    return torch.from_numpy(np.sort(values.detach().numpy()))


def order_rows(values: Tensor) -> Tensor:
    """The order that sorts float64 rows without NaN. Values equal to about 11 digits may come in either order.

    Each value carries its position in its last bits, since sorting values is far quicker than sorting positions.
    """
    width = values.shape[-1]
    low = (1 << max(1, (width - 1).bit_length())) - 1
    bits = values.detach().clamp(-1e300, 1e300).view(torch.int64).bitwise_and_(~low)
    bits.bitwise_or_(torch.arange(width, device=values.device))
    return sort_rows(bits.view(torch.float64)).view(torch.int64).bitwise_and_(low)
