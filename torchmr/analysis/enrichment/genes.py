"""Gene annotations and gene sets from files, and each variant's gene."""

import itertools
import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from torchmr.data.table import Table, TableError
from torchmr.io import table_file
from torchmr.io.gwas.values import chromosomes
from torchmr.io.tables import as_table

File = str | os.PathLike[str]
SPELLINGS = {
    "gene": ("gene_name", "symbol", "gene_symbol", "hgnc_symbol", "gene", "name", "gene_id", "gene_stable_id"),
    "chrom": ("chrom", "chr", "chromosome", "chromosome_name", "chromosome/scaffold_name", "seqnames"),
    "start": ("start", "gene_start", "gene_start_(bp)", "start_position"),
    "end": ("end", "stop", "gene_end", "gene_end_(bp)", "end_position"),
}


def read_genes(source: File | pd.DataFrame) -> pd.DataFrame:
    """`gene, chrom, start, end`, counted from 1, from GTF, GFF3, BED or a table with a header."""
    path = Path("" if isinstance(source, pd.DataFrame) else source).expanduser()
    kind = Path(path.name.lower().removesuffix(".gz")).suffix
    table = (
        _headless(path, kind)
        if kind in (".gtf", ".gff", ".gff3", ".bed")
        else as_table(source, sum(SPELLINGS.values(), ()))
    )
    found = table.spelled(SPELLINGS)
    texts: dict[str, Any] = {role: table.texts(found[role]) for role in ("gene", "chrom")}
    genes = pd.DataFrame(texts | {role: table.numbers(found[role], whole=True) for role in ("start", "end")})
    if (backwards := genes["end"] < genes["start"]).any():
        raise table.error(found["end"], int(backwards.argmax()), "is before the gene's start.")
    genes = genes.assign(chrom=chromosomes(genes["chrom"]))[~table.commented()].dropna().drop_duplicates()
    if genes.empty:
        raise TableError(f"{table.source} has no genes with a name and a position.")
    return genes.reset_index(drop=True)


def _headless(path: Path, kind: str) -> Table:
    with table_file.explained(path):
        text = (
            line for line in table_file.lines(path) if line.strip() and not line.startswith(("#", "track ", "browser "))
        )
        if kind == ".bed":
            rows = [line.split()[:4] for line in text]
        else:
            rows = [line.rstrip("\n").split("\t") for line in text if "\tgene\t" in line]
    if not rows or any(len(row) < (4 if kind == ".bed" else 9) for row in rows):
        needs = (
            "a chromosome, start, end and name in every row"
            if kind == ".bed"
            else "rows of the type gene, with nine tab-separated cells"
        )
        raise TableError(f"{path} needs {needs}.")
    places = (
        {"chrom": 0, "start": 1, "end": 2, "gene": 3}
        if kind == ".bed"
        else {"chrom": 0, "start": 3, "end": 4, "gene": 8}
    )
    frame = pd.DataFrame({name: [row[place] for row in rows] for name, place in places.items()})
    table = Table(frame, str(path), lambda row: f"gene {row + 1}")
    if kind == ".bed":  # which counts its starts from 0
        frame["start"] = table.numbers("start", whole=True) + 1
    else:
        frame["gene"] = frame["gene"].str.extract(r'(?:^|;)\s*(?:gene_name|Name|gene)[ =]"?([^";]+)')[0]
    return table


def read_gene_sets(source: File) -> dict[str, tuple[str, set[str]]]:
    """A GMT file's description and genes by each set's name. Genes are in upper case."""
    path, sets = Path(source).expanduser(), dict[str, tuple[str, set[str]]]()
    with table_file.explained(path), table_file.open_text(path) as stream:
        for number, line in enumerate(stream, start=1):
            name, *cells = (cell.strip().strip('"') for cell in line.split("\t"))
            if any(cells[1:]) and not name.startswith("#"):
                if name in sets:
                    raise TableError(f"{path}, line {number}: the set {name} is there twice. Keep one.")
                sets[name] = cells[0], {gene.upper() for gene in cells[1:] if gene}
    if not sets:
        raise TableError(f"{path} is not a GMT file: each line is a name, a description and genes, separated by tabs.")
    return sets


def nearest_genes(variants: pd.DataFrame, genes: pd.DataFrame, kb: float) -> pd.DataFrame:
    """Each variant's nearest `gene` within `kb`, and its `distance`. Of those it lies in, the one centred nearest.

    One gene for a variant keeps a row of related genes at a single locus from passing for many signals.
    """
    gene, distance = np.full(len(variants), None), np.full(len(variants), np.nan)
    by_chrom = {chrom: own.sort_values("gene").to_dict("list") for chrom, own in genes.groupby("chrom")}
    arrays = {chrom: [np.array(own[name]) for name in ("gene", "start", "end")] for chrom, own in by_chrom.items()}
    for row, chrom, pos in zip(itertools.count(), variants["chrom"], variants["pos"]):
        if chrom in arrays and not np.isnan(pos):
            names, starts, ends = arrays[chrom]
            gaps = np.maximum(starts - pos, pos - ends).clip(min=0)
            best = np.lexsort((abs(starts + ends - 2 * pos), gaps))[0]
            if gaps[best] <= 1000 * kb:
                gene[row], distance[row] = str(names[best]), gaps[best]
    return pd.DataFrame({"gene": pd.array(gene, "str"), "distance": distance}, index=variants.index)
