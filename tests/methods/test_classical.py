"""The standard estimators against the R packages, and where those go wrong, against the mathematics."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import classic, close, effects, expected, random_effects, shared
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

import torchmr as mr
from torchmr.methods.univariable import cml, debiased, egger, ivw, mode

COLUMNS = {"beta": "estimate", "pval": "pvalue", "intercept_pval": "intercept_pvalue", "q_pval": "q_pvalue"}


def matches(result, values, quantities, rtol=1e-8):
    for quantity in quantities:
        close(
            getattr(result, COLUMNS.get(quantity, quantity)),
            values[quantity],
            rtol=max(rtol, 1e-6 * ("pval" in quantity)),
            atol=0,
        )


def ratios(pairs):
    x, sx, y, sy = (values.numpy().ravel() for values in effects(pairs))
    return y / x, sy**2 / x**2, sy**2 / x**2 + y**2 * sx**2 / x**4


def test_egger():
    for (dataset, _), values in expected("egger").items():
        matches(mr.Egger()(classic(dataset)), values, set(values) - {"df"})
    for (dataset, _), values in expected("i2_gx").items():
        close(mr.Egger()(classic(dataset)).i2_gx, *values.values(), rtol=1e-8)
    ld = pd.read_csv(shared("classic/calcium_glucose_ld.csv"), index_col=0)
    (values,) = expected("egger_correlated").values()
    matches(mr.Egger()(mr.Pairs(*effects(classic("calcium_glucose")), ld=ld.to_numpy())), values, values)


def test_egger_leaves_out_a_variant_that_has_no_exposure_raising_allele():
    x, sx, y, sy = random_effects(12)
    x[3] = 0
    result = mr.Egger()(mr.Pairs(x, sx, y, sy))
    assert (result.n_snps, result.n_dropped) == (11, 1)
    close(result.pvalue, mr.Egger()(mr.Pairs(x, sx, y, sy, x != 0)).pvalue)
    assert mr.Egger()(mr.Pairs(0.1 * y.sign(), sx, y, sy)).status == mr.Status.COLLINEAR


@pytest.mark.parametrize("method", ["egger", "divw"])
def test_a_grid_matches_its_pairs(method):
    x, sx, *_ = random_effects(3, 1, 20)
    *_, y, sy = random_effects(1, 4, 20, seed=1)
    x[0, 0, :5], sy[0, 2, 3:9] = torch.nan, 0.0
    grid, flat = (mr.fit(mr.Pairs(*v), method) for v in ((x, sx, y, sy), [v.expand(3, 4, 20) for v in (x, sx, y, sy)]))
    pd.testing.assert_frame_equal(grid.iloc[:, 2:], flat.iloc[:, 2:], rtol=1e-8)


@pytest.mark.parametrize(
    ("method", "weights"), [("weighted_median", "second_order"), ("weighted_median_first_order", "first_order")]
)
def test_weighted_median(method, weights):
    for (dataset, _), values in expected(method).items():
        result = mr.WeightedMedian(weights, n_boot=5000)(classic(dataset))
        matches(result, values, ["beta"])
        close(result.se, values["se"], rtol=0.1)
        close(result.pvalue, 2 * stats.norm.sf(abs(result.estimate / result.se)), atol=0)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(3, 30))
def test_the_median_interpolates_between_weight_midpoints(seed, snps):
    pairs = mr.Pairs(*random_effects(snps, seed=seed))
    ratio, _, variance = ratios(pairs)
    weights = 1 / variance[ratio.argsort()]
    close(
        mr.WeightedMedian(n_boot=0)(pairs).estimate,
        np.interp(0.5, (weights.cumsum() - weights / 2) / weights.sum(), np.sort(ratio)),
    )


def true_mode(pairs, weighted):
    ratio, _, variance = ratios(pairs)
    h = 0.9 * min(ratio.std(ddof=1), 1.4826 * stats.median_abs_deviation(ratio)) * len(ratio) ** -0.2

    def density(at):
        return (stats.norm.pdf((np.asarray(at)[..., None] - ratio) / h) / (variance if weighted else 1)).sum(-1)

    grid = (ratio[:, None] + h * np.linspace(-1, 1, 21)).ravel()
    best = grid[density(grid).argmax()]
    return optimize.minimize_scalar(
        lambda at: -density(at), bounds=(best - h / 9, best + h / 9), options={"xatol": 1e-10}
    ).x, h


@pytest.mark.parametrize("method", ["simple_mode", "weighted_mode"])
def test_modes(method):
    for (dataset, _), values in expected(method).items():
        pairs = classic(dataset)
        result, (wanted, h) = mr.METHODS[method](n_boot=3000)(pairs), true_mode(pairs, method == "weighted_mode")
        close(result.estimate, wanted, atol=1e-6)
        step = (np.ptp(ratios(pairs)[0]) + 6 * h) / 511
        close(result.estimate, values["beta"], atol=step)
        # A grid as coarse as the bandwidth inflates the peers' standard error; the next test shows that.
        assert (0.8 * values["se"] if step < 0.1 * h else 0) < result.se < 1.2 * values["se"]
        close(result.pvalue, 2 * stats.t.sf(abs(result.estimate / result.se), result.n_snps - 1), atol=0)


def test_the_peers_standard_error_is_their_grids_and_ours_the_true_modes():
    pairs, generator = classic("hdl_chd"), np.random.default_rng(0)
    ratio, _, variance = ratios(pairs)

    def modes(drawn):
        h = 0.9 * min(drawn.std(ddof=1), 1.4826 * stats.median_abs_deviation(drawn)) * len(drawn) ** -0.2
        grids = (
            np.linspace(drawn.min() - 3 * h, drawn.max() + 3 * h, 512),
            (drawn[:, None] + h * np.linspace(-1, 1, 15)).ravel(),
        )
        return [grid[(np.exp(-(((grid[:, None] - drawn) / h) ** 2) / 2) / variance).sum(1).argmax()] for grid in grids]

    found = [modes(generator.normal(ratio, np.sqrt(variance))) for _ in range(1000)]
    coarse, fine = 1.4826 * stats.median_abs_deviation(found)
    close(coarse, expected("weighted_mode")["hdl_chd", "TwoSampleMR"]["se"], rtol=0.2)
    close(mr.WeightedMode(n_boot=3000)(pairs).se, fine, rtol=0.15)


@pytest.mark.parametrize("model", [mr.SimpleMode(n_boot=200), mr.WeightedMode(n_boot=200)], ids=["simple", "weighted"])
def test_the_modes_interval_holds_its_level_with_weak_variants(model):
    result = model(mr.simulate.lova(400, effect=0, variants=30, sample_size=5000, scenario=1).data)
    assert (result.pvalue < 0.05).double().mean() <= 0.05


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(4, 80), st.booleans())
def test_the_mode_is_the_true_maximum(seed, snps, weighted):
    x, sx, y, sy = random_effects(snps, seed=seed)
    pairs = mr.Pairs(x * (torch.arange(snps) % 5 + 0.2), sx, y, sy)
    close(
        (mr.WeightedMode if weighted else mr.SimpleMode)(n_boot=0)(pairs).estimate,
        true_mode(pairs, weighted)[0],
        atol=1e-6,
    )


def test_one_weak_variant_does_not_move_the_mode():
    close(mr.WeightedMode(n_boot=0)(classic("bmi_cad")).estimate, 0.426, atol=0.001)
    x, sx, y, sy = effects(classic("ldl_chd"))
    for weak in (1e-5, 0.0):
        x[0, 23] = weak
        close(mr.WeightedMode(n_boot=0)(mr.Pairs(x, sx, y, sy)).estimate, 2.95, atol=0.15)


@pytest.mark.parametrize("model", [mr.SimpleMode(n_boot=300), mr.WeightedMode(n_boot=300)], ids=["simple", "weighted"])
def test_the_quick_search_of_redraws_gives_the_full_searchs_standard_error(model, monkeypatch):
    for dataset in ("bmi_sbp", "hdl_chd", "ldl_chd"):
        quick = model(classic(dataset)).se
        with monkeypatch.context() as patch:
            patch.setattr(mode, "REDRAW_SEARCH", (256, 8, 20))
            close(quick, model(classic(dataset)).se, rtol=0.02)


@pytest.mark.parametrize(("method", "overdispersion"), [("divw", True), ("divw_no_overdispersion", False)])
def test_debiased_ivw(method, overdispersion):
    for (dataset, _), values in expected(method).items():
        matches(mr.DebiasedIVW(overdispersion)(classic(dataset)), values, values)
    assert mr.DebiasedIVW()(mr.Pairs([0.1, -0.1, 0.2], 1.0, [1, 2, 3], 1.0)).status == mr.Status.WEAK_INSTRUMENTS


@pytest.mark.parametrize("loss", ["l2", "huber"])
def test_raps(loss):
    for (dataset, _), values in expected(f"raps_{loss}_overdispersed").items():
        matches(mr.RAPS(loss)(classic(dataset)), values, values, rtol=1e-5)
    for (dataset, _), values in expected(f"raps_{loss}_overdispersed_profile").items():
        result = mr.RAPS(loss, equations="profile")(classic(dataset))
        close(result.estimate, values["beta"], atol=0.01 * values["se"])
        close(result.se, values["se"], rtol=0.005)
        close(result.tau2, values["tau2"], rtol=0.01, atol=1e-7)
    for (dataset, _), values in expected("raps_l2").items():
        matches(mr.RAPS("l2", overdispersion=False)(classic(dataset)), values, values, rtol=1e-5)


@pytest.mark.parametrize("method", ["raps", "conmix"])
def test_small_outcome_units_change_nothing(method):
    x, sx, y, sy = effects(classic("ldl_chd"))
    before, after = (mr.METHODS[method]()(mr.Pairs(x, sx, y * unit, sy * unit)) for unit in (1, 1e-3))
    close([after.estimate * 1e3, after.ci_low * 1e3], [before.estimate, before.ci_low], rtol=1e-7)


def test_raps_converges_on_weak_null_and_pleiotropic_data():
    for options in (
        {"sample_size": 3000},
        {"scenario": 1, "effect": 0},
        {"scenario": 2, "invalid_share": 0.7, "variants": 10},
    ):
        assert (mr.RAPS()(mr.simulate.lova(500, **options).data).status == mr.Status.OK).double().mean() >= 0.998


def with_all_variants(pairs, low, high, pvalue=0):
    """Without heterogeneity, the mixture also accepts what the fit to all variants accepts."""
    ratio, variance, _ = ratios(pairs)
    mean, se = np.average(ratio, weights=1 / variance), (1 / variance).sum() ** -0.5
    if stats.chi2.sf(((ratio - mean) ** 2 / variance).sum(), len(ratio) - 1) <= 0.05:
        return low, high, pvalue
    ends = stats.norm.interval(0.95, mean, se)
    return min(low, ends[0]), max(high, ends[1]), max(pvalue, 2 * stats.norm.sf(abs(mean / se)))


def test_contamination_mixture():
    for (dataset, _), values in expected("conmix").items():
        result = mr.ConMix()(classic(dataset))
        low, high, _ = with_all_variants(classic(dataset), values["ci_lower"], values["ci_upper"])
        close([result.estimate, result.ci_low, result.ci_high], [values["beta"], low, high], atol=0.0105)
        close(result.psi, values["psi"], rtol=1e-8)
        assert (result.n_valid, result.n_intervals) == (values["n_valid"], values["n_intervals"])


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(3, 25))
def test_the_mixtures_maximum_set_and_p_value_match_a_fine_grid(seed, snps):
    pairs = mr.Pairs(*random_effects(snps, seed=seed))
    (ratio, variance, _), grid, result = ratios(pairs), np.arange(-30_000, 40_000) * 1e-4, mr.ConMix()(pairs)
    invalid = stats.norm.logpdf(ratio, 0, np.sqrt(2.25 * ratio.var(ddof=1) + variance))
    profile = 2 * np.maximum(stats.norm.logpdf(ratio, grid[:, None], np.sqrt(variance)), invalid).sum(1)
    close(result.estimate, grid[profile.argmax()], atol=1e-4)
    valid = result.valid.numpy()
    dispersion = max(1, ((ratio - result.estimate.item()) ** 2 / variance)[valid].sum() / max(1, valid.sum() - 1))
    inside = profile.max() - profile < 3.841459 * dispersion
    assert result.n_intervals == max(1, (np.diff(inside.astype(int)) == 1).sum())
    # Dividing by the dispersion makes the test agree with the set. The R package multiplies.
    pvalue = stats.chi2.sf((profile.max() - profile[30_000]) / dispersion, 1)
    *ends, pvalue = with_all_variants(pairs, *grid[inside][[0, -1]], pvalue)
    close([result.ci_low.clamp(min=-3), result.ci_high.clamp(max=4)], ends, atol=2e-4)
    close(result.pvalue, pvalue, rtol=1e-3, atol=0)


def test_cml():
    for method, term in (("cml_ma_bic", "causal"), ("cml_bic", "bic")):
        for (dataset, _), values in expected(method).items():
            result = mr.CML(values["n"], n_boot=0)(classic(dataset))
            matches(result[term], values, ["beta", "se"], rtol=1e-5)
            close(
                result[term].neg_log10_p, -np.log10(max(values["pval"], 1e-300)), rtol=1e-4 if values["pval"] else 1e9
            )
            assert values.get("n_invalid", result.n_invalid) == result.n_invalid == result.n_snps - result.valid.sum()


def test_cml_skips_only_models_without_weight_and_needs_a_sample_size(monkeypatch):
    pairs = classic("bmi_sbp")
    pruned = mr.CML()(pairs)
    monkeypatch.setattr(cml, "NEGLIGIBLE", 1e9)
    close(pruned.estimate, mr.CML(47_675)(pairs).estimate, rtol=1e-6)
    with pytest.raises(ValueError, match="sample size"):
        mr.CML()(classic("ldl_chd"))


def test_data_perturbation_widens_cmls_interval_towards_its_coverage():
    data = mr.simulate.lova(100, variants=20, scenario=2, invalid_share=0.5).data
    plain, perturbed = (mr.CML(n_boot=n_boot)(data) for n_boot in (0, 40))
    assert perturbed.se.median() > plain.se.median()
    assert ((perturbed.ci_low < 0.2) & (perturbed.ci_high > 0.2)).double().mean() >= 0.9


def test_presso():
    for (dataset, _), values in expected("presso").items():
        pairs = classic(dataset)
        result = mr.PRESSO()(pairs)
        close(result.rss_observed, values["rss_observed"], rtol=1e-8)
        matches(result["raw"], {name: values[f"raw_{name}"] for name in ("beta", "se", "pval")}, ["beta", "se", "pval"])
        close(result.global_pvalue, values["global_pval"], atol=0.005 + 4 * np.sqrt(values["global_pval"] / 500))
        recorded = sorted(int(row) - 1 for name, row in values.items() if name.startswith("outlier_row"))
        limit = result.outlier_pvalue[0]
        assert (limit[recorded] < 0.15).all()
        assert set((limit < 0.01).nonzero()[:, 0].tolist()) <= set(recorded)
        if recorded and result.outlier[0].nonzero()[:, 0].tolist() == recorded:
            corrected = {name: values[f"corrected_{name}"] for name in ("beta", "se", "pval")}
            matches(result, corrected | values, ["beta", "se", "pval", "distortion_percent"])
            close(result.distortion_pvalue, values["distortion_pval"], atol=0.07)


def test_presso_resolves_outliers_among_many_variants_and_holds_its_level():
    close(mr.PRESSO()(classic("bmi_sbp")).outlier_pvalue[0, [2, 105]], [0.139, 0.016], atol=0.001)
    x, sx, y, sy = effects(mr.simulate.lova(scenario=1, variants=2000).data)
    y[0, :5] += 12 * sy[0, :5]
    assert mr.PRESSO()(mr.Pairs(x, sx, y, sy)).outlier[0].nonzero()[:, 0].tolist() == [0, 1, 2, 3, 4]
    null = mr.PRESSO(n_boot=200)(mr.simulate.lova(1000, scenario=1, variants=30).data)
    assert 0.025 < (null.global_pvalue < 0.05).double().mean() < 0.08


@pytest.mark.parametrize(
    ("method", "model"),
    [
        ("mvmr_ivw", mr.MultivariableIVW()),
        ("mvmr_ivw_fe", mr.MultivariableIVW("fixed")),
        ("mvmr_egger", mr.MultivariableEgger()),
    ],
)
def test_multivariable(method, model):
    for (dataset, _), values in expected(method).items():
        traits = mr.Traits.from_frame(pd.read_csv(shared(f"classic/{dataset}.csv")))
        result = model(traits)
        for name in traits.names[:-1]:
            own = {quantity: values[f"{quantity}_{name}"] for quantity in ("beta", "se", "pval")}
            pvalue, t = own.pop("pval"), abs(own["beta"] / own["se"])
            if method != "mvmr_ivw_fe":  # the R package takes the normal tail, although the spread is estimated
                pvalue = 2 * stats.t.sf(t, result.n_snps.item() - len(traits.names) + (method == "mvmr_ivw"))
            close(result["causal", name, "outcome"].pvalue, pvalue, rtol=1e-6, atol=1e-15)
            matches(result["causal", name, "outcome"], own, own)
        matches(result, values, set(values) & {"q", "intercept", "intercept_se"})
        if "intercept" in values:
            t = abs(values["intercept"] / values["intercept_se"])
            close(result.intercept_pvalue, 2 * stats.t.sf(t, result.n_snps.item() - len(traits.names)), rtol=1e-6)


def test_collinear_exposures_are_a_status():
    x, sx, y, _ = random_effects(10)
    assert mr.MultivariableIVW()(mr.Traits(torch.stack([x, 2 * x, y], 1), sx[:, None])).status == mr.Status.COLLINEAR


def test_the_standard_set_shares_its_work_and_changes_no_answer(monkeypatch):
    x, sx, y, sy = random_effects(4, 30)
    pairs = mr.Pairs(x, sx, y, sy, torch.arange(30) < torch.tensor([[30], [2], [17], [3]]))
    calls = []
    for owner, name in ((mode, "perturb"), (ivw, "block_sums"), (egger, "block_sums"), (debiased, "block_sums")):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments, f=original, n=name: (calls.append(n), f(*arguments))[1])
    table = mr.fit(pairs)
    assert sorted(calls) == ["block_sums", "perturb"]
    assert table.method[:5].tolist() == ["ivw", "egger", "weighted_median", "simple_mode", "weighted_mode"]
    for method, rows in table.groupby("method"):
        alone = mr.METHODS[method]()(pairs).to_frame()
        pd.testing.assert_frame_equal(rows[alone.columns].reset_index(drop=True), alone)
    assert mr.fit(mr.simulate.flowmr().data).method.unique().tolist() == ["mv_ivw", "mv_egger"]


def test_the_default_set_with_ld_and_a_perfect_fit():
    x, sx, y, sy = random_effects(8)
    assert mr.fit(mr.Pairs(x, sx, y, sy, ld=torch.eye(8))).method.tolist() == ["ivw", "egger"]
    perfect = mr.Pairs(x, sx, 2 * x, sy)
    close(mr.PRESSO()(perfect).se, mr.IVW()(perfect).se)
