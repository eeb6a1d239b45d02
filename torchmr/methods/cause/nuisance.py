"""CAUSE's mixture of direct effects and its ρ, from random variants of one pair of studies."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

NULL_COUNT = 9.0  # the prior's pull towards no effect, in variants
LEAST_WEIGHT = 5e-8
MOST_ROUNDS, LAST_MOVE = 20, 1e-7
NEWTON_STEPS, LAST_GAIN = 200, 1e-13
LARGEST_RHO = 0.999


class Nuisance(NamedTuple):
    """All but `rho` have an entry for each component."""

    rho: Tensor
    sd_exposure: Tensor
    sd_outcome: Tensor
    weights: Tensor

    def log_densities(self, x: Tensor, sx: Tensor, y: Tensor, sy: Tensor) -> Tensor:
        """[component, snp], for no effect of x on y, and without the weights."""
        u, v = sx.square() + self.sd_exposure[:, None].square(), sy.square() + self.sd_outcome[:, None].square()
        shared = self.rho * sx * sy
        determinant = u * v - shared.square()
        squares = torch.addcmul(v * x.square() - 2 * shared * x * y, u, y.square()) / determinant
        return -(squares + determinant.log()) / 2 - math.log(2 * math.pi)


@torch.no_grad()
def fit_nuisance(x: Tensor, sx: Tensor, y: Tensor, sy: Tensor) -> Nuisance:
    from scipy.optimize import minimize_scalar

    first, second = torch.cartesian_prod(_spreads(x, sx), _spreads(y, sy)).T
    whole = Nuisance(x.new_zeros(()), first, second, torch.full_like(first, 1 / len(first)))
    for _ in range(MOST_ROUNDS):
        weights = mixture_weights(whole.log_densities(x, sx, y, sy), whole.weights)
        kept = weights >= LEAST_WEIGHT
        found = Nuisance(whole.rho, first[kept], second[kept], weights[kept] / weights[kept].sum())

        def loss(rho: float, found: Nuisance = found) -> float:
            densities = found._replace(rho=x.new_tensor(rho)).log_densities(x, sx, y, sy)
            return 2 * math.atanh(rho) ** 2 - float((densities + found.weights.log()[:, None]).logsumexp(0).sum())

        best = minimize_scalar(loss, bounds=(-LARGEST_RHO, LARGEST_RHO), options={"xatol": LAST_MOVE})
        moved = max(abs(best.x - float(whole.rho)), float((weights - whole.weights).abs().max()))
        whole = Nuisance(x.new_tensor(best.x), first, second, weights)
        if moved < 10 * LAST_MOVE:
            break
    return found._replace(rho=whole.rho)


def _spreads(effects: Tensor, errors: Tensor) -> Tensor:
    """The sds that one trait's own mixture uses, and two larger ones."""
    excess, least = float((effects.square() - errors.square()).max()), float(errors.min())
    top = 2 * math.sqrt(excess) if excess > 0 else 0.8 * least
    steps = max(0, math.ceil(2 * math.log2(10 * top / least) - 1e-9))
    sds = effects.new_tensor([0.0, *(top * 2 ** (-step / 2) for step in range(steps, -1, -1))])
    variances = errors.square() + sds[:, None].square()
    weights = mixture_weights(-(effects.square() / variances + variances.log()) / 2, torch.full_like(sds, 1 / len(sds)))
    kept = sds[weights > LEAST_WEIGHT]
    return torch.cat([kept, kept[-1] * kept.new_tensor([2.0, 4.0])]).unique()


def mixture_weights(log_densities: Tensor, start: Tensor) -> Tensor:
    """The likeliest weights of [component, snp] densities, of which the first is the null.

    Each step maximises the quadratic approximation over weights of at least 0, and so reaches exact zeros.
    """
    from scipy.optimize import nnls

    densities = (log_densities - log_densities.amax(0)).exp_()
    total, weights = densities.shape[1] + NULL_COUNT, start

    def value(at: Tensor) -> float:
        return float(((at @ densities).log().sum() + NULL_COUNT * at[0].log()) / total - at.sum())

    for _ in range(NEWTON_STEPS):
        inverse = (weights @ densities).reciprocal()
        gradient = densities @ inverse / total - 1
        gradient[0] += NULL_COUNT / total / weights[0]
        moving = (weights > 0) | (gradient > 0)
        scaled = densities[moving] * inverse
        curvature = (scaled @ scaled.T / total).cpu().numpy()
        curvature[0, 0] += NULL_COUNT / total / float(weights[0]) ** 2
        sizes = np.sqrt(np.diag(curvature)) + 1e-150
        factor = np.linalg.cholesky(curvature / sizes / sizes[:, None] + 1e-12 * np.eye(len(sizes)))
        own, pull = weights[moving].cpu().numpy() * sizes, gradient[moving].cpu().numpy() / sizes
        target = nnls(factor.T, factor.T @ own + np.linalg.solve(factor, pull), maxiter=100 * len(sizes))[0] / sizes
        step = torch.zeros_like(weights).masked_scatter(moving, weights.new_tensor(target)) - weights
        gain, before = float(gradient @ step), value(weights)
        if gain < LAST_GAIN:
            return weights + step
        # A variant whose density collapsed in one step would take many to recover.
        length = min(1.0, 0.9 / max(1e-9, -float((step @ densities * inverse).min())))
        while not value(weights + length * step) >= before + length * gain / 100 - 1e-15 and length > 1e-10:
            length /= 2
        weights = weights + length * step
    return weights
