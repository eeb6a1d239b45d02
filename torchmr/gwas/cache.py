"""Standardised GWAS files as Parquet, in the user's cache folder, for quick look-ups."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import platformdirs
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from torchmr import __version__
from torchmr.gwas.source import Wanted

GROUP = 8192  # rows; a look-up reads only the groups that hold its variants


def cache_file(source: Path, options: Any) -> Path:
    """Named after the source and options, then after the source's state, so that a changed source is a miss."""
    state = source.stat()
    # The change time also moves when a file is replaced by one with the same size and modification time.
    parts = [str(source.resolve()), options], [state.st_size, state.st_mtime_ns, state.st_ctime_ns, __version__]
    name = "-".join(hashlib.sha256(json.dumps(part, sort_keys=True).encode()).hexdigest()[:24] for part in parts)
    return Path(os.environ.get("TORCHMR_CACHE") or platformdirs.user_cache_dir("torchmr")) / f"{name}.parquet"


def _rs_numbers(ids: pa.Array) -> pa.Array:
    """rsIDs as whole numbers, which are ten times as quick to search; -1 for other ids."""
    digits = pc.utf8_slice_codeunits(ids, 2, 18)
    return pc.if_else(pc.and_(pc.starts_with(ids, "rs"), pc.ascii_is_decimal(digits)), digits, "-1").cast(pa.int64())


def write(path: Path, parts: Iterable[pd.DataFrame], about: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)  # unpublished results stay private
    draft, writer = path.with_name(f".{uuid.uuid4().hex}.part"), None
    try:
        for part in parts:
            table = pa.Table.from_pandas(part, preserve_index=False)
            table = table.append_column("rs", _rs_numbers(table["snp"]))
            if writer is None:
                schema = table.schema.with_metadata(table.schema.metadata | {b"torchmr": json.dumps(about)})
                writer = pq.ParquetWriter(
                    draft, schema, compression="lz4", use_dictionary=False, write_statistics=False
                )
            writer.write_table(table, GROUP)
        assert writer is not None
        writer.close()
        for stale in path.parent.glob(path.name.split("-")[0] + "-*.parquet"):
            stale.unlink(missing_ok=True)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def read(path: Path, wanted: Wanted) -> tuple[pd.DataFrame, dict[str, Any]]:
    with pq.ParquetFile(path, memory_map=True) as file:
        keep = np.ones(file.metadata.num_rows, dtype=bool)

        def among(column: str, values: pa.Array) -> np.ndarray:
            return pc.is_in(file.read([column])[column], values).to_numpy() if len(values) else ~np.ones_like(keep)

        if wanted.p is not None:
            keep &= file.read(["neg_log10_p"])["neg_log10_p"].to_numpy() >= -np.log10(wanted.p)
        if wanted.listed:
            ids = pa.array(list(wanted.snps or ()), pa.large_string())
            numbers, positions = _rs_numbers(ids), pa.array(list(wanted.positions or ()), pa.int64())
            by_id = among("rs", numbers.filter(pc.greater(numbers, -1))) | among("snp", ids.filter(pc.less(numbers, 0)))
            keep &= by_id | among("pos", positions)
        sizes = np.array([file.metadata.row_group(i).num_rows for i in range(file.num_row_groups)], dtype=np.int64)
        groups = np.unique(np.searchsorted(sizes.cumsum(), np.flatnonzero(keep), side="right"))
        inside = np.repeat(np.isin(np.arange(len(sizes)), groups), sizes)
        table = file.read_row_groups(groups.tolist(), file.schema_arrow.names[:-1], use_pandas_metadata=True).filter(
            keep[inside]
        )
        return wanted.select(table.to_pandas()), json.loads(file.schema_arrow.metadata[b"torchmr"])
