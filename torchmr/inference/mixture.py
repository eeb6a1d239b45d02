"""The weights of a mixture whose components are fixed."""

import math

import numpy as np
import torch
from torch import Tensor

NEWTON_STEPS, LAST_GAIN = 200, 1e-13


def mixture_weights(log_densities: Tensor, start: Tensor, first_count: float = 0.0) -> Tensor:
    """The likeliest weights of [component, snp] densities, with `first_count` further variants in the first.

    Each step maximises the quadratic approximation over weights of at least 0, and so reaches exact zeros.
    """
    from scipy.optimize import nnls

    densities = (log_densities - log_densities.amax(0)).exp_()
    total, weights = densities.shape[1] + first_count, start

    def value(at: Tensor) -> float:
        return float(((at @ densities).log().sum() + torch.xlogy(first_count, at[0])) / total - at.sum())

    for _ in range(NEWTON_STEPS):
        inverse = (weights @ densities).reciprocal()
        gradient = densities @ inverse / total - 1
        first = float(weights[0]) if first_count else math.inf
        gradient[0] += first_count / total / first
        moving = (weights > 0) | (gradient > 0)
        scaled = densities[moving] * inverse
        curvature = (scaled @ scaled.T / total).cpu().numpy()
        curvature[0, 0] += first_count / total / first**2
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
