"""Instruments for several traits in time order."""

import itertools
import numbers
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import pandas as pd
from torch import Tensor

from torchmr.data.batch import Batch, check_scales
from torchmr.data.columns import TRAITS, Declared
from torchmr.data.correlation import by_name, check_noise_corr
from torchmr.data.declarations import Selection
from torchmr.data.instruments import Instruments
from torchmr.data.long_form import widened
from torchmr.data.naming import standard
from torchmr.data.ragged import VariantRows
from torchmr.data.table import Table, TableError, canonical


class Traits(Batch):
    """The effects of variants on several traits, the earliest first and the outcome last.

    Parameters
    ----------
    beta, se : [..., snp, trait]
        A variant is used only if every trait has it.
    names : optional
        The traits' names.
    stages : optional
        Each trait's place in time. Traits of one stage do not affect one another. By default each trait is
        its own stage.
    noise_corr : [..., trait, trait], optional
        The correlation of the studies' errors, which overlapping samples cause.
    mask : [..., snp], optional
    exposure, outcome, snp : optional
        Names for the problems of a batch, and for the variants.
    n, eaf : [..., snp, trait], optional
        Sample sizes, which may be one for each trait, and the effect allele's frequencies.
    scales : optional
        Each trait's scale: "log_odds", "linear", "standardised" or None.
    ld, panel_size, chrom, pos, effect_allele, other_allele, selection : optional
        As for `Pairs`.
    """

    COLUMNS: ClassVar[Declared] = TRAITS
    STATE = (*Batch.STATE, "names", "stages", "scales")
    beta: Tensor
    se: Tensor
    noise_corr: Tensor | None
    mask: Tensor | None
    n: Tensor | None
    eaf: Tensor | None
    ld: Tensor | None
    pos: Tensor | None

    def __init__(
        self,
        beta: Any,
        se: Any,
        names: Sequence[str] | None = None,
        stages: Sequence[float] | None = None,
        noise_corr: Any = None,
        mask: Any = None,
        *,
        exposure: Any = None,
        outcome: Any = None,
        snp: Any = None,
        n: Any = None,
        eaf: Any = None,
        ld: Any = None,
        panel_size: Any = None,
        scales: Sequence[str | None] | None = None,
        chrom: Any = None,
        pos: Any = None,
        effect_allele: Any = None,
        other_allele: Any = None,
        selection: Selection | None = None,
    ) -> None:
        noise_corr = noise_corr if names is None else by_name(noise_corr, list(names))
        inputs = {"beta": beta, "se": se, "noise_corr": noise_corr, "mask": mask, "n": n, "eaf": eaf, "ld": ld}
        inputs |= {"exposure": exposure, "outcome": outcome, "snp": snp, "selection": selection}
        inputs |= {"chrom": chrom, "pos": pos, "effect_allele": effect_allele, "other_allele": other_allele}
        self._store(inputs | {"panel_size": panel_size})
        self.names = self._axis_names("trait", names)
        self.stages = self._checked(range(len(self.names)) if stages is None else stages)
        self.scales = (None,) * len(self.names) if scales is None else tuple(scales)
        if len(self.scales) != len(self.names):
            raise ValueError(f"scales needs an entry for each trait ({', '.join(self.names)}).")
        check_scales("A scale", self.scales)
        check_noise_corr(self.noise_corr)

    @property
    def sources(self) -> tuple[str, ...]:
        return self.names

    @property
    def along(self) -> tuple[str, ...]:
        return self.names

    def residual_df(self, n_snps: Tensor) -> Tensor:
        return n_snps - (len(self.names) - 1)

    def _checked(self, given: Any) -> tuple[float, ...]:
        stages = tuple(given.tolist() if hasattr(given, "tolist") else given)
        if len(stages) != len(self.names) or not all(isinstance(stage, numbers.Real) for stage in stages):
            raise ValueError(f"stages needs a number for each trait ({', '.join(self.names)}), not {list(stages)}.")
        for (first, early), (second, late) in itertools.pairwise(zip(self.names, stages, strict=True)):
            if not early <= late:
                raise ValueError(
                    f"The stages are out of order: {second} (stage {late}) comes after {first} (stage {early}). "
                    "List the traits in time order, with the outcome last."
                )
        if len(set(stages)) < 2:
            raise ValueError("No trait can affect another: give two or more traits, in two or more stages.")
        return stages

    @classmethod
    def from_frame(
        cls,
        frame: pd.DataFrame,
        names: Sequence[str] | None = None,
        stages: Sequence[float] | None = None,
        noise_corr: Any = None,
    ) -> Self:
        """Build a batch from `beta_<name>, se_<name>` columns: those of `names`, or all in the table's order.

        `exposure` and `outcome` columns, if there are any, divide the rows into separate problems.
        """
        return cls.from_table(Table.from_frame(frame), names, stages, noise_corr)

    @classmethod
    def from_table(cls, table: Table, names: Any = None, stages: Any = None, noise_corr: Any = None) -> Self:
        table = widened(standard(table), names)
        if names is None:
            # TwoSampleMR's tables may put the outcome's columns first.
            names = sorted(table.traits(), key=lambda name: name.lower() == "outcome")
        if len(names) < 2:
            raise TableError(f"{table.source} needs columns beta_<name> and se_<name> for two or more traits.")
        return cls.from_rows(Instruments(table, list(names)).usable(), names, stages, noise_corr)

    @classmethod
    def from_rows(cls, rows: VariantRows, names: Any = None, stages: Any = None, noise_corr: Any = None) -> Self:
        columns = cls._flat_columns(rows, names)
        traits = cls(**columns, names=names, stages=stages, noise_corr=noise_corr)
        traits.scales = tuple(rows.scales.get(canonical(name)) for name in names)
        return traits._divided(rows)._with_estimated_overlap(rows)

    def like(self, table: Table) -> Self:
        return self.from_table(table, self.names, self.stages)
