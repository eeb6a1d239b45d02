"""`torchmr fit`."""

import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any, Literal

from torchmr.cli.scan import summarise
from torchmr.cli.shared import Settings, Several, Switch, check_outputs, configured, counted, layout, note


def fit(
    table: Path,
    /,
    *,
    method: str | None = None,
    background: Path | None = None,
    proportion: Several = (),
    traits: str | None = None,
    stages: str | None = None,
    noise_corr: Path | None = None,
    ld_matrix: Path | None = None,
    settings: Settings = (),
    seed: int = 0,
    device: str = "auto",
    out: Path | None = None,
    format: Literal["summary", "csv", "tsv"] = "summary",
    overwrite: Switch = False,
) -> None:
    """Estimate causal effects for every pair in an instrument table.

    Parameters
    ----------
    table
        A CSV, TSV or Parquet file with beta_exposure, se_exposure, beta_outcome and se_outcome, or
        TwoSampleMR's harmonised table. Several traits or studies are beta_NAME and se_NAME.
    method
        Methods, separated by commas, such as ivw,pcmr. By default IVW, Egger, the weighted median and both modes.
    background
        Random, LD-pruned variants of the same studies, in the same columns.
    proportion
        For int2mr: each outcome study to use and its share of group 1, such as men=1 women=0 both=0.5.
    traits
        For flowmr: the traits in time order, separated by commas. By default all, in the table's order.
    stages
        For flowmr: each trait's stage, such as 0,0,1,2. By default each trait is its own stage.
    noise_corr
        A table of the correlations of the studies' errors, with their names as its header.
    ld_matrix
        The signed correlations of the variants, as torchmr prepare writes them.
    settings
        A method's option, such as n_boot=0 or pcmr.clusters=3. May be repeated.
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
    from torchmr.cli.reading import read
    from torchmr.data.correlation import read_correlations
    from torchmr.data.export import SEPARATORS, delimited, write_table
    from torchmr.data.grouped import GroupedPairs
    from torchmr.data.layout import laid_out, make_layout
    from torchmr.data.pairs import Pairs
    from torchmr.data.result import render, results_table
    from torchmr.data.traits import Traits
    from torchmr.inference.execution import choose_device
    from torchmr.methods.registry import STANDARD, data_kind, fit_each, labelled, method_class

    standard = ("flowmr",) if stages else STANDARD[GroupedPairs if proportion else Traits if traits else Pairs]
    standard = tuple(name for name in standard if method_class(name).uses_ld or ld_matrix is None)
    models = configured(",".join(standard) if method is None else method, settings)
    kind, related = data_kind(models), layout(proportion, traits, stages, noise_corr)
    if out is not None and (out.is_dir() or not out.suffix):
        from torchmr.scanning.api import scan

        started = time.perf_counter()
        tables = {"instruments": table, "background": background, "ld_matrix": ld_matrix, **related}
        folder = scan(out=out, methods=models, seed=seed, device=device, overwrite=overwrite, load=False, **tables)
        return summarise(folder, started)
    check_outputs([out], [table, background, noise_corr, ld_matrix], overwrite)
    choose_device(device)
    data = read(table, partial(laid_out, kind, make_layout(kind, **related)))
    if isinstance(data, Traits):
        note(f"Stages: {', '.join(f'{name} {stage:g}' for name, stage in zip(data.names, data.stages, strict=True))}.")
    data = data if ld_matrix is None else data.with_ld(read_correlations(ld_matrix))
    inputs: dict[str, Any] = {} if background is None else {"background": read(background, data.like)}

    started = time.perf_counter()
    results = fit_each(data, labelled(models), seed=seed, device=device, **inputs)
    frame = results_table(results)
    note(f"Fitted {counted(len(data), 'pair')} in {time.perf_counter() - started:.2f} s.")
    troubled = frame[frame["status"] != "ok"]
    for (name, status), count in Counter(zip(troubled["method"], troubled["status"], strict=True)).items():
        note(f"{name}: {counted(count, 'row')} with the status {status}.")

    if out is not None:
        write_table(frame, out)
        note(f"Wrote {out}.")
    elif format == "summary":
        print(render(results))
    else:
        sys.stdout.write(delimited(frame, SEPARATORS[f".{format}"]))
