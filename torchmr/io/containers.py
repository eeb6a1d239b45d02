"""A file's text as bytes, whatever it is packed in. A folder or archive may hold a file for each chromosome."""

import functools
import io
import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Any

import pandas as pd
import pyarrow as pa
from isal import igzip, isal_zlib
from python_calamine import CalamineError

from torchmr.data.table import TableError

SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods")
ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2")
ARROW_CODECS = {".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
DAMAGED = (isal_zlib.error, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError, CalamineError)
BGZF_MARK = b"BC\x02\x00"
BGZF_END = BGZF_MARK + b"\x1b\x00\x03" + bytes(9)  # the empty block that closes a BGZF file
NO_TABLE = re.compile(r"(?i)(^|/)(\.[^/.]|__MACOSX|read_?me|licen[cs]e|md5)|\.(tbi|csi|md5|log|pdf|ya?ml|json)$")
CHROMOSOME = re.compile(r"(?i)(?<![a-z])chr(?:om(?:osome)?)?[_.-]?(?:\d\d?|XY?|Y|MT?|PAR[12]?)(?![a-z0-9])")
MOST_LOST = 2  # chromosomes; a study without more of them was cut down on purpose
BLOCK = 1 << 20


def open_bytes(path: Path) -> Any:
    if path.is_dir() or path.name.lower().endswith(ARCHIVES):
        return io.BufferedReader(_Blocks(_joined(path)), BLOCK)
    if path.suffix.lower() in SPREADSHEETS:
        return io.BytesIO(_only_sheet(path, path.stat().st_ctime_ns))
    return _inflated(path, pa.OSFile(str(path)))


def _inflated(name: PurePath, stream: Any) -> Any:
    suffix = name.suffix.lower()
    if suffix in (".gz", ".bgz"):
        _check_bgzf_end(stream)
        return igzip.open(stream)  # isal inflates three times as fast as zlib
    if suffix == ".xz":
        return lzma.open(stream)
    return pa.input_stream(stream, ARROW_CODECS.get(suffix), buffer_size=1 << 16)


def _check_bgzf_end(stream: Any) -> None:
    """Each BGZF block is a whole gzip file, so one that was cut between two blocks inflates without an error."""
    if stream.read(16)[12:] == BGZF_MARK:
        stream.seek(-len(BGZF_END), os.SEEK_END)
        if stream.read() != BGZF_END:
            raise EOFError
    stream.seek(0)


def folder_files(folder: Path) -> list[Path]:
    return sorted(file for file in folder.iterdir() if file.is_file() and not NO_TABLE.search(file.name))


@contextmanager
def _members(path: Path) -> Iterator[Mapping[str, Callable[[], Any]]]:
    """A function that opens each file of a folder or archive."""
    if path.is_dir():
        yield {file.name: functools.partial(file.open, "rb") for file in folder_files(path)}
    elif path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as zipped:
            yield {name: functools.partial(zipped.open, name) for name in zipped.namelist() if not name.endswith("/")}
    else:
        with tarfile.open(path) as tar:
            files = {each.name: functools.partial(tar.extractfile, each) for each in tar if each.isfile()}
            # tarfile takes an archive that was cut between two files for a whole one.
            stream: Any = tar.fileobj
            stream.seek(tar.offset)
            if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise EOFError
            yield files


def _joined(path: Path) -> Generator[bytes]:
    """The chromosomes' files one after another, under the header of the first."""
    with _members(path) as members:
        names, header = [name for name in members if not NO_TABLE.search(name)], None
        _check_chromosomes(path, names)
        for name in names:
            with members[name]() as packed, _inflated(PurePath(name), packed) as inflated:
                stream = io.BufferedReader(inflated)
                while (line := stream.readline(BLOCK)).startswith(b"##"):
                    yield line if header is None else b""
                if header is None:
                    yield (header := line)
                elif line.split() != header.split():
                    raise TableError(f"{path}: {name} does not begin with the same header as {names[0]}.")
                last = line
                while block := stream.read(BLOCK):
                    yield (last := block)
                yield b"" if last.endswith(b"\n") else b"\n"


def _check_chromosomes(path: Path, names: list[str]) -> None:
    kinds = {CHROMOSOME.sub("", name): name for name in names}
    if len(kinds) != 1:
        raise TableError(
            f"{path} holds {' and '.join(list(kinds.values())[:4]) or 'no files of its own'}, which are not one "
            "study's chromosomes: their names would differ only as chr1 and chr2 do. Name the file to read, unpacked."
        )
    numbers = {
        int(digits) for name in names for token in CHROMOSOME.findall(name) for digits in re.findall(r"\d+", token)
    }
    lacking = sorted(set(range(1, 23)) - numbers)
    if 0 < len(lacking) <= MOST_LOST:
        raise TableError(
            f"{path} has no file for chromosome {', '.join(map(str, lacking))}. Download it again, or if it is "
            "left out on purpose, add a file with only the header."
        )


class _Blocks(io.RawIOBase):
    """Blocks of bytes as a stream."""

    def __init__(self, blocks: Generator[bytes]) -> None:
        self.blocks, self.waiting = blocks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self.waiting = self.waiting or memoryview(next(filter(None, self.blocks), b""))
        size = min(len(buffer), len(self.waiting))
        buffer[:size], self.waiting = self.waiting[:size], self.waiting[size:]
        return size

    def close(self) -> None:
        self.blocks.close()
        super().close()


@functools.lru_cache(maxsize=1)
def _only_sheet(path: Path, state: int) -> bytes:
    sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=str, na_filter=False, engine="calamine")
    filled = {name: sheet for name, sheet in sheets.items() if not sheet.empty}
    if len(filled) != 1:
        raise TableError(f"{path} has {len(filled)} sheets with cells ({', '.join(filled)}). Save one by itself.")
    return next(iter(filled.values())).to_csv(sep="\t", header=False, index=False).encode()
