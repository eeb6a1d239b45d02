"""A scan as numbered tasks, each of which any process can run given only the folder."""

import functools
import math
import threading
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from torchmr.data.batch import Batch
from torchmr.data.instruments import OPTIONAL
from torchmr.data.pairs import Pairs
from torchmr.data.result import Result, table_and_pairs
from torchmr.data.table import Table
from torchmr.inference.execution import without_bars
from torchmr.methods.diagnostics import overview
from torchmr.methods.driver import make_plan
from torchmr.methods.registry import fit_each
from torchmr.scanning.analysis import FIT, Analysis, takes_background
from torchmr.scanning.folder import INSTRUMENTS, VARIANTS, part_name
from torchmr.scanning.from_files import FileSource
from torchmr.scanning.from_table import TableSource
from torchmr.scanning.multiplicity import followed
from torchmr.scanning.source import Source
from torchmr.scanning.store import Piece, Store, about

PREPARE, READ = "prepare", "read"
# What a task may take on a CPU: enough to batch well, and little to lose to a kill.
MOST_FITS, MOST_ROWS, MOST_BACKGROUND = 1_000_000, 500_000, 3_000_000
GPU_FACTOR = 8
# A worker's other threads read while one fits.
_fitting = threading.Lock()


class Task(NamedTuple):
    stage: str
    number: int


class Running(NamedTuple):
    """What may differ between the runs of one scan."""

    device: str = "auto"
    cache: bool = False


def task_sizes(analysis: Analysis, size: dict[str, int], device: str, given: int | None) -> dict[str, int]:
    """The pairs in a task of each tier. They are stored, so every run cuts the work alike."""
    factor, sizes = GPU_FACTOR if device != "cpu" and torch.cuda.is_available() else 1, {}
    for tier, models in analysis.tiers.items():
        fits, background = (
            sum(m.fits for m in models.values()),
            size["background"] * takes_background([*models.values()]),
        )
        loads = zip((MOST_FITS, MOST_ROWS, MOST_BACKGROUND), (fits, size["variants"], background), strict=True)
        most = factor * min(limit // max(load, 1) for limit, load in loads)
        # A task waits for all its parts, and stays within few so that others need not.
        sizes[tier] = given or max(1, min(most, max(64, 16 * size["pairs_per_part"])))
    return sizes


class Scan:
    def __init__(self, store: Store, running: Running, source: Source | None = None) -> None:
        self.store, self.running, self.settings = store, running, store.settings
        self.analysis = analysis = Analysis(**self.settings["analysis"])
        self.source = source or (
            TableSource(analysis) if "table" in analysis.source else FileSource(analysis, running.cache)
        )
        self.source.store = store

    def count(self, stage: str) -> int:
        if stage in (PREPARE, READ):
            parts = math.ceil(self.settings["pairs"] / self.settings["pairs_per_part"])
            return parts if stage == READ else self.source.preparations
        return math.ceil(len(self.tier(stage)) / self.settings["task_size"][stage])

    def tier(self, stage: str) -> np.ndarray | range:
        return range(self.settings["pairs"]) if stage == FIT else self._followed

    def pairs(self, task: Task) -> np.ndarray:
        size = self.settings["task_size"][task.stage]
        return np.asarray(self.tier(task.stage)[task.number * size :][:size])

    def parts(self, pairs: np.ndarray) -> list[int]:
        return np.unique(pairs // self.settings["pairs_per_part"]).tolist()

    def output(self, task: Task) -> Path:
        return self.store.work / part_name(task.number, task.stage)

    def outputs(self, stage: str) -> list[Path]:
        return [self.output(Task(stage, number)) for number in range(self.count(stage))]

    def pieces(self) -> list[dict[str, Any]]:
        """What is recorded with the preparations and parts that exist."""
        files = sorted(self.store.work.glob("prepared-*")) + self.store.parts(INSTRUMENTS)
        return [about(file) for file in files]

    def check_files(self) -> None:
        def inputs() -> list[dict[str, Any]]:
            pieces = [self.store.summary] if self.store.finished else self.pieces()
            return [record for piece in pieces for record in piece.get("inputs", ())]

        self.store.check_files(inputs)

    def run(self, task: Task) -> None:
        """The one task function, whatever runs the scan."""
        if task.stage == PREPARE:
            self.source.prepare(task.number)
        elif task.stage == READ:
            self.source.part(task.number)
        else:
            self.store.once(self.output(task), lambda: self._fit(task))

    @cached_property
    def _followed(self) -> np.ndarray:
        if not self.analysis.follow_up:
            return np.arange(0)

        def choose() -> Piece:
            return Piece(*followed(self.outputs(FIT), self.analysis.follow_p, self.analysis.follow_fdr))

        return pq.read_table(self.store.once(self.store.work / "followed.parquet", choose))["pair"].to_numpy()

    def _fit(self, task: Task) -> Piece:
        # Tasks were sized before the instruments were known, and these may be far more than usual.
        pairs = self.pairs(task)
        runs = self.source.rows(pairs).cumsum() // (GPU_FACTOR * MOST_ROWS)
        tables, variants, devices = zip(
            *(self._fit_pairs(task.stage, pairs[runs == run]) for run in np.unique(runs)), strict=True
        )
        if any(each is not None for each in variants):
            self.store.write(self.store.path / VARIANTS / self.output(task).name, Piece(pd.concat(variants), {}))
        return Piece(pd.concat(tables), {"device": devices[0]})

    def _fit_pairs(self, stage: str, pairs: np.ndarray) -> tuple[pd.DataFrame, pd.DataFrame | None, str]:
        models, described = self.analysis.tiers[stage], self.source.describe(pairs)
        named = self.source.ld is not None or not all(model.broadcasts for model in models.values())
        data = self._data(pairs, pairs[described["status"].isna().to_numpy()], named)
        random = self.source.background(pairs) if takes_background([*models.values()]) else None
        inputs = {} if random is None else {"background": data.like(_numbered(random, pairs))}
        # The whole tier repays a GPU's start or a compilation, though one task might not.
        variants = len(self.tier(stage)) * self.settings["variants"]
        with _fitting, without_bars():
            plan = make_plan([*models.values()], variants, self.running.device, None)
            options = {"seed": self.analysis.seed, "device": plan.device, "compile": plan.compiled}
            results = fit_each(data, models, brief=False, **options, **inputs)
            checks = overview(data, plan.device) if isinstance(data, Pairs) else pd.DataFrame()
        table, places = table_and_pairs(results)
        rows = described.take(places).reset_index(drop=True)
        if "problem" in table:
            table["problem"] = rows["outcome" if isinstance(self.source, FileSource) else "problem"]
            if isinstance(self.source, FileSource):
                table["outcome"] = table["outcome"].mask(table["outcome"] == "outcome", rows["outcome"])
        else:
            table[["exposure", "outcome"]] = rows[["exposure", "outcome"]]
        table["status"] = table["status"].mask(rows["status"].notna(), rows["status"])
        added = {name: values.to_numpy()[places] for name, values in checks.items()}
        added |= {name: rows[name].astype("string") for name in ("outcome_scale", "reason")} | {"pair": pairs[places]}
        return (
            pd.concat([table, pd.DataFrame(added)], axis=1),
            _variants(results, described.set_index(pairs)),
            _device_name(plan.device),
        )

    def _data(self, pairs: np.ndarray, usable: np.ndarray, named: bool) -> Batch:
        tables = []
        for part in self.parts(pairs):
            file = self.source.part(part)
            names = [
                name
                for name in pq.read_schema(file).names
                if name.startswith(("beta_", "se_")) or name in ("pair", "dropped", *OPTIONAL, *["snp"] * named)
            ]
            tables.append(
                pq.read_table(file, columns=names, filters=[("pair", ">=", pairs[0]), ("pair", "<=", pairs[-1])])
            )
            if len(usable) <= pairs[-1] - pairs[0]:
                tables[-1] = tables[-1].filter(np.isin(tables[-1]["pair"].to_numpy(), usable))
        data = self.analysis.data(_numbered(pa.concat_tables(tables).to_pandas(), pairs))
        assert data.rows is not None
        data.rows = replace(data.rows, dropped=data.rows.dropped - 1)
        return data if self.source.ld is None else data.with_ld(self.source.ld)


def _variants(results: dict[str, Result], described: pd.DataFrame) -> pd.DataFrame | None:
    frames = {label: result.to_variant_frame() for label, result in results.items() if result.per_variant}
    if not frames:
        return None
    table = pd.concat(frames, names=["method"]).reset_index("method").reset_index(drop=True)
    table.insert(0, "pair", table["exposure"].astype("int64"))
    return table.assign(**{side: described[side].loc[table["pair"]].to_numpy() for side in ("exposure", "outcome")})


def _numbered(rows: pd.DataFrame, pairs: np.ndarray) -> Table:
    """An instrument table whose exposures are the pairs' numbers. An empty row for each keeps those without any."""
    positions = np.concatenate([np.full(len(pairs), -1), np.arange(len(rows))])
    columns = {name: pd.api.extensions.take(cells.array, positions, allow_fill=True) for name, cells in rows.items()}
    return Table.from_frame(pd.DataFrame({"exposure": np.concatenate([pairs, rows["pair"]]), **columns}, copy=False))


def _device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


@functools.lru_cache(maxsize=1)
def _opened(path: Path, identity: str, running: Running) -> Scan:
    store = Store(path)
    if store.settings["id"] != identity:
        raise ValueError(f"Another run has replaced the analysis in {path}.")
    store.check(store.settings["analysis"])
    return Scan(store, running)


def run_task(path: Path, identity: str, running: Running, task: Task) -> None:
    """Run a task in another process, which keeps the exposures' instruments for its next."""
    _opened(path, identity, running).run(task)
