"""The results table in a form to read: text for a terminal and HTML for a notebook."""

import html
import math
import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from torchmr.data.declarations import Shows
from torchmr.data.status import Status

Row = Mapping[Any, Any]
Notes = Callable[[Mapping[Any, Row]], list[str]]  # a method's remarks on one pair, from its rows by term

HEADINGS = ("method", "term", "variants", "estimate", "se", "95% interval", "p", "status")
NO_VALUE = "-"
LINE_WIDTH = 100


class Remarks(NamedTuple):
    """What a method has to say about one pair."""

    shows: Shows
    describe: Notes | None

    def on(self, rows: Mapping[Any, Row]) -> list[str]:
        if not rows or math.isnan(next(iter(rows.values()))[self.shows.answer]):
            return []
        remarks = []
        for term, row in rows.items() if self.shows.values else ():
            values = ", ".join(f"{name} = {number(row[name])}" for name in self.shows.values)
            remarks.append(f"{term}: {values}." if len(rows) > 1 else f"{values}.")
        return remarks if self.describe is None else remarks + self.describe(rows)


class Section(NamedTuple):
    title: str
    rows: list[tuple[str, ...]]
    notes: list[str]


def number(value: float, digits: int = 4) -> str:
    return NO_VALUE if math.isnan(value) else f"{value:.{digits}g}"


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def why_dropped(counts: Mapping[str, int]) -> str:
    commonest = sorted(counts.items(), key=lambda item: -item[1])[:3]
    return " ".join(f"{counted(count, 'variant')} dropped: {reason}." for reason, count in commonest)


def probability(row: Row, prefix: str = "") -> str:
    """A p-value, written from its logarithm where it is too small for a float."""
    value, power = row[f"{prefix}pvalue"], row[f"{prefix}neg_log10_p"]
    if not 300 < power < 1e15:
        return number(value, 3)
    mantissa, _, carry = f"{10 ** (math.ceil(power) - power):.2e}".partition("e")
    return f"{mantissa}e{int(carry) - math.ceil(power)}"


def sections(
    table: pd.DataFrame, pair: np.ndarray, notes: Mapping[str, Remarks], limit: int | None
) -> Iterator[Section]:
    network = "problem" in table  # then a row's exposure and outcome are part of its term
    groups: dict[int, list[Row]] = {}
    shown = pair < (math.inf if limit is None else limit)
    for place, row in zip(pair[shown], table[shown].to_dict("records"), strict=True):
        groups.setdefault(place, []).append(row)
    for rows in groups.values():
        remarks = []
        for method in dict.fromkeys(row["method"] for row in rows if row["method"] in notes):
            own = {
                (row["term"], row["exposure"], row["outcome"]) if network else row["term"]: row
                for row in rows
                if row["method"] == method
            }
            remarks += [f"{method}: {note}" for note in notes[method].on(own)]
        if corrected := next((row for row in rows if isinstance(row.get("corrected"), str) and row["n_snps"]), None):
            remarks.append(_what_is_corrected(corrected))
        if thinned := {row["method"]: row for row in rows if row.get("n_correlated", 0) > 0}:
            lost = counted(int(next(iter(thinned.values()))["n_correlated"]), "variant")
            remarks.append(f"{', '.join(thinned)}: cannot use LD, and so left out {lost} in LD with a stronger one.")
        if dropped := rows[0]["n_dropped"] - int(np.nan_to_num(rows[0].get("n_correlated", 0))):
            remarks.append(f"Variants left out: {dropped}.")
        troubles = dict.fromkeys(row["status"] for row in rows if row["status"] != Status.OK.label)
        remarks += [f"{status}: {Status[status.upper()].meaning}." for status in troubles]
        title = _arrow(rows[0])
        if network and rows[0]["problem"] != "exposure":
            title = f"{rows[0]['problem']}: {title}"
        yield Section(title, [_cells(row, network) for row in rows], remarks)
    if not shown.all():
        yield Section(f"... and {pair.max() + 1 - len(groups):,} more pairs; to_frame() has them all.", [], [])


def _arrow(row: Row) -> str:
    """Traits without names have numbers."""
    sides = ("exposure", "outcome")
    return " -> ".join(f"{side} {row[side]}" if isinstance(row[side], int) else str(row[side]) for side in sides)


def printable(text: str) -> str:
    """A trait's name must not be able to send control codes to the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _what_is_corrected(row: Row) -> str:
    chosen = f"at p < {row['p_selection']:.2g}" if row["p_selection"] < 1 else "in other people"
    overlap = "and for sample overlap" if "overlap" in row["corrected"] else "and hold only for separate samples"
    return f"The rows marked as corrected allow for variants chosen {chosen}, {overlap}."


def method_label(row: Row) -> str:
    return f"{row['method']} (corrected)" if isinstance(row.get("corrected"), str) else row["method"]


def _cells(row: Row, network: bool) -> tuple[str, ...]:
    interval = NO_VALUE if math.isnan(row["ci_low"]) else f"{number(row['ci_low'])} to {number(row['ci_high'])}"
    estimate = (number(row["estimate"]), number(row["se"]), interval, probability(row))
    return (
        method_label(row),
        f"{row['term']} {_arrow(row)}" if network else row["term"],
        str(row["n_snps"]),
        *estimate,
        row["status"],
    )


def as_text(table: pd.DataFrame, pair: np.ndarray, notes: Mapping[str, Remarks], limit: int | None = None) -> str:
    paragraphs = []
    for title, rows, remarks in sections(table, pair, notes, limit):
        lines = [title]
        if rows:
            widths = [max(map(len, column)) for column in zip(HEADINGS, *rows, strict=True)]
            for row in (HEADINGS, *rows):
                cells = [
                    c.rjust(w) if 2 <= i <= 6 else c.ljust(w) for i, (c, w) in enumerate(zip(row, widths, strict=True))
                ]
                lines.append(("  " + "  ".join(cells)).rstrip())
        if remarks:
            lines.append("")
        for remark in remarks:
            lines += textwrap.wrap(remark, LINE_WIDTH, initial_indent="  ", subsequent_indent="    ")
        paragraphs.append("\n".join(map(printable, lines)))
    return "\n\n".join(paragraphs)


def as_html(table: pd.DataFrame, pair: np.ndarray, notes: Mapping[str, Remarks], limit: int | None = None) -> str:
    parts = []
    for title, rows, remarks in sections(table, pair, notes, limit):
        parts.append(f"<h4>{html.escape(title)}</h4>")
        if rows:
            parts.append(pd.DataFrame(rows, columns=HEADINGS).to_html(index=False, border=0))
        parts += [f"<p>{html.escape(remark)}</p>" for remark in remarks]
    return "\n".join(parts)
