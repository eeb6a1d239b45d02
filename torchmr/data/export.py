"""Write a table so that nothing is lost, and so that names stay text in a spreadsheet."""

import os
import uuid
from pathlib import Path

import pandas as pd

SEPARATORS = {".csv": ",", ".tsv": "\t"}


def delimited(table: pd.DataFrame, separator: str = ",") -> str:
    """The table as CSV or TSV. Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    safe = table.copy(deep=False)
    for name, cells in table.items():
        if pd.api.types.is_string_dtype(cells.dtype):
            formula = cells.astype("string").str.match(r"\s*[=+@-]|[\t\r]", na=False)
            safe[name] = cells.mask(formula, "'" + cells.astype("string")) if formula.any() else cells
    return safe.to_csv(sep=separator, index=False, lineterminator="\n")


def check_destination(path: Path, overwrite: bool) -> None:
    """Refuse, before any work is done, a file that cannot be written or that holds something."""
    if path.suffix.lower() not in (*SEPARATORS, ".parquet") or path.is_dir():
        raise ValueError(f"Cannot write {path}: give a file that ends in .csv, .tsv or .parquet.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {path.parent}.")
    if not overwrite and path.exists() and path.stat().st_size:
        raise FileExistsError(f"{path} already exists. Choose another name, or pass --overwrite.")


def write_table(table: pd.DataFrame, path: Path) -> None:
    """Write by the file's suffix. A failed write leaves whatever was there before."""
    draft = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        if path.suffix.lower() == ".parquet":
            table.to_parquet(draft, index=False)
        else:
            draft.write_text(delimited(table, SEPARATORS[path.suffix.lower()]), encoding="utf-8", newline="")
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
