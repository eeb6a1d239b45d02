"""Choosing variants by their z-scores plus noise.

A variant survives clumping only if its neighbours were not chosen, and their errors are its own in part. With noise
that is independent between variants, that is a selection which no correction sees. So the noise gets the errors' LD:
then z − noise/η is independent of every z + η·noise, and so of whatever is chosen from those.
"""

import math
import zlib
from typing import Any

import numpy as np
import pandas as pd

from torchmr.engine.selection import z_of
from torchmr.gwas.alleles import Policy, Records, match
from torchmr.gwas.ld_scores import unit_genotypes
from torchmr.gwas.panel import Panel
from torchmr.gwas.variants import completed

NOISE_REACH = 5.0  # sds
READ_TOGETHER = 4_000_000  # genotypes


def loosest_p(variant_set: dict[str, Any]) -> float | None:
    """The largest p-value of a variant that has a chance of being chosen."""
    if variant_set["eta"] is None:
        return variant_set["p"]
    return math.erfc(max(0, z_of(variant_set["p"]) - NOISE_REACH * variant_set["eta"]) / math.sqrt(2))


def with_noise(gwas: pd.DataFrame, panel: Panel, palindromes: Policy, seed: int) -> pd.DataFrame:
    """With `selection_noise`, a standard normal for the allele that raises the trait; NaN where LD has no sign."""
    table = completed(gwas, "The GWAS", ())
    rows = panel.locate(table, strict=False)
    found, noise, frequency = np.flatnonzero(rows >= 0), *np.full((2, len(table)), np.nan)
    for chrom in np.unique(panel.chrom[rows[found]]):
        people = np.random.default_rng([seed, zlib.crc32(panel.chromosomes[chrom].encode())]).normal(size=panel.people)
        own = found[panel.chrom[rows[found]] == chrom]
        for run in np.array_split(own, 1 + len(own) * panel.people // READ_TOGETHER):
            genotypes, frequency[run] = unit_genotypes(panel, rows[run])
            noise[run] = np.where(frequency[run] > 0, genotypes.numpy() @ people, np.nan)
    sign = match(Records.of(table), Records.of(panel.variants(rows.clip(min=0)), frequency), palindromes).sign
    return gwas.assign(selection_noise=np.where(sign == 0, np.nan, noise * sign * np.sign(table["beta"].to_numpy())))


@np.errstate(all="ignore")
def passes(table: pd.DataFrame, p: float, eta: float) -> np.ndarray:
    return np.abs(np.abs(table["beta"] / table["se"]) + eta * table["selection_noise"]).to_numpy() > z_of(p)
