"""The pairs of a block that share their variants and their LD, so that what depends on those alone is done once."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchmr.data.block import Block
from torchmr.data.status import Status, flag
from torchmr.engine.fitter import Job
from torchmr.engine.ld import ROUNDING
from torchmr.engine.misfit import adjusted_z, misfit
from torchmr.engine.terms import Columns, no_answer
from torchmr.inference.ordering import sort_rows

SIDES = ("exposure", "outcome")
MOST_REVERSED = 10  # variants; with more, it is the matrix that is wrong


def median_size(block: Block, side: str) -> Tensor:
    """Each pair's median sample size in one study of a clean block, or NaN."""
    if f"n_{side}" not in block or not block[f"n_{side}"].shape[-1]:
        return torch.full_like(block["n_snps"], math.nan, dtype=torch.float64)
    sizes = block[f"n_{side}"].detach()
    if sizes.stride(-1) == 0:  # one for all of its variants
        return sizes[..., 0].expand(block.index.shape)
    ordered = sort_rows(torch.where(block.used() & (sizes > 0), sizes, math.inf))
    count = ordered.isfinite().sum(-1, keepdim=True)
    middle = ordered.gather(
        -1, torch.cat([(count - 1).clamp(min=0) // 2, (count // 2).clamp(max=ordered.shape[-1] - 1)], -1)
    )
    return middle.mean(-1).masked_fill(count[..., 0] == 0, math.nan)


def distinct_rows(values: Tensor) -> tuple[Tensor, Tensor]:
    """The first of each set of equal rows, and each row's set."""
    numbers: dict[bytes, int] = {}
    sets = np.array(
        [numbers.setdefault(row.tobytes(), len(numbers)) for row in values.detach().cpu().numpy()], dtype=np.int64
    )
    return tuple(torch.from_numpy(each).to(values.device) for each in (np.unique(sets, return_index=True)[1], sets))  # type: ignore[return-value]


class Region(NamedTuple):
    """Some pairs of a packed block, with the variants that they all use."""

    block: Block
    rows: Tensor
    columns: Tensor  # the variants' places in the block
    whole: Tensor  # a matrix, and the variants' rows in it
    places: Tensor
    sizes: Tensor  # [side, pair]

    @property
    def ld(self) -> Tensor:
        return self.whole.index_select(0, self.places).index_select(1, self.places).to(self.sizes)

    def column(self, name: str) -> Tensor:
        return self.block[name].index_select(0, self.rows).index_select(1, self.columns)

    def pair(self) -> tuple[Tensor, ...]:
        return tuple(self.column(f"{kind}_{side}") for side in SIDES for kind in ("beta", "se"))

    def z(self) -> Tensor:
        """Both traits' adjusted z-scores: the exposures' rows, and then the outcomes'."""
        x, sx, y, sy = self.pair()
        return adjusted_z(torch.cat([x / sx, y / sy]), self.sizes.flatten())

    def with_pairs(self, chosen: Tensor) -> "Region":
        return self._replace(rows=self.rows[chosen], sizes=self.sizes[:, chosen])

    def with_variants(self, chosen: Tensor) -> "Region":
        return self._replace(columns=self.columns[chosen], places=self.places[chosen.to(self.places.device)])


def regions(block: Block, job: Job) -> Iterator[Region]:
    shared, mask = job.data.shared_ld, block["mask"]
    assert shared is not None
    pairs, slots = block.index.to(shared.owner.device), block["slot"].to(shared.owner.device)
    places = slots if shared.places is None else shared.places[pairs[:, None], slots]
    places = places.masked_fill(~mask.to(places.device), -1)
    first, sets = distinct_rows(torch.cat([shared.owner[pairs, None], places], 1))
    sizes = torch.stack([median_size(block, side) for side in SIDES])
    for number in shared.owner[pairs[first]].argsort(stable=True).tolist():  # so that a matrix is made once
        row = int(first[number])
        rows, columns = (sets == number).nonzero()[:, 0].to(mask.device), mask[row].nonzero()[:, 0]
        whole = shared.matrix(int(shared.owner[pairs[row]]))
        yield Region(block, rows, columns, whole, places[row, : len(columns)].to(whole.device), sizes[:, rows])


class Checked(NamedTuple):
    region: Region
    columns: Columns  # what the check found, for a method's row


def checked(region: Region, suspects: Callable[[Region], Tensor] | None = None) -> Iterator[Checked]:
    """The region's pairs, each without the variants whose signs look reversed, which go one at a time.

    `suspects` picks the variants to check, for a method that uses the LD of only those.
    """
    waiting = [(region, list[int]())]
    while waiting:
        region, lost = waiting.pop()
        chosen = torch.arange(len(region.columns), device=region.rows.device) if suspects is None else suspects(region)
        part, count = region.with_variants(chosen), len(region.rows)
        ld, status = part.ld.detach(), torch.zeros_like(region.rows, dtype=torch.int8)
        sound = (
            (ld - ld.T).abs().le(ROUNDING).all()
            & (ld.diagonal() - 1).abs().le(ROUNDING).all()
            & ld.abs().le(1 + ROUNDING).all()
        )
        s, worst = ld.new_full((2, count), math.nan), torch.full_like(region.rows, -1)
        poor = torch.zeros_like(status)
        if sound and len(chosen):
            first, sets = distinct_rows(z := part.z())
            found = misfit(z[first].detach(), ld)
            ratios = (found.log_lr * found.flagged)[sets].view(2, count, -1).amax(0).max(1)
            s, worst = found.s[sets].view(2, count), ratios.indices.masked_fill(ratios.values == 0, -1)
            poor = found.poor[sets].view(2, count).any(0).to(torch.int8)
        elif not sound:
            status = flag(Status.SINGULAR_LD, status == 0, status)
        if len(lost) == MOST_REVERSED:
            status, worst = flag(Status.LD_MISMATCH, worst >= 0, status), torch.full_like(worst, -1)
        for place in worst.unique().tolist():
            own = region.with_pairs(worst == place)
            if place >= 0:
                kept = (region.columns != region.columns[chosen[place]]).nonzero()[:, 0]
                waiting.append((own.with_variants(kept), [*lost, int(region.columns[chosen[place]])]))
                continue
            slot = region.block["slot"][own.rows, lost[0]] if lost else torch.full_like(own.rows, -1)
            columns = {f"misfit_{side}": values[worst < 0] for side, values in zip(SIDES, s, strict=True)}
            columns |= {"n_reversed": torch.full_like(own.rows, len(lost)), "reversed_snp": slot}
            yield Checked(own, columns | {"status": status[worst < 0], "poor": poor[worst < 0]})


def gathered(block: Block, parts: list[tuple[Tensor, Columns]], blank: Columns) -> Columns:
    """The block's columns from those of some of its rows. `blank` has one of each, without rows."""
    whole = {}
    for name, empty in blank.items():
        own = [(rows, columns[name]) for rows, columns in parts if name in columns]
        whole[name] = empty.new_full((len(block.index), *empty.shape[1:]), no_answer(empty))
        if own:
            whole[name] = whole[name].index_copy(0, *(torch.cat(each) for each in zip(*own, strict=True)))
    return whole
