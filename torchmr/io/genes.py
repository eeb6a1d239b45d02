"""Where genes are, from an annotation file."""

import functools
from pathlib import Path
from typing import Any

import pandas as pd

from torchmr.data.table import Table, TableError
from torchmr.data.vocabulary import plain
from torchmr.io import table_file
from torchmr.io.checksums import file_state
from torchmr.io.gwas.values import chromosomes
from torchmr.io.tables import File, as_table

IDS = ("gene_id", "gene_stable_id", "ensembl_gene_id", "phenotype_id", "molecular_trait_id")
OWN_COLUMNS = {"gene": "gene_id", "genesymbol": "gene_name", "genechr": "chrom", "genepos": "start"}
SPELLINGS = {
    "gene": ("gene_name", "symbol", "gene_symbol", "hgnc_symbol", "gene", "name", *IDS),
    "chrom": ("chrom", "chr", "chromosome", "chromosome_name", "chromosome/scaffold_name", "seqnames"),
    "start": ("start", "gene_start", "gene_start_(bp)", "start_position"),
    "end": ("end", "stop", "gene_end", "gene_end_(bp)", "end_position"),
}


def read_genes(source: File | pd.DataFrame, every_name: bool = False) -> pd.DataFrame:
    """`gene, chrom, start, end`, counted from 1, from GTF, GFF3, BED or a table with a header.

    With `every_name`, a gene has a row under its symbol and another under its id.
    """
    path = Path("" if isinstance(source, pd.DataFrame) else source).expanduser()
    kind = Path(path.name.lower().removesuffix(".gz")).suffix
    if kind in (".gtf", ".gff", ".gff3", ".bed"):
        table = _headless(path, kind)
    elif not isinstance(source, pd.DataFrame) and (placed := _from_qtl_file(path, str(file_state(path)))) is not None:
        table = Table(placed, str(path), lambda row: f"gene {row + 1}")
    else:
        table = as_table(source, sum(SPELLINGS.values(), ()))
    found = table.spelled(SPELLINGS)
    texts: dict[str, Any] = {role: table.texts(found[role]) for role in ("gene", "chrom")}
    genes = pd.DataFrame(texts | {role: table.numbers(found[role], whole=True) for role in ("start", "end")})
    if (backwards := genes["end"] < genes["start"]).any():
        raise table.error(found["end"], int(backwards.argmax()), "is before the gene's start.")
    genes = genes.assign(chrom=chromosomes(genes["chrom"]))
    others = [genes.assign(gene=table.texts(name)) for name in SPELLINGS["gene"] if every_name and name in table]
    genes = pd.concat([each[~table.commented()] for each in (genes, *others)]).dropna().drop_duplicates()
    if genes.empty:
        raise TableError(f"{table.source} has no genes with a name and a position.")
    return genes.reset_index(drop=True)


@functools.lru_cache(maxsize=1)
def _from_qtl_file(path: Path, state: object) -> pd.DataFrame | None:
    """The genes of a long file that, like eQTLGen's, gives each row's gene and its centre."""
    if path.suffix.lower() in table_file.PARQUET:
        return None
    with table_file.explained(path):
        header = table_file.find_header(path, {*OWN_COLUMNS, *sum(SPELLINGS.values(), ())})
        names = table_file.row_names(path, header)
        taken = [name for name in names if _squeezed(name) in OWN_COLUMNS]
        if not {"gene", "genechr", "genepos"} <= set(map(_squeezed, taken)):
            return None
        parts = [
            table_file.parse_rows(path, header, names, chunk, taken=taken).group_by(taken).aggregate([]).to_pandas()
            for chunk in table_file.chunks(path, header.line, table_file.CHUNK)
        ]
    genes = (
        pd.concat(parts).drop_duplicates(ignore_index=True).rename(columns=lambda name: OWN_COLUMNS[_squeezed(name)])
    )
    return genes.assign(end=genes["start"])


def _squeezed(name: str) -> str:
    return plain(name).replace("_", "")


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
    if kind != ".bed":
        frame["gene_id"] = frame["gene"].str.extract(r'(?:^|;)\s*gene_id[ =]"?([^";]+)')[0]
        frame["gene"] = frame["gene"].str.extract(r'(?:^|;)\s*(?:gene_name|Name|gene)[ =]"?([^";]+)')[0]
    table = Table(frame, str(path), lambda row: f"gene {row + 1}")
    if kind == ".bed":  # which counts its starts from 0
        frame["start"] = table.numbers("start", whole=True) + 1
    return table
