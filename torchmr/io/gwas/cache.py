"""Standardised GWAS files as Parquet, in the user's cache folder, for quick look-ups."""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import platformdirs
import pyarrow as pa
import pyarrow.parquet as pq

from torchmr import __version__
from torchmr.io.export import replacing
from torchmr.io.gwas.values import rs_numbers
from torchmr.io.gwas.wanted import Wanted

LAYOUT = 3  # of the copy; raising it makes every older copy a miss
GROUP = 8192  # rows; a look-up reads only the groups that hold its variants
TOGETHER = 64  # groups


def cache_file(source: Path, options: Any) -> Path:
    """Named after the source and options, then after the source's state, so that a changed source is a miss."""
    state = source.stat()
    # The change time also moves when a file is replaced by one with the same size and modification time.
    parts = [str(source.resolve()), options], [state.st_size, state.st_mtime_ns, state.st_ctime_ns, __version__, LAYOUT]
    name = "-".join(hashlib.sha256(json.dumps(part, sort_keys=True).encode()).hexdigest()[:24] for part in parts)
    return Path(os.environ.get("TORCHMR_CACHE") or platformdirs.user_cache_dir("torchmr")) / f"{name}.parquet"


def write(path: Path, parts: Iterable[pd.DataFrame], about: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)  # unpublished results stay private
    with replacing(path) as draft:
        writer = None
        for part in parts:
            table = pa.Table.from_pandas(part, preserve_index=False)
            table = table.append_column("rs", rs_numbers(table["snp"]))
            if writer is None:
                schema = table.schema.with_metadata(table.schema.metadata | {b"torchmr": json.dumps(about)})
                writer = pq.ParquetWriter(
                    draft, schema, compression="lz4", use_dictionary=False, write_statistics=False
                )
            writer.write_table(table, GROUP)
        assert writer is not None
        writer.close()
    for stale in set(path.parent.glob(path.name.split("-")[0] + "-*.parquet")) - {path}:
        stale.unlink(missing_ok=True)


def read(path: Path, wanted: Wanted, source: Path) -> tuple[pd.DataFrame, dict[str, Any]]:
    with pq.ParquetFile(path, memory_map=True) as file:
        keep = wanted.keeps(lambda name: file.read([name])[name], np.arange(file.metadata.num_rows, dtype=np.int32))
        wanted.check_count(int(keep.sum()), source)
        about = json.loads(file.schema_arrow.metadata[b"torchmr"])
        has_traits = "trait" in file.schema_arrow.names
        about["traits"] = file.read(["trait"])["trait"].unique().drop_null().to_pylist() if has_traits else []
        sizes = np.array([file.metadata.row_group(i).num_rows for i in range(file.num_row_groups)], dtype=np.int64)
        groups = np.unique(np.searchsorted(sizes.cumsum(), np.flatnonzero(keep), side="right"))
        tables, starts = [], sizes.cumsum() - sizes
        for run in np.array_split(groups, 1 + len(groups) // TOGETHER):
            inside = np.concatenate([keep[:0], *(keep[starts[group] :][: sizes[group]] for group in run)])
            table = file.read_row_groups(run.tolist(), file.schema_arrow.names[:-1], use_pandas_metadata=True)
            tables.append(table.filter(inside))
        return pa.concat_tables(tables).to_pandas(), about
