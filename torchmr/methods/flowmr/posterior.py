"""FLOW-MR's posterior, with the variants' own effects and the effects' prior variance integrated out.

Multiplying a variant's estimates by I − B leaves each trait's own effect plus noise. Their covariance is then
the transformed noise plus a diagonal of spike or slab variances, and the determinant of I − B is 1.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from torchmr.data.block import Block
from torchmr.engine.bayes.posterior import Posterior
from torchmr.engine.likelihood import typical_size
from torchmr.engine.terms import Columns
from torchmr.inference.draws import Draws
from torchmr.inference.execution import Plan
from torchmr.inference.gaussian import bordered, inverse_bordered, mixture_gradient, mixture_log_density
from torchmr.inference.objective import Conditional, Differenced, Problems, Solution, Value, Vector
from torchmr.inference.solve import solve
from torchmr.methods.flowmr.network import Network
from torchmr.methods.flowmr.priors import WIDE_SD, WIDER_EFFECTS, Priors
from torchmr.methods.flowmr.selection import NO_THRESHOLD, Passing

HYPER_MOVES = 4  # Metropolis moves of a trait's spike and slab between two HMC steps


class Estimates(NamedTuple):
    """A block with each trait in a unit of its own."""

    matrix: Tensor  # [pair, trait + 1, trait + 1, snp]: the noise covariance, bordered by the estimates
    used: Tensor  # [pair, snp]
    units: Tensor  # [pair, trait]
    z: Tensor  # [pair]: the threshold that the variants' strongest exposure z-scores pass

    @classmethod
    def of(cls, block: Block, noise_corr: Tensor | None) -> "Estimates":
        beta, se, mask = block.stacked("beta"), block.stacked("se"), block["mask"][:, None]
        units = typical_size(torch.hypot(beta, se), mask)
        beta, se = beta * mask / units[..., None], torch.where(mask, se / units[..., None], 1.0)
        if noise_corr is None:
            noise_corr = torch.eye(beta.shape[1], dtype=beta.dtype, device=beta.device)
        matrix = bordered(beta, noise_corr[..., None] * se[:, :, None] * se[:, None])
        return cls(matrix, mask[:, 0].double(), units, torch.full_like(units[:, 0], NO_THRESHOLD))

    def typical_noise(self) -> Tensor:
        """[pair, exposure]: the geometric mean of the error variances."""
        logs = self.matrix.diagonal(dim1=1, dim2=2)[..., :-2].log() * self.used[..., None]
        return (logs.sum(1) / self.used.sum(1, keepdim=True).clamp(min=1)).exp()

    def edge_units(self, network: Network) -> Tensor:
        return network.ratios(self.units)

    def own_effects(self, network: Network, total: Tensor) -> tuple[Tensor, Tensor]:
        """(I − B)·estimates and their noise variances, for total effects in the input's units; and in those."""
        matrix = unmixed(network.inverse(total / self.edge_units(network)), self.matrix)
        noise = matrix.diagonal(dim1=1, dim2=2).mT[:, :-1]
        return matrix[:, :-1, -1] * self.units[..., None], noise * self.units[..., None].square()

    def rough_totals(self, network: Network) -> Tensor:
        """A start: weighted regressions of each trait on those of earlier stages."""
        beta = self.matrix[:, :-1, -1]
        weights = self.used[:, None] / (self.matrix.diagonal(dim1=1, dim2=2).mT[:, :-1] + 0.3)
        allowed = network.matrix(beta.new_ones(len(network.edges)))
        moments = torch.einsum("pkj,paj,pbj->pkab", weights, beta, beta)
        identity = torch.eye(network.size, dtype=beta.dtype, device=beta.device)
        normal = moments * allowed[:, :, None] * allowed[:, None] + identity
        direct = torch.linalg.solve_ex(normal, (moments.diagonal(dim1=1, dim2=2).mT * allowed)[..., None])[0]
        return network.total(network.along_edges(direct[..., 0]))


def unmixed(inverse: Tensor, matrix: Tensor) -> Tensor:
    """The bordered matrix of inverse·estimates, the inverse being I − B."""
    transform = pad(inverse, (0, 1, 0, 1))
    transform[:, -1, -1] = 1
    half = (transform @ matrix.flatten(2)).view_as(matrix)
    return transform[:, None] @ half


def log_likelihood(network: Network, total: Tensor, variances: Tensor, odds: Tensor, matrix: Tensor) -> Tensor:
    """Each variant's, over all choices of spike or slab. `variances` is [pair, trait, 2], and `odds` is logit p."""
    return mixture_log_density(unmixed(network.inverse(total), matrix), variances[..., None], _signed(odds).sigmoid())


def passing(network: Network, total: Tensor, hyper: Tensor, noise: Tensor, z: Tensor) -> Passing:
    identity = torch.eye(network.size, dtype=total.dtype, device=total.device)
    return Passing(network.matrix(total) + identity, hyper, noise, z)


def _signed(odds: Tensor) -> Tensor:
    """The log odds of the spike and of the slab."""
    return torch.stack([-odds, odds], -1)


def _hyperprior(hyper: Tensor, means: Tensor, wide: bool, counts: Tensor | float = 0.0) -> Tensor:
    """The log prior of (log spike, log slab, logit p) along the last axis, and of any known indicators."""
    shapes = pad(2 / means[..., 2:] - 2, (0, 1), value=2.0) + counts
    if wide:
        variances = (hyper[..., :2] - means[..., :2].log()).square() / (2 * WIDE_SD**2)
    else:
        variances = 3 * hyper[..., :2] + 2 * means[..., :2] / hyper[..., :2].exp()
    return (shapes * logsigmoid(_signed(hyper[..., 2])) - variances).sum(-1)


@dataclass(frozen=True)
class Enumerated(Differenced):
    """The parameters are the total effects, then each trait's log spike, log slab and logit p."""

    network: Network
    wide: bool  # whether the variances' priors are log-normal, and not the authors' inverse gamma
    never_waits = fuses = True

    def unpack(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        edges = len(self.network.edges)
        return theta[..., :edges], theta[..., edges:].unflatten(-1, (self.network.size, 3))

    def value(self, theta: Vector, *data: Tensor) -> Value:
        units, means, noise, z, matrix, used, *slabs = data
        total, hyper = self.unpack(theta.T)
        density = mixture_log_density(unmixed(self.network.inverse(total), matrix), *self._choices(hyper, *slabs))
        value = (density * used).sum(1) + self._prior(total * units, hyper, means, self._counts(used, *slabs))
        return value - self._chosen_for_strength(total, hyper, noise, z, used)

    def _chosen_for_strength(self, total: Tensor, hyper: Tensor, noise: Tensor, z: Tensor, used: Tensor) -> Tensor:
        """The log chance that all the variants pass the threshold. The authors' model has none."""
        if not self.wide:
            return torch.zeros_like(z)
        return used.sum(1) * passing(self.network, total, hyper, noise, z).log_chance()

    def gradient(self, theta: Vector, *data: Tensor) -> tuple[Value, Vector]:
        units, means, noise, z, matrix, used, *slabs = data
        total, hyper = self.unpack(theta.T.contiguous())
        inverse, effects, counts = self.network.inverse(total), total * units, self._counts(used, *slabs)
        matrix = unmixed(inverse, matrix)
        value, by_matrix, by_variance, expected = mixture_gradient(matrix, *self._choices(hyper, *slabs), used)
        moment = (by_matrix.flatten(2) @ matrix.flatten(2).mT)[:, :-1, :-1]
        by_total = self.network.along_edges(inverse.mT @ moment) * -2
        by_total -= (4 + total.shape[1]) * effects * units / (1 + effects.square().sum(1, keepdim=True))
        if slabs:
            by_variance, expected = by_variance * torch.stack([1 - slabs[0], slabs[0]], 2), counts
        variances, share = hyper[..., :2].exp(), hyper[..., 2:].sigmoid()
        relative = means[..., :2] / variances
        by_log = by_variance.sum(3) * variances + (relative.log() / WIDE_SD**2 if self.wide else 2 * relative - 3)
        by_odds = expected[..., 1:] + 2 - share * (expected.sum(2, keepdim=True) + 2 / means[..., 2:])
        gradient = torch.cat([by_total, torch.cat([by_log, by_odds], 2).flatten(1)], 1)
        if self.wide:
            passed, by_mixing, by_hyper = passing(self.network, total, hyper, noise, z).gradient()
            n, by_passing = used.sum(1), torch.cat([self.network.along_edges(by_mixing), by_hyper.flatten(1)], 1)
            value, gradient = value - n * passed, gradient - n[:, None] * by_passing
        return value + self._prior(effects, hyper, means, counts), gradient.T

    def _choices(self, hyper: Tensor, slabs: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The variances that each trait may add, and their weights."""
        if slabs is None:
            return hyper[..., :2, None].exp(), _signed(hyper[..., 2]).sigmoid()
        return _chosen(hyper, slabs)[:, :, None], torch.ones_like(hyper[..., :1])

    def _counts(self, used: Tensor, slabs: Tensor | None = None) -> Tensor:
        """How many variants are known to be in each [pair, trait]'s spike and slab."""
        if slabs is None:
            return used.new_zeros(())
        return torch.stack([used.sum(1, keepdim=True) - slabs.sum(2), slabs.sum(2)], 2)

    def _prior(self, effects: Tensor, hyper: Tensor, means: Tensor, counts: Tensor) -> Tensor:
        shrinkage = (2 + effects.shape[1] / 2) * effects.square().sum(1).log1p()
        return _hyperprior(hyper, means, self.wide, counts).sum(1) - shrinkage


@dataclass(frozen=True)
class GivenSlabs(Enumerated, Conditional):
    """The same given which variants are in each trait's slab, at a cost that is cubic in the traits."""

    def refresh(self, theta: Tensor, draws: Draws, *data: Tensor) -> tuple[Tensor, Tensor]:
        """For each trait in turn, move its spike and slab with its indicators summed out, then draw those.

        Given the indicators, p is pinned to their count, and would barely move.
        """
        _, means, typical, z, matrix, used, slabs = data
        theta, slabs, traits = theta.clone(), slabs.clone(), self.network.size
        total, hyper = self.unpack(theta)
        variances, matrix = _chosen(hyper, slabs), unmixed(self.network.inverse(total), matrix)
        matrix[:, :-1, :-1].diagonal(dim1=1, dim2=2).add_(variances.mT)
        precision = inverse_bordered(matrix)
        moves = draws.fork("moves").uniform(traits * HYPER_MOVES * 5).view(-1, traits, HYPER_MOVES, 5)
        # The right step length is unknown, so each move tries its own, from 0.05 to 1.5.
        steps, tosses = (
            torch.special.ndtri(moves[..., :3]) * 0.05 * (math.log(30) * moves[..., 3:4]).exp(),
            moves[..., 4].log(),
        )
        picks = draws.fork("slabs").uniform(slabs[0].numel()).view_as(slabs)
        passed = self._chosen_for_strength(total, hyper, typical, z, used)
        for k in range(traits):
            # What the other traits leave known about this one's own effect: an estimate and its noise.
            own = precision[:, k, k]
            squares, noise = (precision[:, k, -1] / own).square(), (1 / own - variances[:, k]).clamp(min=0)
            score, chances = _one_trait(hyper[:, k], means[:, k], self.wide, squares, noise, used)
            for move in range(HYPER_MOVES):
                trial = hyper[:, k] + steps[:, k, move]
                trial_score, trial_chances = _one_trait(trial, means[:, k], self.wide, squares, noise, used)
                moved = torch.cat([hyper[:, :k], trial[:, None], hyper[:, k + 1 :]], 1)
                trial_passed = self._chosen_for_strength(total, moved, typical, z, used)
                accepted = tosses[:, k, move] < trial_score - trial_passed - (score - passed)
                passed = torch.where(accepted, trial_passed, passed)
                hyper[:, k] = torch.where(accepted[:, None], trial, hyper[:, k])
                score, chances = (
                    torch.where(accepted, trial_score, score),
                    torch.where(accepted[:, None], trial_chances, chances),
                )
            slabs[:, k] = (picks[:, k] < chances) * used
            change = _chosen(hyper[:, k], slabs[:, k]) - variances[:, k]
            column = precision[:, :, k] * (change / (1 + change * own))[:, None]
            precision.addcmul_(column[:, :, None], precision[:, None, k].clone(), value=-1)
        return theta, slabs


def _chosen(hyper: Tensor, slabs: Tensor) -> Tensor:
    return torch.where(slabs > 0, hyper[..., 1:2].exp(), hyper[..., :1].exp())


def _one_trait(
    hyper: Tensor, means: Tensor, wide: bool, squares: Tensor, noise: Tensor, used: Tensor
) -> tuple[Tensor, Tensor]:
    """One trait's log posterior with its indicators summed out, and each variant's chance of the slab."""
    total = noise[:, None] + hyper[:, :2, None].exp()
    weights = logsigmoid(_signed(hyper[:, 2]))
    spike, slab = (weights[..., None] - (total.log() + squares[:, None] / total) / 2).unbind(1)
    return (torch.logaddexp(spike, slab) * used).sum(1) + _hyperprior(hyper, means, wide), (slab - spike).sigmoid()


class FlowPosterior(Posterior):
    def __init__(self, network: Network, estimates: Estimates, priors: Priors, wide: bool, draws: Draws | None) -> None:
        """With `draws` the slab indicators are sampled, and otherwise summed out."""
        self.network, self.estimates, self.draws = network, estimates, draws
        self.units, squared = estimates.edge_units(network), estimates.units.square()
        means = torch.stack([priors.spike / squared, priors.slab / squared, priors.share], 2)
        hyper = torch.cat([means[..., :2].log(), means[..., 2:].logit()], 2).detach()
        start = torch.cat([estimates.rough_totals(network).detach(), hyper.flatten(1)], 1).T.contiguous()
        self.objective = Enumerated(network, wide) if draws is None else GivenSlabs(network, wide)
        data = [
            self.units / network.ratios(priors.unit) / (WIDER_EFFECTS if wide else 1),
            means,
            estimates.typical_noise(),
            estimates.z,
            estimates.matrix,
            estimates.used,
        ]
        if draws is not None:
            data.append(torch.zeros_like(estimates.matrix[:, :-1, -1]))
        self.problems = Problems.unbounded(self.objective, data, start)

    def widening(self) -> Tensor | float:
        """With few variants, the mode's spike and slab fit their chance pattern, and so take degrees of freedom."""
        n = self.estimates.used.sum(1)[:, None, None]
        return (n / (n - self.network.size - 3).clamp(min=2)).square() if self.objective.wide else 1.0

    def mode(self, plan: Plan) -> tuple[Problems, Solution]:
        if self.draws is None or not isinstance(self.objective, GivenSlabs) or not len(self.units):
            return super().mode(plan)
        # Alternate between plausible indicators and the mode given them, which is enough for a start.
        problems, theta = self.problems, self.problems.start
        for turn in range(2):
            for sweep in range(10):
                moved, slabs = self.objective.refresh(theta.T, self.draws.fork(f"start {turn} {sweep}"), *problems.data)
                problems, theta = replace(problems, data=[*problems.data[:-1], slabs], start=moved.T), moved.T
            solution = solve(problems, "newton", plan, last_step=0.1)
            theta = solution.theta
        return problems, solution

    def parameters(self, theta: Tensor, rows: Tensor) -> Columns:
        total, hyper = self.objective.unpack(theta)
        total, scale = total * self.units[rows, None, None], self.estimates.units[rows, None, None]
        return {
            "direct": self.network.direct(total),
            "total": total,
            "spike_sd": (hyper[..., 0] / 2).exp() * scale,
            "slab_sd": (hyper[..., 1] / 2).exp() * scale,
            "slab_share": hyper[..., 2].sigmoid(),
        }
