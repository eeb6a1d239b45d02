"""A reference panel in PLINK 1 or 2 files."""

import functools
import glob
import math
import os
from pathlib import Path

import numpy as np
import pandas as pd

from torchmr.data.table import TableError
from torchmr.gwas.alleles import Records, frequencies_inverted, match
from torchmr.gwas.linkage import allele_frequencies, bit_planes, rarer_copies
from torchmr.gwas.lookup import IndexedGwas, best, candidates, refuse
from torchmr.gwas.panel_index import PanelIndex
from torchmr.io import table_file
from torchmr.io.notes import caution

COMPANIONS = {".bed": (".bim", ".fam"), ".pgen": (".pvar", ".psam")}
READ_TOGETHER = 20_000_000  # genotypes
CHECKED = 300  # variants from which a study's frequencies are judged


class Panel:
    """`variants` have the GWAS table's names, the counted allele as `effect_allele`. Only founders are used."""

    def __init__(self, paths: tuple[Path, ...]) -> None:
        """Each part's three files: its genotypes, variants and people."""
        self.paths, self.files, stem = paths, paths[::3], str(paths[0].with_suffix(""))
        self.name = stem if len(self.files) == 1 else f"{stem} ..."
        self.index = PanelIndex.open(paths[1::3])
        self.chrom, self.chromosomes, self.pos = self.index.chrom, self.index.chromosomes, self.index.pos
        self.variants = self.index.variants
        self.founders, self.males = zip(*map(_people, paths[2::3]), strict=True)
        self.people = max(int(each.sum()) for each in self.founders)
        self._frequencies: dict[int, float] = {}  # by row, since a scan asks for the same ones for every outcome

    def __len__(self) -> int:
        return len(self.pos)

    @classmethod
    def open(cls, source: "str | os.PathLike[str] | Panel") -> "Panel":
        """A prefix or file; or for a file per chromosome, a folder or a pattern with {chrom} or *."""
        if isinstance(source, Panel):
            return source
        paths = cls.paths_of(source)
        states = tuple((state.st_size, state.st_ctime_ns, state.st_ino) for state in map(Path.stat, paths))
        return _opened(tuple(paths), states)

    @staticmethod
    def paths_of(source: str | os.PathLike[str]) -> list[Path]:
        text = os.path.expanduser(source).replace("{chrom}", "*")
        stem = os.path.join(text, "*") if os.path.isdir(text) else text
        for suffix in (".bed", ".bim", ".fam", ".pgen", ".zst", ".pvar", ".psam"):
            stem = stem.removesuffix(suffix)
        pattern = "*".join(map(glob.escape, stem.split("*")))
        for suffix, companions in COMPANIONS.items():
            if files := sorted(glob.glob(pattern + suffix)):
                return [_or_packed(Path(file).with_suffix(part)) for file in files for part in (suffix, *companions)]
        raise FileNotFoundError(f"There is no panel {source}: it needs .bed, .bim and .fam, or .pgen, .pvar and .psam.")

    def locate(self, gwas: pd.DataFrame, strict: bool = True) -> np.ndarray:
        """Each variant's row in the panel, or -1. An id is enough, as for PLINK; a position needs matching alleles."""
        rows, troubles = self.locate_traits(IndexedGwas(gwas))
        refuse(troubles if strict else {})
        return rows

    def locate_traits(self, ours: IndexedGwas) -> tuple[np.ndarray, dict[int, str]]:
        """The rows, and why any of the table's traits cannot be matched to the panel."""
        found = candidates(ours, self.index)
        left, right = found.left, found.right
        rank = (ours.ids.keys[left] == self.index.ids.keys[right]).astype(np.int64)
        if not rank.all() or np.bincount(left, minlength=1).max() > 1:
            theirs = Records.of(self.variants(right), np.full(len(right), np.nan))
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

    def near(self, row: int, distance: float) -> np.ndarray:
        """The rows closer than this to one of them, in order."""
        places, reach = self.index.places, math.ceil(min(distance, 2**30)) - 1
        low, high = np.searchsorted(places.ordered, [places.keys[row] - reach, places.keys[row] + reach + 1])
        return np.union1d(places.rows[low:high], row)

    def genotypes(self, rows: np.ndarray) -> np.ndarray:
        """[variant, person] counts; negative is missing. On chromosome X a male has 0 or 2."""
        return self._calls(rows)[0]

    def _calls(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The counts, and which of them are of one chromosome."""
        counts, starts = np.full((len(rows), self.people), -9, dtype=np.int8), self.index.starts
        parts, single = np.searchsorted(starts, rows, side="right") - 1, np.zeros(counts.shape, dtype=bool)
        for part in np.unique(parts):
            founders, own, several = self.founders[part], parts == part, self.index.several
            several = several[slice(*np.searchsorted(several, starts[part : part + 2]))] - starts[part]
            size, alleles = starts[part + 1] - starts[part], self.index.allele[rows[own]]
            found = _read(self.files[part], len(founders), size, rows[own] - starts[part], alleles, several)
            counts[own, : founders.sum()] = found if founders.all() else found[:, founders]
            single[own & self.index.haploid[rows], : founders.sum()] = self.males[part][founders]
        if single.any():
            counts[single & (counts == 1)] = -9
        return counts, single

    def planes(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The `bit_planes`, and each variant's copies of its rarer allele. Row -1 stands for any variant.

        On chromosome X a male counts half, as in PLINK. There, everyone else is put in twice.
        """
        rows = rows.clip(min=0)
        twice, planes = self.index.haploid[rows] & any(each.any() for each in self.males), []
        for run in np.array_split(np.arange(len(rows)), 1 + len(rows) * self.people // READ_TOGETHER):
            counts, single = self._calls(rows[run])
            if twice.any():
                counts = np.hstack([counts, np.where(single | ~twice[run, None], -9, counts)])
            planes.append(bit_planes(counts))
        return (joined := np.concatenate(planes)), rarer_copies(joined) / (1 + twice)

    def records(self, rows: np.ndarray) -> Records:
        new = np.unique([row for row in rows.tolist() if row not in self._frequencies]).astype(int)
        self._frequencies |= zip(new.tolist(), allele_frequencies(self.planes(new)[0]), strict=True)
        return Records.of(self.variants(rows), np.array([self._frequencies[row] for row in rows.tolist()]))


def _or_packed(path: Path) -> Path:
    packed = path.with_name(f"{path.name}.zst")
    return packed if packed.exists() and not path.exists() else path


def mark_inverted(gwas: pd.DataFrame) -> None:
    gwas.attrs["eaf_inverted"] = True
    source = gwas.attrs.get("source", "The GWAS")
    caution(f"{source}: the allele frequencies look inverted beside the panel's, and are not used.")


@functools.lru_cache(maxsize=2)
def _opened(files: tuple[Path, ...], state: object) -> Panel:
    return Panel(files)


def _people(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Who is a founder, and who is male."""
    with table_file.explained(path):
        parts = [part.to_pandas() for part in table_file.plink_rows(path, ["FID", "IID", "PAT", "MAT", "SEX", "PHENO"])]
    if not parts or parts[0].columns.has_duplicates:
        raise TableError(f"{path} is not a PLINK file of people.")
    table = pd.concat(parts).reindex(columns=["PAT", "MAT", "SEX"], fill_value="0")
    founders = (table[["PAT", "MAT"]] == "0").all(axis=1).to_numpy()
    if not founders.any():
        raise TableError(f"{path} has no founders, so LD cannot be estimated from it.")
    return founders, table["SEX"].str.upper().isin(["1", "M", "MALE"]).to_numpy()


def _read(path: Path, people: int, size: int, rows: np.ndarray, alleles: np.ndarray, several: np.ndarray) -> np.ndarray:
    """Of a file's `size` rows in the index, `several` are further alleles of the variant before them."""
    if path.suffix == ".bed":
        from bed_reader import open_bed

        try:
            with open_bed(path, iid_count=people, sid_count=int(size)) as bed:
                return bed.read(np.s_[:, rows], dtype="int8", num_threads=1).T
        except ValueError as error:
            raise TableError(f"{path} does not go with its .bim and .fam, or is cut short: {error}") from None
    try:
        import pgenlib
    except ImportError:
        raise ValueError(f"Reading {path} needs pgenlib, which torchmr's pgen extra installs.") from None
    offsets, counts = None, np.empty((len(rows), people), dtype=np.int8)
    if len(several):
        firsts = np.delete(np.arange(size + 1), several)
        offsets = (firsts + np.arange(len(firsts))).astype(np.uintp)
    variants = (rows - np.searchsorted(several, rows, side="right")).astype(np.uint32)
    try:
        with pgenlib.PgenReader(os.fsencode(path), people, size - len(several), allele_idx_offsets=offsets) as reader:
            for allele in np.unique(alleles).tolist():
                own = np.empty((np.count_nonzero(alleles == allele), people), dtype=np.int8)
                reader.read_list(variants[alleles == allele], own, allele)
                counts[alleles == allele] = own
    except RuntimeError as error:
        raise TableError(f"{path} does not go with its .pvar and .psam, or is cut short: {error}") from None
    return counts
