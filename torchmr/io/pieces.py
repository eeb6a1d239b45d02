"""The unit of stored work: a table, what is known about it, and any tables that belong with it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

GROUP = 1 << 17  # rows
PARTS = f"*-{'[0-9]' * 9}.parquet"


class Piece(NamedTuple):
    table: Any  # a DataFrame or an Arrow table
    about: dict[str, Any]
    extras: Mapping[str, pd.DataFrame] = {}


def part_name(prefix: str, index: int) -> str:
    return f"{prefix}-{index:09}.parquet"


def extra_file(path: Path, name: str) -> Path:
    """A piece's further tables have its file name, each in a folder of its kind beside the piece's own."""
    return path.parent.parent / name / path.name


def write_parquet(table: Any, about: Mapping[str, Any], path: Path) -> None:
    if isinstance(table, pd.DataFrame):
        table = pa.Table.from_pandas(table, preserve_index=False, nthreads=1)
    coded = [field.name for field in table.schema if pa.types.is_dictionary(field.type)]
    # One type for all parts, so that they read as one data set.
    fields = [f.with_type(pa.dictionary(pa.int32(), pa.string())) if f.name in coded else f for f in table.schema]
    table = table.cast(pa.schema(fields, {"torchmr": json.dumps(about)}))
    coded += [field.name for field in table.schema if field.type in (pa.int8(), pa.int32())]  # which packs their bits
    pq.write_table(table, path, GROUP, use_dictionary=coded, compression="lz4", write_statistics=["pair"])


def read_about(path: Path) -> dict[str, Any]:
    return json.loads(pq.read_schema(path).metadata[b"torchmr"])


def read_parquet(path: Path, columns: list[str] | None = None) -> pa.Table:
    # Several times as quick as read_table on a small file.
    with pq.ParquetFile(path) as file:
        return file.read(columns, use_threads=False)


def plain(table: pa.Table) -> pa.Table:
    """The table with all of its text in one type."""
    fields = [
        field.with_type(pa.string()) if pa.types.is_dictionary(field.type) or field.type == pa.large_string() else field
        for field in table.schema
    ]
    return table.cast(pa.schema(fields))
