"""`torchmr fit`."""

import sys
import time
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from torchmr.cli.shared import Settings, Switch, check_outputs, distribute, note

if TYPE_CHECKING:
    from torchmr.data.batch import Batch


def fit(
    table: Path,
    /,
    *,
    method: str = "ivw",
    background: Path | None = None,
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
        TwoSampleMR's harmonised table.
    method
        Methods, separated by commas, such as ivw,pcmr.
    background
        Random, LD-pruned variants of the same studies, in the same columns.
    settings
        A method's option, such as n_boot=0 or pcmr.clusters=3. May be repeated.
    seed
        Fixes all resampling.
    device
        auto, cpu, cuda or cuda:N. auto takes a GPU, if there is one, for a large job.
    out
        Write the results table to this .csv, .tsv or .parquet file.
    format
        What to print when there is no --out.
    overwrite
        Replace the --out file if it exists.
    """
    from torchmr.data.export import SEPARATORS, delimited, write_table
    from torchmr.data.pairs import read_pairs
    from torchmr.data.summary import as_text
    from torchmr.inference.execution import choose_device
    from torchmr.methods.registry import fit_each, method_class, results_table

    classes = {cls.name: cls for cls in map(method_class, filter(str.strip, method.split(",")))}
    models = [classes[name](**options) for name, options in distribute(settings, classes).items()]
    check_outputs([out], [table, background], overwrite)
    choose_device(device)
    data = _noted(read_pairs(table), table)
    inputs = {} if background is None else {"background": _noted(read_pairs(background), background)}

    started = time.perf_counter()
    results = fit_each(data, models, seed=seed, device=device, **inputs)
    frame = results_table(results)
    note(f"Fitted {_counted(len(data), 'pair')} in {time.perf_counter() - started:.2f} s.")
    troubled = frame[frame["status"] != "ok"]
    for (name, status), count in Counter(zip(troubled["method"], troubled["status"], strict=True)).items():
        note(f"{name}: {_counted(count, 'row')} with the status {status}.")

    if out is not None:
        write_table(frame, out)
        note(f"Wrote {out}.")
    elif format == "summary":
        print(as_text(frame, {label: result.notes for label, result in results.items()}))
    else:
        sys.stdout.write(delimited(frame, SEPARATORS[f".{format}"]))


def _noted(data: "Batch", path: Path) -> "Batch":
    for reason, count in data.rows.reasons.items() if data.rows else ():
        note(f"{path}: left out {_counted(count, 'row')}: {reason}.")
    return data


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
