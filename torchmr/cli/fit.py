"""`torchmr fit`."""

import sys
import time
from collections import Counter
from pathlib import Path
from typing import Literal

from torchmr import defaults
from torchmr.cli.options import RELATING, RelatingOptions
from torchmr.cli.scan import summarise
from torchmr.cli.shared import (
    Failed,
    Listed,
    Settings,
    Several,
    Switch,
    check_outputs,
    configured,
    named_columns,
    named_options,
    note,
)


def fit(
    table: Path,
    /,
    *,
    method: Listed = (),
    column: Several = (),
    read: Several = (),
    background: Path | None = None,
    relating: RelatingOptions = RELATING,
    ld_matrix: Path | None = None,
    settings: Settings = (),
    correct_selection: Switch = False,
    seed: int = defaults.SEED,
    device: str = defaults.DEVICE,
    out: Path | None = None,
    format: Literal["summary", "csv", "tsv"] = "summary",
    overwrite: Switch = False,
) -> None:
    """Estimate causal effects for every pair in an instrument table.

    Parameters
    ----------
    table
        A text, Parquet or Excel file with beta_exposure, se_exposure, beta_outcome and se_outcome, or
        TwoSampleMR's harmonised table. Several traits or studies are beta_NAME and se_NAME. A table from torchmr
        prepare brings its settings, LD and background.
    method
        Methods, separated by commas, such as ivw,pcmr. By default the standard set for the table.
    column
        The table's own column for a name, such as beta_exposure=gX or exposure=Gene.
    read
        The scale of a study's effects, such as outcome.scale=log_odds.
    background
        Random, LD-pruned variants of the same studies, in the same columns.
    ld_matrix
        The signed correlations of the variants, as torchmr prepare writes them.
    settings
        A method's option, such as n_boot=0 or pcmr.clusters=3. May be repeated.
    correct_selection
        Free the methods for pairs of the winner's curse and of the bias from sample overlap.
    seed
        Fixes all resampling.
    device
        auto, cpu, cuda or cuda:N. auto takes a GPU, if there is one, for a large job.
    out
        Write the results table to this .csv, .tsv or .parquet file; a name without a suffix makes a results folder.
    format
        What to print when there is no --out.
    overwrite
        Replace --out if it exists.
    """
    from torchmr.analysis.fitting import fit_each, plan_table, table_methods
    from torchmr.data.result import answered, render, results_table
    from torchmr.data.summary import counted, why_dropped
    from torchmr.data.traits import Traits
    from torchmr.inference.execution import choose_device
    from torchmr.io.export import SEPARATORS, delimited, write_table
    from torchmr.io.prepared import Prepared
    from torchmr.methods.registry import data_kind, labelled

    related, prepared = (
        relating.options,
        Prepared.of(table, named_columns(column), named_options((), read), background=background, ld_matrix=ld_matrix),
    )
    models = configured(method or table_methods(prepared, **related), settings)
    if out is not None and (out.is_dir() or not out.suffix):
        from torchmr.scanning.api import scan

        started, options = time.perf_counter(), {"seed": seed, "device": device, "overwrite": overwrite, **related}
        options["correct_selection"] = correct_selection
        return summarise(scan(instruments=prepared, out=out, methods=models, load=False, **options), started)
    check_outputs([out], [*prepared.tables.values(), relating.noise_corr], overwrite)
    choose_device(device)
    prepared, models, relations = plan_table(prepared, models, **related)
    inputs = prepared.inputs(data_kind(models), relations)
    if isinstance(data := inputs.main, Traits):
        note(f"Stages: {', '.join(f'{name} {stage:g}' for name, stage in zip(data.names, data.stages, strict=True))}.")

    started = time.perf_counter()
    results = fit_each(inputs, labelled(models), correct=correct_selection, seed=seed, device=device)
    frame = results_table(results)
    note(f"Fitted {counted(len(data), 'pair')} in {time.perf_counter() - started:.2f} s.")
    troubled = frame[frame["status"] != "ok"]
    for (name, status), count in Counter(zip(troubled["method"], troubled["status"], strict=True)).items():
        note(f"{name}: {counted(count, 'row')} with the status {status}.")

    if out is not None:
        if out.exists() and out.stat().st_size and not answered(frame).any():
            raise ValueError(f"Every pair failed, so {out} is left as it was.")
        write_table(frame, out)
        note(f"Wrote {out}.")
    elif format == "summary":
        print(render(results))
    else:
        sys.stdout.write(delimited(frame, SEPARATORS[f".{format}"]))
    if not frame["n_snps"].any():
        raise Failed(f"No pair has a variant. {why_dropped(data.rows.reasons if data.rows else {})}")
