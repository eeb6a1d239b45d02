"""What the panel says of whole regions. Their LD matrices are too large to store, and are made when a fit asks."""

import numpy as np
import pandas as pd

from torchmr.gwas.alleles import Policy, Records, match
from torchmr.gwas.lookup import IndexedGwas
from torchmr.gwas.panel import Panel
from torchmr.gwas.reference import NOT_IN_PANEL, NOT_VARYING


def from_panel(variants: pd.DataFrame, panel: Panel, palindromes: Policy) -> pd.DataFrame:
    """For variants in runs of one `trait`: `eaf_panel`, `lead_r2`, and as `unsigned` why any can have no LD."""
    indexed, z = IndexedGwas(variants), (variants["beta"] / variants["se"]).abs().fillna(0).to_numpy()
    rows = panel.locate_traits(indexed)[0]
    frequency, r2 = np.full((2, len(variants)), np.nan)
    present = np.flatnonzero(rows >= 0)
    for own in np.split(present, np.flatnonzero(np.diff(indexed.group[present])) + 1) if len(present) else ():
        counts = panel.genotypes(rows[own]).astype(np.float32)
        with np.errstate(all="ignore"):
            called = counts >= 0
            means = (counts * called).sum(1) / called.sum(1)
            centred = (counts - means[:, None].astype(np.float32)) * called
            squares = np.einsum("ij,ij->i", centred, centred)
            lead = np.where(squares > 0, z[own], -1).argmax()
            frequency[own], r2[own] = means / 2, (centred @ centred[lead]) ** 2 / (squares * squares[lead])
    distinct, places = np.unique(rows.clip(min=0), return_inverse=True)
    known = np.full(len(distinct), np.nan)
    known[places[present]] = frequency[present]
    matches = match(indexed.records, Records.of(panel.variants(distinct), known).take(places), palindromes)
    texts = pd.array([*(kind.reason or None for kind in matches.kinds), NOT_IN_PANEL, NOT_VARYING], "string")
    codes = np.where(rows < 0, len(texts) - 2, np.where(np.isnan(r2), len(texts) - 1, matches.codes))
    frequency = np.where(matches.sign < 0, 1 - frequency, frequency)
    return pd.DataFrame({"eaf_panel": frequency, "lead_r2": r2.clip(max=1), "unsigned": texts.take(codes)})
