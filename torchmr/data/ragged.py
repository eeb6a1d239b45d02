"""Storage for data from a table: each pair's variants follow one another, without padding."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchmr.data.columns import Declared
from torchmr.data.labels import Labels


@dataclass(frozen=True)
class Rows:
    """How many rows each pair has."""

    sizes: Tensor  # [pair]
    dropped: Tensor  # [pair]; rows of the table that were left out
    reasons: dict[str, int] = field(default_factory=dict)
    starts: Tensor = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "starts", self.sizes.cumsum(0) - self.sizes)

    def places(self, pairs: Tensor, width: int) -> tuple[Tensor, Tensor]:
        """Where the first `width` variants of some pairs are stored, and which of them exist."""
        starts, sizes = (values.to(pairs.device)[pairs, None] for values in (self.starts, self.sizes))
        slots = torch.arange(width, device=pairs.device)
        mask = slots < sizes
        return torch.where(mask, starts + slots, 0), mask


class VariantRows(NamedTuple):
    """Checked, usable rows, pair after pair, from which a batch is built. `numbers` has a table's column names."""

    rows: Rows
    numbers: Mapping[str, np.ndarray]
    labels: Mapping[str, Labels]
    scales: Mapping[str, str | None] = {}  # of the studies whose scale is the same in every pair


class Ragged:
    """Pads a batch's flat columns on demand.

    A column that a user has asked for is kept as it was lent, and read from there, so that edits to it take effect
    and gradients reach it. The others stay flat.
    """

    def __init__(self, rows: Rows, lent: dict[str, Tensor] | None = None) -> None:
        self.rows, self.lent = rows, {} if lent is None else lent
        self.width = int(rows.sizes.max()) if len(rows.sizes) else 0

    def converted(self, convert: Callable[[str, Tensor], Tensor]) -> "Ragged":
        return Ragged(self.rows, {name: convert(name, column) for name, column in self.lent.items()})

    def lend(self, name: str, columns: Mapping[str, Tensor], declared: Declared, device: torch.device) -> Tensor:
        if name in self.lent:
            return self.lent[name]
        pairs = torch.arange(len(self.rows.sizes), device=device)
        column = self.padded({name: columns[name]} if name in columns else {}, declared, pairs, self.width)[name]
        if not torch.compiler.is_compiling():
            self.lent[name] = column
        return column

    def padded(self, columns: Mapping[str, Tensor], declared: Declared, pairs: Tensor, width: int) -> dict[str, Tensor]:
        """The columns of some pairs as [pair, width, ...], with their mask."""
        places, mask = self.rows.places(pairs, width)
        taken = {"mask": self.lent["mask"][pairs, :width] if "mask" in self.lent else mask}
        for name, column in columns.items():
            if "snp" not in declared[name].axes:
                taken[name] = self.lent[name][pairs] if name in self.lent else column.expand(len(pairs), *column.shape)
            elif name in self.lent:
                taken[name] = self.lent[name][pairs, :width]
            else:
                values = column.index_select(0, places.flatten()).unflatten(0, places.shape)
                beyond = ~mask.view(*mask.shape, *[1] * (column.ndim - 1))
                taken[name] = values.masked_fill(beyond, declared[name].padding)
        return taken
