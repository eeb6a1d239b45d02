"""LD matrices that several pairs share, and that are therefore never copied for each."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class SharedLD(NamedTuple):
    matrix: Callable[[int], Tensor]  # by its number
    owner: Tensor  # [pair]: the number of each pair's matrix
    places: Tensor | None = None  # [pair, snp]: each variant's row in that, if it is not the variant's own place
    people: float | None = None  # in the panel
