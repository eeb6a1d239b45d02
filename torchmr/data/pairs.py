"""Instruments for exposure-outcome pairs."""

from collections.abc import Mapping
from statistics import NormalDist
from typing import Any, ClassVar, Self

import pandas as pd
import torch
from torch import Tensor

from torchmr.data.arrays import is_concrete
from torchmr.data.batch import Batch
from torchmr.data.columns import PAIRS, RECORDED, Declared
from torchmr.data.declarations import Selection
from torchmr.data.instruments import Instruments
from torchmr.data.naming import standard
from torchmr.data.options import between
from torchmr.data.ragged import VariantRows
from torchmr.data.table import Table
from torchmr.data.tensor_checks import check_odds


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
        Signed correlations between the variants. A labelled matrix is matched to `snp` and the alleles. A method that
        assumes independent variants takes an independent subset.
    panel_size : number, optional
        The people in the reference panel that `ld` is from, to allow for its sampling error.
    rho : number or [..., snp], optional
        The correlation of the two studies' errors, from overlapping samples. NaN says that it is not known.
    rho_se : number or [..., snp], optional
        Its standard error, if it was estimated.
    ld_score : [..., snp], optional
        The variants' LD scores, for MR-APSS.
    exposure, outcome : text or [...], optional
        Trait names for the results table.
    snp : [..., snp], optional
        Variant names.
    eaf_exposure, eaf_outcome : [..., snp], optional
        The effect allele's frequency in each study.
    exposure_scale, outcome_scale : text or [...], optional
        "log_odds", "linear" or "standardised".
    prevalence_exposure, prevalence_outcome : number, optional
        A disease's share of the population, for Steiger's test of log odds.
    chrom, pos, effect_allele, other_allele : [..., snp], optional
        Where each variant is, and its alleles.
    selection : Selection, optional
        How the variants were chosen.
    **recorded : [..., snp], optional
        The columns that `prepare` and `correct_selection` add to a table. docs/inputs.md lists them.
    """

    COLUMNS: ClassVar[Declared] = PAIRS
    beta_exposure: Tensor
    se_exposure: Tensor
    beta_outcome: Tensor
    se_outcome: Tensor
    mask: Tensor | None
    n_exposure: Tensor | None
    n_outcome: Tensor | None
    ld: Tensor | None
    rho: Tensor | None
    eaf_exposure: Tensor | None
    eaf_outcome: Tensor | None
    pos: Tensor | None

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
        panel_size: Any = None,
        rho: Any = None,
        rho_se: Any = None,
        ld_score: Any = None,
        exposure: Any = None,
        outcome: Any = None,
        snp: Any = None,
        eaf_exposure: Any = None,
        eaf_outcome: Any = None,
        exposure_scale: Any = None,
        outcome_scale: Any = None,
        prevalence_exposure: Any = None,
        prevalence_outcome: Any = None,
        chrom: Any = None,
        pos: Any = None,
        effect_allele: Any = None,
        other_allele: Any = None,
        selection: Selection | None = None,
        **recorded: Any,
    ) -> None:
        for name in set(recorded) - set(RECORDED):
            raise TypeError(f"Pairs got an unexpected keyword argument {name!r}.")
        inputs = {"beta_exposure": beta_exposure, "se_exposure": se_exposure, "mask": mask}
        inputs |= {"beta_outcome": beta_outcome, "se_outcome": se_outcome, "ld": ld, "rho": rho}
        inputs |= {"n_exposure": n_exposure, "eaf_exposure": eaf_exposure, "exposure_scale": exposure_scale}
        inputs |= {"n_outcome": n_outcome, "eaf_outcome": eaf_outcome, "outcome_scale": outcome_scale}
        inputs |= {"exposure": exposure, "outcome": outcome, "snp": snp, "selection": selection}
        inputs |= {"chrom": chrom, "pos": pos, "effect_allele": effect_allele, "other_allele": other_allele}
        inputs |= {"prevalence_exposure": prevalence_exposure, "prevalence_outcome": prevalence_outcome}
        self._store(inputs := inputs | {"panel_size": panel_size, "rho_se": rho_se, "ld_score": ld_score} | recorded)
        # Tensors may be a network's output, and are never read back from their device for this.
        from_arrays = not any(isinstance(inputs[name], Tensor) for name in self._columns)
        if from_arrays and outcome_scale is None and self.batch_shape.numel() and is_concrete(self.beta_outcome):
            check_odds(self._aligned())
        if self.rho is not None and is_concrete(self.rho) and (self.rho.abs() >= 1).any():
            raise ValueError("rho is a correlation, and must lie between -1 and 1.")

    def stating(self, rho: float | None = None, p_selection: float | None = None) -> Self:
        """A copy with the errors' correlation, or the threshold that chose the variants, in place of its own."""
        other = self
        for name, column in _stated(self.padded(), rho, p_selection).items():
            other = other.without_columns(name) if column is None else other.with_column(name, column)
        return other

    @classmethod
    def from_frame(cls, frame: pd.DataFrame) -> Self:
        """Build a [pair, snp] batch from an instrument table or from TwoSampleMR's harmonised table.

        Pairs come in the order of their first row. docs/inputs.md lists the columns.
        """
        return cls.from_table(Table.from_frame(frame))

    @classmethod
    def from_table(cls, table: Table, **stated: Any) -> Self:
        return cls.from_rows(Instruments(standard(table), ["exposure", "outcome"]).usable(), **stated)

    @classmethod
    def from_rows(cls, rows: VariantRows, rho: float | None = None, p_selection: float | None = None) -> Self:
        columns = cls._flat_columns(rows)
        columns |= _stated(columns, rho, p_selection)
        return cls(**columns)._divided(rows)


def _stated(columns: Mapping[str, Tensor], rho: float | None, p: float | None) -> dict[str, Tensor | None]:
    """The columns that hold what a user has stated. None takes one away."""
    if "shrinkage" in columns and (rho, p) != (None, None):
        raise ValueError("These pairs are already corrected for selection. State rho and p in the correction.")
    x, changed = columns["beta_exposure"].detach(), dict[str, Tensor | None]()
    if rho is not None:
        changed |= {"rho": x.new_full(x.shape[-1:], between("rho", rho, -1, 1), dtype=torch.float64), "rho_se": None}
    if p is not None:
        z = x.new_full(x.shape[-1:], abs(NormalDist().inv_cdf(between("p_selection", p, 1e-300, 1, ends=True) / 2)))
        changed["selection_z"] = torch.fmax(z, columns["selection_z"]) if p < 1 and "selection_z" in columns else z
    return changed
