"""From the arrays that users give to tensors whose shapes and labels are known to agree."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchmr.data.columns import LABELS, Declared
from torchmr.data.labels import Labels


def is_concrete(tensor: Tensor) -> bool:
    """Whether a tensor's values can be checked, which they cannot under torch.compile or torch.func."""
    return not (torch.compiler.is_compiling() or torch._C._functorch.is_functorch_wrapped_tensor(tensor))


def as_tensor(name: str, value: Any, device: torch.device, *, mask: bool = False) -> Tensor:
    if isinstance(value, int | float) and not mask:  # without NumPy, which torch.compile cannot always trace
        return torch.full((), value, dtype=torch.float64, device=device)
    if isinstance(value, list | tuple) and any(isinstance(item, Tensor) and item.requires_grad for item in value):
        raise ValueError(f"{name} is a list of tensors that record gradients. Join them with torch.stack.")
    if not isinstance(value, Tensor):
        try:
            # Masked arrays and pandas' nullable types say "missing" in their own ways.
            array = value.astype(float).to_numpy() if hasattr(value, "iloc") else value
            array = np.ma.filled(array.astype(float), np.nan) if np.ma.isMaskedArray(array) else array
            narrow = getattr(array, "dtype", None) == np.float32
            value = torch.from_numpy(np.require(array, np.float32 if narrow else np.float64, ["C", "W"]))
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{name} must be a rectangular array of numbers ({error}). For pairs with different numbers "
                "of variants, pad with NaN or use from_frame."
            ) from None
    if value.is_complex():
        raise ValueError(f"{name} must be real, not {value.dtype}.")
    if not mask:
        return value.to(device, None if value.is_floating_point() else torch.float64)
    if value.dtype != torch.bool and is_concrete(value) and not ((value == 0) | (value == 1)).all():
        raise ValueError("mask must be True for the variants to use and False for the others.")
    return value.to(device, torch.bool)


def check_indexes(values: Mapping[str, Any], axes: Mapping[str, tuple[str, ...]]) -> None:
    """Inputs are matched by position, which would mix up variants or traits whose pandas labels differ."""
    seen: dict[str, tuple[str, pd.Index]] = {}
    for name, value in values.items():
        labelled = zip(reversed(axes[name]), reversed(value.axes), strict=False) if hasattr(value, "iloc") else ()
        for axis, index in labelled:
            other, first = seen.setdefault(axis, (name, index))
            if len(index) != len(first) or index.astype(str).equals(first.astype(str)):
                continue
            # Row numbers of two tables may differ, as may column names such as beta_x and se_x.
            named = axis in ("snp", "person") and not any(
                pd.api.types.is_numeric_dtype(each) for each in (index, first)
            )
            if named or set(index) == set(first):
                raise ValueError(
                    f"{name} and {other} have different indexes along {axis}. Align them first, or pass their "
                    ".to_numpy() to match by position."
                )


def measure(columns: Mapping[str, Tensor], declared: Declared) -> tuple[torch.Size, dict[str, int]]:
    """Check that the shapes agree. Returns the batch shape and the length of each named axis."""

    def found() -> str:
        return "The shapes are: " + ", ".join(f"{name} {list(column.shape)}" for name, column in columns.items()) + "."

    batches, axes = {}, {name: declared[name].axes for name in columns}
    lengths: dict[str, int] = {}
    for name, column in columns.items():
        repeats, layout = declared[name].repeats, f"[..., {', '.join(axes[name])}]"
        if column.ndim < len(axes[name]) and not repeats:
            raise ValueError(f"{name} must have the shape {layout}. {found()}")
        for axis, length in zip(reversed(axes[name]), reversed(column.shape), strict=False):
            if not (repeats and length == 1) and lengths.setdefault(axis, length) != length:
                raise ValueError(
                    f"{name} {layout} has {length} along {axis} where the others have {lengths[axis]}. {found()}"
                )
        batches[name] = column.shape[: max(0, column.ndim - len(axes[name]))]
    try:
        shape = _broadcast(*batches.values())
    except ValueError:
        raise ValueError(f"The leading axes do not broadcast. {found()}") from None
    effects = _broadcast((1,), *(batch for name, batch in batches.items() if declared[name].role == "effect"))
    for name, column in columns.items():
        upright = axes[name] == ("snp",) and column.shape[-2:] == (lengths["snp"], 1)
        if upright and effects[-1] != lengths["snp"] > 1:
            raise ValueError(f"{name} is a column, but the variants go along the last axis. {found()}")
    return torch.Size(shape), lengths


def _broadcast(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    # torch's own imports sympy, which takes a third of a second; NumPy's cannot take symbolic sizes.
    return torch.broadcast_shapes(*shapes) if torch.compiler.is_compiling() else np.broadcast_shapes(*shapes)


def fit_labels(name: str, values: Any, own: tuple[int, ...], whole: tuple[int, ...]) -> Labels:
    """Labels for an input of shape `own` within a batch of shape `whole`. A flat list follows that input."""
    labels = Labels.of(values)
    shape = labels.codes.shape
    if len(shape) == 1 and shape[0] == np.prod(own):
        return Labels(labels.codes.reshape(own), labels.names)
    fits = len(shape) <= len(whole) and all(a in (1, b) for a, b in zip(shape[::-1], whole[::-1], strict=False))
    if labels.codes.size == 1 and not LABELS[name].per_variant:
        return Labels(labels.codes.reshape(()), labels.names)
    if not fits:
        raise ValueError(
            f"The {name} names have the shape {list(shape)}, which does not fit {list(whole)}. For a table with a row "
            "for each variant of each pair, use from_frame."
        )
    return labels
