"""Writing a results folder so that a kill, a full disk or a second run never leaves it wrong.

Every piece of work is a file that appears whole or not at all, so resuming is making those that are missing.
"""

import itertools
import json
import os
import platform
import shutil
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from datetime import UTC, datetime
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from torchmr import __version__
from torchmr.data.export import replacing
from torchmr.gwas.cache import checksum
from torchmr.scanning.folder import (
    EXPORT,
    FORMAT,
    INSTRUMENTS,
    PARTS,
    RESULTS,
    SETTINGS,
    SUMMARY,
    VARIANTS,
    ResultsFolder,
)

WORK = ".work"
OWN = (RESULTS, EXPORT, SUMMARY, INSTRUMENTS, VARIANTS)
GROUP = 1 << 17  # rows
ELSEWHERE = "Choose another folder, or replace this one with --overwrite."


class Piece(NamedTuple):
    table: pd.DataFrame
    about: dict[str, Any]


class Store(ResultsFolder):
    """Drafts go in a folder named after this analysis. Replacing it removes that, which stops runs still at work."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.work = self.path / WORK / self.settings["id"]

    @classmethod
    def open(
        cls,
        path: Path,
        analysis: dict[str, Any],
        files: Iterable[str],
        plan: Callable[[], dict[str, Any]],
        overwrite: bool,
    ) -> "Store":
        """The folder for an analysis: new, or an earlier one that has the same settings."""
        states = {file: state(file) for file in files}
        check_free(path, states)
        planned = (
            plan() if overwrite or not (path / SETTINGS).exists() else {}
        )  # which may fail, so nothing is lost yet
        (path / WORK).mkdir(parents=True, exist_ok=True)
        with FileLock(path / WORK / "folder.lock"):
            if overwrite and (path / SETTINGS).exists():
                cls(path).clear()
            if not (path / SETTINGS).exists():
                head = {"torchmr_format": FORMAT, "id": uuid.uuid4().hex, "created": f"{datetime.now(UTC):%FT%TZ}"}
                settings = head | {"software": software(), **planned, "analysis": analysis, "file_states": states}
                with replacing(path / SETTINGS, path / WORK) as draft:
                    draft.write_text(json.dumps(settings, indent=1), encoding="utf-8")
            store = cls(path)
            store.check(analysis)
            for file in set(states) ^ set(store.settings["file_states"]):  # such as a panel's
                raise ValueError(f"{file} has come or gone since the analysis in {path} began. {ELSEWHERE}")
            for folder in (store.work, path / INSTRUMENTS, path / VARIANTS) if not store.finished else ():
                folder.mkdir(exist_ok=True)
        return store

    def check(self, analysis: dict[str, Any]) -> None:
        if change := _difference(self.settings["analysis"], json.loads(json.dumps(analysis)), ""):
            raise ValueError(f"{self.path} already holds an analysis with other settings: {change}. {ELSEWHERE}")
        if (version := self.settings["software"]["torchmr"]) != __version__:
            raise ValueError(f"{self.path} was made with torchmr {version}, whose numbers may differ. {ELSEWHERE}")

    def check_files(self, inputs: Callable[[], list[dict[str, Any]]]) -> None:
        """A file that looks different is judged by its checksum, or if it has not been read yet, by size and date."""
        then = self.settings["file_states"]
        changed = {file: now for file in then if (now := state(file)) != then[file]}
        sums: dict[str, set[Any]] = defaultdict(set)
        for record in inputs() if changed else ():
            sums[record["file"]] |= {record.get("sha256")} - {None}
        for file, now in changed.items():
            if not (
                now
                and then[file]
                and (sums[file] == {checksum(Path(file))} if sums[file] else now[:2] == then[file][:2])
            ):
                raise ValueError(f"{file} has changed since the analysis in {self.path} began. {ELSEWHERE}")

    def clear(self) -> None:
        with suppress(FileNotFoundError):
            self.work.rename(self.work.with_name(uuid.uuid4().hex))
        (self.path / RESULTS).unlink(missing_ok=True)
        parts = (self.parts(folder) for folder in (INSTRUMENTS, VARIANTS))
        for file in itertools.chain([self.path / EXPORT, self.path / SUMMARY], *parts):
            file.unlink(missing_ok=True)
        for folder in filter(Path.is_dir, (self.path / WORK).iterdir()):
            if folder.name != "locks":
                shutil.rmtree(folder)
        (self.path / SETTINGS).unlink()

    def lock(self, name: str, wait: bool = True) -> FileLock:
        return FileLock(self.path / WORK / "locks" / f"{self.work.name}-{name}", timeout=-1 if wait else 0)

    def once(self, path: Path, make: Callable[[], Piece], wait: bool = True) -> Path:
        """Make a piece unless it exists. If another run is making it, wait for that, or else leave it."""
        if not path.exists():
            with suppress(Timeout), self.lock(path.name, wait):
                if not path.exists():
                    self.write(path, make())
        return path

    def replacing(self, path: Path) -> AbstractContextManager[Path]:
        if not self.work.exists():
            raise ValueError(f"Another run has replaced the analysis in {self.path}.")
        return replacing(path, self.work)

    def write(self, path: Path, piece: Piece) -> None:
        table = pa.Table.from_pandas(piece.table, preserve_index=False, nthreads=1)
        coded = [field.name for field in table.schema if pa.types.is_dictionary(field.type)]
        # One type for all parts, so that they read as one data set.
        fields = [f.with_type(pa.dictionary(pa.int32(), pa.string())) if f.name in coded else f for f in table.schema]
        table = table.cast(pa.schema(fields, {"torchmr": json.dumps(piece.about)}))
        with self.replacing(path) as draft:
            pq.write_table(table, draft, GROUP, use_dictionary=coded, compression="lz4", write_statistics=["pair"])


def about(path: Path) -> dict[str, Any]:
    return json.loads(pq.read_schema(path).metadata[b"torchmr"])


def state(file: str) -> list[int] | None:
    try:
        found = os.stat(file)
    except OSError:
        return None
    return [found.st_size, found.st_mtime_ns, found.st_ctime_ns]


def software() -> dict[str, str]:
    names = ("torchmr", "torch", "numpy", "pandas", "pyarrow")
    return {name: str(import_module(name).__version__) for name in names} | {"python": platform.python_version()}


def check_free(path: Path, files: Iterable[str]) -> None:
    """Refuse a place where a results folder would overwrite something else."""
    if path.exists() and not path.is_dir():
        raise FileExistsError(f"{path} is a file, and cannot be a results folder.")
    taken = [name for name in OWN if (path / name).is_file() or any((path / name).glob(PARTS))]
    if (path / SETTINGS).exists():
        ResultsFolder(path)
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
