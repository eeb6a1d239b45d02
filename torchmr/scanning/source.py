"""Where a run's data come from. Pairs are numbered, and a source makes the batches of any of them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from torchmr.data.declarations import Needs
from torchmr.data.inputs import Inputs
from torchmr.data.labels import Labels
from torchmr.scanning.analysis import Analysis
from torchmr.scanning.runs import Run
from torchmr.scanning.store import Store


class Source:
    """Its `preparations` come first, and the pairs can be counted after them. Its `readings` can be shared out."""

    preparations, readings = 1, 0
    early_readings: Sequence[int] = ()  # those on which the count of pairs depends too

    def __init__(self, store: Store, analysis: Analysis) -> None:
        self.store, self.analysis = store, analysis

    def __len__(self) -> int:
        raise NotImplementedError

    @property
    def pairs_per_part(self) -> int:
        """How many pairs in a row have their data stored together."""
        raise NotImplementedError

    def prepare(self, index: int, wait: bool = False) -> object:
        raise NotImplementedError

    def read(self, index: int) -> object:
        raise NotImplementedError

    def readings_for(self, pairs: np.ndarray) -> list[int]:
        return []

    def describe(self, pairs: np.ndarray) -> pd.DataFrame:
        """Each pair's `exposure`, `outcome` and `outcome_scale`, and any `status` and `reason` that rule it out."""
        raise NotImplementedError

    def rows(self, pairs: np.ndarray) -> np.ndarray:
        """How many numbers each pair's variants, and any LD of theirs, take."""
        raise NotImplementedError

    def inputs(self, pairs: np.ndarray, described: pd.DataFrame, needs: Sequence[Needs]) -> Inputs:
        """The batches of ascending pairs, in which those that are ruled out have no variants."""
        raise NotImplementedError

    def earlier_numbers(self, run: Run, pairs: np.ndarray) -> np.ndarray:
        """The pairs' numbers in a run that this one builds on, or -1."""
        return np.full(len(pairs), -1)

    def summary(self, answered: np.ndarray) -> dict[str, Any]:
        """The `inputs`, `instrument_rows` and `dropped`, given the pairs that have an answer."""
        raise NotImplementedError


def pair_labels(described: pd.DataFrame) -> dict[str, Labels]:
    return {side: coded(described[side]) for side in ("exposure", "outcome")}


def coded(values: Any) -> Labels:
    codes, names = pd.factorize(values)
    return Labels(codes, pd.Index(names, dtype="str"))


def wanted_sets(names: Sequence[str], needs: Sequence[Needs]) -> Mapping[int, str]:
    """The main variant set, and the others that some methods take, by their place."""
    wanted = {each.variant_set for each in needs}
    return {place: name for place, name in enumerate(names) if place == 0 or name in wanted}
