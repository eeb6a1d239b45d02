"""A reference panel in PLINK 1 or 2 files."""

import functools
import glob
import itertools
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from torchmr.data.table import TableError
from torchmr.gwas.alleles import Records, frequencies_inverted, match
from torchmr.gwas.linkage import allele_frequencies, bit_planes
from torchmr.gwas.lookup import IndexedGwas, best, candidates, refuse
from torchmr.io.gwas.values import chromosomes
from torchmr.io.notes import caution

COMPANIONS = {".bed": (".bim", ".fam"), ".pgen": (".pvar", ".psam")}
CHECKED = 300  # variants from which a study's frequencies are judged


class Panel:
    """`variants` has the GWAS table's names, the counted allele as `effect_allele`. Only founders are used."""

    def __init__(self, files: tuple[Path, ...]) -> None:
        self.files, stem = files, str(files[0].with_suffix(""))
        self.name = stem if len(files) == 1 else f"{stem} ..."
        tables = [_variants(path.with_suffix(COMPANIONS[path.suffix][0])) for path in files]
        self.starts = np.cumsum([0, *map(len, tables)])
        self.variants = pd.concat(tables, ignore_index=True)
        self.founders = [_founders(path.with_suffix(COMPANIONS[path.suffix][1])) for path in files]
        self.chrom, self.chromosomes = pd.factorize(self.variants["chrom"])
        self.pos = self.variants["pos"].to_numpy(np.int64)
        self._check_parts()
        self.lookup = IndexedGwas(self.variants)
        self._frequencies: dict[int, float] = {}  # by row, since a scan asks for the same ones for every outcome

    def _check_parts(self) -> None:
        """A panel's files are its chromosomes, and not several populations."""
        if len(self.files) == 1:
            return
        places = np.split(self.chrom * 2**32 + self.pos, self.starts[1:-1])
        for (one, ours), (other, theirs) in itertools.combinations(zip(self.files, places, strict=True), 2):
            begin_alike = len(ours) and len(theirs) and ours[0] >> 32 == theirs[0] >> 32
            if begin_alike and 10 * len(np.intersect1d(ours, theirs)) > min(len(ours), len(theirs)):
                raise TableError(
                    f"{one} and {other.name} hold the same variants, so they are not parts of one panel. Name one "
                    f"of: {', '.join(file.stem for file in self.files[:30])}."
                )

    @classmethod
    def open(cls, source: "str | os.PathLike[str] | Panel") -> "Panel":
        """A prefix or file; or for a file per chromosome, a folder or a pattern with {chrom} or *."""
        if isinstance(source, Panel):
            return source
        paths = cls.paths_of(source)
        states = tuple((state.st_size, state.st_ctime_ns, state.st_ino) for state in map(Path.stat, paths))
        return _opened(tuple(path for path in paths if path.suffix in COMPANIONS), states)

    @staticmethod
    def paths_of(source: str | os.PathLike[str]) -> list[Path]:
        text = os.path.expanduser(source).replace("{chrom}", "*")
        stem = os.path.join(text, "*") if os.path.isdir(text) else text
        for suffix in (".bed", ".bim", ".fam", ".pgen", ".pvar", ".psam"):
            stem = stem.removesuffix(suffix)
        pattern = "*".join(map(glob.escape, stem.split("*")))
        for suffix, companions in COMPANIONS.items():
            if files := sorted(glob.glob(pattern + suffix)):
                return [Path(file).with_suffix(part) for file in files for part in (suffix, *companions)]
        raise FileNotFoundError(f"There is no panel {source}: it needs .bed, .bim and .fam, or .pgen, .pvar and .psam.")

    def locate(self, gwas: pd.DataFrame, strict: bool = True) -> np.ndarray:
        """Each variant's row in the panel, or -1. An id is enough, as for PLINK; a position needs matching alleles."""
        rows, troubles = self.locate_traits(IndexedGwas(gwas))
        refuse(troubles if strict else {})
        return rows

    def locate_traits(self, ours: IndexedGwas) -> tuple[np.ndarray, dict[int, str]]:
        """The rows, and why any of the table's traits cannot be matched to the panel."""
        found = candidates(ours, self.lookup)
        left, right = found.left, found.right
        rank = (ours.ids.keys[left] == self.lookup.ids.keys[right]).astype(np.int64)
        if not rank.all() or np.bincount(left, minlength=1).max() > 1:
            theirs = Records.of(self.variants.iloc[right], np.full(len(right), np.nan))
            rank += 2 * match(ours.records.take(left), theirs, "forward").exact
        rows = best(left[rank > 0], right[rank > 0], rank[rank > 0], len(ours))[0]
        return rows, found.troubles(f"The GWAS and the panel {self.name}")

    def check_frequencies(self, gwas: pd.DataFrame, rows: np.ndarray | None = None) -> bool:
        """Whether a study's frequencies contradict the panel's. If so, it is marked and they are not used."""
        some = np.flatnonzero(gwas["eaf"].notna().to_numpy() & (True if rows is None else rows >= 0))
        some = some[:: 1 + len(some) // CHECKED]
        sample = gwas.take(some)
        found = self.locate(sample, strict=False) if rows is None else rows[some]
        ours = Records.of(sample).take(np.flatnonzero(found >= 0))
        if frequencies_inverted(ours, self.records(found[found >= 0])).any():
            mark_inverted(gwas)
        return bool(gwas.attrs.get("eaf_inverted"))

    def genotypes(self, rows: np.ndarray) -> np.ndarray:
        """[variant, person] counts; negative is missing."""
        counts = np.full((len(rows), max(int(each.sum()) for each in self.founders)), -9, dtype=np.int8)
        parts = np.searchsorted(self.starts, rows, side="right") - 1
        for part in np.unique(parts):
            founders, own = self.founders[part], rows[parts == part] - self.starts[part]
            size = self.starts[part + 1] - self.starts[part]
            counts[parts == part, : founders.sum()] = _read(self.files[part], len(founders), size, own)[:, founders]
        return counts

    def records(self, rows: np.ndarray) -> Records:
        new = np.unique([row for row in rows.tolist() if row not in self._frequencies]).astype(int)
        self._frequencies |= zip(new.tolist(), allele_frequencies(bit_planes(self.genotypes(new))), strict=True)
        return Records.of(self.variants.take(rows), np.array([self._frequencies[row] for row in rows.tolist()]))


def mark_inverted(gwas: pd.DataFrame) -> None:
    gwas.attrs["eaf_inverted"] = True
    source = gwas.attrs.get("source", "The GWAS")
    caution(f"{source}: the allele frequencies look inverted beside the panel's, and are not used.")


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
