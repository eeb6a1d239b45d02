"""A scan of GWAS files: the pipeline's pieces, made once and stored, and the batches of its grid."""

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from torchmr.data.declarations import Needs
from torchmr.data.inputs import Inputs
from torchmr.data.status import Status
from torchmr.gwas.choosing import choose
from torchmr.gwas.context import Context
from torchmr.gwas.looking_up import Finder
from torchmr.gwas.reference import signed_ld
from torchmr.gwas.settings import Settings
from torchmr.gwas.variants import completed
from torchmr.io.checksums import checksum
from torchmr.io.folder import DiskShelf, parents_of, without_folders
from torchmr.io.grid import EXPOSURES, OUTCOMES, Grid, GridPlan, ranges
from torchmr.io.grid_batches import GridBatches
from torchmr.io.pieces import Piece
from torchmr.io.prepared import selection_of
from torchmr.io.studies import Study
from torchmr.scanning.analysis import Analysis
from torchmr.scanning.planning import check_pairs
from torchmr.scanning.runs import Run
from torchmr.scanning.source import Source, pair_labels, wanted_sets
from torchmr.scanning.store import Store

REGION_COST = 4  # a batch of regions is as quick at a fraction of the usual size


class FileSource(Source):
    """It is the grid's shelf too, and makes any piece that the grid finds missing."""

    def __init__(self, store: Store, analysis: Analysis, cache: bool) -> None:
        super().__init__(store, analysis)
        self.plan, self.disk = GridPlan(**store.settings["grid"]), DiskShelf(store.path)
        self.settings = Settings(**{field.name: analysis.source[field.name] for field in fields(Settings)})
        present = {file for file, state in store.settings["file_states"].items() if state}
        self.context = Context(self.settings, analysis.source["panel"], cache, present, self._keep)
        self.grid = Grid(self.plan, self)
        self._exposure_pieces, self._look_ups = list(self.plan.exposure_pieces), list(self.plan.look_ups)
        self.preparations, self.readings = len(self._exposure_pieces), len(self._look_ups)
        self._reading_of = {piece: number for number, piece in enumerate(self._look_ups)}
        self.early_readings = [self._reading_of[self.grid.look_ups[token][0]] for token in self.plan.expanding]
        self._finder, self._one_finder = functools.lru_cache(maxsize=4)(self._make_finder), threading.Lock()
        self._earlier: dict[str, tuple[np.ndarray, np.ndarray, int]] = {}

    def __len__(self) -> int:
        check_pairs(len(self.grid))
        return len(self.grid)

    @property
    def pairs_per_part(self) -> int:
        return len(self.grid.exposures) * max(1, len(self.grid.outcomes) // len(self.plan.outcomes))

    def about(self, kind: str, piece: str) -> dict[str, Any]:
        self._make(piece, wait=True)
        return self.disk.about(kind, piece)

    def table(self, kind: str, piece: str) -> pd.DataFrame:
        self._make(piece, wait=True)
        return self.disk.table(kind, piece)

    def prepare(self, index: int, wait: bool = False) -> None:
        self._make(self._exposure_pieces[index], wait)

    def read(self, index: int) -> None:
        self._make(self._look_ups[index], wait=True)

    def readings_for(self, pairs: np.ndarray) -> list[int]:
        tokens = {self.grid.outcomes[outcome].token for outcome in np.unique(pairs // len(self.grid.exposures))}
        return sorted({self._reading_of[piece] for token in tokens for piece in self.grid.look_ups[token]})

    def _make(self, piece: str, wait: bool) -> None:
        if piece in self.plan.exposure_pieces:
            self.store.once(self.disk.path(EXPOSURES, piece), lambda: self._chosen(piece), wait)
        else:
            self.store.once(self.disk.path(OUTCOMES, piece), lambda: self._looked_up(piece), wait)

    def _units(self, piece: str, tokens: list[str]) -> list[list[Study]]:
        if not piece.startswith(self.store.id):
            raise FileNotFoundError(f"{self.store.path} has lost its piece {piece}. Start again with --overwrite.")
        return [[Study(**study) for study in self.plan.units[token]] for token in tokens]

    def _chosen(self, piece: str) -> Piece:
        chosen = choose(self._units(piece, self.plan.exposure_pieces[piece]), self.context)
        if piece == self._exposure_pieces[0]:
            chosen.about["panel"] = self._panel_records()
        return chosen

    def _panel_records(self) -> list[dict[str, Any]]:
        selecting = {study["file"] for study in self.settings.select}
        files = [Path(file) for file in self.store.settings["fixed_files"] if file not in selecting]
        roles = dict.fromkeys(self.settings.exclude, "exclusions") | {self.settings.genes: "genes"}
        return [
            {"role": roles.get(str(file), "panel"), "name": file.name, "file": str(file), "sha256": checksum(file)}
            for file in files
        ]

    def _looked_up(self, piece: str) -> Piece:
        contents = self.plan.look_ups[piece]
        with self._one_finder:
            finder = self._finder(tuple(contents["exposure_pieces"]))
        found = finder.look_up(self._units(piece, contents["units"]))
        for token, records in zip(contents["units"], found.about["inputs"], strict=True):
            errors = [record["error"] for record in records if record["error"]]
            # Stored, the failure would stay with the new pairs even once the file is back as it was.
            if errors and self._was_read(token):
                raise ValueError(f"{errors[0]} It could be read before: mend it, and repeat the command.")
        return found

    def _was_read(self, token: str) -> bool:
        piece = self.grid.look_ups[token][0]
        if piece.startswith(self.store.id):
            return False
        records = self.disk.about(OUTCOMES, piece)["inputs"][self.plan.look_ups[piece]["units"].index(token)]
        return not any(record["error"] for record in records)

    def _make_finder(self, pieces: tuple[str, ...]) -> Finder:
        chosen = {}
        for piece in pieces:
            about = self.grid.about(EXPOSURES, piece)
            extras = {
                name: self.table(name, piece) for name in about["extras"] if name in ("proxies", "companions", "z")
            }
            chosen[piece] = Piece(self.table(EXPOSURES, piece), about, extras)
        return Finder(chosen, self.context)

    def _keep(self, kind: str, make: Callable[[], pd.DataFrame]) -> pd.DataFrame:
        """A table of variants that all of the folder's runs share."""
        name = self.store.settings["random"]
        self.store.once(self.disk.path(kind, name), lambda: Piece(make(), {}))
        return self.disk.table(kind, name)

    @cached_property
    def _exposures(self) -> pd.DataFrame:
        entries = pd.DataFrame(self.grid.exposure_entries).reindex(columns=["error", "reason"])
        return entries.astype(object).assign(name=[trait.name for trait in self.grid.exposures])

    @cached_property
    def _by_identity(self) -> dict[tuple[Any, ...], list[int]]:
        exposures: dict[tuple[Any, ...], list[int]] = {}
        for number, entry in enumerate(self.grid.exposure_entries):
            for identity in entry["identities"]:
                exposures.setdefault(tuple(identity), []).append(number)
        return exposures

    def describe(self, pairs: np.ndarray) -> pd.DataFrame:
        outcomes, exposures = np.divmod(pairs, len(self.grid.exposures))
        own = self._exposures.take(exposures)
        error, (scale, status) = own["error"].to_numpy(copy=True), np.full((2, len(pairs)), None)
        for segment in self.grid.segments(pairs):
            entry, rows = segment.entry, segment.pairs
            error[rows] = np.where(pd.isna(error[rows]), entry["error"], error[rows])
            scale[rows] = entry["scales"][0] if len(set(entry["scales"])) == 1 else None
            for piece, place, variant_set, text in entry.get("troubles", ()):
                if variant_set == 0:
                    error[rows[exposures[rows] == self.grid.exposure_at(piece, place)]] = text
            same = [number for identity in entry["identities"] for number in self._by_identity.get(tuple(identity), ())]
            status[rows[np.isin(exposures[rows], same)]] = Status.SAME_STUDY.label
        failed, reason = pd.notna(error), own["reason"].to_numpy(copy=True)
        reason[pd.notna(status)] = None
        status[failed], reason[failed] = Status.INPUT_ERROR.label, [self._shareable(text) for text in error[failed]]
        names = np.array([self.grid.outcomes[outcome].name for outcome in range(outcomes[0], outcomes[-1] + 1)], object)
        columns = {"exposure": own["name"].to_numpy(), "outcome": names[outcomes - outcomes[0]]}
        return pd.DataFrame(columns | {"outcome_scale": scale, "status": status, "reason": reason}, dtype="str")

    @cached_property
    def _shareable(self) -> Callable[[str], str]:
        parents = parents_of(list(self.store.settings["file_states"]))
        return functools.cache(lambda text: without_folders(text, parents))

    def rows(self, pairs: np.ndarray) -> np.ndarray:
        total = np.zeros(len(pairs), dtype=np.int64)
        for place, each in enumerate(self.settings.sets):
            sizes, dense = self.grid.spans(pairs, place)[1], each["ld"] and not self._shares_ld(each["name"])
            total += sizes**2 if dense else REGION_COST * sizes if each["region"] else sizes
        return total

    def _shares_ld(self, variant_set: str) -> bool:
        needs = [model.needs for models in self.analysis.tiers.values() for model in models.values()]
        return all(each.ld == "shared" for each in needs if each.variant_set == variant_set)

    def _ld(self, variant_set: int, exposure: int) -> np.ndarray:
        """A region's would be too large to store, and is made from the panel."""
        grid, panel = self.grid, self.context.panel
        if (stored := grid.ld(exposure, variant_set)) is not None:
            return stored
        assert panel is not None
        variants = grid.variants.take(grid.kept[ranges(*grid.spans(np.array([exposure]), variant_set))])
        return signed_ld(completed(variants, "", ()), panel, self.settings.palindromes, "drop")[0]

    def inputs(self, pairs: np.ndarray, described: pd.DataFrame, needs: Sequence[Needs]) -> Inputs:
        labels = pair_labels(described.assign(exposure="exposure") if self.settings.joint else described)
        usable = described["status"].isna().to_numpy()
        batches = GridBatches(self.grid, pairs, usable, labels, self.analysis.kind, self.analysis.layout)
        inputs = Inputs({})
        for place, name in wanted_sets(self.plan.sets, needs).items():
            inputs.sets[name] = batches.variants(place)
            inputs.sets[name].selection = selection_of(self.analysis.source, place)
            if self.settings.sets[place]["ld"]:
                assert self.context.panel is not None
                link = batches.with_shared_ld if self._shares_ld(name) else batches.with_ld
                ld = functools.partial(self._ld, place)
                inputs.linked[name] = link(inputs.sets[name], place, ld, self.context.panel.people)
        for kind in {each.background for each in needs} & set(self.settings.backgrounds):
            assert kind is not None and self.context.random is not None  # noqa: PT018
            inputs.backgrounds[kind] = batches.background(self.context.random, kind)
        return inputs

    def earlier_numbers(self, run: Run, pairs: np.ndarray) -> np.ndarray:
        if run.settings["id"] not in self._earlier:
            theirs = Grid(GridPlan(**run.settings["grid"]), self.disk)
            stale = set(self.store.settings["stale"][run.settings["id"]])
            places = [
                np.array([numbers.get(trait, -1) for trait in ours])
                for ours, own in ((self.grid.exposures, theirs.exposures), (self.grid.outcomes, theirs.outcomes))
                for numbers in [{trait: number for number, trait in enumerate(own) if trait.token not in stale}]
            ]
            self._earlier[run.settings["id"]] = places[0], places[1], len(theirs.exposures)
        exposure_places, outcome_places, count = self._earlier[run.settings["id"]]
        outcomes, exposures = np.divmod(pairs, len(self.grid.exposures))
        outcomes, exposures = outcome_places[outcomes], exposure_places[exposures]
        return np.where((outcomes < 0) | (exposures < 0), -1, outcomes * count + exposures)

    def summary(self, answered: np.ndarray) -> dict[str, Any]:
        grid, records = self.grid, dict[str, list[dict[str, Any]]]()
        pieces = [(EXPOSURES, piece, tokens) for piece, tokens in self.plan.exposure_pieces.items()]
        pieces += [(OUTCOMES, piece, contents["units"]) for piece, contents in self.plan.look_ups.items()]
        for kind, piece, tokens in pieces:
            for token, own in zip(tokens, grid.about(kind, piece)["inputs"], strict=True):
                for kept, record in zip(records.setdefault(token, own), own, strict=False) if token else ():
                    kept["error"] = kept["error"] or record["error"]
                    kept["notes"] = list(dict.fromkeys(kept["notes"] + record["notes"]))
        inputs = [record for token in self.plan.exposures + self.plan.outcomes for record in records[token]]
        selections = {record["file"]: record for record in inputs if record["role"] == "selection"}
        inputs = [record for record in inputs if record["role"] != "selection"] + list(selections.values())
        rows, dropped = grid.dropped_counts()
        outcomes, exposures = (np.unique(each).tolist() for each in np.divmod(answered, len(grid.exposures)))
        tokens = [
            *(grid.exposures[each].token for each in exposures),
            *(grid.outcomes[each].token for each in outcomes),
        ]
        return {
            "instrument_rows": rows,
            "dropped": dict(sorted(dropped.items(), key=lambda item: (-item[1], item[0]))),
            "inputs": inputs + self._panel_records(),
            "answered": list(dict.fromkeys(tokens)),
        }
