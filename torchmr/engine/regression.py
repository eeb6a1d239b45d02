"""Weighted regression of the outcome effects on the exposure effects: through the origin, or with an intercept."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchmr.data.block import Block, dot
from torchmr.data.status import Status, flag
from torchmr.engine.ld import ld_factor, whiten

COLLINEAR = 1e-10


class Line(NamedTuple):
    slope: Tensor
    se_fixed: Tensor
    q: Tensor  # the weighted sum of squared residuals

    def se(self, df: Tensor) -> Tensor:
        """With multiplicative random effects, which never make it smaller. Without any `df`, the fixed one."""
        return self.se_fixed * (self.q / df.clamp(min=1)).clamp(min=1).masked_fill(df < 1, 1.0).sqrt()


class Sums(NamedTuple):
    """Σw·x², Σw·x·y and Σw·y² over the variants."""

    xx: Tensor
    xy: Tensor
    yy: Tensor

    @classmethod
    def of(cls, x: Tensor, y: Tensor, weights: Tensor | None = None) -> "Sums":
        if weights is None:
            return cls(x.square().sum(-1), (x * y).sum(-1), y.square().sum(-1))
        weighted = weights * x
        return cls((weighted * x).sum(-1), (weighted * y).sum(-1), (weights * y * y).sum(-1))

    @classmethod
    def without_each(cls, x: Tensor, y: Tensor) -> "Sums":
        """For each variant, the sums over the others."""
        terms = torch.stack([x * x, x * y, y * y])
        # Sums before and after each variant: subtracting it from the total would lose the rest if it dominates.
        before, after = (torch.nn.functional.pad(part.cumsum(-1), (1, -1)) for part in (terms, terms.flip(-1)))
        return cls(*(before + after.flip(-1)))

    def line(self, failed: Tensor | None = None) -> Line:
        """The line through the origin. Where it `failed`, by default for lack of any x, the numbers are stand-ins."""
        information = self.xx.masked_fill(self.xx == 0 if failed is None else failed, 1.0)
        slope = self.xy / information
        return Line(slope, information.rsqrt(), (self.yy - slope * self.xy).clamp(min=0))


def block_sums(block: Block) -> tuple[Sums, Tensor]:
    """The sums of a clean block for the weights 1/sy², by generalised least squares if it has LD; and a status."""
    x, y, sy = block["beta_exposure"], block["beta_outcome"], block["se_outcome"]
    status = torch.zeros_like(block["n_snps"], dtype=torch.int8)
    if "ld" in block:
        used = block["used_exposure"] * block["used_outcome"]
        factor, valid = ld_factor(block["ld"], used)
        return Sums.of(*whiten(factor, x * used / sy, y * used / sy)), flag(Status.SINGULAR_LD, ~valid, status)
    # Each product has one factor from either side, so that a grid's sums are matrix products.
    weight = block["used_outcome"] / sy.square()
    weighted = weight * y
    return Sums(dot(x.square(), weight), dot(x, weighted), dot(block["used_exposure"], weighted * y)), status


class InterceptLine(NamedTuple):
    slope: Tensor
    se: Tensor
    intercept: Tensor
    intercept_se: Tensor
    q: Tensor
    df: Tensor
    n: Tensor
    oriented: Tensor  # 1 for each variant that has an exposure-raising allele
    status: Tensor


def line_with_intercept(block: Block, get_sums: Callable[[], Sums]) -> InterceptLine:
    """For the alleles that raise the exposure, with multiplicative random effects. `get_sums` gives the block's."""
    x, _, y, sy = block.pair()
    signs = x.detach().sign()  # regressing on (sign, x) is the same as turning the alleles round
    oriented, used = signs.abs(), block["used_outcome"]
    n, status = dot(oriented, used), torch.zeros_like(block["n_snps"], dtype=torch.int8)
    if "ld" in block:
        factor, valid = ld_factor(block["ld"], oriented * used)
        s, z, w = whiten(factor, *(column * oriented * used / sy for column in (signs, x, y)))
        (xx, xy, yy), ss, sz, sw = Sums.of(z, w), dot(s, s), dot(s, z), dot(s, w)
        status = flag(Status.SINGULAR_LD, ~valid, status)
    else:
        weight = used / sy.square()
        weighted = weight * y
        ss, sz, sw = dot(oriented, weight), dot(x.abs(), weight), dot(signs, weighted)
        (xx, xy, _), yy = get_sums(), dot(oriented, weighted * y)
    status = flag(Status.NO_EXPOSURE_EFFECT, n < 3, status)
    ss = ss.masked_fill(status != 0, 1.0)
    centred = Sums(xx - sz.square() / ss, xy - sz * sw / ss, yy - sw.square() / ss)
    status = flag(Status.COLLINEAR, centred.xx <= COLLINEAR * xx, status)
    line, df = centred.line(status != 0), (n - 2).clamp(min=1)
    se, intercept = line.se(df), (sw - line.slope * sz) / ss
    intercept_se = se * (xx / ss).masked_fill(status != 0, 1.0).sqrt()
    return InterceptLine(line.slope, se, intercept, intercept_se, line.q, df, n, oriented, status)
