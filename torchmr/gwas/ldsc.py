"""`ldsc`: heritability, genetic correlation and sample overlap from genome-wide files."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from tqdm import tqdm

from torchmr.analysis.ld_regression import BLOCKS, Scores, Studies, regress
from torchmr.gwas.ld_scores import ld_scores as panel_scores
from torchmr.gwas.ld_scores import regressed
from torchmr.gwas.lookup import IndexedGwas, candidates
from torchmr.gwas.overlap import aligned_z, is_unfiltered
from torchmr.gwas.reference import PanelSource
from torchmr.gwas.variants import completed
from torchmr.inference.tails import normal_log_p
from torchmr.io.gwas.read import read_rows
from torchmr.io.gwas.wanted import Wanted
from torchmr.io.ld_scores import read_ld_scores
from torchmr.io.notes import caution
from torchmr.io.studies import File, listed_studies
from torchmr.io.studies import Studies as Files

AMPLE_VARIANTS, LEAST_VARIANTS, MOST_TRAITS = 200_000, 5 * BLOCKS, 500
ALLELES = ["effect_allele", "other_allele"]


def ldsc(
    files: Files | Mapping[str, pd.DataFrame],
    ld_scores: File | pd.DataFrame | None = None,
    *,
    ld: PanelSource | None = None,
    columns: Mapping[str, str | None] | None = None,
    options: Mapping[str, Mapping[str, Any]] | None = None,
    cache: bool = False,
) -> pd.DataFrame:
    """LD score regression of every trait, and of every two. See docs/ldsc.md.

    Parameters
    ----------
    files
        Genome-wide GWAS: paths, globs, the rows of a manifest, or a mapping from names to paths or to tables from
        `read_gwas`.
    ld_scores : optional
        A folder or prefix of .l2.ldscore files, or a table from `mr.ld_scores`. A column `ld_weight` may hold the LD
        scores among the table's variants alone.
    ld : optional
        Instead, a reference panel to compute them from.
    columns, options, cache : optional
        As for `scan`.

    Returns
    -------
    DataFrame
        A row for each trait with itself, which has its heritability `h2`, and then for each two, with their genetic
        correlation `rg` and their errors' correlation `rho`.
    """
    if (ld_scores is None) == (ld is None):
        raise ValueError("Give either LD scores or a reference panel.")
    if isinstance(ld_scores, pd.DataFrame):
        scores = ld_scores
    else:
        scores = read_ld_scores(ld_scores) if ld_scores is not None else panel_scores(ld or "")
    if "ld_score" not in scores or not scores.attrs.get("M", 0) > 0:
        raise ValueError("A table of LD scores needs the column ld_score, and the number of variants in attrs['M'].")
    m, variants = scores.attrs["M"], completed(scores, "The table of LD scores", ())
    variants = variants[regressed(variants) & variants["ld_score"].notna().to_numpy()].reset_index(drop=True)

    names, z, n = list[str](), list[np.ndarray](), list[np.ndarray]()
    for name, gwas in _traits(files, Wanted.rows_of([variants]), columns, options, cache):
        if len(names) == MOST_TRAITS:
            raise ValueError(f"LD score regression takes up to {MOST_TRAITS} traits at a time.")
        own, rows = aligned_z(IndexedGwas(_with_alleles(variants, gwas)), gwas, name)
        if (count := np.count_nonzero(np.isfinite(own))) < LEAST_VARIANTS:
            raise ValueError(f"{name} has {count:,} of the variants with LD scores. Is it genome-wide, with rsIDs?")
        if not is_unfiltered(own[np.isfinite(own)]):
            raise ValueError(f"{name} has been filtered on its p-values. LD score regression needs the whole GWAS.")
        if count < AMPLE_VARIANTS:
            caution(f"{name} has {count:,} of the variants with LD scores. With under 200,000, estimates are rough.")
        names.append(name)
        z.append(own.astype(np.float32))
        n.append(np.append(gwas["n"].to_numpy(np.float32), np.float32("nan"))[rows])
    return ld_regression(names, np.stack(z), np.stack(n), variants["ld_score"], m, variants.get("ld_weight"))


def ld_regression(names: list[str], z: Any, n: Any, ld_score: Any, m: float, ld_weight: Any = None) -> pd.DataFrame:
    """`ldsc` for [trait, variant] z-scores that are aligned and in genome order, with NaN for missing ones.

    `n` is [trait, variant] or [trait, 1]. A trait whose sizes are all NaN gets no heritability.
    """
    z, n = (torch.as_tensor(each, device="cpu") for each in (z, n))
    sized = torch.stack([~own.isnan().all() for own in n])
    n = n if sized.all() else torch.where(sized[:, None], n, m)
    score, weight = (
        None if own is None else torch.tensor(np.asarray(own, float), device="cpu") for own in (ld_score, ld_weight)
    )
    assert score is not None
    studies = Studies(z, n, Scores.of(score, m, weight))
    found, size = regress(studies, studies), len(names)
    a, b = (np.append(np.arange(size), each) for each in np.triu_indices(size, 1))
    alone, scaled = a == b, (sized[a] & sized[b]).numpy()
    table: dict[str, Any] = {"trait_a": np.array(names)[a], "trait_b": np.array(names)[b]}
    table["n_snps"] = np.where(alone, studies.counts.numpy()[a], np.nan)
    shown = {"h2": (found.slope, alone & scaled), "covariance": (found.slope, ~alone & scaled)}
    shown |= {"intercept": (found.intercept, True), "rg": (found.rg, ~alone), "rho": (found.rho, ~alone)}
    for name, (estimate, rows) in shown.items():
        table[name], table[f"{name}_se"] = (np.where(rows, values.numpy()[a, b], math.nan) for values in estimate)
        if name in ("h2", "rg", "rho"):
            table[f"{name}_pvalue"] = normal_log_p(torch.from_numpy(table[name] / table[f"{name}_se"])).exp().numpy()
    troubles = {
        "too_few_variants": found.intercept.se.isnan(),
        "intercept_not_positive": found.rho.se.isnan(),
        "heritability_not_positive": found.rg.se.isnan(),
    }
    failing = [own.numpy()[a, b] for own in troubles.values()]
    table["status"] = np.select([*failing, alone & ~scaled], [*troubles, "no_sample_size"], "ok")
    return pd.DataFrame(table).astype({"n_snps": "Int64"})


def _traits(files: Any, wanted: Wanted, columns: Any, options: Any, cache: bool) -> Iterator[tuple[str, pd.DataFrame]]:
    if isinstance(files, Mapping) and files and all(isinstance(each, pd.DataFrame) for each in files.values()):
        yield from ((str(name), _with_z(gwas, str(name))) for name, gwas in files.items())
        return
    for study in tqdm(
        listed_studies(files, columns or {}, options or {}), "Reading", delay=1, leave=False, disable=None
    ):
        gwas = read_rows(study, wanted, None, cache)
        if "trait" not in gwas or gwas["trait"].nunique() < 2:
            yield study.name, _with_z(gwas.drop(columns="trait", errors="ignore"), study.name)
        else:
            yield from ((str(name), _with_z(own, str(name))) for name, own in gwas.groupby("trait", sort=False))


def _with_z(gwas: pd.DataFrame, name: str) -> pd.DataFrame:
    """A z-score without a frequency has no effect size, and here needs none."""
    gwas = completed(gwas, name, ["effect_allele"])
    if "z" not in gwas:
        return gwas
    return gwas.assign(beta=gwas["beta"].fillna(gwas["z"]), se=gwas["se"].mask(gwas["beta"].isna(), 1.0))


def _with_alleles(variants: pd.DataFrame, gwas: pd.DataFrame) -> pd.DataFrame:
    """Published scores have no alleles, so a variant takes those of the first study that has it."""
    if (lacking := variants["effect_allele"].isna().to_numpy()).any():
        found = candidates(IndexedGwas(variants), IndexedGwas(gwas))
        new = lacking[found.left] & (np.bincount(found.left, minlength=len(variants))[found.left] == 1)
        source = np.full(len(variants), -1)
        source[found.left[new]] = found.right[new]
        for column in ALLELES:
            variants[column] = variants[column].fillna(pd.Series(gwas[column].array.take(source, allow_fill=True)))
    return variants
