"""Fine-mapping by the sum of single effects, for any number of traits with one LD matrix."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchmr.engine.regions import Region, distinct_rows
from torchmr.inference.implicit import first_order_only

MOST_SWEEPS, LAST_GAIN = 100, 1e-3
NEWTON_STEPS, LAST_STEP = 60, 1e-7
COVERAGE, LEAST_PURITY, LEAST_VARIANCE = 0.95, 0.5, 1e-9
LEAST_T = 4.0  # of a further lead, given the stronger ones and the panel's error


class Effects(NamedTuple):
    """[trait, effect, ...]."""

    log_factors: Tensor  # [..., snp]
    variance: Tensor  # of the effect's prior, in squared z
    converged: Tensor  # [trait]

    @property
    def shares(self) -> Tensor:
        return self.log_factors.softmax(-1)

    @property
    def evidence(self) -> Tensor:
        """Each effect's log Bayes factor."""
        return self.log_factors.logsumexp(-1) - math.log(self.log_factors.shape[-1])


def fit_effects(z: Tensor, ld: Tensor, count: int) -> Effects:
    """Each trait stops after its own first sweep that gains next to nothing."""
    count = min(count, z.shape[1])
    factors, variances = z.new_zeros(len(z), count, z.shape[1]), z.new_zeros(len(z), count)
    rows, best, converged = (
        torch.arange(len(z), device=z.device),
        torch.full_like(z[:, 0], -math.inf),
        torch.ones_like(z[:, 0], dtype=torch.bool),
    )
    fitted, left = [torch.zeros_like(z)] * count, z  # each effect's R·b, and what they leave of z
    for sweep in range(MOST_SWEEPS):
        found, priors = list[Tensor](), list[Tensor]()
        total, bound, empty = torch.zeros_like(left), torch.zeros_like(best), None
        for effect in range(count):
            residual = left + fitted[effect]
            if empty is not None and not fitted[effect].any():  # the one before found nothing in this very residual
                found, priors = [*found, empty], [*priors, empty[:, 0]]
                continue
            variance = _prior_variance(residual.square())
            share = (variance / (1 + variance))[:, None]
            log_factors = (share * residual.square() - variance.log1p()[:, None]) / 2
            mean = share * log_factors.softmax(1) * residual
            fitted[effect], empty = mean @ ld, None if variance.any() else log_factors
            left, total, found, priors = (
                residual - fitted[effect],
                total + mean,
                [*found, log_factors],
                [*priors, variance],
            )
            bound = (
                bound
                + (
                    log_factors.logsumexp(1) - math.log(z.shape[1]) + (mean * (fitted[effect] / 2 - residual)).sum(1)
                ).detach()
            )
        bound = bound + (total * (z + left)).sum(1).detach() / 2
        done = ~(bound - best >= LAST_GAIN)
        if sweep == MOST_SWEEPS - 1:
            converged[rows[~done]], done = False, torch.ones_like(done)
        factors = factors.index_copy(0, rows[done], torch.stack(found, 1)[done])
        variances = variances.index_copy(0, rows[done], torch.stack(priors, 1)[done])
        if done.all():
            break
        if done.any():
            rows, z, left, bound, *fitted = (each[~done] for each in (rows, z, left, bound, *fitted))
        best = bound
    return Effects(factors, variances, converged & factors.isfinite().flatten(1).all(1))


def _newton_step(variance: Tensor, squares: Tensor) -> Tensor:
    """Towards the fixed point of variance = Σ α·r² − 1."""
    shares = (squares * (variance / (2 + 2 * variance))[:, None]).softmax(1)
    mean = (shares * squares).sum(1)
    slope = ((shares * squares.square()).sum(1) - mean.square()) / (2 * (1 + variance).square())
    gap = mean - 1 - variance
    return gap / (1 - slope.detach()).clamp(min=0.1 if not squares.requires_grad else 1e-6)


def _prior_variance(squares: Tensor) -> Tensor:
    """The likeliest, from above; 0 if no positive one does better."""
    with torch.no_grad():
        fixed = squares.detach()
        variance = (fixed.amax(1) - 1).clamp(min=0)
        moving = variance > 0
        for _ in range(NEWTON_STEPS):
            if not moving.any():
                break
            after = (variance + _newton_step(variance, fixed) * moving).clamp(min=0)
            variance, moving = after, moving & ((after - variance).abs() > LAST_STEP * (1 + after)) & (after > 0)
        gain = (fixed * (variance / (2 + 2 * variance))[:, None]).logsumexp(1) - variance.log1p() / 2
        positive = (gain > math.log(squares.shape[1])) & (variance > 0)
    if squares.requires_grad:
        step = _newton_step(variance, squares)
        variance = first_order_only(variance + step - step.detach())
    return torch.where(positive, variance, 0.0)


class Signal(NamedTuple):
    """One credible set."""

    effect: int
    members: Tensor  # places among the region's variants, the lead first
    purity: float
    t: float  # of its lead, given the stronger ones; infinite for the strongest or without a panel

    @property
    def lead(self) -> int:
        return int(self.members[0])

    @property
    def supported(self) -> bool:
        return abs(self.t) > LEAST_T


class Mapped(NamedTuple):
    """A region's exposures and then its outcomes. Traits with the same z-scores are fitted once."""

    effects: Effects
    active: Tensor
    signals: list[list[Signal]]
    trait: Tensor  # [side, pair]: the place of each in the three above

    @classmethod
    def of(cls, region: Region, count: int, people: float | None) -> "Mapped":
        z, ld, sizes = region.z(), region.ld, region.sizes.flatten()
        first, trait = (torch.arange(len(z), device=z.device),) * 2 if z.requires_grad else distinct_rows(z)
        effects = fit_effects(z[first], ld, count)
        active = effects.variance.detach() > LEAST_VARIANCE * (sizes[first, None] - 1).nan_to_num(0.0)
        shares, order = effects.shares.detach().sort(dim=2, descending=True, stable=True)
        sizes = (shares.cumsum(2) < COVERAGE).sum(2) + 1
        signals = [
            _signals(
                [
                    own[place, :size] if used else None
                    for place, (size, used) in enumerate(zip(lengths, flags, strict=True))
                ],
                scores,
                ld.detach(),
                people,
            )
            for own, lengths, flags, scores in zip(
                order, sizes.tolist(), active.tolist(), z[first].detach(), strict=True
            )
        ]
        return cls(effects, active, signals, trait.view(2, -1))

    @property
    def pip(self) -> Tensor:
        return 1 - (1 - self.effects.shares * self.active[..., None]).prod(1)


def _signals(sets: list[Tensor | None], z: Tensor, ld: Tensor, people: float | None) -> list[Signal]:
    found: list[Signal] = []
    for effect, members in enumerate(sets):
        if members is None or ld[members[0], members].abs().min() < LEAST_PURITY:
            continue
        purity = float(ld[members][:, members].abs().min())
        if purity >= LEAST_PURITY and not any(set(members.tolist()) == set(each.members.tolist()) for each in found):
            found.append(Signal(effect, members, purity, math.inf))
    if people is None or len(found) < 2:
        return found
    # A small panel's errors leave some of a strong signal unexplained, and that passes for another.
    order = sorted(range(len(found)), key=lambda place: -abs(float(z[found[place].lead])))
    leads = [found[order[0]].lead]
    for place in order[1:]:
        lead = found[place].lead
        weights, joint = torch.linalg.solve_ex(ld[leads][:, leads], torch.stack([ld[leads, lead], z[leads]], 1))[0].T
        variance = float((1 - weights @ ld[leads, lead]) * (1 + joint @ z[leads] / people))
        found[place] = found[place]._replace(
            t=float(z[lead] - weights @ z[leads]) / math.sqrt(variance) if variance > 1e-8 else 0.0
        )
        leads += [lead] * found[place].supported
    return found
