"""`torchmr prepare`."""

import json
import os
import sys
from pathlib import Path
from typing import Any, Literal

from torchmr import __version__
from torchmr.cli.shared import Several, Switch, check_outputs, note

BACKGROUND_VARIANTS = 50_000
READ_OPTIONS = {"trait": str, "n": float, "case_fraction": float}


def prepare(
    *,
    exposure: Several,
    outcome: Several,
    ld: str,
    out: Path | None = None,
    p: float = 5e-8,
    r2: float = 0.001,
    kb: float = 10_000,
    select: Several = (),
    region: str | None = None,
    missing: Literal["drop", "distance"] = "drop",
    palindromes: Literal["frequency", "forward", "drop"] = "frequency",
    proxy_r2: float | None = None,
    column: Several = (),
    read: Several = (),
    background: Path | None = None,
    ld_matrix: Path | None = None,
    cache: Switch = False,
    seed: int = 0,
    overwrite: Switch = False,
) -> None:
    """Select, clump and harmonise instruments from GWAS files.

    Parameters
    ----------
    exposure
        The exposure's GWAS. For flowmr, several as NAME=FILE in time order, which are selected jointly.
    outcome
        The outcome's GWAS. For int2mr, several as NAME=FILE.
    ld
        The reference panel: a PLINK bed or pgen prefix, a folder, or a pattern with {chrom}.
    out
        The .csv, .tsv or .parquet file to write, with its settings beside it as .json. By default CSV is printed.
    p
        The largest p-value of an instrument.
    r2
        Variants with at least this r2 are clumped,
    kb
        if they are closer than this.
    select
        Select from these other GWAS instead of from the exposure's.
    region
        Select only within CHR:FROM-TO.
    missing
        Drop the variants that the panel lacks, or clump them by distance.
    palindromes
        Orient A/T and C/G variants by frequency, assume the forward strand, or drop them.
    proxy_r2
        Use proxies with at least this r2 for variants that a study lacks.
    column
        A file's column, as STUDY.ROLE=NAME, such as outcome.effect_allele=A2. Without STUDY, in every file.
    read
        STUDY.trait=NAME, STUDY.n=SIZE or STUDY.case_fraction=SHARE.
    background
        Also write random variants of the same studies to this file.
    ld_matrix
        Also write the instruments' signed LD matrix to this file.
    cache
        Keep Parquet copies of the files in the user's cache folder, for quick later runs.
    seed
        Fixes the background's variants.
    overwrite
        Replace files that exist.
    """
    from torchmr.data.export import delimited, write_table
    from torchmr.gwas.cache import checksum
    from torchmr.gwas.prepare import prepare as run
    from torchmr.gwas.reference import ld_matrix as correlations

    exposures, outcomes = _named(exposure, "exposure"), _named(outcome, "outcome")
    studies, selection = exposures | outcomes, _named(select, "select")
    if len(studies | selection) < len(exposure) + len(outcome) + len(select):
        raise ValueError("Every study needs a name of its own. Write NAME=FILE.")
    inputs = [Path(path) for path in (studies | selection).values()]
    check_outputs([out, background, ld_matrix], inputs, overwrite)
    record = None if out is None else out.with_name(out.name + ".json")
    if record is not None and record.exists() and not overwrite:
        raise FileExistsError(f"{record} already exists. Choose another name, or pass --overwrite.")
    settings: dict[str, Any] = {"p": p, "r2": r2, "kb": kb, "region": region, "missing": missing}
    settings |= {"palindromes": palindromes, "proxy_r2": proxy_r2, "seed": seed}
    settings["select"] = selection or (exposures if len(exposures) > 1 else None)
    settings["options"] = _options(studies | selection, column, read, cache)
    # The names of one exposure and one outcome label the pair, whose columns keep their usual names.
    names = dict(zip(("exposure", "outcome"), studies, strict=True)) if len(studies) == 2 else {}
    studies |= {side: studies.pop(name) for side, name in names.items()}
    settings["options"] |= {side: settings["options"].pop(name) for side, name in names.items()}
    instruments, sample = run(studies, ld, background=BACKGROUND_VARIANTS * bool(background), **settings)

    for side, name in reversed(names.items()):
        if name != side and side not in instruments:
            instruments.insert(0, side, name)

    matrix = None if ld_matrix is None else correlations(instruments, ld, palindromes).rename_axis("snp").reset_index()
    for table, path in ((sample, background), (matrix, ld_matrix), (instruments, out)):
        if table is not None and path is not None:
            write_table(table, path)
            note(f"Wrote {path}.")
    if record is None:
        sys.stdout.write(delimited(instruments))
        return
    checksums = {str(path): checksum(path.expanduser()) for path in inputs}
    about = {"torchmr": __version__, "studies": studies, "ld": ld, **settings, "sha256": checksums}
    about |= {str(key): value for key, value in instruments.attrs.items()}
    record.write_text(json.dumps(about, indent=2) + "\n", encoding="utf-8")


def _named(entries: tuple[str, ...], side: str) -> dict[str, str]:
    named = {}
    for place, entry in enumerate(entries, start=1):
        name, equals, path = entry.partition("=")
        if os.path.exists(entry) or not equals:
            name, path = side if len(entries) == 1 else f"{side}_{place}", entry
        named[name] = path
    return named


def _options(files: dict[str, str], columns: tuple[str, ...], others: tuple[str, ...], cache: bool) -> dict[str, Any]:
    options: dict[str, Any] = {name: {"columns": {}, "cache": cache} for name in files}
    for flag, entry in [*(("--column", each) for each in columns), *(("--read", each) for each in others)]:
        key, equals, value = entry.partition("=")
        study, _, option = key.rpartition(".")
        if not equals or study not in ("", *files) or (flag == "--read" and option not in READ_OPTIONS):
            raise ValueError(
                f"Cannot use {flag} {entry}. Write STUDY.OPTION=VALUE; the studies are {', '.join(files)}."
            )
        for name in [study] if study else files:
            if flag == "--column":
                options[name]["columns"][option] = value or None
            else:
                options[name][option] = READ_OPTIONS[option](value)
    return options
