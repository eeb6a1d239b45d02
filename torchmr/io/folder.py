"""Reading a results folder, of any format. docs/scans.md describes its files."""

import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from torchmr.io.grid import Grid, GridPlan
from torchmr.io.pieces import PARTS, plain, read_about, read_parquet

FORMAT = 2
SETTINGS, SUMMARY, RESULTS, EXPORT = "settings.json", "summary.json", "results.parquet", "results.csv"
INSTRUMENTS, VARIANTS, STORED, WORK = "instruments", "variants", "stored", ".work"
RUNS = f"run-{'[0-9]' * 6}"


class DiskShelf:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, kind: str, piece: str) -> Path:
        return self.folder / STORED / kind / f"{piece}.parquet"

    def about(self, kind: str, piece: str) -> dict[str, Any]:
        return read_about(self.path(kind, piece))

    def table(self, kind: str, piece: str) -> pd.DataFrame:
        return read_parquet(self.path(kind, piece)).to_pandas(use_threads=False)


def read_settings(file: Path) -> dict[str, Any]:
    try:
        settings = json.loads(file.read_bytes())
        version = int(settings["torchmr_format"])
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        raise ValueError(f"{file.parent} is not a torchmr results folder: it has no {SETTINGS} of one.") from None
    if version > FORMAT:
        raise ValueError(f"{file.parent} has format {version}, and this torchmr reads up to {FORMAT}. Upgrade torchmr.")
    return settings


def whole_run(path: Path) -> Path | None:
    """A run whose results are whole, but which was stopped while it moved them into place."""
    return max((file.parent for file in (path / WORK).glob(f"{RUNS}/{RESULTS}")), default=None)


class ResultsFolder:
    """What a scan or `torchmr fit --out DIR` stored. Each table can be asked for one exposure or outcome."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self._moving = whole_run(self.path)
        self.settings = read_settings(self._file(SETTINGS))

    def __repr__(self) -> str:
        state = f"{self.summary['pairs']:,} pairs" if self.finished else "unfinished"
        return f"ResultsFolder({str(self.path)!r}, {state})"

    @property
    def finished(self) -> bool:
        return self._file(RESULTS).exists()

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The inputs with their checksums and notes, and the counts of statuses and of dropped variants."""
        return json.loads(self._final(SUMMARY).read_bytes())

    @property
    def preparation(self) -> dict[str, Any]:
        """The settings with which the instruments were chosen, if they are known."""
        source = self.settings["analysis"]["source"]
        return source if "panel" in source else source.get("preparation", {})

    def results(self, exposure: str | None = None, outcome: str | None = None) -> pd.DataFrame:
        table = plain(pq.read_table(self._final(RESULTS), filters=_named(exposure, outcome))).to_pandas()
        table.attrs["settings"] = self.settings["analysis"]
        return table

    def instruments(self, exposure: str | None = None, outcome: str | None = None) -> pd.DataFrame:
        """The harmonised variants, as an instrument table. `dropped` says why one was not used."""
        return self.instruments_of(self._pairs(exposure, outcome))

    def variants(self, exposure: str | None = None, outcome: str | None = None) -> pd.DataFrame:
        """Per-variant output, from the methods that have any."""
        return self.variants_of(self._pairs(exposure, outcome))

    @property
    def variant_sets(self) -> list[str]:
        """The names of the sets of variants that the methods took, the main one first."""
        return [each["name"] for each in self.preparation.get("sets", [{"name": INSTRUMENTS}])]

    def variant_set_of(self, method: str) -> int:
        """The place of the variant set that a method took, by its name in the results."""
        name = self.summary.get("variant_sets", {}).get(method)
        return self.variant_sets.index(name) if name in self.variant_sets else 0

    def instruments_of(self, pairs: list[int] | None, variant_set: int = 0) -> pd.DataFrame:
        """The variants of some pairs, by their numbers in the results, or of all."""
        self._final(RESULTS)
        if "grid" in self.settings:
            numbers = np.arange(len(self._grid)) if pairs is None else np.unique(np.array(pairs, dtype=np.int64))
            return self._grid.instruments(numbers, variant_set)
        if variant_set:
            return _rows([self._stored(f"variants_{variant_set + 1}")], pairs)
        files = self._parts(INSTRUMENTS)
        if pairs is not None:
            files = [files[part] for part in sorted({pair // self.settings["pairs_per_part"] for pair in pairs or [0]})]
        return _rows(files, pairs)

    def variants_of(self, pairs: list[int] | None) -> pd.DataFrame:
        self._final(RESULTS)
        return _rows(self._parts(VARIANTS), pairs)

    def has_ld(self, variant_set: int = 0) -> bool:
        source = self.settings["analysis"]["source"]
        if "grid" in self.settings:
            return bool(source["sets"][variant_set]["ld"])
        return bool(source.get(f"ld_matrix_{variant_set + 1}" if variant_set else "ld_matrix"))

    def ld_matrix(self) -> pd.DataFrame | None:
        """The signed correlations that came with an instrument table."""
        file = self._stored("ld_matrix")
        return read_parquet(file).to_pandas().set_index("snp").rename_axis(None) if file.exists() else None

    def background(self) -> pd.DataFrame | None:
        """The random variants that came with an instrument table."""
        file = self._stored("background")
        return _rows([file], None).drop(columns="pair") if file.exists() else None

    def _stored(self, role: str) -> Path:
        return DiskShelf(self.path).path(role, f"{self.settings['id']}-{0:09}")

    @cached_property
    def _grid(self) -> Grid:
        return Grid(GridPlan(**self.settings["grid"]), DiskShelf(self.path))

    def _pairs(self, exposure: str | None, outcome: str | None) -> list[int] | None:
        if (named := _named(exposure, outcome)) is None:
            return None
        return pq.read_table(self._final(RESULTS), columns=["pair"], filters=named)["pair"].unique().to_pylist()

    def _parts(self, kind: str) -> list[Path]:
        """This result's own. In format 2 their names begin with its id, since a later run's may lie beside them."""
        files = sorted((self.path / kind).glob(PARTS))
        if self.settings["torchmr_format"] == 1:
            return [file for file in files if file.name.startswith(("part-", "fit-", "follow-"))]
        return [file for file in files if file.name.startswith(self.settings["id"])]

    def without_folders(self, text: str) -> str:
        return without_folders(text, self._parents)

    @cached_property
    def _parents(self) -> list[str]:
        return parents_of(
            [*self.settings["file_states"], *(each["file"] for each in self.preparation.get("inputs", ()))]
        )

    def _file(self, name: str) -> Path:
        if self._moving is not None and (self._moving / name).exists():
            return self._moving / name
        return self.path / name

    def _final(self, name: str) -> Path:
        if not self.finished:
            raise ValueError(f"The scan in {self.path} is not finished. Run its command again, or merge its shards.")
        return self._file(name)


def open_results(path: str | os.PathLike[str]) -> ResultsFolder:
    """Open the folder of a scan or of `torchmr fit --out DIR`."""
    return ResultsFolder(path)


def parents_of(files: list[str]) -> list[str]:
    return sorted({os.path.dirname(file) + os.sep for file in files}, reverse=True)


def without_folders(text: str, parents: list[str]) -> str:
    """A message that names the inputs but not where they were, since results get shared."""
    for parent in parents:
        text = text.replace(parent, "")
    return text


def _rows(files: list[Path], pairs: list[int] | None) -> pd.DataFrame:
    wanted = None if pairs is None else [("pair", "in", pairs or [-1])]
    tables = [plain(pq.read_table(file, filters=wanted)) for file in files]
    return pa.concat_tables(tables, promote_options="permissive").to_pandas() if tables else pd.DataFrame()


def _named(exposure: str | None, outcome: str | None) -> list[tuple[str, str, str]] | None:
    sides = {"exposure": exposure, "outcome": outcome}
    return [(side, "==", name) for side, name in sides.items() if name is not None] or None
