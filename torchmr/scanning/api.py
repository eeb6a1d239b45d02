"""`scan` and `merge_scan`."""

import logging
import math
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

import pandas as pd
import torch

from torchmr.data.grouped import GroupedPairs
from torchmr.data.layout import laid_out, make_layout
from torchmr.data.options import between, one_of, seed_number, whole_number
from torchmr.data.pairs import Pairs
from torchmr.data.table import Table
from torchmr.data.traits import Traits
from torchmr.gwas.alleles import Policy
from torchmr.inference.execution import choose_device
from torchmr.methods.registry import STANDARD, Choice, as_methods, data_kind
from torchmr.scanning import running
from torchmr.scanning.analysis import FIT, Analysis, described, takes_background
from torchmr.scanning.folder import SETTINGS, ResultsFolder
from torchmr.scanning.from_files import FileSource
from torchmr.scanning.from_table import TableSource, identity
from torchmr.scanning.merge import merge
from torchmr.scanning.source import Source
from torchmr.scanning.store import Store, check_free
from torchmr.scanning.studies import File, Studies, absolute, gather
from torchmr.scanning.tasks import Running, Scan, task_sizes

log = logging.getLogger("torchmr")
Choices = Choice | Iterable[Choice]
BACKGROUND_VARIANTS = 20_000


def scan(
    exposures: Studies | None = None,
    outcomes: Studies | None = None,
    ld: File | None = None,
    *,
    out: File,
    methods: Choices | None = None,
    manifest: File | pd.DataFrame | None = None,
    instruments: File | pd.DataFrame | None = None,
    follow_up: Choices = (),
    follow_p: float | None = None,
    follow_fdr: float | None = None,
    p: float = 5e-8,
    r2: float = 0.001,
    kb: float = 10_000,
    missing: Literal["drop", "distance"] = "drop",
    palindromes: Policy = "frequency",
    columns: Mapping[str, str | None] | None = None,
    background: int | File | pd.DataFrame | None = None,
    proportion: Mapping[str, float] | None = None,
    traits: Sequence[str] | None = None,
    stages: Sequence[float] | None = None,
    noise_corr: Any = None,
    ld_matrix: File | None = None,
    seed: int = 0,
    device: str | torch.device = "auto",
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

    The same call resumes after an interruption. docs/scans.md has the whole story.

    Parameters
    ----------
    exposures, outcomes, manifest
        GWAS files: paths, globs, a mapping from names to paths, or the rows of a manifest.
    ld
        The reference panel, as for `clump`, which also explains `p`, `r2`, `kb` and `missing`.
    instruments
        Instead of GWAS files, one instrument table.
    methods
        Names or configured modules, for every pair. By default IVW and Egger.
    follow_up, follow_p, follow_fdr
        Further methods, for the pairs that pass under the first method. By default at a false discovery rate of 5%.
    background
        For the methods that use one: how many random variants to draw from the files (by default 20,000), or beside
        `instruments`, a table of them.
    proportion
        For int2MR: each outcome study's share of group 1, by name.
    traits, stages
        For FLOW-MR and multivariable MR. From files, the traits are all the exposures in order, and then an outcome.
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
    kind = GroupedPairs if proportion else Traits if traits or stages else Pairs
    usual = ("flowmr",) if stages else ("ivw", "egger") if kind is Pairs else STANDARD[kind]
    first, second = as_methods(usual if methods is None else methods), as_methods(follow_up)
    layout = make_layout(data_kind(first and first + second), proportion, traits, stages, noise_corr)
    if instruments is None:
        if ld is None or ld_matrix is not None or traits:
            raise ValueError(
                "GWAS files need a reference panel (ld), and take no ld_matrix or traits. Or give instruments."
            )
        given = _files(gather(exposures, outcomes, manifest, columns or {}), data_kind(first), layout)
        wanted = takes_background(first + second) and noise_corr is None
        drawn = (
            BACKGROUND_VARIANTS
            if background is None
            else whole_number("background", background, 200, 10**6, or_zero=True)
        )
        given |= {
            "panel": absolute(ld),
            "p": between("p", p, 1e-320, 1, ends=True),
            "r2": between("r2", r2, 0, 1, ends=True),
            "kb": between("kb", kb, 0, math.inf),
            "missing": one_of("missing", missing, "drop", "distance"),
            "palindromes": one_of("palindromes", palindromes, "frequency", "forward", "drop"),
            "background": drawn * wanted,
        }
    else:
        selecting = (p, r2, kb, missing, palindromes) != (5e-8, 0.001, 10_000, "drop", "frequency") or columns
        if selecting or isinstance(background, int) or any(v is not None for v in (exposures, outcomes, manifest, ld)):
            raise ValueError("An instrument table is fitted as it is, without GWAS files, a panel or their options.")
        given = {"table": identity(instruments), "background": identity(background), "ld_matrix": identity(ld_matrix)}
    limits = _limits(bool(second), follow_p, follow_fdr)
    analysis = Analysis(described(first), described(second), *limits, seed_number(seed), layout, given)
    source: Source = (
        FileSource(analysis, cache)
        if instruments is None
        else TableSource(analysis, {"table": instruments, "background": background})
    )

    choose_device(device)
    path, share, how = Path(absolute(out)), _share(shard), Running(str(device), cache)
    scheduler = "local" if workers is not None and scheduler is None else scheduler
    if share and (overwrite or scheduler is not None):
        raise ValueError("A shard cannot overwrite a folder that others write to, or run on a cluster.")
    for option, value in {"workers": workers, "task_size": task_size}.items():
        whole_number(option, 1 if value is None else value, 1, 10**7)

    def plan() -> dict[str, Any]:
        size = source.size()
        return size | {"task_size": task_sizes(analysis, size, how.device, task_size)}

    if dry_run:
        check_free(path, source.files())
        if (path / SETTINGS).exists() and not overwrite:
            Store(path).check(asdict(analysis))
        table = source.preview()
        table.attrs = plan() | {tier: list(models) for tier, models in analysis.tiers.items()}
        return table
    job = Scan(Store.open(path, asdict(analysis), source.files(), plan, overwrite), how, source)
    job.check_files()
    if task_size not in (None, job.settings["task_size"][FIT]):
        raise ValueError(
            f"{out} is already cut into tasks of {job.settings['task_size'][FIT]:,} pairs. Leave out task_size."
        )
    if job.store.finished:
        log.info("%s already holds this analysis, finished.", out)
    else:
        with running.here(job) if scheduler is None else running.on_dask(job, scheduler, workers) as submit:
            running.run(job, submit, share or (1, 1))
    return None if share else _finished(job, load)


def merge_scan(out: File, *, device: str | torch.device = "auto", load: bool = True) -> Any:
    """Join the shards of a scan, after doing any follow-up that they left, and return the results table."""
    job = Scan(Store(Path(absolute(out))), Running(str(device)))
    if not job.store.finished:
        job.store.check(job.settings["analysis"])
        if waiting := sum(not path.exists() for path in job.outputs(FIT)):
            raise ValueError(
                f"{waiting:,} of the {job.count(FIT):,} tasks in {out} are not done. Run the shards again, or the "
                "scan's command without a shard, which finishes them."
            )
        with running.here(job) as submit:
            running.run(job, submit)
    return _finished(job, load)


def _finished(job: Scan, load: bool) -> pd.DataFrame | ResultsFolder:
    if not job.store.finished:
        merge(job)
    folder = ResultsFolder(job.store.path)
    if not load:
        return folder
    if failed := folder.summary["failed_pairs"]:
        warnings.warn(f"{failed:,} pairs have the status input_error. Their `reason` says why.", stacklevel=3)
    if noted := [record for record in folder.summary["inputs"] if record.get("notes")]:
        first = f"{noted[0]['name']}: {noted[0]['notes'][0]}"
        warnings.warn(f"{len(noted):,} inputs have cautions in summary.json, such as {first}", stacklevel=3)
    return folder.results()


def _files(sides: tuple[list[Any], list[Any]], kind: type[Any], layout: dict[str, Any]) -> dict[str, Any]:
    exposures, outcomes = ([study.name for study in side] for side in sides)
    if kind is Traits:
        if both := set(exposures) & set(outcomes):
            raise ValueError(
                f"{both.pop()} is among the exposures, which are fitted together, so it cannot be an outcome."
            )
        layout["traits"] = [*exposures, "outcome"]
    if kind is GroupedPairs and set(layout.get("proportion", ())) != set(outcomes):
        raise ValueError(
            f"The outcomes are the studies of one trait, and each needs a proportion: {', '.join(outcomes)}."
        )
    names = layout["traits"] if kind is Traits else ["exposure", *layout.get("proportion", ["outcome"])]
    # One made-up variant shows any fault in the names, shares or stages before a file is read.
    trial = pd.DataFrame(
        [[1.0] * 2 * len(names)], columns=[f"{part}_{name}" for name in names for part in ("beta", "se")]
    )
    laid_out(kind, layout, Table(trial, "The list of studies", str))
    return {"exposures": [asdict(study) for study in sides[0]], "outcomes": [asdict(study) for study in sides[1]]}


def _limits(following: bool, p: float | None, fdr: float | None) -> tuple[float | None, float | None]:
    if not following and (p, fdr) != (None, None):
        raise ValueError("follow_p and follow_fdr choose the pairs for a follow-up. Name its methods too.")
    fdr = 0.05 if following and p is None and fdr is None else fdr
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
