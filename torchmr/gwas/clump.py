"""`clump`."""

import math
import os
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from torchmr import defaults
from torchmr.data.options import between, one_of
from torchmr.gwas.alleles import Records, frequencies_inverted
from torchmr.gwas.linkage import allele_frequencies, haplotype_r
from torchmr.gwas.lookup import IndexedGwas, refuse
from torchmr.gwas.panel import Panel, mark_inverted
from torchmr.gwas.variants import completed, mark, mark_repeats
from torchmr.io.gwas.values import p_of_z
from torchmr.io.notes import caution

NOT_IN_PANEL, IN_LD, TOO_NEAR = "not in the panel", "in LD with a stronger variant", "near a stronger variant"
TOO_RARE = "not in the panel often enough to measure LD"
LEAST_COPIES = 5  # of the rarer allele; with fewer, variants in strong LD often share no carrier and look unlinked
COMPARED_TOGETHER = 200_000  # words of 64 people


def clump(
    gwas: pd.DataFrame | Sequence[pd.DataFrame],
    panel: str | os.PathLike[str] | Panel,
    p: float = defaults.P,
    r2: float = defaults.R2,
    kb: float = defaults.KB,
    *,
    keep_dropped: bool = False,
    missing: Literal["drop", "distance"] = defaults.MISSING,
) -> pd.DataFrame:
    """The index variants, strongest first, as PLINK 1.9's --clump chooses them.

    Parameters
    ----------
    gwas : table, or several
        Several are selected jointly, by their smallest p times their number. A table with a `trait` column is
        clumped trait by trait.
    panel
        PLINK bed or pgen files: a prefix, or for one file per chromosome a folder or a pattern with {chrom}.
    p, r2, kb
        A candidate has a p up to this. It is dropped for a stronger variant closer than `kb` with at least this r².
    keep_dropped : bool
        Return every candidate, with its reason in `dropped` and the stronger variant in `index_snp`.
    missing : "drop" or "distance"
        For variants that the panel lacks: drop them, or take them to be in LD with all others within `kb`.
    """
    one_of("missing", missing, "drop", "distance")
    table = rank_candidates([gwas] if isinstance(gwas, pd.DataFrame) else list(gwas), p)
    clumped = clump_traits(table, Panel.open(panel), between("r2", r2, 0, 1, ends=True), kb, missing)
    refuse(clumped.troubles)
    if len(clumped.absent) == len(np.unique(clumped.trait)):
        refuse(clumped.absent)
    for text in list(clumped.notes.values())[:1]:
        caution(text)
    if "study" not in table and clumped.inverted(np.zeros(len(table), dtype=int)).any():
        mark_inverted(table)
    if keep_dropped:
        followers = (clumped.leader >= 0) & (clumped.leader != np.arange(len(table)))
        table["index_snp"] = table["snp"].take(clumped.leader).where(followers).array
        return table
    return table[table["dropped"].isna()].drop(columns="dropped").reset_index(drop=True)


class Clumped(NamedTuple):
    """What clumping found beside the reasons. Traits are numbered in the order of their first rows."""

    trait: np.ndarray
    leader: np.ndarray
    r: np.ndarray  # each variant's correlation with its leader
    troubles: dict[int, str]  # the traits that cannot be matched to the panel
    absent: dict[int, str]  # those that have nothing in it
    notes: dict[int, str]
    ours: Records
    theirs: Records  # the panel's

    def inverted(self, study: np.ndarray) -> np.ndarray:
        """Whether each study's frequencies contradict the panel's, given each row's study."""
        return frequencies_inverted(self.ours, self.theirs, study)


def clump_traits(table: pd.DataFrame, panel: Panel, r2: float, kb: float, missing: str) -> Clumped:
    """Give ranked candidates their reasons in `dropped`. Each trait fares as it would in a table of its own."""
    window, indexed = 1000 * between("kb", kb, 0, math.inf), IndexedGwas(table)
    mark_repeats(table)
    (rows, troubles), trait = panel.locate_traits(indexed), indexed.group
    (planes, copies), variants = panel.planes(rows), panel.variants(rows)
    frequency = allele_frequencies(planes)
    if "other_ids" in table:
        _take_panels_ids(table, variants["snp"])
    absent, chrom, pos = (
        (rows < 0) | (copies < LEAST_COPIES),
        panel.chrom[rows].astype(int),
        panel.pos[rows].astype(float),
    )
    lacked = table["chrom"][absent].dropna().unique()
    if absent.any():
        chrom[absent] = panel.chromosomes.append(pd.Index(lacked)).unique().get_indexer(table["chrom"][absent])
        pos[absent] = table["pos"][absent].to_numpy(float, na_value=np.nan)
        # A distance means nothing between two builds.
        moved = indexed.count(~absent & (np.abs(table["pos"].to_numpy(float, na_value=np.nan) - pos) > 0))
        placed = (chrom >= 0) & np.isfinite(pos) & (2 * moved <= indexed.count(~absent))[trait]
        unusable = absent & ~(placed & (missing == "distance"))
        mark(table, unusable & (rows >= 0), TOO_RARE)
        mark(table, unusable, NOT_IN_PANEL)
    open_, advice = table["dropped"].isna().to_numpy(), "Check its variants and build."
    if unknown := [name for name in lacked if name not in panel.chromosomes]:
        advice = f"It has no chromosome {', '.join(unknown[:5])}. Use another panel, or missing='distance'."
    elif (absent & (rows >= 0)).any():
        advice = (
            f"A variant needs {LEAST_COPIES} copies of each allele there. Use a larger panel, or missing='distance'."
        )
    lacking = {
        number: f"None of the {indexed.sizes[number]} candidates is in the panel {panel.name}. {advice}"
        for number in np.flatnonzero((indexed.count(open_ | ~absent) == 0) & (indexed.sizes > 0)).tolist()
    }

    leader, r = leaders(planes, trait * (chrom.max(initial=0) + 2) + chrom, pos, open_, absent, r2, window)
    followers = (leader >= 0) & (leader != np.arange(len(table)))
    mark(table, followers & (absent | absent[leader]), TOO_NEAR)
    mark(table, followers, IN_LD)
    notes = {}
    for number in np.unique(trait[absent]).tolist():
        own = np.flatnonzero(trait == number)
        if text := _lost_lead(table.take(own).reset_index(drop=True), chrom[own], pos[own], window):
            notes[number] = text
    theirs = Records.of(variants, np.where(absent, np.nan, frequency))
    return Clumped(trait, leader, r, troubles, lacking, notes, indexed.records, theirs)


@np.errstate(all="ignore")
def rank_candidates(studies: list[pd.DataFrame], p: float) -> pd.DataFrame:
    """The rows that pass, strongest first. Ties go by |z|, and then by position and id, whatever the rows' order."""
    parts, limit = [], -math.log10(between("p", p, 1e-320, 1, ends=True))
    for study in studies:
        if not isinstance(study, pd.DataFrame) or not ("neg_log10_p" in study or {"beta", "se"} <= set(study.columns)):
            raise ValueError("Clumping needs a table from read_gwas, with neg_log10_p or with beta and se, to rank by.")
        if "neg_log10_p" not in study:
            caution("There is no neg_log10_p column, so variants are ranked by beta/se.")
            study = study.assign(neg_log10_p=p_of_z((study["beta"] / study["se"]).to_numpy(float)))
        passing = study["neg_log10_p"].to_numpy(float) - math.log10(len(studies)) >= limit
        parts.append(completed(study[passing], "The GWAS", ()))
    table = (
        parts[0] if len(parts) == 1 else pd.concat(parts, keys=range(len(parts)), names=["study"]).reset_index(level=0)
    )
    z, places = np.abs(table["beta"].to_numpy() / table["se"].to_numpy()), table["pos"].to_numpy(float, na_value=0)
    table = table.take(
        np.lexsort((table["snp"].to_numpy(str, na_value=""), places, -z, -table["neg_log10_p"].to_numpy()))
    )
    if len(parts) > 1:
        table = table[table["study"] == table.groupby("snp")["study"].transform("first")].drop(
            columns="trait", errors="ignore"
        )
        table = table.assign(neg_log10_p=table["neg_log10_p"] - math.log10(len(parts)))
    return table.reset_index(drop=True)


def _take_panels_ids(table: pd.DataFrame, theirs: pd.Series) -> None:
    """Of a variant's several ids, the one that the panel has becomes its `snp`."""
    for row in np.flatnonzero(table["other_ids"].notna()).tolist():
        ids = [table["snp"][row], *table["other_ids"][row].split(",")]
        if theirs[row] in ids[1:]:
            table.loc[row, ["snp", "other_ids"]] = [theirs[row], ",".join(each for each in ids if each != theirs[row])]


def leaders(
    planes: np.ndarray,
    group: np.ndarray,
    pos: np.ndarray,
    open_: np.ndarray,
    absent: np.ndarray,
    r2: float,
    window: float,
) -> tuple[np.ndarray, np.ndarray]:
    """For variants in order of strength, the index variant that takes each, and their correlation.

    That may be the variant itself, and is -1 for one that is not `open_`.
    """
    leader, r, left = np.full(len(pos), -1), np.zeros(len(pos)), np.flatnonzero(open_)
    place = np.where(open_, pd.factorize(group)[0] * 2.0**34 + pos, 0)
    left, window = left[np.argsort(place[left], kind="stable")], min(window, 2.0**32)
    while len(left):
        # Runs further apart than the window cannot affect each other, so the strongest of each leads at once.
        starts = np.flatnonzero(np.diff(place[left], prepend=-math.inf) >= window)
        lead = np.repeat(np.minimum.reduceat(left, starts), np.diff(starts, append=len(left)))
        taken, near = left == lead, np.flatnonzero((left != lead) & (np.abs(place[left] - place[lead]) < window))
        for run in np.array_split(near, 1 + len(near) * planes[0].size // COMPARED_TOGETHER) if len(near) else ():
            first, second = lead[run], left[run]
            unknown = absent[first] | absent[second]
            r[second] = np.where(unknown, 0, haplotype_r(planes[first], planes[second]))
            taken[run] = (r[second] ** 2 >= r2 * (1 - 1e-12)) | unknown
        leader[left[taken]] = lead[taken]
        left = left[~taken]
    return leader, r


def _lost_lead(table: pd.DataFrame, chrom: np.ndarray, pos: np.ndarray, window: float) -> str | None:
    kept = np.flatnonzero(table["dropped"].isna())
    lost = np.flatnonzero(table["dropped"].isin([NOT_IN_PANEL, TOO_RARE]))
    for row in lost:
        stronger = kept[kept < row]
        if not ((chrom[stronger] == chrom[row]) & (np.abs(pos[stronger] - pos[row]) < window)).any():
            return (
                f"{table['snp'][row]} leads its region but is {table['dropped'][row]}. {len(lost)} such in all. "
                "Use a denser panel, or missing='distance'."
            )
    return None
