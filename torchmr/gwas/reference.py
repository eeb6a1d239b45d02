"""What else a panel gives: the signed LD matrix, proxies, and random variants."""

import os

import numpy as np
import pandas as pd

from torchmr import defaults
from torchmr.data.options import between
from torchmr.gwas.alleles import Policy, Records, match
from torchmr.gwas.clump import LEAST_COPIES, leaders
from torchmr.gwas.harmonise import Harmoniser
from torchmr.gwas.linkage import haplotype_r
from torchmr.gwas.panel import Panel
from torchmr.gwas.variants import completed
from torchmr.io.notes import collecting

PanelSource = str | os.PathLike[str] | Panel
MOST_LINKED = 20_000
NOT_IN_PANEL, NOT_VARYING = "it is not in the panel", "it does not vary in the panel"
MOST_PROXIES = 50  # for each variant
BACKGROUND_R2, BACKGROUND_KB = 0.1, 500


def ld_matrix(
    variants: pd.DataFrame,
    panel: PanelSource,
    palindromes: Policy = defaults.PALINDROMES,
    missing: str = defaults.MISSING,
) -> pd.DataFrame:
    """The genotypes' correlations in the panel, signed for each variant's `effect_allele`, and labelled by `snp`.

    It takes index variants or an instrument table, without the rows that are `dropped`. Variants on different
    chromosomes get exactly 0, and so do those that the panel lacks if they were clumped with `missing="distance"`.
    Give the DataFrame itself to `Pairs` or `with_ld`: its `attrs["panel_size"]` lets a fit allow for the panel's size.
    """
    panel = Panel.open(panel)
    frequency = next((name for name in variants if str(name).startswith("eaf")), "eaf")
    table = completed(variants.rename(columns={frequency: "eaf"}), "The table", ["effect_allele"])
    table = table[table["dropped"].isna()].drop_duplicates(["snp", "effect_allele"]).reset_index(drop=True)
    names = table["snp"]
    if not names.is_unique:  # exposures differ in their effect alleles
        names = names.mask(names.duplicated(keep=False), names + "_" + table["effect_allele"])
    matrix, reasons = signed_ld(table, panel, palindromes, missing)
    for snp, reason in zip(table["snp"], reasons, strict=True):
        if reason:
            raise ValueError(
                f"The LD of {snp} has no known sign: {reason}. Leave it out, or choose another palindrome policy."
            )
    labelled = pd.DataFrame(matrix, index=names.tolist(), columns=names.tolist())
    labelled.attrs["panel_size"] = panel.people
    return labelled


def scaled_genotypes(counts: np.ndarray, dtype: type = float) -> tuple[np.ndarray, np.ndarray]:
    """Each variant's mean, and its counts centred and of length 1, or 0 if they do not vary. A missing call is 0."""
    missing = counts < 0
    centred: np.ndarray = counts.clip(min=0).astype(dtype, order="C")
    with np.errstate(invalid="ignore"):
        means = centred.sum(1) / (counts.shape[1] - np.count_nonzero(missing, axis=1))
    centred -= means[:, None].astype(dtype)
    centred[missing] = 0
    sizes = np.sqrt(np.einsum("ij,ij->i", centred, centred))
    centred /= np.where(sizes > 0, sizes, 1)[:, None]
    return means, centred


def signed_ld(
    table: pd.DataFrame, panel: Panel, palindromes: Policy, missing: str
) -> tuple[np.ndarray, list[str | None]]:
    """The correlations of a completed table's variants, and for any that has none, why."""
    if len(table) > MOST_LINKED:
        raise ValueError(f"An LD matrix takes up to {MOST_LINKED:,} variants, not {len(table):,}.")
    rows = panel.locate(table)
    scaled = scaled_genotypes(panel.genotypes(rows.clip(min=0)))[1]
    ours = Records.of(table).without_frequency(panel.check_frequencies(table, rows))
    matches = match(ours, panel.records(rows.clip(min=0)), palindromes)
    found = [matches.kinds[code] for code in matches.codes]
    reasons: list[str | None] = []
    for row, each, varies in zip(rows, found, np.count_nonzero(scaled, axis=1), strict=True):
        if row < 0:
            reasons.append(NOT_IN_PANEL)
        else:
            reasons.append(each.reason or (None if varies else NOT_VARYING))
    scaled *= matches.sign[:, None]
    matrix = scaled @ scaled.T * (panel.chrom[rows, None] == panel.chrom[rows])
    if missing == "distance":  # which has left these far from all the others
        alone = (rows < 0) | (panel.planes(rows)[1] < LEAST_COPIES)
        matrix = np.where(alone[:, None] | alone, np.eye(len(rows)), matrix)
        reasons = [None if is_alone else reason for is_alone, reason in zip(alone, reasons, strict=True)]
    return matrix, reasons


def find_proxies(
    variants: pd.DataFrame, panel: PanelSource, r2: float = 0.8, kb: float = 500, *, strict: bool = True
) -> pd.DataFrame:
    """Each variant's best neighbours in the panel: GWAS columns for the proxy, with `target` (a panel row) and `r`."""
    panel, least = Panel.open(panel), between("r2", r2, 0.1, 1, ends=True)
    targets, rows, correlations = list[int](), list[int](), list[float]()
    for target in sorted(set(panel.locate(completed(variants, "The table", ()), strict).tolist()) - {-1}):
        near = panel.near(target, 1000 * kb)
        planes, copies = panel.planes(near)
        r = np.where(
            (near == target) | (copies < LEAST_COPIES),
            0,
            np.nan_to_num(haplotype_r(planes[np.searchsorted(near, target)], planes)),
        )
        order = np.lexsort((np.abs(panel.pos[near] - panel.pos[target]), -np.round(r**2, 9)))[:MOST_PROXIES]
        order = order[r[order] ** 2 >= least - 1e-9]
        targets, rows, correlations = (
            targets + [target] * len(order),
            rows + near[order].tolist(),
            correlations + r[order].tolist(),
        )
    frequencies = panel.records(np.array(rows, dtype=int)).frequency
    return (
        panel.variants(np.array(rows))
        .assign(eaf=frequencies, target=np.array(targets, dtype=int), r=np.array(correlations, dtype=float))
        .reset_index(drop=True)
    )


class StandIns:
    """Makes GWAS records for the targets of `find_proxies`, each from its best proxy that a study has."""

    def __init__(self, proxies: pd.DataFrame, panel: Panel, palindromes: Policy) -> None:
        self.panel, self.proxies = panel, proxies.drop_duplicates(["target", "snp", "pos"], ignore_index=True)
        # Each target counts as a trait of its own, since two may share a proxy.
        table = completed(self.proxies.assign(beta=0.0, se=1.0, trait=self.proxies["target"]), "", ())
        self.harmoniser = Harmoniser(table, "exposure", palindromes)

    def __call__(self, gwas: pd.DataFrame) -> pd.DataFrame:
        with collecting([]):
            aligned = self.harmoniser.align({"outcome": gwas})
        trusted = ~np.isin(self.harmoniser.ours.group, list(aligned.troubles))
        table = self.harmoniser.table(aligned)
        best = table[table["dropped"].isna() & trusted].drop_duplicates("exposure")
        r, rows = self.proxies["r"].to_numpy(float)[best.index], best["exposure"].to_numpy(int)
        target, frequency = self.panel.variants(rows), best["eaf_outcome"].to_numpy()
        with_effect = best["effect_allele"].where(r > 0, best["other_allele"]).to_numpy(str)
        alleles = [f"{ours}={theirs}" for ours, theirs in zip(target["effect_allele"], with_effect, strict=True)]
        return target.assign(
            beta=best["beta_outcome"].to_numpy() * np.sign(r),
            eaf=np.where(r > 0, frequency, 1 - frequency),
            **{column: best[f"{column}_outcome"].to_numpy() for column in ("se", "neg_log10_p", "n")},
            proxy_snp=pd.array(best["snp"].to_numpy(str), "string"),
            proxy_r2=r**2,
            proxy_alleles=pd.array(alleles, "string"),
        )


def random_variants(panel: PanelSource, count: int, seed: int = 0, further: int = 0) -> pd.DataFrame:
    """Up to `count` of the panel's variants, drawn at random. Those marked `pruned` are not in LD.

    A `further` draw adds variants without changing which are marked.
    """
    panel = Panel.open(panel)
    generator = np.random.default_rng(seed)
    rows = generator.choice(len(panel), min(count, len(panel)), replace=False)
    every = np.ones(len(rows), dtype=bool)
    leader = leaders(
        panel.planes(rows)[0], panel.chrom[rows], panel.pos[rows], every, ~every, BACKGROUND_R2, 1000 * BACKGROUND_KB
    )[0]
    drawn = np.union1d(rows, generator.choice(len(panel), min(further, len(panel)), replace=False))
    return panel.variants(drawn).assign(pruned=np.isin(drawn, rows[leader == np.arange(len(rows))]))
