"""int2MR's likelihood with the variants' own effects integrated out, in three forms.

With the slopes a = (1, β + ρ_k·β_int), a variant's estimates are N(0, σγ²·a·aᵀ + diag(0, σ_k²) + S·C·S).
A form takes `slopes` [pair, study] and `variances` [pair, 1 + study], σγ² first, and its own data columns.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchmr.engine.ld import ld_factor
from torchmr.inference.gaussian import (
    LOG_2,
    LOG_2PI,
    bordered,
    dense_gradient,
    dense_log_density,
    mixture_gradient,
    mixture_log_density,
)


@dataclass(frozen=True)
class Independent:
    """C is the identity, so the covariance is diagonal plus rank one, and needs no factorisation."""

    @staticmethod
    def columns(beta: Tensor, se: Tensor, mask: Tensor) -> list[Tensor]:
        used = mask.double()
        precision = used / se[:, 0].square()
        fixed = (2 * se[:, 0].log() + beta.shape[1] * LOG_2PI) * used
        x, y = beta[:, 0], beta[:, 1:].contiguous()
        return [x.contiguous(), precision, y, se[:, 1:].square().contiguous(), used[:, None], fixed.sum(1)]

    def value(self, slopes: Tensor, variances: Tensor, *data: Tensor) -> Tensor:
        return self._pass(slopes, variances, *data)[0]

    def gradient(self, slopes: Tensor, variances: Tensor, *data: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The value and its gradients, as expectations over each variant's γ given its estimates."""
        value, mean, spread, precision, weighted, pull = self._pass(slopes, variances, *data)
        by_slope = (pull * mean).addcmul_(weighted, spread, value=-1).sum(2)
        by_direct = pull.square_().addcmul_(weighted.square_(), spread).sub_(precision).sum(2)
        scale = variances[:, :1]
        by_scale = (spread.addcmul_(mean, mean).sub_(scale[..., None])).sum(2) / scale.square()
        return value, by_slope, torch.cat([by_scale, by_direct], 1) / 2

    def _pass(self, slopes: Tensor, variances: Tensor, *data: Tensor) -> tuple[Tensor, ...]:
        x, x_precision, y, noise, used, fixed = data
        x, x_precision, slopes, scale = x[:, None], x_precision[:, None], slopes[..., None], variances[:, :1, None]
        total = noise + variances[:, 1:, None]
        precision = used / total
        weighted = precision * slopes
        gain = ((weighted * slopes).sum(1, keepdim=True) + x_precision) * scale + 1
        spread = scale / gain
        mean = torch.addcmul((weighted * y).sum(1, keepdim=True), x, x_precision) * spread
        residual = torch.addcmul(y, slopes, mean, value=-1)
        pull = residual * precision
        # The quadratic form as a sum of squares, which loses no digits when the instruments are strong.
        own = torch.addcmul(mean.square() / scale, (x - mean).square(), x_precision).add(gain.log2(), alpha=LOG_2)
        studies = torch.addcmul(pull * residual, total.log2(), used, value=LOG_2)
        return -0.5 * (own.sum((1, 2)) + studies.sum((1, 2)) + fixed), mean, spread, precision, weighted, pull


@dataclass(frozen=True)
class Overlapping:
    """The studies' errors are correlated."""

    @staticmethod
    def columns(beta: Tensor, se: Tensor, mask: Tensor, noise_corr: Tensor) -> list[Tensor]:
        return [bordered(beta, noise_corr[..., None] * se[:, :, None] * se[:, None]), mask.double()]

    def value(self, slopes: Tensor, variances: Tensor, *data: Tensor) -> Tensor:
        return (mixture_log_density(*self._arguments(slopes, variances, data[0])) * data[1]).sum(1)

    def gradient(self, slopes: Tensor, variances: Tensor, *data: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        value, by_matrix, *_ = mixture_gradient(*self._arguments(slopes, variances, data[0]), data[1])
        return value, *_chain(slopes, variances, by_matrix.sum(3)[:, :-1, :-1])

    def _arguments(self, slopes: Tensor, variances: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        ones = torch.ones_like(variances)[..., None]  # a mixture of one component, which adds nothing
        return matrix + pad(_genetic(slopes, variances), (0, 1, 0, 1))[..., None], 0 * ones[..., None], ones


@dataclass(frozen=True)
class Linked:
    """The variants are correlated too. Independent LD blocks are packed into bins of one size.

    With R = L·Lᵀ, the whitened scores L⁻¹·z_k are Lᵀ·S_k⁻¹·truth plus errors that are independent between
    variants, which keeps the covariance well conditioned however strong the LD is.
    """

    @staticmethod
    def columns(beta: Tensor, se: Tensor, mask: Tensor, noise_corr: Tensor, ld: Tensor) -> list[Tensor]:
        places = _bins(ld, mask)  # [pair, bin, slot]; -1 is empty
        used, places = places >= 0, places.clamp(min=0)
        pairs = torch.arange(len(places), device=places.device)[:, None, None]
        factor, _ = ld_factor(ld[pairs[..., None], places[..., None], places[..., None, :]], used)
        scores, inverse = (values.mT[pairs, places] * used[..., None] for values in (beta / se, 1 / se))
        white = torch.linalg.solve_triangular(factor, scores, upper=False).mT.flatten(2)
        loads = (inverse[..., None] * factor[..., None, :]).flatten(3)  # [pair, bin, variant, source · slot]
        sources, empty = beta.shape[1], (~used).sum((1, 2))
        # The change of variables, less what the empty slots add.
        fixed = (se.log() * mask[:, None]).sum((1, 2)) + sources * factor.diagonal(dim1=2, dim2=3).log().sum((1, 2))
        return [white, loads.mT @ loads, noise_corr, empty * (noise_corr.logdet() + sources * LOG_2PI) / 2 - fixed]

    def value(self, slopes: Tensor, variances: Tensor, *data: Tensor) -> Tensor:
        white, gram, noise_corr, offset = data
        return dense_log_density(white, self._covariance(slopes, variances, gram, noise_corr)).sum(1) + offset

    def gradient(self, slopes: Tensor, variances: Tensor, *data: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        white, gram, noise_corr, offset = data
        value, by_covariance = dense_gradient(white, self._covariance(slopes, variances, gram, noise_corr))
        by_genetic = _by_source(by_covariance.mul_(gram), noise_corr.shape[1]).sum((1, 3, 5))
        return value.sum(1) + offset, *_chain(slopes, variances, by_genetic)

    def _covariance(self, slopes: Tensor, variances: Tensor, gram: Tensor, noise_corr: Tensor) -> Tensor:
        covariance = _by_source(gram, noise_corr.shape[1]) * _genetic(slopes, variances)[:, None, :, None, :, None]
        covariance.diagonal(dim1=3, dim2=5).add_(noise_corr[:, None, :, :, None])
        return covariance.view_as(gram)


Form = Independent | Overlapping | Linked


def marginal(
    beta: Tensor, se: Tensor, mask: Tensor, noise_corr: Tensor | None, ld: Tensor | None
) -> tuple[Form, list[Tensor]]:
    """The cheapest form that fits the data [pair, 1 + study, snp], and its columns."""
    if ld is not None:
        identity = torch.eye(beta.shape[1], dtype=beta.dtype, device=beta.device).expand(len(beta), -1, -1)
        return Linked(), Linked.columns(beta, se, mask, identity if noise_corr is None else noise_corr, ld)
    if noise_corr is not None:
        return Overlapping(), Overlapping.columns(beta, se, mask, noise_corr)
    return Independent(), Independent.columns(beta, se, mask)


def _genetic(slopes: Tensor, variances: Tensor) -> Tensor:
    """σγ²·a·aᵀ + diag(0, σ_k²)."""
    a = pad(slopes, (1, 0), value=1.0)
    return variances[:, :1, None] * a[:, :, None] * a[:, None] + pad(variances[:, 1:], (1, 0)).diag_embed()


def _chain(slopes: Tensor, variances: Tensor, by_genetic: Tensor) -> tuple[Tensor, Tensor]:
    """From a gradient in `_genetic` to those in the slopes and variances."""
    a = pad(slopes, (1, 0), value=1.0)
    along = (by_genetic * a[:, None]).sum(2)
    by_variance = torch.cat([(along * a).sum(1, keepdim=True), by_genetic.diagonal(dim1=1, dim2=2)[:, 1:]], 1)
    return 2 * variances[:, :1] * along[:, 1:], by_variance


def _by_source(matrix: Tensor, sources: int) -> Tensor:
    """[pair, bin, source, slot, source, slot]."""
    slots = matrix.shape[3] // sources
    return matrix.unflatten(3, (sources, slots)).unflatten(2, (sources, slots))


def _bins(ld: Tensor, mask: Tensor) -> Tensor:
    """Pack each pair's connected sets of variants, largest first, into bins as wide as the largest of all."""
    from scipy.sparse.csgraph import connected_components

    links, used = (ld.detach() != 0).cpu().numpy(), mask.cpu().numpy()
    groups = []
    for link, kept in zip(links, used, strict=True):
        count, labels = connected_components(link & kept & kept[:, None], directed=False)
        groups.append(sorted((np.flatnonzero((labels == i) & kept) for i in range(count)), key=len, reverse=True))
    width = max([1, *(len(own[0]) for own in groups if own)])
    orders = []
    for own in groups:
        order: list[int] = []
        for group in own:
            room = -len(order) % width
            order += [-1] * (room if len(group) > room else 0) + group.tolist()
        orders.append(order)
    bins = max([1, *(math.ceil(len(order) / width) for order in orders)])
    padded = [order + [-1] * (bins * width - len(order)) for order in orders]
    return torch.tensor(padded, dtype=torch.int64, device=mask.device).view(len(orders), bins, width)
