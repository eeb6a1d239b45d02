"""`torchmr simulate`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from torchmr import defaults
from torchmr.cli.shared import Settings, Switch, check_outputs, distribute, note

if TYPE_CHECKING:
    import pandas as pd

    from torchmr.data.batch import Batch

BACKGROUND_VARIANTS = 10_000


def simulate(
    design: str = "pcmr",
    /,
    *,
    pairs: int = 1,
    settings: Settings = (),
    seed: int = defaults.SEED,
    out: Path | None = None,
    background: Path | None = None,
    overwrite: Switch = False,
) -> None:
    """Write an instrument table from a paper's simulation design.

    Parameters
    ----------
    design
        The design, named after its method.
    pairs
        How many independent data sets.
    settings
        An option of the design, such as effect=0.2. May be repeated.
    seed
        Fixes the data.
    out
        The .csv, .tsv or .parquet file to write. By default CSV is printed.
    background
        Also write random variants of the same studies to this file.
    overwrite
        Replace files that exist.
    """
    from torchmr.io.export import delimited, write_table
    from torchmr.simulate import DESIGNS

    if design not in DESIGNS:
        raise ValueError(f"There is no design {design!r}. The designs are: {', '.join(DESIGNS)}.")
    check_outputs([out, background], [], overwrite)
    wanted = [f"background={BACKGROUND_VARIANTS}"] if background else []
    options = distribute([*wanted, *settings], {design: DESIGNS[design]}, ["n", "seed", "device"])[design]
    simulation = DESIGNS[design](pairs, seed=seed, **options)
    if simulation.data.has("ld"):
        raise ValueError("A table cannot hold an LD matrix, and would be read as independent variants. Use Python.")
    if simulation.data.has("noise_corr") and background is None:
        note("The table does not hold the studies' overlap. Write a --background to estimate it from.")
    for data, path in ((simulation.background, background), (simulation.data, out)):
        if data is not None and path is not None:
            write_table(_named(data), path)
            note(f"Wrote {path}.")
    if out is None:
        sys.stdout.write(delimited(_named(simulation.data)))


def _named(data: "Batch") -> "pd.DataFrame":
    frame = data.to_frame()
    for column in ("exposure", "outcome", "snp"):
        frame[column] = f"{column}_" + (frame[column] + 1).astype(str)
    return frame
