"""The base of the trainable likelihoods: one set of parameters for each pair of a batch."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from torchmr.data.batch import Batch
from torchmr.data.block import Block
from torchmr.data.weights import weighted
from torchmr.engine.driver import check_whole
from torchmr.engine.method import Method


class Likelihood(nn.Module):
    """Calling it gives each pair's log-likelihood, summed over variants, for any torch optimiser to raise.

    Parameters are stored unconstrained and on the scale of the data that the module was made from, so one
    learning rate suits all pairs. Properties give them in the input's units.
    """

    def __init__(self, method: Method, data: Batch) -> None:
        super().__init__()
        check_whole(method, data)
        self.method, self.batch_shape = method, data.batch_shape

    def forward(self, data: Batch, weights: Any = None) -> Tensor:
        check_whole(self.method, data)
        if data.batch_shape != self.batch_shape:
            raise ValueError(
                f"This likelihood has parameters for a batch of shape {list(self.batch_shape)}, but the data's "
                f"is {list(data.batch_shape)}. Make one for these data with model.likelihood(data)."
            )
        return self.log_likelihood(flat_block(weighted(data, weights))).view(self.batch_shape).to(data.dtype)

    def log_likelihood(self, block: Block) -> Tensor:
        raise NotImplementedError

    def shaped(self, values: Tensor) -> Tensor:
        """[pair, ...] as [*batch, ...]."""
        return values.reshape((*self.batch_shape, *values.shape[1:]))

    def flat(self, values: Tensor) -> Tensor:
        """[*batch, ...] as float64 [pair, ...]."""
        return values.reshape((self.batch_shape.numel(), *values.shape[len(self.batch_shape) :])).double()

    def add_parameter(self, name: str, start: Tensor) -> None:
        self.register_parameter(
            name, nn.Parameter(self.shaped(start.detach()).clone(memory_format=torch.contiguous_format))
        )


def flat_block(data: Batch) -> Block:
    """All of the data as one flat, clean block."""
    return data.block().clean(data.device).flatten()


def typical_size(values: Tensor, mask: Tensor) -> Tensor:
    """A detached unit along the last axis: the median size of the values other than 0, or 1 if there are none.

    A mean would let one failed regression, with an enormous standard error, set every tolerance.
    """
    sizes = values.detach().abs()
    sizes = torch.nn.functional.pad(sizes.masked_fill(~mask | (sizes == 0), math.nan), (0, 1), value=math.nan)
    return sizes.nanmedian(-1).values.nan_to_num(1.0)


def standardised(block: Block, units: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, ...]:
    """x, sx, y and sy in units that make tolerances mean the same for all data, and then those two units.

    Padding has no effects, an sx of 0 and an sy of 1.
    """
    (x, sx, y, sy), mask = block.pair(), block["mask"]
    unit_x, unit_y = units or (typical_size(x, mask), typical_size(sy, mask))
    by_x, by_y = mask / unit_x[:, None], mask / unit_y[:, None]
    return x * by_x, sx * by_x, y * by_y, torch.where(mask, sy * by_y, 1.0), unit_x, unit_y
