"""What a method needs and what it shows, and how a batch's variants were selected.

The pipeline, scans, the command line and the report serve a method from these, and never from its name.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

INSTRUMENTS, REGION = "instruments", "region"
INDEPENDENT_R2, INDEPENDENT_KB = 0.01, 1000  # clumping at least this strict leaves no LD that matters
BackgroundKind = Literal["pruned", "unpruned"]


@dataclass(frozen=True)
class Selection:
    """How the variants were chosen.

    `source` is "exposure" if by their p-values in the exposure's own study, "separate" if in another study, "given"
    if they came already chosen, and "region" if they are all the variants of a window. "rerandomised" is by the
    exposure's z-scores plus noise of sd `eta`, and then by the smallest standard errors.
    """

    source: Literal["exposure", "separate", "given", "region", "rerandomised"]
    p: float | None = None
    r2: float | None = None
    kb: float | None = None
    eta: float | None = None

    @property
    def independent(self) -> bool:
        return self.r2 is not None and self.r2 <= INDEPENDENT_R2 and (self.kb is None or self.kb >= INDEPENDENT_KB)


@dataclass(frozen=True)
class Needs:
    """The data that a method is run on.

    Parameters
    ----------
    data : type, optional
        `GroupedPairs`, `Traits` or `Cohort`. By default `Pairs`.
    cohort : bool
        Whether it also takes a `Cohort`.
    p : float, optional
        Its own threshold for instruments, in place of the analysis's.
    eta : float, optional
        The sd of the noise that is added to the z-scores before they meet that threshold.
    region : bool
        Whether it takes every variant of the exposure's region instead of instruments.
    ld : "refused", "optional", "required" or "shared"
        A method that refuses LD is given an independent subset of correlated variants. One that requires LD gets
        the correlations as they are, and an "optional" one gets them with the allowance for the panel's size.
        "shared" requires them too, but leaves them out of the blocks: `engine.regions` gives each matrix once.
    background : "pruned" or "unpruned", optional
        Random variants of the same studies, which reach `Method.prepare` if there are any.
    overlap : bool
        Whether it uses the correlation of the studies' errors, which the pipeline then estimates.
    uncorrected : bool
        Whether it allows for selection itself, and so takes data that `correct_selection` has not changed.
    columns, optional_columns
        The annotations that its blocks hold, such as "pos", "eaf_exposure" or "n_outcome".
    """

    data: Any = None
    cohort: bool = False
    p: float | None = None
    region: bool = False
    ld: Literal["refused", "optional", "required", "shared"] = "refused"
    background: BackgroundKind | None = None
    columns: tuple[str, ...] = ()
    optional_columns: tuple[str, ...] = ()
    eta: float | None = None
    overlap: bool = False
    uncorrected: bool = False

    @property
    def variant_set(self) -> str:
        """The name of its variants. Methods with the same name share them."""
        name = REGION if self.region else INSTRUMENTS if self.p is None else f"p={self.p!r}"
        name = name if self.eta is None else f"{name}, eta={self.eta!r}"
        # Variants whose LD has no known sign are dropped, which must not change what the other methods get.
        return f"{name} with LD" if self.requires_ld else name

    @property
    def requires_ld(self) -> bool:
        return self.ld in ("required", "shared")


@dataclass(frozen=True)
class Picture:
    """One of a method's pictures: the name of a function in `mr.plot`, or a function `draw(view, ax)` of its own."""

    draw: str | Callable[[Any, Any], object]
    caption: str


@dataclass(frozen=True)
class Shows:
    """How a method's results are presented.

    Parameters
    ----------
    values
        For a method without an estimate, the columns that are its answer.
    codes
        The words for each column that holds codes.
    variants
        The columns that hold a variant's place in its pair, for which a table has its name.
    optional_terms
        Terms that have a row only where they have an answer.
    pictures
    intercept : optional
        The column at which its line meets the axis in a scatter plot.
    verdict : optional
        A column of `codes` by which a scan's report sorts its hits.
    regression_on : "all" or "valid", optional
        The variants of which its estimate is a plain weighted regression, as the sensitivity analysis needs.
    """

    values: tuple[str, ...] = ()
    codes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    optional_terms: tuple[str, ...] = ()
    pictures: tuple[Picture, ...] = ()
    intercept: str | None = None
    regression_on: Literal["all", "valid"] | None = None
    variants: tuple[str, ...] = ()
    verdict: str | None = None

    @property
    def answer(self) -> str:
        """The column that is missing where there is no answer."""
        return self.values[0] if self.values else "estimate"
