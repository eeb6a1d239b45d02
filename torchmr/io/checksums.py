"""Telling whether a file is still the same."""

import functools
import hashlib
import os
from pathlib import Path


def checksum(path: Path) -> str:
    state = path.stat()
    return _checksum(path.absolute(), state.st_size, state.st_mtime_ns, state.st_ctime_ns)


@functools.lru_cache(maxsize=4096)
def _checksum(path: Path, *state: int) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def file_state(file: str) -> list[int] | None:
    """Size, the times of modification and of change, and whether it may be read; None if it is not there."""
    try:
        found = os.stat(file)
    except OSError:
        return None
    return [found.st_size, found.st_mtime_ns, found.st_ctime_ns, int(os.access(file, os.R_OK))]
