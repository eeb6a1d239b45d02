"""Generators for what the papers' designs leave out. They share no code with `mr.simulate`."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.special import ndtri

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


class SelectedDesign(NamedTuple):
    """Variants that pass a threshold in the exposure's own study, in z units but for the standard errors."""

    effect: float = 0.2
    rho: float = 0.0
    causal: int = 5000
    size: float = 5**0.5
    heavy: bool = False
    pleiotropy: float = 0.0
    p: float = 5e-8
    eta: float = 0.0  # the noise of a rerandomised selection, which null variants can pass too
    rho_se: float = 0.0

    def __call__(self, count: int, seed: int, device: str = "cpu") -> mr.Pairs:
        random, limit, rows = np.random.default_rng(seed), -ndtri(self.p / 2), []
        for _ in range(count):
            truth = self.size * (
                random.standard_t(3, self.causal) / 3**0.5 if self.heavy else random.normal(size=self.causal)
            )
            truth = np.append(truth, np.zeros(20_000 if self.eta else 0))
            error = random.normal(size=len(truth))
            passed = np.abs(truth + error + self.eta * random.normal(size=len(truth))) > limit
            truth, error, own = truth[passed], error[passed], random.normal(size=(2, passed.sum()))
            y = self.effect * truth + self.rho * error + (1 - self.rho**2) ** 0.5 * own[0] + self.pleiotropy * own[1]
            rows.append(torch.from_numpy(np.stack([truth + error, y], 1)))
        z = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=np.nan)
        se, rho = 0.004 * 3 ** random.random(z.shape[:2]), self.rho + self.rho_se * random.normal(size=(count, 1))
        x, y = (z[..., side].numpy() * se for side in (0, 1))
        chosen = mr.Selection("rerandomised" if self.eta else "exposure", self.p, eta=self.eta or None)
        return mr.Pairs(x, se, y, se, np.isfinite(x), rho=rho, rho_se=self.rho_se, selection=chosen).to(device)


def selected_groups(count: int, seed: int, device: str, design: SelectedDesign) -> mr.GroupedPairs:
    """Group 1 has the design's effect and its overlap, and group 0 no effect and other people."""
    pairs = design(count, seed)
    se = pairs.se_outcome
    null = se * torch.from_numpy(np.random.default_rng([seed, 1]).normal(size=se.shape))
    noise = [[1, 0, design.rho], [0, 1, 0], [design.rho, 0, 1]]
    outcomes = torch.stack([null, pairs.beta_outcome], -1), torch.stack([se, se], -1)
    return mr.GroupedPairs(pairs.beta_exposure, se, *outcomes, [0, 1], pairs.mask, noise_corr=noise).to(device)


def ld_blocks(random: np.random.Generator, rg: float, rho: float, intercept: float) -> tuple[np.ndarray, np.ndarray]:
    """Two traits' z-scores and the LD scores, for 10,000 blocks of 20 variants with one correlation in each."""
    r, n, m = random.uniform(0, 0.95, (10_000, 1)), 50_000, 200_000

    def two(correlation: float, width: int) -> np.ndarray:
        first, second = random.normal(size=(2, len(r), width))
        return np.stack([first, correlation * first + (1 - correlation**2) ** 0.5 * second])

    effects = two(rg, 20) * (0.2 * n / m) ** 0.5
    errors = r**0.5 * two(rho, 1) + (1 - r) ** 0.5 * two(rho, 20)
    z = (1 - r) * effects + r * effects.sum(2, keepdims=True) + intercept**0.5 * errors
    return z.reshape(2, -1), (1 + 19 * r**2).repeat(20)


def apss_model(count: int, seed: int, device: str, effect: float) -> mr.Pairs:
    """The page's design: a polygenic background with overlap and stratification, and a foreground of 0.5%."""
    random, rows, n = np.random.default_rng(seed), [], 100_000
    roots = [np.linalg.cholesky(each) for each in (APSS_INTERCEPTS, APSS_OMEGA)]
    for _ in range(count):
        score, front = random.uniform(5, 50, n), random.random(n) < 0.005
        effects = roots[1] @ random.normal(size=(2, n))
        own = random.normal(size=(2, front.sum())) * np.sqrt([[8e-6], [1e-6]])
        effects[:, front] += [own[0], effect * own[0] + own[1]]
        found = effects * score**0.5 + roots[0] @ random.normal(size=(2, n)) / n**0.5
        rows.append(torch.from_numpy(np.vstack([found, score]).T[np.abs(found[0]) * n**0.5 > -ndtri(2.5e-5)]))
    x, y, score = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=np.nan).unbind(2)
    return mr.Pairs(x, n**-0.5, y, n**-0.5, ld_score=score).to(device)


APSS_INTERCEPTS, APSS_OMEGA = [[1.1, 0.15], [0.15, 1.05]], [[2e-7, 6e-8], [6e-8, 1e-7]]


def selected_traits(count: int, seed: int, device: str) -> mr.Traits:
    """Two exposures, of which the second acts on the outcome. The first 100 variants that pass in either are kept."""
    random, rows = np.random.default_rng(seed), []
    for _ in range(count):
        a, b = random.normal(0, 0.012, (2, 20_000))
        found = random.normal(np.stack([a, b, 0.5 * b + random.normal(0, 0.002, len(b))], 1), 0.005)
        rows.append(found[np.abs(found[:, :2] / 0.005).max(1) > 5.57][:100])
    return mr.Traits(np.array(rows), np.full_like(rows, 0.005), names=["a", "b", "y"]).to(device)


def polygenic_pairs(count: int, seed: int, device: str, effect: float, share: float) -> tuple[mr.Pairs, mr.Pairs]:
    """20,000 variants with errors correlated by 0.3 and sparse, heavy-tailed effects: those with p < 0.001, and all."""
    random, shape = np.random.default_rng(seed), (count, 20_000)
    first, second = random.laplace(0, 2, (2, *shape)) * (random.random((2, *shape)) < 0.03)
    noise = random.normal(size=(2, *shape))
    x = first + noise[0]
    y = (effect + 0.4 * (random.random(shape) < share)) * first + second + 0.3 * noise[0] + 0.91**0.5 * noise[1]
    every = [x / 100, 0.01, y / 100, 0.01]
    return mr.Pairs(*every, np.abs(x) > 3.2906).to(device), mr.Pairs(*every).to(device)
