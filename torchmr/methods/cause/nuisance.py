"""CAUSE's mixture of direct effects and its ρ, from random variants of one pair of studies."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchmr.inference.mixture import mixture_weights

NULL_COUNT = 9.0  # the prior's pull towards no effect, in variants
LEAST_WEIGHT = 5e-8
MOST_ROUNDS, LAST_MOVE = 20, 1e-7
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
        weights = mixture_weights(whole.log_densities(x, sx, y, sy), whole.weights, NULL_COUNT)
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
    weights = mixture_weights(
        -(effects.square() / variances + variances.log()) / 2, torch.full_like(sds, 1 / len(sds)), NULL_COUNT
    )
    kept = sds[weights > LEAST_WEIGHT]
    return torch.cat([kept, kept[-1] * kept.new_tensor([2.0, 4.0])]).unique()
