"""What is recorded of whole regions. Their LD matrices are too large to store, and are made when a fit asks."""

import itertools
from operator import itemgetter

import numpy as np
import pandas as pd

from torchmr.gwas.alleles import Policy, Records, match
from torchmr.gwas.lookup import IndexedGwas
from torchmr.gwas.panel import Panel
from torchmr.gwas.reference import NOT_IN_PANEL, NOT_VARYING, scaled_genotypes
from torchmr.io.gwas.values import NO_PLACE, place_keys

LEAD_P = 1e-4  # an outcome's variants up to this are read even if no exposure has them
LEAST_LOSS = 10  # of z², which chance seldom gives
TOGETHER = 5_000_000  # genotypes


def from_panel(variants: pd.DataFrame, panel: Panel, palindromes: Policy) -> pd.DataFrame:
    """For variants in runs of one `trait`: `eaf_panel`, `lead_r2`, and as `unsigned` why any can have no LD."""
    indexed, z = IndexedGwas(variants), (variants["beta"] / variants["se"]).abs().fillna(0).to_numpy()
    rows = panel.locate_traits(indexed)[0]
    frequency, r2 = np.full((2, len(variants)), np.nan)
    present = np.flatnonzero(rows >= 0)
    runs = np.split(present, np.flatnonzero(np.diff(indexed.group[present])) + 1) if len(present) else []
    ends = np.cumsum([len(own) for own in runs], dtype=np.int64) * panel.people // TOGETHER
    for _, together in itertools.groupby(zip(ends, runs, strict=True), key=itemgetter(0)):
        regions = [own for _, own in together]
        read = np.unique(rows[np.concatenate(regions)])  # neighbouring genes share most of their variants
        means, scaled = scaled_genotypes(panel.genotypes(read), np.float32)
        varies = np.einsum("ij,ij->i", scaled, scaled) > 0
        for own in regions:
            at = np.searchsorted(read, rows[own])
            lead = at[np.where(varies[at], z[own], -1).argmax()]
            r = (scaled[at.min() : at.max() + 1] @ scaled[lead])[at - at.min()]
            frequency[own], r2[own] = means[at] / 2, np.where(varies[at], r**2, np.nan)
    distinct, places = np.unique(rows.clip(min=0), return_inverse=True)
    known = np.full(len(distinct), np.nan)
    known[places[present]] = frequency[present]
    matches = match(indexed.records, Records.of(panel.variants(distinct), known).take(places), palindromes)
    texts = pd.array([*(kind.reason or None for kind in matches.kinds), NOT_IN_PANEL, NOT_VARYING], "string")
    codes = np.where(rows < 0, len(texts) - 2, np.where(np.isnan(r2), len(texts) - 1, matches.codes))
    frequency = np.where(matches.sign < 0, 1 - frequency, frequency)
    return pd.DataFrame({"eaf_panel": frequency, "lead_r2": r2.clip(max=1), "unsigned": texts.take(codes)})


class Leads:
    """Whether the variants that two studies share still hold each one's strongest signal in a region."""

    def __init__(self, variants: pd.DataFrame, group: np.ndarray, whole: np.ndarray) -> None:
        """`whole` marks the variants of regions, among those of all groups."""
        self.rows, self.count = np.flatnonzero(whole), len(variants)
        self.starts = np.flatnonzero(np.diff(group[self.rows], prepend=-1))
        self.strength = _strength(variants)[self.rows]

    def kept(self, outcome: pd.DataFrame, partners: np.ndarray, used: np.ndarray) -> np.ndarray:
        """For each variant of a region, the lesser of the two traits' best z² in use, as a share of its best of all."""
        partners, used, theirs = partners[self.rows], used[self.rows], _strength(outcome)
        # The outcome's own positions, since it may be in another build.
        keys = place_keys(outcome["chrom"], outcome["pos"])
        own = np.where(used, np.append(keys, NO_PLACE)[partners], NO_PLACE)
        last = np.maximum.reduceat(np.where(own == NO_PLACE, -np.inf, own), self.starts)
        first = np.minimum.reduceat(np.where(own == NO_PLACE, np.inf, own), self.starts)
        strong = np.flatnonzero((theirs > LEAST_LOSS) & (keys != NO_PLACE))
        strong = strong[np.argsort(keys[strong])]
        ends = zip(np.searchsorted(keys[strong], first), np.searchsorted(keys[strong], last, "right"), strict=True)
        outcome_best = np.array([theirs[strong[start:end]].max(initial=0) for start, end in ends])
        best = np.stack([np.maximum.reduceat(self.strength, self.starts), outcome_best])
        in_use = np.maximum.reduceat(np.stack([self.strength, np.append(theirs, 0)[partners]]) * used, self.starts, 1)
        shares = np.where(best - in_use > LEAST_LOSS, in_use / np.maximum(best, 1), 1).min(0)
        found = np.full(self.count, np.nan, dtype=np.float32)
        found[self.rows] = shares.repeat(np.diff(self.starts, append=len(self.rows)))
        return found


def _strength(gwas: pd.DataFrame) -> np.ndarray:
    return np.nan_to_num((gwas["beta"] / gwas["se"]).to_numpy() ** 2, posinf=0)
