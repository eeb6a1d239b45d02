"""MR-Egger regression."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchmr.data.batch import Batch
from torchmr.data.block import Block, dot
from torchmr.data.status import Status, flag
from torchmr.data.summary import Row, number, probability
from torchmr.inference.tails import chi2_log_p, normal_log_p, t_log_p
from torchmr.methods.base import Fit, Job, Method, blank, normal_term, p_columns, t_term
from torchmr.methods.correlation import ld_factor, whiten
from torchmr.methods.ivw import Sums

COLLINEAR = 1e-10


class Egger(Method):
    """Regress the outcome effects on the exposure effects, for the exposure-raising alleles, with an intercept.

    It allows pleiotropy with a mean other than 0, if that is independent of the variants' strength (InSIDE), and
    needs three variants. One with an exposure effect of exactly 0 has no such allele, and is left out. With
    `Pairs(ld=...)` it is generalised least squares. See docs/classical.md.
    """

    name = "egger"
    reweighted_by = "weights"
    assumes = "direct effects are independent of the variants' strength"
    paper = (
        "Bowden, Davey Smith and Burgess (2015). Mendelian randomization with invalid instruments: effect "
        "estimation and bias detection through Egger regression. International Journal of Epidemiology."
    )
    broadcasts = shares_blocks = uses_ld = True

    def __init__(self) -> None:
        super().__init__()

    def min_snps(self, data: Batch) -> int:
        return 3

    def fit_block(self, block: Block, job: Job) -> Fit:
        x, sx, y, sy = block.pair()
        signs = x.detach().sign()  # regressing on (sign, x) is the same as turning the alleles round
        kept, used = signs.abs(), block["used_outcome"]
        n, status = dot(kept, used), torch.zeros_like(block["n"], dtype=torch.int8)
        if "ld" in block:
            factor, valid = ld_factor(block["ld"], kept * used)
            s, z, w = whiten(factor, *(column * kept * used / sy for column in (signs, x, y)))
            ss, sz, sw, xx, xy, yy = (dot(*two) for two in ((s, s), (s, z), (s, w), (z, z), (z, w), (w, w)))
            status = flag(Status.SINGULAR_LD, ~valid, status)
        else:
            weight, (xx, xy, *_) = used / sy.square(), job.once("sums", lambda: Sums.of(block))
            ss, sz, sw, yy = dot(kept, weight), dot(x.abs(), weight), dot(signs, weight * y), dot(kept, weight * y * y)
        status = flag(Status.NO_EXPOSURE_EFFECT, n < 3, status)
        ss = ss.masked_fill(status != 0, 1.0)
        spread = xx - sz.square() / ss
        status = flag(Status.COLLINEAR, spread <= COLLINEAR * xx, status)
        spread, df = spread.masked_fill(status != 0, 1.0), (n - 2).clamp(min=1)
        slope = (xy - sz * sw / ss) / spread
        intercept = (sw - slope * sz) / ss
        q = (yy - slope * xy - intercept * sw).clamp(min=0)
        scale = (q / df).clamp(min=1) / spread
        intercept_se = (scale * (xx / ss).masked_fill(status != 0, 1.0)).sqrt()
        z_intercept = intercept / intercept_se
        # TwoSampleMR refers to t. Only MendelianRandomization has the correlated form, and it refers to the normal.
        columns = normal_term(slope, scale.sqrt()) if "ld" in block else t_term(slope, scale.sqrt(), df)
        columns |= {"intercept": intercept, "intercept_se": intercept_se}
        columns |= p_columns(normal_log_p(z_intercept) if "ld" in block else t_log_p(z_intercept, df), "intercept_")
        columns |= {"q": q, **p_columns(chi2_log_p(q, df), "q_"), "i2_gx": i2_gx(x, sx, sy, kept, used)}
        return Fit({"causal": blank(columns, status != 0) | {"status": status}}, left_out=block["n"] - n.long())

    @staticmethod
    def describe(rows: Mapping[Any, Row]) -> list[str]:
        row = rows["causal"]
        diluted = " Below 0.9, the slope is diluted towards 0." * bool(row["i2_gx"] < 0.9)
        return [
            f"intercept {number(row['intercept'], 3)} (se {number(row['intercept_se'], 3)}), p = "
            f"{probability(row, 'intercept_')}; I2GX = {row['i2_gx']:.2f}.{diluted}"
        ]


@torch.no_grad()
def i2_gx(x: Tensor, sx: Tensor, sy: Tensor, kept: Tensor, used: Tensor) -> Tensor:
    """The share of the spread of |x|/sy that is not measurement error, over the variants both `kept` and `used`."""
    precision = kept / sx.square()
    q = dot(precision * x.square(), used) - dot(precision * x.abs(), used * sy).square() / dot(
        precision, used * sy * sy
    )
    return (1 - (dot(kept, used) - 1) / q.clamp(min=0)).clamp(min=0)
