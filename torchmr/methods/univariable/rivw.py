"""Rerandomised IVW."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from torchmr.data.batch import Batch
from torchmr.data.block import Block
from torchmr.data.declarations import Needs, Shows
from torchmr.data.options import between, one_of
from torchmr.data.status import Status, flag
from torchmr.data.summary import Row
from torchmr.engine.fitter import Fit, Job, Runs
from torchmr.engine.method import Method
from torchmr.engine.overlap import SOURCES, Overlap, describe_overlap
from torchmr.engine.selection import Tails, z_of
from torchmr.engine.terms import blank, normal_term
from torchmr.inference.execution import Plan


class RIVW(Method):
    """IVW on variants that were chosen with noise added to their z-scores, which lets the selection be undone.

    It assumes that direct effects average out, and needs three variants. `prepare` and scans choose them for it.
    See docs/selection.md.

    Parameters
    ----------
    p_selection, eta : float
        A variant is chosen if its z-score plus normal noise of sd `eta` passes this threshold.
    rerandomised : bool
        Declare that a table from elsewhere was chosen so, and was then pruned by standard error and never by p.
    rho : float, optional
        The correlation of the two studies' errors. By default the data's.
    """

    name = "rivw"
    assumes = "direct effects average out, and the variants were chosen by rerandomised z-scores"
    paper = (
        "Ma, Wang and Wu (2023). Breaking the winner's curse in Mendelian randomization: rerandomized inverse variance "
        "weighted estimator. Annals of Statistics."
    )
    needs = Needs(p=5e-5, eta=0.5, overlap=True, uncorrected=True)
    shows = Shows(codes={"overlap": SOURCES})
    runs = Runs(closed_form=True)

    def __init__(
        self, p_selection: float = 5e-5, eta: float = 0.5, *, rerandomised: bool = False, rho: float | None = None
    ) -> None:
        super().__init__()
        self.p_selection, self.eta = between("p_selection", p_selection, 1e-300, 1), between("eta", eta, 0, 2)
        self.rerandomised = one_of("rerandomised", rerandomised, False, True)
        self.rho = None if rho is None else between("rho", rho, -1, 1)
        self.needs = replace(self.needs, p=self.p_selection, eta=self.eta)

    def min_snps(self, data: Batch) -> int:
        return 3

    def prepare(self, data: Batch, plan: Plan, **inputs: Any) -> None:
        chosen = data.selection
        if chosen is None or chosen.source == "given":
            suits = self.rerandomised
        else:
            suits = (chosen.source, chosen.p, chosen.eta) == ("rerandomised", self.p_selection, self.eta)
        if not suits:
            raise ValueError(
                f"rivw needs variants chosen by z-scores plus noise, at p = {self.p_selection:g} and eta = "
                f"{self.eta:g}. Name it in prepare, or if this table was chosen so, set its option rerandomised. For "
                "an ordinary table, use conditional."
            )

    def fit_block(self, block: Block, job: Job) -> Fit:
        (x, sx, y, sy), used, overlap = block.pair(), block.used(), Overlap.of(block, self.rho)
        rho = block["rho"] if "rho" in block and self.rho is None else overlap.rho[..., None]
        z = x / sx
        if "selection_noise" in block:  # clumping has selected on it too, so its own value stands for its mean
            mean, spread = torch.where(used, block["selection_noise"], 0.0), torch.zeros_like(z)
        else:
            tails = Tails.of(z.abs(), torch.full_like(z, self.eta), z_of(self.p_selection))
            mean, spread = tails.mean, tails.square - tails.mean.square()
        curse, noise = z.sign() * mean / self.eta, 1 + (1 - spread) / self.eta**2
        ratio, unbiased = used * sx / sy, z - curse
        by_rho = ratio * (unbiased * curse + noise)
        products, squares = ratio * unbiased * y / sy - rho * by_rho, ratio.square() * (unbiased.square() - noise)

        signal = squares.sum(-1)
        status = torch.zeros_like(block["n_snps"], dtype=torch.int8)
        status = flag(
            Status.WEAK_INSTRUMENTS, signal <= 0, flag(Status.NO_EXPOSURE_EFFECT, ((x * used) == 0).all(-1), status)
        )
        failed = (status != 0) | (block["n_snps"] < 3)
        signal = signal.masked_fill(failed, 1.0)
        estimate = products.sum(-1) / signal
        variance = (products - estimate[..., None] * squares).square().sum(-1) + (by_rho.sum(-1) * overlap.se).square()
        columns = normal_term(estimate, variance.masked_fill(failed, 1.0).sqrt() / signal)
        return Fit({"causal": blank(columns, failed) | overlap.columns | {"status": status}})

    @staticmethod
    def describe(rows: Mapping[Any, Row]) -> list[str]:
        return [f"{describe_overlap(rows['causal'])}."]
