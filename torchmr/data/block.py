"""A part of a batch that fits in memory, in the form that methods compute on."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torchmr.data.columns import PER_PAIR, PER_VARIANT, Declared

# Beyond these sizes a value cannot be a GWAS result, and products of squares would overflow.
LARGEST, SMALLEST_SE = 1e50, 1e-50
# Padding that costs less than another round of solver steps would.
FREE_WIDTH = 32
RIDGE = 0.23  # of what chance could do to a panel's LD, which keeps a test's level; see docs/instruments.md


def usable(beta: Any, se: Any) -> Any:
    """Whether an effect is present and has a positive standard error."""
    return (abs(beta) < LARGEST) & (se > SMALLEST_SE) & (se < LARGEST)


def dot(a: Tensor, b: Tensor) -> Tensor:
    """Σ a·b over variants. Across a grid this is a matrix product, and neither side is copied out."""
    # A GPU is slow at a batch of one-row products, and a CPU at a product that is written out before its sum.
    if a.shape == b.shape and (a.is_cuda or a.numel() < 20_000):
        return torch.linalg.vecdot(a, b)
    return torch.einsum("...j,...j->...", a, b)


def size_groups(sizes: Tensor, budget: int, least: int = 1, power: int = 1) -> Iterator[tuple[Tensor, int]]:
    """Group rows of similar size, so that padding is small. Yields each group's rows and its width.

    A row counts as `width ** power` elements, and at least `least`, against the `budget`.
    """
    ordered, order = sizes.cpu().neg().sort(stable=True)
    first = 0
    while first < len(order):
        width = -int(ordered[first])
        narrowest = width * 2 // 3 if width > FREE_WIDTH else 0
        similar = int(torch.searchsorted(ordered, -narrowest, right=True)) - first
        pieces = math.ceil(similar / max(1, budget // max(width**power, least, 1)))
        rows = order[first : first + math.ceil(similar / pieces)]
        yield rows.to(sizes.device), width
        first += len(rows)


@dataclass(frozen=True)
class Block:
    """Columns that broadcast against `index`, each followed by its own axes.

    A *clean* block is float64, and each `beta*` column has a `used*` twin. Where that is False the effect is
    0 and its standard error 1, so nothing needs masking before a division. A *packed* block is also flat,
    [pair, snp], with each pair's `n_snps` usable variants first and `mask` marking them.
    """

    columns: dict[str, Tensor]
    declared: Declared
    index: Tensor  # each pair's flat position in the whole batch

    def __getitem__(self, name: str) -> Tensor:
        return self.columns[name]

    def __contains__(self, name: str) -> bool:
        return name in self.columns

    @property
    def effects(self) -> list[str]:
        """The suffixes of the effect columns, such as "_exposure"."""
        return [self.declared[name].side for name in self.columns if self.declared[name].role == "effect"]

    @property
    def power(self) -> int:
        """2 if memory grows with the square of the variants, as with an LD matrix."""
        return max(self.declared[name].axes.count("snp") for name in self.columns)

    def split(self, budget: int, least: int) -> Iterator["Block"]:
        """Cut along the batch axes until no column exceeds the budget. A pair counts as `least` elements."""
        largest = max(self.columns.values(), key=lambda column: column.numel())
        size, shape = largest.numel(), largest.shape[: self.index.ndim]
        if self.index.numel() * least > size or shape.numel() == 1:
            size, shape = self.index.numel() * least, self.index.shape
        if size <= budget or shape.numel() <= 1:
            yield self
            return
        axis = next(axis for axis, length in enumerate(shape) if length > 1)
        length = math.ceil(shape[axis] / math.ceil(size / budget))
        # split, not slicing: each slice's backward pass would fill a tensor the size of the whole.
        pieces = {k: v.split(length, axis) for k, v in self.columns.items() if v.shape[axis] > 1}
        for i, index in enumerate(self.index.split(length, axis)):
            columns = self.columns | {name: parts[i] for name, parts in pieces.items()}
            yield from Block(columns, self.declared, index).split(budget, least)

    def clean(self, device: torch.device) -> "Block":
        """Move to the device, blank what cannot be used, and count what is left (`n_snps`) and lost."""
        columns = {
            name: column.to(device, torch.float64 if column.is_floating_point() else None)
            for name, column in self.columns.items()
        }
        declared, mask = dict(self.declared), columns.pop("mask", None)
        used = {}
        for side in self.effects:
            flags = usable(columns["beta" + side], columns["se" + side])
            used[side] = flags.all(-1) if len(declared["beta" + side].axes) > 1 else flags
        if mask is not None:
            # The mask joins the side that it enlarges least, which keeps a grid a grid.
            first, last = self.effects[0], self.effects[-1]
            growth = [sum([a < b for a, b in zip(used[s].shape, mask.shape, strict=True)]) for s in (first, last)]
            side = last if growth[1] < growth[0] else first
            used[side] = used[side] & mask
        for side, flags in used.items():
            spread = flags[..., None] if len(declared["beta" + side].axes) > 1 else flags
            for name in ("beta" + side, "se" + side):
                columns[name] = torch.where(spread, columns[name], declared[name].fill)
            columns["used" + side], declared["used" + side] = flags.double(), PER_VARIANT
        if (people := columns.pop("panel_size", None)) is not None and "ld" in columns:
            both, outcome = functools.reduce(torch.logical_and, used.values()), "se" + self.effects[-1]
            columns["ld"], wider = _with_ridge(columns["ld"], people, both)
            columns[outcome] = columns[outcome] * (wider[..., None] if len(declared[outcome].axes) > 1 else wider)
        if "rho" in columns:
            rho = columns["rho"]
            error = 0 * rho.detach() + (columns["rho_se"].nan_to_num(0.0) if "rho_se" in columns else 0)
            columns |= {"rho": rho.nan_to_num(0.0), "rho_se": error}
        one, *others = (columns["used" + side] for side in used)
        n = (dot(one, *others) if others else one.sum(-1)).long().expand(self.index.shape)
        columns |= {"n_snps": n, "n_dropped": (one.shape[-1] if mask is None else mask.sum(-1)) - n}
        return Block(columns, declared | {"n_snps": PER_PAIR, "n_dropped": PER_PAIR}, self.index.to(device))

    def flatten(self) -> "Block":
        """A clean block as [pair, ...], with one `mask`."""
        columns = {}
        for name, column in self.columns.items():
            own = column.shape[self.index.ndim :]
            columns[name] = column.expand((*self.index.shape, *own)).reshape((self.index.numel(), *own))
        used = [columns.pop("used" + side) != 0 for side in self.effects]
        columns["mask"] = used[0] & used[-1]
        return Block(columns, self.declared, self.index.flatten())

    def pair(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """x, sx, y and sy."""
        return self["beta_exposure"], self["se_exposure"], self["beta_outcome"], self["se_outcome"]

    def used(self) -> Tensor:
        """Whether each variant of a clean block is used, flat or not."""
        return self["mask"] if "mask" in self else self["used_exposure"] * self["used_outcome"] != 0

    def mean(self, values: Tensor) -> Tensor:
        """Over each pair's used variants; 0 for a pair without any."""
        return torch.where(self.used(), values, 0.0).sum(-1) / self["n_snps"].clamp(min=1)

    def counts(self) -> Tensor:
        """How often each variant of a flat block counts: 0 for padding, and otherwise 1 but for `influence`."""
        return self["mask"] * self["count"] if "count" in self else self["mask"].double()

    def sized(self) -> Tensor:
        """Whether each pair of a flat block has usable values in the sample sizes it was given."""
        sizes = torch.stack([self[name] for name in ("n_exposure", "n_outcome") if name in self])
        return (((sizes > 3) & sizes.isfinite()) | ~self["mask"]).all(2).all(0)

    def stacked(self, kind: str) -> Tensor:
        """A flat block's "beta" or "se" of every study, as [pair, source, snp]."""
        return torch.cat([torch.atleast_3d(self[kind + side]).mT for side in self.effects], 1)

    def select(self, rows: Tensor | slice) -> "Block":
        """Some pairs of a flat block."""
        return Block({name: column[rows] for name, column in self.columns.items()}, self.declared, self.index[rows])

    def pack(self, width: int) -> "Block":
        """Move a flat block's usable variants to the first `width` places. `slot` says where they were."""
        slots = self["mask"].logical_not().argsort(dim=1, stable=True)[:, :width]
        slots = torch.nn.functional.pad(slots, (0, width - slots.shape[1]))
        mask = torch.arange(width, device=slots.device) < self["n_snps"][:, None]
        columns = {"mask": mask, "slot": slots}
        for name, column in self.columns.items():
            if name == "mask":
                continue
            for axis, label in enumerate(self.declared[name].axes, start=1):
                if label == "snp":
                    shape = [len(slots), *[1] * (column.ndim - 1)]
                    shape[axis] = width
                    taken = (
                        column.take_along_dim(slots.view(shape), axis) if column.shape[axis] else column.sum(axis, True)
                    )
                    column = torch.where(mask.view(shape), taken, self.declared[name].fill)
            columns[name] = column
        if "ld" in columns:
            columns["ld"] = columns["ld"] + torch.diag_embed(~mask)
        return replace(self, columns=columns, declared={**self.declared, "slot": PER_VARIANT})


def _with_ridge(ld: Tensor, people: Tensor, used: Tensor) -> tuple[Tensor, Tensor]:
    """R + λI, as correlations and a factor for the standard errors. A panel's errors would pass for information in R⁻¹.

    For a share q of variants to people on a chromosome, chance moves R's eigenvalues by up to 2√q + q.
    """
    share = (((ld != 0) & used[..., None, :]).sum(-1) - 1).clamp(min=0) / people[..., None]
    wider = torch.where(used, 1 + RIDGE * (2 * share.sqrt() + share), 1.0).sqrt()
    diagonal = torch.eye(ld.shape[-1], dtype=torch.bool, device=ld.device)
    return torch.where(diagonal, ld, ld / wider[..., None] / wider[..., None, :]), wider
