"""What PCMR learns from random variants of the same two studies."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchmr.data.batch import Batch
from torchmr.data.block import Block
from torchmr.data.pairs import Pairs
from torchmr.engine.background import learn_for_pairs, null_slope
from torchmr.inference.execution import Plan
from torchmr.inference.solve import solve
from torchmr.methods.pcmr.fitting import Fitter
from torchmr.methods.pcmr.mixture import Mixture
from torchmr.methods.pcmr.sample import Sample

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
        rows, (rho, direct, log_se, size, y, sy) = learn_for_pairs(background, data, plan, lambda b: _learn(b, plan))
        return cls(rho[rows], direct[rows], log_se[rows], (size.cumsum(0) - size)[rows], size[rows], y, sy)

    def select(self, index: Tensor) -> "Background":
        return Background._make([*(field[index] for field in self[:5]), self.y, self.sy])

    def mismatched(self, block: Block) -> Tensor:
        own = (block["se_outcome"].detach().log() * block["mask"]).sum(1) / block["n_snps"]
        return (own - self.log_se[block.index]).abs() > math.log(LARGEST_SE_RATIO)


def _learn(block: Block, plan: Plan) -> tuple[Tensor, ...]:
    zx, zy = (block[f"beta_{side}"] / block[f"se_{side}"] for side in ("exposure", "outcome"))
    slope, null = null_slope(zx, zy, block["mask"])
    rho, size = slope.clamp(-LARGEST_RHO, LARGEST_RHO), null.sum(1)

    with torch.no_grad():
        zero = torch.zeros_like(rho)
        sample = Sample.of(replace(block, columns=block.columns | {"mask": null}), zero, zero)
        problems = Fitter(Mixture(1, random=False), "newton", plan).problems(sample.variants, zero[None], zero)
        problems.lower[0] = problems.upper[0] = 0
        direct = solve(problems, "newton", plan.eager()).theta[1].nan_to_num(0.0) * sample.unit_y.square()
        y, sy = block["beta_outcome"].detach(), block["se_outcome"].detach()
        return rho, direct, (sy.log() * null).sum(1) / size, size, y[null], sy[null]
