"""PCMR's fits as rows of the results table, in the input's units, and as remarks."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from torchmr.data.summary import Row, number, probability
from torchmr.engine.terms import Columns, normal_term, p_columns
from torchmr.inference.resample import mean_and_variance, quantiles
from torchmr.inference.tails import Z_95, chi2_log_p, t_log_p
from torchmr.methods.pcmr.bootstrap import Refits
from torchmr.methods.pcmr.causality import Interval
from torchmr.methods.pcmr.fitting import Fitted
from torchmr.methods.pcmr.mixture import Mixture
from torchmr.methods.pcmr.pleiotropy import NullSets
from torchmr.methods.pcmr.sample import Sample

LEVEL = 0.05


def by_cluster(mixture: Mixture, sample: Sample, fitted: Fitted) -> Columns:
    """[pair, cluster] tensors."""
    unit, slopes = sample.unit_y / sample.unit_x, fitted.theta[: mixture.clusters]
    variances = fitted.theta[mixture.clusters : mixture.direct] if mixture.random else torch.zeros_like(slopes)
    return {"slopes": (slopes * unit).T, "slope_variances": (variances * unit.square()).T, "shares": fitted.shares.T}


def causal(
    mixture: Mixture,
    sample: Sample,
    fitted: Fitted,
    log_p: Tensor,
    interval: Interval | None,
    refits: Refits,
    null: NullSets,
) -> Columns:
    largest = fitted.largest[:, None]
    own = _cluster(by_cluster(mixture, sample, fitted), largest)
    slopes = refits.slopes.gather(2, refits.largest[..., None])[..., 0]
    decided = ~refits.tied
    discernible = (decided & (refits.largest == largest)).sum(1) / decided.sum(1).double()
    separation = refits.separation if mixture.clusters > 1 else torch.full_like(log_p, math.nan)
    low, high = null.p_range(separation)
    return {
        **own,
        **_spread(slopes, sample)[0],
        **p_columns(log_p),
        **_ends(interval, sample),
        **_shared(mixture, sample, fitted),
        "discernible_prob": discernible.masked_fill(fitted.tied, math.nan),
        **p_columns(chi2_log_p(separation, null.degrees), "pleiotropy_"),
        "pleiotropy_pvalue_low": low,
        "pleiotropy_pvalue_high": high,
        "pleiotropy_d": separation,
        "pleiotropy_df": null.degrees,
        "pleiotropy_df_se": null.se,
        "n_null_sets": null.sets,
    }


def preferred(several: Columns, one: Columns) -> Tensor:
    """1 for the one-cluster row, where a second cluster changes neither the verdict nor the estimate.

    A pleiotropy test that finds nothing is too weak a reason: with a tenth of the variants confounded it often finds
    nothing, while one cluster finds an effect that is not there.
    """
    agree = (several["pvalue"] < LEVEL) == (one["pvalue"] < LEVEL)
    near = (several["estimate"] - one["estimate"]).abs() <= one["se"]
    return (agree & near).to(torch.int8).masked_fill(several["pvalue"].isnan(), -1)


def _ends(interval: Interval | None, sample: Sample) -> Columns:
    unit = sample.unit_y / sample.unit_x
    if interval is None:
        return {"n_intervals": torch.full_like(unit, math.nan)}
    return {"ci_low": interval.low * unit, "ci_high": interval.high * unit, "n_intervals": interval.pieces}


def clusters(mixture: Mixture, sample: Sample, fitted: Fitted, refits: Refits) -> dict[str, Columns]:
    values, terms = by_cluster(mixture, sample, fitted), {}
    for j in range(mixture.clusters):
        spread, mean = _spread(refits.slopes[..., j], sample)
        test = p_columns(t_log_p(mean / spread["se"], sample.n - 1))
        own = _cluster(values, torch.full_like(sample.n, j)[:, None])
        terms[f"cluster_{j + 1}"] = own | spread | test | {"boot_mean": mean}
    return terms


def single(
    mixture: Mixture, sample: Sample, fitted: Fitted, se: Tensor, log_p: Tensor, interval: Interval | None
) -> Columns:
    own = _cluster(by_cluster(mixture, sample, fitted), fitted.largest[:, None])
    estimate = own["estimate"].detach()
    term = normal_term(estimate, se * sample.unit_y / sample.unit_x, log_p)
    # Without the test's own interval, the end that faces 0 is moved if it would contradict the test.
    contradicts = ((term["pvalue"] < LEVEL) != (term["ci_low"] * term["ci_high"] > 0)) & log_p.isfinite()
    end = estimate * (1 + Z_95 / torch.special.ndtri(term["pvalue"].clamp(1e-300, 0.5) / 2))
    term["ci_low"] = torch.where(contradicts & (estimate > 0), end, term["ci_low"])
    term["ci_high"] = torch.where(contradicts & (estimate < 0), end, term["ci_high"])
    return term | _ends(interval, sample) | own | _shared(mixture, sample, fitted)


def _cluster(values: Columns, place: Tensor) -> Columns:
    names = {"estimate": "slopes", "share": "shares", "slope_variance": "slope_variances"}
    return {name: values[source].gather(1, place)[:, 0] for name, source in names.items()}


def _spread(slopes: Tensor, sample: Sample) -> tuple[Columns, Tensor]:
    """The bootstrap's standard error and percentile interval, and its mean."""
    slopes = slopes * (sample.unit_y / sample.unit_x)[:, None]
    mean, variance = mean_and_variance(slopes)
    low, high = quantiles(slopes, (0.025, 0.975))
    return {"se": variance.sqrt(), "ci_low": low, "ci_high": high}, mean


def _shared(mixture: Mixture, sample: Sample, fitted: Fitted) -> Columns:
    """What belongs to a whole fit."""
    n, direct = sample.n.double(), fitted.theta[mixture.direct]
    intercept = fitted.theta[mixture.direct + 1] if mixture.intercept else torch.zeros_like(direct)
    log_likelihood = fitted.value - n * sample.unit_y.log()
    return {
        "direct_variance": direct * sample.unit_y.square(),
        "direct_share": fitted.states[1],
        "intercept": intercept * sample.unit_y,
        "rho": sample.rho,
        "log_likelihood": log_likelihood,
        "aic": 2 * mixture.free - 2 * log_likelihood,
        "bic": mixture.free * n.log() - 2 * log_likelihood,
    }


def describe(terms: Mapping[str, Row]) -> list[str]:
    row, one = terms["causal"], terms["single"]
    parts = [value for term, value in terms.items() if term.startswith("cluster")]
    shares, variances = (", ".join(number(part[name], 3) for part in parts) for name in ("share", "slope_variance"))
    notes = [
        f"cluster shares {shares}; slope variances {variances}; direct-effect variance "
        f"{number(row['direct_variance'], 3)}; intercept {number(row['intercept'], 3)}; rho {number(row['rho'])}.",
        f"AIC {row['aic']:.1f} and BIC {row['bic']:.1f}; with one cluster {one['aic']:.1f} and {one['bic']:.1f}.",
    ]
    if len(parts) > 1 and not math.isnan(row["discernible_prob"]):
        notes.append(f"the largest cluster is discernible with probability {row['discernible_prob']:.2f}.")
    if not math.isnan(row["pleiotropy_pvalue"]):
        low, high = (number(row[f"pleiotropy_pvalue_{end}"], 2) for end in ("low", "high"))
        notes.append(
            f"pleiotropy test p = {probability(row, 'pleiotropy_')} (range {low} to {high}), from D = "
            f"{number(row['pleiotropy_d'], 3)} on {row['pleiotropy_df']:.2f} df (se {row['pleiotropy_df_se']:.2f})."
        )
    if len(parts) > 1 and row["preferred"] in terms:
        reason = "neither the estimate nor" if row["preferred"] == "single" else "the estimate or"
        notes.append(f"the '{row['preferred']}' row applies: a second cluster changes {reason} its verdict.")
    if row.get("n_intervals", 1) > 1:
        notes.append(
            "the causality test also accepts some slopes outside the 'causal' interval, as if another cluster led."
        )
    if math.isnan(row["pvalue"]) and row["status"] == "ok":
        notes.append("estimated weights give no valid causal p-value.")
    return notes
