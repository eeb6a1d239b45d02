"""MR-APSS."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchmr.data.arrays import as_tensor
from torchmr.data.batch import Batch
from torchmr.data.block import Block
from torchmr.data.columns import LDSC_COLUMNS
from torchmr.data.declarations import Needs, Shows
from torchmr.data.options import between
from torchmr.data.status import Status, flag
from torchmr.data.summary import Row, number
from torchmr.engine.fitter import Fit, Job
from torchmr.engine.likelihood import typical_size
from torchmr.engine.method import Method
from torchmr.engine.selection import z_of
from torchmr.engine.terms import blank, normal_term, only_estimate, screen_exposure
from torchmr.inference.implicit import attach_gradient, covariance
from torchmr.inference.objective import Problems, Solution
from torchmr.inference.resample import quantiles
from torchmr.inference.solve import solve
from torchmr.inference.tails import normal_log_p
from torchmr.methods.univariable.apss_likelihood import Foreground, Variants

USUAL_P = 5e-5
LOWER, UPPER = (-math.inf, 1e-8, 0.0, 1e-4), (math.inf, math.inf, math.inf, 0.9999)
SMALLEST_RATIO = 1e-8  # below this likelihood ratio, the standard error is its limit
LARGEST_RHO = 0.99
# The allowance for overlap rests on normal effects, without which it can be out by a fifth: here, a standard error.
MOST_MOVED, NUDGE = 5.0, 0.01


class APSS(Method):
    """Separate a few variants' effects through the exposure from the polygenic background that all variants have.

    The background, from LD score regression, holds genetic correlation, sample overlap and stratification. It assumes
    that the remaining direct effects are independent of the variants' strength, and needs four variants. `prepare` and
    scans supply its variants and background. See docs/apss.md.

    Parameters
    ----------
    threshold : float, optional
        The p-value that chose the variants, or 1 if another study did. By default each variant's recorded one, or else
        the table's largest.
    intercepts, omega : 2 by 2, optional
        LD score regression's intercepts, and its genetic covariance for one variant on the scale of the data's effects.
        They take the place of the data's own.
    """

    name = "apss"
    assumes = "beyond a polygenic background, direct effects are independent of the variants' strength"
    paper = (
        "Hu, Zhao, Lin, Wang, Peng, Zhao, Wan and Yang (2022). Mendelian randomization for causal inference accounting "
        "for pleiotropy and sample structure using genome-wide summary statistics. PNAS."
    )
    needs = Needs(p=USUAL_P, overlap=True, uncorrected=True, optional_columns=("ld_score", *LDSC_COLUMNS))
    shows = Shows(codes={"background": ("none", "given", "estimated")})

    def __init__(self, threshold: float | None = None, *, intercepts: Any = None, omega: Any = None) -> None:
        super().__init__()
        self.threshold = None if threshold is None else between("threshold", threshold, 1e-300, 1, ends=True)
        self.intercepts, self.omega = _matrix("intercepts", intercepts), _matrix("omega", omega)
        if self.threshold not in (None, 1):
            self.needs = replace(self.needs, p=self.threshold)

    def min_snps(self, data: Batch) -> int:
        return 4

    def screen(self, block: Block, job: Job, status: Tensor) -> Tensor:
        if "ld_score" in block:
            status = flag(Status.INCOMPLETE_VARIANTS, block["ld_score"].isnan().any(1), status)
        return screen_exposure(block, status)

    def fit_block(self, block: Block, job: Job) -> Fit:
        variants, overlap, units, source = self._variants(block, job.data)
        # σ² and τ² are in units of their starts.
        start = variants.x.new_tensor([0.0, 1.0, 1.0, 0.5])[:, None].repeat(1, len(units))
        lower, upper = (start.new_tensor(bounds)[:, None].expand_as(start) for bounds in (LOWER, UPPER))
        free, held = Problems(Foreground(), variants, start, lower, upper), start.new_tensor([[1], [0], [0], [0]]) > 0
        at_zero = replace(free, lower=lower.masked_fill(held, 0.0), upper=upper.masked_fill(held, 0.0))
        null = solve(at_zero, "newton", job.plan, last_step=1e-4)
        free = replace(free, start=torch.where(null.converged, null.theta, start))
        found = solve(free, "newton", job.plan)
        found = Solution(found.theta, found.converged & null.converged)
        theta = attach_gradient(free, found, job.plan)

        with torch.no_grad():
            value, gradient, curvature = job.plan.eager().evaluate(free.objective.derivatives, theta, variants)
            ratio = (2 * (value - free.objective.value(free.start, *variants))).clamp(min=0)
            spread = covariance(curvature, (theta > lower) & (theta < upper))[0]
            se = torch.where(ratio < SMALLEST_RATIO, spread[0].sqrt(), theta[0].abs() / ratio.sqrt())
            # To first order, how far the allowance for overlap has moved the slope.
            less = variants._replace(xy=variants.xy - NUDGE * overlap).with_background()
            moved = (spread * (job.plan.eager().evaluate(free.objective.derivatives, theta, less)[1] - gradient)).sum(
                0
            ) / NUDGE
            shares = Foreground().shares(theta, *variants)
        unit = units[:, 1] / units[:, 0] * units[:, 2]
        columns = only_estimate(normal_term(theta[0] * unit, se * unit, normal_log_p(ratio.sqrt())))
        columns |= {
            "likelihood_ratio": ratio,
            "sigma2": theta[1] * units[:, 0] ** 2,
            "tau2": theta[2] * units[:, 1] ** 2,
        }
        columns |= {"foreground_share": theta[3]}
        status = flag(Status.NOT_CONVERGED, ~found.converged, torch.zeros_like(source))
        # With next to no foreground, the slope belongs to no variant.
        empty = ((shares * variants.counts).sum(1) < 1) | (theta[1] <= LOWER[1]) | ~(se > 0)
        status = flag(Status.WEAK_INSTRUMENTS, empty, status)
        status = flag(Status.STRONG_OVERLAP, moved.abs() > MOST_MOVED * se, status)
        row = blank(columns, ~found.converged) | {"background": source, "status": status}
        return Fit({"causal": row}, variants=blank({"foreground_prob": shares}, ~found.converged))

    def _variants(self, block: Block, data: Batch) -> tuple[Variants, Tensor, Tensor, Tensor]:
        """Also overlap's part of the covariance, the units of x, y and the slope, and where the background is from."""
        (x, sx, y, sy), mask = block.pair(), block["mask"]
        bound, given = self._bound(block, data), self.intercepts is not None or self.omega is not None
        intercepts = as_tensor(
            "intercepts", [1.0, 0.0, 0.0, 1.0] if self.intercepts is None else self.intercepts, x.device
        )
        omega = as_tensor("omega", [0.0] * 4 if self.omega is None else self.omega, x.device)
        parts = [matrix.flatten()[place].double() for matrix in (intercepts, omega) for place in (0, 3, 1)]
        source, back = torch.full_like(block["n_snps"], given, dtype=torch.int8), torch.ones_like(x[:, 0])
        if self.intercepts is None and "rho" in block:
            parts[2] = block["rho"]
        if not given and all(name in block for name in LDSC_COLUMNS):
            # The pipeline's regression is of z-scores, which are the authors' standardised effects but for a factor.
            known = torch.stack([block[name] for name in LDSC_COLUMNS]).isfinite().all(0).all(1, keepdim=True) & mask
            parts = [torch.where(known, block[name], part) for name, part in zip(LDSC_COLUMNS, parts, strict=True)]
            source = source.masked_fill(known.any(1), 2)
            back = torch.where(source == 2, quantiles((sy / sx).masked_fill(~mask, math.nan), (0.5,))[0], 1.0)
            # Dividing y by sy instead would change the slope wherever the outcome's sample size differs.
            by_x = torch.where(known, sx, 1.0)
            x, sx, y, sy = x / by_x, sx / by_x, y / by_x / back[:, None], sy / by_x / back[:, None]
        score = block["ld_score"].clamp(min=1) if "ld_score" in block else torch.ones_like(x)
        sx, sy = (torch.where(mask, se, typical_size(se, mask)[:, None]) for se in (sx, sy))
        xx, yy = (
            parts[0] * sx.square() / score + parts[3].clamp(min=0),
            parts[1] * sy.square() / score + parts[4].clamp(min=0),
        )
        most = LARGEST_RHO * (xx * yy).sqrt()
        xy = (parts[2] * sx * sy / score + parts[5]).clamp(-most, most)

        def unit(effects: Tensor, background: Tensor) -> Tensor:
            excess, noise = block.mean(effects.square() - background * score), block.mean(background * score)
            return (torch.maximum(excess, noise / 10) / block.mean(score)).sqrt().detach()[:, None]

        by_x, by_y, root = unit(x, xx), unit(y, yy), score.sqrt()
        own = x / root / by_x, y / root / by_y, xx / by_x**2, xy / by_x / by_y, yy / by_y**2, bound * sx / root / by_x
        variants, overlap = (
            Variants(*own, x, block.counts()).with_background(),
            parts[2] * sx * sy / score / by_x / by_y,
        )
        return variants, overlap, torch.cat([by_x, by_y, back[:, None]], 1), source

    def _bound(self, block: Block, data: Batch) -> Tensor:
        """The |z| that each variant had to pass."""
        z, chosen = (block["beta_exposure"] / block["se_exposure"]).abs(), data.selection
        if self.threshold == 1 or (self.threshold is None and chosen and chosen.source == "separate"):
            return torch.zeros_like(z)
        least = z.masked_fill(~block["mask"], math.inf).amin(1, keepdim=True)
        stated = self.threshold or (chosen.p if chosen and chosen.source == "exposure" else None)
        bound = (least if stated is None else torch.full_like(least, z_of(stated))) * block["mask"]
        return (
            torch.where(block["selection_z"].isnan(), bound, block["selection_z"]) if "selection_z" in block else bound
        )

    @staticmethod
    def describe(rows: Mapping[Any, Row]) -> list[str]:
        row = rows["causal"]
        ratio = number(row["likelihood_ratio"], 3)
        notes = [f"{row['foreground_share']:.0%} of the variants are in the foreground; likelihood ratio {ratio}."]
        if row["background"] == "none":
            notes.append("there is no background, so genetic correlation and stratification can pass for an effect.")
        return notes


def _matrix(option: str, given: Any) -> Any:
    """A tensor stays one, so that gradients reach it. Anything else becomes a list that a scan can store."""
    if given is None:
        return None
    values = as_tensor(option, given, torch.device("cpu")).detach().flatten().tolist()
    if len(values) != 4 or not math.isclose(values[1], values[2], rel_tol=1e-6) or not min(values[0], values[3]) >= 0:
        raise ValueError(f"{option} must be a symmetric 2 by 2 matrix, the exposure first, with no negative diagonal.")
    return given if isinstance(given, Tensor) else values
