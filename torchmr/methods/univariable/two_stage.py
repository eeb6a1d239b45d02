"""Two-stage least squares on individual-level data."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchmr.data.cohort import COLLINEAR, Cohort, partial_out, scaled_inverse
from torchmr.data.declarations import Needs
from torchmr.data.options import one_of, seed_number
from torchmr.data.result import Result
from torchmr.data.status import Status, flag
from torchmr.data.summary import Row, number
from torchmr.data.table import Table
from torchmr.data.variant_names import find_variants
from torchmr.engine.driver import as_output, check_data
from torchmr.engine.method import Method
from torchmr.engine.strength import LEAST_F
from torchmr.engine.terms import blank, normal_term
from torchmr.inference.execution import choose_device

LARGEST_BIAS = 0.45  # in standard errors; with more, a test at 0.05 rejects over 7%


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
        exposure. A Series or mapping is matched to the variants by name, and by allele if its labels are like rs1_A.
        A DataFrame has the columns `snp`, `effect_allele` and `weight`.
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
        self.weights = None if weights is None else _plain(weights)
        values = self.weights.values() if isinstance(self.weights, dict) else self.weights
        if values is not None and (instrument != "score" or not all(map(math.isfinite, values))):
            raise ValueError("weights must be finite numbers, and need instrument='score'.")

    def forward(  # type: ignore[override]
        self, data: Cohort, *, seed: int = 0, device: Any = None, compile: bool | None = None, brief: bool = False
    ) -> Result:
        check_data(self, data)
        if self.interaction and "group" not in data.columns:
            raise ValueError("interaction=True needs a cohort with group=.")
        snps = data.genotypes.shape[-1]
        cohort = data if device in (None, "auto") or choose_device(device) == data.device else data.to(device)
        terms, details, used = self._fit(cohort)
        pairs = cohort.to_pairs().to(data.device)
        terms = {term: {k: as_output(k, v, pairs) for k, v in columns.items()} for term, columns in terms.items()}
        details = {} if brief else {name: as_output(name, value, pairs) for name, value in details.items()}
        settings, used = self.options | {"seed": seed_number(seed), "device": str(cohort.device)}, used.to(data.device)
        return Result(self.name, pairs, used, snps - used, terms, details, settings=settings, notes=self.describe)

    def _score_weights(self, cohort: Cohort) -> Sequence[float]:
        snps, weights = cohort.genotypes.shape[-1], self.weights
        if isinstance(weights, dict):
            if cohort.names["snp"] is None:
                raise ValueError("The weights name their variants, and the cohort does not. Give it snp=.")
            known = {name: cohort.names[name] for name in ("snp", "effect_allele", "other_allele")}
            variants = pd.DataFrame({name: list(values) for name, values in known.items() if values is not None})
            places, signs = find_variants(pd.Index(list(weights)), variants, "The score")
            return (np.array(list(weights.values()))[places] * signs).tolist()
        if weights is not None and len(weights) != snps:
            raise ValueError(f"There are {len(weights)} weights for {snps} variants.")
        return weights or [1.0] * snps

    def _fit(self, cohort: Cohort) -> tuple[dict[Any, dict[str, Tensor]], dict[str, Tensor], Tensor]:
        raw, (covariates, variants, exposures) = cohort.products(self.interaction)
        matrix, fitted_by_covariates, spent = partial_out(raw, covariates)
        each, snps = 2 if self.interaction else 1, cohort.genotypes.shape[-1]
        identity = torch.eye(each, dtype=raw.dtype, device=raw.device)
        gg, gx, gy = (matrix[..., variants, columns] for columns in (variants, exposures, slice(-1, None)))
        sizes = raw.diagonal(dim1=-2, dim2=-1)
        if self.instrument == "score":
            score = torch.kron(identity, raw.new_tensor(self._score_weights(cohort))[:, None])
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
        # Of the exposures: what the instruments leave, and its covariance with the outcome's residual.
        left = (matrix[..., exposures, exposures] - explained).detach()
        confounded = (matrix[..., exposures, -1:] - matrix[..., exposures, exposures] @ estimates).detach()[..., 0]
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
            # The combination of the exposures that this term rests on (Sanderson and Windmeijer 2016).
            direction = bread.detach() @ contrast
            signal, noise = direction @ contrast, (direction[..., None] * left * direction[..., None, :]).sum((-2, -1))
            f = signal / (rank - each + 1) / (noise.clamp(min=0) / spare)
            bias = (rank - each - 1).clamp(min=0) * (direction * confounded).sum(-1) / df
            weak = (f < LEAST_F) | (bias.abs() > LARGEST_BIAS * plain.detach())
            own = {
                "se_classical": plain,
                "first_stage_f": f,
                "partial_r2": signal / (signal + noise),
                "weak_bias": bias,
            }
            columns = blank(normal_term(estimates[..., 0] @ contrast, se) | own, status != 0)
            terms[term] = columns | counts | {"status": flag(Status.WEAK_INSTRUMENTS, weak, status)}

        varying = gg.diagonal(dim1=-2, dim2=-1)[..., :snps] > COLLINEAR * sizes[..., variants][..., :snps]
        if self.interaction:
            return terms, {}, varying.sum(-1)
        joint = scaled_inverse(gg, sizes[..., variants])[0] @ gx if self.instrument == "score" else first
        details = {"first_stage": joint[..., 0], "genotype_covariance": gg / df[..., None, None]}
        if self.instrument == "score":
            details["score_weights"] = score[:, 0].expand_as(joint[..., 0])
        return terms, details, varying.sum(-1)

    @staticmethod
    def describe(rows: Mapping[Any, Row]) -> list[str]:
        row = next(iter(rows.values()))
        strengths = ", ".join(
            number(own["first_stage_f"], 3) + f" ({term})" * (len(rows) > 1) for term, own in rows.items()
        )
        notes = [
            f"{row['n_people']:,.0f} people; {row['n_excluded']:,.0f} left out; "
            f"{row['n_imputed']:,.0f} genotypes imputed.",
            f"first-stage F = {strengths}.",
        ]
        if any(own["status"] == Status.WEAK_INSTRUMENTS.label for own in rows.values()):
            notes.append(
                "the estimate leans towards the confounded association. A score with outside weights does less."
            )
        return notes


def _plain(weights: Any) -> dict[str, float] | tuple[float, ...]:
    """By label if they have labels, and otherwise by position."""
    if isinstance(weights, pd.DataFrame):
        table = Table.from_frame(weights)
        found = table.spelled(
            {"snp": ["snp"], "allele": ["effect_allele"], "weight": ["weight", "beta", "effect_weight"]}
        )
        weights = pd.Series(table.numbers(found["weight"]), table.texts("snp") + "_" + table.texts(found["allele"]))
    if isinstance(weights, pd.Series) and pd.api.types.is_numeric_dtype(weights.index):
        weights = weights.to_numpy()
    if not isinstance(weights, Mapping | pd.Series):
        return tuple(map(float, weights))
    labelled = {str(label): float(value) for label, value in weights.items()}
    if len(labelled) < len(weights):
        raise ValueError("The weights name a variant twice.")
    return labelled
