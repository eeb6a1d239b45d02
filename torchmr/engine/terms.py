"""The columns of a term of the results table."""

import math

import torch
from torch import Tensor

from torchmr.data.arrays import is_concrete
from torchmr.data.block import Block, dot
from torchmr.data.status import Status, flag
from torchmr.inference.tails import Z_95, chi2_log_p, normal_log_p, t_95, t_log_p

Columns = dict[str, Tensor]
FEW = 20  # degrees of freedom; with more, a test at 0.05 that refers to the normal rejects at most 6.5%


def p_columns(log_p: Tensor, prefix: str = "") -> Columns:
    return {f"{prefix}pvalue": log_p.exp(), f"{prefix}neg_log10_p": (log_p / math.log(10)).abs()}


def normal_term(estimate: Tensor, se: Tensor, log_p: Tensor | None = None) -> Columns:
    """The standard columns for a normal estimate. `log_p` replaces the Wald test."""
    interval = {"ci_low": estimate - Z_95 * se, "ci_high": estimate + Z_95 * se}
    test = p_columns(normal_log_p(estimate / se) if log_p is None else log_p)
    return {"estimate": estimate, "se": se, **interval, **test}


def t_term(estimate: Tensor, se: Tensor, df: Tensor | None) -> Columns:
    """The standard columns for an estimate referred to the t distribution, or without `df` to the normal."""
    if df is None:
        return normal_term(estimate, se)
    half = t_95(df) * se
    interval = {"ci_low": estimate - half, "ci_high": estimate + half}
    return {"estimate": estimate, "se": se, **interval, **p_columns(t_log_p(estimate / se, df))}


def spread_df(df: Tensor, widening: Tensor) -> Tensor | None:
    """The degrees of freedom of a variance that the spread of a few variants multiplied by `widening`.

    Only the part above 1 is estimated, so they are infinite without it, and fall to `df` as it comes to dominate.
    None says that all are infinite.
    """
    many = df > FEW
    if many.is_cpu and is_concrete(many) and many.all():
        return None
    widening = widening.detach()
    own = (df * widening / (widening - 1)).floor()
    return own.masked_fill(many | (df < 1) | ~(widening > 1) | (own > 1000), math.inf)


def likeliest_spread_df(n: Tensor, widening: Tensor) -> Tensor | None:
    """The same for a spread that was fitted without allowing for the slope, and so tends to be too small."""
    return spread_df(n - 2, torch.where(widening > 1, widening * n / (n - 1), widening))


def heterogeneity(q: Tensor, df: Tensor, slope: Tensor, block: Block) -> Columns:
    """Q of a clean block, with its usual test, and one that allows for the errors of the exposure effects."""
    noise = dot(
        block["used_exposure"] * block["se_exposure"].square(), block["used_outcome"] / block["se_outcome"].square()
    )
    inflation = 1 + slope.square() * noise / block["n_snps"].clamp(min=1)
    return {"q": q, **p_columns(chi2_log_p(q, df), "q_"), **p_columns(chi2_log_p(q / inflation, df), "q_adjusted_")}


def only_estimate(columns: Columns) -> Columns:
    """Where the standard error has no gradient, one through the estimate alone would be wrong for the rest."""
    return {name: value if name == "estimate" else value.detach() for name, value in columns.items()}


def screen_exposure(block: Block, status: Tensor) -> Tensor:
    return flag(Status.NO_EXPOSURE_EFFECT, (block["beta_exposure"] == 0).all(1), status)


def no_answer(values: Tensor) -> float:
    """What stands for no answer: NaN, False, or -1 for a code."""
    return math.nan if values.is_floating_point() else False if values.dtype == torch.bool else -1


def blank(columns: Columns, failed: Tensor) -> Columns:
    """The columns without the answers of the pairs that failed."""
    if failed.is_cpu and is_concrete(failed) and not failed.any():  # on a GPU, asking would cost more than it saves
        return dict(columns)
    return {
        name: value.masked_fill(failed.view((*failed.shape, *[1] * (value.ndim - failed.ndim))), no_answer(value))
        for name, value in columns.items()
    }
