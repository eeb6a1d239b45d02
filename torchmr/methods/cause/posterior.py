"""CAUSE's posteriors for one pair, by quadrature over γ, δ = γ + η and logit q."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from torchmr.inference.tails import Z_95
from torchmr.methods.cause.grid import Axis, places_of
from torchmr.methods.cause.nuisance import Nuisance

REACH, LOGIT_RANGE, LOGIT_START = 6.0, (-14.0, 5.0), (-2.5, 1.5)
Q_PRIOR = 10  # q ~ Beta(1, 10)
ROUGH, ROUGH_PASSES = (16, 32, 12), 3
LEVELS = (0.5, 0.025, 0.975)
GROUP = 4  # variants whose likelihoods one matrix product multiplies together
TOGETHER = 4  # groups whose product takes one logarithm
LEAST_LOG = -150.0  # of a density over its largest, so that a group's product cannot underflow
NEGLIGIBLE, UNREACHED = 1e-11, 1e-14  # shares of the posterior: for a node, and for a slope on the rough grid


class Model(NamedTuple):
    x: Tensor  # [snp]
    sx: Tensor
    y: Tensor
    sy: Tensor
    nuisance: Nuisance
    budget: int  # how many numbers to hold at a time

    @property
    def prior_sd(self) -> Tensor:
        return (self.y / self.x).abs().max() / Z_95

    def log_f(self, slopes: Tensor) -> Tensor:
        """[snp, slope]."""
        rho, a, c, weights = self.nuisance
        a2, parts = a.square()[:, None], []
        for run in torch.arange(len(self.x), device=a.device).split(max(1, self.budget // (len(a) * len(slopes)))):
            x, sx, y, sy = (column[run, None, None] for column in self[:4])
            u, shared = a2 + sx.square(), rho * sx * sy
            # y's variance given x, as a quadratic in the slope that loses no digits.
            v = torch.addcmul(
                c[:, None].square() + sy.square() - shared.square() / u, a2 / u * slopes, slopes * sx**2 - 2 * shared
            )
            squares = torch.addcmul(y - x * shared / u, x * a2 / u, slopes, value=-1).square()
            exponent = torch.addcdiv(weights.log()[:, None] - (x.square() / u + u.log()) / 2, squares, v, value=-0.5)
            top = exponent.detach().amax(1, keepdim=True)
            parts.append((exponent.sub_(top).clamp_(min=-300).exp_() * v.rsqrt()).sum(1).log() + top[:, 0])
        return torch.cat(parts) - math.log(2 * math.pi)

    def log_likelihood(self, gamma: Tensor, eta: Tensor, q: Tensor) -> Tensor:
        return (self.log_f(torch.stack([gamma, gamma + eta])) + torch.stack([1 - q, q]).log()).logsumexp(1).sum()


class Posterior:
    """On a grid, as `masses` [γ, q, δ]. The sharing model has no axis for γ, and one node at 0."""

    def __init__(self, model: Model, gamma: Axis | None, logit: Axis, delta: Axis, span: slice) -> None:
        """Only the `span` of γ's nodes can have any mass."""
        self.model, self.gamma, self.logit, self.delta = model, gamma, logit, delta
        slopes, self.q = model.x.new_zeros(1) if gamma is None else gamma.nodes[span], logit.nodes.sigmoid()
        log_f = model.log_f(torch.cat([slopes, delta.nodes]))
        self.offset = log_f.detach().amax(1)
        self.own, self.shared = (
            (log_f - self.offset[:, None]).clamp(min=LEAST_LOG).exp().split([len(slopes), len(delta.z)], 1)
        )
        squares = slopes[:, None].square() + (delta.nodes - slopes[:, None]).square()
        by_slopes = (
            delta.log_weights
            - squares / (2 * model.prior_sd**2)
            + (0 if gamma is None else gamma.log_weights[span, None])
        )
        by_q = logit.log_weights + logsigmoid(logit.nodes) + Q_PRIOR * logsigmoid(-logit.nodes)
        log_masses = self._log_likelihood() + by_slopes[:, None] + by_q[:, None]
        self.masses, self.span = log_masses.flatten().softmax(0).view_as(log_masses), span

    def _log_likelihood(self) -> Tensor:
        """Π((1 − q)·own + q·shared) over a group is a sum over its subsets, whose terms split between γ, q and δ."""
        spare = -len(self.own) % (GROUP * TOGETHER)
        own, shared = (
            pad(each, (0, 0, 0, spare), value=1.0).unflatten(0, (-1, GROUP)) for each in (self.own, self.shared)
        )
        left, right, by_q = torch.ones_like(own[:, :1]), torch.ones_like(shared[:, :1]), torch.ones_like(self.q)[None]
        for place in range(GROUP):
            left, right = (
                torch.cat([left * own[:, place, None], left], 1),
                torch.cat([right, right * shared[:, place, None]], 1),
            )
            by_q = torch.cat([by_q * (1 - self.q), by_q * self.q])
        shape = left.shape[2], len(self.q), right.shape[2]
        total, at_once = self.q.new_zeros(()), max(1, self.model.budget // math.prod(shape))
        for first, second in zip(left.split(TOGETHER * at_once), right.split(TOGETHER * at_once), strict=True):
            first = (first[..., None] * by_q[:, None]).flatten(2).mT
            product = functools.reduce(torch.mul, map(torch.matmul, first.chunk(TOGETHER), second.chunk(TOGETHER)))
            logs = product.clamp(min=1e-300).log()
            total = total + (logs.sum(0) if len(logs) > 1 else logs[0])
        return total.view(shape)

    @classmethod
    def located(cls, model: Model, causal: bool) -> "Posterior":
        """On a rough grid, after moving it to where the mass is."""
        weighted = model.x / model.sy.square()
        information = (weighted * model.x).sum()
        slope = (weighted * model.y).sum() / information, 2 * information.rsqrt()
        logit = tuple(model.x.new_tensor(LOGIT_START))
        found = cls._at(model, [slope if causal else None, logit, slope], ROUGH)
        for _ in range(ROUGH_PASSES - 1):
            found = found.moved(ROUGH)
        return found

    @classmethod
    def _at(cls, model: Model, places: list[Any], sizes: tuple[int, ...], reached: Tensor | None = None) -> "Posterior":
        """`places` has each axis's centre and width, and `reached` the least and the largest γ that can have mass."""
        reach, span = REACH * model.prior_sd, slice(None)
        gamma = None if places[0] is None else Axis.of(places[0], -reach, reach, sizes[0])
        if gamma is not None and reached is not None:
            first, last = torch.searchsorted(gamma.nodes.detach(), reached.detach()).tolist()
            span = slice(min(first, sizes[0] - 1), max(last, first + 1))
        return cls(
            model,
            gamma,
            Axis.of(places[1], LOGIT_RANGE[0], LOGIT_RANGE[1], sizes[2]),
            Axis.of(places[2], -reach, reach, sizes[1]),
            span,
        )

    def _marginal(self, place: int) -> Tensor:
        masses = self.masses.sum([axis for axis in range(3) if axis != place])
        if place or self.gamma is None:
            return masses
        first, last, _ = self.span.indices(len(self.gamma.z))
        return pad(masses, (first, len(self.gamma.z) - last))

    def _reached(self) -> Tensor | None:
        """The nodes of γ on either side of those that have mass."""
        if self.gamma is None:
            return None
        heavy, nodes = ~(self._marginal(0) < UNREACHED), pad(self.gamma.nodes, (1, 1), value=math.inf)
        places = heavy.nonzero()[:, 0]
        return torch.stack([nodes[places[0]] if places[0] else -nodes[0], nodes[places[-1] + 2]])

    def moved(self, sizes: tuple[int, ...]) -> "Posterior":
        """With each axis centred on its median, and as wide as its interquartile range; half of that for δ."""
        places: list[Any] = []
        for place, (axis, share) in enumerate(((self.gamma, 1.0), (self.logit, 1.0), (self.delta, 0.5))):
            found = None if axis is None else axis.quantiles(self._marginal(place), (0.25, 0.5, 0.75))
            places.append(None if found is None else (found[1], share * (found[2] - found[0])))
        return self._at(self.model, places, sizes, None if sizes == ROUGH else self._reached())

    def slope(self) -> Tensor:
        """γ's median, its 95% interval, and its sd."""
        assert self.gamma is not None
        masses, nodes = self._marginal(0), self.gamma.nodes
        sd = (masses @ (nodes - masses @ nodes).square()).sqrt()
        return torch.cat([self.gamma.quantiles(masses, LEVELS), sd[None]])

    def share(self) -> Tensor:
        """q's median and 95% interval."""
        return self.logit.quantiles(self._marginal(1), LEVELS).sigmoid()

    def eta(self) -> Tensor:
        """η's median and 95% interval."""
        if self.gamma is None:
            return self.delta.quantiles(self._marginal(2), LEVELS)
        cumulative, fine = (
            self.delta.cumulative(self.masses.sum(1)),
            torch.linspace(0, 1, 1000, dtype=self.q.dtype, device=self.q.device),
        )
        values = Axis(
            self.delta.centre - self.gamma.centre, self.delta.width, torch.lerp(self.delta.z[0], self.delta.z[-1], fine)
        ).nodes
        total = self.delta.below(cumulative, self.gamma.nodes[self.span, None] + values).sum(0)
        place = (
            places_of(total, cumulative[:, -1].sum() * total.new_tensor(LEVELS))
            .nan_to_num(0.0)
            .clamp(0, len(values) - 1.001)
        )
        return torch.lerp(values[place.long()], values[place.long() + 1], place.frac())

    @torch.no_grad()
    def leave_one_out(self) -> tuple[Tensor, Tensor]:
        """Each variant's log density given the others, and its probability of acting through the shared factor."""
        kept, odds = self.masses > NEGLIGIBLE, self.logit.nodes.exp()
        # Single precision is enough here. 1/L is (1 + odds)/(own + odds·shared).
        own, shared = (each.T.clamp(min=1e-30).float().contiguous() for each in (self.own, self.shared))
        weights = (torch.stack([self.masses * (1 + odds[:, None]), self.masses], 1) * kept[:, None]).float().flatten(2)
        scaled, sums = (odds.float()[:, None, None] * shared).flatten(0, 1), own.new_zeros(len(own), 2, own.shape[1])
        rows, size = kept.any(2), max(1, 2 * self.model.budget // own.shape[1])
        for place, (row, used) in enumerate(zip(own, rows.tolist(), strict=True)):
            if any(used):
                first, last = used.index(True) * len(shared), (len(used) - used[::-1].index(True)) * len(shared)
                for run in (slice(start, min(start + size, last)) for start in range(first, last, size)):
                    sums[place].addmm_(weights[place, :, run], (row + scaled[run]).reciprocal_())
        return self.offset - sums[:, 0].double().sum(0).log(), 1 - (sums[:, 1] * own).double().sum(0)
