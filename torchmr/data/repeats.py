"""A variant counts once in a pair. If its records disagree, none of them can be trusted."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd


def repeats(keys: np.ndarray, values: Callable[[np.ndarray], Sequence[np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """The places whose key's records disagree, and those that copy an earlier one. `values` gives some places'."""
    ordered = np.sort(keys)
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    if len(repeated) == 0:
        return np.arange(0), np.arange(0)
    places = np.flatnonzero(np.isin(keys, repeated))
    copies = pd.DataFrame(dict(enumerate([keys[places], *values(places)]))).duplicated().to_numpy()
    distinct = pd.Index(keys[places][~copies])
    return places[np.isin(keys[places], distinct[distinct.duplicated()])], places[copies]
