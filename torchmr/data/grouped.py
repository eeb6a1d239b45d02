"""Instruments for one exposure and several studies of an outcome, which differ in their mix of two groups."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchmr.data.batch import Batch
from torchmr.data.columns import GROUPED, Declared
from torchmr.data.correlation import by_name, check_noise_corr
from torchmr.data.declarations import Selection
from torchmr.data.instruments import Instruments
from torchmr.data.naming import standard
from torchmr.data.ragged import VariantRows
from torchmr.data.table import Table, canonical


class GroupedPairs(Batch):
    """The effects of variants on an exposure, and on an outcome in two or more studies.

    Parameters
    ----------
    beta_exposure, se_exposure : [..., snp]
    beta_outcome, se_outcome : [..., snp, study]
        A variant is used only if every study has it.
    proportion : [..., study]
        Each study's share of group 1: 0 for a study of group 0 alone, 1 for one of group 1 alone.
    mask : [..., snp], optional
    noise_corr : [..., 1 + study, 1 + study], optional
        The correlation of the studies' errors, the exposure first. A [study, study] matrix takes the exposure
        to be independent. A combined GWAS usually contains the groups' own samples, and then this matters: see
        `overlap_correlation`, or give the method a background.
    ld : [..., snp, snp], optional
        Signed correlations between the variants.
    studies, exposure, outcome, snp : optional
        Names.
    n_exposure, eaf_exposure : [..., snp], optional
    n_outcome, eaf_outcome : [..., snp, study], optional
    panel_size, exposure_scale, outcome_scale, chrom, pos, effect_allele, other_allele : optional
    selection, selection_z : optional
        As for `Pairs`.
    """

    COLUMNS: ClassVar[Declared] = GROUPED
    STATE = (*Batch.STATE, "studies")
    beta_exposure: Tensor
    se_exposure: Tensor
    beta_outcome: Tensor
    se_outcome: Tensor
    proportion: Tensor
    mask: Tensor | None
    noise_corr: Tensor | None
    ld: Tensor | None

    def __init__(
        self,
        beta_exposure: Any,
        se_exposure: Any,
        beta_outcome: Any,
        se_outcome: Any,
        proportion: Any,
        mask: Any = None,
        *,
        noise_corr: Any = None,
        ld: Any = None,
        panel_size: Any = None,
        studies: Sequence[str] | None = None,
        exposure: Any = None,
        outcome: Any = None,
        snp: Any = None,
        n_exposure: Any = None,
        n_outcome: Any = None,
        eaf_exposure: Any = None,
        eaf_outcome: Any = None,
        exposure_scale: Any = None,
        outcome_scale: Any = None,
        chrom: Any = None,
        pos: Any = None,
        effect_allele: Any = None,
        other_allele: Any = None,
        selection: Selection | None = None,
        selection_z: Any = None,
    ) -> None:
        if proportion is None:
            raise ValueError("proportion is required: each outcome study's share of group 1.")
        if isinstance(proportion, Mapping):
            studies = list(proportion) if studies is None else studies
            proportion = [proportion.get(study, np.nan) for study in studies]
        if studies is not None and hasattr(noise_corr, "columns"):
            with_exposure = "exposure" in map(canonical, noise_corr.columns)
            noise_corr = by_name(noise_corr, ["exposure", *studies] if with_exposure else list(studies))
        inputs = {"beta_exposure": beta_exposure, "se_exposure": se_exposure, "mask": mask}
        inputs |= {"beta_outcome": beta_outcome, "se_outcome": se_outcome, "ld": ld}
        inputs |= {"n_exposure": n_exposure, "eaf_exposure": eaf_exposure, "exposure_scale": exposure_scale}
        inputs |= {"n_outcome": n_outcome, "eaf_outcome": eaf_outcome, "outcome_scale": outcome_scale}
        inputs |= {"proportion": proportion, "noise_corr": noise_corr}
        inputs |= {"exposure": exposure, "outcome": outcome, "snp": snp, "selection": selection}
        inputs |= {"chrom": chrom, "pos": pos, "effect_allele": effect_allele, "other_allele": other_allele}
        self._store(inputs | {"panel_size": panel_size, "selection_z": selection_z})
        self.studies = self._axis_names("study", studies)
        self._check_shares()
        if self.noise_corr is not None:
            self._complete_noise_corr(self.noise_corr)

    @property
    def sources(self) -> tuple[str, ...]:
        return ("exposure", *self.studies)

    @property
    def along(self) -> tuple[str, ...]:
        return self.studies

    def _check_shares(self) -> None:
        shares = self.proportion.detach()
        outside = ~((shares >= 0) & (shares <= 1))
        if outside.any():
            raise ValueError(
                f"A study's proportion is {float(shares[outside][0]):g}. It is the share of the study's people who "
                "are in group 1, so it lies from 0 to 1; without that the interaction cannot be estimated."
            )
        if shares.shape[-1] < 2 or (shares.amax(-1) - shares.amin(-1) < 1e-6).any():
            raise ValueError(
                "The interaction cannot be estimated: it is how the effect changes with a study's share of group 1, "
                "so it needs two or more outcome studies whose proportions differ."
            )

    def _complete_noise_corr(self, matrix: Tensor) -> None:
        studies, size = self.lengths["study"], self.lengths["source"]
        if size not in (studies, studies + 1):
            raise ValueError(f"noise_corr is {size} by {size}, but there are {studies} studies and the exposure.")
        check_noise_corr(matrix)
        if size == studies:
            self._columns["noise_corr"] = torch.nn.functional.pad(matrix, (1, 0, 1, 0))
            self._columns["noise_corr"][..., 0, 0], self.lengths["source"] = 1.0, size + 1

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, proportion: Mapping[str, float], noise_corr: Any = None) -> Self:
        """Build a batch from `beta_exposure, se_exposure` and a `beta_<name>, se_<name>` for each study.

        `proportion` maps the names of the studies to use to their shares of group 1.
        """
        return cls.from_table(Table.from_frame(frame), proportion, noise_corr)

    @classmethod
    def from_table(cls, table: Table, proportion: Any = None, noise_corr: Any = None) -> Self:
        table = standard(table)
        found = [name for name in table.traits() if name.lower() != "exposure"]
        if proportion is not None and not isinstance(proportion, Mapping) and len(proportion) == len(found):
            proportion = dict(zip(found, proportion, strict=True))
        if not isinstance(proportion, Mapping) or not proportion:
            raise ValueError(
                f"Give each outcome study's share of group 1 by name. {table.source} has: {', '.join(found)}. Use "
                "--proportion NAME=SHARE, or GroupedPairs.from_frame(frame, proportion={NAME: SHARE})."
            )
        rows = Instruments(table, ["exposure", *proportion], outcomes=len(proportion)).usable()
        return cls.from_rows(rows, proportion, noise_corr)

    @classmethod
    def from_rows(cls, rows: VariantRows, proportion: Any = None, noise_corr: Any = None) -> Self:
        columns = cls._flat_columns(rows, list(proportion))
        return cls(**columns, proportion=proportion, noise_corr=noise_corr)._divided(rows)._with_estimated_overlap(rows)

    def like(self, table: Table) -> Self:
        shares = self._columns["proportion"].reshape(-1, len(self.studies))[0]
        return self.from_table(table, dict(zip(self.studies, shares.tolist(), strict=True)))
