"""A file's text as bytes, whatever it is packed in."""

import functools
import io
import lzma
import os
import zipfile
import zlib
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from isal import igzip, isal_zlib
from python_calamine import CalamineError

from torchmr.data.table import TableError

SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods")
DAMAGED = (isal_zlib.error, zlib.error, lzma.LZMAError, zipfile.BadZipFile, CalamineError)
BGZF_MARK = b"BC\x02\x00"
BGZF_END = BGZF_MARK + b"\x1b\x00\x03" + bytes(9)  # the empty block that closes a BGZF file


def open_bytes(path: Path) -> Any:
    suffix = path.suffix.lower()
    if suffix in (".gz", ".bgz"):
        _check_bgzf_end(path)
        return igzip.open(path)  # isal inflates three times as fast as zlib
    if suffix == ".xz":
        return lzma.open(path)
    if suffix == ".zip":
        return _only_member(path)
    if suffix in SPREADSHEETS:
        return io.BytesIO(_only_sheet(path, path.stat().st_ctime_ns))
    return pa.input_stream(path, buffer_size=1 << 16)


def _check_bgzf_end(path: Path) -> None:
    """Each BGZF block is a whole gzip file, so one that was cut between two blocks inflates without an error."""
    with path.open("rb") as stream:
        if stream.read(16)[12:] == BGZF_MARK:
            stream.seek(-len(BGZF_END), os.SEEK_END)
            if stream.read() != BGZF_END:
                raise EOFError


def _only_member(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
        if len(names) != 1:
            raise TableError(f"{path} holds {len(names)} files ({', '.join(names[:5])}). Unpack the one to read.")
        return archive.open(names[0])


@functools.lru_cache(maxsize=1)
def _only_sheet(path: Path, state: int) -> bytes:
    sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=str, na_filter=False, engine="calamine")
    filled = {name: sheet for name, sheet in sheets.items() if not sheet.empty}
    if len(filled) != 1:
        raise TableError(f"{path} has {len(filled)} sheets with cells ({', '.join(filled)}). Save one by itself.")
    return next(iter(filled.values())).to_csv(sep="\t", header=False, index=False).encode()
