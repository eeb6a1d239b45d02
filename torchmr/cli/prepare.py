"""`torchmr prepare`."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from torchmr import defaults
from torchmr.cli.options import CHOOSING, ChoosingOptions, Relating
from torchmr.cli.shared import Failed, Listed, Settings, Several, Switch, check_outputs, configured, note, study_options

if TYPE_CHECKING:
    from torchmr.io.prepared import Prepared


SIDES = ("exposure", "outcome", "select")


def prepare(
    *,
    exposure: Several,
    outcome: Several,
    ld: str | None = None,
    out: Path | None = None,
    method: Listed = (),
    settings: Settings = (),
    choosing: ChoosingOptions = CHOOSING,
    select: Several = (),
    proportion: Several = (),
    stages: Listed = (),
    rho: float | None = None,
    column: Several = (),
    read: Several = (),
    background: Path | None = None,
    ld_matrix: Path | None = None,
    cache: Switch = False,
    seed: int = defaults.SEED,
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
        The reference panel: a PLINK bed or pgen prefix, a folder, or a pattern with {chrom}. Without one, the
        exposure's file must hold instruments that are already chosen.
    out
        The .csv, .tsv or .parquet file to write, with its settings beside it as .json. By default CSV is printed.
    method
        The methods that will be fitted, so that each gets the variants, LD and background that it needs.
    settings
        A method's option, as for torchmr fit.
    select
        Select from these other GWAS instead of from the exposure's.
    proportion
        For int2mr: each outcome study's share of group 1, such as men=1 women=0.
    stages
        For flowmr: the stage of each exposure and then of the outcome, such as 0,0,1,2.
    rho
        The correlation of the studies' errors from sample overlap, 0 for none. By default it is estimated if it can be.
    column
        A file's column, as STUDY.ROLE=NAME, such as outcome.effect_allele=A2. Without STUDY, in every file.
    read
        STUDY.OPTION=VALUE, for the options trait, n, case_fraction, scale, chain and rsids, such as
        outcome.scale=log_odds or exposure.chain=hg38ToHg19.over.chain.gz.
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
    from torchmr.data.summary import why_dropped
    from torchmr.gwas.prepare import prepare_studies
    from torchmr.io.export import check_destination
    from torchmr.io.prepared import record_file
    from torchmr.io.studies import Study, absolute

    sides = _named(exposure, "exposure"), _named(outcome, "outcome"), _named(select, "select")
    files = {name: path for side in sides for name, path in side.items()}
    if len(files) < len(exposure) + len(outcome) + len(select):
        raise ValueError("Every study needs a name of its own. Write NAME=FILE.")
    places = {"background": background, "ld_matrix": ld_matrix}
    check_outputs([out, *places.values()], map(Path, files.values()), overwrite)
    if out is not None:
        check_destination(record_file(out), overwrite, (".json",))
    options, related = (
        study_options(dict.fromkeys([*files, *SIDES]), column, read),
        Relating(proportion=proportion, stages=stages).options,
    )
    exposures, outcomes, selection = (
        [Study(name, absolute(files[name]), **options[name]).with_defaults(options[side]) for name in names]
        for side, names in zip(SIDES, sides, strict=True)
    )
    prepared = prepare_studies(
        exposures,
        outcomes,
        selection,
        panel=ld,
        methods=configured(method, settings),
        background=None if background is None else defaults.BACKGROUND_VARIANTS,
        ld_matrix=ld_matrix is not None,
        proportion=related["proportion"],
        stages=related["stages"],
        rho=rho,
        seed=seed,
        cache=cache,
        **choosing.options,
    )
    if out is not None:
        for path in prepared.save(out, overwrite=overwrite, **places):
            note(f"Wrote {path}.")
    else:
        _print(prepared, places)
    if prepared.instruments.filter(regex="^dropped").notna().all(axis=None):
        raise Failed(f"No variant is left. {why_dropped(prepared.settings['dropped'])}")


def _print(prepared: "Prepared", places: dict[str, Path | None]) -> None:
    from torchmr.io.export import delimited

    if unwritten := [role for role in list(prepared.tables)[1:] if places.get(role) is None]:
        raise ValueError(f"These settings need more than one table ({', '.join(unwritten)}). Give --out.")
    for role, place in places.items():
        if place is not None:
            prepared.write(role, place)
            note(f"Wrote {place}.")
    sys.stdout.write(delimited(prepared.instruments))


def _named(entries: tuple[str, ...], side: str) -> dict[str, str]:
    named = {}
    for place, entry in enumerate(entries, start=1):
        name, equals, path = entry.partition("=")
        if os.path.exists(entry) or not equals:
            name, path = side if len(entries) == 1 else f"{side}_{place}", entry
        named[name] = path
    return named
