"""The files of a drug-target scan: genes that act on a disease, genes that only lie near its variants, and others."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from torchmr.data.options import between, seed_number, whole_number
from torchmr.gwas.panel import Panel
from torchmr.gwas.reference import scaled_genotypes
from torchmr.io.export import check_destination, write_table
from torchmr.io.gwas.values import p_of_z

KINDS = ("causal", "linked", "null")
PEOPLE, SPACING, NEIGHBOURS = 500, 1000, 0.95  # of a made-up panel; the last is a correlation of liabilities
QTL_SIZE, DISEASE_SIZE, LEAST_FREQUENCY = 30_000, 100_000, 0.05


class CisFiles(NamedTuple):
    exposure: Path
    outcomes: list[Path]
    genes: Path
    panel: Path
    truth: pd.DataFrame  # each pair's `kind`, `effect`, `z_outcome`, and the `r2` of the two causal variants


def cis(
    folder: str | os.PathLike[str],
    genes: int = 30,
    outcomes: int = 2,
    *,
    variants: int = 100,
    panel: str | os.PathLike[str] | None = None,
    linked_r2: float = 0.3,
    suffix: str = ".tsv",
    seed: int = 0,
) -> CisFiles:
    """Write one long `qtl` file, `disease_1`, ..., `genes.bed` and, unless one is given for its LD, a `panel`.

    Each gene has a run of the panel's `variants`, one of them causal. For a disease, a third of the genes act on it,
    and a third are linked: its own variant is the one whose r² with the gene's is nearest below `linked_r2`.
    """
    whole_number("genes", genes, 1, 10**5)
    size, folder = genes * whole_number("variants", variants, 10, 10**4), Path(folder)
    between("linked_r2", linked_r2, 0, 1)
    diseases = [folder / f"disease_{i + 1}{suffix}" for i in range(whole_number("outcomes", outcomes, 1, 10**4))]
    qtl, annotation = folder / f"qtl{suffix}", folder / "genes.bed"
    folder.mkdir(parents=True, exist_ok=True)
    for path in (qtl, *diseases):
        check_destination(path, False)
    check_destination(annotation, False, (".bed",))
    generator = np.random.default_rng(seed_number(seed))
    source = _write_panel(folder / "panel", genes, variants, generator) if panel is None else Path(panel)
    reference = Panel.open(source)
    if size > len(reference):
        raise ValueError(f"The panel has {len(reference):,} variants, and these genes need {size:,}.")

    rows = (np.arange(genes) * (len(reference) // genes))[:, None] + np.arange(variants)
    z, frequency, truth = np.empty((1 + outcomes, genes, variants)), np.empty((genes, variants)), []
    causal = np.empty(genes, dtype=np.int64)
    for gene, own in enumerate(rows):
        means, scaled = scaled_genotypes(reference.genotypes(own))
        frequency[gene] = means / 2
        common = np.abs(frequency[gene] - 0.5) < 0.5 - LEAST_FREQUENCY
        causal[gene] = np.argmax(
            common + generator.random(variants) * (abs(np.arange(variants) / variants - 0.5) < 0.2)
        )
        r, strength = scaled @ scaled[causal[gene]], generator.uniform(10, 25)
        other = np.where(common & (r**2 <= linked_r2), r**2, -1).argmax()
        z[:, gene] = generator.normal(size=(1 + outcomes, scaled.shape[1])) @ scaled.T
        z[0, gene] += strength * r
        for disease in range(outcomes):
            kind, signal = KINDS[(gene + disease) % 3], generator.uniform(4, 12) * generator.choice([-1, 1])
            variant, signal = other if kind == "linked" else causal[gene], signal * (kind != "null")
            z[1 + disease, gene] += signal * (scaled @ scaled[variant])
            effect = signal / strength * (QTL_SIZE / DISEASE_SIZE) ** 0.5 * (kind == "causal")
            truth.append((f"GENE{gene + 1}", f"disease_{disease + 1}", kind, effect, signal, r[variant] ** 2))

    table = reference.variants(rows.ravel())[["snp", "chrom", "pos", "effect_allele", "other_allele"]]
    table, names = table.assign(eaf=frequency.ravel()), [f"GENE{gene + 1}" for gene in range(genes)]
    spread = (2 * frequency * (1 - frequency)).clip(min=1e-6).ravel()
    for path, scores in zip((qtl, *diseases), z, strict=True):
        people = QTL_SIZE if path == qtl else DISEASE_SIZE
        study = table.assign(beta=scores.ravel() / (spread * people) ** 0.5, se=(spread * people) ** -0.5, n=people)
        study["neg_log10_p"] = p_of_z(scores.ravel())
        write_table(study.assign(gene_id=np.repeat(names, variants)) if path == qtl else study, path)
    places = table.iloc[np.arange(genes) * variants + causal]
    bed = places[["chrom"]].assign(start=(places["pos"] - 5000).clip(lower=0), end=places["pos"] + 5000, gene=names)
    bed.to_csv(annotation, sep="\t", header=False, index=False)
    columns = ["exposure", "outcome", "kind", "effect", "z_outcome", "r2"]
    return CisFiles(qtl, diseases, annotation, source, pd.DataFrame(truth, columns=columns))


def _write_panel(stem: Path, genes: int, variants: int, generator: np.random.Generator) -> Path:
    from bed_reader import to_bed
    from scipy.signal import lfilter

    for part in (".bed", ".bim", ".fam"):
        check_destination(stem.with_suffix(part), False, (part,))
    counts = np.empty((genes, variants, PEOPLE), dtype=np.int8)
    for own in counts:
        noise = generator.standard_normal((2, variants, PEOPLE), dtype=np.float32)
        noise[:, 1:] *= (1 - NEIGHBOURS**2) ** 0.5
        own[:] = (lfilter([1], [1, -NEIGHBOURS], noise, axis=1) < generator.uniform(-0.8, 0.8, (variants, 1))).sum(0)
    gene, place = np.divmod(np.arange(genes * variants), variants)
    columns = {
        "sid": np.char.add("rs", np.arange(1, genes * variants + 1).astype(str)),
        "chromosome": (1 + gene % 22).astype(str),
        "bp_position": 40_000_000
        + gene // 22 * min(2 * SPACING * variants + 10**6, 10**9 * 22 // genes)
        + place * SPACING,
        "allele_1": np.full(len(gene), "A"),
        "allele_2": np.full(len(gene), "G"),
    }
    to_bed(stem.with_suffix(".bed"), counts.reshape(-1, PEOPLE).T, columns)
    return stem
