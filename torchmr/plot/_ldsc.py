"""LD score regression."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from torchmr.plot import style

MOST_NUMBERED = 15  # traits


def correlations(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """The table from `mr.ldsc`: genetic correlations below the diagonal, and the errors' correlations above it."""
    names = pd.Index(pd.unique(table[["trait_a", "trait_b"]].to_numpy().ravel()))
    pairs = table[table["trait_a"] != table["trait_b"]]
    a, b = np.sort([names.get_indexer(pd.Index(pairs[side])) for side in ("trait_a", "trait_b")], axis=0)
    values, clear = np.full((len(names), len(names)), np.nan), np.zeros((len(names), len(names)), dtype=bool)
    for place, name in (((b, a), "rg"), ((a, b), "rho")):
        values[place], clear[place] = pairs[name], pairs[f"{name}_pvalue"] < 0.05 / max(len(pairs), 1)
    side = 3.5 + 0.45 * min(len(names), 60)
    title = "Genetic correlation (below) and overlap (above)"
    ax = style.axes(ax, title, "* marks p < 0.05 after Bonferroni's correction", "", (side + 1, side))
    image = ax.imshow(values, cmap="RdBu_r", vmin=-1, vmax=1)
    ax.set_facecolor("#999999")  # no estimate
    ax.figure.colorbar(image, ax=ax, label="Correlation", shrink=0.8)
    for row, column in np.argwhere(np.isfinite(values) if len(names) <= MOST_NUMBERED else clear):
        text = f"{values[row, column]:z.2f}" * (len(names) <= MOST_NUMBERED) + "*" * int(clear[row, column])
        colour = "white" if abs(values[row, column]) > 0.6 else "black"
        ax.text(column, row, text, ha="center", va="center", color=colour, fontsize="small")
    labels = [style.text(name, 24) for name in names]
    slanted: dict[str, Any] = {"rotation": 50, "ha": "right", "rotation_mode": "anchor"}
    ax.set_xticks(range(len(names)), labels, fontsize="small", **slanted)
    ax.set_yticks(range(len(names)), labels, fontsize="small")
    return ax
