"""Standardised GWAS files as Parquet, in the user's cache folder, for quick look-ups."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from torchmr.io.cache_folder import make_room, outdated
from torchmr.io.export import replacing
from torchmr.io.gwas.values import OCCASIONAL, rs_numbers
from torchmr.io.gwas.wanted import Wanted

LAYOUT = 4  # of the copy; raising it makes every older copy a miss
GROUP = 8192  # rows; a look-up reads only the groups that hold its variants
TOGETHER = 64  # groups


def write(path: Path, parts: Iterable[pd.DataFrame], about: dict[str, Any]) -> None:
    make_room(path)
    with replacing(path) as draft:
        writer, filled = None, set[str]()
        for part in parts:
            table = pa.Table.from_pandas(part, preserve_index=False)
            table = table.append_column("rs", rs_numbers(table["snp"]))
            if writer is None:
                schema = table.schema.with_metadata(table.schema.metadata | {b"torchmr": json.dumps(about)})
                writer = pq.ParquetWriter(
                    draft, schema, compression="lz4", use_dictionary=False, write_statistics=False
                )
            writer.write_table(table, GROUP)
            filled |= {name for name in OCCASIONAL if table[name].null_count < len(table)}
        assert writer is not None
        writer.add_key_value_metadata({"empty": json.dumps(sorted(set(OCCASIONAL) - filled))})
        writer.close()
    for stale in outdated(path):
        stale.unlink(missing_ok=True)


def read(path: Path, wanted: Wanted, source: Path) -> tuple[pd.DataFrame, dict[str, Any]]:
    with pq.ParquetFile(path, memory_map=True) as file:
        empty = json.loads(file.metadata.metadata[b"empty"])
        names = [name for name in file.schema_arrow.names[:-1] if name not in empty]

        def column(name: str) -> pa.ChunkedArray:
            return pa.chunked_array([], pa.null()) if name in empty else file.read([name])[name]

        keep = wanted.keeps(column, np.arange(file.metadata.num_rows, dtype=np.int32))
        wanted.check_count(int(keep.sum()), source)
        about = json.loads(file.schema_arrow.metadata[b"torchmr"])
        has_traits = "trait" in file.schema_arrow.names
        about["traits"] = file.read(["trait"])["trait"].unique().drop_null().to_pylist() if has_traits else []
        sizes = np.array([file.metadata.row_group(i).num_rows for i in range(file.num_row_groups)], dtype=np.int64)
        needed = np.unique(np.searchsorted(sizes.cumsum(), np.flatnonzero(keep), side="right"))
        tables, starts = [], sizes.cumsum() - sizes
        for run in np.array_split(needed, 1 + len(needed) // TOGETHER):
            inside = np.concatenate([keep[:0], *(keep[starts[group] :][: sizes[group]] for group in run)])
            table = file.read_row_groups(run.tolist(), names, use_pandas_metadata=True)
            tables.append(table.filter(inside))
        return pa.concat_tables(tables).to_pandas(), about
