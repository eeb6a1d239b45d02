"""Telling whether a file, or a folder of chromosome files, is still the same."""

import functools
import hashlib
import os
from pathlib import Path


def _parts(path: Path) -> list[Path]:
    return sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path]


def checksum(path: Path) -> str:
    digests = [_checksum(part.absolute(), *file_state(part) or ()) for part in _parts(path)]
    return digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()


@functools.lru_cache(maxsize=4096)
def _checksum(path: Path, *state: int) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def file_state(file: str | Path) -> list[int] | None:
    """Size, the times of modification and of change, and whether it may be read; None if it is not there.

    The change time also moves when a file is replaced by one with the same size and modification time.
    """
    try:
        found = [(part.stat(), os.access(part, os.R_OK)) for part in _parts(Path(file))]
    except OSError:
        return None
    return [value for own, may in found for value in (own.st_size, own.st_mtime_ns, own.st_ctime_ns, int(may))]
