"""Pictures as data inside the page."""

import base64
import io
from collections.abc import Callable
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from torchmr.plot.style import figures_from


def picture(draw: Callable[..., Axes], source: Any, caption: str) -> dict[str, str]:
    # Without pyplot, so that no window opens and nothing is left in a notebook.
    with figures_from(Figure):
        figure = draw(source).figure
    assert isinstance(figure, Figure)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130)
    return {"data": base64.b64encode(image.getvalue()).decode(), "caption": caption}
