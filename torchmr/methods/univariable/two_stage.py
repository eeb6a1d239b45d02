"""Two-stage least squares on individual-level data."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from torchmr.data.cohort import COLLINEAR, Cohort, partial_out, scaled_inverse
from torchmr.data.declarations import Needs
from torchmr.data.options import one_of, seed_number
from torchmr.data.result import Result
from torchmr.data.status import Status, flag
from torchmr.data.summary import Row, number
from torchmr.engine.driver import as_output, check_data
from torchmr.engine.method import Method
from torchmr.engine.terms import blank, normal_term
from torchmr.inference.execution import choose_device


class TwoStage(Method):
    """Regress the outcome on the exposure as the variants predict it, with covariates. It takes a `Cohort`.

    It assumes that every variant is valid. Many weak variants bias it towards the confounded association, which
    an allele score with outside weights avoids. Standard errors are robust to heteroskedasticity (HC1). See
    docs/cohorts.md.

    Parameters
    ----------
    instrument : "variants" or "score"
    weights : [snp], optional
        The score's weights, for the counted alleles. By default 1, which needs every counted allele to raise the
        exposure.
    interaction : bool
        Also estimate the exposure-by-group interaction, with the instruments times the group as further instruments.
    """

    name = "tsls"
    needs = Needs(Cohort, cohort=True)

    def __init__(
        self, instrument: Literal["variants", "score"] = "variants", *, weights: Any = None, interaction: bool = False
    ) -> None:
        super().__init__()
        self.instrument = one_of("instrument", instrument, "variants", "score")
        self.interaction = one_of("interaction", interaction, False, True)
        self.weights = None if weights is None else tuple(map(float, weights))
        if self.weights is not None and (instrument != "score" or not all(map(math.isfinite, self.weights))):
            raise ValueError("weights must be finite numbers, and need instrument='score'.")

    def forward(  # type: ignore[override]
        self, data: Cohort, *, seed: int = 0, device: Any = None, compile: bool | None = None, brief: bool = False
    ) -> Result:
        check_data(self, data)
        if self.interaction and "group" not in data.columns:
            raise ValueError("interaction=True needs a cohort with group=.")
        snps = data.genotypes.shape[-1]
        if self.weights is not None and len(self.weights) != snps:
            raise ValueError(f"There are {len(self.weights)} weights for {snps} variants.")
        cohort = data if device in (None, "auto") or choose_device(device) == data.device else data.to(device)
        terms, details, used = self._fit(cohort)
        pairs = cohort.to_pairs().to(data.device)
        terms = {term: {k: as_output(k, v, pairs) for k, v in columns.items()} for term, columns in terms.items()}
        details = {} if brief else {name: as_output(name, value, pairs) for name, value in details.items()}
        settings, used = self.options | {"seed": seed_number(seed), "device": str(cohort.device)}, used.to(data.device)
        return Result(self.name, pairs, used, snps - used, terms, details, settings=settings, notes=self.describe)

    def _fit(self, cohort: Cohort) -> tuple[dict[Any, dict[str, Tensor]], dict[str, Tensor], Tensor]:
        raw, (covariates, variants, exposures) = cohort.products(self.interaction)
        matrix, fitted_by_covariates, spent = partial_out(raw, covariates)
        each, snps = 2 if self.interaction else 1, cohort.genotypes.shape[-1]
        identity = torch.eye(each, dtype=raw.dtype, device=raw.device)
        gg, gx, gy = (matrix[..., variants, columns] for columns in (variants, exposures, slice(-1, None)))
        sizes = raw.diagonal(dim1=-2, dim2=-1)
        if self.instrument == "score":
            score = torch.kron(identity, raw.new_tensor(self.weights or [1.0] * snps)[:, None])
            inverse, rank = scaled_inverse(score.T @ gg @ score, sizes[..., variants] @ score.square())
            first = score @ inverse @ score.T @ gx
        else:
            inverse, rank = scaled_inverse(gg, sizes[..., variants])
            first = inverse @ gx
        explained, n = first.mT @ gx, raw[..., 0, 0]
        bread, found = scaled_inverse(explained, sizes[..., exposures])
        estimates = bread @ first.mT @ gy

        # The predicted exposures and the residual, as combinations of a person's columns.
        combination = raw.new_zeros(*raw.shape[:-1], each + 1)
        combination[..., variants, :each], combination[..., exposures, each:] = first, -estimates
        combination[..., -1, each] = 1
        shift = fitted_by_covariates @ combination
        combination = combination - torch.nn.functional.pad(shift, (0, 0, 0, raw.shape[-1] - shift.shape[-2]))
        meat, squares = torch.zeros_like(bread), torch.zeros_like(n)
        for rows in cohort.rows(self.interaction):
            values = rows @ combination
            scores = values[..., :each] * values[..., each:]
            meat, squares = meat + scores.mT @ scores, squares + values[..., each].square().sum(-1)
        df, spare = (n - spent - each).clamp(min=1), n - spent - rank
        robust, classical = bread @ meat @ bread * (n / df)[..., None, None], bread * (squares / df)[..., None, None]

        status = flag(Status.TOO_FEW_PEOPLE, spare < 1, torch.zeros_like(n, dtype=torch.int8))
        status = flag(Status.NO_EXPOSURE_EFFECT, found < each, flag(Status.TOO_FEW_VARIANTS, rank < each, status))
        status = flag(Status.NUMERICAL_FAILURE, squares <= COLLINEAR**2 * sizes[..., -1], status)
        strength = (
            explained.detach().diagonal(dim1=-2, dim2=-1) / matrix.detach().diagonal(dim1=-2, dim2=-1)[..., exposures]
        )
        f = strength / (1 - strength).clamp(min=0) * (spare / rank)[..., None]
        counts = {"n_people": n, "n_excluded": cohort.n_excluded.double(), "n_imputed": cohort.n_imputed.double()}
        contrasts = (
            {"interaction": [0.0, 1.0], "group0": [1.0, 0.0], "group1": [1.0, 1.0]}
            if self.interaction
            else {"causal": [1.0]}
        )
        terms: dict[Any, dict[str, Tensor]] = {}
        for term, weights in contrasts.items():
            contrast = raw.new_tensor(weights)
            se, plain = ((v @ contrast @ contrast).masked_fill(status != 0, 1.0).sqrt() for v in (robust, classical))
            own = {
                "se_classical": plain,
                "first_stage_f": f[..., int(term == "interaction")],
                "partial_r2": strength[..., 0],
            }
            terms[term] = (
                blank(normal_term(estimates[..., 0] @ contrast, se) | own, status != 0) | counts | {"status": status}
            )

        varying = gg.diagonal(dim1=-2, dim2=-1)[..., :snps] > COLLINEAR * sizes[..., variants][..., :snps]
        if self.interaction:
            return terms, {}, varying.sum(-1)
        joint = scaled_inverse(gg, sizes[..., variants])[0] @ gx if self.instrument == "score" else first
        return terms, {"first_stage": joint[..., 0], "genotype_covariance": gg / df[..., None, None]}, varying.sum(-1)

    @staticmethod
    def describe(rows: Mapping[Any, Row]) -> list[str]:
        row = next(iter(rows.values()))
        weak = " Below 10, the estimate leans towards the confounded association." if row["first_stage_f"] < 10 else ""
        return [
            f"{row['n_people']:,.0f} people; {row['n_excluded']:,.0f} left out; "
            f"{row['n_imputed']:,.0f} genotypes imputed.",
            f"first-stage F = {number(row['first_stage_f'], 3)}.{weak}",
        ]
