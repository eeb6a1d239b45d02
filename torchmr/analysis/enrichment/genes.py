"""Gene sets from files, and each variant's gene."""

import itertools
import os
from pathlib import Path

import numpy as np
import pandas as pd

from torchmr.data.table import TableError
from torchmr.io import table_file

File = str | os.PathLike[str]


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
