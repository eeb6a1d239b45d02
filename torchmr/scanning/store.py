"""Writing one run's work so that a kill, a full disk or a second process never leaves the folder wrong.

Every piece of work is a file that appears whole or not at all, so resuming is making those that are missing. Two
processes that make the same piece make it alike, so locks only save work, and nothing else rests on them.
"""

import json
import os
import shutil
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import SoftFileLease, Timeout

from torchmr.io.checksums import file_state
from torchmr.io.export import replacing
from torchmr.io.folder import EXPORT, INSTRUMENTS, RESULTS, RUNS, SETTINGS, STORED, SUMMARY, VARIANTS, WORK
from torchmr.io.pieces import PARTS, Piece, extra_file, write_parquet

LEASE_SECONDS = 10.0  # a lock whose holder shows no life for this long is taken over


class Replaced(ValueError):
    """This run's work is no longer wanted."""


def run_folder(path: Path, number: int) -> Path:
    return path / WORK / f"run-{number:06}"


class Store:
    """One run of a folder. Its results take the place of the folder's only once they are whole."""

    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        self.path, self.settings, self.id = path, settings, settings["id"]
        self.home = run_folder(path, settings["run"])
        self.work = self.home / self.id

    @property
    def finished(self) -> bool:
        if (self.home / RESULTS).exists() or not (self.path / RESULTS).exists():
            return False
        return json.loads((self.path / SETTINGS).read_bytes())["id"] == self.id

    def begin(self) -> None:
        """Make the run's folder, unless another process has made one of this number. A rename settles that anywhere."""
        draft = self.path / WORK / f".{uuid.uuid4().hex}"
        try:
            (draft / self.id).mkdir(parents=True)
            self._write_settings(draft / SETTINGS, draft)
            try:
                draft.rename(self.home)
            except OSError:
                if not (self.home / SETTINGS).exists():
                    raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def announce(self) -> None:
        """A folder without results shows the settings of the run that is under way."""
        if not (self.path / RESULTS).exists():
            self._write_settings(self.path / SETTINGS, self.path / WORK)

    def _write_settings(self, file: Path, drafts: Path) -> None:
        text = json.dumps(self.settings, indent=1)
        if not file.exists() or file.read_text(encoding="utf-8") != text:
            with replacing(file, drafts) as draft:
                draft.write_text(text, encoding="utf-8")

    @contextmanager
    def lock(self, name: str, wait: bool = True) -> Iterator[None]:
        """A lease, which unlike flock holds between machines and ends with a holder that was killed."""
        file = self.path / WORK / "locks" / f"{self.id}-{name}"
        lease = SoftFileLease(file, lease_duration=LEASE_SECONDS)
        while not lease.is_locked:
            before = file_state(str(file))
            try:
                lease.acquire(timeout=1.5 * LEASE_SECONDS if wait else 0)
            except Timeout:
                if not wait:
                    raise
                if file_state(str(file)) == before:  # its holder was stopped before it wrote who it is
                    file.unlink(missing_ok=True)
        try:
            yield
        finally:
            lease.release()

    def once(self, path: Path, make: Callable[[], Piece], wait: bool = True) -> Path:
        """Make a piece unless it exists. If another process is making it, wait for that, or else leave it."""
        if not path.exists():
            with suppress(Timeout), self.lock(f"{path.parent.name}-{path.name}", wait):
                if not path.exists():
                    self.check_wanted()
                    self.write(path, make())
        return path

    def check_wanted(self) -> None:
        if not self.work.exists() or run_folder(self.path, self.settings["run"] + 1).exists():
            raise Replaced(f"Another run has replaced the analysis in {self.path}.")

    def replacing(self, path: Path) -> AbstractContextManager[Path]:
        self.check_wanted()
        if not path.is_relative_to(self.home):
            path.parent.mkdir(parents=True, exist_ok=True)
        return replacing(path, self.work)

    def write(self, path: Path, piece: Piece) -> None:
        """The piece's own file comes last, and so stands for all of it."""
        for name, table in piece.extras.items():
            with self.replacing(extra_file(path, name)) as draft:
                write_parquet(table, {}, draft)
        with self.replacing(path) as draft:
            write_parquet(piece.table, piece.about, draft)

    def publish(self) -> None:
        """Move whole results into place, and remove what they do not use. It can be repeated from any point."""
        for name in (EXPORT, SUMMARY, SETTINGS, RESULTS):
            if name == SETTINGS:
                self._write_settings(self.path / SETTINGS, self.path / WORK)
                continue
            with suppress(FileNotFoundError):
                os.replace(self.home / name, self.path / name)
        self.tidy()

    def tidy(self) -> None:
        """For a finished run. Files of later runs are theirs to tidy."""
        runs = sorted((self.path / WORK).glob(RUNS))
        if runs and runs[-1] > self.home:
            return
        for folder in runs:
            self._remove(folder)
        for folder in filter(Path.is_dir, (self.path / WORK).glob("[0-9a-f]" * 32)):  # format 1's
            self._remove(folder)
        grid = self.settings.get("grid", {})
        used = {*grid.get("exposure_pieces", ()), *grid.get("look_ups", ()), self.settings.get("random")}
        for file in self._pieces():
            if not file.name.startswith(self.id) and file.stem not in used:
                file.unlink(missing_ok=True)

    def abandon(self) -> None:
        """Remove this run, and leave the folder as it was before."""
        self._remove(self.home)
        for file in self._pieces():
            if file.name.startswith(self.id):
                file.unlink(missing_ok=True)

    def _pieces(self) -> Collection[Path]:
        return [
            file for folder in (INSTRUMENTS, VARIANTS, f"{STORED}/*") for file in self.path.glob(f"{folder}/{PARTS}")
        ]

    def _remove(self, folder: Path) -> None:
        with suppress(FileNotFoundError):  # at once, so that no process finds half of it
            shutil.rmtree(folder.rename(folder.with_name(f".{uuid.uuid4().hex}")), ignore_errors=True)
