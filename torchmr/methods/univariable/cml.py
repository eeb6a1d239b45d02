"""Constrained maximum likelihood, with model averaging."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmr.data.batch import Batch
from torchmr.data.block import Block
from torchmr.data.declarations import Needs
from torchmr.data.options import between, replicates
from torchmr.data.status import Status, flag
from torchmr.engine.corrected import without_attenuation
from torchmr.engine.fitter import Fit, Job, Runs
from torchmr.engine.likelihood import standardised
from torchmr.engine.method import Method
from torchmr.engine.terms import blank, normal_term, only_estimate, screen_exposure
from torchmr.inference.draws import Draws
from torchmr.inference.execution import Plan, join
from torchmr.inference.implicit import attach_root, first_order_only
from torchmr.inference.loop import iterate
from torchmr.inference.ordering import sort_rows
from torchmr.inference.resample import mean_and_variance, replicate

MAX_STEPS, LAST_STEP = 200, 1e-7  # in standard units; one exact Newton step follows
FIRST_SWEEPS = 3  # which hardly any descent can do without, and which therefore need no test
NEGLIGIBLE = 50.0  # a BIC this far above the best has a weight of 1e-11
FIRST_SHARES = (0.0, 0.05, 0.15, 0.35)  # of invalid variants, tried first to bound the best BIC
# For a perturbed sample: the BIC beyond which a model's weight is under 1e-4, and where its descents hand over.
NEGLIGIBLE_IN_A_SAMPLE, PROBE_STEP, SAMPLE_STEP = 19.0, 2e-3, 1e-4
PROBE_SHARES = (0.0, 0.05, 0.15, 0.25, 0.35, 0.45, 0.55, 0.7, 0.85)


class Descent(NamedTuple):
    slope: Tensor


class Averaged(NamedTuple):
    estimate: Tensor
    se: Tensor
    best: Tensor
    best_se: Tensor
    n_invalid: Tensor


class CML(Method):
    """For each number of invalid variants, maximise the likelihood; then average the models by their BIC.

    It assumes that the valid variants are the largest group with one ratio, and needs three variants and a sample
    size. The estimate is differentiable for its valid sets. See docs/classical.md.

    Parameters
    ----------
    sample_size : float, optional
        For the BIC. By default the smallest of the data's `n_exposure` and `n_outcome`.
    n_boot : int
        Data perturbations. The estimate and standard error are their mean and sd, which allows for mistakes in the
        selection. With 0, the test rejects too often.
    """

    name = "cml"
    assumes = "valid variants are the largest group with one ratio"
    paper = (
        "Xue, Shen and Pan (2021). Constrained maximum likelihood-based Mendelian randomization robust to both "
        "correlated and uncorrelated pleiotropic effects. American Journal of Human Genetics."
    )
    needs = Needs(overlap=True, optional_columns=("n_exposure", "n_outcome"))
    runs = Runs(shares_blocks=True)

    def __init__(self, sample_size: float | None = None, *, n_boot: int = 200) -> None:
        super().__init__()
        self.sample_size = None if sample_size is None else between("sample_size", sample_size, 3, math.inf)
        self.n_boot = replicates("n_boot", n_boot)

    def min_snps(self, data: Batch) -> int:
        return 3

    @property
    def fits(self) -> int:
        return 1 + self.n_boot

    @property
    def footprint(self) -> int:
        return max(32, self.n_boot)

    def prepare(self, data: Batch, plan: Plan, **inputs: Any) -> None:
        if self.sample_size is None and not (data.has("n_exposure") or data.has("n_outcome")):
            raise ValueError(
                "cml needs a sample size: give n_exposure and n_outcome with the data, or its option sample_size."
            )

    def screen(self, block: Block, job: Job, status: Tensor) -> Tensor:
        status = screen_exposure(block, status)
        return status if self.sample_size else flag(Status.NO_SAMPLE_SIZE, ~block.sized(), status)

    def fit_block(self, block: Block, job: Job) -> Fit:
        block = without_attenuation(block)
        (x, sx, y, sy, unit_x, unit_y), mask, plan = standardised(block), block["mask"], job.plan
        # Without its share of x's error, y is independent of x, and each variant's slope is lower by `leak`.
        leak = x.new_zeros(len(x), 1)
        if "rho" in block:
            leak = block["rho"] * sy / sx.masked_fill(~mask, 1.0)
            y, sy = y - leak * x, sy * (1 - block["rho"].square()).sqrt()
        if self.sample_size is None:
            sizes = torch.stack([block[name] for name in ("n_exposure", "n_outcome") if name in block])
            penalty = sizes.detach().masked_fill(~mask, math.inf).amin((0, 2)).log()
        else:
            penalty = torch.full_like(unit_x, math.log(self.sample_size))
        data = [x, y, sx.square(), sy.square().reciprocal(), leak, mask]
        fit = _average(data, penalty, plan)
        estimate, se = fit.estimate, fit.se

        def perturbed(rows: Tensor, draws: Draws) -> tuple[Tensor]:
            new_x, new_y = (
                v[rows] + s[rows] * draws.fork(i).normal(x.shape[1]) * mask[rows]
                for i, (v, s) in enumerate(((x, sx), (y, sy)))
            )
            plan.advance(len(rows))
            return (_quick_average([new_x, new_y, *(column[rows] for column in data[2:])], penalty[rows], plan),)

        if self.n_boot:
            estimate, variance = mean_and_variance(
                *replicate(perturbed, job.draws(block), self.n_boot, 4 * x.shape[1], plan)
            )
            se = variance.detach().sqrt()
        unit, terms = unit_y / unit_x, {}
        for term, (value, error) in {"causal": (estimate, se), "bic": (fit.best, fit.best_se)}.items():
            failed = ~(value + error).isfinite()
            columns = only_estimate(normal_term(value * unit, error.masked_fill(failed, 1.0) * unit))
            columns["n_invalid"] = fit.n_invalid
            status = flag(Status.WEAK_INSTRUMENTS, failed, torch.zeros_like(failed, dtype=torch.int8))
            terms[term] = blank(columns, failed) | {"status": status}
        if job.brief:
            return Fit(terms)
        valid = _descend([column.detach() for column in data], fit.n_invalid.nan_to_num(0.0).long(), plan)[1]
        return Fit(terms, variants={"valid": (valid > 0) & fit.n_invalid.isfinite()[:, None]})


def _average(data: list[Tensor], penalty: Tensor, plan: Plan) -> Averaged:
    """Fit every number of invalid variants that could matter. A BIC is at least its penalty, which rules most out."""
    n, counts = data[-1].sum(1), torch.arange(data[0].shape[1], device=penalty.device)
    pairs = torch.arange(len(n), device=n.device)
    with torch.no_grad():
        first = (n[:, None] * penalty.new_tensor(FIRST_SHARES)).long().flatten()
        source = pairs.repeat_interleave(len(FIRST_SHARES))
        bound = _models(data, source, first, penalty, plan)[2].view(-1, len(FIRST_SHARES)).amin(1)
        wanted = (counts <= n[:, None] - 2) & (counts * penalty[:, None] <= bound[:, None] + NEGLIGIBLE)
    source, invalid = wanted.nonzero().T
    slopes, errors, criteria = (
        values.new_full(wanted.shape, fill).index_put((source, invalid), values)
        for values, fill in zip(_models(data, source, invalid, penalty, plan), (0.0, 0.0, math.inf), strict=True)
    )
    usable = criteria.isfinite().any(1)
    weights = (-criteria.masked_fill(~usable[:, None], 0.0) / 2).softmax(1)
    estimate, best = (weights * slopes).sum(1), criteria.argmin(1)
    se = (weights * torch.hypot(errors, slopes - estimate[:, None])).sum(1).detach()
    chosen = (estimate, se, slopes[pairs, best], errors[pairs, best], best.double())
    return Averaged(*(values.masked_fill(~usable, math.nan) for values in chosen))


def _quick_average(data: list[Tensor], penalty: Tensor, plan: Plan) -> Tensor:
    """The estimate of `_average`, from only the models that could have any weight.

    At one slope, a single sort gives every model's BIC. So a few rough fits show which models are worth fitting.
    """
    narrow = [column.detach().float() for column in data[:-1]] + [data[-1]]
    bounds = _bounds(narrow, penalty, plan)
    slopes, criteria = (data[0].new_full(bounds.shape, fill) for fill in (0.0, math.inf))
    tried, best = torch.zeros_like(bounds, dtype=torch.bool), bounds.amin(1, keepdim=True)
    # A descent can end above its bound, and then further models come into question.
    while (wanted := (bounds < best + NEGLIGIBLE_IN_A_SAMPLE) & ~tried).any():
        source, invalid = wanted.nonzero().T
        parts = []
        for run in plan.chunks(len(source), data[0].shape[1] // 4, cached=True):
            slope, valid = _descend(_take(narrow, source[run]), invalid[run], plan, SAMPLE_STEP)
            parts.append(_polished(_take(data[:-1], source[run]), slope.double(), valid.double()))
        found, deviances = join(parts)
        slopes = slopes.index_put((source, invalid), found)
        criteria = criteria.index_put((source, invalid), deviances + invalid * penalty[source])
        tried, best = tried | wanted, criteria.detach().amin(1, keepdim=True)
    usable = criteria.isfinite().any(1)
    weights = (-criteria.masked_fill(~usable[:, None], 0.0) / 2).softmax(1)
    return (weights * slopes).sum(1).masked_fill(~usable, math.nan)


def _take(data: list[Tensor], rows: Tensor) -> list[Tensor]:
    return [column.index_select(0, rows) for column in data]


def _bounds(data: list[Tensor], penalty: Tensor, plan: Plan) -> Tensor:
    """For each number of invalid variants, the least BIC at the slopes of a few rough fits."""
    n, counts = data[-1].sum(1), torch.arange(data[0].shape[1], device=penalty.device)
    penalties = (counts * penalty[:, None]).masked_fill(counts > n[:, None] - 2, math.inf)
    bounds = torch.full_like(penalties, math.inf)
    for share in PROBE_SHARES:
        invalid = (n * share).long()
        open_ = (invalid * penalty < bounds.amin(1)).nonzero()[:, 0]
        for run in plan.chunks(len(open_), data[0].shape[1] // 4, cached=True):
            rows = open_[run]
            x, y, vx, w, leak, _ = own = _take(data, rows)
            slope = _descend(own, invalid[rows], plan, PROBE_STEP)[0][:, None] - leak
            squares = torch.addcmul(y, x, slope, value=-1).square_().mul_(w).div_((vx * w).mul_(slope.square()).add_(1))
            bounds[rows] = torch.fmin(bounds[rows], penalties[rows] + sort_rows(squares).cumsum(1).flip(1))
    return bounds


def _polished(data: list[Tensor], slope: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """The slope after a Newton step in double precision, and the deviance, which is infinite if that fails."""
    x, y, vx, w, leak = data
    found = slope.abs() < 1e8
    slope = slope.masked_fill(~found, 0.0)
    for _ in range(2 if any(column.requires_grad for column in data) else 1):  # the second carries the gradient
        at = slope.detach()[:, None] - leak
        precision, residual = valid / torch.addcmul(w.reciprocal(), vx, at.square()), torch.addcmul(y, x, at, value=-1)
        pull = precision * residual
        shift = pull * vx
        effect = torch.addcmul(x, shift, at)
        score, turned = (pull * effect).sum(1), torch.addcmul(effect, shift, at)
        information = ((precision * turned * turned).sum(1) - (pull * shift).sum(1)).detach()
        found = found & (information > 0)
        step = torch.where(found, score, 0.0) / information.masked_fill(~found, 1.0)
        slope, deviance = slope.detach() + step, (pull * residual).sum(1) - score * step
    return first_order_only(slope), deviance.masked_fill(~found, math.inf)


def _models(data: list[Tensor], source: Tensor, invalid: Tensor, penalty: Tensor, plan: Plan) -> tuple[Tensor, ...]:
    runs = plan.chunks(len(source), 8 * data[0].shape[1])
    parts = ([column[source[run]] for column in data] for run in runs)
    return join([_fit(part, invalid[run], penalty[source[run]], plan) for part, run in zip(parts, runs, strict=True)])


def _fit(data: list[Tensor], invalid: Tensor, penalty: Tensor, plan: Plan) -> tuple[Tensor, Tensor, Tensor]:
    """The slope, its standard error and the BIC, which is infinite where the information is not positive."""
    slope, valid = _descend([column.detach() for column in data], invalid, plan)
    x, y, vx, w, leak, _ = data
    found = slope.abs() < 1e8

    def profile(at: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each valid variant's precision, residual, and true exposure effect."""
        own = at.T - leak
        precision, residual = valid * w / (1 + own.square() * vx * w), y - own * x
        return precision, residual, x + own * vx * precision * residual

    def score(at: Tensor) -> Tensor:
        precision, residual, effect = profile(at)
        return (precision * residual * effect).sum(1)[None]

    slope = attach_root(score, slope.masked_fill(~found, 0.0)[None], found[None])
    precision, residual, effect = profile(slope)
    information = (
        (valid * w * effect.square() - precision * w * vx * (2 * (slope.T - leak) * effect - y).square())
        .sum(1)
        .detach()
    )
    criterion, failed = (precision * residual.square()).sum(1) + invalid * penalty, ~(found & (information > 0))
    return (
        slope[0].masked_fill(failed, 0.0),
        information.masked_fill(failed, 1.0).rsqrt(),
        criterion.masked_fill(failed, math.inf),
    )


@torch.no_grad()
def _descend(data: list[Tensor], invalid: Tensor, plan: Plan, last_step: float = LAST_STEP) -> tuple[Tensor, Tensor]:
    """Coordinate descent from 0, with the `invalid` largest residuals set aside. Gives the slope and the valid set."""
    x, y, vx, w, leak, mask = data
    root = w.sqrt()
    sweep, columns = _sweep if last_step == LAST_STEP else _long_sweep, [invalid, x * root, y * root, vx * w, leak]
    slope, effects, kept = x.new_zeros(len(x)), torch.zeros_like(x), torch.zeros_like(x)
    every = torch.arange(len(x), device=x.device) if plan.compiled else None  # so that one build serves both
    for _ in range(FIRST_SWEEPS):
        slope, effects, kept = plan.call(sweep, [slope], [*columns, effects], rows=every, axis=0)

    def step(state: Descent, rows: Tensor) -> tuple[Descent, Tensor]:
        moved, effect, valid = plan.call(sweep, state, [*columns, effects], rows=rows, axis=0)
        effects.index_copy_(0, rows, effect)
        kept.index_copy_(0, rows, valid)
        return Descent(moved), ~((moved - state.slope).abs() > last_step * (1 + moved.abs()))

    return iterate(step, Descent(slope), MAX_STEPS, ["slope"])[1], kept.mul_(mask)


def _sweep(slope: Tensor, invalid: Tensor, *data: Tensor, long: bool = False) -> tuple[Tensor, ...]:
    """The next slope, and the true exposure effects and valid set, as ones, behind it. Effects are over sy."""
    x, y, ratio, leak, effect = data
    width, own = x.shape[1], slope[:, None] - leak
    fitted = own * effect
    residual = y - fitted
    sizes = residual.abs()
    if not long:  # a hair more for later variants breaks ties, which perturbed samples do not have
        sizes = sizes.mul_(1 + 1e-12 * torch.arange(width, dtype=x.dtype, device=x.device))
    largest = sort_rows(sizes).gather(1, width - 1 - invalid[:, None])
    valid = (largest - sizes).sign_().add_(1).clamp_(max=1)  # quicker than a comparison
    target, leverage = fitted.addcmul_(residual, valid), ratio * own
    effect = torch.addcmul(x, leverage, target).div_(leverage.mul_(own).add_(1))
    counted = effect * valid if long else effect
    step = target.addcmul_(own, effect, value=-1).mul_(counted).sum(1) / (counted * effect).sum(1)
    return slope + step, effect, valid


def _long_sweep(slope: Tensor, invalid: Tensor, *data: Tensor) -> tuple[Tensor, ...]:
    """It has the same fixed points, and reaches them sooner because the invalid variants do not hold the slope back."""
    return _sweep(slope, invalid, *data, long=True)
