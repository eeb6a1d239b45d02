"""Exposures by outcomes, held as each exposure's variants and each outcome's look-ups.

An *exposure piece* has the chosen variants of some exposures, in groups of one exposure and one variant set. A
*look-up piece* has some outcomes' records of the variants of some exposure pieces, and its `matches` say, for each
of those variants that was not dropped in choosing, which record it is, with which sign, or why there is none.
"""

import functools
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd

from torchmr.io.gwas.values import COLUMNS

EXPOSURES, OUTCOMES = "exposures", "outcomes"
PLACE = ("snp", "chrom", "pos", "effect_allele", "other_allele")
VALUES = ("beta", "se", "eaf", "neg_log10_p", "n")
PROXY = ("proxy_snp", "proxy_r2", "proxy_alleles")
RECORDED = ("selection_z", "selection_noise", "ld_score", "eaf_panel", "lead_r2")
Entry = dict[str, Any]  # one exposure or outcome, as a piece describes it


class Shelf(Protocol):
    """Where pieces are: on disk or in memory. `kind` is EXPOSURES or OUTCOMES for a piece's own table."""

    def about(self, kind: str, piece: str) -> dict[str, Any]: ...

    def table(self, kind: str, piece: str) -> pd.DataFrame: ...


@dataclass
class GridPlan:
    """Which pieces make up a grid. A *unit* is the files of one exposure or outcome, and is known by a token."""

    sets: list[str]
    exposures: list[str]  # tokens, in order
    outcomes: list[str]
    units: dict[str, list[dict[str, Any]]]  # each token's studies
    exposure_pieces: dict[str, list[str]]  # each piece's tokens
    look_ups: dict[str, dict[str, list[str]]]  # each piece's "units" and "exposure_pieces"
    expanding: list[str] = field(default_factory=list)  # the outcome units whose files have a column of traits

    def name_of(self, token: str) -> str:
        return " + ".join(study["name"] for study in self.units[token])


class Trait(NamedTuple):
    """An exposure or outcome of the grid."""

    token: str
    place: int  # among the traits of its unit
    name: str


class Segment(NamedTuple):
    """The rows of some pairs that come from one outcome of one look-up piece."""

    pairs: np.ndarray  # places among the pairs asked for
    piece: str
    entry: Entry
    matches: np.ndarray  # rows of the piece's matches, pair after pair


def oriented(values: Mapping[str, Any], sign: np.ndarray) -> dict[str, Any]:
    """A study's values for the exposure's effect allele. An effect that was not aligned must not look so."""
    factor = np.where(sign == 0, np.nan, sign)
    frequency = np.where(sign > 0, values["eaf"], 1 - values["eaf"]) * abs(factor)
    return {**values, "beta": values["beta"] * factor, "eaf": frequency}


def ranges(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The numbers of several runs, one after another."""
    return np.repeat(starts - sizes.cumsum() + sizes, sizes) + np.arange(sizes.sum())


class Grid:
    """Pair number = outcome × exposures + exposure."""

    def __init__(self, plan: GridPlan, shelf: Shelf) -> None:
        self.plan, self.name_of = plan, plan.name_of
        self.about = functools.lru_cache(maxsize=4096)(shelf.about)
        self.table = functools.lru_cache(maxsize=8)(shelf.table)

    def __len__(self) -> int:
        return len(self.exposures) * len(self.outcomes)

    @cached_property
    def _exposure_places(self) -> list[tuple[str, str, int]]:
        """Each exposure's token, its piece, and its place in that."""
        places: dict[str, list[tuple[str, str, int]]] = {}
        for piece, tokens in self.plan.exposure_pieces.items():
            for place, entry in enumerate(self.about(EXPOSURES, piece)["entries"]):
                places.setdefault(tokens[entry["unit"]], []).append((tokens[entry["unit"]], piece, place))
        return [each for token in self.plan.exposures for each in places[token]]

    def exposure_at(self, piece: str, place: int) -> int:
        """The number of a piece's exposure, or -1 if it is no longer in the grid."""
        return self._exposure_numbers.get((piece, place), -1)

    @cached_property
    def _exposure_numbers(self) -> dict[tuple[str, int], int]:
        return {(piece, place): number for number, (_, piece, place) in enumerate(self._exposure_places)}

    @cached_property
    def exposure_entries(self) -> list[Entry]:
        return [self.about(EXPOSURES, piece)["entries"][place] for _, piece, place in self._exposure_places]

    @cached_property
    def exposure_pieces(self) -> list[str]:
        """Each exposure's piece."""
        return [piece for _, piece, _ in self._exposure_places]

    @cached_property
    def exposures(self) -> list[Trait]:
        tokens = [token for token, *_ in self._exposure_places]
        return self._traits(tokens, [entry["name"] for entry in self.exposure_entries])

    @cached_property
    def look_ups(self) -> dict[str, list[str]]:
        """Each outcome unit's pieces."""
        pieces: dict[str, list[str]] = {}
        for piece, contents in self.plan.look_ups.items():
            for token in contents["units"]:
                pieces.setdefault(token, []).append(piece)
        return pieces

    @cached_property
    def outcomes(self) -> list[Trait]:
        tokens, names, expanding = [], [], set(self.plan.expanding)
        for token in self.plan.outcomes:
            own = [self.name_of(token)]
            if token in expanding:
                own = [entry["name"] for entry in self._outcome_entries(token, self.look_ups[token][0])]
            tokens += [token] * len(own)
            names += own
        return self._traits(tokens, names)

    def _traits(self, tokens: list[str], names: list[str]) -> list[Trait]:
        """Two files' traits of one name are told apart by their files'."""
        uses, seen, traits = Counter(names), Counter[str](), []
        for token, name in zip(tokens, names, strict=True):
            shared = uses[name] > 1 and name != self.name_of(token)
            traits.append(Trait(token, seen[token], f"{name} ({self.name_of(token)})" if shared else name))
            seen[token] += 1
        return traits

    def _outcome_entries(self, token: str, piece: str) -> list[Entry]:
        unit = self.plan.look_ups[piece]["units"].index(token)
        entries, unit_of = self.about(OUTCOMES, piece)["entries"], itemgetter("unit")
        return entries[bisect_left(entries, unit, key=unit_of) : bisect_right(entries, unit, key=unit_of)]

    def outcome_entry(self, outcome: int, piece: str | None = None) -> Entry:
        token, place, _ = self.outcomes[outcome]
        entries = self._outcome_entries(token, piece or self.look_ups[token][0])
        return entries[min(place, len(entries) - 1)]  # a file that could not be read has one entry, with its error

    @cached_property
    def _chosen(self) -> "_Chosen":
        return _Chosen(self)

    @property
    def variants(self) -> pd.DataFrame:
        """Every exposure's variants, with those that were dropped in choosing."""
        return self._chosen.table

    def spans(self, pairs: np.ndarray, variant_set: int, kept: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """The starts and sizes of the pairs' runs in `variants`, or among its `kept` rows."""
        chosen, exposures = self._chosen, pairs % len(self.exposures)
        edges = chosen.kept_edges if kept else chosen.edges
        groups = chosen.first_groups[exposures] + variant_set
        return edges[groups], edges[groups + 1] - edges[groups]

    @property
    def kept(self) -> np.ndarray:
        return self._chosen.kept

    def segments(self, pairs: np.ndarray, variant_set: int = 0) -> Iterator[Segment]:
        """For ascending pairs. An outcome that could not be read has no matches."""
        outcomes, exposures = np.divmod(pairs, len(self.exposures))
        starts, sizes = self.spans(pairs, variant_set)
        codes, names = self._piece_codes
        distinct, firsts = np.unique(outcomes, return_index=True)
        for outcome, own in zip(distinct.tolist(), np.split(np.arange(len(pairs)), firsts[1:]), strict=False):
            for piece in self.look_ups[self.outcomes[outcome].token]:
                inside = own[np.isin(names, self.plan.look_ups[piece]["exposure_pieces"])[codes[exposures[own]]]]
                if not len(inside):
                    continue
                entry, offsets = self.outcome_entry(outcome, piece), self.about(OUTCOMES, piece)["offsets"]
                shifts = np.array([offsets.get(name, 0) - self._chosen.kept_starts[name] for name in names])
                first = entry.get("first_match", 0) + starts[inside] + shifts[codes[exposures[inside]]]
                yield Segment(inside, piece, entry, ranges(first, 0 * first if entry["error"] else sizes[inside]))

    @cached_property
    def _piece_codes(self) -> tuple[np.ndarray, np.ndarray]:
        return pd.factorize(np.array(self.exposure_pieces, dtype=object))

    def looked_up(self, segment: Segment, study: int, columns: tuple[str, ...]) -> dict[str, Any]:
        """One of the other studies' values for a segment's rows, turned to the exposure's alleles."""
        records, matches = self.table(OUTCOMES, segment.piece), self.table("matches", segment.piece)
        rows, sign = (matches[f"{name}_{study}"].to_numpy()[segment.matches] for name in ("row", "sign"))
        values: dict[str, Any] = {}
        for name in columns:
            if name in records and records[name].dtype == float:
                values[name] = pd.api.extensions.take(records[name].to_numpy(), rows, allow_fill=True)
            elif name in records:
                values[name] = pd.api.extensions.take(records[name].array, rows, allow_fill=True)
        return oriented(values, sign)

    def overlap(self, pairs: np.ndarray, segment: Segment) -> dict[str, np.ndarray]:
        """What LD score regression found for each of a segment's pairs, in an instrument table's columns."""
        if "first_overlap" not in segment.entry:
            return {}
        exposures, starts = (
            pairs[segment.pairs] % len(self.exposures),
            self.about(OUTCOMES, segment.piece)["first_exposures"],
        )
        codes, names = self._piece_codes
        rows = np.array([starts.get(name, 0) for name in names])[codes[exposures]] + self._places_in_pieces[exposures]
        table = self.table("overlaps", segment.piece)
        return {str(name): values.to_numpy()[segment.entry["first_overlap"] + rows] for name, values in table.items()}

    @cached_property
    def _places_in_pieces(self) -> np.ndarray:
        return np.array([place for *_, place in self._exposure_places])

    def recorded(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """The `RECORDED` columns that some rows of `variants` have."""
        found = {name: self.variants[name].to_numpy(float)[rows] for name in RECORDED if name in self.variants}
        return {name: values for name, values in found.items() if not np.isnan(values).all()}

    def recorded_in_look_up(self, segment: Segment) -> dict[str, np.ndarray]:
        """For a region's rows, how much of its traits' strongest signals the pair's variants keep."""
        matches = self.table("matches", segment.piece)
        values = matches["lead_kept"].to_numpy()[segment.matches] if "lead_kept" in matches else np.empty(0)
        return {} if np.isnan(values).all() else {"lead_kept": values.astype(float)}

    def dropped(self, segment: Segment) -> pd.Categorical:
        reasons: Any = self.table("matches", segment.piece)["dropped"].array
        return reasons.take(segment.matches)

    def dropped_counts(self) -> tuple[int, Counter[str]]:
        """How many rows `instruments` has for all pairs, and how many are dropped for each reason."""
        every, counts, total = np.arange(len(self.exposures)), Counter[str](), 0
        for outcome in range(len(self.outcomes)):
            for segment in self.segments(outcome * len(every) + every):
                if not segment.entry["error"]:
                    own = self.variants["dropped"].array.take(ranges(*self.spans(segment.pairs, 0, kept=False)))
                    total += len(own)
                    for reasons in (own, self.dropped(segment)):
                        found = np.bincount(reasons.codes + 1, minlength=len(reasons.categories) + 1)[1:]
                        counts.update(dict(zip(reasons.categories, found.tolist(), strict=True)))
        return total, +counts

    def instruments(self, pairs: np.ndarray, variant_set: int = 0) -> pd.DataFrame:
        """The instrument table of ascending pairs, with their numbers and names."""
        segments = [segment for segment in self.segments(pairs, variant_set) if not segment.entry["error"]]
        if not segments:
            return pd.DataFrame(columns=["pair", "exposure", "outcome", *PLACE, "dropped"])
        table = pd.concat([self._frame(pairs, variant_set, segment) for segment in segments], ignore_index=True)
        table = table.sort_values("pair", kind="stable", ignore_index=True)
        return table.astype({name: "str" for name in table if table[name].dtype.kind == "O"})

    def _frame(self, pairs: np.ndarray, variant_set: int, segment: Segment) -> pd.DataFrame:
        starts, sizes = self.spans(pairs[segment.pairs], variant_set, kept=False)
        rows, numbers = self.variants.take(ranges(starts, sizes)), pairs[segment.pairs].repeat(sizes)
        outcomes, exposures = np.divmod(numbers, len(self.exposures))
        kept = rows["dropped"].isna().to_numpy()
        places = np.where(kept, kept.cumsum() - 1, -1)

        def spread(values: Any) -> Any:
            return pd.api.extensions.take(values, places, allow_fill=True)

        columns: dict[str, Any] = {"pair": numbers}
        columns["exposure"], columns["outcome"] = self._names[0][exposures], self._names[1][outcomes]
        columns |= {name: rows[name].array for name in PLACE}
        first, *others = self.studies(segment.entry)
        scales = [*self.exposure_scales[exposures].T, *(np.full(len(rows), s) for s in segment.entry["scales"])]
        columns |= {f"{name}_{first}": rows[name].to_numpy() for name in VALUES} | _scale(first, scales[0])
        for study, name in enumerate(others):
            values = self.looked_up(segment, study, VALUES + PROXY)
            columns |= {f"{key}_{name}": spread(cells) for key, cells in values.items()} | _scale(
                name, scales[study + 1]
            )
        columns |= self.recorded(ranges(starts, sizes))
        columns |= {name: spread(values) for name, values in self.recorded_in_look_up(segment).items()}
        columns |= {name: values.repeat(sizes) for name, values in self.overlap(pairs, segment).items()}
        earlier, matches = pd.Series(pd.array(rows["dropped"].array, "str")), self.table("matches", segment.piece)
        reasons = {"dropped": "dropped"} | {f"dropped_{name}": f"dropped_{study}" for study, name in enumerate(others)}
        for column, stored in reasons.items():
            if stored in matches:
                later = pd.array(spread(matches[stored].array.take(segment.matches)), "str")
                columns[column] = earlier.fillna(pd.Series(later))
        return pd.DataFrame(columns)

    @cached_property
    def _names(self) -> list[np.ndarray]:
        return [np.array([trait.name for trait in side], dtype=object) for side in (self.exposures, self.outcomes)]

    @cached_property
    def exposure_studies(self) -> list[str]:
        """The names of the exposure's columns: "exposure", or those of exposures that are fitted together."""
        return self.exposure_entries[0]["studies"]

    @cached_property
    def exposure_scales(self) -> np.ndarray:
        """[exposure, study]."""
        return np.array([entry["scales"] for entry in self.exposure_entries], dtype=object)

    def studies(self, outcome: Entry) -> list[str]:
        return [*self.exposure_studies, *outcome["studies"]]

    def ld(self, exposure: int, variant_set: int) -> np.ndarray | None:
        """The correlations of an exposure's kept variants, if they were computed."""
        start = self.exposure_entries[exposure]["ld"].get(self.plan.sets[variant_set])
        if start is None:
            return None
        size = int(self.spans(np.array([exposure]), variant_set)[1][0])
        flat = self.table("ld", self.exposure_pieces[exposure])["r"].to_numpy()
        return flat[start : start + size**2].reshape(size, size)

    def background(self, pair: int, random: pd.DataFrame, kind: str) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The rows of `random` that all of a pair's studies have, and their effects for its alleles."""
        outcome, exposure = divmod(pair, len(self.exposures))
        piece = self.look_ups[self.outcomes[outcome].token][0]
        sides = (self.exposure_pieces[exposure], self.exposure_entries[exposure]), (piece, self.outcome_entry(outcome))
        present = random["pruned"].to_numpy(copy=True) if kind == "pruned" else np.ones(len(random), dtype=bool)
        columns: dict[str, np.ndarray] = {}
        for own_piece, entry in sides:
            for study, name in enumerate(entry["studies"]):
                beta, se = np.full((2, len(random)), np.nan)
                if not entry["error"]:
                    rows = self.table("backgrounds", own_piece)[slice(*entry["background"][study])]
                    beta[rows["place"]], se[rows["place"]] = rows["beta"], rows["se"]
                present &= ~np.isnan(beta)
                columns |= {f"beta_{name}": beta, f"se_{name}": se}
        return np.flatnonzero(present), {name: values[present] for name, values in columns.items()}


class _Chosen:
    """The exposure pieces as one table, and where each group is in it."""

    def __init__(self, grid: Grid) -> None:
        tables, groups, first_group, self.kept_starts = [], [], {}, {}
        count = kept = 0
        for piece in grid.plan.exposure_pieces:
            tables.append(grid.table(EXPOSURES, piece))
            groups.append(tables[-1]["group"].to_numpy() + count)
            first_group[piece], self.kept_starts[piece] = count, kept
            count += len(grid.about(EXPOSURES, piece)["entries"]) * len(grid.plan.sets)
            kept += int(tables[-1]["dropped"].isna().sum())
        table = pd.concat([each.filter([*COLUMNS, "dropped", *RECORDED]) for each in tables], ignore_index=True)
        texts = [name for name in (*PLACE, "dropped") if name != "pos"]
        self.table = table.astype(dict.fromkeys(texts, "str")).astype(
            dict.fromkeys(texts, "category") | {"pos": "Int64"}
        )
        self.kept, group = np.flatnonzero(table["dropped"].isna()), np.concatenate(groups)
        self.edges, self.kept_edges = (
            np.searchsorted(each, np.arange(count + 1)) for each in (group, group[self.kept])
        )
        places = grid._exposure_places
        self.first_groups = np.array([first_group[piece] + place * len(grid.plan.sets) for _, piece, place in places])


def _scale(study: str, scales: np.ndarray) -> dict[str, Any]:
    return {f"scale_{study}": pd.array(scales, "str")} if pd.notna(scales).any() else {}
