"""Bringing a GWAS to another genome build, with the user's chain file or table of rsIDs."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from torchmr.data.table import Table, TableError
from torchmr.data.vocabulary import plain
from torchmr.io import table_file
from torchmr.io.checksums import file_state
from torchmr.io.gwas.formats import PLAIN, USUAL
from torchmr.io.gwas.layout import KNOWN, Layout
from torchmr.io.gwas.values import NO_PLACE, Cells, chromosomes, identity, place_keys, rs_numbers, spelled_places

PRIMARY = re.compile(r"(?i)(chr)?(\d\d?|[XY]|MT?)")  # other contigs are copies of parts of these
COMPLEMENTS = {"A": "T", "C": "G", "G": "C", "T": "A"}
NOT_LIFTED = "the chain gives it no single place"
BIM = ["chrom", "rsid", "cm", "pos", "alt", "ref"]
RSID_COLUMNS = {
    "snp": r"rs_?(ids?|number)(_.*)?|snp|id",
    "variant": "variant_id|variant|id",
    "chrom": "|".join(USUAL["chrom"].split()),
    "pos": "|".join(USUAL["pos"].split()),
    "effect_allele": "alt|a1|allele1|effect_allele",
    "other_allele": "ref|a2|allele0|allele2|other_allele",
}
Step = Callable[[pd.DataFrame], pd.DataFrame]


def converter(chain: str | None, rsids: str | None) -> Step | None:
    """The table of rsIDs is in the file's own build, so it comes first."""
    steps = [_loaded(kind, file, str(file_state(file))) for kind, file in ((Rsids, rsids), (Chain, chain)) if file]
    return (lambda gwas: functools.reduce(lambda table, step: step(table), steps, gwas)) if steps else None


@functools.lru_cache(maxsize=2)
def _loaded(kind: Callable[[Path], Step], file: str, state: str) -> Step:
    with table_file.explained(Path(file)):
        return kind(Path(file))


class _Cover:
    """Stretches of the genome, as keys from `starts` up to `ends`."""

    def __init__(self, starts: np.ndarray, ends: np.ndarray) -> None:
        order = np.argsort(starts, kind="stable")
        self.starts, self.ends = starts[order], np.sort(ends)
        furthest = np.where(ends[order] == np.maximum.accumulate(ends[order]), np.arange(len(order)), 0)
        self.reaching = order[np.maximum.accumulate(furthest)]

    def only(self, keys: np.ndarray) -> np.ndarray:
        """The stretch that holds each key, or -1 if none or several do."""
        begun = np.searchsorted(self.starts, keys, side="right")
        return np.where(begun - np.searchsorted(self.ends, keys, side="right") == 1, self.reaching[begun - 1], -1)


class Chain:
    """A UCSC chain file. A position is lifted only if it has one place, and no other position has that place."""

    def __init__(self, path: Path) -> None:
        blocks = pd.DataFrame(_blocks(path), columns=["chrom", "start", "size", "new_chrom", "new_start", "step"])
        if blocks.empty:
            raise TableError(f"{path} is not a chain file: it has no chain between chromosomes.")
        self.chrom, self.step = chromosomes(blocks["new_chrom"]).array, blocks["step"].to_numpy()
        self.starts, sizes = place_keys(chromosomes(blocks["chrom"]), blocks["start"]), blocks["size"].to_numpy()
        self.new_starts = place_keys(pd.Series(self.chrom), blocks["new_start"])
        lowest = np.where(self.step > 0, self.new_starts, self.new_starts - sizes + 1)
        self.old, self.new = _Cover(self.starts, self.starts + sizes), _Cover(lowest, lowest + sizes)

    def __call__(self, gwas: pd.DataFrame) -> pd.DataFrame:
        keys = place_keys(gwas["chrom"], gwas["pos"])
        block = self.old.only(keys)
        moved = self.new_starts[block] + self.step[block] * (keys - self.starts[block])
        lifted = (block >= 0) & (self.new.only(moved) >= 0)
        effect, other, turned = gwas["effect_allele"], gwas["other_allele"], lifted & (self.step[block] < 0)
        # UKB-PPP's ids, and with them its alleles, are already in the older build.
        written = spelled_places(gwas["snp"])["pos"].to_numpy(np.int64, na_value=NO_PLACE)
        turned &= (written != moved & 0xFFFFFFFF) | (moved == keys)
        if turned.any():
            # On the other strand an indel would need another anchor base, which only the genome has.
            lifted &= ~turned | (effect.isin(COMPLEMENTS) & (other.isin(COMPLEMENTS) | other.isna())).to_numpy(bool)
            effect, other = (each.mask(turned & lifted, each[turned].map(COMPLEMENTS)) for each in (effect, other))
        chrom = pd.Series(self.chrom.take(block), gwas.index).where(lifted)
        pos = pd.Series(moved & 0xFFFFFFFF, gwas.index, "Int64").where(lifted)
        # An id that spells out the old position could be another variant's in the new build.
        snp, spelled = gwas["snp"], written != NO_PLACE
        if spelled.any():
            new = chrom + ":" + pos.astype("string") + (":" + other + ":" + effect).fillna("")
            snp = snp.mask(spelled, new.fillna("unlifted " + snp))
        dropped = gwas["dropped"].mask(spelled & ~lifted, NOT_LIFTED)
        return gwas.assign(snp=snp, chrom=chrom, pos=pos, effect_allele=effect, other_allele=other, dropped=dropped)


def _blocks(path: Path) -> Iterator[tuple[str, int, int, str, int, int]]:
    """Each aligned block's first position (from 1) and size, where that position goes, and the direction."""
    header: list[str] = []
    old = new = new_size = 0
    for number, line in enumerate(table_file.lines(path), start=1):
        words = line.split()
        if not words or line.startswith("#"):
            continue
        try:
            if words[0] == "chain" and not header:
                header, old, new_size, new = words, int(words[5]), int(words[8]), int(words[10])
                continue
            size, gap, new_gap = map(int, words if len(words) > 1 else [*words, "0", "0"])
            sound = min(old, new, size, gap, new_gap) >= 0 and max(old + size, new_size) < 2**31
            if not sound or new + size > new_size or (len(words) == 1 and old + size != int(header[6])):
                raise ValueError
            if PRIMARY.fullmatch(header[2]) and PRIMARY.fullmatch(header[7]):
                step = -1 if header[9] == "-" else 1
                yield header[2], old + 1, size, header[7], new + 1 if step > 0 else new_size - new, step
        except (ValueError, IndexError):
            raise TableError(f"{path}, line {number}: this is not a line of a chain file.") from None
        old, new, header = old + size + gap, new + size + new_gap, header if len(words) > 1 else []
    if header:
        raise EOFError


class Rsids:
    """A table that gives rsIDs to positions, and to alleles if it has them. A variant with two rsIDs gets neither."""

    def __init__(self, path: Path) -> None:
        keys, numbers, (self.by_id, parts) = [], [], _rsid_rows(path)
        for variants in parts:
            if variants["effect_allele"].str.contains(",", regex=False).any():
                variants = variants.assign(effect_allele=variants["effect_allele"].str.split(",")).explode(
                    "effect_allele"
                )
            found = rs_numbers(pa.array(variants["snp"])).fill_null(-1).to_numpy(zero_copy_only=False)
            own = _variant_keys(variants)
            keys.append(own[(found >= 0) & (own != NO_PLACE)])
            numbers.append(found[(found >= 0) & (own != NO_PLACE)])
        if not sum(map(len, keys)):
            raise TableError(f"{path} gives no position an rsID.")
        order = np.argsort(joined := np.concatenate(keys))
        self.keys, self.numbers = joined[order], np.concatenate(numbers)[order]
        self.disputed = self.keys[1:][(self.keys[1:] == self.keys[:-1]) & (self.numbers[1:] != self.numbers[:-1])]

    def __call__(self, gwas: pd.DataFrame) -> pd.DataFrame:
        snp = gwas["snp"].where(gwas["snp"].str.startswith("rs", na=False))
        own = gwas
        if self.by_id:  # the table's positions are those of its ids, which need not be the build of the file's columns
            own = gwas.assign(pos=spelled_places(gwas["snp"])["pos"].fillna(gwas["pos"]))
        for keys in (_variant_keys(own), place_keys(own["chrom"], own["pos"])):
            places = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
            found = (self.keys[places] == keys) & ~np.isin(keys, self.disputed)
            snp = snp.fillna("rs" + pd.Series(self.numbers[places][found], gwas.index[found]).astype("string"))
        return gwas.assign(snp=snp.fillna(gwas["snp"]))


def _variant_keys(variants: pd.DataFrame) -> np.ndarray:
    """A hash of the position and of both alleles in either order. Without the alleles, the position's own key."""
    keys, mixed = place_keys(variants["chrom"], variants["pos"]), np.zeros(len(variants), dtype=np.int64)
    known = keys != NO_PLACE
    for column in ("effect_allele", "other_allele"):
        codes, alleles = pd.factorize(variants[column])
        mixed += np.append(pd.util.hash_array(alleles.to_numpy(object)).view(np.int64), 0)[codes]
        known &= codes >= 0
    return np.where(known, keys + mixed, keys)


def _rsid_rows(path: Path) -> tuple[bool, Iterator[pd.DataFrame]]:
    """Whether the positions come from ids, and the variants."""
    parts: Iterator[pa.Table]
    if path.suffix.lower() in table_file.PARQUET:
        names, parts = pq.read_schema(path).names, map(pa.table, pq.ParquetFile(path).iter_batches())
    elif ".bim" in path.suffixes:
        names, parts = BIM, table_file.plink_rows(path, BIM)
    else:
        header = table_file.find_header(path, KNOWN)
        names, chunks = table_file.row_names(path, header), table_file.chunks(path, header.line, table_file.CHUNK)
        parts = (table_file.parse_rows(path, header, names, chunk) for chunk in chunks)
    columns = {}
    for (role, pattern), name in itertools.product(RSID_COLUMNS.items(), names):
        # Of an id and an rsID, the rsID.
        if re.fullmatch(pattern, plain(name)) and (role not in columns or plain(name).startswith("rs")):
            columns[role] = name
    if "snp" not in columns or not ({"chrom", "pos"} <= set(columns) or "variant" in columns):
        raise TableError(f"{path} needs the columns rsid, chrom and pos. It has: {', '.join(names[:40])}.")
    tables = (Table(part.to_pandas(), str(path), lambda row: "one of its rows") for part in parts)
    return "pos" not in columns, (
        pd.DataFrame(identity(Cells(table, Layout(PLAIN, columns, None)))) for table in tables
    )
