"""One pair's part of the report."""

import math
from typing import Any

import numpy as np
import pandas as pd

from torchmr import plot
from torchmr.analysis import checks
from torchmr.data.declarations import REGION, Picture
from torchmr.data.status import Status
from torchmr.data.summary import NO_VALUE, Remarks, Row, method_label, number, probability, sections
from torchmr.engine.method import Method
from torchmr.io.folder import ResultsFolder
from torchmr.methods.registry import labelled_class
from torchmr.plot import style
from torchmr.plot.view import View
from torchmr.report.pictures import picture

MOST_LISTED = 2000  # variants
MEANINGS = {status.label: status.meaning for status in Status}


def method_classes(table: pd.DataFrame) -> dict[str, type[Method]]:
    return {label: method for label in table["method"].unique() if (method := labelled_class(label))}


def shown_values(table: pd.DataFrame) -> list[str]:
    """The columns that are the answers of the table's methods without an estimate."""
    declared = (name for method in method_classes(table).values() for name in method.shows.values)
    return [name for name in dict.fromkeys(declared) if name in table]


def section(view: View, folder: ResultsFolder | None) -> dict[str, Any]:
    table, first = view.table, view.table.iloc[0]
    found = {
        "title": f"{', '.join(table['exposure'].unique())} → {first['outcome']}",
        "estimates": _estimates(table),
        "notes": [
            f"{status}: {MEANINGS[status]}."
            for status in table["status"].unique()
            if status != "ok" and status in MEANINGS
        ],
        "pictures": _pictures(view, folder),
    }
    if folder is None:
        return found | dict.fromkeys(("diagnostics", "dropped", "instruments"))
    notes = {label: Remarks(method.shows, method.describe) for label, method in method_classes(table).items()}
    rows = folder.instruments_of([int(first["pair"])])
    listed = rows.drop(columns=["pair", "exposure", "outcome"]).dropna(axis=1, how="all")[:MOST_LISTED]
    return found | {
        "notes": [*table["reason"].dropna().unique(), *next(sections(table, np.zeros(len(table)), notes, None)).notes],
        "diagnostics": [] if folder.variant_sets[0].startswith(REGION) else _diagnostics(view),
        "dropped": {"total": len(rows), "reasons": rows["dropped"].value_counts().to_dict()},
        "instruments": [
            list(listed.columns),
            *([_cell(cell) for cell in row] for row in listed.itertuples(index=False)),
        ],
    }


def _cell(value: Any) -> str:
    if pd.isna(value):
        return ""
    return str(value) if not isinstance(value, float) else f"{value:.0f}" if value.is_integer() else number(value)


def _estimates(table: pd.DataFrame) -> list[list[str]]:
    def interval(row: Row, scale: Any = float) -> str:
        return (
            NO_VALUE
            if math.isnan(row["ci_low"])
            else " to ".join(number(scale(row[end])) for end in ("ci_low", "ci_high"))
        )

    def odds(row: Row) -> str:
        with np.errstate(over="ignore"):
            known = row["odds"] and not math.isnan(row["estimate"])
            return f"{number(np.exp(row['estimate']))} ({interval(row, np.exp)})" if known else NO_VALUE

    network = "problem" in table
    columns: dict[Any, Any] = {
        "method": method_label,
        "term": lambda row: f"{row['term']} {row['exposure']} → {row['outcome']}" if network else row["term"],
        "variants": lambda row: _cell(row["n_snps"]),
        "estimate": lambda row: number(row["estimate"]),
        "se": lambda row: number(row["se"]),
        "95% interval": interval,
        **({"odds ratio (95% interval)": odds} if table["odds"].any() else {}),
        "p": probability,
        **({"FDR-adjusted p": lambda row: number(row["pvalue_bh"], 3)} if _adjusted(table) else {}),
        **{name: (lambda row, name=name: number(row[name])) for name in shown_values(table)},
        "status": lambda row: row["status"],
    }
    return [list(columns), *([cell(row) for cell in columns.values()] for row in table.to_dict("records"))]


def _adjusted(table: pd.DataFrame) -> bool:
    return "pvalue_bh" in table and bool((table["pvalue_bh"] > table["pvalue"]).any())


def _is_simple(view: View) -> bool:
    """Whether there are variants of one exposure and one outcome, which were fitted."""
    fitted = view.table["n_snps"].max() > 0 and "problem" not in view.table
    has_variants = view.instruments is not None and "beta_outcome" in view.instruments and len(view.instruments) > 0
    return has_variants and bool(fitted)


def _diagnostics(view: View) -> list[list[str]]:
    if not _is_simple(view):
        return []
    pair = view.batch()
    strength = checks.of_one_pair(checks.strength, pair)[0]
    rows = [
        ["check", "result", "what it is for"],
        [
            "Instrument strength",
            f"mean F {number(strength['mean_f'], 3)}; smallest {number(strength['min_f'], 3)}; "
            f"{strength['n_weak']:.0f} below 10",
            "Relevance. Weak variants bias the estimate.",
        ],
    ]
    if view.linked:  # the rest take the variants to be independent
        return rows
    rows.append(["I²GX", number(strength["i2_gx"], 3), "Below 0.9, Egger's slope is diluted."])
    origin, intercept = (checks.of_one_pair(check, pair)[0] for check in (checks.about_origin, checks.about_intercept))
    for line, row in {"IVW": origin, "Egger": intercept}.items():
        if row["status"] == Status.OK:
            result = f"Q = {number(row['q'])} on {row['df']:.0f} df, p = {probability(row, 'q_')}; I² = {row['i2']:.0%}"
            result += f"; allowing for the exposure's errors, p = {probability(row, 'q_adjusted_')}"
            rows.append([f"Heterogeneity about the {line} line", result, "A sign that some variants are invalid."])
    if intercept["status"] == Status.OK:
        size = f"{number(intercept['intercept'], 3)} (se {number(intercept['intercept_se'], 3)})"
        rows.append(
            ["Egger's intercept", f"{size}, p = {probability(intercept, 'intercept_')}", "Directional pleiotropy."]
        )
    sizes = view.pairs().reindex(columns=["n_exposure", "n_outcome"]).to_numpy(float)
    if (sizes > 3).all() and (row := checks.of_one_pair(checks.steiger, pair)[0])["status"] == Status.OK:
        result = f"r² {number(row['r2_exposure'], 3)} in the exposure, {number(row['r2_outcome'], 3)} in the outcome"
        rows.append(
            ["Steiger's test", f"{result}; p = {probability(row)}", "Direction: the cause should have the larger r²."]
        )
    return rows


def _pictures(view: View, folder: ResultsFolder | None) -> list[dict[str, str]]:
    wanted: list[tuple[Any, str]] = []
    if view.table["estimate"].notna().any():
        wanted.append((plot.forest, "Estimates with their 95% intervals."))
    if wanted and _is_simple(view):
        wanted.append((plot.scatter, "Effects of the exposure-raising alleles, with bars of one standard error."))
        if len(view.pairs()) > 2:
            wanted.append((plot.funnel, "Directional pleiotropy makes the funnel lean."))
        if len(view.pairs()) > 2 and not view.linked:
            wanted.append((plot.leave_one_out, "Whether one variant carries the estimate."))
    pictures = [picture(draw, view, caption) for draw, caption in wanted]
    if folder is None:
        return pictures
    declared: dict[Picture, View] = {}
    for label, method in method_classes(view.table).items():
        if view.table[method.shows.answer][view.table["method"] == label].notna().any():
            place = folder.variant_set_of(label)
            declared |= dict.fromkeys(method.shows.pictures, View.stored(folder, view.table, place) if place else view)
    return pictures + [picture(_drawing(each), own, each.caption) for each, own in declared.items()]


def _drawing(declared: Picture) -> Any:
    if isinstance(declared.draw, str):
        return getattr(plot, declared.draw)

    def draw(view: View) -> Any:
        ax = style.axes(None, "", "")
        declared.draw(view, ax)  # type: ignore[operator]
        return ax

    return draw
