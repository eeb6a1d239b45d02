"""Checks of the instruments, as tidy tables for a whole batch. docs/diagnostics.md lists their columns."""

from collections.abc import Callable
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from torchmr.analysis import checks
from torchmr.analysis.fitting import TABLES, Source
from torchmr.data.batch import Batch
from torchmr.data.block import Block
from torchmr.data.declarations import Needs
from torchmr.data.options import between
from torchmr.data.pairs import Pairs
from torchmr.data.result import Result
from torchmr.data.status import Status, flag
from torchmr.engine.driver import run
from torchmr.engine.fitter import BlockFitter, Fit, Job, Runs
from torchmr.engine.terms import Columns, blank
from torchmr.io.prepared import Prepared

__all__ = [
    "heterogeneity",
    "leave_one_out",
    "single_variant",
    "steiger",
    "steiger_filter",
    "steiger_variants",
    "strength",
]


SIZES = ("n_exposure", "n_outcome")
Check = Callable[[Block], tuple[Columns, Columns]]


class _Check(BlockFitter):
    """Runs a function of packed blocks, which gives columns for each pair and for each variant."""

    name = "this diagnostic"

    def __init__(self, check: Check, least: int, sized: bool, takes_ld: bool) -> None:
        self.check, self.least, self.sized = check, least, sized
        self.needs = Needs(ld="optional" if takes_ld else "refused", optional_columns=checks.STEIGER_COLUMNS)

    def min_snps(self, data: Batch) -> int:
        return self.least

    def screen(self, block: Block, job: Job, status: Tensor) -> Tensor:
        return flag(Status.NO_SAMPLE_SIZE, ~block.sized(), status) if self.sized else status

    def fit_block(self, block: Block, job: Job) -> Fit:
        pairs, variants = self.check(block)
        return Fit(
            {"check": pairs | {"status": pairs.get("status", torch.zeros_like(block.index, dtype=torch.int8))}},
            variants=variants,
        )


def _pairs(data: Source) -> Batch:
    if not isinstance(data, TABLES):
        return data
    needs = Needs()
    return Prepared.of(data).for_methods([needs]).inputs(Pairs, {}).data_for(needs, "a diagnostic")


@torch.no_grad()
def _run(
    data: Source, check: Check, least: int = 1, sized: bool = False, takes_ld: bool = False, **options: Any
) -> Result:
    pairs = _pairs(data)
    if sized and not all(map(pairs.has, SIZES)):
        raise ValueError("Steiger's test needs the sample sizes n_exposure and n_outcome.")
    return run([_Check(check, least, sized, takes_ld)], checks.with_prevalence(pairs) if sized else pairs, **options)[0]


def _by_pair(result: Result) -> pd.DataFrame:
    table = result.to_frame().drop(columns=["method", "term", "estimate", "se", "ci_low", "ci_high", "n_dropped"])
    last = ["pvalue", "neg_log10_p", "status"]
    return table[[name for name in table if name not in last] + (last if "z" in table else last[2:])]


def heterogeneity(data: Source) -> pd.DataFrame:
    """Cochran's Q about the IVW line and Rücker's about the Egger line, with I²."""
    pairs = _pairs(data)
    tables = [
        _run(pairs, check, least, takes_ld=True).to_frame().assign(method=line)
        for line, check, least in (("ivw", checks.about_origin, 1), ("egger", checks.about_intercept, 3))
    ]
    table = pd.concat(tables).sort_index(kind="stable", ignore_index=True)
    table["df"] = table["df"].fillna(0).astype(int)
    tests = ["q_pvalue", "q_neg_log10_p", "q_adjusted_pvalue", "q_adjusted_neg_log10_p"]
    return table[["exposure", "outcome", "method", "n_snps", "q", "df", *tests, "i2", "status"]]


def strength(data: Source) -> pd.DataFrame:
    """The variants' F statistics, and I²GX, which says how far MR-Egger's slope is diluted."""
    return _by_pair(_run(data, checks.strength, takes_ld=True))


def single_variant(data: Source) -> pd.DataFrame:
    """Each variant's Wald ratio. `se_second_order` also allows for the error in the exposure effect."""
    return _run(data, checks.single_variant, takes_ld=True).to_variant_frame()


def leave_one_out(data: Source) -> pd.DataFrame:
    """The random-effects IVW estimate without each variant, for pairs that have two or more."""
    return _run(data, checks.leave_one_out, 2).to_variant_frame()


def steiger(data: Source) -> pd.DataFrame:
    """Whether the variants explain more of the exposure than of the outcome, or of a disease's liability."""
    table = _by_pair(_run(data, checks.steiger, sized=True, brief=True))
    return table.astype({"correct_direction": "boolean"})


class _Overview(BlockFitter):
    """As a closed form, since packing a scan's variants would cost more than all the rest."""

    name = "overview"
    needs = Needs(ld="optional", optional_columns=checks.STEIGER_COLUMNS)
    runs = Runs(closed_form=True)

    def fit_block(self, block: Block, job: Job) -> Fit:
        flat = block.flatten()
        if not flat["mask"].shape[1]:
            flat = flat.pack(1)
        columns = checks.f_statistics(flat)
        if all(name in flat for name in SIZES):
            test = checks.steiger(flat, each=False)[0]
            columns |= blank(
                {"steiger_correct": test["correct_direction"], "steiger_pvalue": test["pvalue"]}, ~flat.sized()
            )
        return Fit({"check": {name: values.view(block.index.shape) for name, values in columns.items()}})


@torch.no_grad()
def overview(pairs: Pairs, device: str | torch.device | None = None) -> pd.DataFrame:
    """What a scan adds to each pair's rows: the weakest instruments, and Steiger's test where sample sizes allow."""
    (result,) = run([_Overview()], checks.with_prevalence(pairs), device=device)
    columns = {name: values.flatten().double().cpu().numpy() for name, values in result.terms["check"].items()}
    return pd.DataFrame(columns).reindex(columns=["min_f", "n_weak", "steiger_correct", "steiger_pvalue"])


def steiger_variants(data: Source) -> pd.DataFrame:
    """Steiger's test for each variant."""
    return _run(data, checks.steiger, sized=True).to_variant_frame().astype({"correct_direction": "boolean"})


def steiger_filter(data: Source, threshold: float = 1.0) -> Pairs:
    """The pairs without the variants that explain more of the outcome, at a p up to `threshold`."""
    between("threshold", threshold, 0, 1, ends=True)
    result = _run(data, checks.steiger, sized=True)
    assert result.per_variant is not None
    assert isinstance(result.data, Pairs)
    if (result.status == Status.NO_SAMPLE_SIZE).any():
        raise ValueError("Some variants have no sample size, so they cannot be filtered. steiger(pairs) shows where.")
    pair, slot, values = result.per_variant
    wrong = (values["correct_direction"] == 0) & (values["pvalue"] <= threshold)
    return result.data.without(pair[wrong], slot[wrong])
