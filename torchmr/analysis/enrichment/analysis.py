"""`enrich`."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from torchmr.analysis.enrichment.genes import File, nearest_genes, read_gene_sets
from torchmr.analysis.enrichment.gprofiler import ADDRESS, GProfiler
from torchmr.analysis.multiplicity import adjusted
from torchmr.data.options import between, whole_number
from torchmr.data.result import Result
from torchmr.io.genes import read_genes
from torchmr.io.gwas.values import chromosomes
from torchmr.io.tables import as_table

COLUMNS = [
    "cluster",
    "gene_set",
    "description",
    "set_size",
    "cluster_genes",
    "overlap",
    "pvalue",
    "pvalue_adjusted",
    "genes",
]


@dataclass(frozen=True, repr=False)
class Enrichment:
    result: Result
    variants: pd.DataFrame  # each variant's cluster, its probability, and its gene
    table: pd.DataFrame  # a row for each cluster and gene set, the most significant first

    def effect(self, cluster: int) -> Result:
        """The causal effect if this cluster, counted from 1, is the one free of correlated pleiotropy.

        Its test is the bootstrap's. That is valid for a cluster chosen by its biology, not by its slope or p-value.
        """
        chosen = self.result[f"cluster_{whole_number('cluster', cluster, 1, self.result.slopes.shape[-1])}"]
        if not self.result.settings["n_boot"]:
            raise ValueError("A cluster's test needs the bootstrap. Fit PCMR with n_boot above 0.")
        return chosen

    def __repr__(self) -> str:
        lines = []
        for cluster, slope in enumerate(self.result.slopes.flatten().tolist(), start=1):
            own, sets = (
                self.variants.query("cluster == @cluster"),
                self.table.query("cluster == @cluster and pvalue_adjusted <= 0.05"),
            )
            counts = f"{own['snp'].nunique()} variants, {own['gene'].nunique()} genes, {len(sets)} enriched sets"
            lines.append(f"cluster {cluster}: slope {slope:.3g}, {counts}")
            lines += [
                f"  {row.gene_set}: {row.overlap} of {row.set_size}, adjusted p = {row.pvalue_adjusted:.2g}"
                for row in sets[:5].itertuples()
            ]
        return "\n".join(lines)


def enrich(
    result: Result,
    genes: File | pd.DataFrame | None = None,
    gene_sets: File | None = None,
    *,
    positions: File | pd.DataFrame | None = None,
    kb: float = 100,
    sizes: tuple[int, int] = (5, 2000),
    gprofiler: bool | str = False,
    sources: Sequence[str] = ("GO:BP",),
    timeout: float = 60,
) -> Enrichment:
    """Map the variants of each of PCMR's clusters to genes, and test which gene sets those favour.

    Parameters
    ----------
    result
        PCMR's result for one pair with named variants. Each goes to its likeliest cluster.
    genes, gene_sets, positions
        For working offline: a gene annotation (GTF, GFF3, BED or a table), a GMT file, and a table with the variants'
        `snp, chrom, pos` on the annotation's genome build, such as the instrument table.
    kb, sizes
        How far a variant's nearest gene may be, and the smallest and largest set to test.
    gprofiler, sources, timeout
        True sends the rsIDs and their genes to g:Profiler instead, or to a mirror at this address.
    """
    if not isinstance(result, Result) or result.per_variant is None or "membership" not in result.per_variant.values:
        raise ValueError("Enrichment needs the result of mr.PCMR()(pairs), without brief=True.")
    if result.n_snps.numel() != 1 or "snp" not in result.data.labels or result.estimate.isnan().any():
        raise ValueError("Enrichment needs one fitted pair whose variants have names. For a batch, fit pairs[i].")
    frame = result.to_variant_frame()
    shares = frame.filter(like="membership_").to_numpy()
    variants = pd.DataFrame({"snp": frame["snp"], "cluster": shares.argmax(1) + 1, "probability": shares.max(1)})
    if gprofiler and genes is None and gene_sets is None:
        service = GProfiler(ADDRESS if gprofiler is True else gprofiler, between("timeout", timeout, 0, math.inf))
        variants, table = _online(variants, service, [sources] if isinstance(sources, str) else sources)
    elif not gprofiler and genes is not None and gene_sets is not None and positions is not None:
        variants, table = _offline(
            _placed(variants, positions), read_genes(genes), gene_sets, between("kb", kb, 0, math.inf, ends=True), sizes
        )
    else:
        raise ValueError("Give genes, gene_sets and positions to work offline, or else gprofiler=True.")
    if (mapped := variants["snp"][variants["gene"].notna()].nunique()) < len(frame) / 4:
        problem = f"Only {mapped} of the {len(frame)} variants have a gene. Check their ids and the genome build."
        if not mapped:
            raise ValueError(problem)
        warnings.warn(problem, stacklevel=2)
    table = table.reindex(columns=COLUMNS + [name for name in table if name not in COLUMNS])
    return Enrichment(
        result, variants, table.sort_values(["pvalue_adjusted", "pvalue"], kind="stable", ignore_index=True)
    )


def _placed(variants: pd.DataFrame, source: File | pd.DataFrame) -> pd.DataFrame:
    names = {
        "snp": ("snp",),
        "chrom": ("chrom", "chr", "chromosome", "chr_exposure"),
        "pos": ("pos", "bp", "position", "pos_exposure"),
    }
    table = as_table(source, sum(names.values(), ()))
    found = table.spelled(names)
    chrom, pos = chromosomes(table.texts(found["chrom"])), table.numbers(found["pos"], whole=True)
    places = pd.DataFrame({"snp": table.texts("snp"), "chrom": chrom, "pos": pos})
    places = places[places["snp"].isin(variants["snp"])].dropna().drop_duplicates()
    if (twice := places["snp"].duplicated()).any():
        raise ValueError(f"{table.source} has two positions for {places['snp'][twice].iloc[0]}. Keep one.")
    return variants.merge(places, how="left")


def _offline(
    variants: pd.DataFrame, genes: pd.DataFrame, source: File, kb: float, sizes: tuple[int, int]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The hypergeometric test among the annotation's genes that are in any set, corrected over all the rows."""
    from scipy.stats import hypergeom

    sets, named = read_gene_sets(source), genes["gene"].str.upper()
    universe = set(named) & set().union(*(members for _, members in sets.values()))
    tested = {
        name: (about, own)
        for name, (about, members) in sets.items()
        if sizes[0] <= len(own := members & universe) <= sizes[1]
    }
    if not tested:
        raise ValueError(
            f"No set of {source} has {sizes[0]} to {sizes[1]} of the annotation's genes. Both must name genes alike, "
            f"and the annotation has names such as {genes['gene'].iloc[0]}."
        )
    # A gene that no set can hold, such as a lncRNA inside a coding gene, must not take a variant from that.
    variants, rows = variants.join(nearest_genes(variants, genes[named.isin(universe)], kb)), []
    for cluster, mapped in variants.groupby("cluster"):
        chosen = set(mapped["gene"].dropna().str.upper()) & universe
        for name, (about, members) in tested.items():
            both = sorted(chosen & members)
            rows.append((cluster, name, about, len(members), len(chosen), len(both), " ".join(both)))
    table = pd.DataFrame(rows, columns=[*COLUMNS[:6], "genes"])
    table["pvalue"] = hypergeom.sf(table["overlap"] - 1, len(universe), table["set_size"], table["cluster_genes"])
    return variants, table.assign(pvalue_adjusted=adjusted(table["pvalue"].to_numpy())[0])


def _online(variants: pd.DataFrame, service: GProfiler, sources: Sequence[str]) -> tuple[pd.DataFrame, pd.DataFrame]:
    rsids = variants["snp"][variants["snp"].astype(str).str.fullmatch(r"rs\d+")].tolist()
    variants = variants.merge(service.genes(rsids), how="left")
    genes = variants.dropna(subset="gene").groupby("cluster")["gene_id"].unique()
    tables = [
        service.gene_sets(list(own), sources).assign(cluster=cluster, cluster_genes=len(own))
        for cluster, own in zip(genes.index, genes, strict=True)
    ]
    return variants, pd.concat(tables) if tables else pd.DataFrame()
