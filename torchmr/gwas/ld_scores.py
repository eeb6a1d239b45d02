"""LD scores from a reference panel."""

import functools

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from tqdm import tqdm

from torchmr.data.options import between, whole_number
from torchmr.gwas.panel import Panel
from torchmr.gwas.reference import PanelSource

CENTIMORGANS, KILOBASES = 1.0, 1000.0
COMMON = 0.05  # the minor allele frequency above which a variant counts towards M
MOST_VARIANTS, OVERSAMPLING = 1_200_000, 7
HELD, RUN = 40_000_000, 1024  # genotypes in memory, and variants in one matrix product
MHC = ("6", 25_000_000, 35_000_000)


def ld_scores(
    panel: PanelSource, *, cm: float | None = None, kb: float | None = None, most: int = MOST_VARIANTS
) -> pd.DataFrame:
    """The panel's variants in genome order, each with its `ld_score`, for `mr.ldsc`.

    `attrs["M"]` is the number of variants with a minor allele frequency above 5%.

    Parameters
    ----------
    cm, kb : float, optional
        The window on either side. By default 1 cM, or 1,000 kb if the panel has no genetic map.
    most : int
        A larger panel gives scores for this many common variants, evenly spread. They still sum over all its variants.
    """
    if cm is not None and kb is not None:
        raise ValueError("Give the window as cm or as kb, not both.")
    panel = Panel.open(panel)
    rows, frequencies, m = spread_variants(panel, whole_number("most", most, 1, 10**8))
    table = panel.variants(rows).assign(eaf=frequencies, ld_score=scores_of(panel, rows, cm, kb))
    table.attrs["M"] = m
    return table


def spread_variants(panel: Panel, most: int) -> tuple[np.ndarray, np.ndarray, float]:
    """Up to `most` rows that vary, in genome order, with their frequencies; and M."""
    order = np.lexsort((panel.pos, panel.chrom))
    rows = _thinned(order, most * OVERSAMPLING)
    frequencies = np.concatenate([unit_genotypes(panel, run)[1] for run in _runs(rows, HELD // 8 // panel.people)])
    minor = np.minimum(frequencies, 1 - frequencies)
    kept = _thinned(np.flatnonzero(minor > (COMMON if len(rows) > most else 0)), most)
    return rows[kept], frequencies[kept], float(np.mean(minor > COMMON) * len(order))


def regressed(variants: pd.DataFrame) -> np.ndarray:
    """Which variants a regression takes: those on the autosomes, outside the MHC."""
    chrom, pos = variants["chrom"], variants["pos"]
    unusual = chrom.isin(["X", "Y", "XY", "MT"]) | ((chrom == MHC[0]) & pos.between(*MHC[1:]))
    return ~unusual.to_numpy(bool, na_value=False)


def scores_of(panel: Panel, rows: np.ndarray, cm: float | None = None, kb: float | None = None) -> np.ndarray:
    """The LD scores of some of the panel's rows."""
    mapped = kb is None and bool(panel.index.cm[:: 1 + len(panel) // 10_000].any())
    if cm is not None and not mapped:
        raise ValueError(f"The panel {panel.name} has no genetic map. Give the window as kb.")
    places = panel.index.cm if mapped else panel.pos
    window = between("cm", cm or CENTIMORGANS, 0, 100) if mapped else 1000 * between("kb", kb or KILOBASES, 0, 1e5)
    distinct, which = np.unique(rows, return_inverse=True)
    scores = np.empty(len(distinct))
    with tqdm(total=len(distinct), desc="LD scores", unit=" variants", delay=1, leave=False, disable=None) as bar:
        for chrom in np.unique(panel.chrom[distinct]):
            every = np.flatnonzero(panel.chrom == chrom)
            every, own = every[np.argsort(places[every], kind="stable")], np.flatnonzero(panel.chrom[distinct] == chrom)
            for run in _runs(own[np.argsort(places[distinct[own]], kind="stable")], HELD // panel.people):
                scores[run] = _sums(panel, distinct[run], every, places, window)
                bar.update(len(run))
    return scores[which]


def _sums(panel: Panel, targets: np.ndarray, every: np.ndarray, places: np.ndarray, window: float) -> np.ndarray:
    """For targets and a chromosome's rows, both in order. Each run of those rows is read once."""
    ours, at, people = unit_genotypes(panel, targets)[0], places[targets].astype(float), panel.people
    tensor, sums = functools.partial(torch.as_tensor, device="cpu"), np.zeros(len(targets))
    for run in _runs(every, RUN):
        there = places[run].astype(float)
        near = slice(np.searchsorted(at, there[0] - window * 1.001), np.searchsorted(at, there[-1] + window * 1.001))
        if near.start == near.stop:
            continue
        theirs, frequencies = unit_genotypes(panel, run)
        varies = (frequencies > 0) & (frequencies < 1)
        theirs, there = theirs[tensor(varies)], there[varies]
        for first in range(near.start, near.stop, RUN):
            own = slice(first, min(first + RUN, near.stop))
            inside = (tensor(at[own])[:, None] - tensor(there)).abs_() <= window
            squares = (ours[own] @ theirs.T).square_().mul_(inside).sum(1).double()
            # r² overstates by (1 − r²)/(people − 2).
            sums[own] += ((squares * (people - 1) - inside.sum(1)) / max(people - 2, 1)).numpy()
    return sums


def unit_genotypes(panel: Panel, rows: np.ndarray) -> tuple[Tensor, np.ndarray]:
    """Centred counts of length 1, with a missing call at the mean; and the frequencies, 0 without variation."""
    counts = torch.from_numpy(panel.genotypes(rows))
    values, called = counts.clamp(min=0).float(), None if counts.min() >= 0 else counts >= 0
    means = values.sum(1).double() / (counts.shape[1] if called is None else called.sum(1).clamp(min=1))
    values = values.sub_(means.float()[:, None]) if called is None else values.sub_(means.float()[:, None]).mul_(called)
    lengths = torch.linalg.vector_norm(values, dim=1, keepdim=True)
    return values.div_(lengths.clamp(min=1e-3)), (means / 2 * (lengths[:, 0] > 1e-3)).numpy()


def _thinned(values: np.ndarray, most: int) -> np.ndarray:
    return values if len(values) <= most else values[np.arange(most) * len(values) // most]


def _runs(values: np.ndarray, size: int) -> list[np.ndarray]:
    return np.array_split(values, -(-len(values) // max(size, 1)))
