import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_uniform_ranks, close, shared, stock_nuts, train
from scipy import optimize, special, stats

import torchmr as mr
from torchmr.engine.likelihood import flat_block
from torchmr.inference.draws import Draws
from torchmr.inference.objective import Objective
from torchmr.methods.flowmr import method
from torchmr.methods.flowmr.network import Network
from torchmr.methods.flowmr.posterior import Estimates, FlowPosterior
from torchmr.methods.flowmr.priors import empirical_priors
from torchmr.methods.flowmr.selection import Passing

LAPLACE = mr.FlowMR("laplace")
# Direct effects as (mean, sd), from long Gibbs runs of the model; and from the authors' package, which shrinks more.
BMI = {
    ("bmi_age8", "bmi_adult"): (0.687, 0.085, 0.664),
    ("bmi_age8", "t2d"): (0.468, 0.278, 0.449),
    ("bmi_adult", "t2d"): (0.476, 0.275, 0.473),
}
LIPIDS = {
    "ldl_adult": [(0.823, 0.049), (0.069, 0.043), (0.222, 0.069)],
    "hdl_adult": [(0.026, 0.030), (0.643, 0.036), (-0.240, 0.066)],
    "tg_adult": [(0.070, 0.039), (-0.061, 0.035), (0.951, 0.084)],
    "cad": [(-0.047, 0.081), (0.295, 0.147), (-0.646, 0.253), (0.463, 0.077), (-0.452, 0.209), (0.656, 0.231)],
}


@pytest.fixture(scope="module")
def bmi():
    return mr.Traits.from_frame(pd.read_csv(shared("flowmr/bmi_t2d.csv")))


@pytest.fixture(scope="module")
def fitted(bmi):
    return mr.FlowMR(second_stage=False, target_ess=2000)(bmi)


@pytest.fixture(params=["summed", "sampled"])
def slabs(request, monkeypatch):
    """Run a test with the slab indicators summed out, and with them sampled as for many traits."""
    monkeypatch.setattr(method, "SAMPLED_FROM", 2 if request.param == "sampled" else 99)


@pytest.mark.usefixtures("slabs")
def test_bmi_and_diabetes(bmi):
    result = mr.FlowMR(second_stage=False)(bmi)
    assert result.status == mr.Status.OK
    assert result.estimate == result.direct("bmi_age8", "t2d").estimate
    for edge, (mean, sd, authors) in BMI.items():
        close(result.direct(*edge).estimate, mean, atol=0.15 * sd)
        close(result.direct(*edge).estimate, authors, atol=0.6 * sd)
        close(result.direct(*edge).se, sd, rtol=0.12)


def test_lipids_and_heart_disease():
    frame = pd.read_csv(shared("flowmr/lipids_cad.csv")).query("pval_selection < 1e-6")
    traits = mr.Traits.from_frame(frame, stages=[0, 0, 0, 1, 1, 1, 2])
    result = mr.FlowMR(second_stage=False, target_ess=600)(traits)
    assert (result.status, result.n_snps) == (mr.Status.OK, 179)
    assert len(result.to_frame()) == 3 * 15
    for outcome, row in LIPIDS.items():
        for exposure, (mean, sd) in zip(traits.names, row, strict=False):
            close(result.direct(exposure, outcome).estimate, mean, atol=0.15 * sd)
            close(result.direct(exposure, outcome).se, sd, rtol=0.12)


def test_effects_by_name_are_consistent(bmi, fitted):
    child, adult, outcome = bmi.names
    for result in (fitted, LAPLACE(bmi)):
        direct, indirect, total = (getattr(result, term)(child, outcome) for term in ("direct", "indirect", "total"))
        close(direct.estimate + indirect.estimate, total.estimate)
        for column in ("estimate", "se", "ci_low", "ci_high"):
            close(getattr(result.path(child, adult, outcome), column), getattr(indirect, column))
            close(getattr(result.path(child, outcome), column), getattr(direct, column))
        share = result.proportion_mediated(child, outcome)
        close(share.estimate, indirect.estimate / total.estimate, rtol=0.05)
        assert share.ci_low < share.estimate < share.ci_high
        close(result.proportion_mediated(child, outcome, via=adult).ci_high, share.ci_high)
        assert result.indirect(child, adult).to_frame()[["estimate", "pvalue"]].values.tolist() == [[0, 1]]
    with pytest.raises(ValueError, match="not of a later stage"):
        fitted.path(adult, child)
    with pytest.raises(ValueError, match="The traits are: bmi_age8"):
        fitted.total("height", outcome)


def test_the_table_the_summary_and_arviz(fitted):
    table = fitted.to_frame()
    assert table.iloc[0][["exposure", "outcome", "term"]].tolist() == ["bmi_age8", "t2d", "direct"]
    assert (table.ess >= 2000).all()
    assert (table.r_hat < 1.01).all()
    assert "conditional F: bmi_age8" in fitted.summary()
    pytest.importorskip("arviz")
    close(float(fitted.to_arviz().posterior["direct"].sel(edge="bmi_age8 -> t2d").mean()), fitted.estimate)


def test_the_priors_are_a_hundred_em_steps(bmi):
    beta, noise = bmi.beta[0, :, 0].numpy(), bmi.se[0, :, 0].numpy() ** 2
    share, variances = 0.05, np.array([0.1, 100]) * np.mean(beta**2)

    def best(weights, last):
        def loss(ratio):
            return (weights * (np.log(ratio * last + noise) + beta**2 / (ratio * last + noise))).sum()

        return last * optimize.minimize_scalar(loss, bounds=(0, 10), options={"xatol": 1e-9}).x

    for _ in range(100):
        joint = np.array([[1 - share], [share]]) * stats.norm.pdf(beta, 0, np.sqrt(variances[:, None] + noise))
        weights = joint / joint.sum(0)
        share, variances = weights[1].mean(), np.array([best(*own) for own in zip(weights, variances, strict=True)])
    result = mr.FlowMR("laplace", second_stage=False)(bmi)
    close([result.prior_share[0, 0], result.prior_spike[0, 0], result.prior_slab[0, 0]], [share, *variances], rtol=1e-3)
    assert (result.prior_unit == 1).all()


def test_a_noisy_childhood_gwas_gives_no_false_direct_effect():
    generator, se = np.random.default_rng(0), np.array([0.02, 0.004, 0.005])
    own = generator.normal(size=(12, 300, 3)) * [0.02, 0.01, 0.002]
    beta = generator.normal(own + own[..., :1] * [0, 0.8, -0.5], se)
    result = mr.FlowMR(target_ess=100)(mr.Traits(beta, np.ones_like(beta) * se, ["child", "adult", "outcome"]))
    assert (result.selection_z == 0).all()
    for exposure, truth in (("adult", 0.0), ("child", -0.5)):
        row = result.direct(exposure, "outcome")
        assert ((row.ci_low < truth) & (row.ci_high > truth)).sum() >= 11
        close(row.estimate.median(), truth, atol=0.09)


def test_the_chance_of_passing_the_threshold_matches_a_count():
    generator, spike, slab, share = np.random.default_rng(0), [0.1, 2.0], [3.0, 30.0], [0.2, 0.1]
    own = generator.normal(size=(400_000, 2)) * np.sqrt(np.where(generator.random((400_000, 2)) < share, slab, spike))
    z = generator.normal(own + own[:, :1] * [0, 0.7], [2, 1]) / [2, 1]
    hyper = torch.tensor(np.c_[np.log(spike), np.log(slab), special.logit(share)])
    mixing = torch.tensor([[1, 0], [0.7, 1]], dtype=torch.float64)
    passing = Passing(mixing[None], hyper[None], hyper.new_tensor([[4, 1]]), hyper.new_tensor([4]))
    close(passing.log_chance().exp(), (abs(z).max(1) > 4).mean(), rtol=0.02)


def test_the_likelihood_is_the_stated_mixture_and_trains():
    data = mr.simulate.flowmr(traits=4, variants=150, overlap=0.3).data[0]
    likelihood = mr.FlowMR().likelihood(data)
    train(likelihood, data, 200)
    with torch.no_grad():
        total, density = torch.eye(4) + likelihood.total, 0
        close(likelihood.direct, torch.eye(4) - total.inverse())
        for choice in itertools.product((0, 1), repeat=4):
            weight = torch.where(torch.tensor(choice) > 0, likelihood.slab_share, 1 - likelihood.slab_share).prod()
            covariance = total @ likelihood.variances[range(4), choice].diag() @ total.T
            covariance += data.se[0] * data.noise_corr * data.se[0, :, None]
            density += weight.item() * stats.multivariate_normal.pdf(data.beta, cov=covariance)
        close(likelihood(data), np.log(density).sum())
    result = LAPLACE(data).direct("trait_2", "trait_3")
    close(likelihood.direct[2, 1], result.estimate, atol=result.se.item())


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("sampled", [False, True])
def test_hand_written_derivatives_match_autograd(sampled, wide):
    data = mr.simulate.flowmr(2, traits=4, variants=60, overlap=0.3).data
    block = flat_block(data)
    priors = empirical_priors(block.stacked("beta"), block.stacked("se") ** 2, block["mask"])
    draws = Draws(torch.arange(2)) if sampled else None
    estimates = Estimates.of(block, block["noise_corr"])._replace(z=torch.tensor([4.0, 2.5], dtype=torch.float64))
    problems = FlowPosterior(Network((0, 0, 1, 2)), estimates, priors, wide, draws).problems
    if sampled:
        problems.data[-1][..., :9:2] = 1
    wanted = Objective.derivatives(problems.objective, problems.start, *problems.data)
    for found, reference in zip(problems.objective.derivatives(problems.start, *problems.data), wanted, strict=True):
        close(found, reference, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"second_stage": False}])
def test_gradcheck_through_the_priors_and_a_change_of_units(options):
    data = mr.simulate.flowmr(variants=150).data
    scale = torch.tensor([1, 1, 2.5], dtype=torch.float64)

    def estimates(beta, se):
        return mr.FlowMR("laplace", **options)(mr.Traits(beta, se)).effects

    leaves = [(values * scale).requires_grad_() for values in (data.beta, data.se)]
    assert torch.autograd.gradcheck(estimates, leaves, eps=1e-7, atol=1e-4, rtol=1e-3, fast_mode=True)


def test_stock_nuts_on_the_pyro_model_agrees():
    data = mr.simulate.flowmr(traits=2, variants=200).data
    result = mr.FlowMR(target_ess=1000)(data)
    start = {"variances": torch.stack([result.prior_spike, result.prior_slab], 2), "total": result.effects}
    draws = stock_nuts(mr.FlowMR().pyro_model(data), 200, start)
    close(draws["total"].mean(), result.estimate, atol=0.3 * result.se.item())
    close(draws["total"].std(), result.se, rtol=0.2)
    close(draws["slab_share"].mean((0, 1)), result.draws()["slab_share"].mean((0, 1)), rtol=0.2)


@pytest.mark.usefixtures("slabs")
def test_simulation_based_calibration():
    generator, sets, snps = np.random.default_rng(0), 150, 25
    total = generator.normal(size=(sets, 3)) * np.sqrt(stats.invgamma.rvs(2, scale=0.5, size=(sets, 1), random_state=1))
    sds = np.sqrt(stats.invgamma.rvs(3, scale=2 * np.array([0.01, 1.0]), size=(sets, 3, 2), random_state=2))
    share = generator.beta(2, 2 / 0.3 - 2, (sets, 3))
    own = np.where(generator.random((sets, snps, 3)) < share[:, None], sds[:, None, :, 1], sds[:, None, :, 0])
    matrix = np.eye(3) + Network((0, 1, 2)).matrix(torch.from_numpy(total)).numpy()
    correlation = np.where(np.eye(3), 1, 0.3)
    beta = (own * generator.normal(size=own.shape)) @ matrix.mT
    beta += 0.15 * generator.multivariate_normal(np.zeros(3), correlation, (sets, snps))
    model = mr.FlowMR(slab_share=0.3, spike_variance=0.01, slab_variance=1.0, target_ess=60, max_draws=600)
    result = model(mr.Traits(beta, 0.15, noise_corr=correlation))
    assert (result.status == mr.Status.OK).double().mean() > 0.7
    for name, truth in (("total", total), ("spike_sd", sds[..., 0]), ("slab_sd", sds[..., 1]), ("slab_share", share)):
        assert_uniform_ranks(result, name, torch.from_numpy(truth))


def test_coverage_in_the_papers_design():
    data = mr.simulate.flowmr(100).data
    result = LAPLACE(data)
    for term, a, b, truth in (
        ("direct", 0, 1, 0.7),
        ("direct", 0, 2, 0.3),
        ("direct", 1, 2, 1),
        ("indirect", 0, 2, 0.7),
    ):
        row = result[term, data.names[a], data.names[b]]
        assert ((row.ci_low < truth) & (row.ci_high > truth)).double().mean() >= 0.9
    # Choosing variants for the adult trait must not inflate the child's effect on it.
    close(result.direct("child", "adult").estimate.mean(), 0.7, atol=0.05)
    close(result.selection_z, 5.45)


def test_other_units_hardly_change_the_effects():
    data = mr.simulate.flowmr(4).data
    plain = LAPLACE(data)
    for scale in 1 + torch.cat([19 * torch.eye(3), -0.95 * torch.eye(3)]).double():
        result = LAPLACE(mr.Traits(data.beta * scale, data.se * scale, data.names, mask=data.mask))
        moved = result.effects / Network(data.stages).ratios(scale) - plain.effects
        assert (moved.abs() < 0.25 * plain.covariance.diagonal(dim1=1, dim2=2).sqrt()).all()


def test_many_traits_need_hmc_and_find_the_truth():
    simulation = mr.simulate.flowmr(traits=9, variants=120)
    data, result = simulation.data, mr.FlowMR(target_ess=50, max_draws=400)(simulation.data)
    truth = Network(data.stages).along_edges(simulation.truth["total"])
    assert (
        (result.effects - truth).abs() < 2 * result.covariance.diagonal(dim1=1, dim2=2).sqrt()
    ).double().mean() > 0.85
    for refused in (LAPLACE, mr.FlowMR().likelihood, mr.FlowMR().pyro_model):
        with pytest.raises(ValueError, match="up to 8 traits"):
            refused(data)


def test_noise_correlation_from_a_background():
    simulation = mr.simulate.flowmr(overlap=0.5, background=40_000)
    data, background = mr.Traits(simulation.data.beta, simulation.data.se, simulation.data.names), simulation.background
    null = (background.beta / background.se).abs() < 0.6745
    # Filtering on one trait is harmless. Filtering on all of them would turn 0.5 into about 0.09.
    for mask in (None, null[..., 0]):
        result = LAPLACE(data, background=mr.Traits(background.beta, background.se, data.names, mask=mask))
        close(result.noise_corr[0, 0], simulation.data.noise_corr[0], atol=0.04)
    filtered = mr.Traits(background.beta, background.se, data.names, mask=null.all(2))
    assert LAPLACE(data, background=filtered).status == mr.Status.BACKGROUND_FILTERED
    with pytest.raises(ValueError, match="The background has trait_1"):
        LAPLACE(data, background=mr.Traits(background.beta, background.se))
    copies = mr.Traits(background.beta[..., :1].expand(-1, -1, 3), background.se[..., :1], data.names)
    assert torch.linalg.eigvalsh(LAPLACE(data, background=copies).noise_corr).min() > 0.009


def test_conditional_f():
    generator = np.random.default_rng(0)
    first, other, noise = generator.normal(size=2000), generator.normal(size=2000), generator.normal(size=(2000, 3))

    def strength(*columns):
        return LAPLACE(mr.Traits(np.column_stack(columns) + 0.1 * noise[:, : len(columns)], 0.1)).strength

    close(strength(first, other), np.mean((first / 0.1 + noise[:, 0]) ** 2))
    close(strength(first, other, first), 101, rtol=0.1)
    close(strength(first, 2 * first, other), 1, rtol=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stages": [0, 2, 1]}, r"out of order: trait_3 \(stage 1\) comes after trait_2"),
        ({"stages": [0, 0, 0]}, "two or more stages"),
        ({"stages": [0, 1]}, "a number for each trait"),
        ({"names": ["a", "b", "a"]}, "distinct names"),
        ({"noise_corr": [[1, 0.9, -0.9], [0.9, 1, 0.9], [-0.9, 0.9, 1]]}, "not positive definite"),
        ({"noise_corr": 2 * np.eye(3)}, "1 on its diagonal"),
        ({"noise_corr": np.eye(2)}, "noise_corr"),
    ],
)
def test_wrong_traits_say_why(options, message):
    with pytest.raises(ValueError, match=message):
        mr.Traits(np.ones((10, 3)), np.ones((10, 3)), **options)


def test_a_labelled_correlation_matrix_is_matched_by_name():
    matrix = pd.DataFrame([[1, 0.1, 0.2], [0.1, 1, 0.3], [0.2, 0.3, 1]], list("cab"), list("cab"))
    close(mr.Traits(np.ones((10, 3)), 1.0, list("abc"), noise_corr=matrix).noise_corr[0], [1, 0.3, 0.1])


def test_a_ragged_table_of_problems():
    data = mr.simulate.flowmr(3, variants=200).data
    frame = data.to_frame().drop(columns="exposure").assign(outcome=lambda f: "study " + (f.index // 40).astype(str))
    table = mr.fit(frame, LAPLACE)
    assert table.problem.unique().tolist() == frame.outcome.unique().tolist()
    close(table.estimate[9], LAPLACE(mr.Traits.from_frame(frame[40:80])).estimate, rtol=1e-6)
