"""What a method returns: tensors shaped like the batch, and the one results table."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchmr.data.batch import Batch
from torchmr.data.declarations import Shows
from torchmr.data.status import Status
from torchmr.data.summary import Notes, Remarks, as_html, as_text

Term = str | tuple[str, str, str]  # a name, or (name, exposure, outcome) where the traits differ by row

STANDARD = ("estimate", "se", "ci_low", "ci_high", "pvalue", "neg_log10_p", "status")
STATUS_NAMES = tuple(status.label for status in Status)


class PerVariant(NamedTuple):
    """Values for the variants that were used, without padding."""

    pair: Tensor  # flat position in the batch
    slot: Tensor  # place in that pair
    values: dict[str, Tensor]


@dataclass(frozen=True, repr=False, eq=False)
class Result:
    """One method's answers for a batch.

    The main term's columns are attributes: `estimate`, `se`, `ci_low`, `ci_high`, `pvalue`, `neg_log10_p`,
    `status` and the method's own. `result["name"]` gives another term in the same form. Further per-pair and
    per-variant tensors are attributes too; `dir(result)` lists them all.
    """

    method: str
    data: Batch
    n_snps: Tensor
    n_dropped: Tensor
    terms: dict[Term, dict[str, Tensor]]  # the main term first
    details: dict[str, Tensor] = field(default_factory=dict)
    per_variant: PerVariant | None = None
    shows: Shows = field(default_factory=Shows)
    settings: Mapping[str, Any] = field(default_factory=dict)
    notes: Notes | None = None
    chains: Mapping[int, dict[str, Tensor]] = field(default_factory=dict)  # posterior draws, by flat position

    def __getattr__(self, name: str) -> Tensor:
        if not name.startswith("_") and "terms" in self.__dict__:
            for source in (next(iter(self.terms.values())), self.details):
                if name in source:
                    return source[name]
            if self.per_variant is not None and name in self.per_variant.values:
                return self._padded(self.per_variant, name)
        raise AttributeError(f"This result has no {name!r}. dir(result) lists what it has.")

    def __dir__(self) -> list[str]:
        per_variant = self.per_variant.values if self.per_variant else {}
        return [*super().__dir__(), *next(iter(self.terms.values())), *self.details, *per_variant]

    def __getitem__(self, term: Term) -> "Result":
        if term not in self.terms:
            raise KeyError(f"{self.method} has no term {term!r}. Its terms are: {', '.join(map(repr, self.terms))}.")
        return replace(self, terms={term: self.terms[term]}, details={}, per_variant=None, notes=None)

    def _padded(self, variants: PerVariant, name: str) -> Tensor:
        values, width = variants.values[name], self.data.lengths["snp"]
        shape = (self.data.batch_shape.numel(), width, *values.shape[1:])
        padded = values.new_full(shape, math.nan if values.is_floating_point() else 0)
        return padded.index_put((variants.pair, variants.slot), values).view((*self.data.batch_shape, *shape[1:]))

    @property
    def remarks(self) -> Remarks:
        return Remarks(self.shows, self.notes)

    def to_frame(self) -> pd.DataFrame:
        """The results table: a row for each pair and term."""
        return results_table({self.method: self})

    def _frame(self, label: str) -> pd.DataFrame:
        shape, terms = self.data.batch_shape, list(self.terms.values())
        pairs = shape.numel()
        rows = np.arange(pairs).repeat(len(terms)) if len(terms) > 1 else None
        table: dict[str, Any] = {side: self.data.pair_names(side, rows) for side in ("exposure", "outcome")}
        keys, places = list(self.terms), np.tile(np.arange(len(terms)), pairs)
        problem = {}
        if isinstance(keys[0], tuple):
            problem["problem"] = self.data.problem_names(rows)
            keys, *sides = map(list, zip(*keys, strict=True))
            table = {side: pd.Index(names).take(places) for side, names in zip(table, sides, strict=True)}
            if self.data.is_named("outcome") and not self.data.is_named("exposure"):  # several outcomes in turn
                table["outcome"] = table["outcome"].where(table["outcome"] != "outcome", problem["problem"])
        table["method"] = pd.Index([label]).take(np.zeros(pairs * len(terms), dtype=np.intp))
        table["term"] = pd.Index(keys).take(places)
        table["n_snps"] = _array(self.n_snps).repeat(len(terms))
        words = {"status": STATUS_NAMES, **self.shows.codes}
        for name in dict.fromkeys([*STANDARD, *(name for columns in terms for name in columns)]):
            absent = np.broadcast_to(-1 if name in words else np.nan, pairs)
            values = [_array(columns[name]) if name in columns else absent for columns in terms]
            flat = np.stack(values, axis=1).ravel()
            table[name] = pd.Index(words[name]).take(flat, fill_value=np.nan) if name in words else flat
            if name in self.shows.variants:
                table[name] = self._variant_names(np.arange(pairs).repeat(len(terms)), flat)
            if name == "status":
                table["n_dropped"] = _array(self.n_dropped).repeat(len(terms))
                table |= problem
        return pd.DataFrame(table, copy=False)

    def _variant_names(self, pairs: np.ndarray, slots: np.ndarray) -> pd.Series:
        known, names = slots >= 0, pd.Series(np.nan, range(len(slots)), "str")
        if known.any():
            rows = self.data.variant_frame(pairs[known], slots[known].astype(np.int64), {})
            names[known] = rows["snp"].astype(str).to_numpy()
        return names

    def to_variant_frame(self) -> pd.DataFrame:
        """The per-variant output, with a row for each variant used."""
        if self.per_variant is None:
            raise ValueError(f"{self.method} has no per-variant output.")
        pair, slot = _array(self.per_variant.pair), _array(self.per_variant.slot)
        order, values = np.lexsort((slot, pair)), dict[str, np.ndarray]()
        for name, tensor in self.per_variant.values.items():
            rows = tensor.detach().cpu().numpy()[order]
            values |= {name: rows} if rows.ndim == 1 else {f"{name}_{i + 1}": v for i, v in enumerate(rows.T)}
        return self.data.variant_frame(pair[order], slot[order], values)

    def summary(self, max_pairs: int | None = 10) -> str:
        """The results as text to read, for the first `max_pairs` pairs."""
        return self._render(as_text, max_pairs)

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        return self._render(as_html, 10)

    def _render(self, form: Callable[..., str], max_pairs: int | None) -> str:
        return render({self.method: self}, form, max_pairs)


def results_table(results: Mapping[str, Result]) -> pd.DataFrame:
    """One table of several methods' results for the same data, in which each pair's rows are together."""
    return table_and_pairs(results)[0]


def render(results: Mapping[str, Result], form: Callable[..., str] = as_text, max_pairs: int | None = None) -> str:
    return form(*table_and_pairs(results), {label: result.remarks for label, result in results.items()}, max_pairs)


def table_and_pairs(results: Mapping[str, Result]) -> tuple[pd.DataFrame, np.ndarray]:
    """The table, and each row's pair."""
    frames = [result._frame(label) for label, result in results.items()]
    pairs, terms = next(iter(results.values())).n_snps.numel(), [len(result.terms) for result in results.values()]
    table = _interleaved(frames, pairs, terms) if len(frames) > 1 else frames[0]
    kept = np.ones((pairs, sum(terms)), dtype=bool)
    for place, (result, term) in enumerate((each, term) for each in results.values() for term in each.terms):
        if term in result.shows.optional_terms:
            kept[:, place] = ~np.isnan(_array(result.terms[term][result.shows.answer]))
    order, leads = np.arange(kept.size).reshape(kept.shape), next(iter(results.values())).details.get("leads")
    if leads is not None:  # where the first method's assumptions are in doubt, its rows go last
        order = np.where(_array(leads)[:, None], order, np.roll(order, -terms[0], axis=1))
    if leads is not None or not kept.all():
        table = table.take(order[kept.ravel()[order]]).reset_index(drop=True)
    table.attrs["settings"] = {label: dict(result.settings) for label, result in results.items()}
    return table, kept.nonzero()[0]


def _interleaved(frames: list[pd.DataFrame], pairs: int, terms: list[int]) -> pd.DataFrame:
    """Each pair's rows together. Numbers go straight to their places, instead of being joined and then reordered."""
    edges = np.cumsum([0, *terms]).tolist()
    others = {name for frame in frames for name, kind in frame.dtypes.items() if kind != np.float64}
    rows = np.hstack(
        [pairs * edge + np.arange(pairs * n).reshape(pairs, n) for edge, n in zip(edges, terms, strict=False)]
    )
    rest = pd.concat([frame[[name for name in frame if name in others]] for frame in frames], ignore_index=True)
    columns: dict[Any, Any] = {}
    for name in dict.fromkeys(name for frame in frames for name in frame):
        if name in others:
            columns[name] = rest[name].array.take(rows.ravel())
            continue
        values = np.empty((pairs, edges[-1]))
        for frame, edge, n in zip(frames, edges, terms, strict=False):
            values[:, edge : edge + n] = frame[name].to_numpy().reshape(pairs, n) if name in frame else np.nan
        columns[name] = values.ravel()
    return pd.DataFrame(columns, copy=False)


def answered(table: pd.DataFrame) -> pd.Series:
    """The rows of a results table that hold an answer, even a doubtful one."""
    return (table["status"] == Status.OK.label) | table["estimate"].notna()


def leading(table: pd.DataFrame, pairs: Any) -> pd.Series:
    """The rows of the method and term that come first for their pair."""
    first = table[["method", "term"]].groupby(pairs, observed=True).transform("first")
    return (table["method"] == first["method"]) & (table["term"] == first["term"])


def on_outcome(table: pd.DataFrame, pairs: Any) -> pd.Series:
    """The rows about a problem's last trait, as its first row is. A network also has rows among its exposures."""
    return table["outcome"] == table["outcome"].groupby(pairs).transform("first")


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().to("cpu", torch.float64 if tensor.is_floating_point() else None).numpy().ravel()
