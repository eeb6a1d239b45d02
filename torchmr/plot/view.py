"""One pair's rows, variants and per-variant output as tables, from whatever holds them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from torchmr.data.batch import Batch
from torchmr.data.block import usable
from torchmr.data.declarations import REGION, Shows
from torchmr.data.pairs import Pairs
from torchmr.data.result import Result, table_and_pairs
from torchmr.io.folder import ResultsFolder
from torchmr.methods.registry import METHODS, labelled_class
from torchmr.plot.style import text

Pair = int | tuple[str, str] | None


@dataclass
class View:
    table: pd.DataFrame
    instruments: pd.DataFrame | None = None  # those that were used
    variants: dict[str, pd.DataFrame] = field(default_factory=dict)  # by method, in the instruments' order
    linked: bool = False  # whether the variants are in LD
    place: int = 0
    shown: dict[str, Shows] = field(default_factory=dict)  # by method, for results that are at hand

    @classmethod
    def of(cls, source: "Source", pair: Pair = None, data: Batch | None = None) -> "View":
        if isinstance(source, View):
            return source
        table, pairs = rows_of(source)
        place = _place(table, pairs, pair)
        table = table[pairs == place].reset_index(drop=True)
        if isinstance(source, ResultsFolder):
            return cls.stored(source, table)
        variants, shown = {}, {}
        for label, result in ({} if isinstance(source, pd.DataFrame) else by_label(source)).items():
            data, shown[label] = result.data, result.shows
            if result.per_variant is not None:
                variants[label] = result.to_variant_frame()[np.sort(result.per_variant.pair.cpu().numpy()) == place]
        if not isinstance(data, Batch):
            return cls(table, place=place)
        if isinstance(source, pd.DataFrame):  # which may have been filtered or sorted
            own = (
                data.problem_names()
                if "problem" in table
                else pd.MultiIndex.from_arrays([data.pair_names(side) for side in ("exposure", "outcome")])
            )
            place = own.get_indexer(_keys(table)[:1])[0]
            if place < 0:
                raise ValueError("The table's pair is not in the data. Give the data that it was fitted to.")
        own_data = data[tuple(map(int, np.unravel_index(place, data.batch_shape)))]
        frame = own_data.to_frame()
        used = np.logical_and.reduce([usable(frame[f"beta_{name}"], frame[f"se_{name}"]) for name in data.sources])
        if (
            isinstance(own_data, Pairs)
            and "lead_r2" not in frame
            and (ld := _matrix(data, own_data, place)) is not None
        ):
            z = np.where(used, (frame["beta_exposure"] / frame["se_exposure"]).abs(), -1)
            frame["lead_r2"] = ld[z.argmax()] ** 2 if len(z) else z
        return cls(table, frame[used].reset_index(drop=True), variants, data.has("ld"), place, shown)

    @classmethod
    def of_region(cls, source: "Source", pair: Pair = None, data: Batch | None = None) -> "View":
        """With all the variants of the region, where a folder holds instruments too."""
        view = cls.of(source, pair, data)
        if isinstance(source, ResultsFolder):
            for place, name in enumerate(source.variant_sets):
                if name.startswith(REGION):
                    return cls.stored(source, view.table, place)
        return view

    @classmethod
    def stored(cls, folder: ResultsFolder, table: pd.DataFrame, variant_set: int = 0) -> "View":
        pairs = [int(table["pair"].iloc[0])]
        instruments, variants = folder.instruments_of(pairs, variant_set), folder.variants_of(pairs)
        own = {str(label): rows for label, rows in variants.groupby("method")} if len(variants) else {}
        return cls(
            table, instruments[instruments["dropped"].isna()].reset_index(drop=True), own, folder.has_ld(variant_set)
        )

    def shows(self, label: str) -> Shows:
        method = labelled_class(label)
        return self.shown.get(label, Shows() if method is None else method.shows)

    @property
    def main(self) -> pd.DataFrame:
        """Each method's main term."""
        return self.table[self.table["term"] == self.table.groupby("method")["term"].transform("first")]

    def name(self, side: str) -> str:
        """A trait's name to print. Data without names have numbers."""
        name = self.table[side].iloc[0]
        return text(name, 30) if isinstance(name, str) else side

    def title(self, what: str) -> str:
        if "problem" in self.table or self.name("exposure") == "exposure":
            return what
        return f"{what}\n{self.name('exposure')} → {self.name('outcome')}"

    def rows(self, picture: Any) -> pd.DataFrame:
        """By term, the rows of the last method that declares a picture, given by its name or its function."""
        labels = [label for label in self.table["method"].unique() if _declares(self.shows(label), picture)]
        if not labels:
            wanted = " or ".join(name for name, method in METHODS.items() if _declares(method.shows, picture))
            raise ValueError(
                f"This picture needs a result of {wanted}, not of {', '.join(self.table['method'].unique())}."
            )
        rows = self.table[self.table["method"] == labels[-1]]
        if rows[self.shows(labels[-1]).answer].isna().all():
            raise ValueError(f"{labels[-1]} has no estimate to draw: its status is {rows['status'].iloc[0]}.")
        return rows.set_index("term", drop=False)

    def used_by(self, picture: Any) -> "View":
        """With only the variants that a picture's method used, which for correlated ones may be a subset."""
        own, instruments = self.per_variant(picture), self.pairs()
        if len(own) == len(instruments):
            return self
        names = instruments.get("snp", instruments.index)
        return replace(self, instruments=instruments[names.isin(own["snp"])].reset_index(drop=True))

    def per_variant(self, picture: Any) -> pd.DataFrame:
        label = self.rows(picture)["method"].iloc[0]
        if label not in self.variants:
            raise ValueError(f"This picture needs per-variant output. Give it a result of {label} without brief=True.")
        return self.variants[label].reset_index(drop=True)

    def batch(self) -> Pairs:
        """The pair's variants, with any sample sizes."""
        names = ["beta_exposure", "se_exposure", "beta_outcome", "se_outcome", "n_exposure", "n_outcome"]
        columns: dict[str, Any] = {name: self.pairs()[name].to_numpy(float) for name in names if name in self.pairs()}
        return Pairs(**columns)

    def pairs(self) -> pd.DataFrame:
        if (
            self.instruments is None
            or "beta_exposure" not in self.instruments
            or "beta_outcome" not in self.instruments
        ):
            raise ValueError(
                "This picture needs one exposure's and one outcome's effects. With a table, pass data=pairs."
            )
        if self.instruments.empty:
            raise ValueError("The pair has no variants to draw.")
        return self.instruments

    def oriented(self, turn: bool = True) -> tuple[np.ndarray, ...]:
        """x, y, sx and sy, for the alleles that raise the exposure."""
        x, y, sx, sy = (
            self.pairs()[f"{kind}_{side}"].to_numpy() for kind in ("beta", "se") for side in ("exposure", "outcome")
        )
        sign = np.where((x < 0) & turn, -1, 1)
        return x * sign, y * sign, sx, sy

    def variant_names(self) -> list[str]:
        names = self.pairs().get("snp", self.pairs().index)
        return [text(name, 22) if isinstance(name, str) else f"variant {name}" for name in names]


Source = Result | Sequence[Result] | Mapping[str, Result] | pd.DataFrame | ResultsFolder | View


def _matrix(data: Batch, pair: Pairs, place: int) -> np.ndarray | None:
    """One pair's LD, among the variants of its table."""
    if not (data.has("ld") or data.shared_ld):
        return None
    shared = data.sharing_ld().shared_ld
    assert shared is not None
    columns = pair.block(()).columns
    rows = np.flatnonzero(columns["mask"].cpu()) if "mask" in columns else np.arange(pair.lengths["snp"])
    rows = rows if shared.places is None else shared.places[place].cpu().numpy()[rows]
    return shared.matrix(int(shared.owner[place])).detach().cpu().numpy()[np.ix_(rows, rows)]


def _declares(shows: Shows, picture: Any) -> bool:
    return any(each.draw == picture for each in shows.pictures)


def by_label(source: Any) -> dict[str, Result]:
    if isinstance(source, Mapping):
        results = dict(source)
    else:
        listed = list(source) if isinstance(source, list | tuple) else [source]
        names = [getattr(each, "method", "") for each in listed]
        results = {f"{name}({i + 1})" if names.count(name) > 1 else name: listed[i] for i, name in enumerate(names)}
    if not results or not all(isinstance(each, Result) for each in results.values()):
        raise TypeError("A picture takes a result, several results, a results table or mr.open_results(folder).")
    first, *others = (each.data for each in results.values())
    if not all(other is first or _same_effects(first, other) for other in others):
        raise ValueError("Results that are drawn together must be of the same data.")
    return results


def _same_effects(first: Batch, second: Batch) -> bool:
    ours, theirs = (
        [v.nan_to_num() for k, v in each.block(()).columns.items() if each.COLUMNS[k].role == "effect"]
        for each in (first, second)
    )
    return len(ours) == len(theirs) and all(a.cpu().equal(b.cpu()) for a, b in zip(ours, theirs, strict=True))


def rows_of(source: Any) -> tuple[pd.DataFrame, np.ndarray]:
    """The whole results table, and each row's pair."""
    table = source.results() if isinstance(source, ResultsFolder) else source
    if not isinstance(table, pd.DataFrame):
        return table_and_pairs(by_label(source))
    if missing := {"exposure", "outcome", "method", "term", "estimate"} - set(table):
        raise ValueError(f"This is not a results table: it has no {', '.join(sorted(missing))}.")
    return table, table["pair"].to_numpy() if isinstance(source, ResultsFolder) else _keys(table).factorize()[0]


def _keys(table: pd.DataFrame) -> pd.Index:
    return (
        pd.Index(table["problem"]) if "problem" in table else pd.MultiIndex.from_frame(table[["exposure", "outcome"]])
    )


def _place(table: pd.DataFrame, pairs: np.ndarray, pair: Pair) -> int:
    if isinstance(pair, tuple):
        pairs = pairs[(table["exposure"] == pair[0]) & (table["outcome"] == pair[1])]
    found = np.unique(pairs if pair is None or isinstance(pair, tuple) else pairs[pairs == pair])
    if len(found) != 1:
        problem = f"There are {len(found):,} pairs" if len(found) else f"There is no pair {pair!r}"
        raise ValueError(f"{problem}. Choose one with pair=POSITION or pair=(exposure, outcome).")
    return int(found[0])
