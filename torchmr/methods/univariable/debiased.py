"""The debiased IVW estimate."""

import torch

from torchmr.data.batch import Batch
from torchmr.data.block import Block, dot
from torchmr.data.declarations import Needs
from torchmr.data.options import one_of
from torchmr.data.status import Status, flag
from torchmr.engine.corrected import is_corrected, without_attenuation
from torchmr.engine.fitter import Fit, Job, Runs
from torchmr.engine.method import Method
from torchmr.engine.overlap import Overlap, error_covariance
from torchmr.engine.regression import block_sums
from torchmr.engine.strength import mean_f
from torchmr.engine.terms import blank, likeliest_spread_df, t_term


class DebiasedIVW(Method):
    """IVW with the exposure effects' error taken out of its denominator, which removes weak-instrument bias.

    It uses the data's `rho`, and assumes variants that were not selected in the exposure's own study. It needs three
    variants, and is reliable when `condition` is above 20. See docs/classical.md.

    Parameters
    ----------
    overdispersion : bool
        Allow for balanced pleiotropy in the standard error.
    """

    name = "divw"
    assumes = "direct effects average out, and the variants were chosen in another study"
    paper = (
        "Ye, Shao and Kang (2021). Debiased inverse-variance weighted estimator in two-sample summary-data "
        "Mendelian randomization. Annals of Statistics."
    )
    needs = Needs(overlap=True)
    runs = Runs(closed_form=True, shares_blocks=True, reweighted_by="weights")

    def __init__(self, overdispersion: bool = True) -> None:
        super().__init__()
        self.overdispersion = one_of("overdispersion", overdispersion, False, True)

    def min_snps(self, data: Batch) -> int:
        return 3

    def fit_block(self, block: Block, job: Job) -> Fit:
        n, strength = block["n_snps"].double(), mean_f(block)
        block = without_attenuation(block)
        (x, sx, _, sy), shared = block.pair(), error_covariance(block)
        sums, _ = block_sums(block) if is_corrected(block) else job.once("sums", lambda: block_sums(block))
        weight, noise = block["used_outcome"] / sy.square(), block["used_exposure"] * sx.square()
        signal = sums.xx - dot(noise, weight)
        status = flag(Status.NO_EXPOSURE_EFFECT, sums.xx == 0, torch.zeros_like(n, dtype=torch.int8))
        status = flag(Status.WEAK_INSTRUMENTS, signal <= 0, status)
        signal = signal.masked_fill(status != 0, 1.0)
        overlap = 0.0 if shared is None else (shared * weight).sum(-1)
        estimate, total = (
            (sums.xy - overlap) / signal,
            dot(block["used_exposure"], weight).masked_fill(status != 0, 1.0),
        )
        tau2 = torch.zeros_like(estimate)
        if self.overdispersion:
            tau2 = ((sums.yy - estimate * (sums.xy - overlap) - n) / total).clamp(min=0)
        spread = tau2 * dot(x.square(), weight.square()) + estimate.square() * dot(
            noise * (x.square() + noise), weight.square()
        )
        if shared is not None:
            spread = spread + (
                shared * (shared - 2 * estimate[..., None] * (x.square() + noise)) * weight.square()
            ).sum(-1)
            spread = spread + (Overlap.of(block).se * (block.used() * sx / sy).sum(-1)).square()
        se = (sums.xx + spread).masked_fill(status != 0, 1.0).sqrt() / signal
        condition = (strength - 1) * n.sqrt()
        columns = t_term(estimate, se, likeliest_spread_df(n, 1 + tau2 * total / n.clamp(min=1))) | {
            "tau2": tau2,
            "condition": condition,
        }
        return Fit({"causal": blank(columns, status != 0) | {"status": status}})
