"""What every kind of summary data shares: a batch of ragged problems that broadcast and carry names."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchmr.data.arrays import as_tensor, check_indexes, fit_labels, is_concrete, measure
from torchmr.data.block import Block, size_groups
from torchmr.data.columns import LABELS, SCALES, SNP, VARIANT_LABELS, Declared, table_names
from torchmr.data.correlation import overlap_matrices
from torchmr.data.declarations import INDEPENDENT_R2, Selection
from torchmr.data.labels import Labels
from torchmr.data.ragged import Ragged, Rows, VariantRows
from torchmr.data.shared_ld import SharedLD
from torchmr.data.table import Table, canonical
from torchmr.data.tensor_checks import once_each
from torchmr.data.variant_names import aligned_matrix

CPU = torch.device("cpu")


class Batch:
    """Named tensors whose leading axes broadcast to `batch_shape`, and whose other axes are as `COLUMNS` declares.

    The inputs are kept as given and are cleaned a block at a time, so gradients reach them and a grid is
    never copied out. Data from a table are stored without padding.
    """

    COLUMNS: ClassVar[Declared]
    STATE: ClassVar[tuple[str, ...]] = ("COLUMNS", "batch_shape", "lengths", "labels", "rows", "selection", "shared_ld")
    batch_shape: torch.Size
    labels: dict[str, Labels]  # by their names in `columns.LABELS`
    rows: Rows | None = None
    selection: Selection | None = None
    shared_ld: SharedLD | None = None  # in place of a column `ld`, for the methods that can take it so
    _ragged: Ragged | None = None

    def _store(self, inputs: Mapping[str, Any]) -> None:
        """Check and keep the columns, labels and selection among the inputs, of which None stands for absent."""
        given = {name: inputs[name] for name in self.COLUMNS if inputs.get(name) is not None}
        matrix = given.get("ld")
        by_name = isinstance(matrix, pd.DataFrame) and not pd.api.types.is_numeric_dtype(matrix.columns)
        if isinstance(matrix, pd.DataFrame) and "panel_size" in matrix.attrs:
            given.setdefault("panel_size", matrix.attrs["panel_size"])
        if by_name and inputs.get("snp") is not None:
            del given["ld"]
        elif by_name and not any(isinstance(value, pd.Series) for value in given.values()):  # whose index is checked
            raise ValueError("To match the LD matrix by its labels, give the variants' names as snp=.")
        for name, column in self.COLUMNS.items():
            if column.role in ("effect", "error") and name not in given:
                raise ValueError(f"{name} is required.")
        devices = {value.device for value in given.values() if isinstance(value, Tensor)}
        if len(devices) > 1:
            raise ValueError(f"The inputs are on several devices ({', '.join(sorted(map(str, devices)))}).")
        check_indexes(given, {name: self.COLUMNS[name].axes for name in given})
        device = devices.pop() if devices else CPU
        self._columns = {
            name: as_tensor(name, value, device, mask=self.COLUMNS[name].role == "mask")
            for name, value in given.items()
        }
        self.batch_shape, self.lengths = measure(self._columns, self.COLUMNS)
        self.labels, self.selection = {}, inputs.get("selection")
        for name, label in LABELS.items():
            if inputs.get(name) is None:
                continue
            if label.per_variant:
                own, full = (self.lengths["snp"],), (*self.batch_shape, self.lengths["snp"])
                self.labels[name] = fit_labels(name, inputs[name], own, full)
            else:
                self.labels[name] = fit_labels(name, inputs[name], self._own_shape(label.side), self.batch_shape)
        for name in ("exposure_scale", "outcome_scale"):
            if name in self.labels:
                check_scales(name, self.labels[name].names)
        if isinstance(matrix, pd.DataFrame) and "ld" not in self._columns:
            # A file that was read without its row names has its rows in the columns' order.
            unlabelled = pd.api.types.is_numeric_dtype(matrix.index)
            self._columns["ld"] = self._aligned_ld(matrix.set_axis(matrix.columns) if unlabelled else matrix)
        if "snp" in self.labels and self.batch_shape.numel() and all(map(is_concrete, self._columns.values())):
            mask = once_each(self.labels["snp"], (*self.batch_shape, self.lengths["snp"]), self._aligned())
            if mask is not None:
                self._columns["mask"] = mask.to(self.device)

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

    @property
    def along(self) -> tuple[str, ...]:
        """The names along the study or trait axis, if there is one."""
        return ()

    def residual_df(self, n_snps: Tensor) -> Tensor:
        """The variants that are left to estimate an outcome's spread from, once its slopes are."""
        return n_snps - 1

    @classmethod
    def from_table(cls, table: Table) -> Self:
        raise NotImplementedError

    @classmethod
    def from_rows(cls, rows: VariantRows) -> Self:
        raise NotImplementedError

    def like(self, table: Table) -> Self:
        """Other variants of the same studies, such as a background."""
        return self.from_table(table)

    @classmethod
    def _flat_columns(cls, rows: VariantRows, along: Sequence[str] = ()) -> dict[str, Any]:
        """The declared columns that the rows have, with those of several studies stacked."""
        columns = {}
        for name, column in cls.COLUMNS.items():
            names = [canonical(each) for each in table_names(name, column, tuple(along))]
            if names and all(each in rows.numbers for each in names):
                values = [rows.numbers[each] for each in names]
                columns[name] = as_tensor(name, values[0] if column.axes == SNP else np.stack(values, 1), CPU)
        return columns

    def _divided(self, rows: VariantRows) -> Self:
        """Declare that the variants of this unbatched data are those of several pairs, end to end."""
        self.rows, self._ragged, self.labels = rows.rows, Ragged(rows.rows), dict(rows.labels)
        self.batch_shape, self.lengths["snp"] = rows.rows.sizes.shape, self._ragged.width
        return self

    def _with_estimated_overlap(self, rows: VariantRows) -> Self:
        """With each problem's `noise_corr` from the rows, if they have one and none was given."""
        matrices, known = overlap_matrices(rows, self.sources)
        if self.has("noise_corr") or not known.any():
            return self
        other = self.with_column("noise_corr", matrices).with_column("noise_estimated", known.double())
        other.lengths = self.lengths | {self.COLUMNS["noise_corr"].axes[0]: len(self.sources)}
        return other

    @property
    def device(self) -> torch.device:
        return next(iter(self._columns.values())).device

    @property
    def dtype(self) -> torch.dtype:
        """The type of the estimates: float64 if any effect is, and otherwise float32."""
        wide = any(v.dtype == torch.float64 for k, v in self._columns.items() if self.COLUMNS[k].role == "effect")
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
        return not torch.compiler.is_compiling() and not all(map(is_concrete, self._columns.values()))

    def has(self, name: str) -> bool:
        return name in self._columns or name in self.labels

    def column(self, name: str) -> Tensor | None:
        """An input as a padded tensor. Fits read this very tensor, so it can be edited or record a gradient."""
        if self._ragged is not None and (name in self._columns or name == "mask"):
            return self._ragged.lend(name, self._columns, self.COLUMNS, self.device)
        return self._columns.get(name)

    def __getattr__(self, name: str) -> Any:
        if name in self.COLUMNS:
            return self.column(name)
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.COLUMNS:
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
        if self._ragged is None:
            place = torch.unravel_index(flat, self.batch_shape) if self.batch_shape else (None,)
            columns = {
                name: column.expand((*self.batch_shape, *column.shape[len(self.batch_shape) :]))[place]
                for name, column in self._aligned().items()
            }
        else:
            columns = self._ragged.padded(self._columns, self.COLUMNS, flat, self.lengths["snp"])
        taken._columns = {name: column.reshape((*index.shape, *column.shape[1:])) for name, column in columns.items()}
        taken.labels = {
            name: Labels(labels.codes.reshape((*index.shape, *labels.codes.shape[1:])), labels.names)
            for name, labels in self._labels_at(flat).items()
        }
        taken.batch_shape, taken._ragged = index.shape, None
        if self.rows is not None:
            taken.rows = Rows(self.rows.sizes[flat.cpu()], self.rows.dropped[flat.cpu()])
        return taken

    def without(self, pair: Tensor, slot: Tensor) -> Self:
        """A copy with some variants masked, given by their pair's flat position and their place in it."""
        mask, shape = self.padded().get("mask"), (*self.batch_shape, self.lengths["snp"])
        kept = (
            torch.ones(shape, dtype=torch.bool, device=self.device)
            if mask is None
            else mask.expand(shape).contiguous().clone()
        )
        kept.view(-1, shape[-1])[pair, slot] = False
        return self.with_column("mask", kept)

    def padded(self) -> dict[str, Tensor]:
        """The padded columns."""
        return self._columns if self._ragged is None else self.block().columns

    def _copy(self) -> Self:
        """Without its columns. torch.compile cannot trace copy.copy."""
        other = object.__new__(type(self))
        for key in self.STATE:
            object.__setattr__(other, key, getattr(self, key))
        return other

    def with_column(self, name: str, column: Tensor) -> Self:
        """A padded copy with one column added or replaced."""
        other = self._copy()
        other._columns = self.padded() | {name: column}
        if self._ragged is not None and torch.compiler.is_compiling():  # which cannot trace the padding of names
            other.labels = {key: labels for key, labels in self.labels.items() if key not in VARIANT_LABELS}
        elif self._ragged is not None:
            other.labels = self._labels_at(self._positions())
        return other

    def _converted(self, convert: Callable[[str, Tensor], Tensor]) -> Self:
        other = copy.copy(self)
        other._columns = {name: convert(name, column) for name, column in self._columns.items()}
        other._ragged = None if self._ragged is None else self._ragged.converted(convert)
        return other

    def pin_memory(self) -> Self:
        """For `DataLoader(pin_memory=True)`."""
        return self._converted(lambda _, column: column.contiguous().pin_memory())

    def __getitems__(self, positions: list[int]) -> Self:
        """A `DataLoader` takes a whole batch of rows at once."""
        return self[torch.tensor(positions, device=self.device)]

    def with_ld(self, matrix: pd.DataFrame, panel_size: int | None = None) -> Self:
        """A copy with signed correlations from a matrix labelled by variant, such as `ld_matrix` gives.

        Labels with alleles, such as rs1_A_G, are turned to the variants' effect alleles. `panel_size` is the number of
        people behind the matrix, which that of `ld_matrix` carries itself.
        """
        other = self.with_column("ld", self._aligned_ld(matrix))
        if (panel_size := panel_size or matrix.attrs.get("panel_size")) is not None:
            other._columns["panel_size"] = as_tensor("panel_size", panel_size, self.device)
        return other

    def _aligned_ld(self, matrix: pd.DataFrame) -> Tensor:
        if "snp" not in self.labels:
            raise ValueError(f"An LD matrix needs data with variant names, not this {self!r}.")
        labels = self.labels if self._ragged is None else self._labels_at(self._positions())
        return torch.from_numpy(aligned_matrix(matrix, labels)).to(self.device)

    def sharing_ld(self) -> Self:
        """A copy whose LD is `shared_ld`, with one matrix for the pairs across which it broadcasts."""
        if self.shared_ld is not None:
            return self
        matrices, people = self._aligned()["ld"], self._columns.get("panel_size")
        own = matrices.shape[:-2]
        owner = torch.arange(own.numel(), device=self.device).view(own).expand(self.batch_shape).flatten()
        flat, size = (
            matrices.reshape(own.numel(), *matrices.shape[-2:]),
            None if people is None else float(people.min()),
        )
        return self.with_shared_ld(SharedLD(flat.unbind().__getitem__, owner, None, size))

    def with_shared_ld(self, shared: SharedLD) -> Self:
        other = self.without_columns("ld", "panel_size")
        other.shared_ld = shared
        return other

    def without_columns(self, *names: str) -> Self:
        other = self._copy()
        other._ragged = self._ragged
        other._columns = {name: column for name, column in self._columns.items() if name not in names}
        return other

    def independent(self, kept: Tensor) -> Self:
        """A copy without LD, in which only the `kept` variants are used."""
        other = self.with_column("mask", kept).without_columns("ld", "panel_size")
        other.selection = (
            Selection("given", r2=INDEPENDENT_R2)
            if self.selection is None
            else replace(self.selection, r2=INDEPENDENT_R2, kb=None)
        )
        return other

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Move to a device or convert to a floating type, with the arguments of `Tensor.to`."""
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if not target.is_floating_point():
            raise TypeError("Effects and standard errors need a floating type.")

        def convert(name: str, column: Tensor) -> Tensor:
            if self.COLUMNS[name].role in ("mask", "annotation"):  # float32 could not hold a position
                return column.to(target.device, non_blocking=kwargs.get("non_blocking", False))
            return column.to(*args, **kwargs)

        return self._converted(convert)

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

    def variant_labels(self, name: str, pair: np.ndarray, slot: np.ndarray) -> Labels:
        """The "snp", "chrom" or alleles of some variants, given their pair's flat position and their place in it."""
        labels = self.labels[name]
        if self._ragged is not None:
            return Labels(labels.codes[self._ragged.rows.starts.numpy()[pair] + slot], labels.names)
        place = np.unravel_index(pair, self.batch_shape) if self.batch_shape else ()
        codes = np.broadcast_to(labels.codes, (*self.batch_shape, self.lengths["snp"]))
        return Labels(codes[(*place, slot)], labels.names)

    def _variant_text(self, name: str, pair: np.ndarray, slot: np.ndarray) -> pd.Index:
        labels = self.variant_labels(name, pair, slot)
        return labels.text(labels.codes)

    def variant_frame(self, pair: np.ndarray, slot: np.ndarray, values: Mapping[str, Any]) -> pd.DataFrame:
        """A table of per-variant values, given each row's flat pair position and its place in that pair."""
        columns = {side: self.pair_names(side, pair) for side in ("exposure", "outcome")}
        snp = self._variant_text("snp", pair, slot) if "snp" in self.labels else slot
        return pd.DataFrame({**columns, "snp": snp, **values})

    def to_frame(self) -> pd.DataFrame:
        """The instrument table: a row for each variant that is not masked. Matrices such as `ld` are not in it."""
        columns, shape = self.block().columns, (*self.batch_shape, self.lengths["snp"])
        kept = (
            columns["mask"].cpu().expand(shape)
            if "mask" in columns
            else torch.ones(shape, dtype=torch.bool, device=CPU)
        )
        pair, slot = kept.reshape(self.batch_shape.numel(), shape[-1]).numpy().nonzero()
        values: dict[str, Any] = {
            name: self._variant_text(name, pair, slot) for name in VARIANT_LABELS[1:] if name in self.labels
        }
        for name, column in columns.items():
            if names := table_names(name, self.COLUMNS[name], self.along):
                rows = column.detach().cpu().expand((*shape, *column.shape[len(shape) :]))[kept].double().numpy()
                values |= zip(names, rows.reshape(len(rows), len(names)).T, strict=True)
        if "pos" in values:
            values["pos"] = pd.array(values["pos"].round(), "Int64")
        for side in ("exposure", "outcome"):
            if scale := self.labels.get(f"{side}_scale"):
                values[f"scale_{side}"] = scale.text(scale.flat(self.batch_shape)[pair])
        return self.variant_frame(pair, slot, values)

    def blocks(self, budget: int, least: int, expanded: bool, annotations: Collection[str] = ()) -> Iterator[Block]:
        """Cut into blocks of about `budget` elements, a pair counting as at least `least`.

        `expanded` says that the caller will copy out what is broadcast, so that it counts too.
        """
        power = max(self.COLUMNS[name].axes.count("snp") for name in self._columns)
        if self._ragged is not None and len(self):
            columns = self._among(self._columns, annotations)
            for index, width in size_groups(self._ragged.rows.sizes, budget, least, power):
                index = index.to(self.device)
                yield Block(self._ragged.padded(columns, self.COLUMNS, index, width), self.COLUMNS, index)
            return
        if expanded:
            least = max(least, self.lengths["snp"] ** power)
        yield from self.block(annotations).split(budget, least)

    def block(self, annotations: Collection[str] | None = None) -> Block:
        """Everything as one block, with the named annotations or else all."""
        positions = self._positions()
        if self._ragged is None:
            return Block(self._among(self._aligned(), annotations), self.COLUMNS, positions)
        columns = self._among(self._columns, annotations)
        return Block(
            self._ragged.padded(columns, self.COLUMNS, positions, self.lengths["snp"]), self.COLUMNS, positions
        )

    def _among(self, columns: dict[str, Tensor], annotations: Collection[str] | None) -> dict[str, Tensor]:
        if annotations is None:
            return columns
        return {k: v for k, v in columns.items() if self.COLUMNS[k].role != "annotation" or k in annotations}

    def _positions(self) -> Tensor:
        return torch.arange(self.batch_shape.numel(), device=self.device).view(self.batch_shape)

    def _aligned(self) -> dict[str, Tensor]:
        """Views of the padded columns with every batch axis present and the named axes at full length."""
        views = {}
        for name, column in self._columns.items():
            own = [self.lengths[axis] for axis in self.COLUMNS[name].axes]
            missing = len(self.batch_shape) + len(own) - column.ndim
            views[name] = column[(None,) * missing].expand((*[-1] * len(self.batch_shape), *own))
        return views

    def _labels_at(self, index: Tensor) -> dict[str, Labels]:
        taken, flat = {}, index.cpu().numpy()
        for name, labels in ({side: self.trait_labels(side) for side in ("exposure", "outcome")} | self.labels).items():
            if name not in VARIANT_LABELS:
                taken[name] = Labels(labels.flat(self.batch_shape)[flat], labels.names)
            elif self._ragged is None:
                codes = np.broadcast_to(labels.codes, (1, *self.batch_shape, self.lengths["snp"]))
                taken[name] = Labels(codes[np.unravel_index(flat, codes.shape[:-1])], labels.names)
            else:
                places, mask = self._ragged.rows.places(index.cpu(), self.lengths["snp"])
                taken[name] = Labels(np.where(mask.numpy(), labels.codes[places.numpy()], -1), labels.names)
        return taken


def check_scales(option: str, scales: Collection[Any]) -> None:
    for scale in scales:
        if scale not in (None, *SCALES):
            raise ValueError(f"{option} must be one of {', '.join(map(repr, SCALES))}, not {scale!r}.")
