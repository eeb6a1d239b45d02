"""Why a pair has no answer, or a doubtful one."""

from enum import IntEnum

from torch import Tensor


class Status(IntEnum):
    """The code in `result.status`. Tables show its name in lower case."""

    OK = 0
    TOO_FEW_VARIANTS = 1
    NO_EXPOSURE_EFFECT = 2
    NOT_CONVERGED = 3
    UNSTABLE_RESAMPLING = 4
    BACKGROUND_TOO_SMALL = 5
    BACKGROUND_MISMATCH = 6
    SINGULAR_LD = 7
    NUMERICAL_FAILURE = 8
    BACKGROUND_FILTERED = 9
    POOR_MIXING = 10
    DIVERGENT = 11
    TOO_FEW_VALID = 12
    AMBIGUOUS = 13
    NO_SAMPLE_SIZE = 14
    TOO_FEW_PEOPLE = 15
    NO_TIPPING_POINT = 16
    NOT_APPLICABLE = 17
    COLLINEAR = 18
    WEAK_INSTRUMENTS = 19
    INPUT_ERROR = 20
    SAME_STUDY = 21
    INCOMPLETE_VARIANTS = 22
    CORRELATED_VARIANTS = 23
    SELECTION_MISMATCH = 24
    STRONG_OVERLAP = 25
    UNKNOWN_SCALE = 26
    NO_CREDIBLE_SET = 27
    LD_MISMATCH = 28
    UNSUPPORTED_SIGNAL = 29
    LEAD_MISSING = 30

    @property
    def label(self) -> str:
        return self.name.lower()

    @property
    def meaning(self) -> str:
        return _MEANINGS[self]


def flag(cause: Status, condition: Tensor, status: Tensor) -> Tensor:
    """Set a status where the condition holds, unless there is an earlier one."""
    return status.masked_fill(condition & (status == 0), cause.value)


_MEANINGS = {
    Status.OK: "the fit is complete",
    Status.TOO_FEW_VARIANTS: "the pair has fewer usable variants than the method needs",
    Status.NO_EXPOSURE_EFFECT: "too few variants have any effect on the exposure",
    Status.NOT_CONVERGED: "the solver did not reach an optimum",
    Status.UNSTABLE_RESAMPLING: "over 5% of the refits failed, so what rests on them is missing",
    Status.BACKGROUND_TOO_SMALL: "the background has under 50 usable variants with a p above 0.5, or 1,000 for cause",
    Status.BACKGROUND_MISMATCH: "the background's standard errors are on another scale than the instruments'",
    Status.SINGULAR_LD: "the LD matrix of the variants used is not a positive definite correlation matrix",
    Status.NUMERICAL_FAILURE: "the estimate is not finite, or the outcome has no variation left",
    Status.BACKGROUND_FILTERED: "the background was filtered on p-values, which hides what it should show",
    Status.POOR_MIXING: "the chains disagree or have too few effective draws, so the numbers are unreliable",
    Status.DIVERGENT: "over 0.5% of the sampler's trajectories diverged, so the numbers may be biased",
    Status.TOO_FEW_VALID: "too few variants were judged valid, which includes being strong enough",
    Status.AMBIGUOUS: "another slope has about as many valid variants, or stronger ones; see the 'alternative' row",
    Status.NO_SAMPLE_SIZE: "the method needs sample sizes, and some are missing; see --read STUDY.n=N",
    Status.TOO_FEW_PEOPLE: "there are no more people with complete data than instruments and covariates",
    Status.NO_TIPPING_POINT: "no value of the parameter brings the estimate to 0",
    Status.NOT_APPLICABLE: "the pair has no such term, and the table no such row",
    Status.COLLINEAR: "the exposure effects cannot be told apart from each other, or from an intercept",
    Status.WEAK_INSTRUMENTS: "the variants are too weak for this method, so any estimate is doubtful",
    Status.INPUT_ERROR: "a file of the pair could not be read or matched; the reason says why",
    Status.SAME_STUDY: "the exposure and the outcome are the same study",
    Status.INCOMPLETE_VARIANTS: "some variants lack a value that the method needs, such as a frequency or prevalence",
    Status.CORRELATED_VARIANTS: "close variants were fitted as independent; clump them, or give their LD",
    Status.SELECTION_MISMATCH: "over a fifth of the variants miss the threshold that is said to have chosen them",
    Status.STRONG_OVERLAP: "the allowance for overlap is too large for this method to be sure of; use conditional",
    Status.UNKNOWN_SCALE: "a trait's scale is not known, and it was taken to be quantitative; state its scale",
    Status.NO_CREDIBLE_SET: "a trait has no signal that can be fine-mapped",
    Status.LD_MISMATCH: "the z-scores or sample sizes do not fit the LD; check the alleles and the panel's ancestry",
    Status.UNSUPPORTED_SIGNAL: "the panel is too small to tell this signal from an error in its LD",
    Status.LEAD_MISSING: "a trait's strongest variant in the region could not be used, and the rest are far weaker",
}
