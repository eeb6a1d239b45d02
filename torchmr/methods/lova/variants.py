"""LOVA's data in the one form that all its versions share, and their resampled copies."""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from torchmr.data.block import Block
from torchmr.inference.draws import Draws
from torchmr.inference.resample import quantiles
from torchmr.methods.correlation import ld_factor
from torchmr.methods.ratios import Ratios, weighted_median

LARGEST_CORRELATION = 0.95
LEAST_F = 10


@dataclass(frozen=True)
class Variants:
    """Each is [problem, snp] unless noted. With LD, the effects and standard errors are the joint ones."""

    x: Tensor
    sx: Tensor
    y: Tensor
    sy: Tensor
    count: Tensor  # 0 for padding
    relevant: Tensor  # whether the exposure effect is significant
    rho: Tensor | None  # of the errors; in the latent form, of the traits, and None takes it from the effects
    explained: Tensor | None  # only in the latent form: [problem, 3], the variants' part of var y, var x and cov
    correlation: Tensor | None  # only with LD: [problem, snp, snp], that of the joint effects' errors
    _kept: dict[bool, list[Tensor]] = field(default_factory=dict, init=False)  # with and without gradients

    @classmethod
    def of(cls, block: Block, latent: bool, rho: float | None, relevance: float) -> tuple["Variants", Tensor]:
        """The variants, and the [pair, 2] factors that return x and y to the input's units."""
        (x, sx, y, sy), mask = block.pair(), block["mask"]
        units, explained, correlation = x.new_ones(len(x), 2), x.new_zeros(len(x), 3), None
        if latent:
            roots = torch.stack([block["n_exposure"], block["n_outcome"]]).masked_fill(~mask, 1.0).sqrt()
            units = quantiles((torch.stack([sx, sy]) * roots).masked_fill(~mask, math.nan), (0.5,))[0].T
            x, y, (sx, sy) = x / sx / roots[0], y / sy / roots[1], roots.reciprocal()
        given = block.columns.get("rho") if rho is None else torch.full_like(x, rho)
        if given is None:
            given = _agreement(x, y, mask) if latent and "ld" in block else None if latent else torch.zeros_like(x)
        if "ld" in block:
            precision = torch.cholesky_inverse(ld_factor(block["ld"], mask)[0])
            joint_x, joint_y = (se * (precision @ (beta / se)[..., None])[..., 0] for beta, se in ((x, sx), (y, sy)))
            explained = torch.stack([joint_y * y, joint_x * x, joint_x * y], 2).sum(1)
            inflation = precision.diagonal(dim1=1, dim2=2).sqrt()
            x, sx, y, sy = joint_x, sx * inflation, joint_y, sy * inflation
            correlation = precision / inflation[:, None] / inflation[..., None]
        relevant = mask & ((x / sx).abs() > relevance)
        return cls(x, sx, y, sy, mask.double(), relevant, given, explained if latent else None, correlation), units

    def __getitem__(self, rows: Tensor | slice) -> "Variants":
        values = (getattr(self, name) for name in self.__dataclass_fields__ if name != "_kept")
        return Variants(*(None if value is None else value[rows] for value in values))  # type: ignore[arg-type]

    @property
    def spread(self) -> tuple[Tensor, Tensor, Tensor]:
        """(a, b, c) such that the variance of u/sy is a + τ²·b − 2·τ·c."""
        if self.explained is None:
            assert self.rho is not None
            ratio = self.sx / self.sy
            return torch.ones_like(ratio[:, :1]), ratio.square(), self.rho * ratio
        rho = _agreement(self.x, self.y, self.count) if self.rho is None else self.rho
        rho = rho.clamp(-LARGEST_CORRELATION, LARGEST_CORRELATION)
        return 1 - self.explained[:, :1], 1 - self.explained[:, 1:2], rho - self.explained[:, 2:]

    @property
    def columns(self) -> list[Tensor]:
        """What the kernels in `selection` take: x/sy, y/sy, the spread, the relevant variants' counts, and any LD."""
        if (recording := torch.is_grad_enabled()) not in self._kept:
            own = [self.x / self.sy, self.y / self.sy, *self.spread, self.count * self.relevant]
            self._kept[recording] = own if self.correlation is None else [*own, self.correlation]
        return self._kept[recording]

    def widened(self, problems: Tensor | None = None) -> "Variants":
        """With every variant whose F exceeds 10 taken to be relevant, in all or some of the problems."""
        if problems is not None and not problems.any():
            return self
        strong = (self.x / self.sx).square() > LEAST_F
        return replace(self, relevant=self.relevant | (strong if problems is None else strong & problems[:, None]))

    def median(self) -> Tensor:
        ratios = Ratios.of(self.x, self.sx, self.y, self.sy, self.count > 0)
        weights = self.count * ratios.used / ratios.second_order
        return weighted_median(ratios.ratio.masked_fill(~ratios.used, math.inf), weights).detach().nan_to_num(0, 0, 0)

    def resampled(self, draws: Draws) -> "Variants":
        return replace(self, count=draws.counts(self.count.sum(1).long(), self.x.shape[1]))

    def shuffled(self, draws: Draws) -> "Variants":
        """Outcome effects in a random order and with random signs, without which the effect would survive."""
        width = self.x.shape[1]
        order, signs = draws.permutation(self.count.sum(1).long(), width), draws.fork("sign").signs(width)
        return replace(self, y=self.y.gather(1, order) * signs, sy=self.sy.gather(1, order))


def _agreement(x: Tensor, y: Tensor, count: Tensor) -> Tensor:
    """The effects' correlation about 0, which unlike Pearson's does not depend on allele coding."""
    xy, xx, yy = ((a * b * count).sum(1, keepdim=True) for a, b in ((x, y), (x, x), (y, y)))
    return xy / (xx * yy).clamp(min=1e-300).sqrt()
