"""`harmonise`."""

import itertools
import logging
import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import Literal

import numpy as np
import pandas as pd

from torchmr.data.options import one_of
from torchmr.gwas.alleles import Match, Policy, Record, match
from torchmr.gwas.variants import candidates, completed, frequencies_inverted, mark, mark_repeats, records

log = logging.getLogger("torchmr")
PROXY = ("proxy_snp", "proxy_r2", "proxy_alleles")


def harmonise(
    exposure: pd.DataFrame,
    outcome: pd.DataFrame | Mapping[str, pd.DataFrame],
    *,
    palindromes: Policy = "frequency",
    by: Literal["auto", "id", "position"] = "auto",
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
    one_of("palindromes", palindromes, "frequency", "forward", "drop")
    one_of("by", by, "auto", "id", "position")
    others = dict(outcome) if isinstance(outcome, Mapping) else {"outcome": outcome}
    if not others or name in others:
        raise ValueError(f"Give one or more other studies, with names other than {name!r}.")
    needed = ("effect_allele", "beta", "se")
    table = completed(exposure, name, needed)
    mark_repeats(table)
    aligned, trusted = {name: table}, {name: not table.attrs.get("eaf_inverted")}
    for other, gwas in others.items():
        study = completed(gwas, other, needed)
        if "trait" in study and study["trait"].nunique() > 1:
            raise ValueError(f"{other} holds several traits. Choose one with read_gwas(trait=...).")
        aligned[other], trusted[other] = (
            partners(table, study, f"{name} and {other}", other, by),
            not study.attrs.get("eaf_inverted"),
        )

    signs = {name: np.ones(len(table))}
    for first, second in itertools.combinations(aligned, 2):
        pairs = list(
            zip(records(aligned[first], trusted[first]), records(aligned[second], trusted[second]), strict=True)
        )
        found = _matches(pairs, palindromes, f"{first} and {second}")
        sign = np.array([each.sign for each in found], dtype=float)
        reasons = pd.Series([f"{second}: {each.reason}" if each.reason else None for each in found], dtype="string")
        table["dropped"] = table["dropped"].fillna(aligned[second]["dropped"]).fillna(reasons)
        signs.setdefault(second, sign)
        mark(table, sign != signs[first] * signs[second], f"{first} and {second} disagree on the strand")
    for trait, own in aligned.items():
        usable = np.isfinite(own["beta"]) & np.isfinite(own["se"]) & (own["se"] > 0)
        mark(table, ~usable, f"{trait}: no effect, or no positive standard error")
    kept = table[table["dropped"].isna()]
    key = ["trait"] * ("trait" in table)
    mark(
        table,
        table.index.isin(kept.index[kept.duplicated([*key, "snp"], keep=False)]),
        "several records of the variant match",
    )
    placed = kept.dropna(subset=["chrom", "pos"])
    mark(
        table,
        table.index.isin(placed.index[placed.duplicated([*key, "chrom", "pos"], keep=False)]),
        "another variant has the same position",
    )
    result = _instruments(table, aligned, signs)
    for untrusted in (each for each in aligned if not trusted[each]):
        result[f"eaf_{untrusted}"] = np.nan  # a saved table could not carry the doubt
    if not quiet:
        log.info("Kept %d of %d variants.", table["dropped"].isna().sum(), len(table))
        for reason, count in result.attrs["dropped"].items():
            log.info("  %d dropped: %s", count, reason)
    return result


def partners(table: pd.DataFrame, study: pd.DataFrame, names: str, name: str, by: str) -> pd.DataFrame:
    """The study's one record for each of the table's variants, or the reason that there is none."""
    pairs = candidates(table, study, names, by)
    rows, right = np.unique(pairs["right"].to_numpy(int), return_inverse=True)
    near = study.iloc[rows].reset_index(drop=True).assign(dropped=pd.Series(dtype="string"))
    mark_repeats(near)
    ours, theirs, troubles = records(table), records(near), near["dropped"].fillna("").tolist()
    options: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for left, place in zip(pairs["left"].tolist(), right.tolist(), strict=True):
        if not troubles[place].startswith("a copy"):
            # The same letters win over the other strand's, which may be another allele of the same site.
            found = match(ours[left], theirs[place], "forward")
            options[left].append((2 * found.exact + bool(found.sign), place))
    chosen, reasons = np.full(len(table), -1), [f"{name}: absent"] * len(table)
    for left, ranked in options.items():
        best = [place for rank, place in ranked if rank == max(ranked)[0]]
        clash = len(best) > 1 and max(ranked)[0] > 0
        chosen[left], reasons[left] = best[0], f"{name}: its records disagree" if clash or troubles[best[0]] else ""
    found_rows = near.reindex(chosen).reset_index(drop=True)
    found_rows["dropped"] = pd.Series(reasons, dtype="string").replace({"": pd.NA})
    found_rows.attrs = study.attrs
    return found_rows


def _matches(pairs: list[tuple[Record, Record]], policy: Policy, names: str) -> list[Match]:
    if frequencies_inverted(pairs):
        warnings.warn(
            f"The allele frequencies of {names} look inverted, so they are not used to match alleles.", stacklevel=3
        )
        return [match(first._replace(frequency=np.nan), second, policy) for first, second in pairs]
    found = [match(*pair, policy) for pair in pairs]
    far = sum(
        abs(first.frequency - 0.5 - each.sign * (second.frequency - 0.5)) > 0.5
        for (first, second), each in zip(pairs, found, strict=True)
        if each.sign
    )
    if far:
        warnings.warn(f"{names} differ by over 0.5 in the frequency of {far} matched variants.", stacklevel=3)
    return found


def _instruments(
    table: pd.DataFrame, aligned: Mapping[str, pd.DataFrame], signs: Mapping[str, np.ndarray]
) -> pd.DataFrame:
    columns = {"exposure": table["trait"]} if "trait" in table else {}
    columns |= {column: table[column] for column in ("snp", "chrom", "pos", "effect_allele", "other_allele")}
    for study, own in aligned.items():
        sign = np.where(signs[study] == 0, np.nan, signs[study])  # an effect that was not aligned must not look so
        values = {
            "beta": own["beta"] * sign,
            "se": own["se"],
            "eaf": own["eaf"].where(sign > 0, 1 - own["eaf"]) * np.abs(sign),
        }
        values |= {column: own[column] for column in ("neg_log10_p", "n", *PROXY) if column in own}
        values |= {"scale": pd.Series(own.attrs["scale"], own.index)} if own.attrs.get("scale") else {}
        columns |= {f"{column}_{study}": cells for column, cells in values.items()}
    result = pd.DataFrame(columns | {"dropped": table["dropped"]})
    result.attrs = {"dropped": {str(reason): int(count) for reason, count in table["dropped"].value_counts().items()}}
    return result
