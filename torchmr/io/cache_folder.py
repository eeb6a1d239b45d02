"""The user's cache folder, which holds quicker forms of files and can be deleted at any time."""

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import platformdirs

from torchmr import __version__
from torchmr.io.checksums import file_state


def cache_entry(sources: Sequence[Path], options: Any, layout: int, suffix: str) -> Path:
    """Named after the sources and options, then after the sources' state, so that a changed source is a miss."""
    parts = [[str(path.resolve()) for path in sources], options], [[*map(file_state, sources)], __version__, layout]
    name = "-".join(hashlib.sha256(json.dumps(part, sort_keys=True).encode()).hexdigest()[:24] for part in parts)
    return Path(os.environ.get("TORCHMR_CACHE") or platformdirs.user_cache_dir("torchmr")) / f"{name}{suffix}"


def make_room(entry: Path) -> None:
    entry.parent.mkdir(parents=True, exist_ok=True, mode=0o700)  # unpublished results stay private


def outdated(entry: Path) -> set[Path]:
    """The entries for earlier states of the same sources."""
    return set(entry.parent.glob(f"{entry.name.split('-')[0]}-*{entry.suffix}")) - {entry}
