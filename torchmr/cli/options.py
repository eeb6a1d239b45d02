"""The groups of options that several commands share."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from torchmr import defaults
from torchmr.cli.shared import Listed, Several, listed, number


@dataclass(frozen=True, kw_only=True)
class Choosing:
    """How instruments are chosen.

    Parameters
    ----------
    r2
        Variants with at least this r2 are clumped,
    kb
        if they are closer than this.
    region
        Select only within CHR:FROM-TO.
    genes
        A GTF, GFF3, BED or table of genes. Each exposure keeps to the window of the gene that its name gives.
    window
        The kb on each side of a gene, 500 by default.
    exclude
        MHC, CHR:FROM-TO, variants' ids, or files that list them. None of these variants is used.
    missing
        Drop the variants that the panel lacks, or clump them by distance.
    palindromes
        Orient A/T and C/G variants by frequency, assume the forward strand, or drop them.
    proxy_r2
        Use proxies with at least this r2 for variants that a study lacks; with --genes, 0.8 by default.
    """

    p: Annotated[
        float | None, Parameter(help=f"The largest p-value of an instrument; with a panel, {defaults.P:g} by default.")
    ] = None
    r2: float = defaults.R2
    kb: float = defaults.KB
    region: str | None = None
    genes: Path | None = None
    window: float | None = None
    exclude: Several = ()
    missing: Literal["drop", "distance"] = defaults.MISSING
    palindromes: Literal["frequency", "forward", "drop"] = defaults.PALINDROMES
    proxy_r2: float | None = None

    @property
    def options(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True, kw_only=True)
class Relating:
    """How several studies or traits relate.

    Parameters
    ----------
    proportion
        For int2mr: each outcome study to use and its share of group 1, such as men=1 women=0 both=0.5.
    traits
        For a table of several traits: their names in time order, separated by commas. By default all, in order.
    stages
        For flowmr: each trait's stage, the outcome's last, such as 0,0,1,2. By default each trait is its own stage.
    noise_corr
        A table of the correlations of the studies' errors, with their names as its header.
    rho
        For pairs: the correlation of the two studies' errors from sample overlap, 0 for none. By default it is what
        was estimated from genome-wide files.
    p_selection
        For pairs: the threshold that chose the variants in the exposure's own study, or 1 if they were chosen in
        other people. By default it is what prepare recorded, or what the variants show.
    """

    proportion: Several = ()
    traits: Listed = ()
    stages: Listed = ()
    noise_corr: Path | None = None
    rho: float | None = None
    p_selection: float | None = None

    @property
    def options(self) -> dict[str, Any]:
        return {
            "proportion": _shares(self.proportion) or None,
            "traits": listed(self.traits) or None,
            "stages": [number("--stages", stage) for stage in listed(self.stages)] or None,
            "noise_corr": self.noise_corr,
            "rho": self.rho,
            "p_selection": self.p_selection,
        }


CHOOSING, RELATING = Choosing(), Relating()
ChoosingOptions = Annotated[Choosing, Parameter(name="*")]
RelatingOptions = Annotated[Relating, Parameter(name="*")]


def _shares(settings: Sequence[str]) -> dict[str, float]:
    shares = {}
    for setting in listed(settings):
        name, equals, share = setting.partition("=")
        if not equals or name.strip() in shares:
            raise ValueError(f"Cannot use --proportion {setting}. Write NAME=SHARE once for each study, as in men=1.")
        shares[name.strip()] = number("--proportion", share)
    return shares
