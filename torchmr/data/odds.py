"""Odds ratios that stand where their logarithms should."""

import numpy as np

LEAST_ROWS = 3
CENTRE = (0.8, 1.6)  # higher where each effect is given for its risk allele


def look_like_odds(effects: np.ndarray) -> bool:
    """Whether some effects are all positive and centred near 1."""
    known = effects[np.isfinite(effects)]
    return len(known) >= LEAST_ROWS and known.min() > 0 and bool(CENTRE[0] < np.median(known) < CENTRE[1])


@np.errstate(all="ignore")
def are_odds(effects: np.ndarray, se: np.ndarray, p: np.ndarray) -> bool:
    """The p-values decide if there are any. Otherwise, effects that only their logarithms make believable do."""
    from scipy.special import ndtri

    if not (effects > 0).all():
        return False
    as_given, logged, reported = effects / se, np.abs(np.log(effects)) / se, -ndtri(p / 2)
    if (told := np.isfinite(reported)).any():
        fits_log = np.abs(logged - reported) < 0.5 + 0.3 * reported
        return bool((fits_log & (as_given > 1 + 2 * reported))[told].mean() > 0.5)
    return (
        look_like_odds(effects) and effects.min() < effects.max() and np.median(as_given) > 10 + 3 * np.median(logged)
    )
