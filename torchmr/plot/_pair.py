"""The usual pictures of one exposure and one outcome."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from torchmr.analysis import checks
from torchmr.data.batch import Batch
from torchmr.data.summary import Row
from torchmr.plot import style
from torchmr.plot.view import Pair, Source, View

MOST_ROWS = 40


def effect_axes(view: View, ax: Axes | None, what: str) -> Axes:
    x, y = (f"Variant's effect on {view.name(side)}" for side in ("exposure", "outcome"))
    ax = style.axes(ax, what, x, y, (6.4, 5.2))
    style.zero(ax, "y")
    return ax


def scatter(result: Source, *, pair: Pair = None, data: Batch | None = None, ax: Axes | None = None) -> Axes:
    """The variants' effects for the alleles that raise the exposure, with bars of one se, and each method's line."""
    view = View.of(result, pair, data)
    x, y, sx, sy = view.oriented()
    ax = effect_axes(view, ax, "Variants and fitted lines")
    style.points(ax, x, y, sx, sy)
    ends = np.array([0, 1.03 * (x + sx).max()])
    for place, row in enumerate(view.main.dropna(subset="estimate").to_dict("records")):
        intercept = view.shows(row["method"]).intercept
        start = 0 if intercept is None else row[intercept]
        label = f"{style.text(row['method'])}: {row['estimate']:.3g}"
        ax.plot(ends, start + row["estimate"] * ends, label=label, zorder=3, **style.line_style(place))
    ax.set_xlim(*ends)
    style.legend(ax, 3)
    return ax


def forest(
    result: Source,
    *,
    pair: Pair = None,
    data: Batch | None = None,
    variants: bool | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Every row's estimate and 95% interval, below the variants' own ratios if `variants`; by default, up to 40."""
    view = View.of(result, pair, data)
    rows = view.table[view.table["se"] != 0].dropna(subset="estimate")
    labels = [_label(row) for row in rows.to_dict("records")]
    single = (
        view.instruments is not None
        and {"beta_exposure", "beta_outcome"} <= set(view.instruments)
        and "problem" not in rows
    )
    bold = np.ones(len(rows), dtype=bool)
    if variants or (variants is None and single and 0 < len(view.instruments) <= MOST_ROWS):  # type: ignore[arg-type]
        own = _ratios(view).assign(label=view.variant_names()).sort_values("estimate")
        rows, labels, bold = pd.concat([own, rows]), [*own["label"], *labels], np.append(np.zeros(len(own), bool), bold)
    ax = style.axes(ax, view.title("Estimates"), "Estimate and 95% interval", size=style.tall(len(rows)))
    style.intervals(ax, rows, labels, bold)
    style.without_wild(ax, rows["estimate"][~bold].dropna(), pd.concat([rows["ci_low"][bold], rows["ci_high"][bold]]))
    return ax


def funnel(result: Source, *, pair: Pair = None, data: Batch | None = None, ax: Axes | None = None) -> Axes:
    """Each variant's ratio against its precision. Directional pleiotropy makes the funnel lean."""
    view = View.of(result, pair, data)
    own, lines = _ratios(view).dropna(subset="estimate"), view.main.dropna(subset="estimate")
    ax = style.axes(ax, view.title("Funnel"), "Variant's own estimate", "Precision, 1/se", (6.4, 5.2))
    style.points(ax, own["estimate"], 1 / own["se"])
    for place, row in enumerate(lines.to_dict("records")):
        ax.axvline(row["estimate"], label=style.text(row["method"]), **style.line_style(place))
    style.without_wild(ax, own["estimate"], lines["estimate"])
    ax.set_ylim(0)
    style.legend(ax, 3)
    return ax


def leave_one_out(
    result: Source, *, pair: Pair = None, data: Batch | None = None, most: int = 25, ax: Axes | None = None
) -> Axes:
    """The IVW estimate without each variant, for the `most` that move it furthest."""
    view = View.of(result, pair, data)
    if view.linked or len(view.pairs()) < 2:
        raise ValueError("Leaving one out needs two or more independent variants.")
    every = pd.DataFrame([checks.of_one_pair(checks.about_origin, view.batch())[0]])
    own = checks.of_one_pair(checks.leave_one_out, view.batch())[1].assign(label=view.variant_names())
    shown = own.loc[(own["estimate"] - every["estimate"][0]).abs().nlargest(most).index].sort_values("estimate")
    which = "each variant" if len(shown) == len(own) else f"the {len(shown)} most influential of {len(own):,} variants"
    ax = style.axes(ax, view.title("Leave one out"), f"IVW estimate without {which}", size=style.tall(len(shown) + 1))
    rows = pd.concat([shown, every])
    style.intervals(ax, rows, [*shown["label"], "all variants"], np.arange(len(rows)) == len(shown))
    ax.axvline(every["estimate"][0], zorder=0, color=style.COLOURS[0], linewidth=0.8, linestyle="--")
    return ax


def _ratios(view: View) -> pd.DataFrame:
    return checks.of_one_pair(checks.single_variant, view.batch())[1]


def _label(row: Row) -> str:
    label = style.text(row["method"])
    if row["term"] != "causal":
        label += f" {row['term'].replace('_', ' ')}"
    if "problem" in row:
        label += f": {style.text(row['exposure'], 18)} → {style.text(row['outcome'], 18)}"
    return label
