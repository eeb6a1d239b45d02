"""The conditional score, which is free of the winner's curse and of the bias from sample overlap."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmr.data.arrays import is_concrete
from torchmr.data.block import Block
from torchmr.data.declarations import Needs, Shows
from torchmr.data.options import between, one_of
from torchmr.data.status import Status, flag
from torchmr.data.summary import Row, number
from torchmr.engine.fitter import Fit, Job, Runs
from torchmr.engine.method import Method
from torchmr.engine.overlap import SOURCES, Overlap, describe_overlap
from torchmr.engine.selection import Threshold, describe_selection
from torchmr.engine.terms import Columns, blank, p_columns, screen_exposure, spread_df
from torchmr.inference.crossing import first_crossing
from torchmr.inference.execution import Plan, join
from torchmr.inference.implicit import attach_root
from torchmr.inference.loop import iterate
from torchmr.inference.tails import Z_95, normal_log_p, t_95, t_log_p
from torchmr.methods.univariable.conditional_score import Score, Variants

LONGEST_STEP, LAST_STEP, MAX_STEPS = 3.0, 1e-5, 40  # in standard errors; the last step squares the error
NEAR = 0.4  # in z: the width over which variants are counted as lying at the threshold
LARGEST_RHO = 0.95


class Line(NamedTuple):
    """IVW's fit, with the τ² and the degrees of freedom that its residuals give the test."""

    slope: Tensor
    se: Tensor
    tau2: Tensor
    df: Tensor | None

    @classmethod
    def of(cls, variants: Variants) -> "Line":
        z, y, ratio, precision, rho, _, count = variants
        x, n = z * ratio * count, count.sum(1)
        information = (x * x).sum(1)
        information = information.masked_fill(information == 0, 1.0)
        slope, df = (x * y).sum(1) / information, (n - 1).clamp(min=1)
        moved = slope[:, None] * ratio
        squares, weight = torch.addcmul(y, moved, z, value=-1).square() * count, 1 / (1 + moved * (moved - 2 * rho))
        q, leverage = (squares * weight).sum(1), x * x / information[:, None]
        reach = (weight * precision * (count - leverage)).sum(1)
        tau2 = (q - df).clamp(min=0) * (n > 1) / reach.masked_fill(~(reach > 0), 1.0)
        return cls(slope, ((squares.sum(1) / df).clamp(min=1) / information).sqrt(), tau2, spread_df(n - 1, q / df))


class Search(NamedTuple):
    theta: Tensor  # the slope and τ²
    by_slope: Tensor  # the first equation's derivative


class Conditional(Method):
    """Estimate the effect from what the variants' selection and the studies' shared samples leave untouched.

    It assumes that direct effects average out, as IVW does, and needs one variant. Its p-value is the score test's,
    and its interval holds the slopes which that test does not reject. See docs/selection.md.

    Parameters
    ----------
    p_selection : float, optional
        The threshold that chose the variants in the exposure's study, or 1 if another study chose them. By default it
        is the one that `prepare` recorded, or else the one that the variants show.
    rho : float, optional
        The correlation of the two studies' errors. By default the data's.
    test_only : bool
        Give only the p-value, beside IVW's estimate, which is over ten times as quick.
    """

    name = "conditional"
    assumes = "direct effects average out, and the threshold and the sample overlap are known"
    paper = (
        "Stefanski and Carroll (1987). Conditional scores and optimal scores for generalized linear measurement-error "
        "models. Biometrika. The extension to selected variants is torchmr's."
    )
    needs = Needs(overlap=True, uncorrected=True)
    shows = Shows(codes={"estimator": ("conditional", "ivw"), "overlap": SOURCES})
    runs = Runs(shares_blocks=True, reweighted_by="counts")

    def __init__(self, p_selection: float | None = None, *, rho: float | None = None, test_only: bool = False) -> None:
        super().__init__()
        self.p_selection = None if p_selection is None else between("p_selection", p_selection, 1e-300, 1, ends=True)
        self.rho = None if rho is None else between("rho", rho, -1, 1)
        self.test_only = one_of("test_only", test_only, False, True)
        self.runs = replace(self.runs, closed_form=test_only)

    def screen(self, block: Block, job: Job, status: Tensor) -> Tensor:
        return status if self.test_only else screen_exposure(block, status)

    def fit_block(self, block: Block, job: Job) -> Fit:
        flat = block if "mask" in block else block.flatten()
        runs = job.plan.chunks(len(flat.index), flat["mask"].shape[1], cached=True)
        parts = [self._rows(flat.select(run), job) for run in runs]
        joined = join([list(part.values()) for part in parts])
        columns = {name: values.view(block.index.shape) for name, values in zip(parts[0], joined, strict=True)}
        left_out = columns.pop("left_out")
        return Fit({"causal": columns}, {"leads": columns["overlap"] > 0}, left_out=left_out)

    def _rows(self, block: Block, job: Job) -> Columns:
        (x, sx, y, sy), overlap = block.pair(), Overlap.of(block, self.rho)
        threshold = Threshold.of(z := x / sx, block["mask"], block.columns, job.data.selection, self.p_selection)
        kept, turn = threshold.passed, torch.ones_like(x).copysign(x.detach())
        rho = block["rho"] if "rho" in block and self.rho is None else overlap.rho[:, None]
        ones = kept.double()
        z, inverse, counts = z * turn, ones / sy, ones * block["count"] if "count" in block else ones
        variants = Variants(z, y * turn * inverse, sx * inverse, inverse.square(), rho, threshold.z, counts)
        line, rho_error = Line.of(variants), _rho_error(variants, overlap.se)

        n, statistic = ones.sum(1).long(), _statistic(torch.zeros_like(line.slope), line.tau2, *variants, rho_error)[0]
        log_p = normal_log_p(statistic) if line.df is None else t_log_p(statistic, line.df)
        status = flag(Status.TOO_FEW_VARIANTS, n == 0, torch.zeros_like(n, dtype=torch.int8))
        status = flag(Status.NO_EXPOSURE_EFFECT, (z * ones).sum(1) == 0, status)
        missing, found = torch.full_like(log_p, math.nan), torch.zeros_like(overlap.known)
        columns = {"estimate": line.slope, "se": line.se, "ci_low": missing, "ci_high": missing, **p_columns(log_p)}
        columns |= {"tau2": line.tau2, "ivw_estimate": line.slope, "rho_to_vanish": missing}
        if not self.test_only:
            data, plan = [column.detach() for column in (*variants, rho_error)], job.plan.eager()
            found, own = _estimate(variants, rho_error, line, status == 0, plan)
            limit = torch.full_like(missing, Z_95) if line.df is None else t_95(line.df)
            test = _Test(data, line.tau2.detach(), limit, statistic.detach(), plan)
            columns |= own | test.interval(own["estimate"].detach(), own["se"], status == 0)
            columns["rho_to_vanish"] = test.rho_to_vanish(~overlap.known)
        assumed = {"estimator": (~found).to(torch.int8), "p_selection": threshold.p, **overlap.columns}
        rest = {"status": flag(Status.SELECTION_MISMATCH, threshold.missed, status)}
        return blank(columns, status != 0) | assumed | rest | {"left_out": block["n_snps"] - n}

    @staticmethod
    def describe(rows: Mapping[Any, Row]) -> list[str]:
        row = rows["causal"]
        notes = [f"{describe_selection(row)}.", f"{describe_overlap(row)}."]
        if not math.isnan(row["rho_to_vanish"]):
            notes.append(f"the finding would vanish if overlap correlated the errors by {row['rho_to_vanish']:.2g}.")
        elif row["overlap"] == "unknown" and row["pvalue"] < 0.05 and not math.isnan(row["ci_low"]):
            notes.append("no overlap could make the finding vanish.")
        if row["estimator"] == "ivw":
            return [*notes, "only the test and any interval are corrected; the estimate and its se are IVW's."]
        gap = row["ivw_estimate"] - row["estimate"]
        side = f"{abs(gap) / row['se']:.1f} standard errors {'higher' if gap > 0 else 'lower'}"
        return [*notes, f"IVW, which corrects nothing, gives {number(row['ivw_estimate'])}, {side}."]


def _rho_error(variants: Variants, se: Tensor) -> Tensor:
    """A wrong ρ moves the mean of z·r by itself, and again through the variants that it carries over the threshold."""
    if se.is_cpu and is_concrete(se) and not se.any():
        return se[:, None]
    gap = ((variants.z - variants.threshold) / NEAR).clamp(min=0)
    density = (2 - gap) * (-gap).exp() / NEAR  # a kernel without bias at the edge
    crossing = (variants.threshold * density * variants.counts).sum(1) / variants.counts.sum(1).clamp(min=1)
    return (se * (1 + crossing.clamp(min=0)))[:, None] * variants.counts


def _statistic(slope: Tensor, tau2: Tensor, *data: Tensor) -> tuple[Tensor]:
    score = Score(slope, tau2, *data[:-1])
    variance = score.variance(data[-1])
    return (score.value / variance.masked_fill(variance == 0, 1.0).sqrt(),)


def _estimate(variants: Variants, rho_error: Tensor, line: Line, usable: Tensor, plan: Plan) -> tuple[Tensor, Columns]:
    """Whether the equations have a root, and its columns. Without one, they are IVW's."""
    data, several = [column.detach() for column in variants], variants.counts.detach().sum(1) > 1.5

    def step(state: Search, rows: Tensor) -> tuple[Search, Tensor]:
        score, tau2 = Score(*state.theta, *_rows_of(data, rows)), state.theta[1]
        (u, f), ((a, b), (c, d)), information = score.equations(), score.jacobian(), score.information()
        # Where a derivative has the wrong sign, Newton's method would head for the root of least likelihood.
        own, d = torch.where(a < 0, a, -information[0]), torch.minimum(d, -information[1] / 4)
        regular = (a < 0) & (own * d > 2 * b * c)
        b, c = b * regular, c * regular
        change = torch.where(several[rows], torch.maximum((c * u - own * f) / (own * d - b * c), -tau2), 0.0)
        move, error = -(u + b * change) / own, information[0].sqrt() / -own
        reach = LONGEST_STEP * torch.minimum(error, 10 * information[0].rsqrt() + state.theta[0].abs() / 10)
        done = (move.abs() < LAST_STEP * error) & (change.abs() * information[1].sqrt() < LAST_STEP)
        theta = state.theta + torch.stack([move.clamp(-reach, reach), change])
        return Search(theta, a), done | ~theta.isfinite().all(0)

    with torch.no_grad():
        start = torch.stack([line.slope.masked_fill(~usable, math.nan), line.tau2])
        finished, theta, _ = iterate(step, Search(start, start[0]), MAX_STEPS, Search._fields)
        theta = torch.where(finished & theta.isfinite().all(0), theta, math.nan)
        score = Score(*theta.nan_to_num(0.0), *data)
        by_slope = score.jacobian()[0, 0]
        se, found = score.variance(rho_error).sqrt() / -by_slope, theta[0].isfinite() & (by_slope < 0)
        theta = theta.masked_fill(~found, 0.0)
    if torch.is_grad_enabled() and any(column.requires_grad for column in variants):
        free = torch.stack([found, found & (theta[1] > 0)])
        theta = attach_root(lambda at: Score(*at, *variants).equations(), theta, free)
    columns = {"estimate": theta[0], "se": se, "tau2": theta[1]}
    others = (line.slope, line.se.detach(), line.tau2)
    return found, {
        name: torch.where(found, own, other) for (name, own), other in zip(columns.items(), others, strict=True)
    }


def _rows_of(data: list[Tensor], rows: Tensor) -> list[Tensor]:
    return data if len(rows) == len(data[0]) else [column[rows] for column in data]


class _Test(NamedTuple):
    """The score test at any slope, with τ² as it is at 0."""

    data: list[Tensor]
    tau2: Tensor
    limit: Tensor
    at_zero: Tensor
    plan: Plan

    @torch.no_grad()
    def interval(self, estimate: Tensor, se: Tensor, usable: Tensor) -> Columns:
        """The slopes around the estimate that are not rejected. It holds 0 exactly when 0 is not."""
        ends, rejected = {}, self.at_zero.abs() > self.limit
        for name, side in (("ci_low", -1), ("ci_high", 1)):

            def excess(distance: Tensor, rows: Tensor, side: int = side) -> Tensor:
                slope = estimate[rows] + side * distance * se[rows]
                return -side * _statistic(slope, self.tau2[rows], *_rows_of(self.data, rows))[0] / self.limit[rows] - 1

            to_zero = -side * estimate / se
            beyond = torch.where(rejected & (to_zero > 0), to_zero, math.inf)
            distance = first_crossing(excess, self.limit.masked_fill(~usable, math.nan), beyond)
            ends[name] = estimate + side * se * torch.where(rejected, distance, torch.maximum(distance, to_zero))
        return ends

    @torch.no_grad()
    def rho_to_vanish(self, wanted: Tensor) -> Tensor:
        """The correlation, of the finding's own sign, at which the test would no longer reject."""
        found, sign = torch.full_like(self.at_zero, math.nan), self.at_zero.sign()

        def left(rho: Tensor, rows: Tensor) -> Tensor:
            """Rises from −1 at ρ = 0, to 0 where the finding vanishes."""
            *columns, error = (column[rows] for column in self.data)
            variants = Variants(*columns)._replace(rho=(sign[rows] * rho)[:, None])
            statistic = _statistic(0 * rho, self.tau2[rows], *variants, error)[0] * sign[rows]
            return (self.limit[rows] - statistic) / (self.at_zero[rows].abs() - self.limit[rows])

        rows = (wanted & (self.at_zero.abs() > self.limit)).nonzero()[:, 0]
        rows = rows[left(found.new_full(rows.shape, LARGEST_RHO), rows) > 0]
        largest = found.new_full(rows.shape, LARGEST_RHO)
        found[rows] = sign[rows] * first_crossing(lambda rho, own: left(rho, rows[own]), largest / 3, largest)
        return found
