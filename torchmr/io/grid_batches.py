"""The batches of some of a grid's pairs, straight from its pieces."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch

from torchmr.data.batch import Batch
from torchmr.data.columns import SCALES, VARIANT_LABELS
from torchmr.data.instruments import pair_scales, shared_scales
from torchmr.data.labels import Labels
from torchmr.data.ragged import Rows, VariantRows
from torchmr.data.shared_ld import SharedLD
from torchmr.data.table import canonical
from torchmr.data.traits import Traits
from torchmr.io.grid import Grid, ranges
from torchmr.io.relations import build

NUMBERS = ("beta", "se", "eaf", "n")


class GridBatches:
    """For ascending pairs, of which only the `usable` get variants."""

    def __init__(
        self,
        grid: Grid,
        pairs: np.ndarray,
        usable: np.ndarray,
        labels: dict[str, Labels],
        kind: type[Batch],
        relations: Mapping[str, Any],
    ) -> None:
        self.grid, self.pairs, self.usable, self.labels, self.kind = grid, pairs, usable, labels, kind
        outcome = grid.outcome_entry(int(pairs[0]) // len(grid.exposures))
        self.studies, self.outcomes = [canonical(name) for name in grid.studies(outcome)], len(outcome["studies"])
        self.relations = {**relations, "traits": grid.studies(outcome)} if kind is Traits else relations
        self.used: dict[int, np.ndarray] = {}  # by variant set, which of the kept variants each pair uses

    def variants(self, variant_set: int) -> Batch:
        grid, pairs = self.grid, self.pairs
        starts, sizes = grid.spans(pairs, variant_set)
        sizes = np.where(self.usable, sizes, 0)
        firsts, used = sizes.cumsum() - sizes, np.zeros(sizes.sum(), dtype=bool)
        numbers = {f"{name}_{study}": np.empty(len(used)) for study in self.studies[1:] for name in NUMBERS}
        scales = np.full((len(pairs), len(self.studies)), None)
        scales[:, : -self.outcomes] = grid.exposure_scales[pairs % len(grid.exposures)]
        places = np.flatnonzero(self.usable)
        for segment in grid.segments(pairs[places], variant_set):
            own = places[segment.pairs]
            rows, scales[own, -self.outcomes :] = ranges(firsts[own], sizes[own]), segment.entry["scales"]
            used[rows] = grid.dropped(segment).codes < 0
            for number, study in enumerate(self.studies[1:]):
                for name, values in grid.looked_up(segment, number, NUMBERS).items():
                    numbers[f"{name}_{study}"][rows] = values
            overlap = {name: values.repeat(sizes[own]) for name, values in grid.overlap(pairs[places], segment).items()}
            for name, values in (overlap | grid.recorded_in_look_up(segment)).items():
                if canonical(name) not in numbers:
                    numbers[canonical(name)] = np.full(len(used), np.nan)
                numbers[canonical(name)][rows] = values

        self.used[variant_set], chosen = used, grid.kept[ranges(starts, sizes)[used]]
        numbers = {name: values[used] for name, values in numbers.items()}
        numbers |= {f"{name}_{self.studies[0]}": grid.variants[name].to_numpy()[chosen] for name in NUMBERS}
        numbers |= grid.recorded(chosen)
        numbers["pos"] = grid.variants["pos"].array.take(chosen).to_numpy(float, na_value=np.nan)
        labels = dict(self.labels)
        for name in VARIANT_LABELS:
            texts: Any = grid.variants[name].array
            labels[name] = Labels(texts.codes[chosen].astype(np.int64), texts.categories)
        counts = np.diff(np.append(0, used.cumsum())[np.append(firsts, len(used))])
        listed = np.where(self.usable, grid.spans(pairs, variant_set, kept=False)[1], 0)
        known = pd.Index(SCALES)
        by_study = {
            name: Labels(known.get_indexer(pd.Index(own)), known)
            for name, own in zip(self.studies, scales.T, strict=True)
        }
        per_pair = Rows(torch.from_numpy(counts), torch.from_numpy(listed - counts))
        labels |= pair_scales(by_study, self.outcomes)
        return build(self.kind, self.relations, VariantRows(per_pair, numbers, labels, shared_scales(by_study)))

    def with_ld(self, batch: Batch, variant_set: int, ld: Callable[[int], np.ndarray], panel_size: int) -> Batch:
        """A copy of one of the `variants` batches with its LD. `ld` gives an exposure's, for all its kept variants."""
        width, used = batch.lengths["snp"], self._places(variant_set)
        matrices, exposures = np.zeros((len(self.pairs), width, width)), self.pairs % len(self.grid.exposures)
        for exposure in np.unique(exposures[self.usable]).tolist():
            whole = ld(exposure)
            for place in np.flatnonzero(self.usable & (exposures == exposure)):
                own = used[place]
                matrices[place, : len(own), : len(own)] = whole[np.ix_(own, own)]
        people = torch.tensor(float(panel_size), dtype=torch.float64, device="cpu")
        return batch.with_column("ld", torch.from_numpy(matrices)).with_column("panel_size", people)

    def with_shared_ld(self, batch: Batch, variant_set: int, ld: Callable[[int], np.ndarray], panel_size: int) -> Batch:
        """The same, but each matrix is made only when a fit asks for it."""
        places = np.zeros((len(self.pairs), batch.lengths["snp"]), dtype=np.int64)
        for row, own in enumerate(self._places(variant_set)):
            places[row, : len(own)] = own
        matrix = functools.lru_cache(maxsize=1)(lambda exposure: torch.from_numpy(ld(exposure)))
        owner = torch.from_numpy(self.pairs % len(self.grid.exposures))
        return batch.with_shared_ld(SharedLD(matrix, owner, torch.from_numpy(places), panel_size))

    def _places(self, variant_set: int) -> list[np.ndarray]:
        """For each pair, the places of the variants that it uses among its exposure's kept ones."""
        sizes = np.where(self.usable, self.grid.spans(self.pairs, variant_set)[1], 0)
        return [np.flatnonzero(own) for own in np.split(self.used[variant_set], sizes.cumsum()[:-1])]

    def background(self, random: pd.DataFrame, kind: str) -> Batch:
        found = [self.grid.background(pair, random, kind) for pair in self.pairs.tolist()]
        sizes = torch.tensor([len(rows) for rows, _ in found], device="cpu")
        numbers = {canonical(name): np.concatenate([own[name] for _, own in found]) for name in found[0][1]}
        return build(self.kind, self.relations, VariantRows(Rows(sizes, torch.zeros_like(sizes)), numbers, self.labels))
