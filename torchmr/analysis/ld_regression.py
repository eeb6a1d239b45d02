"""LD score regression of z-scores that are already aligned, for all pairs of two sets of traits at once."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from torchmr.inference.execution import CPU_CACHE

BLOCKS, REWEIGHTINGS = 200, 2
# Many traits' z-scores are held as one byte each. The rounding adds under 0.001 to an intercept.
BYTE_STEP, BYTE_MISSING = 0.1, -128


def as_bytes(z: Tensor) -> Tensor:
    """A z-score too large for a byte is left out. Such a variant would add nothing but noise to an intercept."""
    steps = (z / BYTE_STEP).round()
    return torch.where(steps.abs() <= 127, steps, BYTE_MISSING).to(torch.int8)


class Scores(NamedTuple):
    """The variants in genome order. `share` is the LD score over M, and `crowding` the one among them alone."""

    share: Tensor
    least_share: float  # that of an LD score of 1
    crowding: Tensor

    @classmethod
    def of(cls, ld_score: Tensor, m: float, weights: Tensor | None = None) -> "Scores":
        return cls(ld_score / m, 1 / m, (ld_score if weights is None else weights).clamp(min=1).rsqrt())


class Part(NamedTuple):
    """Some jackknife blocks, as [block, trait, variant]; the last three are the same for all traits."""

    z: Tensor  # 0 where missing
    present: Tensor
    n: Tensor | None
    share: Tensor
    floored: Tensor
    crowding: Tensor

    def weights(self, intercept: Tensor, slope: Tensor) -> Tensor:
        """The root of each variant's weight, given each trait's fit so far."""
        slope = slope.clamp(0, 1).to(self.z)[:, None]
        load = self.floored if self.n is None else self.n * self.floored
        return (self.present * self.crowding).div_(
            torch.addcmul(intercept.clamp(min=1e-3).to(self.z)[:, None], slope, load)
        )

    def own_sums(self, weights: Tensor) -> Tensor:
        """[5, block, trait]: Σw, Σwx, Σwx², Σwz² and Σwxz²."""
        w, x = weights.square(), self.share if self.n is None else self.n * self.share
        wx, squares = w * x, self.z.square()
        sums = [w.sum(2), wx.sum(2), (wx * x).sum(2), torch.linalg.vecdot(w, squares), torch.linalg.vecdot(wx, squares)]
        return torch.stack(sums).double()


class Studies:
    """[trait, variant] z-scores, with NaN for a gap or from `as_bytes`, and sample sizes that broadcast to them.

    Without sizes, M should be 1, and a slope is then the rise in z² for one unit of LD score.
    """

    def __init__(self, z: Tensor, n: Tensor | None, scores: Scores) -> None:
        self.z, self.n, self.scores = z, n, scores

    def parts(self, traits: int) -> Iterator[Part]:
        """Runs of blocks that fit in the cache with this many traits. Blocks of unequal sizes come one at a time.

        A block is small enough for single precision, and the blocks are added in double.
        """
        size = self.z.shape[1]
        together = 1 if size % BLOCKS else max(1, 4 * CPU_CACHE * BLOCKS // (size * traits))
        for first in range(0, BLOCKS, together):
            count = min(together, BLOCKS - first)
            run = slice(first * size // BLOCKS, (first + count) * size // BLOCKS)

            def cut(values: Tensor, run: slice = run, count: int = count) -> Tensor:
                own = values[:, run] if values.shape[1] > 1 else values.expand(-1, run.stop - run.start)
                return (
                    own.unflatten(1, (count, -1))
                    .transpose(0, 1)
                    .to(torch.float32, memory_format=torch.contiguous_format)
                )

            z, n = cut(self.z), None if self.n is None else cut(self.n)
            if self.z.dtype == torch.int8:
                present = (z - BYTE_MISSING).clamp_(max=1)
                z = z.mul_(present).mul_(BYTE_STEP)
            else:
                present = (z * (0 if n is None else n * 0)).add_(1).nan_to_num_(0)  # quicker than isfinite
                z, n = z.nan_to_num(0, 0, 0).mul_(present), None if n is None else n.nan_to_num(1, 1, 1).clamp_(min=1)
            share, crowding = cut(self.scores.share[None]), cut(self.scores.crowding[None])
            yield Part(z, present, n, share, share.clamp(min=self.scores.least_share), crowding)

    def _own_sums(self, fit: tuple[Tensor, Tensor] | None) -> Tensor:
        parts = self.parts(len(self.z))
        return torch.cat([part.own_sums(part.present if fit is None else part.weights(*fit)) for part in parts], 1)

    @cached_property
    def _plain(self) -> Tensor:
        return self._own_sums(None).sum(1)

    @property
    def counts(self) -> Tensor:
        return self._plain[0]

    @cached_property
    def fit(self) -> tuple[Tensor, Tensor]:
        """The intercepts and slopes that set the weights."""
        count, x, _, squares, _ = self._plain
        fit = torch.ones_like(count), ((squares - count) / x).nan_to_num(0.0)
        for _ in range(REWEIGHTINGS):
            intercept, slope = _line(self._own_sums(fit).sum(1))
            fit = intercept.nan_to_num(1.0), slope.nan_to_num(0.0)
        return fit

    @cached_property
    def own(self) -> tuple[Tensor, Tensor]:
        """Each trait's intercept and heritability, as [1 + block, trait]: from all blocks, and then without each."""
        return _jackknifed(self._own_sums(self.fit))


def _line(sums: Tensor) -> tuple[Tensor, Tensor]:
    w, wx, wxx, wy, wxy = sums
    slope = (w * wxy - wx * wy) / (w * wxx - wx.square())
    return (wy - slope * wx) / w, slope


def _jackknifed(sums: Tensor) -> tuple[Tensor, Tensor]:
    total = sums.sum(1, keepdim=True)
    return _line(torch.cat([total, total - sums], 1))


def _factors(part: Part, studies: Studies) -> list[Tensor]:
    """What one side adds to each of the five sums, but for the powers of the LD score."""
    u = part.weights(*studies.fit)
    weighted = u * part.z
    if part.n is None:
        return [u, u, u, weighted, weighted]
    root = part.n.sqrt()
    return [u, u * root, u * part.n, weighted, weighted * root]


class Estimate(NamedTuple):
    value: Tensor
    se: Tensor

    @classmethod
    def of(cls, values: Tensor) -> "Estimate":
        """From the whole estimate and those that leave a block out."""
        return cls(values[0], (values[1:].var(0, correction=0) * (len(values) - 2)).sqrt())


class Regression(NamedTuple):
    """Each is [first, second]."""

    intercept: Estimate
    slope: Estimate
    rg: Estimate
    rho: Estimate


@torch.no_grad()
def regress(first: Studies, second: Studies) -> Regression:
    """The second set should be the smaller."""
    traits, blocks = max(len(first.z), len(second.z)), []
    others = None if second is first else second.parts(traits)
    for part in first.parts(traits):
        left = _factors(part, first)
        right = left if others is None else _factors(next(others), second)
        powers = (None, part.share, part.share.square(), None, part.share)
        products = [a @ (b if power is None else b * power).mT for a, b, power in zip(left, right, powers, strict=True)]
        blocks.append(torch.stack(products).double())
    sums = torch.cat(blocks, 1)
    intercept, slope = _jackknifed(sums)

    def correlation(cross: Tensor, a: Tensor, b: Tensor) -> Estimate:
        a, b = (own.masked_fill(own <= 0, torch.nan) for own in (a, b))
        return Estimate.of(cross / (a[:, :, None] * b[:, None]).sqrt())

    if second is first:
        (a, h) = (b, g) = intercept.diagonal(dim1=1, dim2=2), slope.diagonal(dim1=1, dim2=2)
    else:
        (a, h), (b, g) = first.own, second.own
    return Regression(
        Estimate.of(intercept), Estimate.of(slope), correlation(slope, h, g), correlation(intercept, a, b)
    )
