"""Instrument strength: conditional F with several exposures, and I²GX."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchmr.data.block import Block, dot
from torchmr.data.status import Status, flag
from torchmr.data.summary import Row, number
from torchmr.engine.ld import ld_factor, whiten

REWEIGHTINGS = 10
LEAST_F = 10  # the usual bound on weak instruments


@torch.no_grad()
def conditional_f(beta: Tensor, se: Tensor, mask: Tensor, noise_corr: Tensor | None) -> Tensor:
    """Each exposure's F given the others (Sanderson, Spiller and Bowden 2021), from [pair, exposure, snp].

    It is the heterogeneity left when the exposure's effects are regressed on the others', over its degrees of
    freedom. The weights are the inverse variances of the residuals. For one exposure it is the mean F.
    """
    size = beta.shape[1]
    identity = torch.eye(size, dtype=beta.dtype, device=beta.device)
    scale = se.masked_fill(~mask[:, None], 0).sum(2, keepdim=True) + 1e-300
    beta, se, others = beta / scale, se / scale, 1 - identity
    noise = ((identity if noise_corr is None else noise_corr)[..., None] * se[:, :, None] * se[:, None]).flatten(1, 2)
    products = (beta[:, :, None] * beta[:, None]).flatten(1, 2)
    contrasts = identity.expand(len(beta), -1, -1)
    for turn in range(REWEIGHTINGS + 1):
        weights = mask[:, None] / ((contrasts[..., None] * contrasts[:, :, None]).flatten(2) @ noise)
        if turn < REWEIGHTINGS:
            moments = (weights @ products.mT).unflatten(2, (size, size))
            normal = moments * others[:, :, None] * others[:, None] + identity.diag_embed()
            target = moments.diagonal(dim1=1, dim2=2).mT * others
            contrasts = identity - torch.linalg.solve_ex(normal, target[..., None])[0][..., 0]
    return (weights * (contrasts @ beta).square()).sum(2) / (mask.sum(1, keepdim=True) - size + 1)


def describe_strength(rows: Mapping[Any, Row]) -> str:
    strengths = {row["exposure"]: row["conditional_f"] for row in rows.values()}
    return f"conditional F: {', '.join(f'{trait} {number(value, 3)}' for trait, value in strengths.items())}."


def mean_f(block: Block) -> Tensor:
    """Of a clean block. With LD it is the variants' joint F, to which copies of one signal add nothing."""
    z, used = block["beta_exposure"] / block["se_exposure"], block["used_outcome"]
    if "ld" not in block:
        return dot(z.square(), used) / block["n_snps"].clamp(min=1)
    (z,) = whiten(ld_factor(block["ld"], block["used_exposure"] * used)[0], z * used)
    return z.square().sum(-1) / block["n_snps"].clamp(min=1)


def flag_diluted(f: Tensor, estimate: Tensor, se: Tensor, status: Tensor) -> Tensor:
    """Correlated variants can each be strong and yet be weak together. A slope is diluted by about 1/F of itself."""
    return flag(
        Status.WEAK_INSTRUMENTS, (f < LEAST_F) & (estimate.abs() > se * (f - 1)) & (estimate.abs() > 2 * se), status
    )


@torch.no_grad()
def i2_gx(x: Tensor, sx: Tensor, sy: Tensor, kept: Tensor, used: Tensor) -> Tensor:
    """The share of the spread of |x|/sy that is not measurement error, over the variants both `kept` and `used`."""
    precision = kept / sx.square()
    q = dot(precision * x.square(), used) - dot(precision * x.abs(), used * sy).square() / dot(
        precision, used * sy * sy
    )
    return (1 - (dot(kept, used) - 1) / q.clamp(min=0)).clamp(min=0)
