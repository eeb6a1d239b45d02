"""Designs just outside the papers' own, on which a method could be wrong or overconfident with the status ok."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import classic, close, shared
from scipy import optimize, stats

import torchmr as mr
from validation import designs

WEAK = mr.Status.WEAK_INSTRUMENTS


def rate(happened):
    return happened.double().mean().item()


def rejected(pvalue):
    assert pvalue.isfinite().all()
    return rate(pvalue < 0.05)


@pytest.mark.parametrize("effect", [0, 0.5, 1])
def test_lovas_pleiotropy_tests_hold_their_level_with_valid_variants(effect):
    random, shape = np.random.default_rng(0), (400, 300)
    maf = random.uniform(0.05, 0.5, shape)
    se = (2 * maf * (1 - maf) * 300_000) ** -0.5
    truth = se * (5.5 + random.exponential(2.5, shape)) * random.choice([-1, 1], shape)
    pairs = mr.Pairs(random.normal(truth, se), se, random.normal(effect * truth, se), se)
    result = mr.LOVA(n_boot=0, n_perm=0)(pairs, compile=False)
    close([rejected(result.inside_pvalue), rejected(result.directional_pvalue)], 0.05, atol=0.03)


def test_a_confounded_cohort_gives_lova_no_effect_and_two_stage_a_status():
    cohorts = designs.confounded_cohorts(200, 0, "cpu")
    lova, two_stage = mr.LOVA(n_perm=100)(cohorts, compile=False), mr.TwoStage()(cohorts)
    close(two_stage.first_stage_f.median(), 37, atol=1)
    close(lova.estimate.median(), 0, atol=0.01)
    for name in ("pvalue", "permutation_pvalue", "inside_pvalue", "directional_pvalue"):
        assert rejected(getattr(lova, name)) <= 0.08, name
    assert (two_stage.status == WEAK).all()


def test_a_minority_at_slope_zero_is_ambiguous_and_both_slopes_are_shown():
    pairs = designs.two_groups_of_variants(1, 0, "cpu", invalid_slope=0, invalid_size=1)[0]
    result = mr.LOVA(n_perm=0)(pairs)
    rows = result.to_frame().sort_values("estimate")
    assert rows.status.tolist() == ["ambiguous"] * 2
    close(rows.estimate.tolist(), [0, 0.8], atol=0.06)
    close(rows.n_valid.tolist(), [12, 18], atol=2)


@pytest.mark.parametrize(("slope", "size"), [(0, 1), (1.5, 3)], ids=["at the start", "after a restart"])
def test_a_minoritys_slope_is_never_ok(slope, size):
    pairs = designs.two_groups_of_variants(200, 0, "cpu", invalid_slope=slope, invalid_size=size)
    result = mr.LOVA(n_boot=0, n_perm=0)(pairs, compile=False)
    wrong = (result.estimate - 0.8).abs() > 0.3
    assert wrong.any()
    assert (result.status[wrong] == mr.Status.AMBIGUOUS).all()


def test_lova_tells_weak_variants_from_invalid_ones():
    pairs = classic("bmi_sbp")
    result, with_all = (mr.LOVA(n_perm=0, **options)(pairs) for options in ({}, {"p_exposure": 1}))
    variants = result.to_variant_frame()
    assert (result.status, result.n_below_threshold, variants.weak.sum()) == (WEAK, 135, 135)
    assert not (variants.weak & variants.valid).any()
    assert "p_exposure=1" in str(result)
    assert with_all.status == mr.Status.OK
    close(with_all.estimate, 0.57, atol=0.005)
    close(with_all.pvalue, 0.004, atol=0.001)


def test_an_interaction_is_weak_if_one_groups_instruments_are():
    random, shape = np.random.default_rng(0), (20, 4000)
    genotypes, group = random.binomial(2, 0.3, (*shape, 20)).astype("int8"), random.integers(0, 2, shape)
    confounder, x, y = random.normal(0, 0.7, (3, *shape))
    exposure = 0.3 * (genotypes.sum(-1) - 12) * group + confounder + x
    result = mr.TwoStage(interaction=True)(mr.Cohort(genotypes, exposure, confounder + y, group=group))
    for term in ("interaction", "group0"):
        close(result[term].first_stage_f.median(), 1, atol=0.25)
        assert (result[term].status == WEAK).all()
    assert (result["group1"].first_stage_f > 30).all()


def test_a_scores_weights_are_matched_by_name_and_allele():
    random, people = np.random.default_rng(0), 3000
    weights = pd.Series([0.3, -0.3, 0.25, -0.25, 0.2, -0.2, 0.35, -0.3], [f"rs{i}" for i in range(8)])
    genotypes = pd.DataFrame(random.binomial(2, 0.3, (people, 8)), columns=weights.index)
    confounder, x, y = random.normal(size=(3, people))
    exposure = genotypes @ weights + confounder + x
    alleles = {"effect_allele": ["A"] * 8, "other_allele": ["G"] * 8}
    cohort = mr.Cohort(genotypes, exposure, 0.3 * exposure + confounder + y, **alleles)
    raising = pd.DataFrame(
        {"snp": weights.index, "effect_allele": np.where(weights > 0, "A", "G"), "weight": weights.abs().to_numpy()}
    )[::-1]
    labelled = raising.weight.set_axis(raising.snp + "_" + raising.effect_allele)
    for given in (weights.to_numpy(), weights.sort_values(), raising, labelled):
        close(mr.TwoStage("score", weights=given)(cohort).estimate, 0.396, atol=5e-4)


@pytest.mark.parametrize("snps", [4, 6, 10])
@pytest.mark.parametrize(("model", "spent"), [(mr.MultivariableIVW(), 2), (mr.MultivariableEgger(), 3)])
def test_multivariable_tests_with_few_variants_refer_to_t(model, spent, snps):
    random = np.random.default_rng(0)
    beta = random.normal(random.normal(0, [0.06, 0.06, 0.015], (4000, snps, 3)), 0.005)
    row = model(mr.Traits(beta, np.full_like(beta, 0.005), names=["a", "b", "y"]), compile=False)["causal", "a", "y"]
    close(row.pvalue, 2 * stats.t.sf((row.estimate / row.se).abs(), snps - spent), rtol=1e-6)
    close((row.ci_high - row.estimate) / row.se, stats.t.isf(0.025, snps - spent), rtol=1e-6)
    assert rejected(row.pvalue) <= 0.06


def test_conditionally_weak_exposures_are_a_status_that_names_another_method():
    result = mr.MultivariableIVW()(mr.Traits.from_frame(pd.read_csv(shared("flowmr/lipids_cad.csv"))))
    table = result.to_frame()
    close([table.conditional_f.min(), table.conditional_f.max()], [0.7, 2.4], atol=0.05)
    assert (table.status == "weak_instruments").all()
    assert "flowmr" in str(result)


def test_int2mrs_laplace_interval_covers_with_four_variants():
    result = mr.Int2MR("laplace")(designs.groups(400, 0, "cpu", variants=4), compile=False)
    assert (result.status == mr.Status.OK).all()
    assert rate((result.ci_low <= 0) & (result.ci_high >= 0)) >= 0.9


def test_cml_perturbs_by_default_and_so_bears_mild_pleiotropy():
    random, shape = np.random.default_rng(0), (100, 60)
    x, direct = random.uniform(0.03, 0.08, shape), random.normal(0, 0.02, shape) * (np.arange(60) < 18)
    pairs = mr.Pairs(random.normal(x, 0.004), 0.004, random.normal(direct, 0.01), 0.01, n_exposure=1e5, n_outcome=1e5)
    default, plain = (rejected(model(pairs, compile=False).pvalue) for model in (mr.CML(), mr.CML(n_boot=0)))
    assert default <= 0.08 < plain


def best_null_pvalue(x, sx, y, sy, slopes, slope_variances, direct_variance):
    """PCMR's causality test for a given fit, with the null model maximised by SciPy from random starts."""
    x, sx, y, sy = (column[:, None, None] for column in (x, sx, y, sy))

    def evaluate(slopes, spread, direct):
        slopes, spread = slopes[:, None], spread[:, None]
        variance = sy**2 + slopes**2 * sx**2 + x**2 * spread + np.array([0, direct])
        density = np.exp(-((y - slopes * x) ** 2) / (2 * variance)) / np.sqrt(variance) + 1e-300
        share = (density / density.sum((1, 2), keepdims=True)).mean(0)
        return np.log(density.sum((1, 2))).sum(), share.sum(1), share.sum(0)

    def null(p):
        return evaluate(np.where(np.arange(2) == q.argmax(), 0, p[0]), p[1:3] * 0.03, p[3] * 1e-4)

    (whole, q, pi), random = evaluate(slopes, slope_variances, direct_variance), np.random.default_rng(0)
    starts = [[slope, *random.uniform(0, 5, 3)] for slope in slopes.repeat(3)]
    found = [optimize.minimize(lambda p: -null(p)[0], at, bounds=[(None, None)] + [(0, None)] * 3) for at in starts]
    held, q0, pi0 = null(min(found, key=lambda each: each.fun).x)
    entropy = (q - q0) @ np.log(q) + pi @ np.log(pi) - pi0 @ np.log(pi0)
    return stats.chi2.sf(2 * (whole - held + len(x) * entropy), 1)


@pytest.fixture(scope="module")
def mixed():
    """Pairs whose null likelihood often has several optima: 30% of variants have a slope, and 30% a direct effect."""
    random, shape = np.random.default_rng(1), (80, 30)
    truth = random.choice([-1, 1], shape) * (0.03 + random.exponential(0.02, shape))
    sx, sy = np.full(shape, 0.005), random.uniform(0.005, 0.015, shape)
    x, direct = random.normal(truth, sx), random.normal(0, 0.02, shape) * (random.random(shape) < 0.3)
    return x, sx, random.normal(0.25 * (random.random(shape) < 0.3) * truth + direct, sy), sy


def test_pcmrs_null_refit_reaches_the_best_optimum(mixed):
    # The last three have poorer null optima, with a p up to six times too small.
    chosen = [column[[*range(7), 25, 34, 58]] for column in mixed]
    fit = mr.PCMR(n_boot=0)(mr.Pairs(*chosen), compile=False)
    columns = [*chosen, *(each.numpy() for each in (fit.slopes, fit.slope_variances, fit.direct_variance))]
    best = np.array([best_null_pvalue(*pair) for pair in zip(*columns, strict=True)])
    assert (fit.pvalue.numpy() > best / 1.1).all()
    close(np.median(fit.pvalue.numpy() / best), 1, atol=0.01)


def test_pcmrs_intervals_agree_with_their_tests(mixed):
    x, sx, y, sy = (column[:12] for column in mixed)
    effects = np.linspace(0, 0.4, 12)[:, None]
    result = mr.PCMR(n_boot=2, n_null=0)(mr.Pairs(x, sx, y + effects * x, sy), compile=False)
    for row in (result["causal"], result["single"]):
        assert 0 < rejected(row.pvalue) < 1
        assert torch.equal(row.pvalue < 0.05, row.ci_low * row.ci_high > 0)
        assert ((row.ci_low < row.estimate) & (row.estimate < row.ci_high)).all()


@pytest.mark.parametrize("se", [0.005, 0.01, 0.02])
def test_pcmr_reports_the_piece_that_holds_the_estimate_and_flags_the_other(se):
    random = np.random.default_rng(0)
    x = random.uniform(0.1, 0.2, 41)
    y = random.normal(np.where(np.arange(41) < 20, 0.8, 0.3) * x, se)
    result = mr.PCMR(n_boot=2, n_null=0)(mr.Pairs(x, 0.005, y, se), compile=False)
    assert 0 < result.ci_low < 0.3 < result.ci_high < 0.5
    assert result.n_intervals == 2


def test_pcmrs_interval_and_row_for_schizophrenia_do_not_depend_on_the_seed(scz, scz_background):
    model = mr.PCMR(n_boot=20, n_null=0)
    first, second = (model(scz, background=scz_background, seed=seed).to_frame().iloc[0] for seed in (0, 1))
    close(first.pvalue, 0.33, atol=0.005)
    assert first.ci_low <= 0 < first.estimate < first.ci_high
    assert (first.ci_low, first.ci_high, first.preferred) == (second.ci_low, second.ci_high, "causal")
    assert mr.PCMR(n_boot=0)(scz, background=scz_background).ci_low.isnan()


def test_pcmr_prefers_the_row_that_covers_the_truth_in_the_demo():
    drawn = mr.simulate.pcmr(background=10_000)
    table = mr.PCMR(n_boot=20, n_null=0)(drawn.data, background=drawn.background).to_frame().set_index("term")
    assert table.preferred["causal"] == "causal"
    assert table.ci_low["causal"] < 0.1 < table.ci_high["causal"]
    close(table.estimate["single"], 0.168, atol=5e-4)


@pytest.mark.parametrize("share", [0.1, 0.3])
def test_pcmrs_preferred_row_holds_its_level(share):
    pairs = mr.simulate.pcmr(200, effect=0, pleiotropic_share=share, pleiotropic_effect=0.05**0.5).data
    result = mr.PCMR(n_boot=0)(pairs, compile=False)
    assert rejected(torch.where(result.preferred == 1, result["single"].pvalue, result.pvalue)) <= 0.05


def test_pcmr_adds_null_sets_while_the_pleiotropy_verdict_is_open(mixed):
    model = mr.PCMR(n_boot=30, n_null=5, n_null_boot=5)
    result = model(mr.Pairs(*(column[:6] for column in mixed)), compile=False)
    low, high = result.pleiotropy_pvalue_low, result.pleiotropy_pvalue_high
    undecided = ((low < 0.05) & (high > 0.05)) | ((low < 0.2) & (high > 0.2))
    assert (result.n_null_sets.min(), result.n_null_sets.max()) == (5, 50)
    assert (result.n_null_sets[undecided] == 50).all()


@pytest.mark.parametrize(
    "model", [mr.IVW(), mr.RAPS(), mr.CML(sample_size=1e5), mr.WeightedMedian()], ids=lambda model: model.name
)
def test_the_exposures_units_give_a_p_value_no_gradient(model):
    random, unit = np.random.default_rng(0), torch.ones((), dtype=torch.float64, requires_grad=True)
    x = random.uniform(0.05, 0.1, 30)
    result = model(mr.Pairs(torch.tensor(x) * unit, 0.004 * unit, random.normal(0.3 * x, 0.02), 0.01))
    assert result.estimate.requires_grad
    for name, power in {"estimate": -1, "ci_low": -1, "ci_high": -1, "neg_log10_p": 0}.items():
        if (value := getattr(result, name)).requires_grad:
            close(torch.autograd.grad(value, unit, retain_graph=True)[0], power * value, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("method", ["int2mr", "flowmr"])
def test_the_pyro_models_take_vectorised_particles(method):
    import pyro
    from pyro.infer import Predictive, Trace_ELBO, autoguide

    data = mr.simulate.int2mr(2).data[0] if method == "int2mr" else mr.simulate.flowmr().data
    model = mr.METHODS[method]().pyro_model(data)
    with pyro.get_param_store().scope(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        guide = autoguide.AutoNormal(model, init_scale=1e-9)  # so that every particle is the same point
        alone, together = (Trace_ELBO(num_particles=4, vectorize_particles=vectorised) for vectorised in (False, True))
        guide()
        # What is left between the two is the noise of the guide's own entropy.
        close(together.loss(model, guide), alone.loss(model, guide), atol=10)
        draws = Predictive(model, guide=guide, num_samples=5, parallel=True)()
    assert draws
    assert all(len(values) == 5 and values.isfinite().all() for values in draws.values())


@pytest.mark.parametrize("model", [mr.MultivariableIVW(), mr.MultivariableEgger()])
def test_many_variants_just_above_a_conditional_f_of_ten_do_not_invent_an_effect(model):
    random = np.random.default_rng(0)
    first = random.normal(0, 0.06, (300, 300))
    truth = np.stack([first, 0.9 * first + random.normal(0, 0.025, first.shape), 0.5 * first], -1)
    result = model(mr.Traits(random.normal(truth, 0.005), 0.005, ["a", "b", "y"]))["causal", "b", "y"]
    assert (result.conditional_f > 10).double().mean() > 0.9
    assert (result.pvalue < 0.05).double().mean() > 0.15
    assert ((result.pvalue < 0.05) & (result.status == 0)).double().mean() < 0.05


def test_arrays_take_a_panel_size_and_a_labelled_matrix_needs_names():
    x, y, ld = np.array([0.1, 0.12]), np.array([0.03, 0.04]), np.array([[1, 0.5], [0.5, 1]])
    plain, small = (mr.IVW()(mr.Pairs(x, 0.01, y, 0.01, ld=ld, panel_size=people)) for people in (None, 50))
    assert small.se > plain.se
    with pytest.raises(ValueError, match="snp="):
        mr.Pairs(x, 0.01, y, 0.01, ld=pd.DataFrame(ld, index=["b", "a"], columns=["b", "a"]))


def test_places_in_variant_names_show_close_variants():
    table = pd.DataFrame({"beta_exposure": [0.13, 0.11, 0.09], "beta_outcome": [0.04, 0.05, 0.03]})
    table = table.assign(se_exposure=0.01, se_outcome=0.01)
    for names, status in {
        ("4:9000000:A:G", "4:9020000:C:T", "4:9040000:A:C"): "correlated_variants",
        ("chr4_9000000_A_G_b38", "chr4_9020000_C_T_b38", "rs1"): "correlated_variants",
        ("4:9000000:A:G", "5:9020000:C:T", "6:9040000:A:C"): "ok",
    }.items():
        assert mr.fit(table.assign(snp=names), "ivw")["status"].tolist() == [status]


@pytest.mark.parametrize(("z", "status"), [(8, mr.Status.WEAK_INSTRUMENTS), (40, mr.Status.OK)])
def test_correlated_variants_that_are_weak_together_get_a_status(z, status):
    rng, places = np.random.default_rng(0), np.arange(30)
    ld = 0.9 ** np.abs(places[:, None] - places)
    x, y = (slope * z * ld[15] + rng.multivariate_normal(0 * places, ld, 200) for slope in (1, 0.8))
    result = mr.IVW()(mr.Pairs(x / 100, 0.01, y / 100, 0.01, ld=ld))
    assert (result.status == status).double().mean() > 0.9
    assert result.mean_f.mean().item() == pytest.approx(1 + z**2 / 30, rel=0.05)
