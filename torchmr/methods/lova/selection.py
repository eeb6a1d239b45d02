"""Find LOVA's valid set: by EM, or by gradient ascent on a smooth version of its objective."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from torchmr.engine.ld import whiten
from torchmr.engine.regression import Sums
from torchmr.inference.execution import Plan
from torchmr.inference.loop import iterate
from torchmr.inference.tails import normal_log_p, t_log_p
from torchmr.methods.lova.variants import Variants

LEAST_VALID = 3
MAX_STEPS = 5000
SAME = 1e-12
GRADIENT_STEPS = 6
INDEPENDENT = 7  # how many columns the variants have without LD
RIVAL_STARTS = (0.05, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95)
APART = 3.0  # standard errors
# Any warmer, and the smooth objective would pass over the optima that EM stops at.
TEMPERATURES = tuple(0.01 * 0.6**step for step in range(16))


class Found(NamedTuple):
    """A valid set, given by the slope that selects it."""

    slope: Tensor
    size: Tensor
    cycled: Tensor
    converged: Tensor

    def unless(self, condition: Tensor, other: "Found") -> "Found":
        return Found(*(torch.where(condition, theirs, own) for own, theirs in zip(self, other, strict=True)))


class Regression(NamedTuple):
    """The IVW fit to a valid set."""

    estimate: Tensor
    se: Tensor
    df: Tensor

    @property
    def log_p(self) -> Tensor:
        return t_log_p(self.estimate / self.se, self.df)

    def log_p_below(self, limit: Tensor) -> Tensor:
        """Whether log p is at most the limit. The normal tail is quick and smaller, so it rules many out first."""
        t = self.estimate / self.se
        below = normal_log_p(t) <= limit
        places = below.nonzero(as_tuple=True)
        return below.index_put_(places, t_log_p(t[places], self.df[places]) <= limit.expand_as(t)[places])


class Walk(NamedTuple):
    slope: Tensor
    mark: Tensor  # an earlier slope; meeting it again is a cycle (Brent's method)
    best: Tensor  # the slope with the largest valid set since then
    size: Tensor
    cycled: Tensor
    steps: Tensor


def variance(slope: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """Of u/sy, for slopes [problem, 1]."""
    return torch.addcmul(a, torch.addcmul(c, b, slope, value=-0.5), slope, value=-2)


@dataclass(frozen=True)
class Validity:
    """Which variants are valid at a slope."""

    limit: float  # the largest u²/var(u) of a valid variant
    overlapping: bool

    def instruments(self, slope: Tensor, x: Tensor, y: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        """x without the error that it shares with u through overlapping samples, which would pass for an effect."""
        if not self.overlapping:
            return x
        return x - c * torch.addcmul(y, x, slope[:, None], value=-1) / variance(slope[:, None], a, b, c)

    def strong(self, slope: Tensor, *columns: Tensor) -> Tensor:
        """The counts of the variants that are not weak."""
        _, _, _, b, _, least_f, count = columns[:INDEPENDENT]
        return count * (self.instruments(slope, *columns[:5]).square() > least_f * b) if self.overlapping else count

    def valid(self, slope: Tensor, *columns: Tensor) -> Tensor:
        """The valid variants' counts."""
        (x, y, a, b, c), count, slope = columns[:5], self.strong(slope, *columns), slope[:, None]
        return count * (torch.addcmul(y, x, slope, value=-1).square_() < variance(slope, a, b, c).mul_(self.limit))

    def sums(self, slope: Tensor, *columns: Tensor) -> tuple[Tensor, ...]:
        """The valid set's size, and its weighted Σx², Σxy and Σy²; generalised least squares with LD."""
        with torch.no_grad():
            counts = self.valid(slope, *columns)
        if len(columns) == INDEPENDENT and not self.overlapping:
            return counts.sum(1), *Sums.of(columns[0], columns[1], counts)
        x, y, instruments = (each * counts.sqrt() for each in (*columns[:2], self.instruments(slope, *columns[:5])))
        if len(columns) > INDEPENDENT:
            kept, identity = counts > 0, torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
            factor, _ = torch.linalg.cholesky_ex(torch.where(kept[:, None] & kept[..., None], columns[-1], identity))
            x, y, instruments = whiten(factor, x, y, instruments)
        xx, xy = (instruments * x).sum(1), (instruments * y).sum(1)
        own = xy / xx.masked_fill(xx == 0, 1.0)
        return counts.sum(1), xx, xy, (y - own[:, None] * x).square().sum(1) + own * xy


@dataclass(frozen=True)
class Selector:
    validity: Validity
    solver: str
    plan: Plan

    def _sums(self, slope: Tensor, columns: Sequence[Tensor], rows: Tensor | None = None) -> tuple[Tensor, ...]:
        plan = self.plan if len(columns) == INDEPENDENT else self.plan.eager()
        return plan.evaluate(self.validity.sums, slope, columns, rows)

    def regress(self, found: Found, columns: Sequence[Tensor]) -> Regression:
        """Differentiable for the fixed valid set. Without any valid variants, the numbers are stand-ins."""
        size, *sums = self._sums(found.slope, columns)
        # With overlap the sums depend on the slope, and its gradient settles as the slope itself did.
        for _ in range(GRADIENT_STEPS if self.validity.overlapping and sums[1].requires_grad else 0):
            slope = Sums(*sums).line().slope
            size, *sums = self._sums(found.slope + (slope - slope.detach()), columns)
        line, df = Sums(*sums).line(), (size - 1).clamp(min=1)
        return Regression(line.slope, line.se(df), df)

    @torch.no_grad()
    def select(self, columns: Sequence[Tensor], start: Tensor) -> Found:
        """Run to the fixed point. In a cycle, take its largest valid set."""
        columns = [column.detach() for column in columns]
        if self.solver == "gradient":
            start = self._anneal(columns, start)

        def step(state: Walk, rows: Tensor) -> tuple[Walk, Tensor]:
            *fields, done = self.plan.call(_walk, [*state, *self._sums(state.slope, columns, rows)[:3]])
            return Walk(*fields), done

        never, steps = (torch.zeros_like(start, dtype=dtype) for dtype in (torch.bool, torch.int32))
        state = Walk(start, start, start, torch.full_like(start, -1.0), never, steps)
        replay_from = self.plan.replayed_rows(columns) if len(columns) == INDEPENDENT else 0
        finished, *found = iterate(step, state, MAX_STEPS, ["best", "size", "cycled"], replay_from)
        return Found._make([*found, finished])

    def objective(self, slope: Tensor, temperature: float, *columns: Tensor) -> Tensor:
        """Its gradient is the M step's, with a soft indicator of validity."""
        (x, y, a, b, c), count = columns[:5], self.validity.strong(slope.detach(), *columns)
        spread = variance(slope[:, None], a, b, c).detach()
        margin = self.validity.limit - (y - slope[:, None] * x).square() / spread
        return (count * spread * softplus(margin, beta=1 / temperature)).sum(1)

    def _anneal(self, columns: Sequence[Tensor], start: Tensor) -> Tensor:
        from torch.optim.sgd import SGD

        slope = start.clone().requires_grad_()
        optimiser = SGD([slope], lr=1.0, maximize=True)
        for temperature in TEMPERATURES:
            with torch.enable_grad():
                (gradient,) = torch.autograd.grad(self.objective(slope, temperature, *columns).sum(), slope)
            # Each problem's own learning rate is the inverse of its curvature.
            information = (self.validity.valid(slope, *columns) * columns[0].square()).sum(1)
            slope.grad = torch.where(information > 0, gradient / (2 * information), 0.0)
            optimiser.step()
        return slope.detach()

    @torch.no_grad()
    def with_restart(self, variants: Variants, start: Tensor, found: Found) -> tuple[Found, Tensor]:
        """Where too few variants were `found` from the start, the weighted median's group; and where not that.

        A strong effect leaves none valid at the start. But so do valid variants that just miss `p_exposure`, and
        then the median is the invalid ones'. A separate group among the weaker variants therefore comes first.
        """
        rows, widened = (found.size < LEAST_VALID).nonzero()[:, 0], torch.zeros_like(found.cycled)
        if not len(rows):
            return found, widened
        part = variants[rows]
        second, weak = self.select(part.columns, part.median()), self.select(part.widened().columns, start[rows])
        ours, theirs = (self.validity.valid(each.slope, *part.columns) for each in (second, weak))
        apart = 2 * (ours * (theirs > 0)).sum(1) < second.size
        chosen = apart & (second.size >= LEAST_VALID) & (weak.size >= LEAST_VALID) & weak.converged
        second = second.unless(second.size < found.size[rows], Found(*(own[rows] for own in found))).unless(
            chosen, weak
        )
        found = Found(*(own.index_copy(0, rows, new) for own, new in zip(found, second, strict=True)))
        return found, widened.index_copy(0, rows, chosen)

    @torch.no_grad()
    def rival(self, variants: Variants, fit: Regression) -> Found:
        """The largest valid set whose slope is clearly not the fit's, from starts all along the variants' ratios."""
        starts = torch.cat([variants.median()[None], variants.quantiles(RIVAL_STARTS)])
        source = torch.arange(starts.shape[1], device=starts.device).repeat(len(starts))
        columns = variants[source].columns
        found = self.select(columns, starts.flatten())
        other = self.regress(found, columns)
        apart = (other.estimate - fit.estimate[source]).abs() > APART * torch.hypot(other.se, fit.se[source])
        found = found._replace(size=found.size * (apart & found.converged))
        best = found.size.view_as(starts).argmax(0, keepdim=True)
        return Found(*(field.view_as(starts).gather(0, best)[0] for field in found))


def _walk(*tensors: Tensor) -> tuple[Tensor, ...]:
    """From a `Walk` and its valid set's size, Σx² and Σxy: the next `Walk`, then whether it has ended."""
    state, (size, xx, xy) = Walk(*tensors[:-3]), tensors[-3:]
    slope, steps = torch.where(size > 0, xy / xx, state.slope), state.steps + 1
    near = SAME * (slope.abs() + xx.abs().clamp(min=1e-300).rsqrt() * (size > 0))
    fixed, returned = (slope - state.slope).abs() <= near, (slope - state.mark).abs() <= near
    better = fixed | (size > state.size)
    best, size = torch.where(better, state.slope, state.best), torch.where(better, size, state.size)
    done = fixed | returned | slope.isnan()
    marking = (steps & state.steps) == 0  # at each power of two
    mark, size = torch.where(marking, slope, state.mark), size.masked_fill(marking & ~done, -1.0)
    return slope, mark, best, size, returned & ~fixed, steps, done
