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
from torchmr.methods.pcmr.fitting import Fitted
from torchmr.methods.pcmr.mixture import Mixture
from torchmr.methods.pcmr.pleiotropy import DF_RANGE
from torchmr.methods.pcmr.sample import Sample

SINGLE_ABOVE = 0.2  # the paper's threshold on the pleiotropy test


def by_cluster(mixture: Mixture, sample: Sample, fitted: Fitted) -> Columns:
    """[pair, cluster] tensors."""
    unit, slopes = sample.unit_y / sample.unit_x, fitted.theta[: mixture.clusters]
    variances = fitted.theta[mixture.clusters : mixture.direct] if mixture.random else torch.zeros_like(slopes)
    return {"slopes": (slopes * unit).T, "slope_variances": (variances * unit.square()).T, "shares": fitted.shares.T}


def causal(
    mixture: Mixture, sample: Sample, fitted: Fitted, log_p: Tensor, refits: Refits, degrees: Tensor, degrees_se: Tensor
) -> Columns:
    largest = fitted.largest[:, None]
    own = _cluster(by_cluster(mixture, sample, fitted), largest)
    slopes = refits.slopes.gather(2, refits.largest[..., None])[..., 0]
    decided = ~refits.tied
    discernible = (decided & (refits.largest == largest)).sum(1) / decided.sum(1).double()
    separation = refits.separation if mixture.clusters > 1 else torch.full_like(degrees, math.nan)
    pleiotropy = p_columns(chi2_log_p(separation, degrees), "pleiotropy_")
    preferred = (pleiotropy["pleiotropy_pvalue"] > SINGLE_ABOVE).to(torch.int8)
    low, high = ((degrees + sign * Z_95 * degrees_se).clamp(*DF_RANGE) for sign in (-1, 1))
    return {
        **own,
        **_spread(slopes, sample)[0],
        **p_columns(log_p),
        **_shared(mixture, sample, fitted),
        "discernible_prob": discernible.masked_fill(fitted.tied, math.nan),
        **pleiotropy,
        "pleiotropy_pvalue_low": chi2_log_p(separation, low).exp(),
        "pleiotropy_pvalue_high": chi2_log_p(separation, high).exp(),
        "pleiotropy_d": separation,
        "pleiotropy_df": degrees,
        "pleiotropy_df_se": degrees_se,
        "preferred": preferred.masked_fill(pleiotropy["pleiotropy_pvalue"].isnan(), -1),
    }


def clusters(mixture: Mixture, sample: Sample, fitted: Fitted, refits: Refits) -> dict[str, Columns]:
    values, terms = by_cluster(mixture, sample, fitted), {}
    for j in range(mixture.clusters):
        spread, mean = _spread(refits.slopes[..., j], sample)
        test = p_columns(t_log_p(mean / spread["se"], sample.n - 1))
        own = _cluster(values, torch.full_like(sample.n, j)[:, None])
        terms[f"cluster_{j + 1}"] = own | spread | test | {"boot_mean": mean}
    return terms


def single(mixture: Mixture, sample: Sample, fitted: Fitted, log_p: Tensor, se: Tensor) -> Columns:
    own = _cluster(by_cluster(mixture, sample, fitted), fitted.largest[:, None])
    term = normal_term(own["estimate"].detach(), se * sample.unit_y / sample.unit_x, log_p)
    return term | own | _shared(mixture, sample, fitted)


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
        reason = "above 0.2" if row["preferred"] == "single" else "at most 0.2, so correlated pleiotropy is possible"
        notes.append(f"the '{row['preferred']}' row applies: the pleiotropy p is {reason}.")
    elif len(parts) > 1:
        notes.append("without the pleiotropy test, the 'causal' row is the cautious one.")
    if row["pvalue"] > 0.05 and row["ci_low"] * row["ci_high"] > 0:
        notes.append("the 'causal' interval, from the bootstrap, leaves out 0, but the causality test is its p-value.")
    if math.isnan(row["pvalue"]) and row["status"] == "ok":
        notes.append("estimated weights give no valid causal p-value.")
    return notes
