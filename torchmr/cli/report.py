"""`torchmr report`."""

from pathlib import Path

from torchmr.cli.shared import Switch, note


def report(
    results: Path,
    /,
    *,
    out: Path = Path("report.html"),
    exposure: str | None = None,
    outcome: str | None = None,
    log_odds: Switch = False,
    overwrite: Switch = False,
) -> None:
    """Write one self-contained HTML page about a pair or a scan.

    Parameters
    ----------
    results
        A results folder. A bare results table gives the estimates alone.
    out
        The page to write.
    exposure
        Report only this exposure's pairs.
    outcome
        Report only this outcome's pairs.
    log_odds
        The outcomes' effects are log odds, where their files do not say. The page then gives odds ratios.
    overwrite
        Replace the page if it exists.
    """
    from torchmr.report.page import write_report

    write_report(results, out, exposure=exposure, outcome=outcome, log_odds=log_odds, overwrite=overwrite)
    note(f"Wrote {out}.")
