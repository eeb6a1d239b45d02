"""`write_report`: gather what a folder or table holds, and fill the template."""

import base64
import hashlib
import json
import os
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pandas as pd

from torchmr import __version__
from torchmr.data.result import on_outcome
from torchmr.io.export import check_destination, replacing
from torchmr.io.folder import ResultsFolder
from torchmr.io.notes import caution
from torchmr.io.tables import as_table
from torchmr.methods.registry import METHODS
from torchmr.plot.view import View, rows_of
from torchmr.report import hits, pair, scan

CHOSEN_BY = ("p", "r2", "kb", "region", "missing", "palindromes", "proxy_r2", "background")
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
    tested = len(np.unique(pairs[table["pvalue"].notna()]))
    table = table.assign(pair=pairs, odds=_has_odds(table, pairs, log_odds))
    table["hit"] = hits.marked(table, folder is not None and bool(folder.preparation.get("genes")))
    for side, name in {"exposure": exposure, "outcome": outcome}.items():
        table = table if name is None else table[table["pair"].isin(table["pair"][table[side] == name])]
        if table.empty:
            raise ValueError(f"The results have no pair with the {side} {name!r}.")

    for label in set(table["method"]) - set(pair.method_classes(table)):
        caution(f"{label} is not in mr.METHODS, so its own columns and pictures are left out.")
    count = table["pair"].nunique()
    shown = table["pair"].iloc[:1] if count == 1 else scan.strongest(table, DETAILED if folder else 0)
    own = [table[table["pair"] == number].reset_index(drop=True) for number in shown]
    context: dict[str, Any] = {
        "version": __version__,
        "count": count,
        "tested": tested,
        "scan": scan.overview(table, folder) if count > 1 else None,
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
    table = as_table(source, TEXTS + NUMBERS)
    table.require(TEXTS + NUMBERS)
    columns: dict[str, Any] = {
        name: table.texts(name) for name in (*TEXTS, "problem", "outcome_scale", "reason") if name in table
    }
    for name in {"exposure", "outcome", "problem"} & set(columns):  # as a CSV protects them
        columns[name] = columns[name].str.replace(r"^'(\s*[=+@-])", r"\1", regex=True)
    values = [name for method in METHODS.values() for name in method.shows.values]
    columns |= {name: table.numbers(name) for name in (*NUMBERS, "pvalue_bh", *values) if name in table}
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
    preparation = folder.preparation
    settings = {key: preparation[key] for key in CHOSEN_BY if preparation.get(key) is not None}
    if preparation.get("genes"):
        settings |= {"genes": Path(preparation["genes"]).name, "window": preparation["window"]}
    if preparation.get("exclude"):
        settings["exclude"] = ", ".join(Path(each).name for each in preparation["exclude"])
    settings |= analysis["layout"] | {
        key: analysis[key] for key in ("follow_p", "follow_fdr", "seed") if analysis[key] is not None
    }
    for method in analysis["methods"] + analysis["follow_up"]:
        name = f"{method['name']} (follow-up)" if method in analysis["follow_up"] else method["name"]
        settings[name] = json.dumps(method["options"])
    names, inputs = {*table["exposure"], *table["outcome"]}, []
    whole = table["pair"].nunique() == summary["pairs"]
    for record in summary["inputs"]:
        if (
            whole
            or analysis["layout"]
            or record["role"] not in ("exposure", "outcome")
            or record["name"] in names
            or record.get("traits", 1) > 1
        ):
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
        "selected": preparation if preparation.get("panel") else None,
        "separate": any(record["role"] == "selection" for record in summary["inputs"]),
        "linked": folder.has_ld(),
    }
