"""Counter-based random numbers.

A draw is a hash of (seed, problem, stream, replicate, position) and of nothing else. It is therefore the
same in any batch, chunk or padding and on any device, and no global generator is touched. The hash is
SplitMix64's (Steele, Lea and Flood 2014).
"""

import math
import zlib
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int64
from torch import Tensor

from torchmr.inference.operators import operator
from torchmr.inference.ordering import order_rows

# Written as signed numbers, since torch has little unsigned arithmetic. Products wrap around.
STRIDE = 0x9E3779B97F4A7C15 - 2**64
ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))

# Fused into a loop over the positions, this product's overflow would be undefined, and C++ compilers do exploit that.
_counters = operator(
    "counters(Tensor key, SymInt width) -> Tensor",
    lambda key, width: torch.arange(1, width + 1, device=key.device) * STRIDE,
    lambda key, width: key.new_empty(width),
)


def _top_bits(z: Tensor, dropped: int) -> Tensor:
    return (z >> dropped).bitwise_and_((1 << (64 - dropped)) - 1)


def _mix(z: Tensor) -> Tensor:
    for shift, factor in ROUNDS:
        z = _top_bits(z, shift).bitwise_xor_(z).mul_(factor)
    return _top_bits(z, 31).bitwise_xor_(z)


@dataclass(frozen=True)
class Draws:
    """One independent stream of random numbers for each problem."""

    key: Int64[Tensor, " problem"]

    @classmethod
    def seeded(cls, seed: int, pattern: Bool[Tensor, "problem position"]) -> "Draws":
        """Streams keyed by the seed and by each problem's own bits; trailing False bits do not count.

        Keying on the data keeps Monte Carlo errors independent between problems without using their place
        in the batch.
        """
        positions = torch.arange(1, pattern.shape[1] + 1, device=pattern.device)
        fingerprint = (_mix(positions * STRIDE) * pattern).sum(1)
        return cls(_mix(fingerprint)).fork(seed % 2**63)

    def __getitem__(self, rows: Tensor | slice) -> "Draws":
        return Draws(self.key[rows])

    def fork(self, label: str | int | Tensor) -> "Draws":
        """New streams for a named purpose or for numbered replicates."""
        number = zlib.crc32(label.encode()) if isinstance(label, str) else label
        return Draws(_mix(_mix(self.key + STRIDE) ^ number))

    def uniform(self, width: int) -> Float[Tensor, "problem position"]:
        """Uniform on the open interval (0, 1). Asking for more extends each row."""
        words = _mix(self.key[:, None] + _counters(self.key, width))
        return _top_bits(words, 12).double().add_(0.5).mul_(2.0**-52)

    def normal(self, width: int) -> Float[Tensor, "problem position"]:
        return self.uniform(width).mul_(2).sub_(1).erfinv_().mul_(math.sqrt(2))

    def signs(self, width: int) -> Float[Tensor, "problem position"]:
        return self.uniform(width).sub_(0.5).sign_()

    def integers(self, below: Int64[Tensor, " problem"], width: int) -> Int64[Tensor, "problem position"]:
        return self.uniform(width).mul_(below[:, None]).long()

    def counts(self, size: Int64[Tensor, " problem"], width: int) -> Float[Tensor, "problem position"]:
        """A bootstrap: how often each of the first `size` positions comes up in `size` draws."""
        drawn = (torch.arange(width, device=size.device) < size[:, None]).double()
        return torch.zeros_like(drawn).scatter_add_(1, self.integers(size, width), drawn)

    def permutation(self, size: Int64[Tensor, " problem"], width: int) -> Int64[Tensor, "problem position"]:
        """A random order of the first `size` positions; the others stay where they are."""
        positions = torch.arange(width, device=size.device)
        return order_rows(torch.where(positions < size[:, None], self.uniform(width), positions + 1))
