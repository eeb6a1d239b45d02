"""`scan` and `merge_scan`."""

import logging
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

import pandas as pd
import torch

from torchmr import defaults
from torchmr.analysis.fitting import Choices, check_correctable, plan_table, table_methods
from torchmr.data.grouped import GroupedPairs
from torchmr.data.options import between, seed_number, whole_number
from torchmr.data.table import Table
from torchmr.data.traits import Traits
from torchmr.engine.method import Method
from torchmr.gwas.alleles import Policy
from torchmr.gwas.choosing import WHERE
from torchmr.gwas.settings import Settings
from torchmr.inference.execution import choose_device
from torchmr.io.folder import ResultsFolder
from torchmr.io.gwas.read import has_traits
from torchmr.io.prepared import Prepared
from torchmr.io.relations import build, make_relations
from torchmr.io.studies import File, Studies, Study, absolute, gather, selection_studies
from torchmr.methods.registry import as_methods, data_kind
from torchmr.scanning import running
from torchmr.scanning.analysis import FIT, Analysis, described
from torchmr.scanning.from_table import TablePlanner, described_source
from torchmr.scanning.merge import merge
from torchmr.scanning.planning import FilePlanner
from torchmr.scanning.runs import check_free, complete_move, list_runs, open_run, usable_runs
from torchmr.scanning.store import Replaced, Store
from torchmr.scanning.tasks import Resources, Scan, task_limits
from torchmr.scanning.tasks import task_size as size_of_tasks

log = logging.getLogger("torchmr")


def scan(
    exposures: Studies | None = None,
    outcomes: Studies | None = None,
    ld: File | None = None,
    *,
    out: File,
    methods: Choices | None = None,
    manifest: File | pd.DataFrame | None = None,
    instruments: File | pd.DataFrame | Prepared | None = None,
    follow_up: Choices = (),
    follow_p: float | None = None,
    follow_fdr: float | None = None,
    p: float | None = None,
    r2: float = defaults.R2,
    kb: float = defaults.KB,
    missing: Literal["drop", "distance"] = defaults.MISSING,
    palindromes: Policy = defaults.PALINDROMES,
    select: Studies | None = None,
    region: str | None = None,
    genes: File | None = None,
    window: float | None = None,
    exclude: File | Sequence[File] = (),
    proxy_r2: float | None = None,
    columns: Mapping[str, str | None] | None = None,
    options: Mapping[str, Mapping[str, Any]] | None = None,
    background: int | File | pd.DataFrame | None = None,
    proportion: Mapping[str, float] | None = None,
    traits: Sequence[str] | None = None,
    stages: Sequence[float] | None = None,
    noise_corr: Any = None,
    rho: float | None = None,
    p_selection: float | None = None,
    correct_selection: bool = False,
    ld_matrix: File | None = None,
    seed: int = defaults.SEED,
    device: str | torch.device = defaults.DEVICE,
    cache: bool = False,
    shard: str | tuple[int, int] | None = None,
    scheduler: Any = None,
    workers: int | None = None,
    task_size: int | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    load: bool = True,
) -> Any:
    """Fit every exposure against every outcome, into the folder `out`, and return the results table.

    The same call resumes after an interruption, and with more studies or a mended file does only what is missing.
    docs/scans.md has the whole story.

    Parameters
    ----------
    exposures, outcomes, manifest
        GWAS files: paths, globs, a mapping from names to paths, or the rows of a manifest.
    ld
        The reference panel, as for `clump`, which also explains `p`, `r2`, `kb` and `missing`. Without one, the
        exposures' files must hold instruments that are already chosen.
    select, region, genes, window, exclude, proxy_r2
        As for `prepare`, for every exposure. A manifest can give each its own `select` and `region`.
    options
        As for `prepare`, by a study's name, or under "exposure" or "outcome" for all of that side.
    instruments
        Instead of GWAS files, one instrument table, or what `prepare` gives.
    methods
        Names or configured modules, for every pair. By default `conditional`, IVW and Egger.
    follow_up, follow_p, follow_fdr
        Further methods, for the pairs that pass under their first row. By default at a false discovery rate of 5%.
    background
        For the methods that use one: how many random variants to draw from the files (0 draws none), or beside
        `instruments`, a table of them.
    proportion
        For int2MR: each outcome study's share of group 1, by name.
    traits, stages
        For FLOW-MR and multivariable MR. From files, the traits are all the exposures in order, and then an outcome.
    rho, p_selection, correct_selection
        As for `fit`. From genome-wide files, each pair's `rho` is estimated unless it is stated.
    cache
        Keep Parquet copies of the files in the user's cache folder, for quick later scans.
    shard
        "I/N" does the I-th of N shares, counted from 1, and returns None. `merge_scan` joins them.
    scheduler, workers
        A Dask scheduler's address or a client; or "local" for a cluster here, by default of one worker for each GPU.
    task_size
        The pairs fitted and saved together. By default it follows the methods' cost.
    dry_run
        Only check every header, and return a row for each file.
    load
        False returns the `ResultsFolder` instead, for a table too large for memory.
    """
    related = {"proportion": proportion, "traits": traits, "stages": stages, "noise_corr": noise_corr, "rho": rho}
    related["p_selection"] = p_selection
    choices: dict[str, Any] = {"p": p, "r2": r2, "kb": kb, "missing": missing, "palindromes": palindromes}
    choices |= {"proxy_r2": proxy_r2, "genes": genes, "window": window, "exclude": exclude or ()}
    second = as_methods(follow_up)
    limits = (*_limits(bool(second), follow_p, follow_fdr), seed_number(seed))
    planner: FilePlanner | TablePlanner
    if instruments is None:
        if ld_matrix is not None or traits or not isinstance(background, int | None):
            raise ValueError("GWAS files take no ld_matrix, traits or background table. Those go with instruments.")
        first = as_methods(usual_methods(None, **related) if methods is None else methods)
        sides = gather(exposures, outcomes, manifest, columns or {}, region, options)
        choices |= {"background": 0 if noise_corr is not None else background, "seed": seed}
        choices["overlap_stated"] = rho is not None or noise_corr is not None
        choices["select"] = [asdict(study) for study in selection_studies(select, columns or {})]
        relations, source = _file_settings(first and first + second, sides, ld, related, choices)
        planner = FilePlanner(
            Analysis(described(first), described(second), *limits, relations, source, correct_selection), *sides
        )
    else:
        usual = (None, defaults.R2, defaults.KB, defaults.MISSING, defaults.PALINDROMES, None, None, None, ())
        for_files = (exposures, outcomes, manifest, ld, select, region)
        if tuple(choices.values()) != usual or isinstance(background, int) or any(v is not None for v in for_files):
            raise ValueError("An instrument table is fitted as it is, without GWAS files, a panel or their options.")
        prepared = Prepared.of(instruments, columns, options, background=background, ld_matrix=ld_matrix)
        prepared, first, relations = plan_table(prepared, methods, second, scan=True, **related)
        analysis = Analysis(
            described(first), described(second), *limits, relations, described_source(prepared), correct_selection
        )
        planner = TablePlanner(analysis, prepared)

    if second and first[0].shows.values and "pvalue" not in first[0].shows.values:
        raise ValueError(f"The first method chooses the pairs for a follow-up, and {first[0].name} has no p-value.")
    check_correctable(first + second if correct_selection else ())
    choose_device(device)
    path, share, resources = Path(absolute(out)), _share(shard), Resources(str(device), cache)
    scheduler = "local" if workers is not None and scheduler is None else scheduler
    if share and (overwrite or scheduler is not None):
        raise ValueError("A shard cannot overwrite a folder that others write to, or run on a cluster.")
    for option, value in {"workers": workers, "task_size": task_size}.items():
        whole_number(option, 1 if value is None else value, 1, 10**7)

    def sizes(size: dict[str, Any]) -> dict[str, Any]:
        return task_limits(planner.analysis, size, resources.device, task_size)

    if dry_run:
        check_free(path, planner.files())
        usable_runs(path, planner, overwrite)
        table, size, tiers = planner.preview(), planner.size(), planner.analysis.tiers
        table.attrs = size | {tier: list(models) for tier, models in tiers.items()}
        table.attrs["task_size"] = {tier: size_of_tasks(sizes(size), tier, size["pairs_per_part"]) for tier in tiers}
        return table
    job = Scan(open_run(path, planner, overwrite, sizes), resources, planner)
    if job.store.finished:
        log.info("%s already holds this analysis, finished.", out)
    elif task_size not in (None, job.settings["task_size"]):
        raise ValueError(f"{out} is already cut into tasks of another size. Leave out task_size.")
    else:
        with _unless_finished(job):
            with running.here(job) if scheduler is None else running.on_dask(job, scheduler, workers) as submit:
                running.run(job, submit, share or (1, 1))
            if not share:
                merge(job)
    return None if share else _finished(path, load)


def usual_methods(instruments: File | None, **related: Any) -> list[str]:
    """A scan's methods when none is named."""
    return table_methods(Prepared({}) if instruments is None else Prepared.of(instruments), scan=True, **related)


def merge_scan(out: File, *, device: str | torch.device = defaults.DEVICE, load: bool = True) -> Any:
    """Join the shards of a scan, after doing any follow-up that they left, and return the results table."""
    path = Path(absolute(out))
    complete_move(path)
    ResultsFolder(path)
    run = list_runs(path)[0]
    if not run.published:
        run.check_version()
        job = Scan(Store(path, run.settings), Resources(str(device)))
        with _unless_finished(job):
            if waiting := sum(not file.exists() for file in job.outputs(FIT)):
                job.store.check_wanted()
                raise ValueError(
                    f"{waiting:,} of the {job.count(FIT):,} tasks in {out} are not done. Run the shards again, or the "
                    "scan's command without a shard, which finishes them."
                )
            with running.here(job) as submit:
                running.run(job, submit)
            merge(job)
    return _finished(path, load)


@contextmanager
def _unless_finished(job: Scan) -> Iterator[None]:
    """Another process may finish the run first, and clear its work away from under this one."""
    try:
        yield
    except (Replaced, FileNotFoundError):
        if not job.store.finished:
            job.store.check_wanted()
            raise


def _finished(path: Path, load: bool) -> pd.DataFrame | ResultsFolder:
    folder = ResultsFolder(path)
    if not load:
        return folder
    if failed := folder.summary["failed_pairs"]:
        warnings.warn(f"{failed:,} pairs have the status input_error. Their `reason` says why.", stacklevel=3)
    if noted := [record for record in folder.summary["inputs"] if record.get("notes")]:
        first = f"{noted[0]['name']}: {noted[0]['notes'][0]}"
        warnings.warn(f"{len(noted):,} inputs have cautions in summary.json, such as {first}", stacklevel=3)
    return folder.results()


def _file_settings(
    models: list[Method], sides: tuple[list[Study], list[Study]], panel: File | None, related: Any, choices: Any
) -> tuple[dict[str, Any], dict[str, Any]]:
    """How the studies relate, and the pipeline's settings."""
    kind, needs = data_kind(models), [model.needs for model in models]
    relations = make_relations(kind, **related)
    if not any(each.background for each in needs):
        choices = choices | {"background": 0}
    settings = Settings.make(needs, panel is not None, joint=kind is Traits, grouped=kind is GroupedPairs, **choices)
    if any(each.region for each in needs) and not (settings.genes or any(study.region for study in sides[0])):
        raise ValueError(f"A method needs a whole region. {WHERE}")
    together = sides[0] if kind is Traits else sides[1] if kind is GroupedPairs else []
    if together and not any(each.trait is None and has_traits(Path(each.file), each.columns) for each in together):
        _check_names(kind, relations, *([study.name for study in side] for side in sides))
    return relations, {"panel": panel and absolute(panel), **asdict(settings)}


def _check_names(kind: type[Any], relations: dict[str, Any], exposures: list[str], outcomes: list[str]) -> None:
    if kind is Traits and (both := set(exposures) & set(outcomes)):
        raise ValueError(f"{both.pop()} is among the exposures, which are fitted together, so it cannot be an outcome.")
    if kind is GroupedPairs and set(relations.get("proportion", ())) != set(outcomes):
        raise ValueError(
            f"The outcomes are the studies of one trait, and each needs a proportion: {', '.join(outcomes)}."
        )
    names = [*exposures, "outcome"] if kind is Traits else ["exposure", *outcomes]
    # One made-up variant shows any fault in the names, shares or stages before a file is read.
    columns = [f"{part}_{name}" for name in names for part in ("beta", "se")]
    trial = Table(pd.DataFrame([[1.0] * len(columns)], columns=columns), "The list of studies", str)
    build(kind, {**relations, "traits": names} if kind is Traits else relations, trial)


def _limits(following: bool, p: float | None, fdr: float | None) -> tuple[float | None, float | None]:
    if not following and (p, fdr) != (None, None):
        raise ValueError("follow_p and follow_fdr choose the pairs for a follow-up. Name its methods too.")
    fdr = defaults.FOLLOW_FDR if following and p is None and fdr is None else fdr
    first, second = (
        None if value is None else between(option, value, 1e-320, 1, ends=True)
        for option, value in (("follow_p", p), ("follow_fdr", fdr))
    )
    return first, second


def _share(shard: str | tuple[int, int] | None) -> tuple[int, int] | None:
    if shard is None:
        return None
    found = re.fullmatch(r"(\d+)/(\d+)", shard.strip() if isinstance(shard, str) else "/".join(map(str, shard)))
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise ValueError(f"A shard is I/N, with I from 1 to N, not {shard!r}.")
    return int(found[1]), int(found[2])
