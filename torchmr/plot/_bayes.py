"""int2MR's groups, FLOW-MR's paths, and the chains behind either."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import FancyArrowPatch

from torchmr.data.summary import probability
from torchmr.engine.bayes.result import PosteriorResult
from torchmr.plot import style
from torchmr.plot.view import Pair, Source, View

MOST_EDGES = 6  # beyond which only the clear ones are drawn
MOST_CHAINS, MOST_TRACES = 4, 6


def groups(
    result: Source, *, pair: Pair = None, names: Sequence[str] = ("group 0", "group 1"), ax: Axes | None = None
) -> Axes:
    """int2MR's effect in each group, and their difference."""
    view = View.of(result, pair)
    rows, (first, second) = view.rows("groups").loc[["group0", "group1", "interaction"]], map(style.text, names)
    ax = style.axes(ax, view.title("Effect by group"), "Estimate and 95% interval", size=(6.4, 2.9))
    style.intervals(ax, rows, [first, second, f"{second} − {first}"], [False, False, True])
    for place, row in enumerate(rows.to_dict("records")):
        label = f"{row['estimate']:.3g}, p = {probability(row)}"
        ax.text(row["estimate"], place - 0.18, label, ha="center", fontsize="small", bbox=_blank())
    ax.set_xlim(*(np.array([[1.1, -0.1], [-0.1, 1.1]]) @ [min(0, rows["ci_low"].min()), max(0, rows["ci_high"].max())]))
    return ax


def _blank() -> dict[str, Any]:
    return {"facecolor": "white", "edgecolor": "none", "pad": 1}


def paths(result: Source, *, pair: Pair = None, every: bool | None = None, ax: Axes | None = None) -> Axes:
    """FLOW-MR's direct effects, from left to right in time. Solid arrows have a 95% interval without 0.

    The others are dashed, and in a large network are drawn only with `every=True`.
    """
    rows = View.of(result, pair).rows("paths").query("term == 'direct'")
    clear = ((rows["ci_low"] > 0) | (rows["ci_high"] < 0)).to_numpy()
    small = len(rows) <= MOST_EDGES
    every = small if every is None else every
    # Traits of one stage have the same number of traits before them.
    before = rows["outcome"].value_counts()
    traits = {trait: before.get(trait, 0) for trait in dict.fromkeys([*rows["exposure"], *rows["outcome"]])}
    stages = [[trait for trait in traits if traits[trait] == count] for count in sorted(set(traits.values()))]
    where = {
        trait: np.array([x, (len(stage) - 1) / 2 - y])
        for x, stage in enumerate(stages)
        for y, trait in enumerate(stage)
    }
    reach = max(map(len, stages)) / 2
    if reach < 1:  # a chain lies on an arc, so that no arrow passes through a trait
        where = {trait: np.array([x, np.sin(np.pi * x / (len(stages) - 1)) - 0.5]) for trait, (x, _) in where.items()}
    unclear = "dashed: the interval holds 0" if every else f"{(~clear).sum()} whose intervals hold 0 are not drawn"
    size = max(6.4, 1.4 * len(stages)), max(3.4, 1.2 + 2.6 * reach)
    shown = "Estimate and 95% interval" if small else "Estimate"
    ax = style.axes(ax, "Direct effects", f"{shown}; {unclear}", size=size)
    ax.set(xlim=(-0.3, len(stages) - 0.7), ylim=(-max(reach, 0.8), max(reach, 0.8)), xticks=[], yticks=[])
    ax.spines[:].set_visible(False)
    box = {"boxstyle": "round,pad=0.5", "facecolor": "#F2F2F2", "edgecolor": style.GREY}
    nodes = {
        trait: ax.text(x, y, style.text(trait, 14, 2), ha="center", va="center", bbox=box, zorder=4)
        for trait, (x, y) in where.items()
    }
    taken = list(where.values())
    crossings = [(where[a] + where[b]) / 2 for a, b in zip(rows["exposure"], rows["outcome"], strict=True)]
    taken += [] if small else crossings
    for row, solid in zip(rows.to_dict("records"), clear, strict=True):
        if not (solid or every):
            continue
        start, end = where[row["exposure"]], where[row["outcome"]]
        others = np.array([place for place in where.values() if place is not start and place is not end] or [start + 9])
        bend = next((b for b in (0, 0.25, -0.25, 0.4) if _gaps(_curve(start, end, b), others).min() > 0.2), 0.25)
        colour, curve = style.COLOURS[row["estimate"] < 0] if solid else style.GREY, _curve(start, end, bend)
        arrow = _Arrow(
            curve, nodes[row["exposure"]], nodes[row["outcome"]], color=colour, linestyle="-" if solid else "--"
        )
        ax.add_patch(arrow)
        middle = curve[5:16]
        spot = middle[(_gaps(middle, np.array(taken)).clip(max=0.4) - 0.01 * abs(np.arange(11) - 5)).argmax()]
        label = f"{row['estimate']:.2g}"
        if small:
            label += f"\n({row['ci_low']:.2g} to {row['ci_high']:.2g})"
        ax.text(spot[0], spot[1], label, ha="center", va="center", fontsize="small", bbox=_blank(), zorder=3)
        taken.append(spot)
    return ax


def _curve(start: np.ndarray, end: np.ndarray, bend: float) -> np.ndarray:
    t = np.linspace(0, 1, 21)[:, None]
    return start + t * (end - start) + np.array([0, 4 * bend * (end - start)[0]]) * t * (1 - t)


def _gaps(points: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.linalg.norm(points[:, None] - others, axis=2).min(1)


class _Arrow(FancyArrowPatch):
    """An arrow along a parabola in the data's coordinates, which stops at the edges of two labels."""

    def __init__(self, curve: np.ndarray, first: Any, second: Any, **style: Any) -> None:
        ends = {"patchA": first.get_bbox_patch(), "patchB": second.get_bbox_patch()}
        super().__init__(curve[0], curve[-1], arrowstyle="-|>", mutation_scale=14, linewidth=1.3, **ends, **style)
        self.middle, self.labels = curve[len(curve) // 2], (first, second)
        self.ends = curve[[0, -1]]

    def draw(self, renderer: Any) -> None:
        for label in self.labels:
            label.update_bbox_position_size(renderer)
        start, end, middle = self.get_data_transform().transform([*self.ends, self.middle])
        (dx, dy), offset = end - start, middle - (start + end) / 2
        self.set_connectionstyle("arc3", rad=2 * (offset @ [dy, -dx]) / (dx * dx + dy * dy))
        super().draw(renderer)


def traces(result: PosteriorResult, *, pair: Pair = None, ax: Axes | None = None) -> Axes:
    """Four chains of each main effect, one effect above another. Chains that mix well overlap as a level band."""
    if not isinstance(result, PosteriorResult):
        raise ValueError("Traces need a result of int2mr or flowmr.")
    view = View.of(result, pair)
    draws = result.draws(*map(int, np.unravel_index(view.place, result.data.batch_shape)))
    rows = view.table.query("term == 'direct'") if "direct" in draws else view.table
    if "direct" in draws:
        labels = [
            f"{style.text(a, 16)}\n→ {style.text(b, 16)}"
            for a, b in zip(rows["exposure"], rows["outcome"], strict=True)
        ]
        series = draws["direct"].movedim(-1, 0).cpu().numpy()
    else:
        labels, series = list(rows["term"]), np.stack([draws[term].cpu().numpy() for term in rows["term"]])
    shown = np.sort(np.argsort(rows["ess"].to_numpy())[:MOST_TRACES])
    title = f"Traces of the {len(shown)} effects with the smallest ESS" if len(shown) < len(rows) else "Traces"
    ax = style.axes(ax, title, "Draw", size=(6.4, 1.2 + len(shown)))
    for level, place in enumerate(shown):
        own, row = series[place, :MOST_CHAINS], rows.iloc[place]
        for chain, values in enumerate((own - own.min()) / max(np.ptp(own), 1e-300)):
            ax.plot(0.72 * values - level, color=style.COLOURS[chain], linewidth=0.6, alpha=0.8)
        about = f"from {own.min():.3g} to {own.max():.3g}; ESS {row['ess']:,.0f}, R-hat {row['r_hat']:.3f}"
        ax.text(0, 0.76 - level, about, fontsize="x-small", color=style.GREY)
    ax.set_yticks(0.36 - np.arange(len(shown)), [labels[place] for place in shown], fontsize="small")
    ax.margins(x=0.01)
    return ax
