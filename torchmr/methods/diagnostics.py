"""Checks of the instruments, as tidy tables for a whole batch. docs/diagnostics.md lists their columns."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchmr.data.batch import Batch
from torchmr.data.block import Block
from torchmr.data.options import between
from torchmr.data.pairs import Pairs
from torchmr.data.result import Result
from torchmr.data.status import Status, flag
from torchmr.inference.tails import normal_log_p
from torchmr.methods.base import Columns, Fit, Job, Method, blank, normal_term, p_columns
from torchmr.methods.egger import i2_gx
from torchmr.methods.ratios import Ratios
from torchmr.methods.registry import Source, fit, loaded

__all__ = [
    "heterogeneity",
    "leave_one_out",
    "single_variant",
    "steiger",
    "steiger_filter",
    "steiger_variants",
    "strength",
]


class _Check(Method):
    """Runs a function of packed blocks, which gives columns for each pair and for each variant."""

    name = "this diagnostic"

    def __init__(
        self, check: Callable[[Block], tuple[Columns, Columns]], least: int, sized: bool, uses_ld: bool
    ) -> None:
        super().__init__()
        self.check, self.least, self.sized = check, least, sized
        self.uses_ld = uses_ld

    def min_snps(self, data: Batch) -> int:
        return self.least

    def screen(self, block: Block, job: Job, status: Tensor) -> Tensor:
        return flag(Status.NO_SAMPLE_SIZE, ~block.sized(), status) if self.sized else status

    def fit_block(self, block: Block, job: Job) -> Fit:
        pairs, variants = self.check(block)
        zero = block["n"].double() * 0
        return Fit({"check": normal_term(zero, zero + 1) | pairs}, variants=variants)


@torch.no_grad()
def _run(data: Source, check: Callable[[Block], tuple[Columns, Columns]], least: int = 1, **options: Any) -> Result:
    pairs, sized = loaded(data, Pairs.from_table), options.pop("sized", False)
    if sized and not (pairs.has("n_exposure") and pairs.has("n_outcome")):
        raise ValueError("Steiger's test needs the sample sizes n_exposure and n_outcome.")
    return _Check(check, least, sized, options.pop("uses_ld", False))(pairs, **options)


def _by_pair(result: Result) -> pd.DataFrame:
    table = result.to_frame().drop(columns=["method", "term", "estimate", "se", "ci_low", "ci_high", "n_dropped"])
    last = ["pvalue", "neg_log10_p", "status"]
    return table[[name for name in table if name not in last] + (last if "z" in table else last[2:])]


def heterogeneity(data: Source) -> pd.DataFrame:
    """Cochran's Q about the IVW line and Rücker's about the Egger line, with I²."""
    table = fit(data, ["ivw", "egger"])
    table["df"] = (table["n_snps"] - np.where(table["method"] == "ivw", 1, 2)).clip(lower=0)
    table["i2"] = (1 - table["df"] / table["q"]).clip(lower=0)
    table["status"] = table["status"].mask(
        (table["status"] == "ok") & (table["df"] == 0), Status.TOO_FEW_VARIANTS.label
    )
    return table[["exposure", "outcome", "method", "n_snps", "q", "df", "q_pvalue", "q_neg_log10_p", "i2", "status"]]


def _f_statistics(block: Block) -> Columns:
    f, mask = (block["beta_exposure"] / block["se_exposure"]).square(), block["mask"]
    columns = {"mean_f": f.sum(1) / block["n"], "min_f": f.masked_fill(~mask, math.inf).amin(1)}
    return columns | {"n_weak": ((f < 10) & mask).sum(1).double()}


def strength(data: Source) -> pd.DataFrame:
    """The variants' F statistics, and I²GX, which says how far MR-Egger's slope is diluted."""

    def check(block: Block) -> tuple[Columns, Columns]:
        (x, sx, _, sy), used = block.pair(), block["mask"].double()
        shares = {"i2_gx": i2_gx(x, sx, sy, used, used), "i2_gx_unweighted": i2_gx(x, sx, used, used, used)}
        return _f_statistics(block) | blank(shares, block["n"] < 2), {}

    return _by_pair(_run(data, check, uses_ld=True))


def single_variant(data: Source) -> pd.DataFrame:
    """Each variant's Wald ratio. `se_second_order` also allows for the error in the exposure effect."""

    def check(block: Block) -> tuple[Columns, Columns]:
        ratios = Ratios.of_block(block)
        columns = normal_term(ratios.ratio, ratios.first_order.sqrt()) | {"se_second_order": ratios.second_order.sqrt()}
        return {}, blank(columns, ~ratios.used) | {"f": (block["beta_exposure"] / block["se_exposure"]).square()}

    return _run(data, check, uses_ld=True).to_variant_frame()


def leave_one_out(data: Source) -> pd.DataFrame:
    """The random-effects IVW estimate without each variant, for pairs that have two or more."""

    def check(block: Block) -> tuple[Columns, Columns]:
        x, _, y, sy = block.pair()
        terms = torch.stack([x * x, x * y, y * y]) / sy.square()
        # Sums before and after each variant: subtracting it from the total would lose the rest if it dominates.
        before, after = (torch.nn.functional.pad(part.cumsum(2), (1, -1)) for part in (terms, terms.flip(2)))
        (xx, xy, yy), df = before + after.flip(2), (block["n"][:, None] - 2).double()
        scale = ((yy - xy.square() / xx) / df).clamp(min=1).masked_fill(df == 0, 1.0)
        return {}, blank(normal_term(xy / xx, (scale / xx).sqrt()), xx == 0)

    return _run(data, check, 2).to_variant_frame()


def _steiger(block: Block, each: bool = True) -> tuple[Columns, Columns]:
    mask, f = block["mask"], (block.stacked("beta") / block.stacked("se")).square().transpose(0, 1)
    sizes = torch.stack([block["n_exposure"], block["n_outcome"]]) * mask

    def test(r2: Tensor, n: Tensor) -> Columns:
        z = (r2[0].sqrt().atanh() - r2[1].sqrt().atanh()).abs() / (1 / (n - 3)).sum(0).sqrt()
        columns = {"r2_exposure": r2[0], "r2_outcome": r2[1], "correct_direction": (r2[0] > r2[1]).double()}
        return columns | {"z": z, **p_columns(normal_log_p(z))}

    r2 = f / (f + sizes - 2) * mask
    pairs = test(r2.sum(2), sizes.sum(2) / block["n"])
    status = flag(Status.NUMERICAL_FAILURE, ~pairs["z"].isfinite(), torch.zeros_like(mask[:, 0], dtype=torch.int8))
    return pairs | {"status": status}, test(r2, sizes) | {"correct_direction": r2[0] > r2[1]} if each else {}


def steiger(data: Source) -> pd.DataFrame:
    """Whether the variants explain more of the exposure than of the outcome, treating both as continuous."""
    table = _by_pair(_run(data, _steiger, sized=True, brief=True))
    return table.astype({"correct_direction": "boolean"})


def overview(pairs: Pairs, device: str | torch.device | None = None) -> pd.DataFrame:
    """What a scan adds to each pair's rows: the weakest instruments, and Steiger's test where sample sizes allow."""

    def check(block: Block) -> tuple[Columns, Columns]:
        columns = _f_statistics(block)
        if "n_exposure" in block and "n_outcome" in block:
            test = _steiger(block, each=False)[0]
            columns |= blank(
                {"steiger_correct": test["correct_direction"], "steiger_pvalue": test["pvalue"]}, ~block.sized()
            )
        return columns, {}

    table = _run(pairs, check, uses_ld=True, device=device).to_frame()
    return table.reindex(columns=["min_f", "n_weak", "steiger_correct", "steiger_pvalue"])


def steiger_variants(data: Source) -> pd.DataFrame:
    """Steiger's test for each variant."""
    return _run(data, _steiger, sized=True).to_variant_frame()


def steiger_filter(data: Source, threshold: float = 1.0) -> Pairs:
    """The pairs without the variants that explain more of the outcome, at a p up to `threshold`."""
    between("threshold", threshold, 0, 1, ends=True)
    result = _run(data, _steiger, sized=True)
    assert result.per_variant is not None
    assert isinstance(result.data, Pairs)
    if (result.status == Status.NO_SAMPLE_SIZE).any():
        raise ValueError("Some variants have no sample size, so they cannot be filtered. steiger(pairs) shows where.")
    pair, slot, values = result.per_variant
    wrong = ~values["correct_direction"] & (values["pvalue"] <= threshold)
    return result.data.without(pair[wrong], slot[wrong])
