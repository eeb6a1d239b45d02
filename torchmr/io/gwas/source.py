"""A GWAS file as a stream of parts, of which only the wanted rows are converted."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from torchmr.data.table import Table, TableError
from torchmr.io import table_file
from torchmr.io.gwas import vcf
from torchmr.io.gwas.contradictions import check_numbers, check_repeats
from torchmr.io.gwas.formats import HARMONISED, VCF
from torchmr.io.gwas.habits import learn_habits
from torchmr.io.gwas.layout import KNOWN, Layout, detect
from torchmr.io.gwas.values import Cells, lists_ids, standard_table
from torchmr.io.gwas.wanted import Wanted

SAMPLE = 20_000  # rows from which the file's habits are judged
LEAST_PROBED = 20  # rows; in fewer, a few repeated variants say nothing of the rest
SPREAD = 40_000  # at most this many, from all over the file, show whether it keeps to them


def read_header(path: Path, columns: Mapping[str, str | None], side: str) -> tuple[Any, list[str], Layout]:
    """Where a text file's header is, the columns' names, and their roles."""
    if path.suffix.lower() in table_file.PARQUET:
        header, names = None, pq.read_schema(path).names
    else:
        header = table_file.find_header(path, KNOWN | {name.lower() for name in columns.values() if name})
        names = table_file.row_names(path, header)
    return header, names, detect(names, str(path), columns, side)


def vcf_samples(path: Path) -> list[str]:
    """A file that cannot be read has none, and says why when it is read."""
    try:
        with table_file.explained(path):
            _, names, layout = read_header(path, {}, "exposure")
    except (ValueError, OSError):
        return []
    return vcf.samples_of(names) if layout.format is VCF else []


class Source:
    def __init__(
        self, path: Path, columns: Mapping[str, str | None], trait: str | None, side: str = "exposure"
    ) -> None:
        self.path, self.parquet = path, path.suffix.lower() in table_file.PARQUET
        self.probes: list[pa.Scalar] | None = None
        self.traits: dict[str, None] = {}  # those seen so far, in order
        with table_file.explained(path):
            self.header, self.names, self.layout = read_header(path, columns, side)
            if self.layout.format is VCF:
                comments = (
                    "".join(itertools.islice(table_file.lines(path), self.header.line - 1)) if self.header else ""
                )
                vcf.describe_sample(self.layout, self.names, comments, trait, str(path))
                trait = None
            first = self._first_rows()
            if self.layout.format is HARMONISED and not _has_effects(first, self.layout):
                # The Catalog could not harmonise the effects, which are then for the authors' own alleles.
                self.layout = detect(self.names, str(path), columns, side, without=HARMONISED)
                first = self._first_rows()
            learn_habits(first, self.layout)
            self.layout.groupings, self.layout.rival_alleles = [], []
        if trait is not None and "trait" not in self.layout.columns:
            raise TableError(f"{path} has no trait {trait}, nor a column of traits. Name that as the role trait.")
        self.trait = trait

    def _first_rows(self) -> Table:
        first = next(self._parts(1 << 21), None)
        if first is None:
            raise TableError(f"{self.path} has a header but no rows.")
        return self._table(first[:SAMPLE], np.arange(SAMPLE))

    def read(
        self, wanted: Wanted, convert: Callable[[pd.DataFrame], pd.DataFrame] | None = None
    ) -> Iterator[pd.DataFrame]:
        """`convert` changes ids or positions, and the wanted ones are those that it gives."""
        spread, repeated = _Spread(), list[pa.Table]()
        start = own_start = kept = 0  # rows so far: of the file, of the trait if there is one, and wanted
        with table_file.explained(self.path):
            for part in self._parts(table_file.CHUNK):
                rows, own = self._possible(part, wanted, convert is None), self._of_trait(part)
                spread.add(part, start)
                repeated += [_take(part, self._probed(part))] if sum(map(len, repeated)) < SAMPLE else []
                if own is None:
                    if own_start < wanted.first:
                        rows = np.union1d(rows, np.arange(len(part))[: wanted.first - own_start])
                    numbers = own_start + rows
                else:
                    rows = np.union1d(np.intersect1d(rows, own), own[: max(0, wanted.first - own_start)])
                    numbers = own_start + np.searchsorted(own, rows)
                if len(rows) or not start:
                    chosen = part if len(rows) == len(part) else _take(part, rows)
                    gwas = standard_table(self._table(chosen, start + rows), self.layout)
                    yield (gwas := wanted.select(convert(gwas) if convert else gwas, numbers[gwas.index]))
                    kept += len(gwas)
                    wanted.check_count(kept, self.path)
                start, own_start = start + len(part), own_start + len(part if own is None else own)
            if start >= LEAST_PROBED:
                unused = [name for name in self.names if name and name not in self.layout.columns.values()]
                check_repeats(self._table(pa.concat_tables(repeated), None), self.layout, unused)
            if start > SAMPLE:
                check_numbers(self._table(pa.concat_tables(spread.parts), spread.rows), self.layout)
        if self.trait is not None and not self.traits:
            raise TableError(f"{self.path} has no trait {self.trait}.")

    def _probed(self, part: pa.Table) -> np.ndarray:
        """The rows of three of the file's first variants, which show whether it lists every variant again."""
        cells = part[
            next(self.layout.columns[role] for role in ("snp", "variant", "pos") if role in self.layout.columns)
        ]
        if self.probes is None:
            self.probes = [cells[min(len(cells), SAMPLE) * step // 13] for step in (1, 3, 5)]
        return np.flatnonzero(
            functools.reduce(pc.or_, [pc.equal(cells, probe) for probe in self.probes]).fill_null(False)
        )

    def _of_trait(self, part: pa.Table) -> np.ndarray | None:
        """The rows of the trait that was asked for, if one was. It notes the traits that will be read."""
        if "trait" not in self.layout.columns:
            return None
        names, *others = (
            pc.utf8_trim_whitespace(part[own].cast(pa.large_string())) for own in self.layout.trait_columns
        )
        if others:
            names = pc.binary_join_element_wise(names, *others, pa.scalar(", ", pa.large_string()))
        found = [name for name in names.unique().to_pylist() if name and self.trait in (None, name)]
        self.traits |= dict.fromkeys(found)
        return None if self.trait is None else np.flatnonzero(pc.equal(names, self.trait).fill_null(False))

    def _table(self, part: pa.Table, rows: np.ndarray | None) -> Table:
        frame = part.to_pandas(
            types_mapper=lambda kind: pd.ArrowDtype(kind) if pa.types.is_large_string(kind) else None,
            ignore_metadata=True,
        )
        return Table(frame, str(self.path), lambda row: "one of its rows" if rows is None else f"row {rows[row] + 1}")

    def _parts(self, size: int) -> Iterator[pa.Table]:
        taken = list(dict.fromkeys([*self.layout.columns.values(), *self.layout.groupings, *self.layout.rival_alleles]))
        read = None if self.layout.sample else taken
        if self.parquet:
            parts = map(pa.table, pq.ParquetFile(self.path).iter_batches(size // 64, columns=read))
        else:
            parse = functools.partial(table_file.parse_rows, self.path, self.header, self.names, taken=read)
            parts = map(parse, table_file.chunks(self.path, self.header.line, size))
        for part in filter(len, parts):
            yield vcf.spread(part, self.layout.sample).select(taken) if self.layout.sample else part

    def _possible(self, part: pa.Table, wanted: Wanted, by_name: bool) -> np.ndarray:
        """The rows that could be wanted, judged from one or two raw columns. Any doubt keeps a row."""
        columns, (strong, listed) = self.layout.columns, np.ones((2, len(part)), dtype=bool)
        try:
            if wanted.p is not None and (role := next((r for r in ("neg_log10_p", "p") if r in columns), None)):
                # A capped p-value may stand for a far smaller one, and so may a p of exactly 1.
                values, limit = _numbers(part[columns[role]]), max(wanted.p * 1.001, 1e-15)
                if role == "neg_log10_p":
                    strong = ~((np.abs(values) < -np.log10(limit)) & (values != 0))
                else:
                    strong = ~((values > limit) & (values < 1))
            if wanted.listed and by_name and "snp" in columns and (wanted.positions is None or "pos" in columns):
                ids = pc.utf8_trim_whitespace(part[columns["snp"]].cast(pa.large_string()))
                plain = pc.and_(pc.starts_with(ids, "rs"), pc.invert(lists_ids(ids)))
                named = pc.is_in(ids, pa.array([], ids.type) if wanted.snps is None else wanted.snps)
                near = np.zeros(len(part), dtype=bool)
                if wanted.positions is not None:
                    positions = _numbers(part[columns["pos"]])
                    near = np.isin(positions, wanted.positions)
                    if wanted.spans:
                        near |= wanted.within_spans(positions)
                listed = pc.or_(named, pc.invert(plain)).fill_null(True).to_numpy() | near
        except pa.ArrowInvalid:  # unusual spellings are for the full reader
            pass
        return np.flatnonzero(strong | listed if wanted.either else strong & listed)


class _Spread:
    """Every row whose number is a multiple of a step, which doubles whenever there are too many."""

    def __init__(self) -> None:
        self.parts: list[pa.Table] = []
        self.rows, self.step = np.arange(0), 1

    def add(self, part: pa.Table, start: int) -> None:
        while start + len(part) > SPREAD * self.step:
            self.step, self.rows = 2 * self.step, self.rows[::2]
            self.parts = [pa.concat_tables(self.parts).take(np.arange(len(self.rows)) * 2)] if self.parts else []
        self.rows = np.append(self.rows, np.arange(start + -start % self.step, start + len(part), self.step))
        self.parts.append(_take(part, np.arange(-start % self.step, len(part), self.step)))


def _take(part: pa.Table, rows: np.ndarray) -> pa.Table:
    """Ascending rows. Arrow's own take would first copy the table's batches into one."""
    batches = part.to_batches()
    starts = np.cumsum([0, *map(len, batches)])
    runs = np.split(rows, np.searchsorted(rows, starts[1:-1]))
    taken = [batch.take(run - start) for batch, run, start in zip(batches, runs, starts, strict=False) if len(run)]
    return pa.Table.from_batches(taken, part.schema).combine_chunks()


def _numbers(cells: pa.ChunkedArray) -> np.ndarray:
    try:
        return cells.cast(pa.float64()).to_numpy()
    except pa.ArrowInvalid:
        return (
            pc.if_else(pc.is_in(cells, pa.array(["", "NA", "#NA", "."], cells.type)), None, cells)
            .cast(pa.float64())
            .to_numpy()
        )


def _has_effects(table: Table, layout: Layout) -> bool:
    return any(np.isfinite(Cells(table, layout).numbers(role)).any() for role in ("beta", "odds_ratio"))
