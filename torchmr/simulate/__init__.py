"""Data from the papers' simulation designs, a whole batch at a time.

Data set i is the same whatever the number of data sets asked for.
"""

from collections.abc import Callable

from torchmr.simulate._cis import cis
from torchmr.simulate._files import files
from torchmr.simulate._flowmr import flowmr
from torchmr.simulate._int2mr import int2mr
from torchmr.simulate._lova import cohort, lova
from torchmr.simulate._pcmr import pcmr
from torchmr.simulate.base import Simulation

DESIGNS: dict[str, Callable[..., Simulation]] = {"pcmr": pcmr, "int2mr": int2mr, "flowmr": flowmr, "lova": lova}

__all__ = ["DESIGNS", "Simulation", "cis", "cohort", "files", "flowmr", "int2mr", "lova", "pcmr"]
