"""For methods that take variants to be independent: a subset that is, and pairs whose positions say otherwise."""

import math
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from torchmr.data.batch import Batch
from torchmr.data.block import Block
from torchmr.data.declarations import INDEPENDENT_R2

CLOSE = 100_000  # base pairs
ONE_REGION = 10_000_000  # positions without a chromosome are taken to share one if they all lie within this
BLOCK = 1 << 22
Data = TypeVar("Data", bound=Batch)


@torch.no_grad()
def independent_subset(data: Data) -> tuple[Data, Tensor]:
    """The data with only the variants that no stronger one is in LD with, and how many each pair lost."""
    width = data.lengths["snp"]
    linked = torch.zeros(data.batch_shape.numel(), width, dtype=torch.bool, device=data.device)
    for raw in data.without_columns("panel_size").blocks(BLOCK, 1, True):
        block = raw.clean(data.device).flatten()
        z = (block.stacked("beta") / block.stacked("se")).abs()
        strength = z[:, : -1 if "beta" in block else 1].amax(1).masked_fill(~block["mask"], -1)
        rows, waiting = torch.arange(len(z), device=z.device), block["mask"].clone()
        kept = torch.zeros_like(waiting)
        while waiting.any():
            lead = strength.masked_fill(~waiting, -1).argmax(1)
            kept[rows, lead] |= waiting[rows, lead]
            waiting &= block["ld"][rows, lead].square() <= INDEPENDENT_R2
            waiting[rows, lead] = False
        linked[block.index, : kept.shape[1]] = block["mask"] & ~kept
    linked, mask = linked.view(*data.batch_shape, width), data.padded().get("mask")
    return data.independent(~linked if mask is None else mask & ~linked), linked.sum(-1)


def may_be_correlated(data: Batch) -> bool:
    """Whether there are positions to judge by, and neither LD nor a record of strict clumping."""
    return data.has("pos") and not data.has("ld") and not (data.selection and data.selection.independent)


@torch.no_grad()
def crowded(data: Batch) -> Tensor:
    """The pairs in which variants that lie close to another carry over half of the weight."""
    found = torch.zeros(data.batch_shape.numel(), dtype=torch.bool, device=data.device)
    for raw in data.blocks(BLOCK, 1, True, ["pos"]):
        block = raw.clean(data.device).flatten()
        if block["mask"].numel():
            found[block.index] = _crowded(block, data)
    return found.view(data.batch_shape)


def _crowded(block: Block, data: Batch) -> Tensor:
    placed = block["mask"] & (block["pos"] > 0)
    places = block["pos"].masked_fill(~placed, math.nan)
    if "chrom" in data.labels:
        pair, slot = np.nonzero(placed.cpu().numpy())
        codes = torch.from_numpy(data.variant_labels("chrom", block.index.cpu().numpy()[pair], slot).codes)
        places[placed] += codes.to(places) * 2.0**32
    else:
        span = places.nan_to_num(0).amax(1) - places.nan_to_num(math.inf).amin(1)
        places[span > ONE_REGION] = math.nan
    places, order = places.sort(1)
    near = torch.nn.functional.pad(places.diff() < CLOSE, (1, 1))
    exposures = block.stacked("beta")[:, : -1 if "beta" in block else 1]
    weights = (exposures / block.stacked("se")[:, -1:]).square() * block["mask"][:, None]
    close = (weights * torch.zeros_like(placed).scatter(1, order, near[:, 1:] | near[:, :-1])[:, None]).sum(2)
    return (2 * close > weights.sum(2)).any(1)
