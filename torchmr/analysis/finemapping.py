"""`finemap` and `check_ld`: tables of what the regional methods work from."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch

from torchmr.analysis.fitting import TABLES, Source
from torchmr.data.options import whole_number
from torchmr.data.pairs import Pairs
from torchmr.data.status import Status
from torchmr.engine.driver import packed_blocks
from torchmr.engine.fitter import Job
from torchmr.engine.misfit import misfit
from torchmr.engine.regions import SIDES, Region, checked, regions
from torchmr.inference.execution import Plan
from torchmr.io.prepared import Prepared
from torchmr.methods.regional.base import WITH_LD
from torchmr.methods.regional.susie import Mapped

SET_COLUMNS = ["pair", "slot", "trait", "set", "lead", "probability", "pip", "log_bf", "purity", "t", "status"]


@torch.no_grad()
def finemap(data: Source, *, signals: int = 10) -> pd.DataFrame:
    """Each trait's 95% credible sets by SuSiE, with a row for each variant of each set. See docs/regions.md.

    Parameters
    ----------
    data : Pairs with `ld`, or what `prepare` gives for a method that takes a region's LD
    signals : int
        The most causal variants that a trait may have.

    Returns
    -------
    DataFrame
        `trait` is "exposure" or "outcome", `probability` is the variant's within its `set`, and `pip` that of its being
        causal at all. A trait without a set has one row, whose `status` says why.
    """
    pairs, rows = _with_ld(data), list[tuple[Any, ...]]()
    assert pairs.shared_ld is not None
    for whole in _regions(pairs):
        for region, check in checked(whole):
            numbers, slots = region.block.index[region.rows].tolist(), region.column("slot").tolist()
            if check["status"].any():
                rows += [
                    _no_set(number, side, Status(int(code)))
                    for number, code in zip(numbers, check["status"], strict=True)
                    for side in SIDES
                    if code
                ]
                region = region.with_pairs(check["status"] == 0)
                numbers, slots = region.block.index[region.rows].tolist(), region.column("slot").tolist()
            if numbers:
                rows += _sets(
                    Mapped.of(region, whole_number("signals", signals, 1, 20), pairs.shared_ld.people), numbers, slots
                )
    seen = {row[0] for row in rows}
    rows += [
        _no_set(number, side, Status.TOO_FEW_VARIANTS)
        for number in range(pairs.batch_shape.numel())
        if number not in seen
        for side in SIDES
    ]
    return _named(pairs, pd.DataFrame(rows, columns=SET_COLUMNS).astype({"set": "Int64"}))


def _no_set(pair: int, side: str, status: Status) -> tuple[Any, ...]:
    return pair, -1, side, None, False, *[np.nan] * 5, status.label


def _sets(mapped: Mapped, pairs: list[int], slots: list[list[int]]) -> Iterator[tuple[Any, ...]]:
    shares, pip, evidence = (
        each.cpu().numpy() for each in (mapped.effects.shares, mapped.pip, mapped.effects.evidence)
    )
    for pair, own, traits in zip(pairs, slots, mapped.trait.T.tolist(), strict=True):
        for side, trait in zip(SIDES, traits, strict=True):
            converged = bool(mapped.effects.converged[trait])
            if not (converged and mapped.signals[trait]):
                yield _no_set(pair, side, Status.NO_CREDIBLE_SET if converged else Status.NOT_CONVERGED)
                continue
            for number, signal in enumerate(mapped.signals[trait], start=1):
                status = Status.OK if signal.supported else Status.UNSUPPORTED_SIGNAL
                shared = (
                    evidence[trait, signal.effect],
                    signal.purity,
                    signal.t if np.isfinite(signal.t) else np.nan,
                    status.label,
                )
                for order, place in enumerate(signal.members.tolist()):
                    yield (
                        pair,
                        own[place],
                        side,
                        number,
                        order == 0,
                        shares[trait, signal.effect, place],
                        pip[trait, place],
                        *shared,
                    )


@torch.no_grad()
def check_ld(data: Source) -> pd.DataFrame:
    """How well each variant's z-score fits the others', given the LD. It takes what `finemap` does.

    `misfit` is the trait's as a whole, from 0 to 1. `log_lr` is the evidence that the variant's sign is reversed, and
    `flagged` marks those for which it is above 2 with a z-score above 2.
    """
    pairs, parts = _with_ld(data), []
    for region in _regions(pairs):
        found, (count, width) = (
            misfit(z := region.z(), region.ld, every_ratio=True),
            (len(region.rows), len(region.columns)),
        )
        columns = {
            "pair": region.block.index[region.rows].repeat(2)[:, None],
            "slot": region.column("slot").repeat(2, 1),
            "z": z,
        }
        columns |= {
            "residual": found.residual,
            "log_lr": found.log_lr,
            "flagged": found.flagged,
            "misfit": found.s[:, None],
        }
        table = pd.DataFrame({name: values.expand_as(z).flatten().cpu().numpy() for name, values in columns.items()})
        table.insert(2, "trait", np.repeat(SIDES, count * width))
        parts.append(table)
    if not parts:
        raise ValueError("No pair has two usable variants.")
    return _named(pairs, pd.concat(parts))


def _with_ld(data: Source) -> Pairs:
    if isinstance(data, TABLES):
        data = Prepared.of(data).for_methods([WITH_LD]).inputs(Pairs, {}).data_for(WITH_LD, "Fine-mapping")
    if not isinstance(data, Pairs) or not data.has("ld"):
        raise ValueError("This needs Pairs that hold a region and its ld. Name coloc_susie in prepare, or give ld=.")
    return data.sharing_ld()


def _regions(pairs: Pairs) -> Iterator[Region]:
    job = Job(Plan.make(pairs.device), 0, pairs)
    for block in packed_blocks(pairs, job.plan, 1, 2, 20, WITH_LD.optional_columns):
        yield from regions(block.select(block["n_snps"] >= 2), job)


def _named(pairs: Pairs, table: pd.DataFrame) -> pd.DataFrame:
    table = table.sort_values("pair", kind="stable", ignore_index=True)
    pair, slot = table.pop("pair").to_numpy(np.int64), table.pop("slot").to_numpy(np.int64)
    known = pairs.variant_frame(pair[slot >= 0], slot[slot >= 0], {})["snp"].set_axis(np.flatnonzero(slot >= 0))
    names = {side: pairs.pair_names(side, pair) for side in SIDES}
    return pd.concat([pd.DataFrame(names).assign(snp=known), table], axis=1)
