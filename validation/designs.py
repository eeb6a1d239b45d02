"""Generators for what the papers' designs leave out. They share no code with `mr.simulate`."""

from typing import NamedTuple

import numpy as np
import torch

import torchmr as mr


class PairDesign(NamedTuple):
    variants: int = 40
    effect: float = 0.1
    z: float = 15.0  # the typical true strength of a variant
    unequal: float = 1.0  # the largest standard error over the smallest
    outcome_noise: float = 2.0  # over the exposure's
    pleiotropy: float = 0.0  # the sd of every variant's direct effect, over the typical outcome error
    rho: float = 0.0

    def __call__(self, n: int, seed: int, device: str) -> mr.Pairs:
        random, shape = np.random.default_rng(seed), (n, self.variants)
        size = self.unequal ** random.uniform(-0.5, 0.5, shape)
        sx, sy = 0.004 * size, 0.004 * self.outcome_noise * size * self.unequal ** random.uniform(-0.15, 0.15, shape)
        truth = sx * self.z * (0.5 + random.exponential(0.5, shape)) * random.choice([-1, 1], shape)
        direct = 0.004 * self.outcome_noise * self.pleiotropy * random.normal(size=shape)
        first, second = random.normal(size=(2, *shape))
        y = self.effect * truth + direct + sy * (self.rho * first + (1 - self.rho**2) ** 0.5 * second)
        return mr.Pairs(truth + sx * first, sx, y, sy, n_exposure=1e5, n_outcome=1e5, rho=self.rho or None).to(device)


class ChainDesign(NamedTuple):
    """Three traits in time order. `direct` is (first on second, first on last, second on last)."""

    direct: tuple[float, float, float] = (0.8, -0.5, 0.0)
    variants: int = 150
    own: tuple[float, float, float] = (0.02, 0.01, 0.002)
    errors: tuple[float, float, float] = (0.02, 0.004, 0.005)
    unequal: float = 1.0  # by which rarer variants have larger errors,
    larger: bool = True  # and larger effects too
    heavy: bool = False
    selected: bool = False  # at a z of 4 in further studies of the two exposures

    def __call__(self, n: int, seed: int, device: str) -> mr.Traits:
        random, shape = np.random.default_rng(seed), (n, self.variants, 3)
        size = self.unequal ** random.uniform(0, 1, (n, self.variants, 1))
        truth = random.normal(0, self.own, shape) * (size if self.larger else size.mean())
        truth *= np.where(random.random(shape) < 0.1 * self.heavy, 5, 1)
        truth[..., 1] += self.direct[0] * truth[..., 0]
        truth[..., 2] += self.direct[1] * truth[..., 0] + self.direct[2] * truth[..., 1]
        se = size * np.array(self.errors)
        beta, mask = random.normal(truth, se), (abs(random.normal(truth / se)[..., :2]) > 4).any(2)
        return mr.Traits(beta, se, ["first", "second", "last"], mask=mask if self.selected else None).to(device)


def groups(n: int, seed: int, device: str, variants: int) -> mr.GroupedPairs:
    """The same effect in two groups, with direct effects twice the size of the errors."""
    random = np.random.default_rng(seed)
    x = random.uniform(0.024, 0.045, (n, variants))
    y = random.normal(0.2 * x[..., None], np.hypot(0.02, 0.01), (n, variants, 2))
    return mr.GroupedPairs(random.normal(x, 0.004), 0.004, y, 0.01, [0, 1]).to(device)


def confounded_cohorts(n: int, seed: int, device: str, variants: int = 60, people: int = 5000) -> mr.Cohort:
    """No effect, and variants near genome-wide significance."""
    random = np.random.default_rng(seed)
    genotypes = random.binomial(2, 0.3, (n, people, variants)).astype("int8")
    confounder, x, y = random.normal(0, 0.7, (3, n, people))
    return mr.Cohort(genotypes, 0.13 * genotypes.sum(-1) + confounder + x, confounder + y).to(device)


def two_groups_of_variants(n: int, seed: int, device: str, invalid_slope: float, invalid_size: float) -> mr.Pairs:
    """18 variants with the true slope of 0.8, and 12 with another."""
    random, invalid = np.random.default_rng(seed), np.arange(30) < 12
    x = random.uniform(0.03, 0.08, (n, 30)) * np.where(invalid, invalid_size, 1)
    y = np.where(invalid, invalid_slope, 0.8) * x
    return mr.Pairs(random.normal(x, 0.004), 0.004, random.normal(y, 0.005), 0.005).to(device)


def correlated_nulls(n: int, seed: int, device: str, x: np.ndarray, se: np.ndarray, ld: np.ndarray) -> torch.Tensor:
    """Outcome effects without any signal, whose errors have these correlations."""
    values, vectors = np.linalg.eigh(ld)
    noise = np.random.default_rng(seed).normal(size=(n, len(x))) @ (vectors * values.clip(0) ** 0.5).T
    return torch.from_numpy(noise * se).to(device)
