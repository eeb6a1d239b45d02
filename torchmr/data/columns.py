"""Every column and label of the summary data, declared once: its axes, its role, and what stands in for a gap."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

SCALES = ("log_odds", "linear", "standardised")
SNP = ("snp",)


@dataclass(frozen=True)
class Column:
    """A tensor whose last axes are `axes`.

    An annotation reaches a method's blocks only if the method asks for it. A design describes the studies, and has
    no variants. A record is what the pipeline or a correction found out.
    An effect and its error share a `side`, and are left out together.
    """

    role: Literal["effect", "error", "mask", "correlation", "annotation", "design", "record", "count"]
    axes: tuple[str, ...] = SNP
    side: str = ""
    fill: float = 1.0  # for an unused variant in a block, chosen so that no division needs a mask
    repeats: bool = False  # whether one value may stand for all variants
    spellings: tuple[str, ...] = ()  # other names for it in a table

    @property
    def padding(self) -> float:
        """What follows a pair's last variant in a padded input."""
        return 0.0 if self.role in ("mask", "correlation") else math.nan


@dataclass(frozen=True)
class Label:
    """Text for each pair, or for each variant."""

    per_variant: bool
    side: str = ""  # the input whose batch axes a flat list of labels follows
    spellings: tuple[str, ...] = ()


Declared = Mapping[str, Column]


def _effects(side: str, axes: tuple[str, ...] = SNP) -> dict[str, Column]:
    return {
        f"beta{side}": Column("effect", axes, side, fill=0.0),
        f"se{side}": Column("error", axes, side, repeats=True),
    }


def _annotations(side: str, axes: tuple[str, ...] = SNP) -> dict[str, Column]:
    return {
        f"n{side}": Column("annotation", axes, side, repeats=True),
        f"eaf{side}": Column("annotation", axes, side, fill=0.5),
    }


_SHARED = {
    "mask": Column("mask", fill=0.0, repeats=True),
    "ld": Column("correlation", ("snp", "snp"), fill=0.0),
    "panel_size": Column("design", ()),
    "pos": Column("annotation", fill=0.0, spellings=("pos_exposure",)),
}
_SELECTION_Z = {"selection_z": Column("record", fill=0.0)}  # the |z| that a variant had to pass to be chosen
# The intercepts and slopes of LD score regression for the two z² and for the z-scores' product.
LDSC_COLUMNS = tuple(f"ldsc_{part}_{of}" for part in ("intercept", "slope") for of in ("exposure", "outcome", "cross"))
RECORDED: Declared = {
    **_SELECTION_Z,
    "z_from_p": Column("record"),  # the |z| of the exposure's own p-value
    "selection_noise": Column("record", fill=0.0),  # what rerandomisation added to |z|, over η
    # From `correct_selection`: what x was multiplied by, and the relative error that this leaves in a slope.
    "shrinkage": Column("record"),
    "shrinkage_se": Column("record", fill=0.0),
    "eaf_panel": Column("annotation", fill=0.5),
    "lead_kept": Column("annotation", fill=1.0),  # the share of a region's best z² that its variants in use reach
    "lead_r2": Column("annotation", fill=0.0),
    **dict.fromkeys(LDSC_COLUMNS, Column("annotation", fill=0.0, repeats=True)),
}
# 1 for a problem whose `noise_corr` is from LD score regression, and 0 for one where that could not tell.
_ESTIMATED = {"noise_estimated": Column("design", ())}
PAIRS: Declared = {
    **_effects("_exposure"),
    **_effects("_outcome"),
    **_SHARED,
    **_annotations("_exposure"),
    **_annotations("_outcome"),
    # Of a disease whose effects are log odds. In a block, 0 is a disease without one, and NaN is no disease.
    "prevalence_exposure": Column("annotation", side="_exposure", fill=math.nan, repeats=True),
    "prevalence_outcome": Column("annotation", side="_outcome", fill=math.nan, repeats=True),
    # In a clean block, an unknown correlation is 0 and has the standard error NaN.
    "rho": Column("correlation", fill=0.0, repeats=True),
    "rho_se": Column("correlation", fill=0.0, repeats=True),
    "ld_score": Column("annotation"),
    **RECORDED,
}
GROUPED: Declared = {
    **_effects("_exposure"),
    **_effects("_outcome", ("snp", "study")),
    "proportion": Column("design", ("study",)),
    "noise_corr": Column("design", ("source", "source")),
    **_ESTIMATED,
    **_SELECTION_Z,
    **_SHARED,
    **_annotations("_exposure"),
    **_annotations("_outcome", ("snp", "study")),
}
TRAITS: Declared = {
    **_effects("", ("snp", "trait")),
    "noise_corr": Column("design", ("trait", "trait")),
    **_ESTIMATED,
    **_SHARED,
    **_annotations("", ("snp", "trait")),
}
# What blocks and `influence` add.
PER_PAIR, PER_VARIANT = Column("count", ()), Column("count")

LABELS = {
    "exposure": Label(False, "exposure"),
    "outcome": Label(False, "outcome"),
    "exposure_scale": Label(False, "exposure"),
    "outcome_scale": Label(False, "outcome"),
    "snp": Label(True),
    "chrom": Label(True, spellings=("chr", "chr_exposure")),
    "effect_allele": Label(True, spellings=("effect_allele_exposure",)),
    "other_allele": Label(True, spellings=("other_allele_exposure",)),
}
VARIANT_LABELS = tuple(name for name, label in LABELS.items() if label.per_variant)


def table_names(name: str, column: Column, along: tuple[str, ...]) -> list[str]:
    """A column's names in an instrument table. One with a study or trait axis has a name for each of `along`."""
    if column.role == "mask" or column.axes.count("snp") != 1:
        return []
    if column.axes == SNP:
        return [name]
    return [f"{name.removesuffix(column.side)}_{each}" for each in along]


def overlap_names(studies: Sequence[str]) -> dict[tuple[int, int], str]:
    """The columns of an instrument table that hold the errors' correlation for each two of several studies."""
    return {(a, b): f"rho_{studies[a]}_{studies[b]}" for a, b in itertools.combinations(range(len(studies)), 2)}
