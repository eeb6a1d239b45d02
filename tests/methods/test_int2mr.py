import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_uniform_ranks, close, effects, shared, stock_nuts, train
from scipy import stats

import torchmr as mr
from torchmr.engine.likelihood import flat_block
from torchmr.inference.objective import Objective
from torchmr.methods.int2mr.posterior import Int2Posterior, Prior

SHARES = {"combined": 0.5, "group0": 0, "group1": 1}
LAPLACE = mr.Int2MR("laplace")


@pytest.fixture(scope="module")
def table():
    return pd.read_csv(shared("int2mr/example.csv"))


@pytest.fixture(scope="module")
def example(table):
    return mr.GroupedPairs.from_frame(table, SHARES)


@pytest.fixture(scope="module")
def fitted(example):
    return mr.Int2MR(target_ess=4000)(example)


@pytest.mark.parametrize("inference", ["hmc", "laplace"])
@pytest.mark.parametrize(
    ("studies", "prior", "group0", "interaction"),
    [
        (3, "inverse_gamma", (0.2008, 0.0391), (-0.1422, 0.0690)),  # the authors' Stan model
        (3, "inverse_gamma", (0.1984, 0.0381), (-0.1403, 0.0686)),  # importance sampling
        (3, "scaled", (0.200, 0.025), (-0.141, 0.046)),
        (2, "inverse_gamma", (0.1919, 0.0443), (-0.1448, 0.0706)),
        (2, "scaled", (0.1941, 0.0283), (-0.1477, 0.0480)),
    ],
)
def test_reference_posteriors(table, inference, studies, prior, group0, interaction):
    data = mr.GroupedPairs.from_frame(table, dict(list(SHARES.items())[-studies:]))
    result = mr.Int2MR(inference, prior=prior, target_ess=3000)(data)
    assert result.status == mr.Status.OK
    for term, (mean, sd) in (("group0", group0), ("interaction", interaction)):
        close(result[term].estimate, mean, atol=0.15 * sd)
        close(result[term].se, sd, rtol=0.1)


def test_the_default_gives_the_same_p_in_other_units_and_the_authors_prior_does_not(example):
    small = mr.GroupedPairs(*(0.1 * values for values in effects(example)), example.proportion)
    for inference in ("hmc", "laplace"):
        close(mr.Int2MR(inference)(small).pvalue, mr.Int2MR(inference)(example).pvalue, rtol=1e-4)
    authors = mr.Int2MR("laplace", prior="inverse_gamma")
    assert authors(example).pvalue < 0.05
    assert authors(small).pvalue > 0.5


def test_the_diagnostics_and_the_draws(fitted):
    row = fitted.to_frame().iloc[0]
    assert (row.term, row.status, row.overlap, row.divergences) == ("interaction", "ok", "assumed_none", 0)
    assert row.ess >= 4000
    assert row.r_hat < 1.01
    draws = fitted.draws()
    assert draws["direct_sd"].shape == (16, row.n_draws / 16, 3)
    close(draws["group1"].mean(), fitted["group1"].estimate)
    arviz = pytest.importorskip("arviz")
    exported = fitted.to_arviz()
    assert exported.posterior["direct_sd"].coords["study"].values.tolist() == list(SHARES)
    close(float(arviz.ess(exported)["interaction"]), row.ess, rtol=0.02)


def test_contrasts_and_the_joint_test(example, fitted):
    for result in (fitted, LAPLACE(example)):
        for column in ("estimate", "se", "ci_low", "pvalue"):
            close(getattr(result.contrast(1, 1), column), getattr(result["group1"], column))
            close(getattr(result.contrast(group1=1, group0=-1), column), getattr(result, column))
        mean, covariance = result.effects[0].numpy(), result.covariance[0].numpy()
        statistic = mean @ np.linalg.solve(covariance, mean) / 2
        close(result.joint_pvalue, stats.f.sf(statistic, 2, result.n_snps.item() - 1), rtol=1e-6, atol=0)
        assert result.contrast(1, 0.3).to_frame().term.tolist() == ["contrast"]
    with pytest.raises(ValueError, match="no draws"):
        LAPLACE(example).draws()


def test_too_few_draws_is_a_status(example):
    assert mr.Int2MR(max_draws=200)(example).status == mr.Status.POOR_MIXING


def test_stock_nuts_on_the_pyro_model_agrees(example, fitted):
    start = {"sd": torch.tensor([[0.15, 0.01, 0.01, 0.01]], dtype=torch.float64)}
    draws = stock_nuts(mr.Int2MR().pyro_model(example), 300, start)
    for name in ("group0", "interaction"):
        close(draws[name].mean(), fitted[name].estimate, atol=0.3 * fitted[name].se.item())
        close(draws[name].std(), fitted[name].se, rtol=0.2)
    close(draws["sd"][:, 0, 1:].mean(0), fitted.draws()["direct_sd"].mean((0, 1)), rtol=0.25)


@pytest.mark.parametrize("prior", ["scaled", "inverse_gamma"])
def test_svi_runs_on_the_pyro_model_and_a_user_can_extend_it(example, prior):
    import pyro
    from pyro.infer import SVI, Trace_ELBO, autoguide

    base = mr.Int2MR(prior=prior).pyro_model(example)

    def model():
        pyro.factor("belief", -((base()["interaction"] - 0.1) / 0.001).square().sum())

    with pyro.get_param_store().scope():
        guide = autoguide.AutoDelta(model, init_loc_fn=autoguide.init_to_feasible)
        step = SVI(model, guide, pyro.optim.Adam({"lr": 0.02}), Trace_ELBO()).step
        for _ in range(200):
            step()
        close(guide.median()["interaction"], 0.1, atol=0.003)


def correlated(overlap, ld, n=2):
    data = mr.simulate.int2mr(n, variants=14, overlap=overlap, ld=ld).data
    x, sx, y, sy = effects(data)
    spread = 1 + torch.rand(14, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    mask = torch.arange(14) != torch.tensor([3, 12][:n])[:, None]
    return mr.GroupedPairs(
        x, sx * spread[:, 0], y, sy * spread[:, 1:], data.proportion, mask, noise_corr=data.noise_corr, ld=data.ld
    )


FORMS = [(0, 0), (0.5, 0), (0, 0.6), (0.5, -0.6)]


@pytest.mark.parametrize(("overlap", "ld"), FORMS)
def test_the_likelihood_is_the_stated_normal(overlap, ld):
    data = correlated(overlap, ld)
    likelihood = mr.Int2MR().likelihood(data)
    with torch.no_grad():
        value = likelihood(data)
        for pair, kept in enumerate(data.mask):
            beta, se = (
                torch.column_stack([a[pair], b[pair]])[kept].T for a, b in (effects(data)[::2], effects(data)[1::2])
            )
            a = torch.cat([torch.ones(1), likelihood.group0[pair] + data.proportion * likelihood.interaction[pair]])
            genetic = (
                likelihood.exposure_sd[pair] ** 2 * a.outer(a)
                + torch.cat([torch.zeros(1), likelihood.direct_sd[pair] ** 2]).diag()
            )
            r = data.ld[kept][:, kept] if ld else torch.eye(13, dtype=torch.float64)
            c = data.noise_corr if overlap else torch.eye(4)
            mixing = [s[:, None] * r / s for s in se]  # S·R·S⁻¹
            blocks = [
                [genetic[k, m] * mixing[k] @ mixing[m].T + c[k, m] * se[k, :, None] * r * se[m] for m in range(4)]
                for k in range(4)
            ]
            close(
                value[pair],
                stats.multivariate_normal.logpdf(
                    beta.flatten().numpy(), cov=torch.cat([torch.cat(row, 1) for row in blocks]).numpy()
                ),
                rtol=1e-7,
            )


@pytest.mark.parametrize(("overlap", "ld"), FORMS)
def test_hand_written_derivatives_match_autograd(overlap, ld):
    block = flat_block(correlated(overlap, ld))
    for prior in (Prior.scaled(block, None, None, 0.3), Prior.inverse_gamma(block, 2.0, 1e-5, None)):
        problems = Int2Posterior(block, block.columns.get("noise_corr"), prior).problems
        arguments = problems.start + 0.3, *problems.data
        wanted = Objective.derivatives(problems.objective, *arguments)
        for found, reference in zip(problems.objective.derivatives(*arguments), wanted, strict=True):
            close(found, reference, rtol=1e-6, atol=1e-7)


def test_gradcheck_with_overlap_and_ld():
    data = correlated(0.5, 0.6, n=1)

    def estimate(*values):
        return LAPLACE(
            mr.GroupedPairs(*values, data.proportion, data.mask, noise_corr=data.noise_corr, ld=data.ld)
        ).estimate

    assert torch.autograd.gradcheck(
        estimate, [v.requires_grad_() for v in effects(data)], eps=1e-8, atol=1e-4, fast_mode=True
    )


def test_the_likelihood_trains_to_near_the_mode(example):
    likelihood = mr.Int2MR().likelihood(example)
    with torch.no_grad():
        likelihood.raw_effects.zero_()
    train(likelihood, example, 300)
    close(likelihood.interaction, LAPLACE(example).estimate, atol=0.002)


@pytest.mark.parametrize("overlap", [0.0, 0.5])
def test_simulation_based_calibration(overlap):
    generator, sets, snps = np.random.default_rng(0), 200, 15
    group0, interaction = 0.3 * generator.normal(size=(2, sets))
    sds = np.abs(generator.standard_cauchy((sets, 3))) * [0.3, 0.02, 0.02]
    slopes = np.column_stack([np.ones(sets), group0 + 0.1 * interaction, group0 + interaction])
    gamma, direct = generator.normal(size=(sets, snps, 1)), generator.normal(size=(sets, snps, 3)) * [0, 1, 1]
    correlation, se = np.where(np.eye(3), 1, overlap), np.array([0.01, 0.03, 0.04])
    beta = gamma * (sds[:, :1] * slopes)[:, None] + direct * sds[:, None]
    beta += se * generator.multivariate_normal(np.zeros(3), correlation, (sets, snps))
    data = mr.GroupedPairs(
        beta[..., 0], se[0], beta[..., 1:], se[1:], [0.1, 1], noise_corr=correlation if overlap else None
    )
    result = mr.Int2MR(exposure_scale=0.3, direct_scale=0.02, effect_scale=0.3, target_ess=80, max_draws=800)(data)
    assert (result.status == mr.Status.OK).double().mean() > 0.9
    for name, truth in (
        ("group0", group0),
        ("interaction", interaction),
        ("exposure_sd", sds[:, 0]),
        ("direct_sd", sds[:, 1:]),
    ):
        assert_uniform_ranks(result, name, torch.from_numpy(truth))


@pytest.mark.parametrize(
    ("sets", "options"),
    [(1000, {}), (1000, {"design": "paper"}), (600, {"overlap": 0.6}), (300, {"ld": 0.7, "variants": 30})],
)
def test_error_rate_and_coverage(sets, options):
    result = LAPLACE(mr.simulate.int2mr(sets, interaction=0, **options).data)
    assert (result.status == mr.Status.OK).all()
    assert (result.pvalue < 0.05).double().mean() <= 0.07
    assert ((result["group0"].ci_low < 0.1) & (result["group0"].ci_high > 0.1)).double().mean() >= 0.93


def test_power_and_the_gain_from_a_combined_study():
    def power(**options):
        return (LAPLACE(mr.simulate.int2mr(500, **options).data).pvalue < 0.05).double().mean()

    assert power() >= 0.7
    assert power(design="paper", interaction=0.07) > power(design="paper", interaction=0.07, combined=0)


def test_overlap_from_a_background_from_counts_or_given():
    simulation = mr.simulate.int2mr(overlap=0.6, background=40_000)
    given, plain = simulation.data, mr.GroupedPairs(*effects(simulation.data), SHARES)
    learned = LAPLACE(plain, background=simulation.background)
    close(learned.noise_corr, given.noise_corr, atol=0.04)
    close(learned["group0"].se, LAPLACE(given)["group0"].se, rtol=0.03)
    assert [r.to_frame().overlap[0] for r in (learned, LAPLACE(given, background=simulation.background))] == [
        "background",
        "given",
    ]
    from_counts = mr.overlap_correlation([[25_000, 9_000, 9_000], [9_000, 9_000, 0], [9_000, 0, 9_000]])
    close(mr.GroupedPairs(*effects(plain), SHARES, noise_corr=from_counts).noise_corr, given.noise_corr)
    # A combined study that is just the two groups carries nothing of its own.
    with pytest.raises(ValueError, match="not positive definite"):
        mr.GroupedPairs(*effects(plain), SHARES, noise_corr=mr.overlap_correlation([[2, 1, 1], [1, 1, 0], [1, 0, 1]]))


def test_singular_ld_is_a_status():
    data = mr.simulate.int2mr(2, variants=10).data
    ld = torch.stack([torch.ones(10, 10), torch.eye(10)])
    result = LAPLACE(mr.GroupedPairs(*effects(data), SHARES, ld=ld))
    assert result.status.tolist() == [mr.Status.SINGULAR_LD, mr.Status.OK]
    close(result.estimate[1], LAPLACE(data).estimate[1], rtol=1e-7)


@pytest.mark.parametrize("shares", [[0.5, 0.5, 0.5], [0, 1, 1.2], [-0.1, 0, 1], [0, float("nan"), 1]])
def test_unusable_shares_say_why(shares):
    with pytest.raises(ValueError, match="interaction cannot be estimated"):
        mr.GroupedPairs(*effects(mr.simulate.int2mr().data), shares)


def test_tables(table, example):
    pd.testing.assert_frame_equal(example.to_frame()[table.columns], table)
    with pytest.raises(ValueError, match="combined, group0, group1"):
        mr.fit(table, "int2mr")
    with pytest.raises(mr.TableError, match="no column beta_men"):
        mr.GroupedPairs.from_frame(table, {"men": 1, "group0": 0})
    with pytest.raises(ValueError, match="two or more"):
        mr.GroupedPairs.from_frame(table, {"group0": 0})
