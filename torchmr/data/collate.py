"""Join problems with different numbers of variants into one batch, for a `DataLoader`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchmr.data.batch import Batch
from torchmr.data.columns import VARIANT_LABELS
from torchmr.data.grouped import GroupedPairs
from torchmr.data.labels import Labels
from torchmr.data.traits import Traits


def collate(items: Any) -> Any:
    """A `collate_fn` for single `Pairs`, `GroupedPairs` or `Traits`, alone or in tuples or dicts.

    Variants are padded to the longest and masked. Tensors beside them, such as annotations [snp, feature], are
    padded with 0 along their first axis.
    """
    if isinstance(items, Batch):  # a batch that served as the data set
        return items
    first = items[0]
    if isinstance(first, Batch):
        return _joined(items)
    if isinstance(first, Tensor | np.ndarray) and first.ndim:
        return torch.nn.utils.rnn.pad_sequence([torch.as_tensor(item) for item in items], batch_first=True)
    if isinstance(first, Mapping):
        return {key: collate([item[key] for item in items]) for key in first}
    if isinstance(first, tuple | list):
        parts = [collate(part) for part in zip(*items, strict=True)]
        return first._make(parts) if hasattr(first, "_make") else tuple(parts)
    return torch.utils.data.default_collate(list(items))


def _joined(items: Sequence[Batch]) -> Batch:
    first, width, own = items[0], max(item.lengths["snp"] for item in items), [item.block().columns for item in items]
    for item, columns in zip(items, own, strict=True):
        if item.batch_shape.numel() != 1:
            raise ValueError(f"Each item must hold one problem, not {item!r}.")
        same = type(item) is type(first) and {*columns, "mask"} == {*own[0], "mask"}
        if not same or (item.sources, getattr(item, "stages", None)) != (first.sources, getattr(first, "stages", None)):
            raise ValueError(f"The items must have the same studies and inputs, unlike {first!r} and {item!r}.")
        columns.setdefault("mask", torch.ones(item.lengths["snp"], dtype=torch.bool, device=item.device))

    def padded(name: str, column: Tensor) -> Tensor:
        axes = first.COLUMNS[name].axes
        column = column.reshape(column.shape[column.ndim - len(axes) :])
        sizes: list[int] = []
        for axis, length in zip(axes[::-1], column.shape[::-1], strict=True):
            sizes += [0, width - length if axis == "snp" else 0]
        return pad(column, sizes, value=first.COLUMNS[name].padding)

    inputs: dict[str, Any] = {name: torch.stack([padded(name, columns[name]) for columns in own]) for name in own[0]}
    for side in ("exposure", "outcome"):
        if all(item.is_named(side) for item in items):
            inputs[side] = [item.pair_names(side)[0] for item in items]
    for name in VARIANT_LABELS:
        if all(name in item.labels for item in items):
            names = (item.labels[name].text(item.labels[name].codes.ravel()).tolist() for item in items)
            inputs[name] = [each + [None] * (width - len(each)) for each in names]
    if all(item.selection == first.selection for item in items):
        inputs["selection"] = first.selection
    if isinstance(first, Traits):
        inputs |= {"names": first.names, "stages": first.stages, "scales": first.scales}
    if isinstance(first, GroupedPairs):
        inputs["studies"] = first.studies
    joined = type(first)(**inputs)
    for name in ("exposure_scale", "outcome_scale"):
        if all(name in item.labels for item in items):
            scales = [item.labels[name].text(item.labels[name].codes.ravel())[0] for item in items]
            joined.labels[name] = Labels.of(scales)
    return joined
