"""Write a table so that nothing is lost, and so that names stay text in a spreadsheet."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd

SEPARATORS = {".csv": ",", ".tsv": "\t"}
TABLES = (*SEPARATORS, ".parquet")


def inert(table: pd.DataFrame) -> pd.DataFrame:
    """The table with an apostrophe before any text that a spreadsheet would run as a formula."""
    safe = table.copy(deep=False)
    for name, cells in table.items():
        if pd.api.types.is_string_dtype(cells.dtype) or cells.dtype == "category":
            text = cells.astype("string")
            formula = text.str.match(r"\s*[=+@-]|[\t\r]", na=False)
            safe[name] = text.mask(formula, "'" + text) if formula.any() else cells
    return safe


def delimited(table: pd.DataFrame, separator: str = ",") -> str:
    """The table as CSV or TSV."""
    return inert(table).to_csv(sep=separator, index=False, lineterminator="\n")


def check_destination(path: Path, overwrite: bool, suffixes: tuple[str, ...] = TABLES) -> None:
    """Refuse, before any work is done, a file that cannot be written or that holds something."""
    if path.suffix.lower() not in suffixes or path.is_dir():
        endings = " or ".join(filter(None, [", ".join(suffixes[:-1]), suffixes[-1]]))
        raise ValueError(f"Cannot write {path}: give a file that ends in {endings}.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {path.parent}.")
    if not overwrite and path.exists() and path.stat().st_size:
        raise FileExistsError(f"{path} already exists. Choose another name, or pass --overwrite.")


@contextmanager
def replacing(path: Path, drafts: Path | None = None) -> Iterator[Path]:
    """A draft that takes the file's place once it is whole and on disk. A failed write leaves what was there."""
    draft = (drafts or path.parent) / f".{uuid.uuid4().hex}.part"
    try:
        yield draft
        with draft.open("rb+") as stream:
            os.fsync(stream.fileno())
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def write_table(table: pd.DataFrame, path: Path) -> None:
    """Write by the file's suffix."""
    with replacing(path) as draft:
        if path.suffix.lower() == ".parquet":
            table.to_parquet(draft, index=False)
        else:
            draft.write_text(delimited(table, SEPARATORS[path.suffix.lower()]), encoding="utf-8", newline="")
