"""What PCMR learns from random variants of the same two studies."""

import math
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchmr.data.batch import Batch
from torchmr.data.block import Block
from torchmr.data.pairs import Pairs
from torchmr.inference.execution import Plan, join
from torchmr.inference.solve import solve
from torchmr.methods.driver import packed_blocks
from torchmr.methods.pcmr.fitting import Fitter
from torchmr.methods.pcmr.mixture import Mixture
from torchmr.methods.pcmr.sample import Sample

NULL_Z = 0.7  # p > 0.5 is |z| < 0.674; the rest allows for rounded effects
LEAST_VARIANTS = 50
LARGEST_RHO = 0.95
# Rare variants make a background's standard errors a few times larger. More than this means other units.
LARGEST_SE_RATIO = 10.0


class Background(NamedTuple):
    """The first five fields have an entry for each pair of the data; `y` and `sy` hold all the variants."""

    rho: Tensor
    direct: Tensor  # where σ² starts
    log_se: Tensor  # the mean of log sy
    first: Tensor  # where the pair's variants start in `y` and `sy`
    size: Tensor
    y: Tensor
    sy: Tensor

    @classmethod
    def of(cls, background: Pairs, data: Batch, plan: Plan) -> "Background":
        if not isinstance(background, Pairs):
            raise TypeError(f"background must be Pairs, not {type(background).__name__}. See mr.read_pairs.")
        match = _match(background, data).to(plan.device)
        index, rho, direct, log_se, size, y, sy = join([_learn(b, plan) for b in packed_blocks(background, plan, 1, 1)])
        rows = index.argsort()[match]
        return cls(rho[rows], direct[rows], log_se[rows], (size.cumsum(0) - size)[rows], size[rows], y, sy)

    def select(self, index: Tensor) -> "Background":
        return Background._make([*(field[index] for field in self[:5]), self.y, self.sy])

    def mismatched(self, block: Block) -> Tensor:
        own = (block["se_outcome"].detach().log() * block["mask"]).sum(1) / block["n"]
        return (own - self.log_se[block.index]).abs() > math.log(LARGEST_SE_RATIO)


def _learn(block: Block, plan: Plan) -> tuple[Tensor, ...]:
    zx, zy = (block[f"beta_{side}"] / block[f"se_{side}"] for side in ("exposure", "outcome"))
    # A variant that affects the exposure would pass genetic correlation off as sample overlap.
    null = block["mask"] & (zx.abs() < NULL_Z)
    size = null.sum(1)
    centred = (zx - (zx * null).sum(1, keepdim=True) / size.clamp(min=1)[:, None]) * null
    spread = centred.square().sum(1)
    # A regression, since filtering on zx shrinks the plain covariance but leaves this slope alone.
    rho = ((centred * zy).sum(1) / spread.masked_fill(spread == 0, 1.0)).clamp(-LARGEST_RHO, LARGEST_RHO)

    with torch.no_grad():
        zero = torch.zeros_like(rho)
        sample = Sample.of(Block(block.columns | {"mask": null}, block.axes, block.index), zero, zero)
        problems = Fitter(Mixture(1, random=False), "newton", plan).problems(sample.variants, zero[None], zero)
        problems.lower[0] = problems.upper[0] = 0
        direct = solve(problems, "newton", plan.eager()).theta[1].nan_to_num(0.0) * sample.unit_y.square()
        y, sy = block["beta_outcome"].detach(), block["se_outcome"].detach()
        return block.index, rho, direct, (sy.log() * null).sum(1) / size, size, y[null], sy[null]


def _match(background: Pairs, data: Batch) -> Tensor:
    """The flat position in the background for each pair: by name if both have names, else by broadcasting."""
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
    try:
        positions = np.arange(count).reshape(() if count == 1 else background.batch_shape)
        return torch.from_numpy(np.broadcast_to(positions, shape).flatten())
    except ValueError:
        raise ValueError(
            f"The background's batch {list(background.batch_shape)} does not broadcast to the data's "
            f"{list(shape)}. Give one background, one for each pair, or name the traits in both."
        ) from None


def _match_names(background: Pairs, data: Batch, sides: list[str]) -> Tensor:
    def names(batch: Batch) -> pd.Index:
        first, *second = (batch.names(side).astype(str) for side in sides)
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
