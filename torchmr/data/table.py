"""A user's table: columns found whatever their spelling, and cells read as numbers, names or flags.

Every error names the source, the column and the row.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import pandas as pd

MISSING = ("", ".", "-", "na", "nan", "n/a", "#na", "#n/a", "<na>", "null", "none")
TRUE, FALSE = ("true", "t", "yes", "1", "1.0"), ("false", "f", "no", "0", "0.0")
NUMBER = r"(?i)^[+-]?(?:(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?|inf|infinity)$"
GROUPED = r"^[+-]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?$"  # 1,234 and 12,345.6
# TwoSampleMR's spellings, after its dots have become underscores.
ALIASES = {"samplesize_exposure": "n_exposure", "samplesize_outcome": "n_outcome"}


class TableError(ValueError):
    """A table that cannot be used as it is."""


def canonical(name: object) -> str:
    """A column's name without its letter case and punctuation: "Beta.Exposure" is beta_exposure."""
    plain = re.sub(r"[\s._-]+", "_", str(name).strip().lower())
    return ALIASES.get(plain, plain)


class Table:
    is_standard = False  # whether `naming.standard` has been over it

    def __init__(self, frame: pd.DataFrame, source: str, locate: Callable[[int], str]) -> None:
        self.frame, self.source, self.locate = frame, source, locate
        self._codes: dict[str, tuple[np.ndarray, pd.Index]] = {}
        self.names = [canonical(name) for name in frame.columns]
        if "snp" not in self.names:
            self.names = ["snp" if name == "rsid" else name for name in self.names]

    @classmethod
    def from_frame(cls, frame: pd.DataFrame) -> "Table":
        if not isinstance(frame, pd.DataFrame):
            raise TypeError(f"Expected a pandas DataFrame, not {type(frame).__name__}.")
        named = [name for name in frame.index.names if name is not None and name not in frame.columns]
        table = frame.reset_index(named) if named else frame
        return cls(table, "the DataFrame", lambda row: f"row {row + 1} (index {frame.index[row]})")

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def traits(self) -> list[str]:
        """The <name> of every beta_<name> or se_<name> column, as it is first spelled."""
        found: dict[str, str] = {}
        for column in self.frame.columns:
            if parts := re.fullmatch(r"(?i)(?:beta|se)[\s._-]+(.+)", str(column).strip()):
                found.setdefault(canonical(parts[1]), parts[1])
        return list(found.values())

    def spelled(self, spellings: Mapping[str, Sequence[str]]) -> dict[str, str]:
        """The first spelling that the table has of each of some columns, all of which it must have."""
        found = {role: self.first_of(names) or role for role, names in spellings.items()}
        self.require(found.values())
        return found

    def first_of(self, spellings: Iterable[str]) -> str | None:
        return next((name for name in spellings if name in self), None)

    def texts(self, name: str) -> pd.Series:
        """A column of names, with an empty cell missing."""
        codes, names = self.codes(name)
        return pd.Series(names.take(codes, fill_value=np.nan))

    def require(self, names: Iterable[str]) -> None:
        missing = [name for name in names if name not in self]
        if missing:
            found = ", ".join(str(name)[:40] for name in self.frame.columns[:40])
            raise TableError(
                f"{self.source} has no column {', '.join(missing)}. Its columns are: {found}. Add or rename a column."
            )

    def error(self, name: str, row: int, problem: str) -> TableError:
        column = self.cells(name)
        value = "" if pd.isna(column.iloc[row]) else str(column.iloc[row])[:60]
        return TableError(f"{self.source}, column {column.name}, {self.locate(row)}: {value!r} {problem}")

    def numbers(self, name: str, whole: bool = False, bounds: bool = False) -> np.ndarray:
        """A column as float64, with NaN where a cell is missing.

        Sizes and `whole` numbers may have thousands marks. With `bounds`, <1e-300 is read as 1e-300.
        """
        whole = whole or name.startswith("n_")
        cells = self.cells(name)
        if cells.dtype.kind in "fiu":
            return cells.to_numpy(np.float64, na_value=np.nan)
        import pyarrow as pa

        text = (
            cells.astype(pd.ArrowDtype(pa.large_string()))
            if cells.dtype == "str" or (isinstance(cells.dtype, pd.ArrowDtype) and cells.dtype.kind == "U")
            else self._text(name)
        )
        try:
            return _to_float(text)
        except pa.ArrowInvalid:
            text = _untypeset(self._text(name))
        if whole:
            text = text.str.replace("[ '\u00a0\u202f]", "", regex=True)  # thousands marks
        text = text.mask(text.str.lower().isin(MISSING))
        plain = self._without_commas(name, text, whole) if text.str.contains(",", regex=False).any() else text
        if bounds:
            plain = plain.str.lstrip("<≤= ")
        wrong = (~plain.str.contains(NUMBER)).to_numpy(bool, na_value=False)
        if wrong.any():
            problem = "is not a number. Correct it, or leave the cell empty to leave the row out."
            raise self.error(name, int(wrong.argmax()), problem)
        return _to_float(plain)

    def _without_commas(self, name: str, text: pd.Series, whole: bool) -> pd.Series:
        """Read commas as decimal marks, or as thousands marks in a sample size; refuse if it is unclear."""
        commas = text.str.contains(r"^[+-]?[\d,]*,[\d,]+", regex=True).to_numpy(bool, na_value=False)
        grouped = text[commas].str.contains(GROUPED).all()
        if grouped and whole:
            return text.str.replace(",", "")
        if commas.any() and (grouped or text.str.contains(".", regex=False).any()):
            problem = "is ambiguous: its comma could mark decimals or thousands. Use a decimal point."
            raise self.error(name, int(commas.argmax()), problem)
        return text.str.replace(",", ".")

    def codes(self, name: str) -> tuple[np.ndarray, pd.Index]:
        """A column of names, as codes into its distinct values; -1 is an empty cell."""
        if name not in self._codes:
            self._codes[name] = self._coded(name)
        return self._codes[name]

    def _coded(self, name: str) -> tuple[np.ndarray, pd.Index]:
        try:
            codes, values = pd.factorize(self.cells(name))
        except (TypeError, NotImplementedError):
            raise TableError(f"{self.source}, column {name}: the cells must be names, not lists.") from None
        trimmed = pd.Index(values).astype(str).str.strip()
        merged, names = pd.factorize(trimmed.where(trimmed != ""))
        if len(names) < len(values):
            codes = np.append(merged, -1)[codes]
        return codes, pd.Index(names)

    def among(self, name: str, words: Iterable[str]) -> np.ndarray:
        """Which cells are one of some lower-case words; "" stands for an empty cell."""
        codes, names = self.codes(name)
        return np.append(names.str.lower().isin(list(words)), "" in words)[codes]

    def commented(self) -> np.ndarray:
        """Which rows start with #."""
        first = self.frame.iloc[:, 0]
        if not pd.api.types.is_string_dtype(first):
            return np.zeros(len(first), dtype=bool)
        marked = first.str.startswith("#").to_numpy(bool, na_value=False)
        if self.names[0] not in ("exposure", "outcome") or not marked.any():
            return marked
        # A trait may be called "# of children", unless the same name occurs without the mark.
        return marked & first.str.lstrip("# ").isin(first[~marked].unique()).to_numpy(bool)

    def flags(self, name: str) -> np.ndarray:
        """A TRUE/FALSE column. A missing cell is False."""
        known = self.among(name, TRUE + FALSE + MISSING)
        if not known.all():
            raise self.error(name, int(known.argmin()), "is neither TRUE nor FALSE.")
        return self.among(name, TRUE)

    def _text(self, name: str) -> pd.Series:
        import pyarrow as pa

        return self.cells(name).astype("string").astype(pd.ArrowDtype(pa.large_string())).str.strip()

    def cells(self, name: str) -> pd.Series:
        places = [place for place, found in enumerate(self.names) if found == name]
        if any(not self.frame.iloc[:, place].equals(self.frame.iloc[:, places[0]]) for place in places[1:]):
            spellings = " and ".join(str(self.frame.columns[place]) for place in places)
            raise TableError(f"{self.source} has {name} more than once ({spellings}). Keep one of them.")
        return self.frame.iloc[:, places[0]]


def _untypeset(text: pd.Series) -> pd.Series:
    """Numbers as journals print them, such as –0.3 and 1.2 × 10−30, as programs do."""
    return text.str.replace("[−–—‐‑]", "-", regex=True).str.replace(r"\s*[×xX*]\s*10\^?\s*-\s*", "e-", regex=True)


def _to_float(text: pd.Series) -> np.ndarray:
    import pyarrow as pa

    return pa.array(text).cast(pa.float64()).to_numpy(zero_copy_only=False)
