"""Which GWAS files the pipeline reads, from paths, globs, mappings or a manifest."""

import functools
import glob
import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from torchmr.data.columns import SCALES
from torchmr.data.options import between, one_of
from torchmr.data.table import MISSING, Table, TableError
from torchmr.io.gwas.formats import ROLES
from torchmr.io.gwas.source import vcf_samples
from torchmr.io.gwas.values import chromosomes
from torchmr.io.tables import as_table

log = logging.getLogger("torchmr")
File = str | os.PathLike[str]
Studies = File | Iterable[File] | Mapping[str, File] | pd.DataFrame

OTHER_FILES = ("chain", "rsids")
READ_OPTIONS = ("columns", "trait", "n", "case_fraction", "scale", *OTHER_FILES)
SUFFIX = r"(?i)(\.(b?gz|xz|bz2|zst|zip|tar|tgz|xlsx?|[ct]sv|txt|parquet|pq|vcf|fastgwa|regenie|ma|sumstats|h))+$"
SPELLINGS = {
    "file": ("file", "path", "filename"),
    "name": ("name",),
    "n": ("n", "sample_size", "samplesize"),
    **{option: (option,) for option in ("role", "trait", "case_fraction", "region", "scale", "select", *OTHER_FILES)},
}
# Other roles need "column_" before them, since a manifest's own `p` or `n_case` is more likely a number.
BARE_ROLES = ("snp", "effect_allele", "other_allele", "beta", "se", "eaf", "odds_ratio")


@dataclass(frozen=True)
class Study:
    name: str
    file: str
    columns: dict[str, str | None] = field(default_factory=dict)
    trait: str | None = None
    n: float | None = None
    case_fraction: float | None = None
    region: str | None = None  # where an exposure's instruments are selected
    scale: str | None = None
    select: str | None = None  # another GWAS in which an exposure's instruments are selected
    chain: str | None = None
    rsids: str | None = None

    def __post_init__(self) -> None:
        for option in OTHER_FILES:
            if (file := getattr(self, option)) is not None:
                object.__setattr__(self, option, absolute(file))
        for role in set(self.columns) - set(ROLES):
            raise ValueError(f"There is no column role {role!r}. The roles are: {', '.join(ROLES)}.")
        of = f" of {self.name}" if self.name else ""
        if self.n is not None:
            between(f"n{of}", self.n, 1, np.inf)
        if self.case_fraction is not None:
            between(f"case_fraction{of}", self.case_fraction, 0, 1)
        one_of(f"scale{of}", self.scale, None, *SCALES)
        parse_region(self.region)

    @property
    def reading(self) -> tuple[Any, ...]:
        """What studies have in common if one reading of a file serves them all."""
        return (
            self.file,
            tuple(sorted(self.columns.items())),
            self.n,
            self.case_fraction,
            self.scale,
            self.chain,
            self.rsids,
        )

    @property
    def files(self) -> list[str]:
        return [file for file in (self.file, self.select, self.chain, self.rsids) if file]

    def with_defaults(self, options: Mapping[str, Any]) -> "Study":
        """With these reading options, wherever it has none of its own."""
        for option in set(options) - set(READ_OPTIONS):
            raise ValueError(f"A study's options are {', '.join(READ_OPTIONS)}, not {option}.")
        lacking = {option: value for option, value in options.items() if getattr(self, option) is None}
        return replace(self, **lacking, columns={**options.get("columns", {}), **self.columns})


@functools.lru_cache(maxsize=1 << 16)
def parse_region(region: str | None) -> tuple[str, int, int] | None:
    if region is None:
        return None
    parts = re.fullmatch(r"(\w+):(\d+)-(\d+)", re.sub(r"[\s,]", "", region))
    if not parts or int(parts[2]) > int(parts[3]):
        raise ValueError(f"A region is CHR:FROM-TO, such as 1:55000000-56000000, not {region!r}.")
    return chromosomes(pd.Series([parts[1]]))[0], int(parts[2]), int(parts[3])


def by_sample(studies: Sequence[Study]) -> list[Study]:
    """A VCF of several samples as a study for each, under the sample's name."""
    found: list[Study] = []
    for study in studies:
        samples = vcf_samples(Path(study.file)) if study.trait is None and ".vcf" in study.file.lower() else []
        found += [replace(study, name=name, trait=name) for name in samples] if len(samples) > 1 else [study]
    return found


def gather(
    exposures: Studies | None,
    outcomes: Studies | None,
    manifest: File | pd.DataFrame | None,
    columns: Mapping[str, Any],
    region: str | None = None,
    options: Mapping[str, Mapping[str, Any]] | None = None,
) -> tuple[list[Study], list[Study]]:
    """The exposures and the outcomes.

    `columns` and `region` apply to every file that does not name its own, and `options` to those of a name or a side.
    """
    sides = {"exposure": list(_listed(exposures)), "outcome": list(_listed(outcomes))}
    if manifest is not None:
        table = as_table(manifest, sum(SPELLINGS.values(), ()))
        table.require(["role"])
        for row, study in _manifest(
            table, Path() if isinstance(manifest, pd.DataFrame) else Path(manifest).expanduser().parent
        ):
            role = str(table.cells("role").iloc[row]).strip().lower()
            if role not in (*sides, "both"):
                raise table.error("role", row, "is not exposure, outcome or both.")
            for side in sides if role == "both" else [role]:
                sides[side].append(study)
    options, sides = options or {}, {side: _named(studies, side) for side, studies in sides.items()}
    for name in set(options) - {*sides, *(study.name for studies in sides.values() for study in studies)}:
        raise ValueError(f"There are options for {name}, which is not exposure, outcome or a study's name.")

    def settled(study: Study, side: str) -> Study:
        own = study.with_defaults(options.get(study.name, {})).with_defaults(options.get(side, {}))
        return own.with_defaults({"columns": columns})

    first, second = (_named(by_sample([settled(each, side) for each in own]), side) for side, own in sides.items())
    return [replace(study, region=study.region or region) for study in first], second


def selection_studies(given: Studies | None, columns: Mapping[str, Any]) -> list[Study]:
    studies = list(_listed(given))
    return [replace(study, columns={**columns, **study.columns}) for study in studies and _named(studies, "selection")]


def listed_studies(files: Studies, columns: Mapping[str, Any], options: Mapping[str, Mapping[str, Any]]) -> list[Study]:
    """Studies that have no role. `options` are by name, or under "" for all."""
    if not (studies := list(_listed(files))):
        raise TableError("Give one or more GWAS files.")
    studies = _named(studies, "file")
    for name in set(options) - {"", *(study.name for study in studies)}:
        raise ValueError(f"There are options for {name}, which is not a study's name.")
    shared = {**options.get("", {}), "columns": {**columns, **options.get("", {}).get("columns", {})}}
    return by_sample([study.with_defaults(options.get(study.name, {})).with_defaults(shared) for study in studies])


def _listed(given: Studies | None) -> Iterator[Study]:
    if isinstance(given, pd.DataFrame):
        yield from (study for _, study in _manifest(Table.from_frame(given), Path()))
    elif isinstance(given, Mapping):
        yield from (Study(str(name), absolute(path)) for name, path in given.items())
    elif given is not None:
        for entry in [given] if isinstance(given, str | os.PathLike) else given:
            text = os.path.expanduser(entry)
            name, equals, path = text.partition("=")
            if os.path.exists(text):
                yield Study("", absolute(text))
            elif matches := sorted(glob.glob(text, recursive=True)):
                yield from (Study("", absolute(match)) for match in matches)
            elif equals:
                yield Study(name, absolute(path))
            elif glob.has_magic(text):
                raise FileNotFoundError(f"No file matches {entry}.")
            else:
                yield Study("", absolute(text))


def absolute(path: File) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _manifest(table: Table, base: Path) -> Iterator[tuple[int, Study]]:
    found = {option: next((name for name in names if name in table), "") for option, names in SPELLINGS.items()}
    table.require([found["file"] or "file"])
    roles = {name: role for name in table.names if (role := re.sub(r"^col(umn)?_|_col(umn)?$", "", name)) != name}
    roles |= {name: name for name in BARE_ROLES if name in table}
    if unused := [name for name in table.names if name and name not in (*found.values(), *roles)]:
        log.info("%s: these columns are not used: %s.", table.source, ", ".join(unused))

    def texts(name: str, missing: tuple[str, ...] = MISSING) -> list[Any]:
        return [None if pd.isna(text) or text.lower() in missing else text for text in table.texts(name)]

    cells = {option: texts(name, ("",) if option == "name" else MISSING) for option, name in found.items() if name}
    if found["n"] and table.cells(found["n"]).dtype.kind not in "fiu":
        for row in np.flatnonzero(table.texts(found["n"]).str.fullmatch(r"\d{1,3}\.\d{3}", na=False)).tolist():
            raise table.error(found["n"], row, "is ambiguous: its point could mark decimals or thousands. Remove it.")
    for option in {"n", "case_fraction"} & set(cells):
        values = table.numbers(found[option], whole=option == "n")
        cells[option] = [None if np.isnan(value) else value for value in values.tolist()]
    overrides = {role: texts(name) for name, role in roles.items()}
    for row in np.flatnonzero(~table.commented()).tolist():
        own = {option: values[row] for option, values in cells.items() if option != "role" and values[row] is not None}
        if own and "file" not in own:
            raise table.error(found["file"], row, "is missing. Every study needs a file.")
        if own:
            own |= {
                "name": own.get("name") or own.get("trait", ""),
                "file": absolute(base / os.path.expanduser(own["file"])),
            }
            if "scale" in own:
                own["scale"] = own["scale"].lower().replace(" ", "_")
            for option in {"select", *OTHER_FILES} & set(own):
                own[option] = absolute(base / os.path.expanduser(own[option]))
            try:
                study = Study(**own, columns={role: names[row] for role, names in overrides.items() if names[row]})
            except ValueError as error:
                raise TableError(f"{table.source}, {table.locate(row)}: {error}") from None
            yield row, study


def _named(studies: list[Study], side: str) -> list[Study]:
    """A study without a name takes its file's, with the folders if that is needed to tell them apart."""
    if not studies:
        raise TableError(f"A scan needs one or more {side}s, or an instrument table.")
    files = [study.file for study in studies if not study.name]
    parent = os.path.commonpath([os.path.dirname(file) for file in files] or ["."])
    short = {file: re.sub(SUFFIX, "", os.path.basename(file)) for file in files}
    if len(set(short.values())) < len(short):
        short = {file: re.sub(SUFFIX, "", os.path.relpath(file, parent)) for file in files}
    named = [study if study.name else replace(study, name=short[study.file]) for study in studies]
    name, count = Counter(study.name for study in named).most_common(1)[0]
    if count > 1:
        raise TableError(
            f"{count} {side}s are called {name}. List each once, and name them with NAME=FILE or a manifest."
        )
    return named
