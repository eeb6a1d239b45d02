"""A scan's hits, listed apart by whether the two traits' signals are one."""

from typing import Any

import numpy as np
import pandas as pd

from torchmr.analysis.multiplicity import lenient_p, passing
from torchmr.data.result import leading
from torchmr.data.summary import NO_VALUE, number, probability
from torchmr.report.pair import method_classes

FDR, MOST_LISTED = 0.05, 200
GROUPS = {
    "colocalised": ("Hits that colocalise", "The two traits probably share a causal variant: pp_h4 is above 0.8."),
    "distinct": (
        "Hits that do not colocalise",
        "Two variants in LD probably explain the estimate: pp_h3 is above 0.5.",
    ),
    "undecided": ("Hits without the power to tell", "Neither holds, or colocalisation has no answer."),
}
BESIDE = {"pp_h4": "pp_h4", "pp_h3": "pp_h3", "heidi_pvalue": "HEIDI p"}


def marked(table: pd.DataFrame, genes: bool) -> np.ndarray:
    """The rows that make their pair a hit. They are judged among all of a scan's pairs."""
    found = np.zeros(len(table), dtype=bool)
    if "verdict" in table:
        first = np.flatnonzero(leading(table, table["pair"]) & table["pvalue"].notna())
        rows = table.take(first)
        found[first] = passing(lenient_p(rows) if genes else rows["pvalue"].to_numpy(), None, FDR)
    return found


def groups(table: pd.DataFrame) -> list[dict[str, Any]]:
    judging = [label for label, method in method_classes(table).items() if method.shows.verdict]
    if not judging or "verdict" not in table or "pvalue_bh" not in table:
        return []
    hits = table[table["hit"]].drop_duplicates("pair")
    judged = table[table["method"].isin(judging)]
    answers = judged[judged["status"] == "ok"].sort_values("pp_h4", ascending=False, kind="stable")
    answers = answers.drop_duplicates("pair").set_index("pair").reindex(columns=["verdict", *BESIDE])
    hits = hits.sort_values("neg_log10_p", ascending=False).set_index("pair")
    hits = hits.assign(**{name: answers[name] for name in ("pp_h4", "pp_h3")})
    hits["verdict"] = answers["verdict"].astype(object).reindex(hits.index).fillna("undecided")
    hits["judged"] = judged.groupby("pair")["status"].first().astype(object).reindex(hits.index).fillna("not run")
    if "heidi_pvalue" in table:
        hits["heidi_pvalue"] = table.groupby("pair")["heidi_pvalue"].first()
    beside = {name: heading for name, heading in BESIDE.items() if name in hits}

    def cells(row: Any) -> list[str]:
        interval = NO_VALUE if pd.isna(row["ci_low"]) else f"{number(row['ci_low'])} to {number(row['ci_high'])}"
        estimate = [row["method"], number(row["estimate"]), interval, probability(row), number(row["pvalue_bh"], 3)]
        return [row["exposure"], row["outcome"], *estimate, *(number(row[name], 3) for name in beside), row["judged"]]

    heading = ["exposure", "outcome", "method", "estimate", "95% interval", "p", "FDR-adjusted p", *beside.values()]
    found = []
    for verdict, (title, meaning) in GROUPS.items():
        own = hits[hits["verdict"] == verdict]
        rows = [[*heading, "colocalisation's status"], *map(cells, own[:MOST_LISTED].to_dict("records"))]
        found.append({"title": title, "meaning": meaning, "count": len(own), "rows": rows})
    return found
