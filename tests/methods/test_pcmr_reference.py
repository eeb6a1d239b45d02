"""PCMR against its authors' R package on schizophrenia and depression, and the solvers against each other."""

import numpy as np
import pytest
import torch
from helpers import classic, close, effects
from scipy import optimize, stats

import torchmr as mr
from torchmr.engine.likelihood import flat_block
from torchmr.inference.draws import Draws
from torchmr.inference.em import em
from torchmr.inference.execution import Plan
from torchmr.methods.pcmr.background import Background
from torchmr.methods.pcmr.bootstrap import bootstrap
from torchmr.methods.pcmr.causality import Causality
from torchmr.methods.pcmr.fitting import Fitter
from torchmr.methods.pcmr.mixture import Mixture
from torchmr.methods.pcmr.sample import Sample

RHO = 0.019729543  # the authors' value
PLAN = Plan.make(torch.device("cpu"))
# options; slopes; slope variances; shares; direct variance; intercept; p
PUBLISHED = [
    (
        {"intercept": True},
        [0.0170326, 0.1872299],
        [0.0040082, 0.0021442],
        [0.498125, 0.501875],
        4.34486e-5,
        0.00091282,
        0.329091,
    ),
    ({}, [0.0173340, 0.1864458], [0.0037026, 0.0020626], [0.498592, 0.501408], 4.76480e-5, 0, 0.326141),
    ({"effects": "fixed"}, [0.0062249, 0.1904973], [0, 0], [0.485588, 0.514412], 5.85770e-5, 0, 0.291333),
    ({"clusters": 1}, [0.1026699], [0.0102920], [1], 4.69378e-5, 0, 3.30778e-21),
]


def sample_of(pairs, direct=0.0):
    zero = torch.zeros(len(pairs), dtype=torch.float64)
    return Sample.of(flat_block(pairs), zero, zero + direct)


@pytest.mark.parametrize("solver", ["newton", "em", "gradient"])
@pytest.mark.parametrize("row", PUBLISHED, ids=["intercept", "default", "fixed", "one cluster"])
def test_published_fits(scz, scz_background, solver, row):
    options, slopes, variances, shares, direct, intercept, p = row
    result = mr.PCMR(rho=RHO, n_boot=0, solver=solver, **options)(scz, background=scz_background)
    close(result.slopes, slopes, rtol=0, atol=1e-6)
    close(result.estimate, slopes[-1], rtol=0, atol=1e-6)
    close(result.slope_variances, variances, rtol=1e-4)
    close(result.shares, shares, rtol=0, atol=1e-6)
    close(result.direct_variance, direct, rtol=1e-4)
    close(result.intercept, intercept, rtol=1e-4)
    close(result.pvalue, p, rtol=1e-4, atol=0)


def test_the_single_row_is_the_one_cluster_fit(scz, scz_background):
    single = mr.PCMR(rho=RHO, n_boot=0)(scz, background=scz_background)["single"]
    close(single.estimate, 0.1026699, rtol=0, atol=1e-6)
    close(single.pvalue, 3.30778e-21, rtol=1e-4, atol=0)
    # Its standard error, from the curvature, is the one that a bootstrap finds.
    close(single.se, mr.PCMR(1, rho=RHO)(scz, background=scz_background).se, rtol=0.1)


def test_every_default(scz, scz_background):
    result = mr.PCMR()(scz, background=scz_background)
    close(result.rho, 0.1037536, rtol=0, atol=1e-7)
    close(result.slopes, [0.0172946, 0.1862151], rtol=0, atol=1e-6)
    close(result.pvalue, 0.328087, rtol=1e-5)
    table = result.to_frame()
    assert table.term.tolist() == ["causal", "cluster_1", "cluster_2", "single"]
    assert (table.status == "ok").all()
    assert table.preferred[0] == "causal"
    # The causal interval shows the doubt about which cluster is the largest.
    assert table.ci_low[0] < table.estimate[1] < table.estimate[2] < table.ci_high[0]


def test_the_background_gives_the_equal_weight_fit_as_a_start(scz, scz_background):
    _, _, y, sy = (values[0].numpy() for values in effects(scz_background))

    def loss(v):
        return -np.log(stats.norm.pdf(y, 0, sy) + stats.norm.pdf(y, 0, np.sqrt(sy**2 + v * 1e-5))).sum()

    best = optimize.minimize_scalar(loss, bounds=(0, 10), method="bounded").x * 1e-5
    close(Background.of(scz_background, scz, PLAN).direct, best, rtol=1e-3)


def test_the_authors_start_is_two_em_steps_of_that_fit_and_leads_to_the_same_answer(scz, scz_background):
    sample, zero = sample_of(scz_background), torch.zeros(1, dtype=torch.float64)
    problems = Fitter(Mixture(1, random=False), "em", PLAN).problems(sample.variants, zero[None], zero)
    problems.lower[0] = problems.upper[0] = 0
    solution, _ = em(problems, PLAN, zero + 1e-12, max_steps=2)
    close(solution.theta[1] * sample.unit_y**2, 1.9927927e-5, rtol=1e-4)
    fitter = Fitter(Mixture(2), "newton", PLAN)
    close(fitter.fit(sample_of(scz, 1.9927927e-5)).theta, fitter.fit(sample_of(scz, 2.3488e-5)).theta, rtol=1e-6)


def test_the_authors_bootstrap(scz, scz_background):
    result = mr.PCMR(intercept=True, rho=RHO, n_boot=4000, n_null=0)(scz, background=scz_background)
    # Three standard errors of the difference between their 1,000 replicates and these.
    close([result["cluster_1"].boot_mean, result["cluster_2"].boot_mean], [0.0192, 0.1840], atol=0.0023)
    close([result["cluster_1"].se, result["cluster_2"].se], [0.0221, 0.0175], rtol=0.09)
    close(result.pleiotropy_d, 34.2, rtol=0.13)
    close(result.discernible_prob, 0.79, atol=0.043)


def test_the_authors_pleiotropy_test_is_within_the_spread_between_seeds(scz, scz_background):
    model = mr.PCMR(intercept=True, rho=RHO, n_boot=300)
    table = [model(scz, background=scz_background, seed=seed) for seed in range(8)]
    degrees = torch.cat([result.pleiotropy_df for result in table]).log()
    assert abs(degrees.mean() - np.log(2.67)) < 2 * degrees.std()
    assert min(result.pleiotropy_df_se for result in table) < 0.54 * 1.5
    for result in table:
        d, c, se = result.pleiotropy_d.item(), result.pleiotropy_df.item(), result.pleiotropy_df_se.item()
        assert result.pleiotropy_pvalue < 1e-3
        close(result.pleiotropy_pvalue, stats.chi2.sf(d, c), rtol=1e-6, atol=0)
        close(result.pleiotropy_pvalue_high, stats.chi2.sf(d, min(10, c + 1.959964 * se)), rtol=1e-5, atol=0)
    # The same formulas turn their D, c and standard error into their p and its range.
    close(stats.chi2.sf(34.2, 2.67 + 1.96 * 0.54 * np.array([-1, 0, 1])), [2e-8, 1.1e-7, 5e-7], rtol=0.1, atol=0)


def test_an_intercept_depends_on_allele_coding_and_the_default_does_not(scz):
    x, sx, y, sy = effects(scz)
    signs = torch.randn(40, x.shape[1], generator=torch.Generator().manual_seed(0)).sign()
    recoded = mr.Pairs(x * signs, sx, y * signs, sy)
    with_intercept = mr.PCMR(intercept=True, rho=RHO, n_boot=0)(recoded).pvalue
    assert with_intercept.min() < 0.25
    assert with_intercept.max() > 0.4
    close(mr.PCMR(rho=RHO, n_boot=0)(recoded).pvalue, 0.326141, rtol=1e-4)


def test_estimated_weights_would_give_a_false_positive_and_so_give_no_p(scz, scz_background):
    result = mr.PCMR(weights="estimated", rho=RHO, n_boot=0)(scz, background=scz_background)
    assert result.pvalue.isnan()
    assert result["single"].pvalue.isnan()
    assert result.status == mr.Status.OK
    assert result.log_likelihood > mr.PCMR(rho=RHO, n_boot=0)(scz).log_likelihood
    fitter, sample = Fitter(Mixture(2, weighted=True), "newton", PLAN), sample_of(scz, 2e-5)
    assert Causality(fitter, fitter.fit(sample), sample).statistic(sample.x.new_zeros(1, 1)) > 10


@pytest.mark.parametrize("solver", ["newton", "gradient"])
@pytest.mark.parametrize("clusters", [2, 3])
def test_the_solvers_agree_with_em_on_real_pairs(solver, clusters):
    import pandas as pd

    names = ("bmi_cad", "bmi_sbp", "ldl_chd", "hdl_chd", "tg_chd", "presso_sim")
    pairs = mr.Pairs.from_frame(pd.concat(classic(name).to_frame().assign(exposure=name) for name in names))
    wanted, found = (mr.PCMR(clusters, solver=each, n_boot=0)(pairs) for each in ("em", solver))
    assert (wanted.status == mr.Status.OK).all()
    close(found.slopes, wanted.slopes, rtol=0, atol=1e-5)
    close(found.neg_log10_p, wanted.neg_log10_p, rtol=1e-4, atol=1e-4)


def test_the_solvers_agree_with_em_in_99_percent_of_replicates(scz):
    sample, draws = sample_of(scz, 2.3e-5), Draws(torch.tensor([0]))
    slopes = {
        solver: bootstrap(Fitter(Mixture(2), solver, PLAN), sample, draws, 300).slopes * sample.unit_y / sample.unit_x
        for solver in ("em", "newton", "gradient")
    }
    for solver in ("newton", "gradient"):
        assert ((slopes[solver] - slopes["em"]).abs().amax(2) < 1e-5).double().mean() >= 0.99
