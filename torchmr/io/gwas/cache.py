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
from torchmr.io.gwas.values import rs_numbers
from torchmr.io.gwas.wanted import Wanted

LAYOUT = 4  # of the copy; raising it makes every older copy a miss
GROUP = 8192  # rows; a look-up reads only the groups that hold its variants
TOGETHER = 64  # groups


def write(path: Path, parts: Iterable[pd.DataFrame], about: dict[str, Any]) -> None:
    make_room(path)
    with replacing(path) as draft:
        writer = None
        for part in parts:
            table = pa.Table.from_pandas(part, preserve_index=False)
            table = table.append_column("rs", rs_numbers(table["snp"]))
            if writer is None:
                schema = table.schema.with_metadata(table.schema.metadata | {b"torchmr": json.dumps(about)})
                writer = pq.ParquetWriter(
                    draft, schema, compression="lz4", use_dictionary=False, write_statistics=["other_ids"]
                )
            writer.write_table(table, GROUP)
        assert writer is not None
        writer.close()
    for stale in outdated(path):
        stale.unlink(missing_ok=True)


def read(path: Path, wanted: Wanted, source: Path) -> tuple[pd.DataFrame, dict[str, Any]]:
    with pq.ParquetFile(path, memory_map=True) as file:
        groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
        place = file.schema_arrow.names.index("other_ids")
        has_lists = any(group.num_rows and group.column(place).statistics.has_min_max for group in groups)

        def column(name: str) -> pa.ChunkedArray:
            return file.read([name])[name] if has_lists or name != "other_ids" else pa.chunked_array([], pa.null())

        keep = wanted.keeps(column, np.arange(file.metadata.num_rows, dtype=np.int32))
        wanted.check_count(int(keep.sum()), source)
        about = json.loads(file.schema_arrow.metadata[b"torchmr"])
        has_traits = "trait" in file.schema_arrow.names
        about["traits"] = file.read(["trait"])["trait"].unique().drop_null().to_pylist() if has_traits else []
        sizes = np.array([group.num_rows for group in groups], dtype=np.int64)
        needed = np.unique(np.searchsorted(sizes.cumsum(), np.flatnonzero(keep), side="right"))
        tables, starts = [], sizes.cumsum() - sizes
        for run in np.array_split(needed, 1 + len(needed) // TOGETHER):
            inside = np.concatenate([keep[:0], *(keep[starts[group] :][: sizes[group]] for group in run)])
            table = file.read_row_groups(run.tolist(), file.schema_arrow.names[:-1], use_pandas_metadata=True)
            tables.append(table.filter(inside))
        return pa.concat_tables(tables).to_pandas(), about
