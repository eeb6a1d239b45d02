"""Tables from files or DataFrames."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

import pandas as pd

from torchmr.data.table import Table, TableError

File = str | PathLike[str]


def read_table(path: File, expected: Sequence[str] = ()) -> Table:
    """The header is found by its effect columns, or by the `expected` names."""
    from torchmr.io.table_file import read_file  # a fit of tensors needs no file readers

    return Table(*read_file(Path(path).expanduser(), expected))


def as_table(source: File | pd.DataFrame, expected: Sequence[str] = ()) -> Table:
    return Table.from_frame(source) if isinstance(source, pd.DataFrame) else read_table(source, expected)


def read_correlations(source: File | pd.DataFrame) -> pd.DataFrame:
    """A square table with a header of names. A first column of row names is optional."""
    if isinstance(source, pd.DataFrame):
        return source
    table = read_table(source)
    size, ends_in_separator = len(table.frame), table.frame.iloc[:, -1].astype("string").fillna("").eq("").all()
    columns = table.names[:-1] if ends_in_separator else table.names
    if len(columns) not in (size, size + 1):
        raise TableError(f"{source} has {size} rows and {len(columns)} columns, so it is not a correlation matrix.")
    names = columns[-size:]
    rows = names if len(columns) == size else table.frame.iloc[:, 0].astype(str).str.strip().tolist()
    return pd.DataFrame({name: table.numbers(name) for name in names}, index=rows)
