"""Making some variants count for more than others, in a way that gradients pass through."""

import math
from typing import Any

import torch
from torch import Tensor

from torchmr.data.arrays import as_tensor, is_concrete
from torchmr.data.batch import Batch
from torchmr.data.columns import PER_VARIANT


def weighted(data: Batch, weights: Any) -> Batch:
    """The data with each variant's outcome variance divided by its weight [..., snp]. 0 or NaN leaves it out."""
    if weights is None:
        return data
    if not isinstance(data, Batch):
        raise TypeError(f"weights need summary statistics, not {type(data).__name__}.")
    weights, shape = as_tensor("weights", weights, data.device).double(), (*data.batch_shape, data.lengths["snp"])
    fits = all(own in (1, whole) for own, whole in zip(weights.shape[::-1], shape[::-1], strict=False))
    if not (fits and weights.shape[-1:] == shape[-1:] and weights.ndim <= len(shape)):
        raise ValueError(
            f"weights has the shape {list(weights.shape)}, which does not fit the variants' {list(shape)}."
        )
    if is_concrete(weights) and ((weights < 0) | weights.isinf()).any():
        raise ValueError("weights cannot be negative or infinite. Try softplus or sigmoid.")
    name = [name for name, column in data.COLUMNS.items() if column.role == "error"][-1]
    kept, axes = (weights > 0) & weights.isfinite(), data.COLUMNS[name].axes
    factor, se = torch.where(kept, weights, 1.0).rsqrt(), data.padded()[name]
    if len(axes) > 1:
        factor, kept = factor[..., None], kept[..., None]
    if "trait" in axes:  # of which the outcome is the last
        factor = torch.nn.functional.pad(factor, (data.lengths["trait"] - 1, 0), value=1.0)
    # A missing error is set aside first, since NaN times a gradient of 0 would still be NaN.
    kept = kept & se.isfinite()
    return data.with_column(name, torch.where(kept, torch.where(kept, se, 1.0) * factor, math.nan))


def counted(data: Batch, counts: Tensor) -> Batch:
    """The data with each variant counting this many times, for the methods that read `Block.counts`."""
    other = data.with_column("count", counts)
    vars(other)["COLUMNS"] = {**data.COLUMNS, "count": PER_VARIANT}
    return other
