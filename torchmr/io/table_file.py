"""A file's rows and columns: find the header and the separator, and refuse rows that do not line up."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from torchmr.data.table import TableError, canonical
from torchmr.io.containers import DAMAGED, open_bytes

PARQUET = (".parquet", ".pq")
SEPARATORS = (",", "\t", ";", "|", " ")
HEADER_WITHIN = 1_000  # lines
LONGEST_LINE = 100_000  # characters
CHUNK = 1 << 24  # bytes
FILLER = "".join(SEPARATORS) + '"`\r\n'  # a row of only these is empty


class Header(NamedTuple):
    line: int  # counted from 1
    separator: str
    names: list[str]


def read_file(path: Path, expected: Collection[str]) -> tuple[pd.DataFrame, str, Callable[[int], str]]:
    """The file's table, its name, and a function that says where a row is. A text file's cells stay text."""
    with explained(path):
        if path.suffix.lower() in PARQUET:
            frame = pd.read_parquet(path)
            frame = frame.reset_index([name for name in frame.index.names if name not in (None, *frame.columns)])
            return frame, str(path), lambda row: f"row {row + 1}"
        header = find_header(path, expected)
        with open_bytes(path) as stream:
            table = parse_rows(path, header, row_names(path, header), stream.read(), skip=header.line)
        frame = pd.DataFrame({i: pd.arrays.ArrowExtensionArray(cells) for i, cells in enumerate(table.columns)})
        return frame.set_axis(table.column_names, axis=1), str(path), lambda row: _locate(path, header, row)


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turn whatever goes wrong in reading a file into an error that names it and the cause."""
    if not (path.is_file() or path.is_dir()):
        raise FileNotFoundError(f"There is no file {path}.")
    if path.suffix.lower() in (".rds", ".rdata"):
        raise TableError(f"{path} is not a text, Parquet or Excel file. Save the table as CSV.")
    try:
        yield
    except UnicodeDecodeError:
        raise TableError(
            f"{path} is not UTF-8 text. Save it as CSV UTF-8; name it .gz or .parquet if it is one of those."
        ) from None
    except EOFError:
        raise TableError(f"{path} is cut short. Download it again.") from None
    except (OSError, pa.ArrowException, csv.Error, *DAMAGED) as error:  # type: ignore[misc]
        raise TableError(f"{path} cannot be read: {error}") from None


def open_text(path: Path) -> io.TextIOWrapper:
    return io.TextIOWrapper(open_bytes(path), encoding="utf-8-sig")


def lines(path: Path) -> Iterator[str]:
    with open_text(path) as stream:
        for number, line in enumerate(iter(lambda: stream.readline(LONGEST_LINE + 1), ""), start=1):
            if len(line) > LONGEST_LINE:
                raise TableError(f"{path}, line {number}: the line is longer than {LONGEST_LINE:,} characters.")
            yield line


def chunks(path: Path, skip: int, size: int) -> Iterator[bytes]:
    """Whole lines after the first `skip`. The next chunk is decompressed while this one is parsed."""
    with open_bytes(path) as stream, ThreadPoolExecutor(1) as pool:
        rest, coming = b"", pool.submit(stream.read, size)
        while block := coming.result():
            coming = pool.submit(stream.read, size)
            end = max(block.rfind(b"\n"), block.rfind(b"\r", -LONGEST_LINE, -1)) + 1
            if len(block) < size and not coming.result() and len(block) - end <= LONGEST_LINE:
                end = len(block)  # the last line need not end with a newline
            if len(block) - end + (len(rest) if end == 0 else 0) > LONGEST_LINE:
                raise TableError(f"{path} has a line longer than {LONGEST_LINE:,} characters.")
            chunk, rest = (b"".join([rest, memoryview(block)[:end]]), block[end:]) if end else (b"", rest + block)
            if skip:
                found = (
                    chunk.splitlines(keepends=True)
                    if len(chunk) < 1 << 22 or b"\n" not in chunk[:LONGEST_LINE]
                    else chunk.split(b"\n", skip)
                )
                chunk, skip = b"".join(found[skip:]), max(0, skip - len(found))
            if chunk and not chunk.isspace():
                yield chunk
        if rest.strip() and not skip:
            yield rest


def _split(line: str, separator: str) -> list[str]:
    return next(csv.reader([line.strip() if separator == " " else line], delimiter=separator, skipinitialspace=True))


def find_header(path: Path, expected: Collection[str]) -> Header:
    """The first line that names the most effect columns; failing that, the first with the most cells."""
    best, best_score = None, (0, 0)
    # A VCF's notes can run to thousands of lines.
    numbered = (
        entry for entry in enumerate(itertools.islice(lines(path), 100 * HEADER_WITHIN), 1) if entry[1][:2] != "##"
    )
    for number, line in itertools.islice(numbered, HEADER_WITHIN):
        for separator in SEPARATORS if line.strip(FILLER) else ():
            names = _split(line, separator)
            effects = sum(
                re.fullmatch(r"(beta|se)_[^,;|]+|[^,;|]+_(beta|se)", canonical(name)) is not None for name in names
            )
            effects += sum(canonical(name.lstrip("#")) in expected for name in names)
            # A comment that lists the columns must lose to the header below it.
            padded_title = len(names) > 2 and not any(names[1:])
            cells = 0 if separator == " " or padded_title else len(names)
            score = (effects, not line.startswith("#")) if effects else (0, cells)
            if best is None or score > best_score:
                best, best_score = Header(number, separator, names), score
        if best is not None and best_score[0] >= 4 and number > best.line + 20:
            break
    if best is None:
        raise TableError(f"{path} is empty.")
    if best.separator == " ":  # some programs write a header with spaces above rows with tabs
        row = next(itertools.islice(lines(path), best.line, None), "")
        if row.count("\t") == len(best.names) - 1 > 0:
            best = best._replace(separator="\t")
    return best._replace(names=[best.names[0].lstrip("# "), *best.names[1:]])


def _records(path: Path, header: Header) -> Iterator[tuple[int, list[str]]]:
    """The line number and cells of each row, one at a time: for the first rows, and to explain errors."""
    rest = itertools.islice(lines(path), header.line, None)
    stripped = (line.strip() for line in rest) if header.separator == " " else rest
    reader = csv.reader(stripped, delimiter=header.separator, skipinitialspace=True)
    for cells in reader:
        if not _is_filler(header.separator.join(cells), len(cells) == len(header.names)):
            yield header.line + reader.line_num, cells


def _is_filler(text: str, lines_up: bool) -> bool:
    return not text.strip(FILLER) or (text.startswith("#") and not lines_up)


def row_names(path: Path, header: Header) -> list[str]:
    """A name for each cell of a row."""
    names, first = header.names, [cells for _, cells in itertools.islice(_records(path, header), 100)]
    if not first:
        raise TableError(f"{path} has a header but no rows.")
    if all(len(cells) == len(names) + 1 for cells in first):
        # Either each row ends with a separator, or R wrote row names and gave them no heading.
        return ["", *names] if any(cells[-1].strip() for cells in first) else [*names, ""]
    return names


def parse_rows(
    path: Path, header: Header, names: list[str], data: bytes, taken: list[str] | None = None, skip: int = 0
) -> pa.Table:
    """The rows in some bytes as text, in all the columns or those `taken`. Empty rows are left out."""
    if header.separator == " " and any(mark in data for mark in (b"  ", b"\n ", b" \n", b" \r")) | data.startswith(
        b" "
    ):
        aligned = re.compile(rb'("[^"]*")| +')
        data = b"\n".join(
            aligned.sub(lambda found: found[1] or b" ", line.strip()) if b'"' in line else b" ".join(line.split())
            for line in data.splitlines()
        )
    keys, quoted = [str(place) for place in range(len(names))], b'"' in data
    kept = keys if taken is None or quoted else [str(names.index(name)) for name in taken]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(skip_rows=skip, column_names=keys),
            pyarrow.csv.ParseOptions(
                delimiter=header.separator,
                quote_char=quoted and '"',
                newlines_in_values=quoted,
                invalid_row_handler=lambda row: "skip" if _is_filler(row.text, False) else "error",
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=not data.isascii(), column_types=dict.fromkeys(kept, pa.large_string()), include_columns=kept
            ),
        ).rename_columns([names[int(key)] for key in kept])
    except pa.ArrowInvalid:
        for line, cells in _records(path, header):
            if len(cells) != len(names):
                raise TableError(
                    f"{path}, line {line}: the row has {len(cells)} cells and the header {len(names)}. The file "
                    "may be cut short, or have a note or an unquoted separator in that row."
                ) from None
        raise
    if quoted:
        _check_quotes(path, header, table)
    blank = pc.equal(pc.ascii_trim_whitespace(table.column(0)), "")
    for cells in table.columns[1:] if pc.any(blank).as_py() else ():
        blank = pc.and_(blank, pc.equal(pc.ascii_trim_whitespace(cells), ""))
    if table.num_columns > 1 and max(names, key=len).encode() in data:
        blank = pc.or_(blank, _headers_again(path, table, names))
    table = table.filter(pc.invert(blank)) if pc.any(blank).as_py() else table
    return table if taken is None else table.select(taken)


def _headers_again(path: Path, table: pa.Table, names: list[str]) -> pa.Array:
    """Files that were joined may each have kept their header, which must then be the same."""
    again = np.zeros(len(table), dtype=bool)
    known = pa.array([*filter(None, names), f"#{names[0]}"], pa.large_string())
    rows = pc.indices_nonzero(pc.is_in(table.column(-1), known))
    cells = [[cell.lstrip("# ") for cell in column.take(rows).to_pylist()] for column in table.columns]
    for row, own in zip(rows.to_pylist(), zip(*cells, strict=True), strict=True):
        again[row] = list(own) == table.column_names
        if not again[row] and all(cell in names for cell in own):
            raise TableError(
                f"{path} has a second header with its columns in another order ({', '.join(own)}). It seems to be "
                "several files joined. Give them all the same order."
            )
    return pa.array(again)


def plink_rows(path: Path, usual: list[str]) -> Iterator[pa.Table]:
    """The rows of a PLINK text file. Its last leading line with a # names its columns, if there is one."""
    leading = list(itertools.takewhile(lambda line: line.startswith("#"), lines(path)))
    names = leading[-1][1:].split() if leading else usual
    for chunk in chunks(path, len(leading), CHUNK):
        # PLINK splits at any white space. Only where every cell ends at a tab may one hold a space.
        rows = chunk.count(b"\n") + (not chunk.endswith(b"\n"))
        tabbed = chunk.count(b"\t") == rows * (len(names) - 1) and (bool(leading) or b" " not in chunk)
        header = Header(len(leading), "\t" if tabbed else " ", names)
        yield parse_rows(path, header, names, chunk if tabbed else chunk.replace(b"\t", b" "))


def _check_quotes(path: Path, header: Header, table: pa.Table) -> None:
    """A quote that is never closed, or a ditto mark, would swallow the rows after it into one cell."""
    for column in table.columns:
        broken = pc.indices_nonzero(pc.match_substring_regex(column, "[\r\n]"))
        for row in broken.to_pylist():
            following = column[row].as_py().splitlines()[1:]
            if any(line.count(header.separator) >= len(header.names) - 1 for line in following):
                raise TableError(f"{path}, row {row + 1}: a cell's opening quote is not closed in its row. Remove it.")


def _locate(path: Path, header: Header, row: int) -> str:
    line, _ = next(itertools.islice(_records(path, header), row, None), (None, None))
    return f"row {row + 1}" + (f" (line {line})" if line else "")
