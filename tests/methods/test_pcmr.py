"""PCMR against its formulas written out plainly, and against known truth."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import close, effects, random_effects, train
from scipy import optimize, stats

import torchmr as mr
from torchmr.engine.likelihood import flat_block
from torchmr.inference import newton
from torchmr.inference.draws import Draws
from torchmr.inference.execution import Plan
from torchmr.inference.objective import Objective
from torchmr.methods.pcmr.bootstrap import resampled
from torchmr.methods.pcmr.fitting import Fitter
from torchmr.methods.pcmr.mixture import Mixture
from torchmr.methods.pcmr.pleiotropy import fit_degrees
from torchmr.methods.pcmr.sample import Sample

PLAN = Plan.make(torch.device("cpu"))
QUICK = {"n_boot": 30, "n_null": 5, "n_null_boot": 4}


def densities(values, slopes, variances, direct, intercept=0.0, rho=0.0):
    """[snp, cluster, state]"""
    x, sx, y, sy = (np.asarray(value)[:, None, None] for value in values)
    slope, tau = (np.asarray(value.detach())[:, None] for value in (slopes, variances))
    v = sy**2 + slope**2 * sx**2 - 2 * slope * rho * sx * sy + x**2 * tau + np.arange(2) * float(direct)
    return stats.norm.pdf(y, slope * x + float(intercept), np.sqrt(v))


def random_background(*shape, rho=0.3, scale=1.0, seed=0):
    zx, other = torch.randn(2, *shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    zy = rho * zx + math.sqrt(1 - rho**2) * other
    return mr.Pairs(0.005 * zx, 0.005, 0.012 * scale * zy, 0.012 * scale)


@pytest.mark.parametrize("options", [{}, {"clusters": 3, "rho": 0.4}, {"intercept": True, "effects": "fixed"}])
def test_likelihood_memberships_and_criteria_follow_the_formulas(options):
    values = random_effects(80)
    model = mr.PCMR(n_boot=0, **options)
    result = model(mr.Pairs(*values))
    joint = densities(
        values, result.slopes, result.slope_variances, result.direct_variance, result.intercept, options.get("rho", 0)
    )
    log_likelihood = np.log(joint.mean((1, 2))).sum()
    posterior = joint / joint.sum((1, 2), keepdims=True)
    free = {0: 5, 3: 7}.get(options.get("clusters", 0)) - ("intercept" in options)
    close(result.log_likelihood, log_likelihood)
    close([result.aic, result.bic], [2 * free - 2 * log_likelihood, free * math.log(80) - 2 * log_likelihood])
    close(result.membership, posterior.sum(2))
    close(result.direct_prob, posterior[..., 1].sum(1))
    close(result.shares, posterior.sum(2).mean(0))
    assert (result.slopes.diff() >= -1e-7).all()
    assert result.estimate == result.slopes[result.shares.argmax()]


@pytest.mark.parametrize(
    "mixture", [Mixture(2), Mixture(1, False, True), Mixture(3, True, True, True), Mixture(2, False, weighted=True)]
)
def test_hand_written_derivatives_match_autograd(mixture):
    rho = torch.full((3,), 0.3, dtype=torch.float64)
    variants = Sample.of(flat_block(mr.Pairs(*random_effects(3, 20))), rho, 0 * rho).variants
    variants = variants._replace(count=(torch.arange(60).view(3, 20) % 3).double())
    theta = torch.rand(mixture.size, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    wanted = Objective.derivatives(mixture, theta, *variants)
    for found, reference in zip(mixture.derivatives(theta, *variants), wanted, strict=True):
        close(found, reference, atol=1e-9)
    # At the E step's own point, the M step's objective has the likelihood's gradient.
    close(mixture.surrogate(theta, *variants, *mixture.expectation(theta, *variants))[1], wanted[1], atol=1e-9)


def test_a_replicate_is_a_plain_bootstrap_sample_with_its_own_start():
    values = random_effects(1, 30)
    values[0][0, :3] = 0.0
    zero = torch.zeros(1, dtype=torch.float64)
    sample, source = Sample.of(flat_block(mr.Pairs(*values)), zero, zero), torch.zeros(20, dtype=torch.int64)
    draws = Draws(torch.arange(20))
    problems = resampled(Fitter(Mixture(2), "newton", PLAN), sample, source, draws)
    for row, picks in enumerate(draws.integers(sample.n[source], 30)):
        x, y = sample.x[0, picks], sample.y[0, picks]
        close(problems.start[:2, row], np.quantile((y / x)[x != 0], [1 / 3, 2 / 3]))
        kept = problems.data[1][row].repeat_interleave(problems.data[-1][row].long())
        close(kept.sort().values, y.sort().values)


def test_c_minimises_the_stated_distance():
    null = torch.from_numpy(stats.chi2.rvs([[0.3], [1], [4], [30]], size=(4, 100), random_state=0))
    degrees, se = fit_degrees(null, Draws(torch.arange(4)), PLAN)
    target = -np.log(np.arange(100, 0, -1) / 100)

    def best(values):
        ordered = np.sort(values)
        return optimize.minimize_scalar(
            lambda c: ((-stats.chi2.logsf(ordered, c) - target) ** 2).sum(), bounds=(0, 10)
        ).x

    close(degrees, [best(row) for row in null], rtol=2e-3)
    generator = np.random.default_rng(0)
    close(se[2], np.std([best(generator.choice(null[2], 100)) for _ in range(150)]), rtol=0.25)


@pytest.mark.parametrize(
    "options", [{}, {"intercept": True, "rho": 0.3}, {"effects": "fixed"}, {"weights": "estimated"}]
)
def test_gradcheck_of_all_parameters(options):
    def parameters(*values):
        result = mr.PCMR(n_boot=0, **options)(mr.Pairs(*values))
        return torch.hstack(
            [result.slopes, result.slope_variances, 100 * result.direct_variance, result["single"].estimate]
        )

    leaves = [value.requires_grad_() for value in random_effects(60, seed=2)]
    assert torch.autograd.gradcheck(parameters, leaves, eps=1e-7, atol=1e-4, rtol=1e-3, fast_mode=True)


def test_coinciding_slopes_at_the_variance_bounds_have_the_one_cluster_gradient():
    x, sx, _, sy = random_effects(30)
    y = 0.3 * x + 0.5 * sy * torch.randn(30, generator=torch.Generator().manual_seed(0))
    leaves = [value.requires_grad_() for value in (x, sx, y, sy)]
    result = mr.PCMR(n_boot=0)(mr.Pairs(*leaves))
    close(result.slopes[0], result.slopes[1], rtol=1e-7)
    assert result.status == mr.Status.OK
    assert result.slope_variances.tolist() == [0, 0]
    assert result.direct_variance == 0
    wanted = torch.autograd.grad(result["single"].estimate, leaves, retain_graph=True)
    for found, single in zip(torch.autograd.grad(result.estimate, leaves), wanted, strict=True):
        close(found, single, rtol=1e-5, atol=1e-8)
    assert torch.autograd.gradcheck(
        lambda *v: mr.PCMR(n_boot=0)(mr.Pairs(*v)).estimate, leaves, atol=1e-4, fast_mode=True
    )


def test_the_backward_pass_keeps_nothing_from_the_iterations():
    def saved(solver):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: (sizes.append(t.numel()), t)[1], lambda t: t):
            mr.PCMR(n_boot=0, solver=solver)(mr.Pairs(*(v.requires_grad_() for v in random_effects(40))))
        return sum(sizes)

    assert saved("em") == saved("newton")


def test_three_clusters_and_their_shares_are_recovered():
    generator = torch.Generator().manual_seed(0)
    slopes = torch.tensor([-0.5] * 100 + [0.2] * 300 + [1.0] * 200, dtype=torch.float64)
    x, noise = 1 + torch.rand(600, generator=generator), torch.randn(600, generator=generator)
    pairs = mr.Pairs(x.double(), 1e-3, slopes * x + 0.05 * noise, 0.05)
    result = mr.PCMR(3, **QUICK)(pairs)
    close(result.estimate, 0.2, atol=0.01)
    assert result.pvalue < 1e-10
    fits = [mr.PCMR(k, weights="estimated", n_boot=0)(pairs) for k in (1, 2, 3)]
    assert fits[2].bic < min(fits[0].bic, fits[1].bic)


@pytest.mark.parametrize(
    ("effect", "share", "confounded", "least", "most"),
    [
        (0, 0, 0, 0, 0.05),
        (0, 0.3, 0.05**0.5, 0, 0.05),
        (0, 0.4, 0.05**0.5, 0, 0.08),
        (0, 0.5, 0.05**0.5, 0.05, 0.25),
        (0.1, 0.3, 0.365, 0.7, 1),
        (0.1, 0, 0, 0.39, 1),
    ],
)
def test_the_causality_tests_error_rate_and_power(effect, share, confounded, least, most):
    data = mr.simulate.pcmr(1000, effect=effect, pleiotropic_share=share, pleiotropic_effect=confounded).data
    result = mr.PCMR(n_boot=0)(data)
    assert (result.status == mr.Status.OK).all()
    assert least <= (result.pvalue < 0.05).double().mean() <= most


@pytest.mark.parametrize(("share", "background", "least", "most"), [(0.3, 4000, 0.65, 1), (0, 0, 0, 0.16)])
def test_the_pleiotropy_tests_error_rate_and_power(share, background, least, most):
    simulation = mr.simulate.pcmr(32, pleiotropic_share=share, background=background)
    result = mr.PCMR(n_boot=100, n_null=25, n_null_boot=16)(simulation.data, background=simulation.background)
    assert least <= (result.pleiotropy_pvalue < 0.05).double().mean() <= most
    single = result.to_frame().query("term == 'causal'").preferred.to_numpy() == "single"
    assert ((result.pvalue < 0.05) == (result["single"].pvalue < 0.05))[single].all()


def test_rho_comes_from_the_background_unless_it_is_given():
    pairs = mr.Pairs(*random_effects(40))
    # This background is not filtered, and has variants that affect both traits.
    x, sx, y, sy = effects(random_background(100_000))
    x[:2000], y[:2000] = 0.05, -0.1
    background = mr.Pairs(x, sx, y, sy)
    close(mr.PCMR(n_boot=0)(pairs, background=background).rho, 0.3, atol=0.03)
    assert mr.PCMR(n_boot=0, rho=0.0)(pairs, background=background).rho == 0
    assert mr.PCMR(n_boot=0)(pairs, background=random_background(2000, rho=0.999)).rho == 0.95


def test_each_pair_uses_its_own_background():
    pairs = mr.Pairs(*random_effects(3, 40), exposure="bmi", outcome=["a", "b", "c"])
    backgrounds = {name: random_background(600 + 300 * i, rho=0.3 * i, seed=i) for i, name in enumerate("cxab")}
    frames = [each.to_frame().assign(exposure="bmi", outcome=name) for name, each in backgrounds.items()]
    together = mr.PCMR(**QUICK)(pairs, background=mr.Pairs.from_frame(pd.concat(frames)))
    for row, name in enumerate("abc"):
        alone = mr.PCMR(**QUICK)(pairs[row], background=backgrounds[name])
        for column in ("rho", "estimate", "pleiotropy_df"):
            close(getattr(together, column)[row], getattr(alone, column), rtol=1e-6)
    with pytest.raises(ValueError, match="no variants for bmi -> b"):
        mr.PCMR()(pairs, background=mr.Pairs.from_frame(pd.concat(frames[:3])))
    with pytest.warns(UserWarning, match="serves all 3 pairs"):
        mr.PCMR(n_boot=0)(pairs, background=backgrounds["a"])
    with pytest.raises(ValueError, match="does not broadcast"):
        mr.PCMR()(pairs, background=random_background(2, 200))


def test_a_background_in_another_order_is_refused():
    with pytest.raises(ValueError, match="different orders"):
        mr.PCMR()(mr.Pairs(*random_effects(3, 40))[[2, 0, 1]], background=random_background(3, 200))


def test_one_enormous_standard_error_changes_nothing():
    x, sx, y, sy = random_effects(100)
    results = [mr.PCMR(**QUICK)(mr.Pairs(x, sx, y, sy.index_fill(0, torch.tensor(5), se))) for se in (1e2, 1e9)]
    for column in ("estimate", "se", "pvalue", "pleiotropy_d"):
        close(*(getattr(result, column) for result in results), rtol=1e-3)


def test_an_unusable_background_is_a_status():
    pairs = mr.Pairs(*random_effects(40))
    for background, status in (
        (pairs, mr.Status.BACKGROUND_TOO_SMALL),
        (random_background(1000, scale=100), mr.Status.BACKGROUND_MISMATCH),
    ):
        result = mr.PCMR(**QUICK)(pairs, background=background)
        assert result.status == status
        assert result.estimate.isnan()


def test_no_convergence_is_a_status_without_numbers(monkeypatch):
    monkeypatch.setattr(newton, "MAX_STEPS", 1)
    leaves = [value.requires_grad_() for value in random_effects(2, 40)]
    result = mr.PCMR(**QUICK)(mr.Pairs(*leaves))
    assert (result.status == mr.Status.NOT_CONVERGED).all()
    assert all(getattr(result, name).isnan().all() for name in ("estimate", "se", "pvalue", "slopes", "membership"))
    assert all((gradient == 0).all() for gradient in torch.autograd.grad(result.estimate.sum(), leaves))


@pytest.mark.parametrize("options", [{"rho": 0.2}, {"intercept": True, "effects": "fixed", "weights": "estimated"}])
def test_the_likelihood_module_trains_to_the_fit(options):
    values = random_effects(2, 150, seed=1)
    pairs, model = mr.Pairs(*values), mr.PCMR(n_boot=0, **options)
    likelihood, result = model.likelihood(pairs), model(pairs)
    with torch.no_grad():
        parts = (likelihood.slopes, likelihood.slope_variances, likelihood.direct_variance, likelihood.intercept)
        joint = densities([value[0] for value in values], *(part[0] for part in parts), options.get("rho", 0))
        close(likelihood(pairs)[0], np.log((joint * likelihood.weights[0].numpy()).sum((1, 2))).sum())
    train(likelihood, pairs, 700)
    close(likelihood.slopes, result.slopes, atol=2e-3)
    close(likelihood(pairs), result.log_likelihood, atol=0.01)
    with pytest.raises(ValueError, match="batch of shape"):
        likelihood(pairs[0])


@pytest.mark.parametrize(
    "options",
    [
        {"clusters": 0},
        {"clusters": 2.5},
        {"rho": 1},
        {"solver": "adam"},
        {"n_boot": 1},
        {"n_boot": -5},
        {"intercept": "no"},
        {"weights": "free"},
    ],
)
def test_a_wrong_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        mr.PCMR(**options)


def test_correlated_variants_are_thinned():
    ld = torch.block_diag(*[torch.tensor([[1, 0.9], [0.9, 1]])] * 10)
    assert mr.PCMR(n_boot=0)(mr.Pairs(*random_effects(20), ld=ld)).n_snps == 10


@pytest.mark.parametrize(("share", "sd"), [(0.04, 8), (1, 2)])
def test_null_data_get_the_direct_effects_that_the_data_have(share, sd):
    from torchmr.engine.likelihood import flat_block
    from torchmr.methods.pcmr.fitting import Fitter
    from torchmr.methods.pcmr.mixture import Mixture
    from torchmr.methods.pcmr.pleiotropy import Direct
    from torchmr.methods.pcmr.sample import Sample

    x, noise, direct = torch.randn(3, 1, 5000, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    pairs = mr.Pairs(10 * x, 0.1, x + noise + sd * direct * (torch.arange(5000) < 5000 * share), 1)
    sample, mixture = Sample.of(flat_block(pairs), *torch.zeros(2, 1)), Mixture(1, random=False)
    close(torch.cat(Direct.of(mixture, Fitter(mixture, "newton", PLAN).fit(sample), sample)), [share, sd**2], rtol=0.3)
