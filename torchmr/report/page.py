"""`write_report`: gather what a folder or table holds, and fill the template."""

import base64
import hashlib
import json
import os
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from torchmr import __version__
from torchmr.data.export import check_destination, replacing
from torchmr.data.result import on_outcome
from torchmr.data.table import Table
from torchmr.plot.view import View, rows_of
from torchmr.report import pair, scan
from torchmr.scanning.folder import ResultsFolder

DETAILED = 3  # of a scan's pairs
TEXTS = ("exposure", "outcome", "method", "term", "status")
NUMBERS = ("n_snps", "estimate", "se", "ci_low", "ci_high", "pvalue", "neg_log10_p")


def write_report(
    results: str | os.PathLike[str] | ResultsFolder | pd.DataFrame,
    out: str | os.PathLike[str],
    *,
    exposure: str | None = None,
    outcome: str | None = None,
    log_odds: bool = False,
    overwrite: bool = False,
) -> Path:
    """Write one self-contained HTML page from a results folder, or the estimates alone from a results table.

    `exposure` and `outcome` narrow it to some pairs. `log_odds` says that the outcomes' effects are log odds, where
    their files do not; only those get odds ratios.
    """
    out = Path(out).expanduser()
    check_destination(out, overwrite, (".html", ".htm"))
    if isinstance(results, str | os.PathLike) and Path(results).expanduser().is_dir():
        results = ResultsFolder(results)
    folder = results if isinstance(results, ResultsFolder) else None
    table, pairs = rows_of(results if isinstance(results, ResultsFolder) else _bare(results))
    table = table.assign(pair=pairs, odds=_has_odds(table, pairs, log_odds))
    for side, name in {"exposure": exposure, "outcome": outcome}.items():
        table = table if name is None else table[table["pair"].isin(table["pair"][table[side] == name])]
        if table.empty:
            raise ValueError(f"The results have no pair with the {side} {name!r}.")

    count = table["pair"].nunique()
    shown = table["pair"].iloc[:1] if count == 1 else scan.strongest(table, DETAILED if folder else 0)
    own = [table[table["pair"] == number].reset_index(drop=True) for number in shown]
    context: dict[str, Any] = {
        "version": __version__,
        "count": count,
        "scan": scan.overview(table) if count > 1 else None,
        "pairs": [pair.section(View.stored(folder, rows) if folder else View(rows), folder) for rows in own],
        "methods": pair.method_classes(table),
        "folder": folder and _provenance(folder, table),
    }
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("torchmr.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    script = environment.get_template("table.js").render()
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    with replacing(out) as draft:
        page = environment.get_template("page.html").render(context, script=script, digest=digest)
        draft.write_text(page, encoding="utf-8", newline="")
    return out


def _bare(source: Any) -> pd.DataFrame:
    table = Table.of(source, TEXTS + NUMBERS)
    table.require(TEXTS + NUMBERS)
    columns: dict[str, Any] = {
        name: table.texts(name) for name in (*TEXTS, "problem", "outcome_scale", "reason") if name in table
    }
    for name in {"exposure", "outcome", "problem"} & set(columns):  # as a CSV protects them
        columns[name] = columns[name].str.replace(r"^'(\s*[=+@-])", r"\1", regex=True)
    columns |= {name: table.numbers(name) for name in (*NUMBERS, "pvalue_bh") if name in table}
    frame = pd.DataFrame(columns)[~table.commented()].dropna(subset=["method", "term"]).reset_index(drop=True)
    if frame.empty:
        raise ValueError(f"{table.source} has no results.")
    return frame


def _has_odds(table: pd.DataFrame, pairs: Any, log_odds: bool) -> pd.Series:
    """The rows whose estimate is a log odds ratio. In a network, those are only the effects on the last trait."""
    scale = table.get("outcome_scale", pd.Series(None, table.index, "str"))
    return (scale.eq("log_odds") | (scale.isna() & log_odds)) & on_outcome(table, pairs)


def _provenance(folder: ResultsFolder, table: pd.DataFrame) -> dict[str, Any]:
    analysis, summary = folder.settings["analysis"], folder.summary
    source = analysis["source"]
    settings = {
        key: value
        for key, value in source.items()
        if isinstance(value, int | float) or key in ("missing", "palindromes")
    }
    settings |= analysis["layout"] | {
        key: analysis[key] for key in ("follow_p", "follow_fdr", "seed") if analysis[key] is not None
    }
    for method in analysis["methods"] + analysis["follow_up"]:
        settings[method["name"] + " (follow-up)" * (method in analysis["follow_up"])] = json.dumps(method["options"])
    names, inputs = {*table["exposure"], *table["outcome"]}, []
    whole = table["pair"].nunique() == summary["pairs"]
    for record in summary["inputs"]:
        if whole or analysis["layout"] or record["role"] not in ("exposure", "outcome") or record["name"] in names:
            remarks = [
                folder.without_folders(text) for text in filter(None, [record.get("error"), *record.get("notes", ())])
            ]
            inputs.append(record | {"file": Path(record["file"] or "").name, "remarks": remarks})
    return {
        "created": folder.settings["created"],
        "software": folder.settings["software"],
        "settings": settings,
        "inputs": inputs,
        "summary": summary,
        "selected": "panel" in source and source,
    }
