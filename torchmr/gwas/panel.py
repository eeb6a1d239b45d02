"""A reference panel in PLINK 1 or 2 files."""

import functools
import glob
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from torchmr.data.table import TableError
from torchmr.gwas.alleles import Record, match
from torchmr.gwas.values import chromosomes
from torchmr.gwas.variants import candidates, records

COMPANIONS = {".bed": (".bim", ".fam"), ".pgen": (".pvar", ".psam")}


class Panel:
    """`variants` has the GWAS table's names, the counted allele as `effect_allele`. Only founders are used."""

    def __init__(self, files: tuple[Path, ...]) -> None:
        self.files, self.name = files, str(files[0].with_suffix("")) + " ..." * (len(files) > 1)
        tables = [_variants(path.with_suffix(COMPANIONS[path.suffix][0])) for path in files]
        self.starts = np.cumsum([0, *map(len, tables)])
        self.variants = pd.concat(tables, ignore_index=True)
        self.founders = [_founders(path.with_suffix(COMPANIONS[path.suffix][1])) for path in files]
        self.chrom, self.pos = pd.factorize(self.variants["chrom"])[0], self.variants["pos"].to_numpy(np.int64)
        self._ids = pd.Index(self.variants["snp"].to_numpy(object), dtype=object) if len(self.pos) < 10**6 else None

    @classmethod
    def open(cls, source: "str | os.PathLike[str] | Panel") -> "Panel":
        """A prefix or file; or for a file per chromosome, a folder or a pattern with {chrom} or *."""
        if isinstance(source, Panel):
            return source
        text = os.path.expanduser(source).replace("{chrom}", "*")
        stem = os.path.join(text, "*") if os.path.isdir(text) else text
        for suffix in (".bed", ".bim", ".fam", ".pgen", ".pvar", ".psam"):
            stem = stem.removesuffix(suffix)
        pattern = "*".join(map(glob.escape, stem.split("*")))
        for suffix, companions in COMPANIONS.items():
            if files := tuple(map(Path, sorted(glob.glob(pattern + suffix)))):
                states = [path.with_suffix(part).stat() for path in files for part in (suffix, *companions)]
                return _opened(files, tuple((state.st_size, state.st_ctime_ns, state.st_ino) for state in states))
        raise FileNotFoundError(f"There is no panel {source}: it needs .bed, .bim and .fam, or .pgen, .pvar and .psam.")

    def locate(self, gwas: pd.DataFrame, strict: bool = True) -> np.ndarray:
        """Each variant's row in the panel, or -1. An id is enough, as for PLINK; a position needs matching alleles."""
        if self._ids is not None and self._ids.is_unique:
            rows = self._ids.get_indexer(pd.Index(gwas["snp"].to_numpy(object, na_value=""), dtype=object))
            if (rows >= 0).all():
                return rows
        pairs = candidates(gwas, self.variants, f"The GWAS and the panel {self.name}" if strict else None)
        left, right = pairs["left"].to_numpy(int), pairs["right"].to_numpy(int)
        ours, theirs = gwas.iloc[left], self.variants.iloc[right].assign(eaf=np.nan)
        same_id = ours["snp"].to_numpy(object, na_value="") == theirs["snp"].to_numpy(object, na_value="")
        same_alleles = [
            match(*pair, "forward").exact for pair in zip(records(ours, False), records(theirs), strict=True)
        ]
        rank = same_id + 2 * np.array(same_alleles, dtype=int)
        order, rows = np.argsort(rank, kind="stable"), np.full(len(gwas), -1)
        rows[left[order]] = np.where(rank[order] > 0, right[order], -1)  # the best of a variant's rows is written last
        return rows

    def genotypes(self, rows: np.ndarray) -> np.ndarray:
        """[variant, person] counts; negative is missing."""
        counts = np.full((len(rows), max(int(each.sum()) for each in self.founders)), -9, dtype=np.int8)
        parts = np.searchsorted(self.starts, rows, side="right") - 1
        for part in np.unique(parts):
            founders, own = self.founders[part], rows[parts == part] - self.starts[part]
            size = self.starts[part + 1] - self.starts[part]
            counts[parts == part, : founders.sum()] = _read(self.files[part], len(founders), size, own)[:, founders]
        return counts

    def records(self, rows: np.ndarray, genotypes: np.ndarray | None = None) -> list[Record]:
        counts = self.genotypes(rows) if genotypes is None else genotypes
        called = (counts >= 0).sum(1)
        frequencies = np.where(called > 0, counts.clip(min=0).sum(1) / np.maximum(2 * called, 1), np.nan)
        return records(self.variants.iloc[rows].assign(eaf=frequencies))


@functools.lru_cache(maxsize=2)
def _opened(files: tuple[Path, ...], state: object) -> Panel:
    return Panel(files)


def _columns(path: Path, usual: list[str]) -> pd.DataFrame:
    """A PLINK text file as text. Its last leading line with a # names its columns, if there is one."""
    with path.open(encoding="utf-8-sig") as stream:
        skip, names, line = 0, usual, stream.readline()
        while line.startswith("#"):
            skip, names, line = skip + 1, line[1:].split(), stream.readline()
    try:
        return pyarrow.csv.read_csv(
            path,
            pyarrow.csv.ReadOptions(skip_rows=skip, column_names=names),
            pyarrow.csv.ParseOptions(delimiter="\t" if "\t" in line else " ", quote_char=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(set(names) - {"POS"}, pa.large_string())),
        ).to_pandas()
    except pa.ArrowInvalid as error:
        raise TableError(f"{path} is not a PLINK file: {error}") from None


def _variants(path: Path) -> pd.DataFrame:
    table = _columns(path, ["CHROM", "ID", "CM", "POS", "ALT", "REF"])
    columns = {
        "snp": table["ID"].astype("string"),
        "chrom": chromosomes(table["CHROM"]),
        "pos": table["POS"].astype("Int64"),
    }
    return pd.DataFrame(
        columns | {"effect_allele": table["ALT"].astype("string"), "other_allele": table["REF"].astype("string")}
    )


def _founders(path: Path) -> np.ndarray:
    table = _columns(path, ["FID", "IID", "PAT", "MAT", "SEX", "PHENO"])
    founders = (table.reindex(columns=["PAT", "MAT"], fill_value="0") == "0").all(axis=1).to_numpy()
    if not founders.any():
        raise TableError(f"{path} has no founders, so LD cannot be estimated from it.")
    return founders


def _read(path: Path, people: int, variants: int, rows: np.ndarray) -> np.ndarray:
    if path.suffix == ".bed":
        from bed_reader import open_bed

        with open_bed(path, iid_count=people, sid_count=int(variants)) as bed:
            return bed.read(np.s_[:, rows], dtype="int8", num_threads=1).T
    try:
        import pgenlib
    except ImportError:
        raise ValueError(f"Reading {path} needs pgenlib, which torchmr's pgen extra installs.") from None
    counts = np.empty((len(rows), people), dtype=np.int8)
    with pgenlib.PgenReader(os.fsencode(path), raw_sample_ct=people) as reader:
        reader.read_list(rows.astype(np.uint32), counts)
    return counts
