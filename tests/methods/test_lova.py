import numpy as np
import pytest
import torch
from helpers import close, effects, shared, train
from scipy import stats

import torchmr as mr

POINT = {"n_boot": 0, "n_perm": 0}
VALID_ROWS = """3 4 6 9 11 14 16 19 25 26 27 33 35 37 39 40 41 43 45 47 48 49 50 52 53 54 59 60 69 72 73 74 77 78 83 89
91 92 96 97 99"""


@pytest.fixture(scope="module")
def example():
    return mr.read_pairs(shared("lova/example.csv"))


def plain_lova(x, sx, y, sy, slope=0.0, rho=0.0, p_exposure=5e-8):
    """The estimate after each step, until a slope comes again."""
    seen, path = [], []
    while True:
        spread = np.sqrt(sy**2 + slope**2 * sx**2 - 2 * slope * rho * sx * sy)
        own = x - rho * sx * sy * (y - slope * x) / spread**2  # without the error that it shares with the residual
        valid = 2 * stats.norm.sf(abs(y - slope * x) / spread) > 0.05
        valid &= 2 * stats.norm.sf(abs(own / sx)) < p_exposure
        if round(slope, 13) in seen:
            return path[seen.index(round(slope, 13)) :]
        seen.append(round(slope, 13))
        slope = (own * y / sy**2)[valid].sum() / (own * x / sy**2)[valid].sum() if valid.any() else slope
        path.append((valid.sum(), slope))


@pytest.mark.parametrize("solver", ["em", "gradient"])
def test_the_default_on_the_authors_example(example, solver):
    result = mr.LOVA(solver=solver)(example)
    close([result.estimate, result.se_naive], [0.5142370062, 0.0203105212], rtol=1e-8)
    assert result.n_valid == result.valid.sum() == 48
    assert result.se >= result.se_naive
    close(result.pvalue, 2 * stats.t.sf(result.estimate / result.se, 47), atol=0)


def test_the_latent_form_matches_the_r_package(example):
    result = mr.LOVA("latent")(example)
    unit = result.estimate / result.estimate_standardised
    close([result.estimate_standardised, result.se_naive / unit], [0.338071959007, 0.0138362782525], rtol=1e-9)
    close(result.naive_pvalue, 1.17462227054e-25, rtol=1e-7, atol=0)
    close(result.estimate, 0.5146523, rtol=1e-7)
    assert (result.valid[0].nonzero()[:, 0] + 1).tolist() == [int(row) for row in VALID_ROWS.split()]
    outcome_unit = np.median(example.se_outcome * example.n_outcome.sqrt())
    close([result.direct_mean / outcome_unit, result.inside_r], [0.0252074681, 0.792762334], rtol=1e-8)
    close([result.directional_pvalue, result.inside_pvalue], [2.09472141e-5, 8.57282623e-23], rtol=1e-7, atol=0)
    close([result.valid_directional_pvalue, result.valid_inside_pvalue], [0.9250098, 0.9150736], rtol=1e-6)
    close(result.permutation_pvalue, 1 / 1001)


def test_it_runs_past_the_authors_cap_of_eleven_steps(scz):
    result = mr.LOVA("latent", **POINT)(mr.Pairs(*effects(scz), n_exposure=130_644, n_outcome=500_199))
    x, sx, y, sy = (values[0].numpy() for values in effects(scz))
    x, y, slope, path = x / sx / 130_644**0.5, y / sy / 500_199**0.5, 0, []
    agreement = x @ y / np.sqrt((x @ x) * (y @ y))
    for _ in range(60):
        valid = (y - slope * x) ** 2 * 500_199 < stats.chi2.isf(0.05, 1) * (1 + slope**2 - 2 * slope * agreement)
        valid &= abs(x) * 130_644**0.5 > stats.norm.isf(2.5e-8)
        path.append(slope := x[valid] @ y[valid] / (x[valid] @ x[valid]))
    close(result.estimate_standardised, path[-1])
    assert path[-1] - path[10] > 0.005


def test_fixed_points_and_cycles_match_a_plain_loop():
    data = mr.simulate.lova(400, scenario=2, effect=0.25, variants=12, sample_size=100_000).data
    result = mr.LOVA(rho=0.3, **POINT)(data)
    for pair in ((result.restarted + result.widened == 0) & (result.n_valid >= 3)).nonzero()[:, 0]:
        cycle = plain_lova(*(values[pair].numpy() for values in effects(data)), rho=0.3)
        assert result.cycled[pair] == (np.ptp([slope for _, slope in cycle]) > 1e-9)
        assert result.n_valid[pair] == max(cycle)[0]
        assert min(abs(slope - result.estimate[pair]) for _, slope in cycle) < 1e-10
    close(mr.LOVA(**POINT)(mr.Pairs(*effects(data), rho=0.3)).estimate, result.estimate)


def test_a_cycle_is_detected():
    # Cycles need a variance that changes quickly with the slope, as that of weak variants does.
    generator = np.random.default_rng(0)
    x, y = np.ones((20_000, 5)), generator.normal(0.0, 0.7, (20_000, 5))
    sx, sy = generator.uniform(0, 3, x.shape), generator.uniform(0.02, 0.4, x.shape)
    result = mr.LOVA(p_exposure=1, **POINT)(mr.Pairs(x, sx, y, sy))
    cycles = ((result.cycled == 1) & (result.restarted == 0)).nonzero()[:, 0]
    assert len(cycles) > 0
    for pair in cycles[:50]:
        cycle = plain_lova(x[pair], sx[pair], y[pair], sy[pair], p_exposure=1)
        assert len(cycle) > 1
        assert result.n_valid[pair] == max(cycle)[0]


def test_a_strong_effect_is_found_from_the_weighted_median():
    data = mr.simulate.lova(50, scenario=1, effect=0.8, sample_size=500_000).data
    result = mr.LOVA(n_boot=50, n_perm=50)(data)
    assert (result.restarted == 1).all()
    close(result.estimate, 0.8, atol=0.03)
    assert (result.pvalue < 1e-20).all()
    assert (mr.LOVA(start=0.8, **POINT)(data).restarted == 0).all()


def test_two_groups_of_very_different_size_are_ambiguous():
    x = torch.linspace(1, 2, 30, dtype=torch.float64).expand(2, -1)
    y = torch.stack([x[0] * (torch.arange(30) >= 4), 0.005 * x[0]])
    result = mr.LOVA(**POINT)(mr.Pairs(x, 0.01, y, 0.01))
    table = result.to_frame()
    assert table[["exposure", "term", "status", "n_valid"]].values.tolist() == [
        [0, "causal", "ambiguous", 4],
        [0, "alternative", "ambiguous", 26],
        [1, "causal", "ok", 30],
    ]
    close(table.estimate.tolist(), [0, 1, 0.005])
    assert result["alternative"].status[1] == mr.Status.NOT_APPLICABLE
    assert result.summary().count("alternative  ") == 1


def test_weak_variants_are_a_status():
    result = mr.LOVA()(mr.Pairs(np.full(10, 0.01), 0.01, np.zeros(10), 0.01))
    assert (result.status, result.n_valid) == (mr.Status.TOO_FEW_VALID, 0)
    assert result.pvalue.isnan()


@pytest.mark.parametrize(("scenario", "share"), [(1, 0), (2, 0.3), (2, 0.7), (3, 0.3), (3, 0.7), (4, 0.3), (4, 0.7)])
def test_error_rate_bias_and_coverage(scenario, share):
    null = mr.LOVA(n_boot=100, n_perm=99)(mr.simulate.lova(300, scenario=scenario, invalid_share=share, effect=0).data)
    # The required 9% and 87%, with two Monte Carlo errors.
    assert (null.pvalue < 0.05).double().mean() <= 0.09 + 0.033
    assert (null.permutation_pvalue <= 0.05).double().mean() <= 0.09 + 0.033
    assert null.estimate.nanmean().abs() < 0.02
    result = mr.LOVA(n_boot=100, n_perm=0)(mr.simulate.lova(300, scenario=scenario, invalid_share=share).data)
    assert ((result.ci_low < 0.2) & (result.ci_high > 0.2)).double().mean() >= 0.87 - 0.039


def test_weak_valid_variants_do_not_hand_the_answer_to_the_confounded_group():
    data = mr.simulate.lova(200, scenario=4, confounding=0.7, invalid_share=0.7, effect=0).data
    result = mr.LOVA(n_boot=0, n_perm=0)(data)
    widened = result.widened == 1
    assert widened.sum() > 30
    assert (result.estimate.abs() < 0.4).sum() >= 196
    assert (result.status[widened] == mr.Status.AMBIGUOUS).all()
    close(result["alternative"].estimate[widened], 1, atol=0.15)
    close(result.valid.sum(1), result.n_valid)


def test_the_naive_interval_is_too_narrow():
    result = mr.LOVA(n_perm=0)(mr.simulate.lova(400, scenario=3, invalid_share=0.7, effect=0).data)
    assert (result.naive_pvalue < 0.05).double().mean() > 1.5 * (result.pvalue < 0.05).double().mean()


def test_the_gradient_solver_and_the_likelihood_reach_ems_answer():
    data = mr.simulate.lova(300).data
    wanted = mr.LOVA(**POINT)(data)
    assert ((mr.LOVA(solver="gradient", **POINT)(data).estimate - wanted.estimate).abs() < 1e-9).double().mean() > 0.95
    likelihood = mr.LOVA().likelihood(data, temperature=0.05)
    train(likelihood, data, 200, rate=0.02)
    assert ((likelihood.slope - wanted.estimate).abs() < wanted.se).double().mean() > 0.9


@pytest.mark.parametrize("variance", ["summary", "latent"])
def test_the_three_forms_agree_on_a_cohort(variance):
    cohort = mr.simulate.cohort(100_000, variants=50).data
    model = mr.LOVA(variance, **POINT)
    individual = model(cohort)
    pairs = cohort.to_pairs(ld=True)
    summary = mr.Pairs(*effects(pairs), n_exposure=100_000, n_outcome=100_000)
    for other in (model(summary), model(pairs)):
        close(other.estimate, individual.estimate, atol=individual.se.item())
        assert (other.valid == individual.valid).double().mean() > 0.85
    close(individual.estimate, 0.2, atol=3 * individual.se.item())


def test_the_cohort_form_regresses_the_latent_outcome():
    cohort = mr.simulate.cohort(20_000, variants=30).data
    result = mr.LOVA(p_exposure=0.01, **POINT)(cohort)
    latent = cohort.columns["outcome"] - result.estimate * cohort.columns["exposure"]
    for snp in (0, 20):
        line = stats.linregress(cohort.genotypes[:, snp], latent)
        close([result.direct_effect[snp], result.direct_se[snp]], [line.slope, line.stderr], rtol=1e-7)


def test_no_ld_is_a_special_case_of_ld():
    data = mr.simulate.lova(3, variants=30).data
    with_ld, without = (mr.LOVA(n_boot=30, n_perm=30)(mr.Pairs(*effects(data), ld=ld)) for ld in (torch.eye(30), None))
    for column in ("estimate", "se", "permutation_pvalue", "inside_pvalue"):
        close(getattr(with_ld, column), getattr(without, column))


@pytest.mark.parametrize("variance", ["summary", "latent"])
def test_the_ld_form_stays_calibrated(variance):
    options = {"ld": 0.6, "variants": 40, "invalid_share": 0.375, "sample_size": 200_000}
    model = mr.LOVA(variance, n_boot=60, n_perm=39)
    null, result = (model(mr.simulate.lova(200, effect=effect, **options).data) for effect in (0, 0.1))
    assert (null.pvalue < 0.05).double().mean() <= 0.09
    assert (null.permutation_pvalue <= 0.05).double().mean() <= 0.09
    assert ((result.ci_low < 0.1) & (result.ci_high > 0.1)).double().mean() >= 0.87


@pytest.mark.parametrize("variance", ["summary", "latent"])
def test_gradcheck_with_ld(variance):
    data = mr.simulate.lova(variants=20, ld=0.4, sample_size=200_000).data

    def estimate(*values):
        return mr.LOVA(variance, **POINT)(mr.Pairs(*values, ld=data.ld, n_exposure=2e5, n_outcome=2e5)).estimate

    assert torch.autograd.gradcheck(
        estimate, [v.requires_grad_() for v in effects(data)], eps=1e-8, atol=1e-4, fast_mode=True
    )


def test_the_latent_form_needs_sample_sizes():
    values = effects(mr.simulate.lova(2).data)
    with pytest.raises(ValueError, match="n_exposure"):
        mr.LOVA("latent")(mr.Pairs(*values))
    result = mr.LOVA("latent", **POINT)(mr.Pairs(*values, n_exposure=[[5e4], [float("nan")]], n_outcome=5e4))
    assert result.status.tolist() == [mr.Status.OK, mr.Status.NO_SAMPLE_SIZE]
