"""A file's rows and columns: find the header and the separator, and refuse rows that do not line up."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from torchmr.data.table import TableError, canonical

SEPARATORS = (",", "\t", ";", "|", " ")
HEADER_WITHIN = 1_000  # lines
LONGEST_LINE = 100_000  # characters
FILLER = "".join(SEPARATORS) + '"`\r\n'  # a row of only these is empty


class Header(NamedTuple):
    line: int  # counted from 1
    separator: str
    names: list[str]


def read_file(path: Path, expected: Sequence[str]) -> tuple[pd.DataFrame, str, Callable[[int], str]]:
    """The file's table, its name, and a function that says where a row is. A text file's cells stay text."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} is a folder, not a table." if path.is_dir() else f"There is no file {path}.")
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".rds", ".rdata", ".zip"):
        raise TableError(f"{path} is not a CSV, TSV or Parquet file. Save the table as CSV.")
    try:
        if path.suffix.lower() in (".parquet", ".pq"):
            frame = pd.read_parquet(path)
            frame = frame.reset_index([name for name in frame.index.names if name not in (None, *frame.columns)])
            return frame, str(path), lambda row: f"row {row + 1}"
        header = _find_header(path, expected)
        return _read_rows(path, header), str(path), lambda row: _locate(path, header, row)
    except UnicodeDecodeError:
        raise TableError(
            f"{path} is not UTF-8 text. Save it as CSV UTF-8; name it .gz or .parquet if it is one of those."
        ) from None
    except (OSError, pa.ArrowException, csv.Error) as error:
        raise TableError(f"{path} cannot be read: {error}") from None


def _lines(path: Path) -> Iterator[str]:
    with io.TextIOWrapper(pa.input_stream(path, buffer_size=1 << 16), encoding="utf-8-sig") as stream:
        for number, line in enumerate(iter(lambda: stream.readline(LONGEST_LINE + 1), ""), start=1):
            if len(line) > LONGEST_LINE:
                raise TableError(f"{path}, line {number}: the line is longer than {LONGEST_LINE:,} characters.")
            yield line


def _split(line: str, separator: str) -> list[str]:
    return next(csv.reader([line.strip() if separator == " " else line], delimiter=separator, skipinitialspace=True))


def _find_header(path: Path, expected: Sequence[str]) -> Header:
    """The first line that names the most effect columns; failing that, the first with the most cells."""
    best, best_score = None, (0, 0)
    for number, line in enumerate(itertools.islice(_lines(path), HEADER_WITHIN), start=1):
        for separator in SEPARATORS if line.strip(FILLER) else ():
            names = _split(line, separator)
            effects = sum(re.fullmatch(r"(beta|se)_[^,;|]+", canonical(name)) is not None for name in names)
            effects += sum(canonical(name.lstrip("#")) in expected for name in names)
            # A comment that lists the columns must lose to the header below it.
            score = (effects, not line.startswith("#")) if effects else (0, len(names) * (separator != " "))
            if best is None or score > best_score:
                best, best_score = Header(number, separator, names), score
    if best is None:
        raise TableError(f"{path} is empty.")
    return best._replace(names=[best.names[0].lstrip("# "), *best.names[1:]])


def _records(path: Path, header: Header) -> Iterator[tuple[int, list[str]]]:
    """The line number and cells of each row, one at a time: for the first rows, and to explain errors."""
    lines = itertools.islice(_lines(path), header.line, None)
    stripped = (line.strip() for line in lines) if header.separator == " " else lines
    reader = csv.reader(stripped, delimiter=header.separator, skipinitialspace=True)
    for cells in reader:
        if not _is_filler(header.separator.join(cells), len(cells) == len(header.names)):
            yield header.line + reader.line_num, cells


def _is_filler(text: str, lines_up: bool) -> bool:
    return not text.strip(FILLER) or (text.startswith("#") and not lines_up)


def _read_rows(path: Path, header: Header) -> pd.DataFrame:
    names = header.names
    first = [cells for _, cells in itertools.islice(_records(path, header), 100)]
    if not first:
        raise TableError(f"{path} has a header but no rows.")
    if all(len(cells) == len(names) + 1 for cells in first):
        # Either each row ends with a separator, or R wrote row names and gave them no heading.
        trailing = not any(cells[-1].strip() for cells in first)
        names = [*names, ""] if trailing else ["", *names]
    source: Any = pa.input_stream(path)
    if header.separator == " ":
        aligned = re.compile(r'("[^"]*")| +')
        lines = (aligned.sub(lambda found: found[1] or " ", line.strip()) for line in _lines(path))
        source = io.BytesIO("\n".join(lines).encode())
    keys = [str(place) for place in range(len(names))]
    try:
        table = pyarrow.csv.read_csv(
            source,
            pyarrow.csv.ReadOptions(skip_rows=header.line, column_names=keys),
            pyarrow.csv.ParseOptions(
                delimiter=header.separator,
                newlines_in_values=True,
                invalid_row_handler=lambda row: "skip" if _is_filler(row.text, False) else "error",
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.large_string())),
        )
    except pa.ArrowInvalid:
        for line, cells in _records(path, header):
            if len(cells) != len(names):
                raise TableError(
                    f"{path}, line {line}: the row has {len(cells)} cells and the header {len(names)}. The file "
                    "may be cut short, or have a note or an unquoted separator in that row."
                ) from None
        raise
    frame = table.to_pandas(types_mapper=pd.ArrowDtype).set_axis(names, axis=1)
    _check_quotes(path, header, table)
    filled = frame.iloc[:, 0].str.strip() != ""
    if filled.all():
        return frame
    return frame[pd.concat([cells.str.strip() != "" for _, cells in frame.items()], axis=1).any(axis=1)]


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
