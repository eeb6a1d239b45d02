"""`harmonise`."""

import itertools
import logging
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from torchmr import defaults
from torchmr.data.options import one_of
from torchmr.gwas.alleles import Matches, Policy, Records, frequencies_inverted, match
from torchmr.gwas.lookup import MISSING, IndexedGwas, best, candidates, refuse
from torchmr.gwas.variants import COPY, completed, mark_repeats
from torchmr.io.grid import PLACE, PROXY, VALUES, oriented
from torchmr.io.notes import caution

log = logging.getLogger("torchmr")
By = Literal["auto", "id", "position"]


def harmonise(
    exposure: pd.DataFrame,
    outcome: pd.DataFrame | Mapping[str, pd.DataFrame],
    *,
    palindromes: Policy = defaults.PALINDROMES,
    by: By = "auto",
    name: str = "exposure",
    quiet: bool = False,
) -> pd.DataFrame:
    """Express every study's effects for the exposure's effect allele, as an instrument table.

    Every exposure variant has a row. `dropped` says why one cannot be used, and `attrs["dropped"]` counts the
    reasons. docs/instruments.md gives the rules.

    Parameters
    ----------
    outcome : table, or tables by name
        Several give the columns `beta_<name>` and so on. A variant is kept only if every two studies agree on it.
    palindromes : "frequency", "forward" or "drop"
        Orient A/T and C/G variants by their frequencies, take all studies to be on the forward strand, or drop them.
    by : "auto", "id" or "position"
        "auto" matches by id, and then by position unless the genome builds differ.
    name : str
        The exposure's name in its columns.
    quiet : bool
        Do not log the summary.
    """
    one_of("by", by, "auto", "id", "position")
    others = dict(outcome) if isinstance(outcome, Mapping) else {"outcome": outcome}
    if not others or name in others:
        raise ValueError(f"Give one or more other studies, with names other than {name!r}.")
    needed = ("effect_allele", "beta", "se")
    harmoniser = Harmoniser(completed(exposure, name, needed), name, palindromes, by)
    aligned = harmoniser.align({other: completed(gwas, other, needed) for other, gwas in others.items()})
    refuse(aligned.troubles)
    result = harmoniser.table(aligned)
    result = result.astype({column: "string" for column in result if result[column].dtype == "category"})
    result.attrs = {"dropped": log_dropped(result, quiet)}
    return result


def log_dropped(table: pd.DataFrame, quiet: bool = False) -> dict[str, int]:
    counts = {str(reason): int(count) for reason, count in table["dropped"].value_counts().items()}
    if not quiet:
        log.info("Kept %d of %d variants.", table["dropped"].isna().sum(), len(table))
        for reason, count in counts.items():
            log.info("  %d dropped: %s", count, reason)
    return counts


class Alignment(NamedTuple):
    """How each of the exposure's variants is found in the other studies."""

    studies: dict[str, pd.DataFrame]  # with any stand-ins after their own records
    rows: dict[str, np.ndarray]  # -1 where a study has none
    signs: dict[str, np.ndarray]  # 0 where it cannot be aligned
    dropped: pd.Categorical
    troubles: dict[int, str]  # the groups that could not be matched at all


class Partners(NamedTuple):
    """A study's one record for each of a table's variants."""

    rows: np.ndarray  # -1 where it has none
    disputed: np.ndarray
    troubles: dict[int, str]  # by the table's group

    @classmethod
    def find(cls, ours: IndexedGwas, study: IndexedGwas, names: tuple[str, str], by: By = "auto") -> "Partners":
        if "trait" in study.table and study.table["trait"].nunique() > 1:
            raise ValueError(f"{names[1]} holds several traits. Choose one with its option trait.")
        found = candidates(ours, study, by)
        left, right, spoiled = found.left, found.right, np.zeros(len(study) + 1, dtype=bool)
        rank = np.zeros(len(left), dtype=np.int64)
        several = np.flatnonzero(np.bincount(left, minlength=len(ours))[left] > 1)
        if len(several):
            rows, places = np.unique(right[several], return_inverse=True)
            near = study.table.iloc[rows].reset_index(drop=True).assign(dropped=pd.Series(dtype="string"))
            mark_repeats(near)
            spoiled[rows] = near["dropped"].notna()
            # The same letters win over the other strand's, which may be another allele of the same site.
            matches = match(ours.records.take(left[several]), Records.of(near).take(places), "forward")
            copy = near["dropped"].eq(COPY).to_numpy(bool, na_value=False)[places]
            rank[several] = np.where(copy, -1, 2 * matches.exact + (matches.sign != 0))
        chosen, tied = best(left, right, rank, len(ours))
        return cls(chosen, tied | spoiled[chosen], found.troubles(" and ".join(names)))

    def or_else(self, spare: "Partners", offset: int, allowed: np.ndarray, group: np.ndarray) -> "Partners":
        """With the `spare` records, which come at an offset, for the allowed variants that have none."""
        replaced = allowed & (self.rows < 0) & (spare.rows >= 0)
        helped = set(group[replaced].tolist())
        troubles = {key: text for key, text in self.troubles.items() if key not in helped}
        return Partners(np.where(replaced, offset + spare.rows, self.rows), self.disputed, troubles)

    def mark(self, reasons: "Reasons", name: str) -> None:
        reasons.mark(self.rows < 0, f"{name}: absent")
        reasons.mark(self.disputed, f"{name}: its records disagree")


class Reasons:
    """Why rows are dropped. Each keeps the first reason that it is given."""

    def __init__(self, dropped: pd.Series | pd.Categorical) -> None:
        self.codes, texts = pd.factorize(dropped)
        self.texts = {text: code for code, text in enumerate(texts)}

    def mark(self, rows: np.ndarray, text: str, replace: bool = False) -> None:
        self.codes[rows if replace else rows & (self.codes < 0)] = self._code(text)

    def mark_unmatched(self, matches: Matches, name: str) -> None:
        codes = [self._code(f"{name}: {kind.reason}") if kind.reason else -1 for kind in matches.kinds]
        self.codes = np.where(self.codes < 0, np.array(codes, dtype=int)[matches.codes], self.codes)

    def column(self) -> pd.Categorical:
        return pd.Categorical.from_codes(self.codes, pd.Index(list(self.texts), dtype="string"))

    def _code(self, text: str) -> int:
        return self.texts.setdefault(text, len(self.texts))


class Harmoniser:
    """Exposures' variants, made ready once for any number of outcomes. It takes `completed` tables.

    Each `trait` is judged by itself, as it would be in a table of its own.
    """

    def __init__(self, table: pd.DataFrame, name: str, palindromes: Policy, by: By = "auto") -> None:
        mark_repeats(table)
        self.ours, self.name, self.by = IndexedGwas(table), name, by
        self.policy = one_of("palindromes", palindromes, "frequency", "forward", "drop")

    def align(
        self,
        studies: Mapping[str, pd.DataFrame],
        stand_ins: Mapping[str, pd.DataFrame] | None = None,
        replaceable: np.ndarray | None = None,
    ) -> Alignment:
        """A study's `stand_ins` are used for those of the `replaceable` variants that it lacks."""
        ours, name, tables = self.ours, self.name, dict(studies)
        reasons, troubles = Reasons(ours.table["dropped"]), dict[int, str]()
        records, rows = {name: _trusted(ours)}, {}
        signs = {name: np.ones(len(ours), dtype=np.int8)}
        for first, second in itertools.combinations([name, *studies], 2):
            if first == name:
                study = IndexedGwas(studies[second])
                partners = Partners.find(ours, study, (name, second), self.by)
                if stand_ins is not None and replaceable is not None:
                    spare = Partners.find(ours, IndexedGwas(stand_ins[second]), (name, second), self.by)
                    partners = partners.or_else(spare, len(study), replaceable, ours.group)
                    tables[second] = pd.concat([studies[second], stand_ins[second]], ignore_index=True)
                    study = IndexedGwas(tables[second])
                partners.mark(reasons, second)
                troubles = partners.troubles | troubles
                records[second], rows[second] = _trusted(study).take(partners.rows), partners.rows
            matches = self._matches(records[first], records[second], f"{first} and {second}")
            reasons.mark_unmatched(matches, second)
            sign = signs.setdefault(second, matches.sign)
            if first != name:
                reasons.mark(matches.sign != signs[first] * sign, f"{first} and {second} disagree on the strand")

        for study_name, table in ({name: ours.table} | tables).items():
            beta, se = table["beta"].to_numpy(), table["se"].to_numpy()
            unusable = ~(np.isfinite(beta) & np.isfinite(se) & (se > 0))
            unusable = unusable if study_name == name else np.append(unusable, True)[rows[study_name]]
            for reason in table["dropped"].dropna().unique() if study_name != name and "dropped" in table else ():
                marked = table["dropped"].eq(reason).to_numpy(bool, na_value=False)
                reasons.mark(unusable & np.append(marked, False)[rows[study_name]], f"{study_name}: {reason}")
            reasons.mark(unusable, f"{study_name}: no effect, or no positive standard error")
        reasons.mark(self._copies(reasons.codes < 0), COPY)
        kept = reasons.codes < 0
        for twins, text in zip(
            self._twins, ("several records of the variant match", "another variant has the same position"), strict=True
        ):
            reasons.mark(kept & (np.bincount(twins, kept)[twins] > 1), text)
        return Alignment(tables, rows, signs, reasons.column(), troubles)

    def table(self, aligned: Alignment) -> pd.DataFrame:
        """The instrument table."""
        ours = self.ours.table
        columns: dict[str, Any] = {"exposure": ours["trait"]} if "trait" in ours else {}
        columns |= {column: ours[column] for column in PLACE}
        for name, table in ({self.name: ours} | aligned.studies).items():
            values = oriented(_values(table, aligned.rows.get(name)), aligned.signs[name])
            columns |= {f"{column}_{name}": cells for column, cells in values.items()}
        return pd.DataFrame(columns | {"dropped": aligned.dropped}, copy=False)

    @cached_property
    def _twins(self) -> list[np.ndarray]:
        """A code that rows of one group share if they have one id; and one for their position."""
        ours, codes = self.ours, []
        for keys in (ours.ids.keys, ours.places.keys):
            own = np.where(keys == MISSING, len(ours) + np.arange(len(ours)), pd.factorize(keys)[0])
            codes.append(pd.factorize(own * len(ours.sizes) + ours.group)[0])
        return codes

    def _copies(self, kept: np.ndarray) -> np.ndarray:
        """The kept rows that repeat an earlier one under another id, as the eQTL Catalogue's do."""
        place, copies = self._twins[1], np.zeros(len(kept), dtype=bool)
        if len(rows := np.flatnonzero(kept & (np.bincount(place, kept)[place] > 1))):
            same = self.ours.table[["effect_allele", "other_allele", "beta", "se"]].take(rows)
            copies[rows] = same.assign(place=place[rows]).duplicated()
        return copies

    def _matches(self, first: Records, second: Records, names: str) -> Matches:
        inverted = frequencies_inverted(first, second, self.ours.group)
        if inverted.any():
            caution(f"The allele frequencies of {names} look inverted, so they are not used to match alleles.")
            first = first.without_frequency(inverted[self.ours.group])
        found = match(first, second, self.policy)
        far = np.count_nonzero(abs((first.frequency - 0.5) * found.sign - (second.frequency - 0.5)) > 0.5)
        if far:
            caution(f"{names} differ by over 0.5 in the frequency of {far} matched variants.")
        return found


def _trusted(study: IndexedGwas) -> Records:
    """A saved table could not carry a doubt about the frequencies, so they are left out."""
    return study.records.without_frequency() if study.table.attrs.get("eaf_inverted") else study.records


def _values(table: pd.DataFrame, rows: np.ndarray | None) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for column in (*VALUES, *(name for name in PROXY if name in table)):
        cells = table[column].to_numpy() if table[column].dtype == float else table[column].array
        values[column] = cells if rows is None else pd.api.extensions.take(cells, rows, allow_fill=True)
    if table.attrs.get("eaf_inverted"):
        values["eaf"] = np.full(len(values["se"]), np.nan)
    if scale := table.attrs.get("scale"):
        values["scale"] = pd.Categorical.from_codes(np.zeros(len(values["se"]), dtype=np.int8), pd.Index([scale]))
    return values
