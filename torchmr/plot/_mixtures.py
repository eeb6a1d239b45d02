"""Which variants PCMR and LOVA put where."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from torchmr.data.result import Result
from torchmr.inference.tails import Z_95
from torchmr.plot import style
from torchmr.plot._pair import effect_axes
from torchmr.plot.view import Pair, Source, View


def clusters(result: Source, *, pair: Pair = None, ax: Axes | None = None) -> Axes:
    """PCMR's variants by their likeliest cluster. A band holds 95% of the slopes within its cluster."""
    view = View.of(result, pair).used_by("clusters")
    rows, memberships = view.rows("clusters"), view.per_variant("clusters").filter(like="membership_").dropna(axis=1)
    intercept = rows["intercept"].iloc[0]  # which is for the alleles as they were given
    x, y, sx, sy = view.oriented(turn=intercept == 0)
    ax, ends = effect_axes(view, ax, "PCMR's clusters"), 1.03 * np.array([min(x.min(), 0), 0, max(x.max(), 0)])
    for place in range(memberships.shape[1]):
        row, own = rows.loc[f"cluster_{place + 1}"].to_dict(), memberships.to_numpy().argmax(1) == place
        label, line = f"cluster {place + 1}: {own.sum()} variants", style.line_style(place)
        style.points(ax, x[own], y[own], sx[own], sy[own], label=label, markersize=4, **style.point_style(place))
        spread = Z_95 * row["slope_variance"] ** 0.5
        low, middle, high = (intercept + (row["estimate"] + side * spread) * ends for side in (-1, 0, 1))
        ax.plot(ends, middle, label=f"slope {row['estimate']:.3g}, share {row['share']:.1%}", zorder=3, **line)
        ax.fill_between(ends, low, high, color=line["color"], alpha=0.14, linewidth=0, zorder=0)
    ax.set_xlim(ends[0], ends[-1])
    style.legend(ax, min(3, memberships.shape[1]))
    return ax


def bootstrap(result: Result, *, pair: Pair = None, ax: Axes | None = None) -> Axes:
    """Each of PCMR's slopes over the bootstrap samples. Clusters that overlap here cannot be told apart."""
    if not hasattr(result, "bootstrap_slopes"):
        raise ValueError("This picture needs a PCMR result with n_boot above 0, and without brief=True.")
    view = View.of(result, pair)
    rows, slopes = view.rows("clusters"), result.bootstrap_slopes.detach().cpu()
    draws = slopes.reshape(-1, *slopes.shape[-2:])[view.place].numpy()
    if np.isnan(draws).all():
        raise ValueError(f"The pair has no bootstrap to draw: its status is {rows['status'].iloc[0]}.")
    ax = style.axes(ax, view.title("PCMR's bootstrap"), "Slope", "Bootstrap samples")
    bins = np.histogram_bin_edges(draws[~np.isnan(draws)], 70).tolist()
    for place, own in enumerate(draws.T):
        row, line = rows.loc[f"cluster_{place + 1}"].to_dict(), style.line_style(place)
        label = f"cluster {place + 1}: {row['estimate']:.3g} ({row['ci_low']:.3g} to {row['ci_high']:.3g})"
        ax.hist(own, bins, histtype="stepfilled", color=line["color"], alpha=0.2)
        ax.hist(own, bins, histtype="step", color=line["color"], linestyle=line["linestyle"])
        ax.axvline(row["estimate"], label=label, **line)
    style.zero(ax, "x")
    style.legend(ax)
    return ax


def _by_validity(ax: Axes, variants: pd.DataFrame, *columns: np.ndarray | None) -> None:
    valid = variants["valid"].to_numpy(bool)
    weak = variants.get("weak", pd.Series(False, variants.index)).fillna(False).to_numpy(bool)
    groups = {"valid": valid, "not valid": ~valid & ~weak} | ({"too weak to use": weak} if weak.any() else {})
    for place, (name, own) in enumerate(groups.items()):
        chosen = (None if column is None else column[own] for column in columns)
        style.points(ax, *chosen, label=f"{name}: {own.sum():,} variants", markersize=4, **style.point_style(place))


def valid_set(result: Source, *, pair: Pair = None, ax: Axes | None = None) -> Axes:
    """The variants that LOVA judged valid, and its line with the 95% interval."""
    view = View.of(result, pair)
    rows, valid, columns = (view.rows("valid_set"), view.per_variant("valid_set"), view.oriented())
    ax, ends = effect_axes(view, ax, "LOVA's valid set"), np.array([0, 1.03 * columns[0].max()])
    _by_validity(ax, valid, *columns)
    for place, row in zip((0, 2), rows.dropna(subset="estimate").to_dict("records"), strict=False):
        line = style.line_style(place)
        ax.plot(ends, row["estimate"] * ends, label=f"{row['term']}: {row['estimate']:.3g}", zorder=3, **line)
        ax.fill_between(ends, row["ci_low"] * ends, row["ci_high"] * ends, color=line["color"], alpha=0.14, linewidth=0)
    ax.set_xlim(*ends)
    style.legend(ax, 3)
    return ax


def direct_effects(result: Source, *, pair: Pair = None, ax: Axes | None = None) -> Axes:
    """LOVA's direct effects against strength. A level other than 0 is directional pleiotropy; a trend breaks InSIDE."""
    view = View.of(result, pair)
    own, x = view.per_variant("direct_effects"), view.pairs()["beta_exposure"].to_numpy()
    ax = effect_axes(view, ax, "LOVA's direct effects")
    ax.set_ylabel(f"Direct effect on {view.name('outcome')}")
    direct = own["direct_effect"].to_numpy() * np.where(x < 0, -1, 1)
    _by_validity(ax, own, abs(x), direct, None, own["direct_se"].to_numpy())
    ax.set_xlim(0)
    style.legend(ax)
    return ax
