"""A scan's part of the report: its counts, pictures, and the table that the page's script shows a piece of."""

import base64
from typing import Any

import numpy as np
import pandas as pd

from torchmr import plot
from torchmr.data.result import leading
from torchmr.data.summary import counted
from torchmr.io.folder import ResultsFolder
from torchmr.report import hits
from torchmr.report.pair import shown_values
from torchmr.report.pictures import picture

MOST_ROWS = 500_000  # about 35 MB of page


def strongest(table: pd.DataFrame, count: int) -> list[int]:
    """The pairs with the smallest p in their first row, or the largest answer if it has no test."""
    first = table[leading(table, table["pair"])]
    ranked_by = "neg_log10_p" if first["neg_log10_p"].notna().any() else next(iter(shown_values(first)), "neg_log10_p")
    return first.groupby("pair")[ranked_by].max().dropna().nlargest(count).index.tolist()


def overview(table: pd.DataFrame, folder: ResultsFolder | None) -> dict[str, Any]:
    statuses = table.drop_duplicates(["pair", "method"]).groupby("method", sort=False)["status"].value_counts()
    drawn: list[tuple[Any, str]] = [
        (plot.heat_map, "Signed z-scores of each pair's first row. Grey pairs have no estimate."),
        (plot.volcano, "The same pairs' estimates and p-values."),
    ]
    pictures = [picture(draw, table, caption) for draw, caption in drawn if _has_tests(table)]
    if pictures and folder is not None and folder.preparation.get("genes"):
        pictures.append(picture(plot.manhattan, folder, "All of the scan's pairs, at their genes' places."))
    rows = table if len(table) <= MOST_ROWS else table.loc[table["neg_log10_p"].fillna(-1).nlargest(MOST_ROWS).index]
    return {
        "exposures": counted(table["exposure"].nunique(), "exposure"),
        "outcomes": counted(table["outcome"].nunique(), "outcome"),
        "statuses": [["method", "status", "pairs"], *statuses.map("{:,}".format).reset_index().to_numpy().tolist()],
        "pictures": pictures,
        "hits": hits.groups(table),
        "left_out": len(table) - len(rows),
        "columns": _columns(rows),
    }


def _has_tests(table: pd.DataFrame) -> bool:
    first = table[table["method"] == table["method"].iloc[0]]
    return bool(
        (first["neg_log10_p"].notna() & first["estimate"].notna())[first["term"] == first["term"].iloc[0]].any()
    )


def _columns(rows: pd.DataFrame) -> list[dict[str, Any]]:
    """Each column as little-endian float32. Text is codes into its sorted names, and p is −log10 p."""

    def packed(name: str, kind: str, values: Any, **more: Any) -> dict[str, Any]:
        return {
            "name": name,
            "kind": kind,
            "data": base64.b64encode(np.asarray(values, "<f4").tobytes()).decode(),
            **more,
        }

    def text(name: str) -> dict[str, Any]:
        codes, names = pd.factorize(rows[name].fillna("").astype(str), sort=True)
        return packed(name, "text", codes, names=names.tolist())

    with np.errstate(all="ignore"):
        columns = [text(name) for name in ("problem", "exposure", "outcome", "method", "term") if name in rows]
        shown = {"variants": "n_snps", "estimate": "estimate", "95% low": "ci_low", "95% high": "ci_high"}
        columns += [packed(name, "number", rows[column]) for name, column in shown.items()]
        if rows["odds"].any():
            columns.append(packed("odds ratio", "number", np.exp(rows["estimate"].where(rows["odds"]))))
        columns += [packed(name, "number", rows[name]) for name in shown_values(rows)]
        columns.append(packed("p", "p", rows["neg_log10_p"]))
        if "pvalue_bh" in rows:
            columns.append(packed("FDR-adjusted p", "p", -np.log10(rows["pvalue_bh"])))
        return columns + [text(name) for name in ("status", "reason") if name in rows and rows[name].notna().any()]
