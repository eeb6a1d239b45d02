"""PCMR's likelihood, with the derivatives and the EM step that the solvers need.

A variant belongs to one of 2·clusters components: a cluster j and a pleiotropy state k.

    r_j  = y − φ_j·x − b
    v_jk = sy² + φ_j²·sx² − 2·φ_j·ρ·sx·sy + x²·τ_j + k·σ²
    ℓ    = Σ count · log Σ_jk w_jk·N(r_j; 0, v_jk)

A normal density's derivative in its variance is half its second derivative in its mean. So every parameter
acts on a component as a short sum of derivatives in the mean (an `Action`), and the whole Hessian comes from
the first four of those, which a recurrence gives. Components are separate [problem, snp] tensors, so that
torch.compile fuses a pass into one loop.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchmr.inference.gaussian import LOG_2, LOG_2PI
from torchmr.inference.linalg import symmetric
from torchmr.inference.objective import LatentObjective, Matrix, Value, Vector

LOG_WEIGHT_LIMIT = 20.0


class MixtureData(NamedTuple):
    """The data, each [problem, snp]. Padding has a count of 0 and a positive `vy`."""

    x: Tensor
    y: Tensor
    vx: Tensor  # sx²
    vy: Tensor  # sy²
    overlap: Tensor  # −ρ·sx·sy
    count: Tensor  # type: ignore[assignment]


class Action(NamedTuple):
    """A parameter's derivative of the `components`: Σ factor · ∂ⁿ/∂meanⁿ, as {n: factor}; None is 1."""

    components: tuple[int, ...]
    factors: dict[int, Tensor | float | None]


@dataclass(frozen=True)
class Mixture(LatentObjective):
    """Parameters, in order: φ; τ if `random`; σ²; b if `intercept`; log weights if `weighted`.

    The log weights are one for each cluster, of which the first is held at 0, and the log odds of pleiotropy.
    """

    clusters: int
    random: bool = True
    intercept: bool = False
    weighted: bool = False
    never_waits = fuses = True

    @property
    def direct(self) -> int:
        """Where σ² is. The variances are the parameters from `clusters` to here."""
        return 2 * self.clusters if self.random else self.clusters

    @property
    def weights(self) -> int:
        """Where the log weights start."""
        return self.direct + 2 if self.intercept else self.direct + 1

    @property
    def size(self) -> int:
        return self.weights + self.clusters + 1 if self.weighted else self.weights

    @property
    def free(self) -> int:
        """The number of parameters for AIC and BIC: the weights sum to 1."""
        return self.size - 1 if self.weighted else self.size

    @property
    def solver_width(self) -> int:
        """The memory that a solver's matrices take for one problem, counted in variants."""
        return 4 * self.size**2

    def start(self, slopes: Tensor, direct: Value) -> Vector:
        theta = slopes.new_zeros(self.size, slopes.shape[1])
        theta[: self.clusters], theta[self.direct] = slopes, direct
        return theta

    def bounds(self, theta: Vector) -> tuple[Vector, Vector]:
        lower, upper = torch.full_like(theta, -math.inf), torch.full_like(theta, math.inf)
        lower[self.clusters : self.direct + 1] = 0
        lower[self.weights :], upper[self.weights :] = -LOG_WEIGHT_LIMIT, LOG_WEIGHT_LIMIT
        lower[self.weights : self.weights + 1] = upper[self.weights : self.weights + 1] = 0
        return lower, upper

    def value(self, theta: Vector, *data: Tensor) -> Value:
        return _Pass(self, theta, MixtureData(*data)).mix()[0]

    def expectation(self, theta: Vector, *data: Tensor) -> tuple[Tensor, ...]:
        """Each component's responsibility for each variant, times its count. Component 2j + k is (j, k)."""
        return tuple(_Pass(self, theta, MixtureData(*data)).mix(valued=False)[1])

    def summary(self, theta: Vector, *data: Tensor) -> tuple[Value, Tensor]:
        """The value, and the expected number of variants in each [cluster, state, problem]."""
        value, shares = _Pass(self, theta, MixtureData(*data)).mix()
        return value, torch.stack([share.sum(1) for share in shares]).unflatten(0, (self.clusters, 2))

    def derivatives(self, theta: Vector, *data: Tensor) -> tuple[Value, Vector, Matrix]:
        variants = MixtureData(*data)
        run = _Pass(self, theta, variants)
        value, shares = run.mix()
        run.differentiate(shares)
        actions = run.actions()
        scores = [run.act(i, action.components, 0) for i, action in enumerate(actions)]
        per_count = variants.count.clamp(min=1e-300).reciprocal()
        rows = []
        for i, action in enumerate(actions):
            score, row = scores[i] * per_count, []
            for j in range(i + 1):
                shared = _shared(action, actions[j])
                terms = [(factor, run.act(j, shared, n)) for n, factor in action.factors.items() if shared]
                if i == j < self.clusters:  # v is quadratic in the slope
                    terms.append((variants.vx, run.moment(shared, 2)))
                second = _combine(terms) if terms else None
                if second is None:
                    entry = (score * scores[j]).sum(1)
                else:
                    entry = -torch.addcmul(second, score, scores[j], value=-1).sum(1)
                row.append(entry + run.weight_curvature(action, actions[j]) if j >= self.weights else entry)
            rows.append(row)
        return value, run.gradient(), symmetric(rows)

    def surrogate(self, theta: Vector, *data: Tensor) -> tuple[Value, Vector, Matrix]:
        fields = len(MixtureData._fields)
        run, shares = _Pass(self, theta, MixtureData(*data[:fields])), list(data[fields:])
        value = run.complete(shares)
        actions = run.actions()
        rows = []
        for i, action in enumerate(actions):
            row = []
            for j in range(i + 1):
                shared, other = _shared(action, actions[j]), actions[j].factors
                entry = run.weight_curvature(action, actions[j]) if j >= self.weights else torch.zeros_like(value)
                for n in (1, 2):
                    if shared and n in action.factors and n in other:
                        term = _combine([(other[n], run.information(i, shared, n))])
                        entry = torch.add(entry, term.sum(1), alpha=n)
                row.append(entry)
            rows.append(row)
        return value, run.gradient(), symmetric(rows)


class _Pass:
    """One evaluation at one point. It computes each sum over components once."""

    def __init__(self, mixture: Mixture, theta: Tensor, variants: MixtureData) -> None:
        self.mixture, self.variants = mixture, variants
        x, y, vx, vy, overlap, _ = variants
        parameters = theta[..., None].unbind(0)
        self.x2 = x * x
        if mixture.intercept:
            y = y - parameters[mixture.direct + 1]
        self.residuals, self.variances, self.tilts, self.log_weights = [], [], [], []
        for j in range(mixture.clusters):
            slope = parameters[j]
            tilt = torch.addcmul(overlap, vx, slope)  # half the derivative of v in the slope
            variance = torch.addcmul(vy, tilt + overlap, slope)
            if mixture.random:
                variance = torch.addcmul(variance, self.x2, parameters[mixture.clusters + j])
            self.tilts.append(tilt)
            self.residuals += [torch.addcmul(y, x, -slope)] * 2
            self.variances += [variance, variance + parameters[mixture.direct]]
            if mixture.weighted:
                log_weight = parameters[mixture.weights + j]
                self.log_weights += [log_weight, log_weight + parameters[-1]]
        self.roots: list[Tensor] = []  # 1/√v
        # series[n][c] is share · (∂ⁿ density/∂meanⁿ) / density for component c, and series[-n][c] share / vⁿ.
        self.series: dict[int, list[Tensor]] = {n: [] for n in range(-2, 5)}
        self.sums: dict[tuple, Tensor] = {}
        self.known_actions: list[Action] = []

    # Each loop below finishes one component before the next, while its tensors are in the cache.

    def mix(self, valued: bool = True) -> tuple[Tensor, list[Tensor]]:
        """The log-likelihood, and the responsibilities times the counts."""
        roots, scores = [], []
        for r, variance in zip(self.residuals, self.variances, strict=True):
            roots.append(variance.rsqrt())
            scores.append(r * roots[-1])
        # Measure from the nearest component, which is a wide one, so that an outlier cannot underflow.
        nearest = scores[1].detach().square()
        for score in scores[3::2]:
            nearest = torch.minimum(nearest, score.detach().square())
        scale = 0.5 / LOG_2  # exp2 and log2 are several times as fast as exp and log
        offset = nearest.mul_(scale)
        densities = []
        for c, (z, root) in enumerate(zip(scores, roots, strict=True)):
            density = torch.addcmul(offset, z, z, value=-scale).exp2_() * root
            densities.append(density * self.log_weights[c].exp() if self.mixture.weighted else density)
        self.roots = roots
        total, count = _total(densities), self.variants.count
        share = count / total
        value = self._finish(((total.log2() - offset) * count).sum(1) * LOG_2) if valued else total
        return value, [density * share for density in densities]

    def differentiate(self, shares: list[Tensor]) -> None:
        """Fill in the first four derivatives in the mean, by Hermite's recurrence."""
        self.series[0] = shares
        for share, r, root in zip(shares, self.residuals, self.roots, strict=True):
            precision = root * root
            last, before = (share * precision).mul_(r), share
            self.series[1].append(last)
            for n in (1, 2, 3):
                last, before = (r * last).sub_(before, alpha=n).mul_(precision), last
                self.series[n + 1].append(last)

    def complete(self, shares: list[Tensor]) -> Tensor:
        """The expected complete-data log-likelihood under fixed responsibilities."""
        self.series[0], loss = shares, torch.zeros_like(self.x2)
        for share, r, variance in zip(shares, self.residuals, self.variances, strict=True):
            loss.addcmul_(variance.log2(), share, value=LOG_2)
            precision = variance.reciprocal()
            weighted = share * precision
            first = weighted * r
            square = first * r
            loss.add_(square)
            terms = {-2: weighted * precision, -1: weighted, 1: first, 2: square.sub_(share).mul_(precision)}
            for n, term in terms.items():
                self.series[n].append(term)
        value = -0.5 * loss.sum(1)
        for share, log_weight in zip(shares, self.log_weights, strict=False):
            value = value + share.sum(1) * log_weight[:, 0]
        return value - self._normaliser() if self.mixture.weighted else value

    def _finish(self, value: Tensor) -> Tensor:
        n, components = self.variants.count.sum(1), len(self.variances)
        if self.mixture.weighted:
            return value - n * LOG_2PI / 2 - self._normaliser()
        return value - n * (LOG_2PI / 2 + math.log(components))

    def actions(self) -> list[Action]:
        mixture, everything = self.mixture, tuple(range(len(self.variances)))
        clusters = [(2 * j, 2 * j + 1) for j in range(mixture.clusters)]
        actions = [Action(c, {1: self.variants.x, 2: w}) for c, w in zip(clusters, self.tilts, strict=True)]
        if mixture.random:
            half = self.x2 * 0.5
            actions += [Action(cluster, {2: half}) for cluster in clusters]
        actions.append(Action(everything[1::2], {2: 0.5}))
        if mixture.intercept:
            actions.append(Action(everything, {1: None}))
        if mixture.weighted:
            actions += [Action(components, {0: None}) for components in [*clusters, everything[1::2]]]
        self.known_actions = actions
        return actions

    def moment(self, components: tuple[int, ...], n: int) -> Tensor:
        key = ("moment", components, n)
        if key not in self.sums:
            self.sums[key] = _total([self.series[n][c] for c in components])
        return self.sums[key]

    def act(self, parameter: int, components: tuple[int, ...], order: int) -> Tensor:
        """A parameter's derivative of the components' `order`-th derivative in the mean."""
        key = ("act", parameter, components, order)
        if key not in self.sums:
            factors = self.known_actions[parameter].factors
            self.sums[key] = _combine([(f, self.moment(components, n + order)) for n, f in factors.items()])
        return self.sums[key]

    def information(self, parameter: int, components: tuple[int, ...], n: int) -> Tensor:
        """A parameter's n-th factor times Σ share / vⁿ."""
        key = ("information", parameter, components, n)
        if key not in self.sums:
            self.sums[key] = _combine([(self.known_actions[parameter].factors[n], self.moment(components, -n))])
        return self.sums[key]

    def _weight(self, components: Iterable[int]) -> Tensor:
        return sum((self.log_weights[c][:, 0].exp() for c in components), self.x2.new_zeros(len(self.x2)))

    def _normaliser(self) -> Tensor:
        return self.variants.count.sum(1) * self._weight(range(len(self.variances))).log()

    def _expected(self, components: tuple[int, ...]) -> Tensor:
        """The number of variants that the weights give some components: the normaliser's derivative."""
        return self.variants.count.sum(1) * self._weight(components) / self._weight(range(len(self.variances)))

    def weight_curvature(self, first: Action, second: Action) -> Tensor:
        """The normaliser's second derivative in two log weights."""
        product = self._expected(first.components) * self._expected(second.components) / self.variants.count.sum(1)
        return self._expected(_shared(first, second)) - product

    def gradient(self) -> Tensor:
        entries = []
        for i, action in enumerate(self.known_actions):
            entry = self.act(i, action.components, 0).sum(1)
            entries.append(entry - self._expected(action.components) if i >= self.mixture.weights else entry)
        return torch.stack(entries)


def _shared(first: Action, second: Action) -> tuple[int, ...]:
    return tuple(c for c in first.components if c in second.components)


def _total(tensors: list[Tensor]) -> Tensor:
    return sum(tensors[1:], tensors[0])


def _combine(terms: Iterable[tuple[Tensor | float | None, Tensor]]) -> Tensor:
    """Σ factor · tensor. Only the first factor may be a number, or None for 1."""
    (factor, total), *others = terms
    fresh = factor is not None
    if factor is not None:
        total = total * factor
    for factor, tensor in others:
        assert isinstance(factor, Tensor)
        total = total.addcmul_(factor, tensor) if fresh else torch.addcmul(total, factor, tensor)
        fresh = True
    return total
