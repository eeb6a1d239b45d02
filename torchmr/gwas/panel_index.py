"""A panel's variants and the keys to find them by. A large panel's are made once, and mapped from disk."""

import itertools
import logging
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from torchmr.data.table import Table, TableError
from torchmr.gwas.lookup import Index, id_keys, other_id_keys
from torchmr.io import table_file
from torchmr.io.cache_folder import cache_entry, make_room, outdated
from torchmr.io.grid import PLACE
from torchmr.io.gwas.values import chromosomes, first_and_other_ids, place_keys

log = logging.getLogger("torchmr")
LAYOUT = 2  # of the index; raising it makes every older one a miss
KEPT_FROM = 1 << 22  # bytes of variant files; a smaller panel is indexed in a moment
TEXTS = ("snp", "chrom", "effect_allele", "other_allele")
SCHEMA = pa.schema([(name, pa.string()) for name in TEXTS])
PER_VARIANT = {"pos": np.int32, "chrom": np.int32, "allele": np.uint8, "haploid": np.bool_, "cm": np.float64}


class PanelIndex:
    """A row for each alternative allele: `allele` counts those of one variant from 1, and `several` are the later rows.

    `starts` are the files' first rows, `chrom` is a code into `chromosomes`, and `haploid` marks chromosome X outside
    the part that it shares with Y.
    """

    def __init__(self, folder: Path, mapped: bool) -> None:
        def array(name: str) -> np.ndarray:
            return np.asarray(np.load(folder / f"{name}.npy", "r" if mapped else None))

        self.ids, self.places = (
            Index(*(array(f"{kind}_{part}") for part in Index._fields)) for kind in ("id", "place")
        )
        self.pos, self.chrom, self.allele, self.haploid, self.cm = map(array, PER_VARIANT)
        self.starts, self.several = array("starts"), array("several")
        self.chromosomes = pd.Index(array("chromosomes"), dtype="string")
        file = folder / "texts.arrow"
        self._batches = (
            pa.ipc.open_file(pa.memory_map(str(file)) if mapped else file.read_bytes()).read_all().to_batches()
        )
        self._firsts = np.cumsum([0, *map(len, self._batches)])

    @classmethod
    def open(cls, files: Sequence[Path]) -> "PanelIndex":
        if sum(file.stat().st_size for file in files) >= KEPT_FROM:
            entry = cache_entry(files, None, LAYOUT, ".panel")
            with suppress(OSError):  # without a cache folder that can be written, every process makes its own
                if not entry.exists():
                    _keep(files, entry)
                return cls(entry, mapped=True)
        with tempfile.TemporaryDirectory() as folder:
            _write(files, Path(folder))
            return cls(Path(folder), mapped=False)

    def variants(self, rows: np.ndarray) -> pd.DataFrame:
        rows = np.asarray(rows, dtype=np.int64) % len(self.pos)
        batch = np.searchsorted(self._firsts, rows, side="right") - 1
        # Arrow's own take would first join the batches, and so read them all.
        parts = [self._batches[own].take(rows[batch == own] - self._firsts[own]) for own in np.unique(batch)]
        table = pa.Table.from_batches(parts, SCHEMA)
        if len(parts) > 1:
            table = table.take(np.argsort(np.argsort(batch, kind="stable")))
        columns: dict[str, Any] = {name: pd.arrays.ArrowStringArray(table[name]) for name in TEXTS}
        columns["pos"] = pd.arrays.IntegerArray(self.pos[rows].astype(np.int64), np.zeros(len(rows), dtype=bool))
        return pd.DataFrame({name: columns[name] for name in PLACE}, copy=False)


def _keep(files: Sequence[Path], entry: Path) -> None:
    log.info("Indexing the panel, once, in %s.", entry.parent)
    make_room(entry)
    with tempfile.TemporaryDirectory(dir=entry.parent, prefix=".") as drafts:
        (draft := Path(drafts) / "index").mkdir()
        _write(files, draft)
        with suppress(OSError):  # another process was quicker
            draft.rename(entry)
    for stale in outdated(entry):
        shutil.rmtree(stale, ignore_errors=True)


def _write(files: Sequence[Path], folder: Path) -> None:
    arrays: dict[str, list[np.ndarray]] = {name: [] for name in (*PER_VARIANT, "id", "place")}
    names: dict[str, int] = {}
    further, starts, count = list[Any](), [0], 0
    with pa.ipc.new_file(str(folder / "texts.arrow"), SCHEMA) as writer:
        for file in files:
            for part in _variants(file):
                codes, own = pd.factorize(part["chrom"], use_na_sentinel=False)
                values = part.assign(chrom=np.array([names.setdefault(str(name), len(names)) for name in own])[codes])
                for name, kind in PER_VARIANT.items():
                    arrays[name].append(values[name].to_numpy(kind, copy=True))
                arrays["id"].append(id_keys(pa.array(part["snp"])))
                arrays["place"].append(place_keys(part["chrom"], part["pos"]))
                if (others := other_id_keys(part)) is not None:
                    further.append((others[0] + count, others[1]))
                writer.write_table(pa.table({name: part[name].array for name in TEXTS}).cast(SCHEMA).combine_chunks())
                count += len(part)
            starts.append(count)
    if not count:
        raise TableError(f"{files[0]} has no variants.")
    np.save(folder / "starts", starts)
    np.save(folder / "chromosomes", list(names))
    np.save(folder / "several", np.flatnonzero(np.concatenate(arrays["allele"]) > 1))
    for name in PER_VARIANT:
        np.save(folder / name, np.concatenate(arrays.pop(name)))
    _save(folder, "id", Index.of(np.concatenate(arrays.pop("id")), tuple(np.hstack(further)) if further else None))
    places = np.concatenate(arrays.pop("place"))
    _check_parts(files, np.split(places, starts[1:-1]))
    _save(folder, "place", Index.of(places))


def _save(folder: Path, name: str, index: Index) -> None:
    for part, values in zip(Index._fields, index, strict=True):
        np.save(folder / f"{name}_{part}", values)


def _variants(path: Path) -> Iterator[pd.DataFrame]:
    with table_file.explained(path):
        for part in filter(len, table_file.plink_rows(path, ["CHROM", "ID", "CM", "POS", "ALT", "REF"])):
            table = Table(part.to_pandas(), str(path), lambda row: "one of its rows")
            table.require(["chrom", "id", "pos", "alt", "ref"])
            pos, raw = table.numbers("pos"), table.cells("chrom")
            if not (sound := np.abs(pos) < 2**31).all():
                raise table.error("pos", int(sound.argmin()), "is not a position.")
            snp, other_ids = first_and_other_ids(table.cells("id").astype("string"))
            columns = {"snp": snp, "other_ids": other_ids, "chrom": chromosomes(raw), "pos": pos.astype(np.int64)}
            columns |= {"haploid": raw.isin(["X", "x", "23", "chrX", "chr23"]), "allele": 1}
            columns["cm"] = np.nan_to_num(table.numbers("cm")) if "cm" in table else 0.0
            frame = pd.DataFrame(columns | {"effect_allele": table.cells("alt"), "other_allele": table.cells("ref")})
            if ".pvar" in path.suffixes and pc.any(pc.match_substring(pa.array(table.cells("alt")), ",")).as_py():
                frame = frame.assign(effect_allele=frame["effect_allele"].str.split(",")).explode("effect_allele")
                frame = frame.assign(allele=frame.groupby(level=0).cumcount() + 1).reset_index(drop=True)
            if (unnamed := frame["snp"] == ".").any():
                frame["snp"] = frame["snp"].mask(unnamed, frame["chrom"] + ":" + frame["pos"].astype("string"))
            yield frame


def _check_parts(files: Sequence[Path], places: list[np.ndarray]) -> None:
    """A panel's files are its chromosomes, and not several populations."""
    for (one, ours), (other, theirs) in itertools.combinations(zip(files, places, strict=True), 2):
        begin_alike = len(ours) and len(theirs) and ours[0] >> 32 == theirs[0] >> 32
        if begin_alike and 10 * len(np.intersect1d(ours, theirs)) > min(len(ours), len(theirs)):
            raise TableError(
                f"{one} and {other.name} hold the same variants, so they are not parts of one panel. Name one "
                f"of: {', '.join(file.stem for file in files[:30])}."
            )
