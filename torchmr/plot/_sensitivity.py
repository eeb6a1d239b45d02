"""How an estimate depends on what is assumed of invalid instruments."""

from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes

from torchmr.analysis.sensitivity.analysis import Sensitivity
from torchmr.data.result import Result
from torchmr.plot import style
from torchmr.plot.view import Pair, View


@torch.no_grad()
def sensitivity(
    result: Sensitivity | Result,
    *,
    confounder_exposure: float = 0.5,
    confounder_outcome: float = 0.5,
    direct: Any = None,
    confounder: Any = None,
    pair: Pair = None,
    ax: Axes | None = None,
) -> Axes:
    """Contours of the corrected estimate, with the tipping lines where it, and its interval, reach 0.

    `direct` and `confounder` are the values to cover; by default, to twice their tipping points.
    """
    analysis = result if isinstance(result, Sensitivity) else Sensitivity(result)
    fitted, count = analysis.result, analysis.batch_shape.numel()
    place = View.of(fitted, pair).place if fitted is not None else 0 if count == 1 else pair
    if not isinstance(place, int):
        raise ValueError(f"There are {count:,} estimates. Choose one with pair=POSITION.")

    def own(values: torch.Tensor) -> np.ndarray:
        return values.reshape(*values.shape[: values.ndim - len(analysis.batch_shape)], -1)[..., place].cpu().numpy()

    tipping = analysis.tipping_direct(), analysis.tipping_confounder(confounder_exposure, confounder_outcome)
    reach = [float(np.nan_to_num(own(each.estimate))) for each in tipping]
    if not reach[0] and direct is None:
        raise ValueError("There is no estimate or tipping point to draw around. Give direct= and confounder=.")
    x, y = (
        np.linspace(min(values), max(values), 81)
        for given, end in zip((direct, confounder), (reach[0], reach[1] or reach[0] or 1), strict=True)
        for values in [[-0.5 * end, 2 * end] if given is None else given]
    )
    batch = (..., *[None] * len(analysis.batch_shape))
    corrected = analysis(x[None][batch], y[:, None][batch], confounder_exposure, confounder_outcome)
    estimate, low, high = map(own, corrected[1:4])
    effects = f"(which acts on the exposure by {confounder_exposure:g}, the outcome by {confounder_outcome:g})"
    names = "Instruments' direct effect on the outcome", f"Their effect on a confounder\n{effects}"
    ax = style.axes(ax, "Corrected estimate", *names, (6.4, 5.6))
    ax.yaxis.label.set_fontsize("small")
    lines = ax.contour(x, y, estimate, 9, colors=style.GREY, linewidths=0.6, negative_linestyles="solid")
    ax.clabel(lines, [level for level in lines.levels if abs(level) > 1e-12], fontsize="small")
    if np.isfinite(low).any():
        ax.contourf(x, y, np.maximum(low, -high), [-np.inf, 0], colors=[style.COLOURS[0]], alpha=0.14)
        ax.fill([], [], color=style.COLOURS[0], alpha=0.14, label="the interval holds 0")
    ax.contour(x, y, estimate, [0], colors=[style.COLOURS[1]], linewidths=2.2)
    ax.plot([], [], color=style.COLOURS[1], linewidth=2.2, label="tipping line: 0")
    ax.plot(0, 0, "*", color="black", markersize=11, label=f"as observed: {float(own(analysis().estimate)):.3g}")
    ax.locator_params(nbins=6)
    style.legend(ax, 3)
    return ax
