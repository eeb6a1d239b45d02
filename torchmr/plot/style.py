"""What the pictures share. Nothing is told apart by colour alone, and no global setting is changed."""

import importlib
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from torchmr.data.summary import printable

# Okabe and Ito's colours, which stay distinct under colour blindness.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#000000", "#CC79A7", "#E69F00", "#56B4E9")
DASHES = ("-", "--", "-.", ":", (0, (6, 1, 1, 1, 1, 1)), (0, (9, 2)))
MARKERS = ("o", "^", "s", "D", "v", "P")
GREY, FAINT = "#555555", "#CCCCCC"
MANY = 2000  # points, from which a vector file would be slow to open


_new_figure: ContextVar[Callable[..., Figure] | None] = ContextVar("new_figure", default=None)


@contextmanager
def figures_from(make: Callable[..., Figure]) -> Iterator[None]:
    """Within this, a picture without `ax=` gets its figure from `make` instead of from pyplot."""
    token = _new_figure.set(make)
    try:
        yield
    finally:
        _new_figure.reset(token)


def axes(ax: Axes | None, title: str, x: str = "", y: str = "", size: tuple[float, float] = (6.4, 4.6)) -> Axes:
    if ax is None:
        make = _new_figure.get() or importlib.import_module("matplotlib.pyplot").figure
        ax = make(figsize=size, layout="constrained").add_subplot()
    ax.set(xlabel=x, ylabel=y)
    ax.set_title(title, loc="left", fontsize="medium", fontweight="bold")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def text(name: object, most: int = 32, lines: int = 1) -> str:
    """A user's name, cut to length. Between two dollar signs it would otherwise be read as a formula."""
    plain = printable(str(name))
    if len(plain) > most * lines:  # the end often tells similar names apart
        plain = plain[: most * lines * 2 // 3] + "…" + plain[1 - most * lines // 3 :]
    return "\n".join(textwrap.wrap(plain, most)).replace("$", r"\$")


def line_style(place: int) -> dict[str, Any]:
    return {"color": COLOURS[place % len(COLOURS)], "linestyle": DASHES[place % len(DASHES)], "linewidth": 1.7}


def point_style(place: int) -> dict[str, Any]:
    """Filled and open marks take turns."""
    colour = COLOURS[place % len(COLOURS)]
    return {
        "color": colour,
        "marker": MARKERS[place % len(MARKERS)],
        "markerfacecolor": "white" if place % 2 else colour,
    }


def points(ax: Axes, x: Any, y: Any, sx: Any = None, sy: Any = None, **style: Any) -> None:
    """Marks, with faint bars of one standard error beneath them."""
    dense, size = len(x) > MANY, 5 if len(x) < 60 else 3.6 if len(x) < 500 else 2.2
    if sy is not None:
        ax.errorbar(x, y, sy, sx, fmt="none", ecolor=FAINT, elinewidth=0.6, zorder=1, rasterized=dense)
    usual: dict[str, Any] = {"color": GREY, "marker": "o", "markersize": size, "markeredgewidth": 0.8, "zorder": 2}
    ax.plot(x, y, linestyle="none", rasterized=dense, **(usual | style))


def intervals(ax: Axes, rows: pd.DataFrame, labels: Sequence[str], bold: Any = True) -> None:
    """A row for each estimate and its 95% interval, from the top down."""
    places, bold = np.arange(len(rows)), np.broadcast_to(bold, len(rows))
    for chosen, colour, marker, size in ((~bold, GREY, "o", 3.5), (bold, COLOURS[0], "s", 5.5)):
        ax.hlines(places[chosen], rows["ci_low"][chosen], rows["ci_high"][chosen], color=colour, linewidth=size / 3.5)
        ax.plot(rows["estimate"][chosen], places[chosen], marker, color=colour, markersize=size)
    ax.set_yticks(places, labels, fontsize="small")
    ax.set_ylim(len(rows) - 0.4, -0.6)
    ax.tick_params(axis="y", length=0)
    ax.set_xlim(ax.get_xlim())  # an estimate far from 0 keeps the room
    zero(ax, "x")


def without_wild(ax: Axes, ratios: pd.Series, shown: pd.Series) -> None:
    """Keep `shown` in view but not the weakest variants' ratios, which would squeeze the rest into a line."""
    low, high = ratios.quantile([0.25, 0.75])
    inside = ratios.between(low - 5 * (high - low), high + 5 * (high - low))
    if not inside.all() and high > low:
        kept = pd.concat([ratios[inside], shown])
        ax.set_xlim(kept.min() - (high - low) / 2, kept.max() + (high - low) / 2)
        ax.set_xlabel(f"{ax.get_xlabel()} ({(~ratios.between(*ax.get_xlim())).sum()} beyond the edges)")


def tall(rows: int) -> tuple[float, float]:
    return 6.4, 1.5 + 0.21 * max(rows, 4)


def zero(ax: Axes, along: str) -> None:
    (ax.axvline if along == "x" else ax.axhline)(0, color=GREY, linewidth=0.6, zorder=0)


def legend(ax: Axes, columns: int = 2) -> None:
    """Below the axes, where it hides nothing."""
    from matplotlib.transforms import ScaledTranslation

    below = ax.transAxes + ScaledTranslation(0, -0.5, ax.figure.dpi_scale_trans)
    if ax.get_legend_handles_labels()[0]:
        place = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "bbox_transform": below}
        ax.legend(ncols=columns, frameon=False, fontsize="small", handlelength=3, **place)  # type: ignore[call-overload]
