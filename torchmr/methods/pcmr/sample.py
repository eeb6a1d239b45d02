"""The variants of a block in PCMR's own units, and where a fit to them starts."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from torchmr.data.block import Block
from torchmr.engine.likelihood import standardised
from torchmr.methods.pcmr.mixture import MixtureData


@dataclass(frozen=True)
class Sample:
    """Effects divided by a unit for each trait, so that tolerances mean the same for all data."""

    x: Tensor  # [pair, snp]
    sx: Tensor
    y: Tensor
    sy: Tensor
    mask: Tensor
    count: Tensor
    rho: Tensor  # [pair]
    direct_start: Tensor  # σ²
    unit_x: Tensor
    unit_y: Tensor

    @classmethod
    def of(
        cls, block: Block, rho: Tensor, direct_start: Tensor, units: tuple[Tensor, Tensor] | None = None
    ) -> "Sample":
        x, sx, y, sy, unit_x, unit_y = standardised(block, units)
        return cls(
            x, sx, y, sy, block["mask"], block.counts(), rho, direct_start.detach() / unit_y.square(), unit_x, unit_y
        )

    def __getitem__(self, rows: Tensor) -> "Sample":
        return Sample(*(getattr(self, name)[rows] for name in self.__dataclass_fields__))

    def with_outcome(self, y: Tensor, sy: Tensor) -> "Sample":
        return replace(self, y=y * self.mask, sy=torch.where(self.mask, sy, 1.0))

    @property
    def n(self) -> Tensor:
        return self.mask.sum(1)

    @cached_property
    def variants(self) -> MixtureData:
        return self.columns()

    def columns(self) -> MixtureData:
        """Without the cache, whose lock torch.compile cannot trace."""
        overlap = -self.rho[:, None] * self.sx * self.sy
        return MixtureData(self.x, self.y, self.sx.square(), self.sy.square(), overlap, self.count)

    @cached_property
    def ratios(self) -> tuple[Tensor, Tensor]:
        """y/x in ascending order, and that order. A variant with x = 0 has no ratio, and comes last."""
        x, y = self.x.detach(), self.y.detach()
        ratios, order = torch.where(x != 0, y / x, math.nan).sort(1)
        return ratios, order

    def start_slopes(self, clusters: int) -> Tensor:
        """As [cluster, problem]."""
        return ratio_quantiles(self.ratios[0], 1.0, clusters).T


def ratio_quantiles(ratios: Tensor, counts: Tensor | float, clusters: int) -> Tensor:
    """The j/(clusters + 1) quantiles of ascending ratios that are each repeated `counts` times: [problem, cluster]."""
    cumulative = (ratios.isfinite().double() * counts).cumsum(1)
    levels = torch.arange(1, clusters + 1, dtype=ratios.dtype, device=ratios.device)
    place = (cumulative[:, -1:] - 1) * levels / (clusters + 1)
    ranks = torch.searchsorted(cumulative, torch.cat([place.floor(), place.ceil()], 1), right=True)
    low, high = ratios.gather(1, ranks.clamp(max=ratios.shape[1] - 1)).chunk(2, 1)
    return torch.lerp(low, high, place.frac()).masked_fill(cumulative[:, -1:] == 0, math.nan)
