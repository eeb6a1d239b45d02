"""LOVA's data in the one form that all its versions share, and their resampled copies."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from torchmr.data.block import Block
from torchmr.engine.corrected import is_corrected
from torchmr.engine.ld import ld_factor
from torchmr.engine.ratios import Ratios, weighted_median
from torchmr.engine.strength import LEAST_F
from torchmr.inference.draws import Draws
from torchmr.inference.execution import Plan
from torchmr.inference.resample import quantiles

LARGEST_CORRELATION = 0.95


@dataclass(frozen=True)
class Variants:
    """Each is [problem, snp] unless noted. With LD, the effects and standard errors are the joint ones."""

    x: Tensor
    sx: Tensor
    y: Tensor
    sy: Tensor
    count: Tensor  # 0 for padding
    least_f: Tensor  # [problem, 1 or snp]: of a variant that is not weak
    rho: Tensor | None  # of the errors; in the latent form, of the traits, and None takes it from the effects
    explained: Tensor | None  # only in the latent form: [problem, 3], the variants' part of var y, var x and cov
    correlation: Tensor | None  # only with LD: [problem, snp, snp], that of the joint effects' errors
    overlapping: bool = False  # whether the errors are correlated, outside the latent form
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
        least, overlapping = x.new_full((len(x), 1), relevance**2), not latent and (bool(rho) or "rho" in block)
        if is_corrected(block):  # strength is that of the original effects, and overlap has been taken out
            least, overlapping = least * block["shrinkage"].detach().square(), False
        return cls(
            x, sx, y, sy, mask.double(), least, given, explained if latent else None, correlation, overlapping
        ), units

    @property
    def fields(self) -> list[Any]:
        """The tensors, backwards, since `Plan.call` wants one of [problem, snp] last."""
        return [getattr(self, name) for name in self.__dataclass_fields__][-3::-1]

    @classmethod
    def of_fields(cls, fields: Sequence[Any], overlapping: bool = False) -> "Variants":
        return replace(cls(*fields[::-1]), overlapping=overlapping)

    def __getitem__(self, rows: Tensor | slice) -> "Variants":
        return Variants.of_fields([None if value is None else value[rows] for value in self.fields], self.overlapping)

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
        """What the kernels in `selection` take: x/sy, y/sy, the spread, `least_f`, the counts, and any LD.

        Without overlap, a variant's strength does not depend on the slope, and the weak ones' counts are 0.
        """
        if (recording := torch.is_grad_enabled()) not in self._kept:
            self._kept[recording] = self.new_columns()
        return self._kept[recording]

    @property
    def strong(self) -> Tensor:
        return (self.x / self.sx).square() > self.least_f

    def new_columns(self) -> list[Tensor]:
        own = [
            self.x / self.sy,
            self.y / self.sy,
            *self.spread,
            self.least_f,
            self.count if self.overlapping else self.count * self.strong,
        ]
        return own if self.correlation is None else [*own, self.correlation]

    def widened(self, problems: Tensor | None = None) -> "Variants":
        """With every variant whose F exceeds 10 taken to be relevant, in all or some of the problems."""
        if problems is not None and not problems.any():
            return self
        lower = self.least_f.clamp(max=LEAST_F)
        return replace(self, least_f=lower if problems is None else torch.where(problems[:, None], lower, self.least_f))

    def without_overlap(self) -> "Variants":
        """With exposure effects whose errors are independent of the outcome's, for permuting the two."""
        if not self.overlapping:
            return self
        assert self.rho is not None
        x = self.x - self.rho * self.sx * self.y / self.sy
        return replace(self, x=x, rho=torch.zeros_like(self.rho), overlapping=False)

    def quantiles(self, levels: tuple[float, ...]) -> Tensor:
        """[level, problem], of the strong variants' ratios."""
        ratios = Ratios.of(self.x, self.sx, self.y, self.sy, (self.count > 0) & self.strong)
        return quantiles(ratios.ratio.detach().masked_fill(~ratios.used, math.nan), levels).nan_to_num(0, 0, 0)

    def median(self) -> Tensor:
        ratios = Ratios.of(self.x, self.sx, self.y, self.sy, self.count > 0)
        weights = self.count * ratios.used / ratios.second_order
        return weighted_median(ratios.ratio.masked_fill(~ratios.used, math.inf), weights).detach().nan_to_num(0, 0, 0)

    def resampled(self, source: Tensor, draws: Draws, plan: Plan) -> "Variants":
        """Bootstrap samples of the problems `source`."""
        (count,) = plan.call(_bootstrap_counts, [draws.key], [self.count], rows=source, axis=0)
        return replace(self[source], count=count)

    def shuffled_columns(self, source: Tensor, draws: Draws, plan: Plan) -> Sequence[Tensor]:
        """The `columns` of permuted copies of the problems `source`."""
        plan = plan if self.correlation is None else plan.eager()
        return plan.call(_shuffled_columns, [draws.key, draws.fork("sign").key], self.fields, rows=source, axis=0)


def _bootstrap_counts(key: Tensor, count: Tensor) -> tuple[Tensor]:
    return (Draws(key).counts(count.sum(1).long(), count.shape[1]),)


def _shuffled_columns(order_key: Tensor, sign_key: Tensor, *fields: Tensor | None) -> tuple[Tensor, ...]:
    """Outcome effects in a random order and with random signs, without which the effect would survive."""
    variants = Variants.of_fields(fields)
    width = variants.x.shape[1]
    order = Draws(order_key).permutation(variants.count.sum(1).long(), width)
    y = variants.y.gather(1, order) * Draws(sign_key).signs(width)
    return tuple(replace(variants, y=y, sy=variants.sy.gather(1, order)).new_columns())


def _agreement(x: Tensor, y: Tensor, count: Tensor) -> Tensor:
    """The effects' correlation about 0, which unlike Pearson's does not depend on allele coding."""
    xy, xx, yy = ((a * b * count).sum(1, keepdim=True) for a, b in ((x, y), (x, x), (y, y)))
    return xy / (xx * yy).clamp(min=1e-300).sqrt()
