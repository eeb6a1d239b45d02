"""Many pairs at once."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy.special import ndtri_exp

from torchmr.analysis.multiplicity import adjusted
from torchmr.data.result import on_outcome
from torchmr.plot import style
from torchmr.plot.view import Source, rows_of

LARGEST_Z = 10


def tests(result: Source, method: str | None, term: str | None, fdr: float) -> tuple[pd.DataFrame, str]:
    table = rows_of(result)[0]
    if method is None and "problem" not in table:
        rows = table[table["method"] == table.groupby(["exposure", "outcome"])["method"].transform("first")]
        method = " or ".join(rows["method"].unique())
    else:
        method = table["method"].iloc[0] if method is None and len(table) else method
        rows = table[table["method"] == method]
    rows = rows[rows["term"] == (rows["term"].iloc[0] if term is None and len(rows) else term)]
    if "problem" in rows:  # the effects on each problem's last trait
        rows = rows[on_outcome(rows, rows["problem"])]
        rows = rows.assign(outcome=rows["problem"]) if rows["problem"].nunique() > 1 else rows
    if rows["neg_log10_p"].isna().all():
        raise ValueError(
            f"There are no p-values of {method} to draw. The methods are: {', '.join(table['method'].unique())}."
        )
    corrected = rows["pvalue_bh"] if "pvalue_bh" in rows else adjusted(rows["pvalue"].to_numpy())[0]
    name = style.text(method) if rows["term"].iloc[0] == "causal" else f"{style.text(method)} {rows['term'].iloc[0]}"
    return rows.assign(found=corrected <= fdr).reset_index(drop=True), name


def heat_map(
    result: Source,
    *,
    method: str | None = None,
    term: str | None = None,
    fdr: float = 0.05,
    most: int = 30,
    ax: Axes | None = None,
) -> Axes:
    """Signed z-scores, which unlike estimates compare across units, for up to `most` exposures and outcomes.

    By default it shows each pair's first row. A + or − marks a pair within the false discovery rate.
    """
    rows, name = tests(result, method, term, fdr)
    totals = rows["exposure"].nunique(), rows["outcome"].nunique()
    for side in ("exposure", "outcome"):
        strongest = rows.groupby(side, sort=False)["neg_log10_p"].max().fillna(0).nlargest(most).index
        rows = rows[rows[side].isin(strongest)]
    (down, exposures), (across, outcomes) = (pd.factorize(rows[side]) for side in ("exposure", "outcome"))
    z, signs = np.full((len(exposures), len(outcomes)), np.nan), np.sign(rows["estimate"].to_numpy())
    z[down, across] = -signs * ndtri_exp(-rows["neg_log10_p"].to_numpy() * np.log(10) - np.log(2))
    labels = [
        f"{side} (the strongest {shown} of {total:,})" if shown < total else side
        for side, shown, total in zip(("Exposure", "Outcome"), z.shape, totals, strict=True)
    ]
    size = max(5.5, 3.4 + 0.2 * z.shape[1]), max(4, 2.4 + 0.2 * z.shape[0])
    ax = style.axes(ax, f"{name}; + and − mark a false discovery rate of {100 * fdr:g}%", labels[1], labels[0], size)
    limit = np.clip(np.nanmax(abs(z)), 4, LARGEST_Z)
    image = ax.imshow(z, cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto")
    ax.set_facecolor("#999999")  # no estimate
    ax.figure.colorbar(image, ax=ax, label="z", extend="both" if limit == LARGEST_Z else "neither", shrink=0.8)
    for row, column in zip(down[rows["found"]], across[rows["found"]], strict=True):
        colour = "white" if abs(z[row, column]) > 0.6 * limit else "black"
        ax.text(column, row, "+" if z[row, column] > 0 else "−", ha="center", va="center", color=colour)
    slanted: dict[str, Any] = {"rotation": 50, "ha": "right", "rotation_mode": "anchor"}
    ax.set_xticks(range(len(outcomes)), [style.text(each, 24) for each in outcomes], fontsize="small", **slanted)
    ax.set_yticks(range(len(exposures)), [style.text(each, 24) for each in exposures], fontsize="small")
    return ax


def volcano(
    result: Source,
    *,
    method: str | None = None,
    term: str | None = None,
    fdr: float = 0.05,
    named: int = 6,
    ax: Axes | None = None,
) -> Axes:
    """Each pair's estimate against its p-value. The `named` strongest discoveries are numbered and listed."""
    rows, name = tests(result, method, term, fdr)
    rows = rows.dropna(subset="neg_log10_p")
    ax = style.axes(ax, f"{name}, {len(rows):,} pairs", "Estimate", "−log10 p", (6.4, 5.4))
    rest, found = rows[~rows["found"]], rows[rows["found"]]
    style.points(ax, rest["estimate"], rest["neg_log10_p"], color="#999999", label=f"the other {len(rest):,}")
    label = f"{len(found):,} at a false discovery rate of {100 * fdr:g}%"
    style.points(ax, found["estimate"], found["neg_log10_p"], label=label, color=style.COLOURS[1], marker="^")
    if rows["neg_log10_p"].max() > 40:
        ax.set_yscale("symlog", linthresh=10, linscale=1.5)
        ticks = [tick for tick in (0, 5, 10, 30, 100, 300, 1000, 10_000) if tick < 2 * rows["neg_log10_p"].max()]
        ax.set_yticks(ticks, map(str, ticks))
        ax.set_ylabel("−log10 p, logarithmic above 10")
    for place, row in enumerate(found.nlargest(named, "neg_log10_p").to_dict("records"), start=1):
        # Fanned out, since the strongest pairs often lie together.
        offset = 17 * np.cos(2.4 * place), 14 * np.sin(2.4 * place)
        pointer = {"arrowstyle": "-", "color": style.GREY, "linewidth": 0.5, "shrinkA": 0}
        at = row["estimate"], row["neg_log10_p"]
        ax.annotate(
            str(place),
            at,
            offset,
            textcoords="offset points",
            arrowprops=pointer,
            fontsize="small",
            ha="center",
            va="center",
        )
        ax.plot([], [], " ", label=f"{place}: {style.text(row['exposure'], 16)} → {style.text(row['outcome'], 16)}")
    ax.margins(0.08)
    ax.set_ylim(0)
    style.zero(ax, "x")
    style.legend(ax)
    return ax
