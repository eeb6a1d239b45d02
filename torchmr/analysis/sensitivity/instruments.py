"""What the bias formulas need to know about an estimate: its instruments, and how they were weighted."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmr.data.arrays import as_tensor
from torchmr.data.block import usable
from torchmr.data.options import one_of
from torchmr.data.result import Result
from torchmr.engine.ld import ld_factor


class Instruments(NamedTuple):
    """Every estimator is leftᵀ·V·(outcome effects) / leftᵀ·V·(exposure effects), left being a score or the latter."""

    effects: Tensor  # [..., snp]
    measured: bool  # whether the effects include the path through the confounder
    weights: Tensor  # V's diagonal, or with LD all of it
    dense: bool
    score: Tensor | None

    def inner(self, left: Tensor, right: Tensor) -> Tensor:
        left, right = (values.expand(*values.shape[:-1], self.effects.shape[-1]) for values in (left, right))
        return (left * ((self.weights @ right[..., None])[..., 0] if self.dense else self.weights * right)).sum(-1)

    @classmethod
    def published(cls, device: torch.device, estimator: str | None, **given: Any) -> "Instruments":
        values = {k: torch.atleast_1d(as_tensor(k, v, device).double()) for k, v in given.items() if v is not None}
        if ("measured_effect" in values) == ("own_effect" in values):
            raise ValueError(
                "Give the instruments' effects on the exposure as one of measured_effect (a first-stage or GWAS "
                "estimate, which includes any path through the confounder) and own_effect (which does not)."
            )
        effects = values["measured_effect" if "measured_effect" in values else "own_effect"]
        snps = effects.shape[-1]
        for name, column in values.items():
            if column.shape[-1] not in (1, snps) or not column.isfinite().all():
                raise ValueError(f"{name} needs a finite number for each of the {snps} instruments.")
        if snps > 1 or estimator is not None:
            one_of("estimator", estimator, "tsls", "score", "ivw")
        needed = "se_outcome" if estimator == "ivw" else "maf"
        unused = {"ivw": ("maf", "score_weights"), "score": ("se_outcome",)}.get(
            estimator or "", ("se_outcome", "score_weights")
        )
        if (snps > 1 and needed not in values) or set(unused) & set(values):
            raise ValueError(f"The estimator {estimator} needs {needed}, and takes no {' or '.join(unused)}.")
        spread = values.get(needed, torch.full_like(effects, 0.5)).expand(*values.get(needed, effects).shape[:-1], snps)
        if not ((spread > 0) & ((spread < 1) | (estimator == "ivw"))).all():
            raise ValueError("maf must lie between 0 and 1, and se_outcome must be positive.")
        ld = values.get("ld")
        if ld is not None and not ld_factor(ld, torch.ones_like(ld[..., 0]))[1].all():
            raise ValueError("ld must be a positive definite correlation matrix.")
        if estimator == "ivw":
            weights = _weights(1 / spread, None if ld is None else torch.linalg.inv(ld))
        else:
            weights = _weights((2 * spread * (1 - spread)).sqrt(), ld)
        score = values.get("score_weights", effects.detach().sign()) if estimator == "score" else None
        return cls(effects, "measured_effect" in values, weights, ld is not None, score)

    @classmethod
    def fitted(cls, result: Result) -> "Instruments":
        if "first_stage" in result.details:
            effects, score = result.first_stage.double(), None
            if result.settings["instrument"] == "score":
                score = result.score_weights.double()
            return cls(effects, True, result.genotype_covariance.double(), True, score)
        ld, on_valid = result.data.column("ld"), result.shows.regression_on == "valid"
        if result.shows.regression_on is None or (on_valid and (ld is not None or not result.per_variant)):
            raise ValueError(
                "The bias formulas hold for ivw, for tsls without an interaction, and for lova's default form; "
                f"the last two need brief=False. They do not describe this {result.method} result."
            )
        x, sx, y, sy = (
            getattr(result.data, f"{kind}_{side}").double()
            for side in ("exposure", "outcome")
            for kind in ("beta", "se")
        )
        used = usable(x, sx) & usable(y, sy)
        mask = result.valid if on_valid else result.data.column("mask")
        used = used if mask is None else used & mask
        if result.data.has("panel_size"):  # as the fit took them
            block = result.data.block().clean(x.device)
            ld, sy = block["ld"], block["se_outcome"]
        precision = None if ld is None else torch.cholesky_inverse(ld_factor(ld.double(), used)[0])
        return cls(
            torch.where(used, x, 0.0),
            True,
            _weights(used / torch.where(used, sy, 1.0), precision),
            ld is not None,
            None,
        )


def _weights(scale: Tensor, matrix: Tensor | None) -> Tensor:
    return scale.square() if matrix is None else scale[..., None] * matrix * scale[..., None, :]
