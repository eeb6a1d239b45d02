"""A scan of one instrument table, with whatever travels with it."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from torchmr.data.batch import Batch
from torchmr.data.columns import VARIANT_LABELS
from torchmr.data.declarations import Needs
from torchmr.data.inputs import Inputs
from torchmr.data.instruments import pair_scales, shared_scales
from torchmr.data.labels import Labels
from torchmr.data.ragged import Rows, VariantRows
from torchmr.data.table import canonical
from torchmr.data.traits import Traits
from torchmr.engine.background import match
from torchmr.engine.driver import check_data
from torchmr.io.checksums import checksum, file_state
from torchmr.io.folder import INSTRUMENTS, DiskShelf
from torchmr.io.pieces import Piece, part_name, read_about
from torchmr.io.prepared import Prepared, background_role, ld_role, set_role
from torchmr.io.relations import build
from torchmr.io.studies import absolute
from torchmr.scanning.analysis import Analysis
from torchmr.scanning.runs import Run
from torchmr.scanning.source import Source, coded, pair_labels, wanted_sets
from torchmr.scanning.store import Store

PAIRS_PER_PART = 5_000


def described_source(prepared: Prepared) -> dict[str, Any]:
    """What stands for the tables in the settings: each one's path, or a DataFrame's checksum."""
    source: dict[str, Any] = {}
    for role, table in prepared.tables.items():
        if isinstance(table, pd.DataFrame):
            digest = hashlib.sha256(repr(list(table.columns)).encode())
            digest.update(pd.util.hash_pandas_object(table).to_numpy().tobytes())
            source[role] = {"dataframe": digest.hexdigest()}
        else:
            source[role] = absolute(table)
    return source | {
        "preparation": prepared.settings,
        "given": list(prepared.given),
        "columns": prepared.columns,
        "scales": prepared.scales,
    }


def _tables(source: dict[str, Any]) -> dict[str, Any]:
    return {role: table for role, table in source.items() if role not in ("preparation", "given", "columns", "scales")}


class Parsed(NamedTuple):
    pairs: pd.DataFrame
    tables: dict[str, pd.DataFrame]  # by role
    studies: list[str]
    relations: dict[str, Any]


class TablePlanner:
    """It reads the tables, and so finds any fault in them before the folder is touched."""

    def __init__(self, analysis: Analysis, prepared: Prepared | None = None) -> None:
        self.analysis, self.given = analysis, _tables(analysis.source)
        if prepared is None and all(isinstance(table, str) for table in self.given.values()):
            source = analysis.source
            prepared = Prepared(
                self.given, source["preparation"], tuple(source["given"]), source["columns"], source["scales"]
            )
        self.prepared = prepared

    def files(self) -> list[str]:
        return [file for file in self.given.values() if isinstance(file, str)]

    def fixed_files(self) -> list[str]:
        return self.files()

    def is_run(self, run: Run) -> bool:
        return True

    def size(self) -> dict[str, int]:
        pairs, tables = self.parsed.pairs, self.parsed.tables
        rows = [len(own) // own["pair"].nunique() for role, own in tables.items() if "background" in role and len(own)]
        sizes = {"pairs": len(pairs), "pairs_per_part": PAIRS_PER_PART, "background": max(rows, default=0)}
        return sizes | {"variants": len(tables[set_role(0)]) // len(pairs)}

    def plan(self, identity: str, earlier: list[Run], overwrite: bool) -> dict[str, Any]:
        states = {file: file_state(file) for file in self.files()}
        return self.size() | {"file_states": states}

    def preview(self) -> pd.DataFrame:
        rows = [(role, str(file), "table", None) for role, file in self.given.items()]
        return pd.DataFrame(rows, columns=["role", "name", "format", "problem"])

    @cached_property
    def parsed(self) -> Parsed:
        if self.prepared is None:
            raise ValueError("The table was a DataFrame, and is not stored yet. Repeat the call that began the scan.")
        prepared, kind, tables = self.prepared, self.analysis.kind, dict[str, pd.DataFrame]()
        inputs = prepared.inputs(kind, self.analysis.layout, tables)
        for model in self.analysis.models:
            check_data(model, inputs.data_for(model.needs, model.name))
        data = inputs.main
        pairs = pd.DataFrame({side: data.pair_names(side) for side in ("exposure", "outcome")})
        scales = data.labels.get("outcome_scale")
        pairs["outcome_scale"] = pd.Series(None if scales is None else scales.text(scales.codes), pairs.index, "str")
        pairs["rows"] = 0
        for place in range(len(prepared.sets)):
            if set_role(place) in tables:
                sizes = np.bincount(tables[set_role(place)]["pair"], minlength=len(pairs))
                pairs["rows"] += sizes**2 if ld_role(place) in prepared.tables else sizes
            if ld_role(place) in prepared.tables:
                matrix = prepared.correlations(place)
                pairs[f"{ld_role(place)}_people"] = matrix.attrs.get("panel_size", 0)
                tables[ld_role(place)] = matrix.rename(index=str, columns=str).rename_axis("snp").reset_index()
        for background_kind, background in inputs.backgrounds.items():
            pairs[background_role(background_kind)] = match(background, data).numpy()
        relations = {**self.analysis.layout, "traits": data.names} if isinstance(data, Traits) else self.analysis.layout
        return Parsed(pairs, tables, list(data.sources), relations)


class TableSource(Source):
    """Preparing stores all of the tables, so that no later task needs them."""

    def __init__(self, store: Store, analysis: Analysis, planner: TablePlanner | None = None) -> None:
        super().__init__(store, analysis)
        self.planner, self.disk = planner or TablePlanner(analysis), DiskShelf(store.path)
        self.piece = f"{store.id}-{0:09}"
        self.record = Prepared(_tables(analysis.source), analysis.source["preparation"], analysis.source["given"])

    def __len__(self) -> int:
        return self.store.settings["pairs"]

    @property
    def pairs_per_part(self) -> int:
        return self.store.settings["pairs_per_part"]

    def prepare(self, index: int = 0, wait: bool = True) -> Path:
        return self.store.once(self.disk.path("pairs", self.piece), self._stored, wait)

    def _part(self, index: int) -> Path:
        return self.store.path / INSTRUMENTS / part_name(self.store.id, index)

    def _stored(self) -> Piece:
        inputs = [
            {"role": role, "name": Path(file).name, "file": file, "sha256": checksum(Path(file))}
            if isinstance(file, str)
            else {"role": role, "name": "a DataFrame", "file": None, "sha256": file["dataframe"]}
            for role, file in self.record.tables.items()
        ]
        pairs, tables, studies, relations = self.planner.parsed
        main, others = tables[set_role(0)], {role: table for role, table in tables.items() if role != set_role(0)}
        edges = np.searchsorted(main["pair"], np.arange(0, len(pairs) + self.pairs_per_part, self.pairs_per_part))
        for index in range(len(edges) - 1):
            rows = main.iloc[edges[index] : edges[index + 1]]
            texts = {str(k): v.cat.remove_unused_categories() for k, v in rows.select_dtypes("category").items()}
            self.store.once(self._part(index), lambda: Piece(rows.assign(**texts), {}))  # noqa: B023
        del self.planner.parsed
        dropped = {str(reason): int(count) for reason, count in main["dropped"].value_counts().items() if count}
        about = {"inputs": [inputs], "instrument_rows": len(main), "dropped": dropped}
        return Piece(pairs, about | {"studies": studies, "relations": relations}, others)

    @cached_property
    def _pairs(self) -> pd.DataFrame:
        return pd.read_parquet(self.prepare())

    @cached_property
    def _about(self) -> dict[str, Any]:
        return read_about(self.prepare())

    def describe(self, pairs: np.ndarray) -> pd.DataFrame:
        return self._pairs.iloc[pairs].reset_index(drop=True).assign(status=None, reason=None)

    def rows(self, pairs: np.ndarray) -> np.ndarray:
        return self._pairs["rows"].to_numpy()[pairs]

    def inputs(self, pairs: np.ndarray, described: pd.DataFrame, needs: Sequence[Needs]) -> Inputs:
        inputs, labels = Inputs({}), pair_labels(described)
        for place, name in wanted_sets(self.record.sets, needs).items():
            parts = [self._part(index) for index in np.unique(pairs // self.pairs_per_part)]
            files = [self.disk.path(set_role(place), self.piece)] if place else parts
            inputs.sets[name] = self._batch(_rows_of(files, pairs), pairs, labels)
            inputs.sets[name].selection = self.record.selection(place)
            if ld_role(place) in self.record.tables:
                matrix = self.disk.table(ld_role(place), self.piece).set_index("snp")
                with_ld = inputs.sets[name].with_ld(matrix, int(described[f"{ld_role(place)}_people"].iloc[0]) or None)
                (inputs.sets if ld_role(place) in self.record.given else inputs.linked)[name] = with_ld
        for kind in {each.background for each in needs if each.background}:
            if (role := background_role(kind)) in self.record.tables:
                own = pd.DataFrame({"pair": pairs, "own": described[role]})
                rows = _rows_of([self.disk.path(role, self.piece)], np.unique(own["own"]))
                inputs.backgrounds[kind] = self._batch(own.merge(rows.rename(columns={"pair": "own"})), pairs, labels)
        return inputs

    def _batch(self, table: pd.DataFrame, pairs: np.ndarray, labels: dict[str, Labels]) -> Batch:
        """From stored rows, which are checked and in the pairs' order."""
        places, used = np.searchsorted(pairs, table["pair"]), table["dropped"].isna().to_numpy()
        sizes, dropped = (torch.from_numpy(np.bincount(places[own], minlength=len(pairs))) for own in (used, ~used))
        numbers = {str(name): cells.to_numpy()[used] for name, cells in table.select_dtypes(float).items()}
        labels = labels | {name: coded(table[name].array[used]) for name in VARIANT_LABELS if name in table}
        scales, studies = {}, [canonical(study) for study in self._about["studies"]]
        for study in studies:
            stated = coded(table[f"scale_{study}"]) if f"scale_{study}" in table else Labels(np.array(-1), pd.Index([]))
            scales[study] = Labels(np.full(len(pairs), -1), stated.names)
            scales[study].codes[places] = stated.codes
        labels |= pair_scales(scales, len(self.analysis.layout.get("proportion", ["outcome"])))
        rows = VariantRows(Rows(sizes, dropped), numbers, labels, shared_scales(scales))
        return build(self.analysis.kind, self._about["relations"], rows)

    def summary(self, answered: np.ndarray) -> dict[str, Any]:
        inputs = [*self._about["inputs"][0], *self.record.settings.get("inputs", ())]
        return {key: self._about[key] for key in ("instrument_rows", "dropped")} | {"inputs": inputs}


def _rows_of(files: list[Path], pairs: np.ndarray) -> pd.DataFrame:
    within = [("pair", ">=", pairs[0]), ("pair", "<=", pairs[-1])]
    table = pa.concat_tables([pq.read_table(file, filters=within) for file in files])
    if len(pairs) <= pairs[-1] - pairs[0]:
        table = table.filter(np.isin(table["pair"].to_numpy(), pairs))
    return table.drop_columns(["exposure", "outcome"]).to_pandas()
