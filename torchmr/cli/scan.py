"""`torchmr scan` and `torchmr merge`."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchmr import defaults
from torchmr.cli.options import CHOOSING, RELATING, ChoosingOptions, RelatingOptions
from torchmr.cli.shared import Failed, Listed, Settings, Several, Switch, configured, named_columns, named_options, note

if TYPE_CHECKING:
    from torchmr.io.folder import ResultsFolder

SHOWN = 10  # failures and cautions; summary.json has them all


def scan(
    *,
    out: Path,
    exposure: Several = (),
    outcome: Several = (),
    manifest: Path | None = None,
    ld: str | None = None,
    instruments: Path | None = None,
    method: Listed = (),
    settings: Settings = (),
    follow_up: Listed = (),
    follow_set: Several = (),
    follow_p: float | None = None,
    follow_fdr: float | None = None,
    choosing: ChoosingOptions = CHOOSING,
    select: Several = (),
    column: Several = (),
    read: Several = (),
    background: str | None = None,
    relating: RelatingOptions = RELATING,
    correct_selection: Switch = False,
    seed: int = defaults.SEED,
    device: str = defaults.DEVICE,
    cache: Switch = False,
    shard: str | None = None,
    scheduler: str | None = None,
    workers: int | None = None,
    task_size: int | None = None,
    config: Path | None = None,
    dry_run: Switch = False,
    overwrite: Switch = False,
) -> None:
    """Fit many exposures against many outcomes.

    The same command resumes after an interruption. With more studies, or a mended file, it does only what is missing.

    Parameters
    ----------
    out
        The results folder.
    exposure
        GWAS files, as paths, quoted globs or NAME=FILE. For flowmr, in time order.
    outcome
        The same. For int2mr, the studies of one outcome.
    manifest
        A table of files, with the columns file and role, and optionally name, n, trait and column overrides.
    ld
        The reference panel: a PLINK bed or pgen prefix, a folder, or a pattern with {chrom}. Without one, the
        exposures' files must hold instruments that are already chosen.
    instruments
        Instead of GWAS files, one instrument table.
    method
        Methods for every pair, separated by commas. --dry-run shows the default ones.
    settings
        A method's option, such as n_boot=0 or pcmr.clusters=3. May be repeated.
    follow_up
        Methods for the pairs that pass under their first row, such as pcmr,lova.
    follow_set
        Options for those methods.
    follow_p
        Follow up the pairs with a p-value up to this.
    follow_fdr
        Follow up the pairs within this false discovery rate, which is the test if neither is given.
    select
        Select every exposure's instruments from these other GWAS. A manifest can give each exposure its own.
    column
        A column of every file, as ROLE=NAME, such as effect_allele=A1; or of one side or study, as outcome.ROLE=NAME.
    read
        STUDY.OPTION=VALUE as for torchmr prepare, where STUDY may also be exposure or outcome, for all of that side.
    background
        How many random variants to draw for the methods that use them; with --instruments, a table of them.
    correct_selection
        Free the methods for pairs of the winner's curse and of the bias from sample overlap.
    seed
        Fixes all resampling.
    device
        auto, cpu, cuda or cuda:N.
    cache
        Keep Parquet copies of the files in the user's cache folder, for quick later scans.
    shard
        I/N does the I-th of N shares, counted from 1. torchmr merge joins them.
    scheduler
        A Dask scheduler's address, or local for a cluster here with one worker for each GPU.
    workers
        The size of a local cluster.
    task_size
        The pairs fitted and saved together.
    config
        A TOML file of these options. The command line overrides it.
    dry_run
        Check every header and print the plan.
    overwrite
        Replace another analysis in the folder, once the new one is whole.
    """
    from torchmr.scanning.api import scan as run
    from torchmr.scanning.api import usual_methods

    started = time.perf_counter()
    own_columns = [] if instruments else [entry for entry in column if "." in entry.partition("=")[0]]
    options: dict[str, Any] = {
        "methods": configured(method or usual_methods(instruments, **relating.options), settings),
        "follow_up": configured(follow_up, follow_set),
        "columns": named_columns(tuple(entry for entry in column if entry not in own_columns)),
        "options": named_options(own_columns, read),
        "background": int(background) if background and background.isdigit() else background,
        **choosing.options,
        **relating.options,
    }
    options |= {"manifest": manifest, "instruments": instruments, "follow_p": follow_p, "follow_fdr": follow_fdr}
    options |= {"select": select or None, "seed": seed, "correct_selection": correct_selection}
    options |= {"device": device, "cache": cache, "shard": shard, "scheduler": scheduler, "workers": workers}
    options |= {"task_size": task_size, "overwrite": overwrite, "dry_run": dry_run}
    found = run(exposure or None, outcome or None, ld, out=out, load=False, **options)
    if dry_run:
        _print_plan(found)
    elif shard:
        note(f"Shard {shard} is done. When all are, run: torchmr merge {out}")
    else:
        summarise(found, started)


def merge(folder: Path, /, *, device: str = defaults.DEVICE) -> None:
    """Join the shards of a scan, after doing any follow-up that they left.

    Parameters
    ----------
    folder
        The scan's results folder.
    device
        auto, cpu, cuda or cuda:N.
    """
    from torchmr.scanning.api import merge_scan

    started = time.perf_counter()
    summarise(merge_scan(folder, device=device, load=False), started)


def summarise(folder: "ResultsFolder", started: float) -> None:
    from torchmr.data.summary import counted, why_dropped

    summary = folder.summary
    note(f"{counted(summary['pairs'], 'pair')} in {folder.path}, after {time.perf_counter() - started:.1f} s.")
    if folder.settings["analysis"]["follow_up"]:
        note(f"Followed up {counted(summary['followed_up'], 'pair')}.")
    for reason, count in summary["dropped"].items():
        note(f"Left out {counted(count, 'variant')}: {reason}.")
    for method, counts in summary["statuses"].items():
        note(f"{method}: {', '.join(f'{count:,} {status}' for status, count in counts.items())}.")
    if unknown := summary.get("overlap_unknown"):
        note(
            f"Sample overlap is not known for {counted(unknown, 'pair')}, where corrected rows assume none. See --rho."
        )
    inputs = summary["inputs"]
    for kind, lines in (
        ("warning", [f"{each['name']}: {text}" for each in inputs for text in each.get("notes", ())]),
        ("failed", [f"{each['name']}: {each['error']}" for each in inputs if each.get("error")]),
    ):
        if len(lines) > SHOWN:
            lines = [*lines[:SHOWN], f"and {len(lines) - SHOWN:,} more, in summary.json."]
        for line in lines:
            note(f"torchmr: {kind}: {line}")
    if summary["failed_pairs"]:
        raise Failed(f"{counted(summary['failed_pairs'], 'pair')} failed. The results' reason column says why.")
    if summary["instrument_rows"] <= sum(summary["dropped"].values()):
        raise Failed(f"No pair has a variant. {why_dropped(summary['dropped']) or 'The reason column says why.'}")


def _print_plan(files: Any) -> None:
    from torchmr.data.summary import counted, printable

    plan, roles = files.attrs, files["role"].value_counts(sort=False)
    for file in files.fillna("").itertuples():
        print(printable(f"{file.role} {file.name}: {f'PROBLEM: {file.problem}' if file.problem else file.format}"))
    tasks = -(-plan["pairs"] // plan["task_size"]["fit"])
    print(
        f"\nPlan: {counted(plan['pairs'], 'pair')} from {' and '.join(counted(n, role) for role, n in roles.items())}."
    )
    print(f"Every pair: {', '.join(plan['fit'])}, in {counted(tasks, 'task')}.")
    if plan["follow"]:
        print(f"Follow-up: {', '.join(plan['follow'])}.")
    if problems := int(files["problem"].notna().sum()):
        raise Failed(f"{counted(problems, 'file')} cannot be read.")
