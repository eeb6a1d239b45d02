"""The checks of an instrument table's rows, for data that came as arrays. `columns` have every batch axis."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from torchmr.data.block import usable
from torchmr.data.labels import Labels
from torchmr.data.odds import are_odds, look_like_odds
from torchmr.data.repeats import repeats
from torchmr.data.table import MISSING


def once_each(snp: Labels, shape: tuple[int, ...], columns: Mapping[str, Tensor]) -> Tensor | None:
    """The mask [*batch, snp] under which no variant counts twice, if one does."""
    codes = np.where(np.append(snp.names.astype(str).str.lower().isin(MISSING), True)[snp.codes], -1, snp.codes)
    ordered = np.sort(np.broadcast_to(codes, (*codes.shape[:-1], shape[-1])))
    if not ((ordered[..., 1:] == ordered[..., :-1]) & (ordered[..., 1:] >= 0)).any():
        return None

    def flat(column: Tensor) -> np.ndarray:
        return column.detach().cpu().expand(*shape, *column.shape[len(shape) :]).reshape(math.prod(shape), -1).numpy()

    beta, se = (
        np.hstack([flat(v.double()) for k, v in columns.items() if k.startswith(kind)]) for kind in ("beta", "se")
    )
    kept = flat(columns["mask"])[:, 0].copy() if "mask" in columns else np.ones(len(beta), dtype=bool)
    codes = np.broadcast_to(codes, shape).ravel()
    rows = np.flatnonzero(kept & (codes >= 0) & usable(beta, se).all(1))
    keys = rows // shape[-1] * len(snp.names) + codes[rows]
    for places in repeats(keys, lambda some: [*beta[rows[some]].T, *se[rows[some]].T]):
        kept[rows[places]] = False
    return torch.from_numpy(kept).view(shape)


def check_odds(columns: Mapping[str, Tensor]) -> None:
    """Judged on the first pair. Effects near 1 on both sides are more likely in large units than odds ratios."""
    first = (0,) * (columns["beta_outcome"].ndim - 1)
    x, y, se = (columns[name][first].numpy() for name in ("beta_exposure", "beta_outcome", "se_outcome"))
    known = usable(y.astype(float), se.astype(float)) & np.isfinite(x)
    x, y, se = x[known], y[known], se[known]
    if look_like_odds(y) and np.median(np.abs(x)) < 0.3 and are_odds(y, se, np.full(len(y), np.nan)):
        raise ValueError(
            "beta_outcome looks like odds ratios. Give their logarithms, with the standard errors of those. If they "
            "are not odds ratios, say so with outcome_scale='linear'."
        )
