"""Allowing for the variants having been chosen in the exposure's own study.

The outcomes' estimates given the exposure's are untouched by that choice, so the exposure's own density is divided out.
What is left needs each variant's posterior mean, which a normal prior gets wrong when effects have heavy tails. So the
estimates are moved to where the model's own shrinkage gives the posterior means of `engine.shrinkage`, and the sd that
sets that shrinkage is held as firmly as those means are known.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchmr.data.block import Block
from torchmr.data.declarations import Selection
from torchmr.engine.selection import Threshold
from torchmr.engine.shrinkage import shrink

# Without a record, the published model is kept unless nearly all variants pass the threshold, and many only just.
NEARLY_ALL, MANY, ONLY_JUST = 0.98, 0.25, 1.0
WIDTHS = (0.02, 1.0)  # of the prior on log σγ²


class Chosen(NamedTuple):
    """A term of the log density, as a function of σγ². It is 0 for a pair whose variants were not chosen so."""

    squares: Tensor  # [pair, snp]
    noise: Tensor
    counts: Tensor
    centre: Tensor  # [pair]
    precision: Tensor

    def in_units(self, unit: Tensor) -> "Chosen":
        square = unit.square()
        return Chosen(
            self.squares / square[:, None],
            self.noise / square[:, None],
            self.counts,
            self.centre / square,
            self.precision,
        )

    def value(self, variance: Tensor) -> Tensor:
        total, gap = self.noise + variance[:, None], (variance / self.centre).log()
        own = ((total.log() + self.squares / total) * self.counts).sum(1)
        return (own - gap * (self.precision * gap + (self.precision > 0))) / 2

    def slope(self, variance: Tensor) -> Tensor:
        total, gap = self.noise + variance[:, None], (variance / self.centre).log()
        own = ((1 - self.squares / total) / total * self.counts).sum(1)
        return (own - (2 * self.precision * gap + (self.precision > 0)) / variance) / 2


def conditioned(
    block: Block, noise_corr: Tensor | None, selection: Selection | None, p: float | None
) -> tuple[Block, Chosen | None, Threshold]:
    """The block with its estimates moved, the term to add, and the threshold that was allowed for."""
    (x, sx, y, sy), mask = block.pair(), block["mask"]
    z = x * mask / sx
    threshold = Threshold.of(z, mask, block.columns, selection, p)
    active = (threshold.least > 0) & ~threshold.missed & threshold.passed.any(1) & ("ld" not in block)
    if p is None and "selection_z" not in block and (selection is None or selection.source == "given"):
        active &= threshold.passed.sum(1) >= NEARLY_ALL * block["n_snps"]
        active &= block.mean((z.abs() < threshold.z + ONLY_JUST).double()) >= MANY
        threshold = threshold._replace(missed=torch.zeros_like(active))
    threshold = threshold._replace(least=threshold.least * active)
    if not active.any():
        return block, None, threshold

    factor, error = shrink(z, threshold.z, threshold.passed)
    typical = ((factor * z).square().sum(1) + 0.5) / ((factor * z.square()).sum(1) + 1)
    centre = torch.where(active, block.mean(sx.square()) * typical / (1 - typical), 1.0)
    own = centre[:, None] / (centre[:, None] + sx.square())
    moved = torch.where(active[:, None], z * factor / own, z)
    if noise_corr is not None:
        y = y + noise_corr[:, None, 0, 1:] * sy * (moved - z)[..., None]
    width = (error / (1 - typical)).clamp(*WIDTHS)
    chosen = Chosen((moved * sx).square(), sx.square(), (mask & active[:, None]).double(), centre, active / width**2)
    return replace(block, columns=block.columns | {"beta_exposure": moved * sx, "beta_outcome": y}), chosen, threshold
