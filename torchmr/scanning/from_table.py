"""A scan of one instrument table."""

import hashlib
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from torchmr.data.batch import Batch
from torchmr.data.correlation import read_correlations
from torchmr.data.instruments import Instruments
from torchmr.data.table import Table, canonical
from torchmr.data.traits import Traits
from torchmr.gwas.cache import checksum
from torchmr.methods.background import match
from torchmr.methods.driver import check_data
from torchmr.scanning.analysis import Analysis
from torchmr.scanning.source import Source, dropped_counts
from torchmr.scanning.store import Piece
from torchmr.scanning.studies import File, absolute

PAIRS_PER_PART = 5_000


class Parsed(NamedTuple):
    pairs: pd.DataFrame
    instruments: pd.DataFrame
    background: pd.DataFrame | None


def identity(given: File | pd.DataFrame | None) -> Any:
    """What stands for a table in the settings: its path, or a DataFrame's checksum."""
    if not isinstance(given, pd.DataFrame):
        return given and absolute(given)
    digest = hashlib.sha256(repr(list(given.columns)).encode())
    digest.update(pd.util.hash_pandas_object(given).to_numpy().tobytes())
    return {"dataframe": digest.hexdigest()}


class TableSource(Source):
    """Preparing reads the table and stores all of its parts, so that no later task needs it."""

    def __init__(self, analysis: Analysis, frames: dict[str, Any] | None = None) -> None:
        super().__init__(analysis)
        self.frames = frames or {}

    def files(self) -> list[str]:
        return [file for file in self.given.values() if isinstance(file, str)]

    def size(self) -> dict[str, int]:
        pairs, instruments, background = self._parsed
        sizes = {"pairs": len(pairs), "pairs_per_part": PAIRS_PER_PART, "variants": len(instruments) // len(pairs)}
        return sizes | {"background": 0 if background is None else len(background) // background["pair"].nunique()}

    def preview(self) -> pd.DataFrame:
        rows = [(role, str(file), "table", None) for role, file in self.given.items() if file]
        return pd.DataFrame(rows, columns=["role", "name", "format", "problem"])

    @cached_property
    def ld(self) -> pd.DataFrame | None:  # type: ignore[override]
        return self.given["ld_matrix"] and read_correlations(Path(self.given["ld_matrix"]))

    def part(self, index: int) -> Path:
        self.prepare(0, wait=True)
        return super().part(index)

    def describe(self, pairs: np.ndarray) -> pd.DataFrame:
        return self._pairs.iloc[pairs].reset_index(drop=True).assign(status=None, reason=None)

    def rows(self, pairs: np.ndarray) -> np.ndarray:
        return self._pairs["rows"].to_numpy()[pairs]

    def background(self, pairs: np.ndarray) -> pd.DataFrame | None:
        if self.given["background"] is None:
            return None
        wanted = pd.DataFrame({"pair": pairs, "own": self._pairs["background"].to_numpy()[pairs]})
        rows = pd.read_parquet(self.store.work / "background.parquet", filters=[("pair", "in", set(wanted["own"]))])
        return wanted.merge(rows.rename(columns={"pair": "own"}))

    @cached_property
    def _pairs(self) -> pd.DataFrame:
        return pd.read_parquet(self.prepare(0, wait=True))

    def _table(self, role: str) -> Table:
        if isinstance(self.given[role], str):
            return Table.read(self.given[role])
        if role not in self.frames:
            raise ValueError(f"The {role} was a DataFrame, and is not stored yet. Repeat the call that began the scan.")
        return Table.from_frame(self.frames[role])

    @cached_property
    def _parsed(self) -> Parsed:
        table = self._table("table")
        data = self.analysis.data(table)
        for model in self.analysis.models:
            check_data(model, data if self.ld is None else data[:1].with_ld(self.ld))
        instruments = _tidy(table, data)
        pairs = pd.DataFrame({side: data.pair_names(side) for side in ("exposure", "outcome")})
        pairs["rows"] = np.bincount(instruments["pair"])
        if isinstance(data, Traits):
            pairs["problem"] = data.problem_names()
        scales = instruments.get("scale_outcome", pd.Series(None, instruments.index, "category"))
        pairs["outcome_scale"] = scales.groupby(instruments["pair"]).first().map(canonical, "ignore").astype("str")
        for place, side in enumerate(("exposure", "outcome"), start=1):
            instruments.insert(
                place, side, pairs[side].astype("category").take(instruments["pair"].to_numpy()).reset_index(drop=True)
            )
        if self.given["background"] is None:
            return Parsed(pairs, instruments, None)
        table = self._table("background")
        background = data.like(table)
        return Parsed(pairs.assign(background=match(background, data).numpy()), instruments, _tidy(table, background))

    def _prepared(self, index: int) -> Piece:
        inputs = [
            {"role": role, "name": Path(file).name, "file": file, "sha256": checksum(Path(file))}
            if isinstance(file, str)
            else {"role": role, "name": "a DataFrame", "file": None, "sha256": file["dataframe"]}
            for role, file in self.given.items()
            if file
        ]
        pairs, _, background = self._parsed
        for part in range(-(-len(pairs) // PAIRS_PER_PART)):
            super().part(part)
        if background is not None:
            self.store.write(self.store.work / "background.parquet", Piece(background, {}))
        del self._parsed
        return Piece(pairs, {"inputs": inputs})

    def _part(self, index: int) -> Piece:
        instruments = self._parsed.instruments
        first, last = np.searchsorted(instruments["pair"], np.array([index, index + 1]) * PAIRS_PER_PART)
        rows = instruments.iloc[first:last]
        rows = rows.assign(
            **{
                str(name): cells.cat.remove_unused_categories()
                for name, cells in rows.select_dtypes("category").items()
            }
        )
        return Piece(rows, dropped_counts(rows))


def _tidy(table: Table, data: Batch) -> pd.DataFrame:
    return Instruments(table, list(data.sources)).tidy()
