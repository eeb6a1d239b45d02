"""What the panel says of whole regions. Their LD matrices are too large to store, and are made when a fit asks."""

import itertools
from operator import itemgetter

import numpy as np
import pandas as pd

from torchmr.gwas.alleles import Policy, Records, match
from torchmr.gwas.lookup import IndexedGwas
from torchmr.gwas.panel import Panel
from torchmr.gwas.reference import NOT_IN_PANEL, NOT_VARYING, scaled_genotypes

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
        means, scaled = scaled_genotypes(panel.genotypes(read))
        varies = np.einsum("ij,ij->i", scaled, scaled) > 0
        for own in regions:
            at = np.searchsorted(read, rows[own])
            lead = at[np.where(varies[at], z[own], -1).argmax()]
            frequency[own], r2[own] = means[at] / 2, np.where(varies[at], (scaled[at] @ scaled[lead]) ** 2, np.nan)
    distinct, places = np.unique(rows.clip(min=0), return_inverse=True)
    known = np.full(len(distinct), np.nan)
    known[places[present]] = frequency[present]
    matches = match(indexed.records, Records.of(panel.variants(distinct), known).take(places), palindromes)
    texts = pd.array([*(kind.reason or None for kind in matches.kinds), NOT_IN_PANEL, NOT_VARYING], "string")
    codes = np.where(rows < 0, len(texts) - 2, np.where(np.isnan(r2), len(texts) - 1, matches.codes))
    frequency = np.where(matches.sign < 0, 1 - frequency, frequency)
    return pd.DataFrame({"eaf_panel": frequency, "lead_r2": r2.clip(max=1), "unsigned": texts.take(codes)})
