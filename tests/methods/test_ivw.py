import math

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import classic, close, effects, expected, random_effects, shared, train
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import torchmr as mr


@pytest.mark.parametrize(
    ("method", "option", "rows"), [("ivw_mre", "random", None), ("ivw_fe", "fixed", None), ("wald_ratio", "random", 1)]
)
def test_estimates_match_the_r_packages(method, option, rows):
    for (dataset, _), values in expected(method).items():
        result = mr.IVW(option)(classic(dataset, slice(rows)))
        close(result.estimate, values["beta"], rtol=1e-8)
        close(result.se, values["se"], rtol=1e-8)
        close(result.pvalue, values["pval"], rtol=1e-6, atol=0)


def test_heterogeneity_and_strength_match_the_r_packages():
    for (dataset, _), values in expected("cochran_q").items():
        result = mr.IVW()(classic(dataset))
        close(result.q, values["q"], rtol=1e-8)
        close(result.q_pvalue, values["pval"], rtol=1e-6, atol=0)
    for (dataset, _), values in expected("mean_f").items():
        close(mr.IVW()(classic(dataset)).mean_f, values["f"], rtol=1e-8)


@pytest.mark.parametrize(("method", "option"), [("ivw_correlated_fe", "fixed"), ("ivw_correlated_mre", "random")])
def test_correlated_variants_match_the_r_package(method, option):
    ld = pd.read_csv(shared("classic/calcium_glucose_ld.csv"), index_col=0)
    result = mr.IVW(option)(mr.Pairs(*effects(classic("calcium_glucose")), ld=ld.to_numpy()))
    (values,) = expected(method).values()
    for column, quantity in (("estimate", "beta"), ("se", "se"), ("pvalue", "pval")):
        close(getattr(result, column), values[quantity], rtol=1e-8)


def test_three_variants_use_random_effects_as_twosamplemr_does():
    close(mr.IVW()(classic("ldl_chd", [1, 11, 13])).se, 2.63, atol=0.005)


def test_one_variant_is_labelled_a_wald_ratio():
    row = mr.fit(mr.Pairs([-0.5], [0.1], [0.2], [0.05]), "ivw").iloc[0]
    assert (row.estimator, row.status) == ("wald_ratio", "ok")
    assert (row.estimate, row.se) == pytest.approx((-0.4, 0.1))
    assert math.isnan(row.q)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(2, 40))
def test_it_is_weighted_least_squares(seed, snps):
    x, sx, y, sy = (value.numpy() for value in random_effects(snps, seed=seed))
    (slope,), (q,), *_ = np.linalg.lstsq((x / sy)[:, None], y / sy)
    se = max(1, math.sqrt(q / (snps - 1))) / np.linalg.norm(x / sy)
    result = mr.IVW(small_sample=False)(mr.Pairs(x, sx, y, sy))
    close(torch.stack([result.estimate, result.se, result.ci_low]), [slope, se, stats.norm.ppf(0.025, slope, se)])
    close(result.q, q, atol=1e-10)


def test_a_grid_with_gaps_on_both_sides_matches_its_pairs():
    x, sx, *_ = random_effects(3, 1, 20)
    *_, y, sy = random_effects(1, 4, 20, seed=1)
    x[0, 0, :5], sy[0, 2, 3:9] = math.nan, 0.0
    for mask in (None, torch.arange(20) != 10, torch.arange(240).view(3, 4, 20) % 7 != 0):
        grid = mr.IVW()(mr.Pairs(x, sx, y, sy, mask)).to_frame()
        flat = mr.IVW()(mr.Pairs(*(v.expand(3, 4, 20).clone() for v in (x, sx, y, sy)), mask)).to_frame()
        pd.testing.assert_frame_equal(grid.iloc[:, 2:], flat.iloc[:, 2:], rtol=1e-9)
    assert grid.exposure.tolist() == [0] * 4 + [1] * 4 + [2] * 4
    assert grid.outcome.tolist() == [0, 1, 2, 3] * 3


def test_gradcheck_of_every_differentiable_column():
    def outputs(*values):
        result = mr.IVW()(mr.Pairs(*values))
        return result.estimate, result.se, result.q, result.mean_f, result.neg_log10_p

    assert torch.autograd.gradcheck(outputs, [v.requires_grad_() for v in random_effects(2, 8)], eps=1e-8, atol=1e-4)


def test_a_failed_pair_puts_no_nan_into_a_shared_exposure():
    x, sx, y, sy = random_effects(3, 10)
    x = x[0].clone().requires_grad_()
    y[1], y[2, 1:] = math.nan, math.nan
    result = mr.IVW()(mr.Pairs(x, sx[0], y, sy))
    (result.estimate + result.se + result.neg_log10_p).nansum().backward()
    assert x.grad.isfinite().all()


def test_an_unusable_ld_matrix_is_a_status():
    ld = torch.eye(5, dtype=torch.float64).repeat(5, 1, 1)
    ld[1, 0, 1] = ld[1, 1, 0] = 1.0
    ld[2, 0, 1] = 0.5
    ld[3] *= 2
    ld[4, 0, 1] = ld[4, 1, 0] = math.nan
    values = random_effects(5)
    result = mr.IVW()(mr.Pairs(*values, ld=ld))
    assert result.to_frame().status.tolist() == ["ok"] + ["singular_ld"] * 4
    close(result.estimate[0], mr.IVW()(mr.Pairs(*values)).estimate)
    assert mr.IVW()(mr.Pairs(*values, torch.arange(5) > 0, ld=ld[1])).status == mr.Status.OK


def test_the_likelihood_is_normal_and_trains_to_the_estimate():
    x, sx, y, sy = random_effects(3, 12)
    ld = 0.4 ** (torch.arange(12) - torch.arange(12)[:, None]).abs().double()
    for pairs, correlation in ((mr.Pairs(x, sx, y, sy), torch.eye(12)), (mr.Pairs(x, sx, y, sy, ld=ld), ld)):
        likelihood = mr.IVW().likelihood(pairs)
        close(likelihood(pairs)[0], stats.multivariate_normal.logpdf(y[0], cov=correlation * sy[0] * sy[0, :, None]))
        train(likelihood, pairs, 300)
        close(likelihood.slope, mr.IVW()(pairs).estimate, rtol=1e-4)
