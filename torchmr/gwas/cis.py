"""Each gene's cis window, found by the name of its trait or its file."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from torchmr.io.genes import read_genes

Window = tuple[str, int, int]
LONGEST_GENE = 3_000_000
# In published cis-eQTL and pQTL studies, most leads lie within 100 kb of their gene.
LEAST_GENES, NEARBY, USUAL_DISTANCE = 20, 5_000_000, 100_000


def _key(name: str) -> str:
    """Ensembl's versions differ between releases."""
    return re.sub(r"^(ENS[A-Z]*G\d+)\.\d+$", r"\1", name.strip().upper())


class Genes:
    def __init__(self, file: str, kb: float) -> None:
        self.file, self.margin = file, round(1000 * kb)
        genes = read_genes(file, every_name=True)
        genes = genes.assign(gene=genes["gene"].map(_key))
        # A pseudoautosomal gene is listed on Y too, and its variants only on X.
        genes = genes[(genes["chrom"] != "Y") | ~genes["gene"].isin(genes["gene"][genes["chrom"] == "X"])]
        spans = genes.groupby("gene").agg(
            chrom=("chrom", "first"), start=("start", "min"), end=("end", "max"), places=("chrom", "nunique")
        )
        scattered = (spans.pop("places") > 1) | (spans["end"] - spans["start"] > LONGEST_GENE)
        self.bodies: dict[str, Window | None] = {
            gene: None if several else (chrom, int(start), int(end))
            for (gene, chrom, start, end), several in zip(spans.itertuples(), scattered, strict=True)
        }

    def body(self, name: str) -> Window:
        """By the whole name, a part between commas as in "gene, tissue", or a word as in a protein's file name."""
        for separator in (r"\n", r",", r"[,_\s]", r"[,_\s.:]"):
            keys = [key for key in map(_key, re.split(separator, name)) if key in self.bodies]
            places = {self.bodies[key] for key in keys}
            if len(places) > 1:
                raise LookupError(f"{name} names several genes: {', '.join(keys)}. Give it one name, or a region.")
            if places and (place := places.pop()):
                return place
            if keys:
                raise LookupError(f"The gene file has {keys[0]} in several places. Name the gene by its id.")
        raise LookupError(f"{name or 'The exposure'} is not in the gene file.")

    def around(self, body: Window) -> Window:
        return body[0], max(body[1] - self.margin, 0), body[2] + self.margin

    def check_build(self, bodies: Sequence[Window], tables: Sequence[pd.DataFrame], least_neg_log10_p: float) -> None:
        """Positions from another genome build would move every window off its gene's signal."""
        distances = []
        for (chrom, start, end), gwas in zip(bodies, tables, strict=True):
            strength, pos = gwas["neg_log10_p"].to_numpy(), gwas["pos"].to_numpy(float, na_value=np.nan)
            gaps = np.maximum(start - pos, pos - end).clip(min=0)
            near = np.flatnonzero((strength >= least_neg_log10_p) & (gaps < NEARBY))
            if len(near) and gwas["chrom"].iloc[lead := near[strength[near].argmax()]] == chrom:
                distances.append(gaps[lead])
        if len(distances) >= LEAST_GENES and (usual := np.median(distances)) > USUAL_DISTANCE:
            raise ValueError(
                f"The genes' strongest variants lie a median of {usual / 1000:,.0f} kb from them, so {self.file} is "
                "probably in another genome build. Give one in the exposure's build, after any lifting."
            )
