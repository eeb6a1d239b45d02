"""Logarithms of tail probabilities, accurate where the probabilities themselves underflow."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from torchmr.inference.operators import LIBRARY, operator

Z_95 = 1.959963984540054  # half the width of a 95% normal interval
UNDERFLOW = 1e-280
FRACTION_TERMS, FAR_TERMS = 40, 12  # where a probability underflows, a continued fraction settles within ten
SERIES_FROM = 35.0  # where three terms give eight digits
SADDLE_STEPS = 12
COPIED_UP_TO = 50_000  # values; for more, SciPy on the host is slower than a fraction on the GPU


def _opaque(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """An elementwise function without a gradient as one operator, which vmap and torch.compile need not trace."""
    arguments = ", ".join(f"Tensor {argument}" for argument in inspect.signature(function).parameters)
    whole = operator(
        f"{function.__name__}({arguments}) -> Tensor",
        lambda *values: function(*values).contiguous(),
        lambda *values: values[0].new_empty(values[0].shape),
    )

    def mapped(info: Any, axes: tuple[int | None, ...], *values: Tensor) -> tuple[Tensor, int]:
        moved = (value if axis is None else value.movedim(axis, 0) for value, axis in zip(values, axes, strict=True))
        return whole(*torch.broadcast_tensors(*moved)), 0

    torch.library.register_vmap(whole, mapped, lib=LIBRARY)
    return lambda *values: whole(*torch.broadcast_tensors(*[value.detach().double() for value in values]))


def normal_log_p(z: Tensor) -> Tensor:
    """log P(|Z| > |z|)."""
    # Through erfcx, which neither underflows nor loses its gradient in the tail.
    scaled = z.abs() / math.sqrt(2)
    return torch.special.erfcx(scaled).log() - scaled.square()


def mills_ratio(z: Tensor) -> Tensor:
    """P(Z > z) over the density at z, for z above −37. It is twice as quick as through erfcx."""
    near, far = z.clamp(max=SERIES_FROM) * math.sqrt(0.5), z.clamp(min=SERIES_FROM).reciprocal()
    return (
        near.erfc()
        * near.square().exp()
        * _mills_series(far)
        * (math.sqrt(math.pi / 2) / _mills_series(1 / SERIES_FROM))
    )


def _mills_series(inverse: Any) -> Any:
    square = inverse * inverse
    return inverse * (1 + square * (3 * square - 1))


def normal_z(log_p: Tensor) -> Tensor:
    """The inverse of `normal_log_p`."""
    far = (-2 * log_p - (-math.pi * log_p).log()).sqrt()
    return torch.where(log_p < math.log(UNDERFLOW), far, torch.special.ndtri(log_p.exp() / 2).abs())


@_opaque
def chi2_log_p(statistic: Tensor, df: Tensor) -> Tensor:
    """log P(χ²(df) > statistic)."""
    a, x = df / 2, statistic / 2
    p = torch.special.gammaincc(a, x)
    far = p < UNDERFLOW
    log_p = p.log()
    if far.any():
        a, x = a[far], x[far]
        # Legendre's continued fraction for the upper incomplete gamma function.
        fraction = torch.zeros_like(x)
        for n in range(FAR_TERMS, 0, -1):
            fraction = n * (a - n) / (x + 2 * n + 1 - a + fraction)
        value = a * x.log() - x - a.lgamma() - (x + 1 - a + fraction).log()
        log_p[far] = value.masked_fill(x.isinf(), -math.inf)
    return log_p


def weighted_chi2_log_p(statistic: Tensor, weights: Tensor) -> Tensor:
    """log P(Σ weights·χ²(1) > statistic) by the saddlepoint, for [problem, term] weights."""
    largest = weights.amax(1, keepdim=True)
    weights, q = weights / largest, (statistic[:, None] / largest).clamp(min=1e-100)
    # With u = 1 − 2ζ, 1/K′ is concave and rises in u, so Newton's method from the left cannot overshoot.
    u = q.reciprocal()
    for _ in range(SADDLE_STEPS):
        terms = weights / (1 - weights + weights * u)
        slope = terms.sum(1, keepdim=True)
        u = u + slope * (slope / q - 1) / terms.square().sum(1, keepdim=True)
    zeta, terms = (1 - u[:, 0]) / 2, weights / (1 - weights + weights * u)
    w = zeta.sign() * (2 * zeta * q[:, 0] + (1 - weights + weights * u).log().sum(1)).clamp(min=0).sqrt()
    v = zeta * (2 * terms.square().sum(1)).sqrt()
    total, squares = weights.sum(1), weights.square().sum(1)
    central = chi2_log_p(q[:, 0] * total / squares, total.square() / squares)
    return torch.where(zeta.abs() < 1e-4, central, torch.special.log_ndtr(-w - (v / w).log() / w))


def t_log_p(t: Tensor, df: Tensor) -> Tensor:
    """log P(|T(df)| > |t|), which is differentiable in t. An infinite df gives the normal's."""
    log_p = student_log_p(t, df)
    if not (t.requires_grad or torch.compiler.is_compiling() or torch._C._functorch.is_functorch_wrapped_tensor(t)):
        return log_p
    # The tail between t and a fixed copy of itself has no width, but by Simpson's rule it has the right derivatives.
    known, normal = log_p.isfinite() & df.isfinite(), log_p.isfinite() & df.isinf()
    size, df = torch.where(known | normal, t, 1.0).abs(), torch.where(known, df.double(), 1.0)
    fixed = size.detach()
    offset = ((df + 1) / 2).lgamma() - (df / 2).lgamma() - (df * math.pi).log() / 2 - torch.where(known, log_p, 0.0)
    points = (fixed, (fixed + size) / 2, size)
    first, middle, last = ((offset - (df + 1) / 2 * (at.square() / df).log1p()).exp() for at in points)
    return torch.where(normal, normal_log_p(size), log_p + ((fixed - size) * (first + 4 * middle + last) / 3).log1p())


@_opaque
def student_log_p(t: Tensor, df: Tensor) -> Tensor:
    if (finite := df.isfinite()).all():
        return _finite_log_p(t, df)
    return normal_log_p(t).masked_scatter(finite, _finite_log_p(t[finite], df[finite]))


def _finite_log_p(t: Tensor, df: Tensor) -> Tensor:
    if t.is_cuda and t.numel() > COPIED_UP_TO:
        return _t_by_fraction(t.abs(), df)
    from scipy.special import stdtr

    p = 2 * torch.as_tensor(stdtr(df.cpu().numpy(), -t.abs().cpu().numpy()), device=t.device)
    log_p, far = p.log(), p < UNDERFLOW
    if far.any():
        log_p[far] = _t_by_fraction(t[far].abs(), df[far])
    return log_p


def _t_by_fraction(t: Tensor, df: Tensor) -> Tensor:
    """By the continued fraction for I_x(df/2, 1/2), or near 0, where that is slow, for its complement."""
    near, log_ratio = t < 3, 2 * t.log() - df.log()
    log_x, log_rest = (logsigmoid(torch.where(near, sign * log_ratio, -sign * log_ratio)) for sign in (1, -1))
    a, b = torch.where(near, 0.5, df / 2), torch.where(near, df / 2, 0.5)
    x, fraction = log_x.exp(), torch.ones_like(t)
    for m in range(FRACTION_TERMS, -1, -1):
        fraction = 1 - (a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1)) / fraction
        if m:
            fraction = 1 + m * (b - m) * x / ((a + 2 * m - 1) * (a + 2 * m)) / fraction
    value = a * log_x + b * log_rest - a.log() - a.lgamma() - b.lgamma() + (a + b).lgamma() - fraction.log()
    return torch.where(near, (-value.exp()).log1p(), value).masked_fill(df <= 0, math.nan)


@_opaque
def t_95(df: Tensor) -> Tensor:
    """Half the width of a 95% t interval, for whole or infinite degrees of freedom."""
    from scipy.special import stdtrit

    whole = df.nan_to_num(1, 1).long().clamp(min=1)
    low, high = map(int, whole.aminmax()) if whole.numel() else (1, 0)
    table = torch.as_tensor(stdtrit(range(low, high + 1), 0.975), dtype=torch.float64, device=df.device)
    return table[whole - low].masked_fill(df.isinf(), Z_95)
