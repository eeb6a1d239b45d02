"""Which run of a folder a call belongs to: the finished one, one under way, or a new one that builds on them."""

import json
import os
import platform
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import asdict
from datetime import UTC, datetime
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol

from torchmr import __version__
from torchmr.io.checksums import checksum, file_state
from torchmr.io.folder import (
    EXPORT,
    FORMAT,
    INSTRUMENTS,
    RESULTS,
    RUNS,
    SETTINGS,
    STORED,
    SUMMARY,
    VARIANTS,
    WORK,
    read_settings,
    whole_run,
)
from torchmr.io.pieces import PARTS, read_about
from torchmr.scanning.analysis import Analysis
from torchmr.scanning.store import Store

OWN = (RESULTS, EXPORT, SUMMARY, INSTRUMENTS, VARIANTS, STORED)
ELSEWHERE = "Choose another folder, or replace this one with --overwrite."


class Run:
    """What is known of an earlier or current run."""

    def __init__(self, path: Path, settings: dict[str, Any], published: bool) -> None:
        self.path, self.settings, self.published = path, settings, published

    @cached_property
    def summary(self) -> dict[str, Any]:
        return json.loads((self.path / SUMMARY).read_bytes())

    @cached_property
    def records(self) -> list[dict[str, Any]]:
        """Of the inputs that have been read."""
        if self.published:
            return self.summary["inputs"]
        grid = self.settings.get("grid", {})
        pieces = [*grid.get("exposure_pieces", ()), *grid.get("look_ups", ()), f"{self.settings['id']}-{0:09}"]
        files = (
            self.path / STORED / kind / f"{name}.parquet"
            for name in pieces
            for kind in ("exposures", "outcomes", "pairs")
        )
        abouts = [read_about(file) for file in files if file.exists()]
        return [record for about in abouts for unit in [*about["inputs"], about.get("panel", [])] for record in unit]

    @cached_property
    def _checksums(self) -> dict[str, set[str]]:
        sums: dict[str, set[str]] = defaultdict(set)
        for record in self.records:
            if record.get("sha256"):
                sums[record["file"]].add(record["sha256"])
        return sums

    def has_same(self, file: str) -> bool:
        """A file that looks different is judged by its checksum, or if it has not been read, by its size and date."""
        then, now = self.settings["file_states"].get(file, "unknown"), file_state(file)
        if then == now:
            return True
        if sums := self._checksums.get(file):
            return now is None or not now[3] or sums == {checksum(Path(file))}  # what was read from it is stored
        if then is None or then == "unknown":
            return False
        return now is None or (now[:2], now[3]) == (then[:2], then[3])

    def check_files(self) -> None:
        for file in self.settings["file_states"]:
            if not self.has_same(file):
                raise ValueError(f"{file} has changed since the analysis in {self.path} began. Run its command again.")

    def check_version(self) -> None:
        if other := self._other_version():
            raise ValueError(f"{other} {ELSEWHERE}")

    def _other_version(self) -> str | None:
        version = self.settings["software"]["torchmr"]
        if version != __version__ or self.settings["torchmr_format"] != FORMAT:
            return f"{self.path} was made with torchmr {version}, whose numbers may differ."
        return None

    def difference(self, analysis: Analysis, fixed_files: list[str]) -> str | None:
        """Why this run's work cannot serve an analysis, if it cannot."""
        if other := self._other_version():
            return other
        if change := _difference(self.settings["analysis"], json.loads(json.dumps(asdict(analysis))), ""):
            return f"{self.path} already holds an analysis with other settings: {change}."
        for file in set(fixed_files) ^ set(self.settings["fixed_files"]):  # such as a panel's
            return f"{file} has come or gone since the analysis in {self.path} began."
        for file in fixed_files:
            if not self.has_same(file):
                return f"{file} has changed since the analysis in {self.path} began."
        return None


class Planner(Protocol):
    analysis: Analysis

    def files(self) -> list[str]: ...

    def fixed_files(self) -> list[str]:
        """Those that every pair rests on."""

    def is_run(self, run: Run) -> bool:
        """Whether a run of the same analysis has just these studies."""

    def plan(self, identity: str, earlier: list[Run], overwrite: bool) -> dict[str, Any]:
        """A new run's settings. It raises if the source is unusable, or if results would be lost."""


def list_runs(path: Path) -> list[Run]:
    """The runs under way, newest first, and then the one whose settings the folder shows."""
    shown = [Run(path, read_settings(path / SETTINGS), (path / RESULTS).exists())] if (path / SETTINGS).exists() else []
    last_finished = shown[0].settings.get("run", 0) if shown and shown[0].published else 0
    runs = []
    for file in sorted((path / WORK).glob(f"{RUNS}/{SETTINGS}"), reverse=True):
        try:
            settings = read_settings(file)
        except ValueError:
            if file.exists():
                raise
            return list_runs(path)  # it has just finished
        if settings["run"] > last_finished:
            runs.append(Run(path, settings, False))
    return runs + [run for run in shown if all(run.settings["id"] != other.settings["id"] for other in runs)]


def complete_move(path: Path) -> None:
    if (folder := whole_run(path)) is not None:
        try:
            settings = json.loads((folder / SETTINGS).read_bytes())
        except FileNotFoundError:  # another process has done it
            return
        Store(path, settings).publish()


def usable_runs(path: Path, planner: Planner, overwrite: bool) -> tuple[list[Run], list[Run]]:
    """All the folder's runs, and those of the same analysis."""
    runs = list_runs(path)
    differences = [run.difference(planner.analysis, planner.fixed_files()) for run in runs]
    same = [run for run, difference in zip(runs, differences, strict=True) if difference is None]
    if runs and not same and not overwrite:
        raise ValueError(f"{differences[-1]} {ELSEWHERE}")
    return runs, same


def open_run(path: Path, planner: Planner, overwrite: bool, sizes: Callable[[dict[str, Any]], dict[str, Any]]) -> Store:
    check_free(path, planner.files())
    begun = None
    while True:  # until a run is found, which may be another process's that began first
        complete_move(path)
        runs, same = usable_runs(path, planner, overwrite)
        for run in same:
            store = Store(path, run.settings)
            under_way = run is runs[0] and store.work.exists()
            # An overwrite goes on only with its own work.
            allowed = under_way and run.settings["overwrite"] if overwrite else under_way or run.published
            if run.settings["id"] == begun or (allowed and planner.is_run(run)):
                if run.published:
                    store.tidy()
                else:
                    store.announce()
                return store
        # With nothing changed, overwriting can only mean starting again.
        fresh = overwrite and (not same or any(map(planner.is_run, same)))
        earlier, begun = [] if fresh else _since_fresh(same), uuid.uuid4().hex
        replacing = overwrite or any(run.settings["overwrite"] for run in earlier if not run.published)
        planned = planner.plan(begun, earlier, overwrite)
        number = 1 + max((run.settings.get("run", 0) for run in runs), default=0)
        settings = {"torchmr_format": FORMAT, "id": begun, "run": number, "created": f"{datetime.now(UTC):%FT%TZ}"}
        settings |= {"software": _software(), "analysis": asdict(planner.analysis), **planned, **sizes(planned)}
        settings |= {"fresh": fresh, "overwrite": replacing, "fixed_files": planner.fixed_files()}
        settings["builds_on"] = [run.settings["id"] for run in earlier]
        Store(path, json.loads(json.dumps(settings))).begin()


def _since_fresh(runs: list[Run]) -> list[Run]:
    """Work from before a fresh start is not built on."""
    return runs[: 1 + next((place for place, run in enumerate(runs) if run.settings["fresh"]), len(runs))]


def _software() -> dict[str, str]:
    names = ("torchmr", "torch", "numpy", "pandas", "pyarrow")
    return {name: str(import_module(name).__version__) for name in names} | {"python": platform.python_version()}


def check_free(path: Path, files: Iterable[str]) -> None:
    """Refuse a place where a results folder would overwrite something else."""
    if path.exists() and not path.is_dir():
        raise FileExistsError(f"{path} is a file, and cannot be a results folder.")
    taken = [name for name in OWN if (path / name).is_file() or any((path / name).glob(f"**/{PARTS}"))]
    if (path / SETTINGS).exists():
        read_settings(path / SETTINGS)
    elif taken:
        raise FileExistsError(f"{path} already has a {taken[0]} that is not a results folder's. Choose another folder.")
    own = tuple(str((path / name).resolve()) + os.sep for name in OWN)
    for file in files:
        if (os.path.realpath(file) + os.sep).startswith(own):
            raise ValueError(f"Cannot write {path}: it holds the input {file}. Choose another folder.")


def _difference(old: Any, new: Any, place: str) -> str | None:
    if old == new:
        return None
    if isinstance(old, dict) and isinstance(new, dict):
        key = next((key for key in old | new if old.get(key) != new.get(key)), None)
        return key and _difference(old.get(key), new.get(key), f"{place}.{key}".lstrip("."))
    if isinstance(old, list) and isinstance(new, list):
        if len(old) != len(new):
            return f"{place} had {len(old):,} entries and now has {len(new):,}"
        at = next(at for at in range(len(old)) if old[at] != new[at])
        return _difference(old[at], new[at], f"{place}[{at}]")
    return f"{place} was {str(old)[:200]} and is now {str(new)[:200]}"
