"""A cohort from PLINK bed files and a table of phenotypes."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from torchmr.data.table import Table, TableError, canonical
from torchmr.io.notes import caution
from torchmr.io.tables import as_table


def read_people(
    prefix: str | os.PathLike[str],
    phenotypes: Any,
    exposure: str,
    outcome: str,
    most_variants: int,
    *,
    covariates: Sequence[str] = (),
    group: str | None = None,
    snps: Sequence[str] | None = None,
    sample_id: str = "IID",
    missing: float | None = -9,
) -> dict[str, Any]:
    """The arguments of a `Cohort`.

    Genotypes count the first allele of the bim file. People who are not in the table count as excluded.

    `phenotypes` is a DataFrame or a file. It is joined on `sample_id`, and also on FID where ids repeat.
    `missing` is the code for a missing phenotype, which in PLINK's files is −9.
    """
    from bed_reader import open_bed

    path = Path(os.fspath(prefix).removesuffix(".bed") + ".bed")
    for part in (path, path.with_suffix(".bim"), path.with_suffix(".fam")):
        if not part.is_file():
            raise FileNotFoundError(f"There is no file {part}.")
    covariates = [covariates] if isinstance(covariates, str) else list(covariates)
    names = [canonical(name) for name in (sample_id, exposure, outcome, *covariates, *filter(None, [group]))]
    table = as_table(phenotypes, names)
    table.require(names)
    with open_bed(path) as bed:
        rows = _join(table, names[0], pd.Index(bed.fid), pd.Index(bed.iid), path)
        chosen = _choose(pd.Index(bed.sid), snps, path, most_variants)
        genotypes, ids = bed.read(np.s_[:, chosen], dtype="int8", order="C"), bed.sid[chosen]
        alleles = {"effect_allele": bed.allele_1[chosen], "other_allele": bed.allele_2[chosen]}
    x, y, *others = (np.append(_phenotype(table, name, missing), np.nan)[rows] for name in names[1:])
    if missing is not None:
        x, y = _case_control(x, exposure), _case_control(y, outcome)
    groups = others.pop() if group else None
    adjusted = np.column_stack(others) if others else None
    people = {"genotypes": genotypes, "exposure": x, "outcome": y, "covariates": adjusted, "group": groups}
    return people | alleles | {"snp": ids, "exposure_name": exposure, "outcome_name": outcome}


def _join(table: Table, column: str, families: pd.Index, people: pd.Index, path: Path) -> np.ndarray:
    """Each genotyped person's row of the table, or -1."""

    def text(name: str) -> pd.Index:
        codes, values = table.codes(name)
        # pandas turns whole numbers into floats in a column with a gap.
        values = values.str.removesuffix(".0") if table.cells(name).dtype.kind == "f" else values
        return values.append(pd.Index([""]))[codes]

    ids, named = text(column), np.flatnonzero(text(column) != "")
    if "fid" in table and not (people.is_unique and ids[named].is_unique):
        ids, people = text("fid") + " " + ids, families + " " + people
    if not ids[named].is_unique:
        raise table.error(
            column, int(named[ids[named].duplicated().argmax()]), "is there twice. Keep one row for each person."
        )
    if not people.is_unique:
        raise TableError(f"Sample ids repeat in {path.with_suffix('.fam')}. Give the table an FID column too.")
    rows = np.append(named, -1)[ids[named].get_indexer(people)]
    if (rows < 0).all():
        raise TableError(
            f"{table.source} has none of the sample ids of {path.with_suffix('.fam')}, such as {people[0]}."
        )
    return rows


def _choose(ids: pd.Index, snps: Sequence[str] | None, path: Path, most: int) -> np.ndarray:
    chosen = np.arange(len(ids))
    if snps is not None:
        wanted, present = pd.Index(list(snps)), np.flatnonzero(ids.isin(list(snps)))
        absent, repeated = wanted.difference(ids[present]), ids[present][ids[present].duplicated()]
        for trouble, names in (("lacks", absent), ("repeats", repeated)):
            if len(names):
                raise TableError(f"{path.with_suffix('.bim')} {trouble} {len(names)} of the snps, such as {names[0]}.")
        chosen = present[ids[present].get_indexer(wanted.unique())]
    if len(chosen) > most:
        raise ValueError(f"{path} has {len(chosen):,} variants, and a cohort takes {most:,}. Name them in snps=.")
    return chosen


def _case_control(values: np.ndarray, name: str) -> np.ndarray:
    """PLINK takes a phenotype of only 0, 1 and 2 for missing, control and case."""
    if set(np.unique(values[~np.isnan(values)])) != {0, 1, 2}:
        return values
    caution(f"{name} is in PLINK's case-control coding, so its zeros are missing. If they count, pass missing=None.")
    return np.where(values == 0, np.nan, values)


def _phenotype(table: Table, name: str, missing: float | None) -> np.ndarray:
    values = table.numbers(name)
    coded = values == missing
    if missing is not None and coded.any() and (np.abs(values - missing) == 1).any():
        problem = "could be a value or the code for missing. Write NA for missing values, and pass missing=None."
        raise table.error(name, int(coded.argmax()), problem)
    return np.where(coded, np.nan, values)
