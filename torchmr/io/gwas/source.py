"""A GWAS file as a stream of parts, of which only the wanted rows are converted."""

import itertools
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from torchmr.data.table import Table, TableError
from torchmr.io import table_file
from torchmr.io.gwas.layout import KNOWN, VCF_FIELDS, Layout, detect
from torchmr.io.gwas.values import Cells, disagreeing, p_of_z, standard_table
from torchmr.io.gwas.wanted import Wanted

CHUNK = 1 << 24  # bytes
SAMPLE = 20_000  # rows from which the file's habits are judged
LEAST_DISAGREEING = 10


def read_header(path: Path, columns: Mapping[str, str | None]) -> tuple[Any, list[str], Layout]:
    """Where a text file's header is, the columns' names, and their roles."""
    if path.suffix.lower() in table_file.PARQUET:
        header, names, comments = None, pq.read_schema(path).names, ""
    else:
        header = table_file.find_header(path, KNOWN | {name.lower() for name in columns.values() if name})
        names = table_file.row_names(path, header)
        comments = "".join(itertools.islice(table_file.lines(path), header.line - 1))
    return header, names, detect(names, str(path), columns, comments)


class Source:
    def __init__(self, path: Path, columns: Mapping[str, str | None], trait: str | None) -> None:
        self.path, self.parquet = path, path.suffix.lower() in table_file.PARQUET
        self.traits: dict[str, None] = {}  # those seen so far, in order
        with table_file.explained(path):
            self.header, self.names, self.layout = read_header(path, columns)
            if self.layout.format.name == "GWAS-VCF":
                self.layout.sample, trait = self._sample(trait), None
            if trait is not None and "trait" not in self.layout.columns:
                raise TableError(f"{path} has no trait {trait}, nor a column of traits. Name that as the role trait.")
            self.trait = trait
            first = next(self._parts(1 << 21), None)
            if first is None:
                raise TableError(f"{path} has a header but no rows.")
            _learn_habits(self._table(first[:SAMPLE], np.arange(SAMPLE)), self.layout)

    def _sample(self, trait: str | None) -> str:
        samples = self.names[[name.upper() for name in self.names].index("FORMAT") + 1 :]
        if trait not in samples and len(samples) != 1:
            raise TableError(f"{self.path} has the traits {', '.join(samples) or 'none'}. Choose one with trait=.")
        return trait if trait and trait in samples else str(samples[0])

    def read(self, wanted: Wanted) -> Iterator[pd.DataFrame]:
        start = own_start = kept = 0  # rows so far: of the file, of the trait if there is one, and wanted
        with table_file.explained(self.path):
            for part in self._parts(CHUNK):
                rows, own = self._possible(part, wanted), self._of_trait(part)
                if own is None:
                    if own_start < wanted.first:
                        rows = np.union1d(rows, np.arange(len(part))[: wanted.first - own_start])
                    numbers = own_start + rows
                else:
                    rows = np.union1d(np.intersect1d(rows, own), own[: max(0, wanted.first - own_start)])
                    numbers = own_start + np.searchsorted(own, rows)
                if len(rows) or not start:
                    chosen = part if len(rows) == len(part) else part.take(rows)
                    gwas = standard_table(self._table(chosen, start + rows), self.layout)
                    yield (gwas := wanted.select(gwas, numbers[gwas.index]))
                    kept += len(gwas)
                    wanted.check_count(kept, self.path)
                start, own_start = start + len(part), own_start + len(part if own is None else own)
        if self.trait is not None and not self.traits:
            raise TableError(f"{self.path} has no trait {self.trait}.")

    def _of_trait(self, part: pa.Table) -> np.ndarray | None:
        """The rows of the trait that was asked for, if one was. It notes the traits that will be read."""
        if "trait" not in self.layout.columns:
            return None
        names = pc.utf8_trim_whitespace(part[self.layout.columns["trait"]].cast(pa.large_string()))
        found = [name for name in names.unique().to_pylist() if name and self.trait in (None, name)]
        self.traits |= dict.fromkeys(found)
        return None if self.trait is None else np.flatnonzero(pc.equal(names, self.trait).fill_null(False))

    def _table(self, part: pa.Table, rows: np.ndarray) -> Table:
        frame = part.to_pandas(
            types_mapper=lambda kind: pd.ArrowDtype(kind) if pa.types.is_large_string(kind) else None,
            ignore_metadata=True,
        )
        return Table(frame, str(self.path), lambda row: f"row {rows[row] + 1}")

    def _parts(self, size: int) -> Iterator[pa.Table]:
        taken = list(dict.fromkeys(self.layout.columns.values()))
        if self.parquet:
            yield from (pa.table(batch) for batch in pq.ParquetFile(self.path).iter_batches(size // 64, columns=taken))
            return
        for chunk in self._chunks(size):
            part = table_file.parse_rows(
                self.path, self.header, self.names, chunk, None if self.layout.sample else taken
            )
            if len(part):
                yield _vcf_fields(part, self.layout.sample).select(taken) if self.layout.sample else part

    def _chunks(self, size: int) -> Iterator[bytes]:
        """Whole lines after the header. The next chunk is decompressed while this one is parsed."""
        with table_file.open_bytes(self.path) as stream, ThreadPoolExecutor(1) as pool:
            rest, skip, coming = b"", self.header.line, pool.submit(stream.read, size)
            while block := coming.result():
                coming = pool.submit(stream.read, size)
                end = max(block.rfind(b"\n"), block.rfind(b"\r", -table_file.LONGEST_LINE, -1)) + 1
                if len(block) < size and not coming.result() and len(block) - end <= table_file.LONGEST_LINE:
                    end = len(block)  # the last line need not end with a newline
                if len(block) - end + (len(rest) if end == 0 else 0) > table_file.LONGEST_LINE:
                    raise TableError(f"{self.path} has a line longer than {table_file.LONGEST_LINE:,} characters.")
                chunk, rest = (b"".join([rest, memoryview(block)[:end]]), block[end:]) if end else (b"", rest + block)
                if skip:
                    found = (
                        chunk.splitlines(keepends=True)
                        if len(chunk) < 1 << 22 or b"\n" not in chunk[: table_file.LONGEST_LINE]
                        else chunk.split(b"\n", skip)
                    )
                    chunk, skip = b"".join(found[skip:]), max(0, skip - len(found))
                if chunk and not chunk.isspace():
                    yield chunk
            if rest.strip() and not skip:
                yield rest

    def _possible(self, part: pa.Table, wanted: Wanted) -> np.ndarray:
        """The rows that could be wanted, judged from one or two raw columns. Any doubt keeps a row."""
        columns, (strong, listed) = self.layout.columns, np.ones((2, len(part)), dtype=bool)
        try:
            if wanted.p is not None and (role := next((r for r in ("neg_log10_p", "p") if r in columns), None)):
                # A capped p-value may stand for a far smaller one.
                values, limit = _numbers(part[columns[role]]), max(wanted.p * 1.001, 1e-15)
                strong = ~(
                    np.abs(values) < -np.log10(limit) if role == "neg_log10_p" else (values > limit) & (values <= 1)
                )
            if wanted.listed and "snp" in columns and (wanted.positions is None or "pos" in columns):
                ids = pc.utf8_trim_whitespace(part[columns["snp"]].cast(pa.large_string()))
                plain = pc.and_(pc.starts_with(ids, "rs"), pc.invert(pc.match_substring(ids, ",")))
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


def _numbers(cells: pa.ChunkedArray) -> np.ndarray:
    try:
        return cells.cast(pa.float64()).to_numpy()
    except pa.ArrowInvalid:
        return (
            pc.if_else(pc.is_in(cells, pa.array(["", "NA", "#NA", "."], cells.type)), None, cells)
            .cast(pa.float64())
            .to_numpy()
        )


def _vcf_fields(part: pa.Table, sample: str) -> pa.Table:
    """Spread a VCF's sample into columns. Rows differ in their FORMAT, and may leave out its last fields."""
    key = next(name for name in part.column_names if name.upper() == "FORMAT")
    formats, cells = (
        part[key].combine_chunks().dictionary_encode(),
        pc.split_pattern(part[sample].combine_chunks(), ":"),
    )
    starts, lengths = cells.offsets.to_numpy()[:-1], np.diff(cells.offsets.to_numpy())
    orders = [text.strip().upper().split(":") for text in formats.dictionary.to_pylist()]
    for name in VCF_FIELDS:
        place = np.array([order.index(name) if name in order else 1 << 20 for order in orders])[
            formats.indices.to_numpy()
        ]
        values = cells.values.take(pa.array(starts + place, mask=place >= lengths))
        # A row with several alternative alleles has a value for each, and cannot be one variant.
        part = part.append_column(name, pc.if_else(pc.match_substring(values, ","), None, values))
    return part


@np.errstate(all="ignore")
def _learn_habits(table: Table, layout: Layout) -> None:
    """Settle from the first rows what the header leaves open."""
    cells, columns = Cells(table, layout), layout.columns
    alleles = {*cells.alleles("effect_allele").dropna(), *cells.alleles("other_allele").dropna()}
    # Only 1 and 2 would be labels, as in PLINK's --recode 12.
    layout.numbered_alleles = alleles <= set("1234") and not alleles <= set("12")
    if "test" in columns and not cells.text("test").str.upper().eq("ADD").any():
        raise TableError(f"{table.source} has no rows of the additive test, ADD, in its column {columns['test']}.")
    beta, eaf = cells.numbers("beta"), cells.numbers("eaf")
    if np.isnan(beta).all() and np.isfinite(cells.numbers("odds_ratio")).any():
        layout.scale = "log_odds"
    elif not {"beta", "odds_ratio"} & set(columns):
        layout.scale = "standardised"
    elif np.isfinite(beta).sum() >= 5 and np.nanmin(beta) > 0 and 0.8 < np.nanmedian(beta) < 1.25:
        as_odds = (
            np.abs(p_of_z(np.log(beta) / cells.numbers("se")) - (reported := cells.neg_log10_p()))
            < 0.2 + 0.3 * reported
        )
        layout.notes.append(f"{columns['beta']} is all positive and centred on 1, like an odds ratio.")
        if as_odds[np.isfinite(beta)].mean() > 0.8:
            columns["odds_ratio"], layout.scale = columns.pop("beta"), "log_odds"
            layout.notes[-1] += " The p-values confirm that, so its logarithm is taken."
    if (eaf > 1).any():
        layout.notes.append(f"{columns.pop('eaf')} has values above 1, so it is not used as a frequency.")
    if not {"p", "neg_log10_p", "ln_p"} & set(columns):
        layout.notes.append("there is no p-value column, so p comes from the effects.")
    gwas = standard_table(table, layout)
    wrong = disagreeing(gwas)
    telling = (gwas["neg_log10_p"] > 2) | ((gwas["beta"] / gwas["se"]).abs() > 2.6)
    if wrong[telling].sum() > max(LEAST_DISAGREEING, telling.sum() / 2):
        raise TableError(
            f"{table.source}: p disagrees with beta/se in most rows where either is significant, such as "
            f"{gwas['snp'][wrong & telling].iloc[0]}. Check the columns and the standard error's scale. To work "
            "from the p-values, use columns={'se': None} (--column se=); for the reverse, name p."
        )
    if wrong.any():
        layout.notes.append(
            f"p disagrees with beta/se in {wrong.sum():,} of the first {len(gwas):,} rows, such as "
            f"{gwas['snp'][wrong].iloc[0]}. Check the columns and the scale of the standard error."
        )
