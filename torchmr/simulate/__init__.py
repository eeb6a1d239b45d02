"""Data from the papers' simulation designs, a whole batch at a time.

Data set i is the same whatever the number of data sets asked for.
"""

from collections.abc import Callable

from torchmr.simulate._pcmr import pcmr
from torchmr.simulate.base import Simulation

DESIGNS: dict[str, Callable[..., Simulation]] = {"pcmr": pcmr}

__all__ = ["DESIGNS", "Simulation", "pcmr"]
