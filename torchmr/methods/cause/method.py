"""CAUSE's options, its comparison of models, and its rows."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from torchmr.data.arrays import as_tensor
from torchmr.data.batch import Batch
from torchmr.data.block import Block
from torchmr.data.declarations import Needs
from torchmr.data.options import between
from torchmr.data.status import Status, flag
from torchmr.data.summary import Row, number
from torchmr.engine.background import learn_for_pairs
from torchmr.engine.fitter import Fit, Job
from torchmr.engine.method import Method
from torchmr.engine.selection import z_of
from torchmr.engine.terms import blank, p_columns, screen_exposure
from torchmr.inference.execution import Plan
from torchmr.methods.cause.nuisance import Nuisance, fit_nuisance
from torchmr.methods.cause.posterior import Model, Posterior

LEAST_VARIANTS, LEAST_BACKGROUND, AMPLE_BACKGROUND = 5, 1000, 100_000
MOST_COMPONENTS = 100
FIRST_SIZES, GROWTH, MOST_GRIDS, LAST_MOVE = (32, 64, 24), 1.5, 5, 0.01
LEAST_SPREAD = 0.5  # of the background's z-scores, which is at least about 1 unless large ones were removed
LARGEST_SE_RATIO = 10.0
SUMMARIES = [
    f"{model}{name}{end}" for model in ("", "sharing_") for name in ("eta", "q") for end in ("", "_low", "_high")
]
COMPARISONS = ("sharing_causal", "null_causal", "null_sharing")
COLUMNS = ["estimate", "ci_low", "ci_high", "se", "prior_sd", *SUMMARIES]
COLUMNS += [f"{kind}_{models}" for models in COMPARISONS for kind in ("delta_elpd", "se_elpd", "z")]


class CAUSE(Method):
    """Compare a model in which every variant has the causal slope with one in which only some share a slope.

    It assumes that few variants act through a factor that the traits share, and needs five. Call it as
    `model(pairs, background=random_variants)`, the background being unfiltered; `prepare` and scans supply one. The
    estimate and its interval are differentiable for fixed nuisance parameters. See docs/cause.md.

    Parameters
    ----------
    p_selection : float
        Variants with a larger exposure p-value are left out. The estimate depends on it.
    rho, sd_exposure, sd_outcome, weights : optional
        In place of a background: the errors' correlation, and for each component of the direct effects its two sds and
        its weight.
    """

    name = "cause"
    assumes = "few of the variants act through a factor that the two traits share"
    paper = (
        "Morrison, Knoblauch, Marcus, Stephens and He (2020). Mendelian randomization accounting for correlated and "
        "uncorrelated pleiotropic effects using genome-wide summary statistics. Nature Genetics."
    )
    needs = Needs(p=1e-3, background="unpruned", uncorrected=True)

    def __init__(
        self,
        p_selection: float = 1e-3,
        *,
        rho: float | None = None,
        sd_exposure: Any = None,
        sd_outcome: Any = None,
        weights: Any = None,
    ) -> None:
        super().__init__()
        self.p_selection = between("p_selection", p_selection, 1e-300, 1, ends=True)
        self.rho = None if rho is None else between("rho", rho, -1, 1)
        self.sd_exposure, self.sd_outcome, self.weights = map(_components, (sd_exposure, sd_outcome, weights))
        lengths = {each and len(each) for each in (self.sd_exposure, self.sd_outcome, self.weights)}
        if len(lengths) > 1 or (rho is None) != (weights is None):
            raise ValueError("Give rho, sd_exposure, sd_outcome and weights together, the last three of one length.")
        self.needs = replace(self.needs, p=self.p_selection, background="unpruned" if weights is None else None)

    def min_snps(self, data: Batch) -> int:
        return LEAST_VARIANTS

    @property
    def fits(self) -> int:
        return 1

    def prepare(self, data: Batch, plan: Plan, background: Any = None, **inputs: Any) -> list[Tensor]:
        """For each pair: ρ, the three lists with weights of 0 for padding, a status, and the typical log sy."""
        if self.weights is not None:
            own = [
                as_tensor("", each, plan.device) for each in (self.rho, self.sd_exposure, self.sd_outcome, self.weights)
            ]
            own += [torch.zeros_like(own[0], dtype=torch.int8), torch.full_like(own[0], math.nan)]
            return [each.expand(data.batch_shape.numel(), *each.shape) for each in own]
        if background is None:
            raise ValueError(
                "cause needs a background of random, unfiltered variants. Name it in prepare, give background=, or "
                "give its options rho, sd_exposure, sd_outcome and weights."
            )
        rows, (*learned, sizes) = learn_for_pairs(background, data, plan, _learn)
        if len(few := sizes[(sizes >= LEAST_BACKGROUND) & (sizes < AMPLE_BACKGROUND)]):
            warnings.warn(f"cause's background has {int(few.min()):,} variants, and should have 100,000.", stacklevel=2)
        return [each[rows] for each in learned]

    def _chosen(self, block: Block) -> Tensor:
        return block["mask"] & ((block["beta_exposure"] / block["se_exposure"]).abs() > z_of(self.p_selection))

    def screen(self, block: Block, job: Job, status: Tensor) -> Tensor:
        status = flag(
            Status.TOO_FEW_VARIANTS, self._chosen(block).sum(1) < LEAST_VARIANTS, screen_exposure(block, status)
        )
        learned, log_se = (each[block.index] for each in job.shared[4:])
        apart = (block.mean(block["se_outcome"].detach().log()) - log_se).abs() > math.log(LARGEST_SE_RATIO)
        return flag(Status.BACKGROUND_MISMATCH, apart, torch.where(status == 0, learned, status))

    def fit_block(self, block: Block, job: Job) -> Fit:
        chosen, (rho, *lists) = self._chosen(block), [each[block.index] for each in job.shared[:4]]
        values, through = (
            [block["se_outcome"].new_empty(0, len(COLUMNS) + 1)],
            torch.full_like(block["se_outcome"], math.nan),
        )
        for row, kept in enumerate(chosen):
            nuisance = Nuisance(rho[row], *(each[row][lists[2][row] > 0] for each in lists))
            x, sx, y, sy = (column[row][kept] for column in block.pair())
            found, through[row, kept] = _analyse(Model(x, sx, y, sy, nuisance, job.plan.cache * 2))
            values.append(found[None])
            job.plan.advance(1)
        *found_columns, moved = torch.cat(values).unbind(1)
        named = dict(zip(COLUMNS, found_columns, strict=True))
        columns = {name: value if name in COLUMNS[:4] else value.detach() for name, value in named.items()}
        columns |= p_columns(torch.special.log_ndtr(columns["z_sharing_causal"]))
        columns |= {"rho_cause": rho, "p_selection": torch.full_like(rho, self.p_selection)}
        failed = ~columns["estimate"].isfinite() | columns["pvalue"].isnan()
        status = flag(Status.NUMERICAL_FAILURE, failed, torch.zeros_like(failed, dtype=torch.int8))
        row_ = blank(columns, failed) | {"status": flag(Status.NOT_CONVERGED, moved > 10 * LAST_MOVE, status)}
        return Fit({"causal": row_}, variants={"shared_prob": through}, left_out=block["n_snps"] - chosen.sum(1))

    @staticmethod
    def describe(rows: Mapping[Any, Row]) -> list[str]:
        row = rows["causal"]
        return [
            f"variants with p < {row['p_selection']:g}; a stricter threshold often gives a larger estimate.",
            f"the p-value is one-sided, for the causal model against sharing (z = {row['z_sharing_causal']:.2f}), "
            "so it need not agree with the interval.",
            f"under sharing alone, {row['sharing_q']:.0%} of the variants would have the slope "
            f"{number(row['sharing_eta'], 3)}.",
        ]


def _components(given: Any) -> list[float] | None:
    if given is None:
        return None
    values = as_tensor("A list of components", given, torch.device("cpu")).flatten()
    if not (len(values) and (values >= 0).all() and values.isfinite().all()):
        raise ValueError("sd_exposure, sd_outcome and weights must be lists of numbers that are not negative.")
    return values.tolist()


def _learn(block: Block) -> tuple[Tensor, ...]:
    (x, sx, y, sy), sizes = (each.detach() for each in block.pair()), block["n_snps"]
    status = flag(Status.BACKGROUND_TOO_SMALL, sizes < LEAST_BACKGROUND, torch.zeros_like(sizes, dtype=torch.int8))
    spread = torch.minimum(block.mean((x / sx).square()), block.mean((y / sy).square()))
    only_strong = block.mean(((x / sx).abs() < 1).double()) < 0.02
    status = flag(Status.BACKGROUND_FILTERED, (spread < LEAST_SPREAD) | only_strong, status)
    rho, lists = x.new_zeros(len(x)), x.new_zeros(3, len(x), MOST_COMPONENTS)
    for row in (status == 0).nonzero()[:, 0].tolist():
        rho[row], *own = fit_nuisance(*(column[row, : sizes[row]] for column in (x, sx, y, sy)))
        lists[:, row] = pad(torch.stack(own), (0, MOST_COMPONENTS - len(own[0])))
    return rho, *lists, status, block.mean(sy.log()), sizes


def _analyse(model: Model) -> tuple[Tensor, Tensor]:
    """One pair's `COLUMNS` and how far its z last moved; and each variant's probability of the shared factor."""
    with torch.no_grad():
        rough, z = [Posterior.located(model, causal) for causal in (True, False)], math.inf
        null = model.log_f(model.x.new_zeros(1))[:, 0]
        for grid in range(MOST_GRIDS):
            sizes = tuple(round(size * GROWTH**grid) for size in FIRST_SIZES)
            causal, sharing = (each.moved(sizes) for each in rough)
            (with_effect, through), (without, _) = causal.leave_one_out(), sharing.leave_one_out()
            gaps = torch.stack([without - with_effect, null - with_effect, null - without])
            delta, se = gaps.sum(1), gaps.std(1) * math.sqrt(len(null))
            moved, z = abs(float(delta[0] / se[0]) - z), float(delta[0] / se[0])
            if not moved >= LAST_MOVE:
                break
        rest = [model.prior_sd[None], causal.eta(), causal.share(), sharing.eta(), sharing.share()]
        rest += [torch.stack([delta, se, delta / se], 1).flatten(), null.new_tensor([moved])]
        slope = causal.slope()

    def again(*columns: Tensor) -> Tensor:
        return Posterior.located(Model._make([*columns, *model[4:]]), causal=True).moved(sizes).slope()

    if torch.is_grad_enabled() and any(column.requires_grad for column in model[:4]) and slope.isfinite().all():
        slope = checkpoint(again, *model[:4], use_reentrant=False, preserve_rng_state=False)  # which keeps no grid
    return torch.cat([slope, *rest]), through
