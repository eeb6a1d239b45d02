"""A scan as numbered tasks, each of which any process can run given only the folder."""

import functools
import math
import threading
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from torchmr import defaults
from torchmr.analysis.diagnostics import overview
from torchmr.analysis.fitting import fit_each
from torchmr.analysis.multiplicity import lenient_p, passing
from torchmr.data.pairs import Pairs
from torchmr.data.result import Result, leading, on_outcome, table_and_pairs
from torchmr.engine.driver import make_plan
from torchmr.inference.execution import without_bars
from torchmr.io.folder import VARIANTS
from torchmr.io.pieces import Piece, part_name, plain, read_parquet
from torchmr.scanning.analysis import FIT, Analysis
from torchmr.scanning.carry import Fitted
from torchmr.scanning.from_files import FileSource
from torchmr.scanning.from_table import TablePlanner, TableSource
from torchmr.scanning.runs import list_runs
from torchmr.scanning.source import Source
from torchmr.scanning.store import Replaced, Store

PREPARE, READ = "prepare", "read"
# What a task may take on a CPU: enough to batch well, and little to lose to a kill.
MOST_FITS, MOST_ROWS, MOST_BACKGROUND = 1_000_000, 500_000, 3_000_000
GPU_FACTOR = 8
# A worker's other threads read while one fits.
_fitting = threading.Lock()


class Task(NamedTuple):
    stage: str
    number: int


class Resources(NamedTuple):
    """What may differ between the processes that work on one run."""

    device: str = defaults.DEVICE
    cache: bool = False


def task_limits(analysis: Analysis, size: dict[str, Any], device: str, given: int | None) -> dict[str, Any]:
    """The most pairs in a task of each tier. They are stored, so that every process cuts the work alike."""
    factor, limits = GPU_FACTOR if device != "cpu" and torch.cuda.is_available() else 1, {}
    for tier, models in analysis.tiers.items():
        fits = sum(model.fits for model in models.values())
        background = size["background"] if any(model.needs.background for model in models.values()) else 0
        loads = zip((MOST_FITS, MOST_ROWS, MOST_BACKGROUND), (fits, size["variants"], background), strict=True)
        limits[tier] = max(1, factor * min(limit // max(load, 1) for limit, load in loads))
    return {"task_size": given, "task_limits": limits}


def task_size(settings: dict[str, Any], tier: str, pairs_per_part: int) -> int:
    # A task waits for all its parts, and stays within few so that others need not.
    return settings["task_size"] or min(settings["task_limits"][tier], max(64, 16 * pairs_per_part))


class Scan:
    def __init__(self, store: Store, resources: Resources, planner: object = None) -> None:
        self.store, self.resources, self.settings = store, resources, store.settings
        self.analysis = analysis = Analysis(**self.settings["analysis"])
        self.source: Source
        if "grid" in self.settings:
            self.source = FileSource(store, analysis, resources.cache)
        else:
            self.source = TableSource(store, analysis, planner if isinstance(planner, TablePlanner) else None)

    def size(self, stage: str) -> int:
        return task_size(self.settings, stage, self.source.pairs_per_part)

    def count(self, stage: str) -> int:
        if stage in (PREPARE, READ):
            return self.source.readings if stage == READ else self.source.preparations
        return math.ceil(len(self.tier(stage)) / self.size(stage))

    def tier(self, stage: str) -> np.ndarray | range:
        return range(len(self.source)) if stage == FIT else self._followed

    def pairs(self, task: Task) -> np.ndarray:
        size = self.size(task.stage)
        return np.asarray(self.tier(task.stage)[task.number * size :][:size])

    def output(self, task: Task) -> Path:
        return self.store.work / part_name(task.stage, task.number)

    def outputs(self, stage: str) -> list[Path]:
        return [self.output(Task(stage, number)) for number in range(self.count(stage))]

    def run(self, task: Task) -> None:
        """The one task function, whatever runs the scan."""
        if task.stage == PREPARE:
            self.source.prepare(task.number, wait=False)
        elif task.stage == READ:
            self.source.read(task.number)
        else:
            self.store.once(self.output(task), lambda: self._fit(task))

    @cached_property
    def _followed(self) -> np.ndarray:
        if not self.analysis.follow_up:
            return np.arange(0)
        return read_parquet(self.store.once(self.store.work / "followed.parquet", self._follow))["pair"].to_numpy()

    def _follow(self) -> Piece:
        """The pairs whose main term under their first method passes, and how many had a test."""
        parts = []
        for file in self.outputs(FIT):
            table = read_parquet(file, ["pair", "method", "term", "outcome", "estimate", "se", "pvalue"]).to_pandas()
            if self.analysis.source.get("genes"):
                table["pvalue"] = lenient_p(table)
            main = on_outcome(table, table["pair"])
            parts.append(table.loc[main & leading(table, table["pair"]), ["pair", "pvalue"]].dropna())
        tests = pd.concat(parts)
        passed = passing(tests["pvalue"].to_numpy(), self.analysis.follow_p, self.analysis.follow_fdr)
        return Piece(pd.DataFrame({"pair": tests["pair"][passed].unique()}), {"tested": tests["pair"].nunique()})

    @cached_property
    def _earlier(self) -> dict[str, list[Fitted]]:
        runs = [run for run in list_runs(self.store.path) if run.settings["id"] in self.settings["builds_on"]]
        tiers = {tier: [Fitted(run, tier, models) for run in runs] for tier, models in self.analysis.tiers.items()}
        return {tier: [each for each in own if each.results.groups] for tier, own in tiers.items()}

    def _fit(self, task: Task) -> Piece:
        pairs, tables, variants, devices = self.pairs(task), list[pa.Table](), list[pa.Table](), set[str]()
        for earlier in self._earlier[task.stage]:
            own_tables, own_variants, found = earlier.take(self.source.earlier_numbers(earlier.run, pairs), pairs)
            tables, variants, pairs = tables + own_tables, variants + own_variants, np.setdiff1d(pairs, found)
            if len(found) and earlier.run.published:
                devices.update(earlier.run.summary["devices"])
        # The whole tier repays a GPU's start or a compilation, though one task might not.
        tier_pairs = len(self.tier(task.stage)) * len(pairs) // len(self.pairs(task))
        # Tasks were sized before the instruments were known, and these may be far more than usual.
        runs = self.source.rows(pairs).cumsum() // (GPU_FACTOR * MOST_ROWS)
        for run in np.unique(runs):
            table, per_variant, device = self._fit_pairs(task.stage, pairs[runs == run], tier_pairs)
            tables.append(_arrow(table))
            variants += map(_arrow, per_variant)
            devices.add(device)
        if variants:
            file = self.store.path / VARIANTS / part_name(f"{self.store.id}-{task.stage}", task.number)
            self.store.write(file, Piece(_by_pair(variants), {}))
        return Piece(_by_pair(tables), {"devices": sorted(devices)})

    def _fit_pairs(
        self, stage: str, pairs: np.ndarray, tier_pairs: int
    ) -> tuple[pd.DataFrame, list[pd.DataFrame], str]:
        models, described = self.analysis.tiers[stage], self.source.describe(pairs)
        inputs = self.source.inputs(pairs, described, [model.needs for model in models.values()])
        with _fitting, without_bars():
            plan = make_plan([*models.values()], tier_pairs * self.settings["variants"], self.resources.device, None)
            options = {"seed": self.analysis.seed, "device": plan.device, "compile": plan.compiled}
            results = fit_each(inputs, models, brief=False, correct=self.analysis.correct_selection, **options)
            checks = overview(inputs.main, plan.device) if isinstance(inputs.main, Pairs) else pd.DataFrame()
        table, places = table_and_pairs(results)
        rows = described.take(places).reset_index(drop=True)
        table["status"] = table["status"].mask(rows["status"].notna(), rows["status"])
        added = {name: values.to_numpy()[places] for name, values in checks.items()}
        added |= {name: rows[name].astype("string") for name in ("outcome_scale", "reason")} | {"pair": pairs[places]}
        variants = [_variant_rows(label, result, pairs) for label, result in results.items() if result.per_variant]
        return pd.concat([table, pd.DataFrame(added)], axis=1), variants, _device_name(plan.device)


def _variant_rows(label: str, result: Result, pairs: np.ndarray) -> pd.DataFrame:
    assert result.per_variant is not None
    table = result.to_variant_frame()
    table.insert(0, "method", pd.Series(label, table.index, "str"))
    table.insert(0, "pair", pairs[np.sort(result.per_variant.pair.numpy())])
    return table


def _arrow(table: pd.DataFrame) -> pa.Table:
    return plain(pa.Table.from_pandas(table, preserve_index=False, nthreads=1))


def _by_pair(tables: list[pa.Table]) -> pa.Table:
    return tables[0] if len(tables) == 1 and _ascending(tables[0]) else _joined(tables).sort_by("pair")


def _ascending(table: pa.Table) -> bool:
    return bool((np.diff(table["pair"].to_numpy()) >= 0).all())


def _joined(tables: list[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables, promote_options="permissive")


def _device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


@functools.lru_cache(maxsize=1)
def _opened(path: Path, identity: str, resources: Resources) -> Scan:
    run = next((run for run in list_runs(path) if run.settings["id"] == identity), None)
    if run is None:
        raise Replaced(f"Another run has replaced the analysis in {path}.")
    run.check_version()
    return Scan(Store(path, run.settings), resources)


def run_task(path: Path, identity: str, resources: Resources, task: Task) -> None:
    """Run a task in another process, which keeps the exposures' instruments for its next."""
    _opened(path, identity, resources).run(task)
