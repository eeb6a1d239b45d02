"""Functions that torch.compile calls as they are, while it fuses the work on either side."""

from collections.abc import Callable
from typing import Any

import torch

LIBRARY = torch.library.Library("torchmr", "DEF")


def operator(schema: str, function: Callable[..., Any], empty_output: Callable[..., Any]) -> Any:
    """Register a function without a gradient. `empty_output` takes the same arguments and gives only the shape."""
    name = LIBRARY.define(schema)
    LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    LIBRARY.impl(name, empty_output, "Meta")
    return getattr(torch.ops.torchmr, name).default
