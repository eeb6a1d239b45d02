"""Read a table, and note what it leaves out."""

from collections.abc import Callable
from pathlib import Path

from torchmr.cli.shared import counted, note
from torchmr.data.batch import Batch
from torchmr.data.table import Table


def read(path: Path, build: Callable[[Table], Batch]) -> Batch:
    data = build(Table.read(path))
    for reason, count in data.rows.reasons.items() if data.rows else ():
        note(f"{path}: left out {counted(count, 'row')}: {reason}.")
    return data
