"""Random variants of the same studies: matching them to pairs, and the correlation of the studies' errors."""

import warnings
from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchmr.data.batch import Batch
from torchmr.data.block import Block
from torchmr.data.correlation import definite
from torchmr.data.status import Status, flag
from torchmr.engine.driver import packed_blocks
from torchmr.inference.execution import Plan, join

NULL_Z = 0.7  # p > 0.5 is |z| < 0.674; the rest allows for rounded effects
LEAST_VARIANTS = 50
FILTERED_VARIANCE = 0.5  # of z, which is at least about 1 unless large values were removed


def null_slope(first: Tensor, second: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """The slope of one z-score on another, among the variants where the first is null; and which those are.

    A variant with real effects would pass genetic correlation off as sample overlap. Leaving those out shrinks
    a covariance or a correlation severalfold, but not this slope.
    """
    null = mask & (first.abs() < NULL_Z)
    centred = (first - (first * null).sum(-1, keepdim=True) / null.sum(-1, keepdim=True).clamp(min=1)) * null
    spread = centred.square().sum(-1)
    return torch.einsum("...j,...j->...", centred, second) / spread.masked_fill(spread == 0, 1.0), null


def estimate_noise_corr(background: Batch, data: Batch, plan: Plan) -> tuple[Tensor, Tensor]:
    """For each pair of the data, the correlation matrix of all its studies' errors, and a status."""
    rows, (matrix, status) = learn_for_pairs(background, data, plan, _noise_corr)
    return matrix[rows], status[rows]


def learn_for_pairs(
    background: Batch, data: Batch, plan: Plan, learn: Callable[[Block], tuple[Tensor, ...]]
) -> tuple[Tensor, list[Tensor]]:
    """What `learn` finds in the background's packed blocks, joined, after each pair of the data's row in that."""
    places = match(background, data).to(plan.device)
    index, *learned = join([(block.index, *learn(block)) for block in packed_blocks(background, plan, 1, 1)])
    return index.argsort()[places], learned


def _noise_corr(block: Block) -> tuple[Tensor, Tensor]:
    z, mask = block.stacked("beta") / block.stacked("se"), block["mask"][:, None]
    slopes, null = null_slope(z[:, :, None], z[:, None], mask[:, None])  # [pair, filtered on, regressed]
    # A regression of z-scores that were themselves filtered would be shrunk, so the other direction stands alone.
    whole = (z.square().sum(2) > FILTERED_VARIANCE * mask.sum(2))[:, None].expand_as(slopes)
    usable = (whole & (null.sum(3) >= LEAST_VARIANTS)).double()
    identity = torch.eye(z.shape[1], dtype=z.dtype, device=z.device)
    directions = usable + usable.mT
    matrix = torch.where(identity > 0, 1.0, (slopes * usable + (slopes * usable).mT) / directions.clamp(min=1))
    unknown = (directions + identity == 0).flatten(1).any(1)
    status = torch.zeros_like(unknown, dtype=torch.int8)
    status = flag(Status.BACKGROUND_TOO_SMALL, unknown & (null.sum(3) < LEAST_VARIANTS).flatten(1).any(1), status)
    return definite(matrix), flag(Status.BACKGROUND_FILTERED, unknown, status)


def match(background: Batch, data: Batch) -> Tensor:
    """The flat position in the background for each pair: by name if both have names, else by broadcasting."""
    if type(background) is not type(data):
        raise TypeError(f"background must be {type(data).__name__}, like the data, not {type(background).__name__}.")
    if background.sources != data.sources:
        raise ValueError(f"The background has {', '.join(background.sources)}, and the data {', '.join(data.sources)}.")
    if background.labels.get("exposure", background) is data.labels.get("exposure") and (
        background.labels.get("outcome") is data.labels.get("outcome")
    ):  # as a scan makes them
        return torch.arange(data.batch_shape.numel(), device="cpu")
    sides = [side for side in ("exposure", "outcome") if background.is_named(side) and data.is_named(side)]
    if sides:
        return _match_names(background, data, sides)
    count, shape = background.batch_shape.numel(), data.batch_shape
    if count == 1 and any(map(data.is_named, ("exposure", "outcome"))) and shape.numel() > 1:
        warnings.warn(
            f"The background names no traits, so it serves all {shape.numel():,} pairs. If their studies differ, "
            "give each pair its own, with exposure and outcome columns.",
            stacklevel=2,
        )
    ours, theirs = (batch.pair_names("exposure") for batch in (data, background))
    if count > 1 and not ours.equals(theirs) and ours.sort_values().equals(theirs.sort_values()):
        raise ValueError("The data and the background number their pairs in different orders. Index both alike.")
    try:
        positions = np.arange(count).reshape(() if count == 1 else background.batch_shape)
        return torch.from_numpy(np.broadcast_to(positions, shape).flatten())
    except ValueError:
        raise ValueError(
            f"The background's batch {list(background.batch_shape)} does not broadcast to the data's "
            f"{list(shape)}. Give one background, one for each pair, or name the traits in both."
        ) from None


def _match_names(background: Batch, data: Batch, sides: list[str]) -> Tensor:
    def names(batch: Batch) -> pd.Index:
        first, *second = (batch.pair_names(side).astype(str) for side in sides)
        return first + " -> " + second[0] if second else first

    offered, wanted = names(background), names(data)
    if not offered.is_unique:
        raise ValueError(f"The background has several pairs named {offered[offered.duplicated()][0]}.")
    positions = offered.get_indexer(wanted)
    if (positions < 0).any():
        raise ValueError(
            f"The background has no variants for {wanted[int(positions.argmin())]}. It has, for example, "
            f"{offered[0]}. Use the same trait names in both tables."
        )
    return torch.from_numpy(positions)
