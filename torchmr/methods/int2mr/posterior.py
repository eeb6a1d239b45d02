"""int2MR's priors, and its posterior over unconstrained parameters."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad, softplus

from torchmr.data.block import Block
from torchmr.engine.bayes.posterior import Posterior
from torchmr.engine.likelihood import typical_size
from torchmr.engine.terms import Columns
from torchmr.inference.objective import Differenced, Problems, Value, Vector
from torchmr.inference.resample import quantiles
from torchmr.methods.int2mr.marginal import Form, Linked, marginal
from torchmr.methods.int2mr.selection import Chosen

WIDE = 100.0  # the effects' prior sd, in ratios of the outcome's to the exposure's typical effect
LINEAR_FROM = 40  # where softplus is the identity to rounding


class Prior(NamedTuple):
    """`scales` [pair, 1 + study] are half-Cauchy scales of the sds, or with a `shape` the inverse gamma's."""

    shape: float | None
    scales: Tensor
    precision: Tensor  # [pair], of β and β_int; 0 is flat

    @classmethod
    def scaled(cls, block: Block, exposure: float | None, direct: float | None, effect: float | None) -> "Prior":
        beta, se, mask = block.stacked("beta"), block.stacked("se"), block["mask"][:, None]
        squares = beta.square().sum(2) / block["n_snps"][:, None].clamp(min=1)
        (noise,) = quantiles(se[:, 1:].square().masked_fill(~mask, math.nan), (0.5,))
        # Outcome effects that are all exactly 0 would otherwise pin β there.
        outcome = torch.where(squares[:, 1:].sum(1) > 0, squares[:, 1:].mean(1), noise.mean(1))
        found = squares[:, :1].sqrt(), noise.sqrt(), WIDE * (outcome / squares[:, 0]).sqrt()
        given = exposure, direct, effect
        first, rest, sd = (
            own if fixed is None else torch.full_like(own, fixed) for own, fixed in zip(found, given, strict=True)
        )
        return cls(None, torch.cat([first, rest], 1), sd**-2)

    @classmethod
    def inverse_gamma(cls, block: Block, shape: float, scale: float, effect: float | None) -> "Prior":
        scales = block["proportion"].new_full((len(block.index), block["proportion"].shape[1] + 1), scale)
        return cls(shape, scales, torch.full_like(scales[:, 0], 0.0 if effect is None else effect**-2))


@dataclass(frozen=True)
class Density(Differenced):
    """The parameters are β, β_int and one u for each sd, which is resolution·softplus(u).

    An sd's posterior often reaches down to 0, where its logarithm has a long tail. Softplus is logarithmic only
    below the resolution, the size at which the data can no longer tell the sd from 0.
    """

    form: Form
    shape: float | None
    chosen: bool = False  # whether the last of the data are those of a `Chosen`

    @property
    def never_waits(self) -> bool:
        return not isinstance(self.form, Linked)

    def value(self, theta: Vector, *data: Tensor) -> Value:
        (shares, resolution, scales, precision, *columns), chosen = self._split(data)
        slopes, sds = self._unpack(theta, shares, resolution)
        value = self.form.value(slopes, sds.square(), *columns)
        if chosen is not None:
            value = value + chosen.value(sds[:, 0].square())
        return value + self._prior(theta, sds, scales, precision)

    def gradient(self, theta: Vector, *data: Tensor) -> tuple[Value, Vector]:
        (shares, resolution, scales, precision, *columns), chosen = self._split(data)
        slopes, sds = self._unpack(theta, shares, resolution)
        variances, share = sds.square(), theta[2:].T.sigmoid()
        value, by_slope, by_variance = self.form.gradient(slopes, variances, *columns)
        if chosen is not None:
            value = value + chosen.value(variances[:, 0])
            by_variance = by_variance + pad(chosen.slope(variances[:, 0])[:, None], (0, shares.shape[1]))
        if self.shape is None:
            by_variance = by_variance - 1 / (scales.square() + variances)
        else:
            by_variance = by_variance + (scales / variances - self.shape - 0.5) / variances
        by_effect = torch.stack([by_slope.sum(1), (by_slope * shares).sum(1)]) - precision * theta[:2]
        by_u = (2 * by_variance * sds * resolution - 1) * share + 1
        return value + self._prior(theta, sds, scales, precision), torch.cat([by_effect, by_u.T])

    def _split(self, data: tuple[Tensor, ...]) -> tuple[tuple[Tensor, ...], Chosen | None]:
        last = len(Chosen._fields)
        return (data[:-last], Chosen(*data[-last:])) if self.chosen else (data, None)

    def _unpack(self, theta: Tensor, shares: Tensor, resolution: Tensor) -> tuple[Tensor, Tensor]:
        slopes = torch.addcmul(theta[0, :, None], shares, theta[1, :, None])
        return slopes, resolution * softplus(theta[2:].T, threshold=LINEAR_FROM)

    def _prior(self, theta: Tensor, sds: Tensor, scales: Tensor, precision: Tensor) -> Tensor:
        if self.shape is None:
            loss = (sds / scales).square().log1p()
        else:
            loss = (2 * self.shape + 1) * sds.log() + scales / sds.square()
        return (logsigmoid(theta[2:].T) - loss).sum(1) - precision * theta[:2].square().sum(0) / 2


def units_of(block: Block) -> Tensor:
    """A unit for the exposure and one shared by the studies, as [pair, 1 + study]."""
    mask, se = block["mask"], block.stacked("se")[:, 1:]
    outcome = typical_size(se.flatten(1), mask[:, None].expand_as(se).flatten(1))
    return torch.cat([typical_size(block["beta_exposure"], mask)[:, None], outcome[:, None].expand(-1, se.shape[1])], 1)


def standardised(block: Block, units: Tensor) -> tuple[Tensor, Tensor]:
    mask = block["mask"][:, None]
    return block.stacked("beta") * mask / units[..., None], torch.where(
        mask, block.stacked("se") / units[..., None], 1.0
    )


def moments(beta: Tensor, se: Tensor, mask: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """Rough effects [pair, 2] and variances [pair, 1 + study] to start from."""
    x, y, weight = beta[:, :1], beta[:, 1:], mask[:, None] / se.square()
    information = (weight[:, 1:] * x.square()).sum(2) + 1e-100
    slopes = (weight[:, 1:] * x * y).sum(2) / information
    total = information.sum(1, keepdim=True)
    share, slope = ((information * values).sum(1, keepdim=True) / total for values in (shares, slopes))
    leverage = information * (shares - share)
    interaction = (leverage * slopes).sum(1, keepdim=True) / (leverage * (shares - share)).sum(1, keepdim=True)
    residual = torch.cat([x, y - slopes[..., None] * x], 1)
    noise = torch.cat([se[:, :1].square(), se[:, 1:].square() + (slopes[..., None] * se[:, :1]).square()], 1)
    excess = (weight * (residual.square() - noise)).sum(2) / weight.sum(2)
    return torch.cat([slope - interaction * share, interaction], 1), excess.clamp(min=0)


class Int2Posterior(Posterior):
    def __init__(self, block: Block, noise_corr: Tensor | None, prior: Prior, chosen: Chosen | None = None) -> None:
        mask, shares, self.scale = block["mask"], block["proportion"], units_of(block)
        beta, se = standardised(block, self.scale)
        self.units = (self.scale[:, 1:2] / self.scale[:, :1]).expand(-1, 2)
        self.resolution = (mask[:, None] / se**4).sum(2) ** -0.25
        scales = prior.scales / self.scale ** (1 if prior.shape is None else 2)
        form, columns = marginal(beta, se, mask, noise_corr, block.columns.get("ld"))
        data = [shares, self.resolution, scales, prior.precision * self.units[:, 0].square(), *columns]
        chosen = None if chosen is None else chosen.in_units(self.scale[:, 0])
        data += chosen or ()
        with torch.no_grad():
            effects, variances = moments(beta, se, mask, shares)
            if chosen is not None:
                variances[:, 0] = torch.where(chosen.precision > 0, chosen.centre, variances[:, 0])
            if prior.shape is not None:
                variances = variances + 2 * scales / block["n_snps"][:, None]
            relative = (variances / self.resolution.square() + 1).sqrt()
            start = torch.cat([effects, relative + (-(-relative).expm1()).log()], 1).T.contiguous()
        self.problems = Problems.unbounded(Density(form, prior.shape, chosen is not None), data, start)

    def parameters(self, theta: Tensor, rows: Tensor) -> Columns:
        effects = theta[..., :2] * self.units[rows, None, None]
        sds = softplus(theta[..., 2:], threshold=LINEAR_FROM) * (self.resolution * self.scale)[rows, None, None]
        return {
            "interaction": effects[..., 1],
            "group0": effects[..., 0],
            "group1": effects.sum(-1),
            "exposure_sd": sds[..., 0],
            "direct_sd": sds[..., 1:],
        }
