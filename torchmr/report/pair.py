"""One pair's part of the report."""

import math
from typing import Any

import numpy as np
import pandas as pd

from torchmr import plot
from torchmr.data.pairs import Pairs
from torchmr.data.status import Status
from torchmr.data.summary import NO_VALUE, Row, number, probability, sections
from torchmr.methods import diagnostics
from torchmr.methods.base import Method
from torchmr.methods.registry import METHODS
from torchmr.plot.view import View
from torchmr.report.pictures import picture
from torchmr.scanning.folder import INSTRUMENTS, ResultsFolder

MOST_LISTED = 2000  # variants
MEANINGS = {status.label: status.meaning for status in Status}
OWN_PICTURES: dict[str, list[tuple[Any, str]]] = {
    "pcmr": [(plot.clusters, "Each variant's likeliest cluster. A band holds 95% of its cluster's slopes.")],
    "lova": [
        (plot.valid_set, "The variants judged valid, and the line through them with its 95% interval."),
        (plot.direct_effects, "What is left of each outcome effect after the causal part is taken out."),
    ],
    "int2mr": [(plot.groups, "The effect in each group, and their difference.")],
    "flowmr": [(plot.paths, "Direct effects, from left to right in time.")],
}


def method_classes(table: pd.DataFrame) -> dict[str, type[Method]]:
    names = {label: label.partition("(")[0] for label in table["method"].unique()}
    return {label: METHODS[name] for label, name in names.items() if name in METHODS}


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
        "pictures": _pictures(view),
    }
    if folder is None:
        return found | dict.fromkeys(("diagnostics", "dropped", "instruments"))
    notes = {label: method.describe for label, method in method_classes(table).items()}
    rows = folder.of_pairs(INSTRUMENTS, [int(first["pair"])])
    listed = rows.drop(columns=["pair", "exposure", "outcome"]).dropna(axis=1, how="all")[:MOST_LISTED]
    return found | {
        "notes": [*table["reason"].dropna().unique(), *next(sections(table, np.zeros(len(table)), notes, None)).notes],
        "diagnostics": _diagnostics(view),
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
    columns = {
        "method": lambda row: row["method"],
        "term": lambda row: row["term"] + f" {row['exposure']} → {row['outcome']}" * network,
        "variants": lambda row: _cell(row["n_snps"]),
        "estimate": lambda row: number(row["estimate"]),
        "se": lambda row: number(row["se"]),
        "95% interval": interval,
        **({"odds ratio (95% interval)": odds} if table["odds"].any() else {}),
        "p": probability,
        **({"FDR-adjusted p": lambda row: number(row["pvalue_bh"], 3)} if _adjusted(table) else {}),
        "status": lambda row: row["status"],
    }
    return [list(columns), *([cell(row) for cell in columns.values()] for row in table.to_dict("records"))]


def _adjusted(table: pd.DataFrame) -> bool:
    return "pvalue_bh" in table and bool((table["pvalue_bh"] > table["pvalue"]).any())


def _is_simple(view: View) -> bool:
    """Whether there are variants of one exposure and one outcome, which were fitted."""
    fitted = view.table["n_snps"].max() > 0 and "problem" not in view.table
    return view.instruments is not None and "beta_outcome" in view.instruments and bool(fitted)


def _diagnostics(view: View) -> list[list[str]]:
    if not _is_simple(view):
        return []
    pairs = Pairs.from_frame(view.pairs().drop(columns=["exposure", "outcome"]))
    strength = diagnostics.strength(pairs).iloc[0]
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
    for row in diagnostics.heterogeneity(pairs).query("status == 'ok'").to_dict("records"):
        result = f"Q = {number(row['q'])} on {row['df']} df, p = {probability(row, 'q_')}; I² = {row['i2']:.0%}"
        rows.append([f"Heterogeneity about the {row['method']} line", result, "A sign that some variants are invalid."])
    for row in METHODS["egger"]()(pairs).to_frame().query("status == 'ok'").to_dict("records"):
        result = (
            f"{number(row['intercept'], 3)} (se {number(row['intercept_se'], 3)}), p = {probability(row, 'intercept_')}"
        )
        rows.append(["Egger's intercept", result, "Directional pleiotropy."])
    sized = pairs.has("n_exposure") and pairs.has("n_outcome")
    for row in diagnostics.steiger(pairs).query("status == 'ok'").to_dict("records") if sized else ():
        result = f"r² {number(row['r2_exposure'], 3)} in the exposure, {number(row['r2_outcome'], 3)} in the outcome"
        rows.append(
            ["Steiger's test", f"{result}; p = {probability(row)}", "Direction: the cause should have the larger r²."]
        )
    return rows


def _pictures(view: View) -> list[dict[str, str]]:
    fitted = view.table.dropna(subset="estimate")
    if fitted.empty:
        return []
    wanted: list[tuple[Any, str]] = [(plot.forest, "Estimates with their 95% intervals.")]
    if _is_simple(view):
        wanted.append((plot.scatter, "Effects of the exposure-raising alleles, with bars of one standard error."))
        if len(view.pairs()) > 2:
            wanted.append((plot.funnel, "Directional pleiotropy makes the funnel lean."))
            wanted += [(plot.leave_one_out, "Whether one variant carries the estimate.")] * (not view.linked)
    for name in {method.name: 0 for method in method_classes(fitted).values()} if view.instruments is not None else ():
        wanted += OWN_PICTURES.get(name, [])
    return [picture(draw, view, caption) for draw, caption in wanted]
