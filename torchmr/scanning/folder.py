"""Reading a results folder. docs/scans.md describes its files."""

import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

FORMAT = 1
SETTINGS, SUMMARY, RESULTS, EXPORT = "settings.json", "summary.json", "results.parquet", "results.csv"
INSTRUMENTS, VARIANTS = "instruments", "variants"
PARTS = f"*-{'[0-9]' * 9}.parquet"


def part_name(index: int, stage: str = "part") -> str:
    return f"{stage}-{index:09}.parquet"


class ResultsFolder:
    """What a scan or `torchmr fit --out DIR` stored. Each table can be asked for one exposure or outcome."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        try:
            self.settings: dict[str, Any] = json.loads((self.path / SETTINGS).read_bytes())
            version = int(self.settings["torchmr_format"])
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
            raise ValueError(f"{path} is not a torchmr results folder: it has no {SETTINGS} of one.") from None
        if version > FORMAT:
            raise ValueError(f"{path} has format {version}, and this torchmr reads up to {FORMAT}. Upgrade torchmr.")

    def __repr__(self) -> str:
        return f"ResultsFolder({str(self.path)!r}, {self.settings['pairs']:,} pairs)"

    @property
    def finished(self) -> bool:
        return (self.path / RESULTS).exists()

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The inputs with their checksums and notes, and the counts of statuses and of dropped variants."""
        return json.loads(self._final(SUMMARY).read_bytes())

    def results(self, exposure: str | None = None, outcome: str | None = None) -> pd.DataFrame:
        table = plain(pq.read_table(self._final(RESULTS), filters=_named(exposure, outcome))).to_pandas()
        table.attrs["settings"] = self.settings["analysis"]
        return table

    def instruments(self, exposure: str | None = None, outcome: str | None = None) -> pd.DataFrame:
        """The harmonised variants, as an instrument table. `dropped` says why one was not used."""
        return self.of_pairs(INSTRUMENTS, self._pairs(exposure, outcome))

    def variants(self, exposure: str | None = None, outcome: str | None = None) -> pd.DataFrame:
        """Per-variant output, from the methods that have any."""
        return self.of_pairs(VARIANTS, self._pairs(exposure, outcome))

    def of_pairs(self, kind: str, pairs: list[int] | None) -> pd.DataFrame:
        """The instruments or per-variant output of some pairs, by their numbers in the results, or of all."""
        self._final(RESULTS)
        files, wanted = self.parts(kind), None if pairs is None else [("pair", "in", pairs or [-1])]
        if pairs is not None and kind == INSTRUMENTS:
            files = [files[part] for part in sorted({pair // self.settings["pairs_per_part"] for pair in pairs or [0]})]
        tables = [plain(pq.read_table(file, filters=wanted)) for file in files]
        return pa.concat_tables(tables, promote_options="permissive").to_pandas() if tables else pd.DataFrame()

    def _pairs(self, exposure: str | None, outcome: str | None) -> list[int] | None:
        if (named := _named(exposure, outcome)) is None:
            return None
        return pq.read_table(self._final(RESULTS), columns=["pair"], filters=named)["pair"].unique().to_pylist()

    def parts(self, kind: str) -> list[Path]:
        return sorted((self.path / kind).glob(PARTS))

    def without_folders(self, text: str) -> str:
        """A message that names the inputs but not where they were, since results get shared."""
        for parent in self._parents:
            text = text.replace(parent, "")
        return text

    @cached_property
    def _parents(self) -> list[str]:
        return sorted({os.path.dirname(file) + os.sep for file in self.settings["file_states"]}, reverse=True)

    def _final(self, name: str) -> Path:
        if not self.finished:
            raise ValueError(f"The scan in {self.path} is not finished. Run its command again, or merge its shards.")
        return self.path / name


def open_results(path: str | os.PathLike[str]) -> ResultsFolder:
    """Open the folder of a scan or of `torchmr fit --out DIR`."""
    return ResultsFolder(path)


def plain(table: pa.Table) -> pa.Table:
    """The table with all of its text in one type."""
    fields = [
        field.with_type(pa.string()) if pa.types.is_dictionary(field.type) or field.type == pa.large_string() else field
        for field in table.schema
    ]
    return table.cast(pa.schema(fields))


def _named(exposure: str | None, outcome: str | None) -> list[tuple[str, str, str]] | None:
    sides = {"exposure": exposure, "outcome": outcome}
    return [(side, "==", name) for side, name in sides.items() if name is not None] or None
