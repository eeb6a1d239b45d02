"""Which of a study's variants become instruments: by clumping, or as they are given."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from torchmr.engine.selection import z_of
from torchmr.gwas.clump import IN_LD, Clumped, clump, clump_traits, rank_candidates
from torchmr.gwas.lookup import IndexedGwas
from torchmr.gwas.panel import Panel, mark_inverted
from torchmr.gwas.rerandomising import passes
from torchmr.gwas.settings import Settings
from torchmr.gwas.variants import completed
from torchmr.io.gwas.values import z_of_p
from torchmr.io.notes import caution

# Without a panel, a file must hold instruments that are already chosen.
MOST_GIVEN_ROWS, MOST_GIVEN_VARIANTS, CLOSE = 1_000_000, 10_000, 100_000
COPY, LEAST_GAP = 0.9999, 0.01  # a correlation at which there was no choice to make, and a gap in z that rounding hides
NOT_CHOSEN = "so it does not look like instruments that are already chosen. Give a reference panel (--ld) to clump it."


class Selected(NamedTuple):
    """Candidates but for those in LD with a stronger one, and how many those are."""

    table: pd.DataFrame
    linked: int = 0
    error: str | None = None
    note: str | None = None
    inverted: bool = False

    def announced(self, source: str) -> "Selected":
        """Raise its error or give its cautions, now that it is its study's turn."""
        if self.error:
            raise ValueError(self.error)
        if self.note:
            caution(self.note)
        if self.inverted:
            self.table.attrs["source"] = source
            mark_inverted(self.table)
        return self


def select_jointly(tables: list[pd.DataFrame], p: float | None, panel: Panel | None, settings: Settings) -> Selected:
    if panel is None or p is None:
        return Selected(_as_given(tables, p))
    table = clump(tables, panel, p, settings.r2, settings.kb, keep_dropped=True, missing=settings.missing)
    linked = table["dropped"].eq(IN_LD).to_numpy(bool, na_value=False)
    return Selected(table[~linked].reset_index(drop=True), int(linked.sum()))


def clump_each(
    tables: Sequence[pd.DataFrame],
    studies: Sequence[int],
    p: float,
    eta: float | None,
    panel: Panel,
    settings: Settings,
) -> list[Selected]:
    """Many traits in one pass, since most of a small table's time is overhead. Frequencies are judged by study."""
    joined = pd.concat(tables, ignore_index=True).assign(trait=np.repeat(range(len(tables)), [len(t) for t in tables]))
    table = rank_candidates([joined], p) if eta is None else _by_precision(joined[passes(joined, p, eta)])
    table = table.sort_values("trait", kind="stable", ignore_index=True)
    clumped, trait = clump_traits(table, panel, settings.r2, settings.kb, settings.missing), table["trait"].to_numpy()
    if eta is None:
        table = table.drop(columns="selection_noise", errors="ignore")
        # The choice was by p, which rounding or genomic control can set apart from beta/se.
        z, by_p = np.abs(table["beta"] / table["se"]).to_numpy(), z_of_p(table["neg_log10_p"].to_numpy())
        table["selection_z"] = _lead_thresholds(by_p, clumped, z_of(p)) * z / np.maximum(by_p, 1e-9)
    inverted = np.flatnonzero(clumped.inverted(np.asarray(studies)[trait])).tolist()
    numbers = {int(own): number for number, own in enumerate(pd.unique(trait))}
    linked = table["dropped"].eq(IN_LD).to_numpy(bool, na_value=False)
    table, counts = table[~linked].drop(columns="trait"), np.bincount(trait[linked], minlength=len(tables)).tolist()
    edges, errors = np.searchsorted(trait[~linked], np.arange(len(tables) + 1)), clumped.absent | clumped.troubles
    return [
        Selected(
            table.iloc[edges[own] : edges[own + 1]],
            counts[own],
            errors.get(numbers.get(own, -1)),
            clumped.notes.get(numbers.get(own, -1)),
            study in inverted,
        )
        for own, study in enumerate(studies)
    ]


@np.errstate(all="ignore")
def _lead_thresholds(z: np.ndarray, clumped: Clumped, least: float) -> np.ndarray:
    """The |z| below which each lead would not have been chosen, which is higher if another would have taken its place.

    A neighbour's z is r·z plus a part that is independent of the lead's error. That part fixes where the two are equal.
    """
    followers = np.flatnonzero((clumped.leader >= 0) & (clumped.leader != np.arange(len(z))))
    leads, r = clumped.leader[followers], np.abs(clumped.r[followers])
    gaps = np.maximum(z[leads] - z[followers], 0) / (1 - r)
    thresholds = np.full(len(z), least)
    np.fmax.at(thresholds, leads[r < COPY], (z[leads] - np.maximum(gaps, LEAST_GAP))[r < COPY])
    return np.minimum(thresholds, z * (1 - 1e-9))


def _by_precision(table: pd.DataFrame) -> pd.DataFrame:
    """Ranked by standard error. Ties go by position, since any use of the effects would be a second selection."""
    return completed(table, "The GWAS", ()).sort_values(["se", "pos", "snp"], kind="stable", ignore_index=True)


def _as_given(tables: list[pd.DataFrame], p: float | None) -> pd.DataFrame:
    """Instruments that are already chosen. Fitting a GWAS's linked variants as independent would be far too sure."""
    source = tables[0].attrs.get("source", "The exposure")
    table = completed(pd.concat(tables, ignore_index=True), source, ())
    if p is not None:
        table = table[table["neg_log10_p"] >= -math.log10(p)]
    table = (table.drop_duplicates("snp") if len(tables) > 1 else table).reset_index(drop=True)
    if len(table) > MOST_GIVEN_VARIANTS:
        raise ValueError(f"{source} has {len(table):,} variants, {NOT_CHOSEN}")
    places = np.unique(IndexedGwas(table).places.ordered)
    near = np.pad(np.diff(places) < CLOSE, 1)
    if 2 * np.count_nonzero(near[:-1] | near[1:]) > len(table):
        raise ValueError(f"Most variants of {source} lie within {CLOSE // 1000} kb of another, {NOT_CHOSEN}")
    if len(table) >= 20 and (table["neg_log10_p"] < 2).mean() > 0.8:
        raise ValueError(f"Most variants of {source} have a p above 0.01, {NOT_CHOSEN}")
    return table
