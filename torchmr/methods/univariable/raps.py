"""The robust adjusted profile score."""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from torchmr.data.batch import Batch
from torchmr.data.block import Block
from torchmr.data.declarations import Needs
from torchmr.data.options import one_of
from torchmr.data.status import Status, flag
from torchmr.engine.corrected import without_attenuation
from torchmr.engine.fitter import Fit, Job, Runs
from torchmr.engine.likelihood import standardised
from torchmr.engine.method import Method
from torchmr.engine.regression import Sums
from torchmr.engine.terms import blank, likeliest_spread_df, only_estimate, screen_exposure, t_term
from torchmr.inference.execution import Plan
from torchmr.inference.implicit import attach_root
from torchmr.inference.loop import iterate

HUBER = 1.345
LAST_STEP, MAX_STEPS = 1e-7, 500  # in standard errors; one exact Newton step follows
RUNAWAY = 1e8  # a slope, in standard units, that has left for infinity


def _huber_constants() -> tuple[float, float, float, float]:
    """E Zψ, E ψ², Var Zψ and E Z²ψ′ for a standard normal Z."""
    inside, edge = 2 * NormalDist().cdf(HUBER) - 1, 2 * HUBER * NormalDist().pdf(HUBER)
    second = inside - edge
    fourth = 3 * second - HUBER**2 * edge
    return inside, second + HUBER**2 * (1 - inside), fourth + HUBER**2 * (1 - second) - inside**2, second


@dataclass(frozen=True)
class Score:
    """The two estimating equations, for the slope and the pleiotropy variance τ².

    The data are x, y, sx², sy², the errors' covariance and the counts.
    """

    huber: bool
    profile: bool

    @property
    def constants(self) -> tuple[float, float, float, float]:
        return _huber_constants() if self.huber else (1.0, 1.0, 2.0, 1.0)

    def parts(
        self, theta: Tensor, x: Tensor, y: Tensor, vx: Tensor, vy: Tensor, shared: Tensor, used: Tensor
    ) -> tuple[Tensor, ...]:
        """u, 1/√v, t, ψ(t), g/√v and the second equation's weights a/v."""
        slope, u = theta[0, :, None], vy + theta[1, :, None]
        pull = vx * slope - shared
        root = torch.addcmul(u, pull - shared, slope).rsqrt()
        t, precision = torch.addcmul(y, x, slope, value=-1) * root, root.square()
        lever = torch.addcmul(x * (u - shared * slope), y, pull) * precision * root
        psi = t.clamp(-HUBER, HUBER) if self.huber else t
        return u, root, t, psi, lever, precision * (vx if self.profile else used.detach())

    def equations(self, theta: Tensor, *data: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Their values, their rough slopes, and their standard deviations; each [2, problem]."""
        (_, root, t, psi, lever, a), (delta, c1, c2, c3) = self.parts(theta, *data), self.constants
        count = data[-1]
        values = torch.stack([(lever * psi * count).sum(1), (a * (t * psi - delta) * count).sum(1)])
        information = lever.square().sum(1)
        slopes = torch.stack([delta * information, (delta + c3) / 2 * (a * root.square()).sum(1)])
        return values, slopes, torch.stack([c1 * information, c2 * a.square().sum(1)]).sqrt()

    def variance(self, theta: Tensor, dispersed: bool, *data: Tensor) -> Tensor:
        """The slope's sandwich variance."""
        (u, root, _, psi, lever, a), (delta, c1, c2, c3) = self.parts(theta, *data), self.constants
        (x, y, vx, _, shared, used), slope, precision = data, theta[0, :, None], root.square()
        # Without its share of x's error, y is independent of x, and the formulas for separate samples hold.
        leak = shared / vx.masked_fill(vx == 0, 1.0)
        y, u, slope = y - leak * x, u - leak * shared, slope - leak
        if self.profile:
            signal, weight = (x * x - vx) * u + (y * y - u) * vx, precision.square() * used
            a11, b1 = delta * (signal * weight).sum(1), c1 * ((signal + vx * u) * weight).sum(1)
            a12 = delta * (slope * vx * weight).sum(1) * dispersed
        else:
            a11, b1 = (root * (y * vx * psi * precision - delta * lever * x)).sum(1), c1 * lever.square().sum(1)
            a12 = (slope * y * vx * psi * precision * root / u).sum(1) * (theta[1] > 0)
        a22, b2 = (delta + c3) / 2 * (a * precision).sum(1), c2 * a.square().sum(1)
        return (b1 + b2 * (a12 / a22).square()) / a11.square()


class Search(NamedTuple):
    theta: Tensor
    stride: Tensor  # a multiple of each scoring step, which grows until the step turns round
    last: Tensor


class RAPS(Method):
    """Allow for error in the exposure effects, balanced pleiotropy, and a few outliers.

    It suits many weak variants, and needs three. The estimate is differentiable. See docs/classical.md.

    Parameters
    ----------
    loss : "huber" or "l2"
    overdispersion : bool
        Estimate the variance of the variants' direct effects.
    equations : "standard" or "profile"
        Those of mr.raps 0.4, which TwoSampleMR runs, or those of the paper and mr.raps 0.2. Without overdispersion
        they give the same estimate, and the paper's standard error is used.
    """

    name = "raps"
    assumes = "direct effects average out, but for a few outliers"
    paper = (
        "Zhao, Wang, Hemani, Bowden and Small (2020). Statistical inference in two-sample summary-data Mendelian "
        "randomization using robust adjusted profile score. Annals of Statistics."
    )
    needs = Needs(overlap=True)
    runs = Runs(shares_blocks=True, reweighted_by="counts")

    def __init__(
        self,
        loss: Literal["huber", "l2"] = "huber",
        *,
        overdispersion: bool = True,
        equations: Literal["standard", "profile"] = "standard",
    ) -> None:
        super().__init__()
        self.loss = one_of("loss", loss, "huber", "l2")
        self.overdispersion = one_of("overdispersion", overdispersion, False, True)
        self.equations = one_of("equations", equations, "standard", "profile")

    def min_snps(self, data: Batch) -> int:
        return 3

    def screen(self, block: Block, job: Job, status: Tensor) -> Tensor:
        return screen_exposure(block, status)

    def fit_block(self, block: Block, job: Job) -> Fit:
        block = without_attenuation(block)
        x, sx, y, sy, unit_x, unit_y = standardised(block)
        data = [x, y, sx.square(), sy.square(), block.columns.get("rho", 0.0) * sx * sy, block.counts()]
        score = Score(self.loss == "huber", self.equations == "profile" or not self.overdispersion)
        found, theta = self._search(score, [column.detach() for column in data], job.plan.eager())
        free = torch.stack([found, found & (theta[1] > 0)])
        theta = attach_root(lambda at: score.equations(at, *data)[0], theta.masked_fill(~found, 0.0), free)
        variance = score.variance(theta.detach(), self.overdispersion, *(column.detach() for column in data))
        status = flag(Status.NOT_CONVERGED, ~found, torch.zeros_like(found, dtype=torch.int8))
        status = flag(Status.WEAK_INSTRUMENTS, ~((variance > 0) & variance.isfinite()), status)
        unit = unit_y / unit_x
        df = likeliest_spread_df(block["n_snps"], 1 + theta[1])  # in these units, the typical sy² is 1
        columns = only_estimate(t_term(theta[0] * unit, variance.masked_fill(status != 0, 1.0).sqrt() * unit, df))
        columns["tau2"] = theta[1].clamp(min=0) * unit_y.square()
        return Fit({"causal": blank(columns, status != 0) | {"status": status}})

    @torch.no_grad()
    def _search(self, score: Score, data: list[Tensor], plan: Plan) -> tuple[Tensor, Tensor]:
        """Start from IVW, with τ² too high: from below, a positive root could be missed."""
        x, y, _, vy, _, used = data
        slope = Sums.of(x, y, vy.reciprocal()).line().slope
        residuals = ((y - slope[:, None] * x).square() - 4 * vy).clamp(min=0).sum(1) / used.sum(1) + 1
        allowed = x.new_tensor([[1.0], [self.overdispersion]])

        def step(state: Search, rows: Tensor) -> tuple[Search, Tensor]:
            values, slopes, errors = plan.evaluate(score.equations, state.theta, data, rows)
            values = values * allowed
            values[1].masked_fill_((state.theta[1] == 0) & (values[1] < 0), 0.0)
            stride = torch.where(values * state.last < 0, state.stride * 0.6, (state.stride * 1.15).clamp(max=30))
            theta = state.theta + stride * values / slopes
            theta[1].clamp_(min=0)
            lost = ~(theta[0].abs() < RUNAWAY)
            done = ((values / errors).abs() < LAST_STEP).all(0)
            return Search(
                torch.where(done, state.theta, theta).masked_fill(lost, math.nan), stride, values
            ), done | lost

        start = torch.stack([slope, residuals]) * allowed
        state = Search(start, torch.full_like(start, 0.8), 0 * start)
        finished, theta = iterate(step, state, MAX_STEPS, ["theta"], plan.replayed_rows(data))
        return finished & theta.isfinite().all(0), theta
