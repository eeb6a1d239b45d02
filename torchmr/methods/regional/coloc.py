"""Colocalisation by approximate Bayes factors."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchmr.data.batch import Batch
from torchmr.data.block import Block
from torchmr.data.columns import SCALES
from torchmr.data.declarations import Needs, Shows
from torchmr.data.options import between, one_of
from torchmr.data.status import Status, flag
from torchmr.data.summary import Row
from torchmr.engine.fitter import Fit, Job, Runs
from torchmr.engine.method import Method
from torchmr.engine.regions import SIDES, median_size
from torchmr.engine.terms import Columns, blank
from torchmr.inference.execution import Plan
from torchmr.methods.regional.base import PICTURES, SIZES

HYPOTHESES = tuple(f"pp_h{number}" for number in range(5))
ANSWERS = HYPOTHESES[::-1]
VERDICTS = ("colocalised", "distinct", "undecided")
SURE, STRICT_P12 = 0.8, 1e-6
QUANTITATIVE_SD, LOG_ODDS_SD = 0.15, 0.2
LEAST_KEPT = 0.8  # of the best z², as a proxy of that r² would have
ABSENT = -1e300  # the log Bayes factor of padding


def posterior(a: Tensor, b: Tensor, variants: Tensor, priors: tuple[float, float, float]) -> Columns:
    """The five hypotheses' probabilities, from two traits' log Bayes factors [..., snp] and the number of variants."""
    first, second, both = a.logsumexp(-1), b.logsumexp(-1), (a + b).logsumexp(-1)
    count = variants.double()
    p1, p2, p12, strict = (torch.where(count * p >= 1, 1 / (count + 1), p).log() for p in (*priors, STRICT_P12))
    # When one variant dominates both traits, nothing is left for two.
    gap = both - first - second
    apart = torch.where(gap < -1e-14, (-gap.clamp(max=-1e-14).expm1()).log(), -math.inf)
    logs = torch.stack(
        torch.broadcast_tensors(0 * both, p1 + first, p2 + second, p1 + p2 + first + second + apart, p12 + both)
    )
    columns = dict(zip(HYPOTHESES, logs.softmax(0), strict=True))
    columns["pp_h4_strict"] = (strict + both - logs[:4].logsumexp(0)).sigmoid()
    return columns


def verdict(columns: Columns, doubted: Tensor) -> Tensor:
    """One signal; two; or too little evidence for either."""
    codes = torch.where(columns["pp_h4"] > SURE, 0, torch.where(columns["pp_h3"] > 0.5, 1, 2))
    return codes.masked_fill(doubted, 2).masked_fill(columns["pp_h4"].isnan(), -1)


def lead_missing(block: Block) -> Tensor:
    """Without a trait's own signal, its weaker neighbours can seem to be shared with the other trait."""
    if "lead_kept" not in block:
        return torch.zeros_like(block["n_snps"], dtype=torch.bool)
    return ((block["lead_kept"] < LEAST_KEPT) & block.used()).any(-1)


def checked_priors(p1: float, p2: float, p12: float) -> tuple[float, float, float]:
    return between("p1", p1, 0, 1), between("p2", p2, 0, 1), between("p12", p12, 0, 1)


class Coloc(Method):
    """Ask whether two traits' signals in a region come from one variant, or from two that are in LD.

    It assumes at most one causal variant for each trait, and needs neither LD nor aligned alleles. A trait that is
    not in log odds needs its sample size and the frequencies, or its sd. See docs/regions.md.

    Parameters
    ----------
    p1, p2, p12 : float
        A variant's prior probability of being causal for the exposure, for the outcome, and for both.
    exposure_scale, outcome_scale : "log_odds", "linear" or "standardised", optional
        In place of the data's.
    sd_exposure, sd_outcome : float, optional
        A quantitative trait's sd, which is otherwise estimated.
    """

    name = "coloc"
    assumes = "each trait has at most one causal variant in the region"
    paper = (
        "Giambartolomei, Vukcevic, Schadt, Franke, Hingorani, Wallace and Plagnol (2014). Bayesian test for "
        "colocalisation between pairs of genetic association studies using summary statistics. PLoS Genetics."
    )
    needs = Needs(region=True, optional_columns=(*SIZES, "eaf_exposure", "eaf_outcome", "eaf_panel", "lead_kept"))
    shows = Shows(ANSWERS, {"verdict": VERDICTS}, pictures=PICTURES, variants=("shared_snp",), verdict="verdict")
    runs = Runs(closed_form=True)

    def __init__(
        self,
        p1: float = 1e-4,
        p2: float = 1e-4,
        p12: float = 1e-5,
        *,
        exposure_scale: str | None = None,
        outcome_scale: str | None = None,
        sd_exposure: float | None = None,
        sd_outcome: float | None = None,
    ) -> None:
        super().__init__()
        self.p1, self.p2, self.p12 = checked_priors(p1, p2, p12)
        self.exposure_scale = one_of("exposure_scale", exposure_scale, None, *SCALES)
        self.outcome_scale = one_of("outcome_scale", outcome_scale, None, *SCALES)
        self.sd_exposure = None if sd_exposure is None else between("sd_exposure", sd_exposure, 0, math.inf)
        self.sd_outcome = None if sd_outcome is None else between("sd_outcome", sd_outcome, 0, math.inf)

    def min_snps(self, data: Batch) -> int:
        return 2

    def prepare(self, data: Batch, plan: Plan, **inputs: Any) -> dict[str, Tensor]:
        """Each pair's two scales, as places in `SCALES` or -1."""
        scales = {}
        for side in SIDES:
            stated = getattr(self, f"{side}_scale") or (getattr(self, f"sd_{side}") and "linear")
            labels, codes = (
                data.labels.get(f"{side}_scale"),
                torch.tensor(SCALES.index(stated) if stated else -1, device=plan.device),
            )
            if not stated and labels is not None:
                known = codes.new_tensor([*(SCALES.index(name) if name in SCALES else -1 for name in labels.names), -1])
                codes = known[codes.new_tensor(labels.flat(data.batch_shape))]
            scales[side] = codes.expand(data.batch_shape.numel())
        return scales

    def fit_block(self, block: Block, job: Job) -> Fit:
        used, n = block["used_exposure"] * block["used_outcome"], block["n_snps"]
        status, factors, sds = torch.zeros_like(n, dtype=torch.int8), [], {}
        status = flag(Status.NO_EXPOSURE_EFFECT, (block["beta_exposure"].abs() * used).sum(-1) == 0, status)
        absent = (1 - used) * ABSENT
        for side in SIDES:
            scale, variance = job.shared[side][block.index], block[f"se_{side}"].square()
            odds, sd = scale == SCALES.index("log_odds"), self._sd(block, side, used, variance)
            sd = torch.where(sd.isnan() & (scale == SCALES.index("standardised")), 1.0, sd)
            status = flag(Status.NO_SAMPLE_SIZE, ~odds & sd.isnan(), status)
            prior = torch.where(odds, LOG_ODDS_SD, QUANTITATIVE_SD * sd.nan_to_num(1.0)).square()[..., None]
            left = variance / (variance + prior)
            factors.append(
                torch.addcmul(left.log(), 1 - left, block[f"beta_{side}"].square() / variance).mul_(0.5).add_(absent)
            )
            sds[f"sd_{side}"] = sd.masked_fill(odds, math.nan)
        failed, (a, b) = status != 0, factors
        columns = posterior(a, b, n, (self.p1, self.p2, self.p12)) | sds
        if a.shape[-1]:
            best = (a + b).detach().max(-1)
            columns |= {
                "shared_snp": best.indices,
                "shared_snp_prob": (best.values - (a + b).detach().logsumexp(-1)).exp(),
            }
        else:
            columns |= {"shared_snp": n - 1, "shared_snp_prob": columns["pp_h4"] * math.nan}
        unknown = (job.shared["exposure"] < 0) | (job.shared["outcome"] < 0)
        row = blank(columns | {"verdict": verdict(columns, lost := lead_missing(block))}, failed)
        status = flag(Status.LEAD_MISSING, lost, status)
        return Fit({"coloc": row | {"status": flag(Status.UNKNOWN_SCALE, unknown[block.index], status)}})

    def _sd(self, block: Block, side: str, used: Tensor, variance: Tensor) -> Tensor:
        """From how the standard errors go with the frequencies, which frees the answer of units; or NaN."""
        missing = torch.full_like(block["n_snps"], math.nan, dtype=torch.float64)
        sources = [name for name in (f"eaf_{side}", "eaf_panel", "eaf_exposure", "eaf_outcome") if name in block]
        if (stated := getattr(self, f"sd_{side}")) is not None or not sources:
            return missing if stated is None else torch.full_like(missing, stated)
        spread = block[sources[0]]
        for name in sources[1:]:
            spread = torch.where(spread.isnan(), block[name], spread)
        spread = (spread * (1 - spread)).nan_to_num(0.0).clamp(min=0) * used
        precision, size = spread.sign() / variance, median_size(block, side)
        information = precision.square().sum(-1)
        known = (information > 0) & (size > 0)
        squares = (
            2 * size.masked_fill(~known, 1.0) * (spread * precision).sum(-1) / information.masked_fill(~known, 1.0)
        )
        return squares.masked_fill(~known, 1.0).sqrt().masked_fill(~known, math.nan)

    @staticmethod
    def describe(rows: Mapping[Any, Row]) -> list[str]:
        row = rows["coloc"]
        remarks = {
            "colocalised": f"the two signals are probably one, most likely {row['shared_snp']}; with p12 = 1e-6, pp_h4 "
            f"would be {row['pp_h4_strict']:.2f}.",
            "distinct": "the signals are probably from two variants, so an MR estimate may only reflect their LD.",
            "undecided": "these data cannot tell whether the signals are one.",
        }
        return [remarks[row["verdict"]]]
