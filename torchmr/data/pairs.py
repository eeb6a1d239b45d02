"""Instruments for exposure-outcome pairs."""

from os import PathLike
from typing import Any, ClassVar, Self

import pandas as pd
from torch import Tensor

from torchmr.data.arrays import eager
from torchmr.data.batch import Batch
from torchmr.data.block import Axes
from torchmr.data.instruments import OPTIONAL, Instruments
from torchmr.data.table import Table


class Pairs(Batch):
    """The effects of variants on an exposure and on an outcome, for one pair of traits or a batch.

    Parameters
    ----------
    beta_exposure, se_exposure, beta_outcome, se_outcome : [..., snp]
        Effects of the same allele, and their standard errors, as tensors, arrays or pandas columns. The
        leading axes broadcast: exposures [E, 1, snp] and outcomes [1, O, snp] are an E by O grid. A variant
        with a missing effect, or a standard error that is not positive, is left out and counted.
    mask : [..., snp], optional
        True for the variants to use.
    n_exposure, n_outcome : number or [..., snp], optional
        Sample sizes.
    ld : [..., snp, snp], optional
        Signed correlations between the variants. A method that assumes independent variants refuses it.
    rho : number or [..., snp], optional
        The correlation of the two studies' errors, from overlapping samples. LOVA and PCMR use it.
    exposure, outcome : text or [...], optional
        Trait names for the results table.
    snp : [..., snp], optional
        Variant names.
    """

    AXES: ClassVar[Axes] = {
        "beta_exposure": ("snp",),
        "se_exposure": ("snp",),
        "beta_outcome": ("snp",),
        "se_outcome": ("snp",),
        "mask": ("snp",),
        "n_exposure": ("snp",),
        "n_outcome": ("snp",),
        "ld": ("snp", "snp"),
        "rho": ("snp",),
    }
    beta_exposure: Tensor
    se_exposure: Tensor
    beta_outcome: Tensor
    se_outcome: Tensor
    mask: Tensor | None
    n_exposure: Tensor | None
    n_outcome: Tensor | None
    ld: Tensor | None
    rho: Tensor | None

    def __init__(
        self,
        beta_exposure: Any,
        se_exposure: Any,
        beta_outcome: Any,
        se_outcome: Any,
        mask: Any = None,
        *,
        n_exposure: Any = None,
        n_outcome: Any = None,
        ld: Any = None,
        rho: Any = None,
        exposure: Any = None,
        outcome: Any = None,
        snp: Any = None,
    ) -> None:
        values = (beta_exposure, se_exposure, beta_outcome, se_outcome, mask, n_exposure, n_outcome, ld, rho)
        self._store(dict(zip(self.AXES, values, strict=True)), {"exposure": exposure, "outcome": outcome, "snp": snp})
        if self.rho is not None and eager(self.rho) and not (self.rho.abs() < 1).all():
            raise ValueError("rho is a correlation, and must lie between -1 and 1.")

    @classmethod
    def from_frame(cls, frame: pd.DataFrame) -> Self:
        """Build a [pair, snp] batch from an instrument table or from TwoSampleMR's harmonised table.

        Pairs come in the order of their first row. docs/inputs.md lists the columns.
        """
        return cls.from_table(Table.from_frame(frame))

    @classmethod
    def from_table(cls, table: Table) -> Self:
        instruments = Instruments(table, ["exposure", "outcome"])
        sizes = {name: instruments.numbers(name) for name in OPTIONAL if name in table}
        pairs = cls(*instruments.effect("exposure"), *instruments.effect("outcome"), **sizes)
        return pairs.with_rows(instruments.rows, instruments.labels)


def read_pairs(path: str | PathLike[str]) -> Pairs:
    """Read an instrument table from a CSV, TSV or Parquet file, as a [pair, snp] batch.

    Text files may be compressed. docs/inputs.md lists the columns and what is left out.
    """
    return Pairs.from_table(Table.read(path))
