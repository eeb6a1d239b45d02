"""Each variant's own estimate y/x, which the median, mode and contamination mixture start from."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchmr.data.block import Block
from torchmr.data.status import Status, flag
from torchmr.inference.ordering import order_rows


class Ratios(NamedTuple):
    """[pair, snp]. Padding, and a variant with x = 0, is not `used`: it has the ratio 0 and the variances 1."""

    ratio: Tensor
    first_order: Tensor  # the variance sy²/x²
    second_order: Tensor  # the same plus y²·sx²/x⁴
    used: Tensor

    @classmethod
    def of(cls, x: Tensor, sx: Tensor, y: Tensor, sy: Tensor, mask: Tensor) -> "Ratios":
        used = mask & (x.abs() > 1e-30 * sx)
        x = torch.where(used, x, 1.0)
        ratio, first = y * used / x, torch.where(used, (sy / x).square(), 1.0)
        return cls(ratio, first, first + (ratio * sx / x).square(), used)

    @classmethod
    def of_block(cls, block: Block) -> "Ratios":
        return cls.of(*block.pair(), block["mask"])


def screen_ratios(block: Block, status: Tensor, least: int) -> Tensor:
    return flag(Status.NO_EXPOSURE_EFFECT, Ratios.of_block(block).used.sum(1) < least, status)


def weighted_median(values: Tensor, weights: Tensor) -> Tensor:
    """Along the last axis, interpolating between the midpoints of the weights. Unused values must be inf."""
    order = order_rows(values)
    ordered = weights.expand_as(values).gather(-1, order)
    total = ordered.cumsum(-1)
    half = total[..., -1:] / 2
    # The value whose weight holds the middle, and its neighbour on the middle's side.
    place = torch.searchsorted(total, half.contiguous()).clamp(max=values.shape[-1] - 1)
    own = ordered.gather(-1, place)
    offset = half - total.gather(-1, place) + own / 2
    other = (place + offset.detach().sign().nan_to_num(0.0).long()).clamp(0, values.shape[-1] - 1)
    first, second = (values.gather(-1, order.gather(-1, at)) for at in (place, other))
    second = torch.where(second == math.inf, first, second)
    return torch.lerp(first, second, offset.abs() * 2 / (own + ordered.gather(-1, other)))[..., 0]
