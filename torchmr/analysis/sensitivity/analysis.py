"""Bias, corrected estimates and tipping points."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from torchmr.analysis.sensitivity.instruments import Instruments
from torchmr.data.arrays import as_tensor
from torchmr.data.result import STATUS_NAMES, Result
from torchmr.data.status import Status, flag
from torchmr.inference.resample import quantiles

PARAMETERS = ("confounder_exposure", "confounder_outcome", "direct", "confounder")
MOST_ROWS = 20_000_000
CANCELLED = 1e-12  # a first stage this small beside its parts is 0 but for rounding


class Corrected(NamedTuple):
    bias: Tensor
    estimate: Tensor
    ci_low: Tensor
    ci_high: Tensor
    status: Tensor


class Tipping(NamedTuple):
    """The value nearest 0 that brings the estimate, or its interval, to 0. NaN where none does."""

    estimate: Tensor
    interval: Tensor  # 0 if the interval already holds 0
    status: Tensor


class Sensitivity(nn.Module):
    """The bias that invalid instruments would give an estimate, batched and differentiable.

    Start from a result of `ivw`, `tsls` or `lova`, or from a published `estimate` and `ci`. The parameters of a
    call broadcast with each other and with the batch:

    - `direct`: the instruments' direct effect on the outcome, β;
    - `confounder`: their effect on a confounder, γ;
    - `confounder_exposure`, `confounder_outcome`: that confounder's effects on the two traits, αu and βu.

    Parameters
    ----------
    measured_effect, own_effect : [..., snp]
        For a published estimate, one of these: the instruments' effects on the exposure, with or without the
        path through the confounder. A first-stage or GWAS estimate is a measured effect.
    estimator : "tsls", "score" or "ivw"
        Needed for more than one instrument. The first two need `maf`, and the last `se_outcome`.
    score_weights, ld : optional
    direct_pattern, confounder_pattern : [..., snp]
        Each instrument's multiple of β and of γ, for its exposure-raising allele. 0 makes it valid.
    """

    def __init__(
        self,
        result: Result | None = None,
        *,
        estimate: Any = None,
        ci: Any = None,
        measured_effect: Any = None,
        own_effect: Any = None,
        estimator: str | None = None,
        maf: Any = None,
        se_outcome: Any = None,
        score_weights: Any = None,
        ld: Any = None,
        direct_pattern: Any = 1.0,
        confounder_pattern: Any = 1.0,
    ) -> None:
        super().__init__()
        given = {"measured_effect": measured_effect, "own_effect": own_effect, "maf": maf}
        given |= {"se_outcome": se_outcome, "score_weights": score_weights, "ld": ld}
        self.result = result
        if result is not None:
            if not isinstance(result, Result) or any(v is not None for v in (estimate, ci, estimator, *given.values())):
                raise ValueError("Give either a torchmr result, or estimate= and its instruments by keyword.")
            self.observed = [getattr(result, name).double() for name in ("estimate", "ci_low", "ci_high")]
            instruments, self.status = Instruments.fitted(result), result.status
        else:
            device = next((v.device for v in (estimate, *given.values()) if isinstance(v, Tensor)), torch.device("cpu"))
            self.observed = _published(estimate, ci, device)
            instruments = Instruments.published(device, estimator, **given)
            self.status = torch.zeros((), dtype=torch.int8, device=device)
        effects, self.measured = instruments.effects, instruments.measured
        patterns = {"direct_pattern": direct_pattern, "confounder_pattern": confounder_pattern}
        direct, confounder = (self._pattern(name, value, effects) for name, value in patterns.items())
        # The bias is a ratio of polynomials in the parameters, so a grid never passes over the variants again.
        lefts = (effects, confounder) if instruments.score is None else (instruments.score, 0 * confounder)
        self.sums = [[instruments.inner(left, right) for right in (effects, direct, confounder)] for left in lefts]
        self.size = instruments.inner(lefts[0].abs(), effects.abs()).detach().abs()
        self.batch_shape = torch.broadcast_shapes(*(v.shape for v in (*self.observed, *self.sums[0], *self.sums[1])))

    def _pattern(self, name: str, value: Any, effects: Tensor) -> Tensor:
        pattern = torch.atleast_1d(self._tensor(name, value))
        if pattern.shape[-1] not in (1, effects.shape[-1]):
            raise ValueError(f"{name} has {pattern.shape[-1]} values for {effects.shape[-1]} instruments.")
        return torch.where(effects < 0, -pattern, pattern)

    def _tensor(self, name: str, value: Any) -> Tensor:
        values = as_tensor(name, value, self.status.device).double()
        if not values.isfinite().all():
            raise ValueError(f"{name} must be finite.")
        return values

    def _parts(self, confounder: Tensor, confounder_exposure: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The first stage, whether it is 0, and what multiplies β and βu·γ in the bias's numerator."""
        shift = confounder * (0.0 if self.measured else confounder_exposure)
        own, direct, shared = (first + shift * second for first, second in zip(*self.sums, strict=True))
        stage = own + shift * shared
        zero = stage.abs() <= CANCELLED * self.size
        return stage.masked_fill(zero, 1.0), zero, direct, shared

    def forward(
        self, direct: Any = 0.0, confounder: Any = 0.0, confounder_exposure: Any = 0.0, confounder_outcome: Any = 0.0
    ) -> Corrected:
        given = (confounder_exposure, confounder_outcome, direct, confounder)
        on_exposure, on_outcome, beta, gamma = (self._tensor(*each) for each in zip(PARAMETERS, given, strict=True))
        try:
            np.broadcast_shapes(self.batch_shape, *(value.shape for value in (on_exposure, on_outcome, beta, gamma)))
        except ValueError:
            raise ValueError(
                f"The parameters must broadcast with each other and with the batch {list(self.batch_shape)}. For every "
                "combination of several values, use grid."
            ) from None
        stage, zero, by_direct, by_shared = self._parts(gamma, on_exposure)
        bias = ((beta * by_direct + on_outcome * gamma * by_shared) / stage).masked_fill(zero, math.nan)
        bias, estimate, low, high = torch.broadcast_tensors(bias, *(values - bias for values in self.observed))
        return Corrected(bias, estimate, low, high, flag(Status.NO_EXPOSURE_EFFECT, zero, self.status.expand_as(bias)))

    def tipping_direct(
        self, confounder: Any = 0.0, confounder_exposure: Any = 0.0, confounder_outcome: Any = 0.0
    ) -> Tipping:
        """The direct effect that would explain the estimate away, beside any given confounding."""
        without = self(0.0, confounder, confounder_exposure, confounder_outcome)
        gamma, on_exposure = self._tensor("confounder", confounder), self._tensor(PARAMETERS[0], confounder_exposure)
        stage, _, by_direct, _ = self._parts(gamma, on_exposure)
        return _tipping(without, [_nearest_root(0 * stage, by_direct, -target * stage) for target in without[1:4]])

    def tipping_confounder(self, confounder_exposure: Any, confounder_outcome: Any, direct: Any = 0.0) -> Tipping:
        """The effect on the confounder that would explain the estimate away, beside any given direct effect."""
        given = (confounder_exposure, confounder_outcome, direct)
        on_exposure, on_outcome, beta = (self._tensor(*each) for each in zip(PARAMETERS, given, strict=False))
        k, ((aa, ab, ac), (ca, cb, cc)) = 0 * on_exposure if self.measured else on_exposure, self.sums
        # numerator − target·(first stage) is quadratic in γ.
        roots = [
            _nearest_root(
                k * cc * (on_outcome - t * k), beta * k * cb + on_outcome * ac - t * k * (ca + ac), beta * ab - t * aa
            )
            for t in self.observed
        ]
        # A root at which the first stage vanishes explains nothing.
        roots = [root.masked_fill(self._parts(root.nan_to_num(0.0), on_exposure)[1], math.nan) for root in roots]
        return _tipping(self(beta, 0.0, on_exposure, on_outcome), roots)

    def grid(self, **values: Any) -> pd.DataFrame:
        """The corrected estimate for every combination of the parameters' values."""
        axes = self._axes(values, PARAMETERS)
        return self._frame(axes, self(**axes)._asdict())

    def quartiles(self, **values: Any) -> pd.DataFrame:
        """For each confounder, the bias's quartiles over all the values of `direct` and `confounder`."""
        axes = self._axes(values, PARAMETERS)
        corrected = self(**axes)
        low, middle, high = quantiles(corrected.bias.flatten(2, 3).movedim(2, -1), (0.25, 0.5, 0.75))
        outer = {name: axes[name][:, :, 0, 0] for name in PARAMETERS[:2]}
        columns = {"bias_q1": low, "bias_median": middle, "bias_q3": high}
        columns |= {"estimate_q1": self.observed[0] - high, "estimate_q3": self.observed[0] - low}
        return self._frame(outer, columns | {"status": corrected.status.amax((2, 3))})

    def tipping_points(self, **values: Any) -> pd.DataFrame:
        """For each confounder, the direct effect alone, and the effect on it alone, that tip the result."""
        axes = self._axes(values, PARAMETERS[:2])
        direct, shared = self.tipping_direct(), self.tipping_confounder(**axes)
        columns = {"direct_estimate": direct.estimate, "direct_interval": direct.interval}
        columns |= {"confounder_estimate": shared.estimate, "confounder_interval": shared.interval}
        if set(values) == {"confounder_exposure"}:
            raise ValueError("A confounder's tipping point also needs confounder_outcome, its effect on the outcome.")
        if not values:
            return self._frame({}, dict(list(columns.items())[:2]) | {"status": direct.status})
        return self._frame(axes, columns | {"status": torch.where(direct.status == 0, shared.status, direct.status)})

    def _axes(self, values: dict[str, Any], names: Sequence[str]) -> dict[str, Tensor]:
        """An axis for each parameter, before those of the batch."""
        if set(values) - set(names):
            raise TypeError(f"The parameters here are {', '.join(names)}, not {', '.join(set(values) - set(names))}.")
        if "confounder" in values and "confounder_outcome" not in values:
            raise ValueError("confounder needs confounder_outcome, the confounder's effect on the outcome.")
        lists = [self._tensor(name, values.get(name, 0.0)).flatten() for name in names]
        if not 0 < math.prod(map(len, lists)) * max(1, self.batch_shape.numel()) <= MOST_ROWS:
            raise ValueError(f"A table needs from 1 to {MOST_ROWS:,} combinations of pairs and values.")
        rest = len(names) + len(self.batch_shape)
        return {
            name: axis.view([-1 if i == place else 1 for i in range(rest)])
            for place, (name, axis) in enumerate(zip(names, lists, strict=True))
        }

    def _frame(self, axes: dict[str, Tensor], columns: dict[str, Tensor]) -> pd.DataFrame:
        pairs = torch.arange(self.batch_shape.numel(), device=self.status.device).view(self.batch_shape)
        pair, *arrays = (
            v.detach().cpu().numpy().ravel() for v in torch.broadcast_tensors(pairs, *axes.values(), *columns.values())
        )
        order = np.argsort(pair, kind="stable")
        frame = pd.DataFrame({name: array[order] for name, array in zip([*axes, *columns], arrays, strict=True)})
        frame["status"] = pd.Index(STATUS_NAMES).take(frame["status"].to_numpy())
        if self.result is not None and self.batch_shape == self.result.data.batch_shape:
            for side in ("outcome", "exposure"):
                frame.insert(0, side, self.result.data.pair_names(side, pair[order]))
        elif self.batch_shape:
            frame.insert(0, "pair", pair[order])
        return frame


def _published(estimate: Any, ci: Any, device: torch.device) -> list[Tensor]:
    if estimate is None or (ci is not None and len(ci) != 2):
        raise ValueError("Give a torchmr result, or a published estimate= with its ci=(low, high).")
    middle, low, high = (
        as_tensor("estimate", v, device).double() for v in (estimate, *((math.nan,) * 2 if ci is None else ci))
    )
    if ((low > middle) | (high < middle) | ~middle.isfinite()).any():
        raise ValueError(
            "The estimate must lie within its interval. Give an odds ratio and its interval as logarithms."
        )
    return [middle, low, high]


def _nearest_root(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """The root of a·x² + b·x + c nearest 0, or NaN. This form also holds for a = 0."""
    a, b, c, known = (*(part.nan_to_num(0.0) for part in (a, b, c)), (a + b + c).isfinite())
    discriminant = b.square() - 4 * a * c
    divisor = b + torch.where(discriminant > 0, discriminant, 1.0).sqrt().copysign(b) * (discriminant > 0)
    none = ~known | (discriminant < 0) | ((divisor == 0) & (c != 0))
    return (-2 * c / divisor.masked_fill(divisor == 0, 1.0)).masked_fill(none, math.nan)


def _tipping(without: Corrected, roots: list[Tensor]) -> Tipping:
    estimate, low, high, status = torch.broadcast_tensors(*roots, without.status)
    interval = torch.where((low.abs() < high.abs()) | high.isnan(), low, high)
    interval = interval.masked_fill((without.ci_low <= 0) & (without.ci_high >= 0), 0.0)
    return Tipping(estimate, interval, flag(Status.NO_TIPPING_POINT, estimate.isnan(), status))
