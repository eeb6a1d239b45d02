"""What else a panel gives: the signed LD matrix, proxies, and random variants."""

import os

import numpy as np
import pandas as pd

from torchmr.data.options import between
from torchmr.gwas.alleles import Policy, Records, match
from torchmr.gwas.clump import leaders, panel_planes
from torchmr.gwas.harmonise import harmonise
from torchmr.gwas.linkage import haplotype_r
from torchmr.gwas.panel import Panel
from torchmr.gwas.variants import completed

PanelSource = str | os.PathLike[str] | Panel
MOST_LINKED = 20_000
MOST_PROXIES = 50  # for each variant
BACKGROUND_R2, BACKGROUND_KB = 0.1, 500


def ld_matrix(variants: pd.DataFrame, panel: PanelSource, palindromes: Policy = "frequency") -> pd.DataFrame:
    """The genotypes' correlations in the panel, signed for each variant's `effect_allele`, and labelled by `snp`.

    It takes index variants or an instrument table, without the rows that are `dropped`. Variants on different
    chromosomes get exactly 0.
    """
    panel = Panel.open(panel)
    frequency = next((name for name in variants if str(name).startswith("eaf")), "eaf")
    table = completed(variants.rename(columns={frequency: "eaf"}), "The table", ["effect_allele"])
    table = table[table["dropped"].isna()].drop_duplicates(["snp", "effect_allele"]).reset_index(drop=True)
    if len(table) > MOST_LINKED or not table["snp"].is_unique:
        raise ValueError(f"An LD matrix takes up to {MOST_LINKED:,} variants, each with one effect allele.")
    rows = panel.locate(table)
    genotypes = panel.genotypes(rows.clip(min=0))
    ours = Records.of(table).without_frequency(panel.check_frequencies(table, rows))
    matches = match(ours, panel.records(rows.clip(min=0)), palindromes)
    found = [matches.kinds[code] for code in matches.codes]
    values = np.ma.masked_less(genotypes, 0).astype(float)
    centred = (values - values.mean(1, keepdims=True)).filled(0)
    sizes = np.linalg.norm(centred, axis=1)
    for snp, row, each, size in zip(table["snp"], rows, found, sizes, strict=True):
        if row < 0 or not each.sign or not size:
            reason = "it is not in the panel" if row < 0 else each.reason or "it does not vary in the panel"
            raise ValueError(
                f"The LD of {snp} has no known sign: {reason}. Leave it out, or choose another palindrome policy."
            )
    scaled = centred * (matches.sign / sizes)[:, None]
    matrix = scaled @ scaled.T * (panel.chrom[rows, None] == panel.chrom[rows])
    return pd.DataFrame(matrix, index=table["snp"].tolist(), columns=table["snp"].tolist())


def find_proxies(variants: pd.DataFrame, panel: PanelSource, r2: float = 0.8, kb: float = 500) -> pd.DataFrame:
    """Each variant's best neighbours in the panel: GWAS columns for the proxy, with `target` (a panel row) and `r`."""
    panel, least = Panel.open(panel), between("r2", r2, 0.1, 1, ends=True)
    targets, rows, correlations = list[int](), list[int](), list[float]()
    for target in set(panel.locate(completed(variants, "The table", ())).tolist()) - {-1}:
        near = np.flatnonzero(
            (panel.chrom == panel.chrom[target]) & (np.abs(panel.pos - panel.pos[target]) < 1000 * kb)
        )
        planes = panel_planes(panel, near)
        r = np.where(near == target, 0, np.nan_to_num(haplotype_r(planes[np.searchsorted(near, target)], planes)))
        order = np.lexsort((np.abs(panel.pos[near] - panel.pos[target]), -np.round(r**2, 9)))[:MOST_PROXIES]
        order = order[r[order] ** 2 >= least - 1e-9]
        targets, rows, correlations = (
            targets + [target] * len(order),
            rows + near[order].tolist(),
            correlations + r[order].tolist(),
        )
    frequencies = panel.records(np.array(rows, dtype=int)).frequency
    return panel.variants.iloc[rows].assign(eaf=frequencies, target=targets, r=correlations).reset_index(drop=True)


def stand_ins(
    proxies: pd.DataFrame, gwas: pd.DataFrame, panel: PanelSource, palindromes: Policy = "frequency"
) -> pd.DataFrame:
    """GWAS records for the targets of `find_proxies`, each from its best proxy that `gwas` has."""
    panel = Panel.open(panel)
    # Each target counts as a trait of its own, since two may share a proxy.
    aligned = harmonise(
        proxies.assign(beta=0.0, se=1.0, trait=proxies["target"]), gwas, palindromes=palindromes, quiet=True
    )
    best = aligned[aligned["dropped"].isna()].drop_duplicates("exposure")
    r, rows = proxies["r"].iloc[best.index].to_numpy(float), best["exposure"].to_numpy(int)
    target, frequency = panel.variants.iloc[rows].reset_index(drop=True), best["eaf_outcome"].to_numpy()
    with_effect = best["effect_allele"].where(r > 0, best["other_allele"]).to_numpy(str)
    return target.assign(
        beta=best["beta_outcome"].to_numpy() * np.sign(r),
        eaf=np.where(r > 0, frequency, 1 - frequency),
        **{column: best[f"{column}_outcome"].to_numpy() for column in ("se", "neg_log10_p", "n")},
        proxy_snp=best["snp"].to_numpy(str),
        proxy_r2=r**2,
        proxy_alleles=[f"{ours}={theirs}" for ours, theirs in zip(target["effect_allele"], with_effect, strict=True)],
    )


def random_variants(panel: PanelSource, count: int, seed: int = 0) -> pd.DataFrame:
    """Up to `count` of the panel's variants, drawn at random and then pruned for LD."""
    panel = Panel.open(panel)
    rows = np.random.default_rng(seed).choice(len(panel.pos), min(count, len(panel.pos)), replace=False)
    every = np.ones(len(rows), dtype=bool)
    leader = leaders(
        panel_planes(panel, rows),
        panel.chrom[rows],
        panel.pos[rows],
        every,
        ~every,
        BACKGROUND_R2,
        1000 * BACKGROUND_KB,
    )
    return panel.variants.iloc[np.sort(rows[leader == np.arange(len(rows))])].reset_index(drop=True)
