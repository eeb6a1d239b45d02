"""The base of the Bayesian methods."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from torchmr.data.batch import Batch
from torchmr.data.block import Block
from torchmr.data.options import one_of, whole_number
from torchmr.data.summary import Row
from torchmr.engine.background import estimate_noise_corr
from torchmr.engine.bayes.posterior import Posterior, Quantities, Summary, hmc, laplace
from torchmr.engine.driver import check_whole
from torchmr.engine.fitter import Job
from torchmr.engine.likelihood import flat_block
from torchmr.engine.method import Method
from torchmr.engine.terms import Columns
from torchmr.inference.execution import Plan
from torchmr.inference.sampling import Effort

Inference = Literal["hmc", "laplace"]
DRAWS_PER_ESS = 50  # the default cap


class Bayesian(Method):
    def __init__(self, inference: Inference, target_ess: int, max_draws: int | None) -> None:
        super().__init__()
        self.inference = one_of("inference", inference, "hmc", "laplace")
        self.target_ess = whole_number("target_ess", target_ess, 50, 10**6)
        self.max_draws = None if max_draws is None else whole_number("max_draws", max_draws, 100, 10**8)

    @property
    def fits(self) -> int:
        return self.target_ess if self.inference == "hmc" else 0

    def prepare(self, data: Batch, plan: Plan, background: Any = None, **inputs: Any) -> tuple[Tensor, Tensor] | None:
        """The noise correlation from a background, with a status. One given with the data wins."""
        if background is None or (data.has("noise_corr") and not data.has("noise_estimated")):
            return None
        matrix, status = estimate_noise_corr(background, data, plan)
        if data.has("noise_estimated"):  # for some of the problems
            own = data.padded()
            known = own["noise_estimated"].flatten().to(plan.device) > 0
            given = own["noise_corr"].reshape(matrix.shape).to(matrix)
            return torch.where(known[:, None, None], given, matrix), status.masked_fill(known, 0)
        return matrix, status

    def screen(self, block: Block, job: Job, status: Tensor) -> Tensor:
        return status if job.shared is None else torch.where(status == 0, job.shared[1][block.index], status)

    def noise_corr(self, block: Block, learned: tuple[Tensor, Tensor] | None) -> Tensor | None:
        return block.columns.get("noise_corr") if learned is None else learned[0][block.index]

    def flat_inputs(self, data: Batch, background: Batch | None) -> tuple[Block, Tensor | None]:
        """All the data as one block, with its noise correlation, for the likelihood and the Pyro model."""
        check_whole(self, data)
        block, learned = flat_block(data), self.prepare(data, Plan.make(data.device), background)
        if learned is not None and learned[1].any():
            raise ValueError("The background is too small, or was filtered on several traits.")
        return block, self.noise_corr(block, learned)

    def infer(self, posterior: Posterior, quantities: Quantities, block: Block, job: Job) -> Summary:
        if self.inference == "laplace":
            return laplace(posterior, quantities, job.data.residual_df(block["n_snps"]), job.plan)
        effort = Effort(self.target_ess, self.max_draws or DRAWS_PER_ESS * self.target_ess)
        with torch.no_grad():
            summary = hmc(posterior, quantities, effort, job.draws(block), job.plan, not job.brief)
        places = block.index.tolist()
        summary.chains = {places[row]: draws for row, draws in summary.chains.items()}
        return summary


def row_of(summary: Summary, quantity: int) -> Columns:
    return {name: values[:, quantity] for name, values in summary.columns.items()} | {"status": summary.status}


def describe_inference(rows: Mapping[Any, Row]) -> str:
    first = next(iter(rows.values()))
    if not first["n_draws"] > 0:
        return "Laplace approximation at the posterior mode."
    ess, r_hat = min(row["ess"] for row in rows.values()), max(row["r_hat"] for row in rows.values())
    return (
        f"HMC, {first['n_draws']:,.0f} draws; smallest ESS {ess:,.0f}; largest R-hat {r_hat:.3f}; "
        f"{first['divergences']:.0f} divergences."
    )
