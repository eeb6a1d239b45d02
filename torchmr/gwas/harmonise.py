"""`harmonise`."""

import itertools
import logging
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from torchmr.data.options import one_of
from torchmr.gwas.alleles import Matches, Policy, Records, frequencies_inverted, match
from torchmr.gwas.lookup import MISSING, Variants, best, candidates, refuse
from torchmr.gwas.notes import caution
from torchmr.gwas.variants import COPY, completed, mark_repeats

log = logging.getLogger("torchmr")
PROXY = ("proxy_snp", "proxy_r2", "proxy_alleles")
By = Literal["auto", "id", "position"]


def harmonise(
    exposure: pd.DataFrame,
    outcome: pd.DataFrame | Mapping[str, pd.DataFrame],
    *,
    palindromes: Policy = "frequency",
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
    result, troubles = harmoniser({other: completed(gwas, other, needed) for other, gwas in others.items()})
    refuse(troubles)
    result = result.astype({column: "string" for column in result if result[column].dtype == "category"})
    result.attrs = {"dropped": {str(reason): int(count) for reason, count in result["dropped"].value_counts().items()}}
    if not quiet:
        log.info("Kept %d of %d variants.", result["dropped"].isna().sum(), len(result))
        for reason, count in result.attrs["dropped"].items():
            log.info("  %d dropped: %s", count, reason)
    return result


class Partners(NamedTuple):
    """A study's one record for each of a table's variants."""

    rows: np.ndarray  # -1 where it has none
    disputed: np.ndarray
    troubles: dict[int, str]  # by the table's group

    @classmethod
    def find(cls, ours: Variants, study: Variants, names: tuple[str, str], by: By = "auto") -> "Partners":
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

    def mark(self, reasons: "Reasons", name: str) -> None:
        reasons.mark(self.rows < 0, f"{name}: absent")
        reasons.mark(self.disputed, f"{name}: its records disagree")


class Reasons:
    """Why rows are dropped. Each keeps the first reason that it is given."""

    def __init__(self, dropped: pd.Series) -> None:
        self.codes, texts = pd.factorize(dropped)
        self.texts = {text: code for code, text in enumerate(texts)}

    def mark(self, rows: np.ndarray, text: str) -> None:
        self.codes[rows & (self.codes < 0)] = self._code(text)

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
        self.ours, self.name, self.by = Variants(table), name, by
        self.policy = one_of("palindromes", palindromes, "frequency", "forward", "drop")

    def __call__(self, studies: Mapping[str, pd.DataFrame]) -> tuple[pd.DataFrame, dict[int, str]]:
        """The instrument table, and the groups of it that could not be matched at all."""
        ours, name, table = self.ours, self.name, self.ours.table
        reasons, troubles = Reasons(table["dropped"]), dict[int, str]()
        records, values = {name: _trusted(ours)}, {name: _values(table, None)}
        signs = {name: np.ones(len(ours), dtype=np.int8)}
        for first, second in itertools.combinations([name, *studies], 2):
            if first == name:
                study = Variants(studies[second])
                partners = Partners.find(ours, study, (name, second), self.by)
                partners.mark(reasons, second)
                troubles = partners.troubles | troubles
                records[second], values[second] = (
                    _trusted(study).take(partners.rows),
                    _values(study.table, partners.rows),
                )
            matches = self._matches(records[first], records[second], f"{first} and {second}")
            reasons.mark_unmatched(matches, second)
            sign = signs.setdefault(second, matches.sign)
            if first != name:
                reasons.mark(matches.sign != signs[first] * sign, f"{first} and {second} disagree on the strand")

        columns: dict[str, Any] = {"exposure": table["trait"]} if "trait" in table else {}
        columns |= {column: table[column] for column in ("snp", "chrom", "pos", "effect_allele", "other_allele")}
        for study_name, own in values.items():
            usable = np.isfinite(own["beta"]) & np.isfinite(own["se"]) & (own["se"] > 0)
            reasons.mark(~usable, f"{study_name}: no effect, or no positive standard error")
            # An effect that was not aligned must not look so.
            sign, frequency = np.where(signs[study_name] == 0, np.nan, signs[study_name]), records[study_name].frequency
            own |= {"beta": own["beta"] * sign, "eaf": np.where(sign > 0, frequency, 1 - frequency) * abs(sign)}
            columns |= {f"{column}_{study_name}": cells for column, cells in own.items()}
        kept = reasons.codes < 0
        for twins, text in zip(
            self._twins, ("several records of the variant match", "another variant has the same position"), strict=True
        ):
            reasons.mark(kept & (np.bincount(twins, kept)[twins] > 1), text)
        return pd.DataFrame(columns | {"dropped": reasons.column()}, copy=False), troubles

    @cached_property
    def _twins(self) -> list[np.ndarray]:
        """A code that rows of one group share if they have one id; and one for their position."""
        ours, codes = self.ours, []
        for keys in (ours.ids.keys, ours.places.keys):
            own = np.where(keys == MISSING, len(ours) + np.arange(len(ours)), pd.factorize(keys)[0])
            codes.append(pd.factorize(own * len(ours.sizes) + ours.group)[0])
        return codes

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


def _trusted(study: Variants) -> Records:
    """A saved table could not carry a doubt about the frequencies, so they are left out."""
    return study.records.without_frequency() if study.table.attrs.get("eaf_inverted") else study.records


def _values(table: pd.DataFrame, rows: np.ndarray | None) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for column in ("beta", "se", "eaf", "neg_log10_p", "n", *(name for name in PROXY if name in table)):
        cells = table[column].to_numpy() if table[column].dtype == float else table[column].array
        values[column] = cells if rows is None else pd.api.extensions.take(cells, rows, allow_fill=True)
    if scale := table.attrs.get("scale"):
        values["scale"] = pd.Categorical.from_codes(np.zeros(len(values["se"]), dtype=np.int8), pd.Index([scale]))
    return values
