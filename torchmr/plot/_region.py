"""One region's two traits, and a scan of regions along the genome."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from torchmr.data.batch import Batch
from torchmr.io.folder import ResultsFolder
from torchmr.io.gwas.values import p_of_z
from torchmr.plot import style
from torchmr.plot._scan import tests
from torchmr.plot.view import Pair, Source, View

BANDS = (0.2, 0.5, 0.8)  # of r² with the lead


def _strengths(view: View) -> list[np.ndarray]:
    x, y, sx, sy = view.oriented()
    return [p_of_z(x / sx), p_of_z(y / sy)]


def _marks(ax: Axes, view: View, x: np.ndarray, y: np.ndarray, labelled: bool = True) -> None:
    r2 = view.pairs().get("lead_r2", pd.Series(np.nan, view.pairs().index)).to_numpy(float)
    lead = int(np.argmax(_strengths(view)[0] if np.isnan(r2).all() else np.nan_to_num(r2) + 1e-9 * _strengths(view)[0]))
    band, edges = np.where(np.isnan(r2), -1, np.digitize(r2, BANDS)), (0, *BANDS, 1)
    for number in np.unique(band).tolist():
        label = "LD not known" if number < 0 else f"r² {edges[number]:g} to {edges[number + 1]:g}"
        look: dict[str, Any] = {"color": "#999999", "marker": "x"}
        if number >= 0:
            look = {
                "color": ("#999999", *(style.COLOURS[each] for each in (0, 5, 1)))[number],
                "marker": "ovs^"[number],
            }
        style.points(ax, x[band == number], y[band == number], markersize=4, label=label if labelled else None, **look)
    name = view.variant_names()[lead] if labelled else None
    ax.plot(x[lead], y[lead], "D", color="black", markerfacecolor="white", markersize=7, label=name, zorder=3)


def region(result: Source, *, pair: Pair = None, data: Batch | None = None, ax: Axes | None = None) -> Axes:
    """The exposure's associations above the line and the outcome's below it, marked by LD with the exposure's lead.

    Each half is stretched to its own strongest variant.
    """
    view = View.of_region(result, pair, data)
    placed = "pos" in view.pairs() and view.pairs()["pos"].notna().all()
    x = view.pairs()["pos"].to_numpy(float) / 1e6 if placed else np.arange(len(view.pairs()))
    sides = f"−log10 p\n← {view.name('outcome')}  |  {view.name('exposure')} →"
    ax = style.axes(ax, view.title("The region"), "Position (Mb)" if placed else "Variant", sides, (6.4, 5.6))
    ticks, labels = [0.0], ["0"]
    for sign, strength in zip((1, -1), _strengths(view), strict=True):
        top = max(8.0, 2 * np.ceil(strength.max() / 2))
        _marks(ax, view, x, sign * strength / top, labelled=sign > 0)
        ticks, labels = [*ticks, sign / 2, sign], [*labels, f"{top / 2:g}", f"{top:g}"]
    ax.set_yticks(ticks, labels)
    style.zero(ax, "y")
    style.legend(ax, 3)
    return ax


def trait_against_trait(
    result: Source, *, pair: Pair = None, data: Batch | None = None, ax: Axes | None = None
) -> Axes:
    """Each variant's p-value for one trait against that for the other. A shared signal makes one line."""
    view = View.of_region(result, pair, data)
    names = (f"−log10 p for {view.name(side)}" for side in ("exposure", "outcome"))
    ax = style.axes(ax, view.title("Trait against trait"), next(names), next(names), (6.4, 5.2))
    first, second = _strengths(view)
    _marks(ax, view, first, second)
    style.legend(ax, 3)
    return ax


def manhattan(
    result: ResultsFolder, *, method: str | None = None, fdr: float = 0.05, named: int = 6, ax: Axes | None = None
) -> Axes:
    """Each pair's p-value at its exposure's strongest instrument. The `named` strongest genes are labelled."""
    if not isinstance(result, ResultsFolder):
        raise TypeError("This picture needs the variants' positions. Give it mr.open_results(folder).")
    rows, name = tests(result, method, None, fdr)
    rows = rows.dropna(subset="neg_log10_p")
    variants = result.instruments_of(rows.drop_duplicates("exposure")["pair"].tolist())
    if "pos" not in variants or variants["pos"].isna().all():
        raise ValueError("This picture needs the variants' positions, and the results have none.")
    variants = variants.assign(z=(variants["beta_exposure"] / variants["se_exposure"]).abs()).sort_values("z")
    leads = variants.dropna(subset=["chrom", "pos", "z"]).drop_duplicates("exposure", keep="last")
    rows = rows.merge(leads[["exposure", "chrom", "pos"]].astype({"pos": float}), on="exposure")
    ends = rows.groupby("chrom")["pos"].max().sort_index(key=lambda names: names.str.zfill(2))
    widths = ends + 0.01 * ends.sum()
    starts = widths.cumsum() - widths
    rows["x"] = rows["pos"] + rows["chrom"].map(starts).astype(float)

    ax = style.axes(ax, f"{name}, {len(rows):,} pairs", "Chromosome", "−log10 p", (7.4, 4.6))
    rest, found = rows[~rows["found"]], rows[rows["found"]]
    for place, (_, own) in enumerate(sorted(rest.groupby("chrom"), key=lambda item: starts[item[0]])):
        style.points(ax, own["x"], own["neg_log10_p"], color=("#777777", "#BBBBBB")[place % 2], markersize=3)
    label = f"{len(found):,} at a false discovery rate of {100 * fdr:g}%"
    style.points(ax, found["x"], found["neg_log10_p"], label=label, color=style.COLOURS[1], marker="^")
    strongest = found.sort_values("neg_log10_p", ascending=False).drop_duplicates("exposure")[:named]
    for row in strongest.to_dict("records"):
        at = row["x"], row["neg_log10_p"]
        ax.annotate(style.text(row["exposure"], 16), at, (0, 5), textcoords="offset points", ha="center", size="small")
    ax.set_xticks(starts + widths / 2, map(style.text, ends.index), fontsize="x-small")
    ax.margins(y=0.08)
    ax.set_ylim(0)
    style.legend(ax)
    return ax
