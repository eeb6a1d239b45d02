"""`torchmr sensitivity`."""

import sys
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from torchmr.cli.shared import Several, Switch, check_outputs, named_columns, note

Numbers = Annotated[str | None, Parameter(allow_leading_hyphen=True)]
MOST_VALUES = 100_000


def sensitivity(
    table: Path | None = None,
    /,
    *,
    column: Several = (),
    estimate: float | None = None,
    ci: Numbers = None,
    measured_effect: Numbers = None,
    own_effect: Numbers = None,
    estimator: Literal["tsls", "score", "ivw"] | None = None,
    maf: Numbers = None,
    se_outcome: Numbers = None,
    score_weights: Numbers = None,
    invalid: Numbers = None,
    direct: Numbers = None,
    confounder: Numbers = None,
    confounder_exposure: Numbers = None,
    confounder_outcome: Numbers = None,
    show: Literal["grid", "quartiles", "tipping"] | None = None,
    out: Path | None = None,
    format: Literal["summary", "csv", "tsv"] = "summary",
    overwrite: Switch = False,
) -> None:
    """How far invalid instruments could move an estimate. Lists of numbers are A,B,C or FROM:TO:STEP.

    Parameters
    ----------
    table
        An instrument table, whose IVW estimates are examined. Or give a published --estimate.
    column
        The table's own column for a name, as for torchmr fit.
    estimate
        A published estimate; for an odds ratio, its logarithm.
    ci
        Its interval, as LOW,HIGH.
    measured_effect
        Its instruments' first-stage or GWAS effects on the exposure.
    own_effect
        Instead, their effects without the path through the confounder.
    estimator
        How several instruments were combined.
    maf
        Their allele frequencies, for tsls and score.
    se_outcome
        Their outcome standard errors, for ivw.
    score_weights
        The score's weights. By default it counts exposure-raising alleles.
    invalid
        Each instrument's multiple of --direct and --confounder, such as 1,0,1,0. By default 1.
    direct
        Direct effects on the outcome to try, for each exposure-raising allele.
    confounder
        Effects on a confounder to try.
    confounder_exposure
        The confounder's effects on the exposure.
    confounder_outcome
        Its effects on the outcome.
    show
        By default the grid, or the tipping points if there are no effects to try.
    out
        Write the table to this .csv, .tsv or .parquet file.
    format
        What to print when there is no --out.
    overwrite
        Replace the --out file if it exists.
    """
    from torchmr.analysis.sensitivity.analysis import Sensitivity
    from torchmr.data.pairs import Pairs
    from torchmr.io.export import SEPARATORS, delimited, write_table
    from torchmr.io.prepared import Prepared
    from torchmr.methods.univariable.ivw import IVW

    check_outputs([out], [table], overwrite)
    published = _lists(ci=ci, measured_effect=measured_effect, own_effect=own_effect, maf=maf)
    published |= _lists(
        se_outcome=se_outcome, score_weights=score_weights, direct_pattern=invalid, confounder_pattern=invalid
    )
    tried = _lists(direct=direct, confounder=confounder)
    confounders = _lists(confounder_exposure=confounder_exposure, confounder_outcome=confounder_outcome)
    show = show or ("grid" if tried else "tipping")
    if (show == "tipping") == bool(tried):
        raise ValueError(
            "--direct and --confounder are the effects to try: the grid needs them, and tipping finds them."
        )
    if confounder and not confounder_outcome:
        raise ValueError("--confounder needs --confounder-outcome, the confounder's effect on the outcome.")
    result = None
    if table is not None:
        prepared = Prepared.of(table, named_columns(column)).for_methods([IVW.needs])
        result = IVW()(prepared.inputs(Pairs, {}).data_for(IVW.needs, IVW.name))
    analysis = Sensitivity(result, estimate=estimate, estimator=estimator, **published)
    tables = {"grid": analysis.grid, "quartiles": analysis.quartiles, "tipping": analysis.tipping_points}
    frame = tables[show](**tried, **confounders)
    if out is not None:
        write_table(frame, out)
        note(f"Wrote {out}.")
    elif format == "summary":
        print(frame.to_string(index=False, float_format="{:.4g}".format, na_rep="-"))
    else:
        sys.stdout.write(delimited(frame, SEPARATORS[f".{format}"]))


def _lists(**texts: str | None) -> dict[str, Any]:
    return {name: _numbers(name, text) for name, text in texts.items() if text is not None}


def _numbers(name: str, text: str) -> list[float]:
    try:
        if ":" not in text:
            return [float(part) for part in text.split(",")]
        first, last, step = map(float, text.split(":"))
        steps = int((last - first) / step + 1e-9)
        if 0 <= steps < MOST_VALUES:
            return [float(f"{first + i * step:.12g}") for i in range(steps + 1)]
    except (ValueError, ArithmeticError):
        pass
    raise ValueError(
        f"--{name.replace('_', '-')} needs A,B,C or FROM:TO:STEP with under {MOST_VALUES:,} steps, not {text!r}."
    )
