"""What every kind of summary data shares: a batch of ragged problems that broadcast and carry names."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchmr.data.arrays import as_tensor, check_indexes, eager, fit_labels, measure
from torchmr.data.block import Axes, Block, size_groups
from torchmr.data.labels import Labels
from torchmr.data.table import Table, canonical

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Rows:
    """The layout of data from a table: each pair's variants follow one another, without padding."""

    sizes: Tensor  # [pair]
    dropped: Tensor  # [pair]; rows of the table that were left out
    reasons: dict[str, int] = field(default_factory=dict)
    starts: Tensor = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "starts", self.sizes.cumsum(0) - self.sizes)


class Batch:
    """Named tensors whose leading axes broadcast to `batch_shape`, and whose other axes are in `AXES`.

    The inputs are kept as given and are cleaned a block at a time, so gradients reach them and a grid is
    never copied out. Data from a table stay unpadded until a column is asked for as a tensor.
    """

    AXES: ClassVar[Axes]
    STATE: ClassVar[tuple[str, ...]] = ("AXES", "batch_shape", "lengths", "labels", "rows", "_padded")
    batch_shape: torch.Size
    labels: dict[str, Labels]  # exposure and outcome over the batch; snp over the variants too
    rows: Rows | None = None
    _padded = True

    def _store(self, values: Mapping[str, Any], labels: Mapping[str, Any]) -> None:
        given = {name: value for name, value in values.items() if value is not None}
        for name in values:
            if name.startswith(("beta", "se")) and name not in given:
                raise ValueError(f"{name} is required.")
        devices = {value.device for value in given.values() if isinstance(value, Tensor)}
        if len(devices) > 1:
            raise ValueError(f"The inputs are on several devices ({', '.join(sorted(map(str, devices)))}).")
        check_indexes(given, self.AXES)
        device = devices.pop() if devices else CPU
        self._columns = {name: as_tensor(name, value, device) for name, value in given.items()}
        self.batch_shape, self.lengths = measure(self._columns, self.AXES)
        self.labels = {}
        for name, value in labels.items():
            if value is not None:
                own, last = ((self.lengths["snp"],),) * 2 if name == "snp" else (self._own_shape(name), ())
                self.labels[name] = fit_labels(name, value, own, (*self.batch_shape, *last))

    def _own_shape(self, side: str) -> tuple[int, ...]:
        """The batch axes along which the exposure's, or the outcome's, effects vary."""
        name = "beta_" + side if self.has("beta_" + side) else "beta"
        return tuple(self._aligned()[name].shape[: len(self.batch_shape)])

    def _axis_names(self, axis: str, names: Sequence[str] | None) -> tuple[str, ...]:
        count = self.lengths[axis]
        checked = tuple(map(str, (f"{axis}_{i + 1}" for i in range(count)) if names is None else names))
        if len(checked) != count or len(set(checked)) != count:
            raise ValueError(
                f"The last axis has length {count}, and needs as many distinct names, not {list(checked)}."
            )
        return checked

    @property
    def sources(self) -> tuple[str, ...]:
        """The names of the studies behind the effect columns, in order."""
        return ("exposure", "outcome")

    @classmethod
    def from_table(cls, table: Table) -> Self:
        raise NotImplementedError

    def like(self, table: Table) -> Self:
        """Other variants of the same studies, such as a background."""
        return self.from_table(table)

    def with_rows(self, rows: Rows, labels: Mapping[str, Labels]) -> Self:
        """Declare that the variants of this unbatched data are those of several pairs, end to end."""
        self.rows, self._padded, self.labels = rows, False, dict(labels)
        self.batch_shape = rows.sizes.shape
        self.lengths["snp"] = int(rows.sizes.max()) if len(rows.sizes) else 0
        return self

    @property
    def device(self) -> torch.device:
        return next(iter(self._columns.values())).device

    @property
    def dtype(self) -> torch.dtype:
        """The type of the estimates: float64 if any effect is, and otherwise float32."""
        wide = any(v.dtype == torch.float64 for k, v in self._columns.items() if k.startswith("beta"))
        return torch.float64 if wide else torch.float32

    @property
    def n_variants(self) -> int:
        """How many variants all the pairs have together, before those that cannot be used are left out."""
        if self.rows is not None:
            return int(self.rows.sizes.sum())
        return self.batch_shape.numel() * self.lengths["snp"]

    @property
    def size(self) -> int:
        """The elements of the largest column, were it padded and copied out."""
        return self.batch_shape.numel() * self.lengths["snp"] ** (2 if "ld" in self._columns else 1)

    @property
    def transformed(self) -> bool:
        """Whether the data are inside a torch.func transform."""
        return not torch.compiler.is_compiling() and not all(map(eager, self._columns.values()))

    def has(self, name: str) -> bool:
        return name in self._columns

    def column(self, name: str) -> Tensor | None:
        """An input as a padded tensor. It is the stored one, so it can be asked to record a gradient."""
        if not self._padded:
            everything = torch.arange(len(self), device=self.device)
            self._columns, self.labels = (self._pad(everything, self.lengths["snp"]), self._labels_at(everything))
            self._padded = True
        return self._columns.get(name)

    def __getattr__(self, name: str) -> Any:
        if name in self.AXES:
            return self.column(name)
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.AXES:
            raise AttributeError(f"{name} cannot be replaced. Make a new {type(self).__name__}, or edit it in place.")
        super().__setattr__(name, value)

    def __len__(self) -> int:
        if not self.batch_shape:
            raise TypeError(f"This {type(self).__name__} holds one problem and has no batch axis.")
        return self.batch_shape[0]

    def __getitem__(self, key: Any) -> Self:
        """Index the batch axes, as a tensor of the batch's shape would be."""
        if isinstance(key, str):
            raise TypeError(f"{type(self).__name__} is indexed by position. To choose by name, filter the table first.")
        index = self._positions()[key.to_numpy() if hasattr(key, "iloc") else key]
        taken, flat = copy.copy(self), index.flatten()
        if self._padded:
            place = torch.unravel_index(flat, self.batch_shape) if self.batch_shape else (None,)
            columns = {
                name: column.expand((*self.batch_shape, *column.shape[len(self.batch_shape) :]))[place]
                for name, column in self._aligned().items()
            }
        else:
            columns = self._pad(flat, self.lengths["snp"])
        taken._columns = {name: column.reshape((*index.shape, *column.shape[1:])) for name, column in columns.items()}
        taken.labels = {
            name: Labels(labels.codes.reshape((*index.shape, *labels.codes.shape[1:])), labels.names)
            for name, labels in self._labels_at(flat).items()
        }
        taken.batch_shape, taken._padded = index.shape, True
        if self.rows is not None:
            taken.rows = Rows(self.rows.sizes[flat.cpu()], self.rows.dropped[flat.cpu()])
        return taken

    def without(self, pair: Tensor, slot: Tensor) -> Self:
        """A copy with some variants masked, given by their pair's flat position and their place in it."""
        mask, shape = self.column("mask"), (*self.batch_shape, self.lengths["snp"])
        kept = (
            torch.ones(shape, dtype=torch.bool, device=self.device)
            if mask is None
            else mask.expand(shape).contiguous().clone()
        )
        kept.view(-1, shape[-1])[pair, slot] = False
        return self.with_column("mask", kept)

    def padded(self) -> dict[str, Tensor]:
        """The padded columns."""
        if not torch.compiler.is_compiling():
            self.column("mask")
        return self._columns if self._padded else self._pad(self._positions(), self.lengths["snp"])

    def with_column(self, name: str, column: Tensor) -> Self:
        other, columns = object.__new__(type(self)), self.padded()
        for key in self.STATE:  # since torch.compile cannot trace copy.copy
            object.__setattr__(other, key, getattr(self, key))
        other._columns = columns | {name: column}
        if not self._padded:  # under torch.compile, which cannot trace the padding of the variants' names
            other.labels, other._padded = {side: self.labels[side] for side in ("exposure", "outcome")}, True
        return other

    def pin_memory(self) -> Self:
        """For `DataLoader(pin_memory=True)`."""
        pinned = copy.copy(self)
        pinned._columns = {name: column.contiguous().pin_memory() for name, column in self._columns.items()}
        return pinned

    def __getitems__(self, positions: list[int]) -> Self:
        """A `DataLoader` takes a whole batch of rows at once."""
        return self[torch.tensor(positions, device=self.device)]

    def with_ld(self, matrix: pd.DataFrame) -> Self:
        """A copy with signed correlations from a matrix labelled by variant, such as `ld_matrix` gives."""
        if "ld" not in self.AXES or "snp" not in self.labels:
            raise ValueError(f"An LD matrix needs Pairs or GroupedPairs with variant names, not this {self!r}.")
        self.column("mask")
        codes, names = self.labels["snp"].codes, self.labels["snp"].names.map(canonical)
        rows, columns = (axis.map(canonical).get_indexer(names)[codes] for axis in matrix.axes)
        absent = ((rows < 0) | (columns < 0)) & (codes >= 0)
        if absent.any():
            raise ValueError(f"The LD matrix has no variant {self.labels['snp'].names[codes[absent][0]]}.")
        values = matrix.to_numpy(float)[rows[..., None], columns[..., None, :]]
        return self.with_column("ld", torch.from_numpy(values).to(self.device))

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Move to a device or convert to a floating type, with the arguments of `Tensor.to`."""
        moved = copy.copy(self)
        moved._columns = {name: column.to(*args, **kwargs) for name, column in self._columns.items()}
        if not all(column.is_floating_point() for name, column in moved._columns.items() if name != "mask"):
            raise TypeError("Effects and standard errors need a floating type.")
        if "mask" in moved._columns:
            moved._columns["mask"] = moved._columns["mask"].bool()
        return moved

    def __repr__(self) -> str:
        lengths = ", ".join(f"{axis}={length}" for axis, length in self.lengths.items())
        return f"{type(self).__name__}(batch={list(self.batch_shape)}, {lengths}, {self.dtype}, {self.device})"

    def trait_labels(self, side: str) -> Labels:
        """The exposures' or outcomes' names. Without names, they are numbered by place in their own input."""
        if side in self.labels:
            return self.labels[side]
        if not self.batch_shape:
            return Labels.of(side)
        shape = self._own_shape(side)
        if side == "outcome":  # pairs that differ only in their mask or errors still need names of their own
            axes = zip(shape, self._own_shape("exposure"), self.batch_shape, strict=True)
            shape = tuple(whole if exposure == 1 else own for own, exposure, whole in axes)
        return Labels.numbered(shape)

    def is_named(self, side: str) -> bool:
        """Whether the user named the exposures or outcomes, which otherwise have numbers or a stand-in."""
        names = self.trait_labels(side).names
        return not isinstance(names, pd.RangeIndex) and list(names[:2]) != [side]

    def pair_names(self, side: str, pairs: np.ndarray | None = None) -> pd.Index:
        """The exposure's or outcome's name for every pair, or for those at some flat positions."""
        labels = self.trait_labels(side)
        codes = labels.flat(self.batch_shape)
        return labels.text(codes if pairs is None else codes[pairs])

    def problem_names(self, pairs: np.ndarray | None = None) -> pd.Index:
        """One name for each problem, for tables whose rows have their own exposure and outcome."""
        first, second = self.pair_names("exposure", pairs), self.pair_names("outcome", pairs)
        named = self.is_named("exposure"), self.is_named("outcome")
        return first.astype(str) + " -> " + second.astype(str) if all(named) else second if named[1] else first

    def _snp_names(self, pair: np.ndarray, slot: np.ndarray) -> Any:
        if "snp" not in self.labels:
            return slot
        labels = self.labels["snp"]
        if self.rows is not None and not self._padded:
            return labels.text(labels.codes[self.rows.starts.numpy()[pair] + slot])
        place = np.unravel_index(pair, self.batch_shape) if self.batch_shape else ()
        return labels.text(np.broadcast_to(labels.codes, (*self.batch_shape, self.lengths["snp"]))[(*place, slot)])

    def variant_frame(self, pair: np.ndarray, slot: np.ndarray, values: Mapping[str, Any]) -> pd.DataFrame:
        """A table of per-variant values, given each row's flat pair position and its place in that pair."""
        columns = {side: self.pair_names(side, pair) for side in ("exposure", "outcome")}
        return pd.DataFrame({**columns, "snp": self._snp_names(pair, slot), **values})

    def to_frame(self) -> pd.DataFrame:
        """The instrument table: a row for each variant that is not masked. Matrices such as `ld` are not in it."""
        mask = self.column("mask")
        shape = (*self.batch_shape, self.lengths["snp"])
        kept = torch.ones(shape, dtype=torch.bool, device=CPU) if mask is None else mask.cpu().expand(shape)
        values: dict[str, np.ndarray] = {}
        for name, column in self._aligned().items():
            if name != "mask" and self.AXES[name].count("snp") == 1:
                rows = column.detach().cpu().expand((*shape, *column.shape[len(shape) :]))[kept]
                values |= self._table_columns(name, rows.double().numpy())
        pair, slot = kept.reshape(self.batch_shape.numel(), shape[-1]).numpy().nonzero()
        return self.variant_frame(pair, slot, values)

    def _table_columns(self, name: str, rows: np.ndarray) -> dict[str, np.ndarray]:
        return {name: rows}

    def blocks(self, budget: int, least: int, expanded: bool) -> Iterator[Block]:
        """Cut into blocks of about `budget` elements, a pair counting as at least `least`.

        `expanded` says that the caller will copy out what is broadcast, so that it counts too.
        """
        power = max(self.AXES[name].count("snp") for name in self._columns)
        if self.rows is not None and not self._padded and len(self):
            for index, width in size_groups(self.rows.sizes, budget, least, power):
                index = index.to(self.device)
                yield Block(self._pad(index, width), self.AXES, index)
            return
        if expanded:
            least = max(least, self.lengths["snp"] ** power)
        yield from self.block().split(budget, least)

    def block(self) -> Block:
        """Everything as one block."""
        positions = self._positions()
        return Block(
            self._aligned() if self._padded else self._pad(positions, self.lengths["snp"]), self.AXES, positions
        )

    def _positions(self) -> Tensor:
        return torch.arange(self.batch_shape.numel(), device=self.device).view(self.batch_shape)

    def _aligned(self) -> dict[str, Tensor]:
        """Views of the padded columns with every batch axis present and the named axes at full length."""
        views = {}
        for name, column in self._columns.items():
            own = [self.lengths[axis] for axis in self.AXES[name]]
            missing = len(self.batch_shape) + len(own) - column.ndim
            views[name] = column[(None,) * missing].expand((*[-1] * len(self.batch_shape), *own))
        return views

    def _places(self, index: Tensor, width: int) -> tuple[Tensor, Tensor]:
        """Where the first `width` variants of some unpadded pairs are stored, and which of them exist."""
        assert self.rows is not None
        starts, sizes = (values.to(index.device)[index, None] for values in (self.rows.starts, self.rows.sizes))
        slots = torch.arange(width, device=index.device)
        mask = slots < sizes
        return (starts + slots) * mask, mask

    def _pad(self, index: Tensor, width: int) -> dict[str, Tensor]:
        places, mask = self._places(index, width)
        columns = {"mask": mask}
        for name, column in self._columns.items():
            if "snp" in self.AXES[name]:
                taken = column.index_select(0, places.flatten()).unflatten(0, places.shape)
                columns[name] = taken.masked_fill(~mask.view(*mask.shape, *[1] * (column.ndim - 1)), math.nan)
            else:
                columns[name] = column.expand(len(index), *column.shape)
        return columns

    def _labels_at(self, index: Tensor) -> dict[str, Labels]:
        taken, flat = {}, index.cpu().numpy()
        for name, labels in ({side: self.trait_labels(side) for side in ("exposure", "outcome")} | self.labels).items():
            if name != "snp":
                taken[name] = Labels(labels.flat(self.batch_shape)[flat], labels.names)
            elif self._padded:
                codes = np.broadcast_to(labels.codes, (1, *self.batch_shape, self.lengths["snp"]))
                taken[name] = Labels(codes[np.unravel_index(flat, codes.shape[:-1])], labels.names)
            else:
                places, mask = self._places(index.cpu(), self.lengths["snp"])
                taken[name] = Labels(np.where(mask.numpy(), labels.codes[places.numpy()], -1), labels.names)
        return taken
