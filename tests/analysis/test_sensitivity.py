import numpy as np
import pytest
import torch
from helpers import close, effects, random_effects
from hypothesis import given, settings
from hypothesis import strategies as st

import torchmr as mr

TABLE_2 = [1.56, 3.02, 1.92, 3.37, 2.37, 3.83, 1.09, 2.11, 1.38, 2.43, 1.71, 2.72, 0.83, 1.67, 1.07, 1.88, 1.28, 2.09]
OWN, MAF, WEIGHTS = np.array([0.5, 0.8, 0.6, 0.9]), np.array([0.05, 0.2, 0.45, 0.3]), [1.0, 2.0, 0.5, 1.0]
PATTERNS = {"direct_pattern": [1, 0, 0.5, 0], "confounder_pattern": [1, 1, 0, 0]}
VALUES = {"direct": 0.3, "confounder": 0.4, "confounder_exposure": 0.5, "confounder_outcome": 0.7}


def test_the_papers_table_2():
    analysis = mr.Sensitivity(estimate=1.4, own_effect=0.0529, direct_pattern=0.5, confounder_pattern=0.5)
    steps, levels = np.linspace(0.1, 0.5, 9), [0.1, 0.3, 0.5]
    table = analysis.quartiles(direct=steps, confounder=steps, confounder_exposure=levels, confounder_outcome=levels)
    assert table.confounder_outcome.tolist() == levels * 3
    close(table[["bias_q1", "bias_q3"]].values.ravel().tolist(), TABLE_2, rtol=0.1)
    close(table.estimate_q3.tolist(), (1.4 - table.bias_q1).tolist())


def test_one_instrument_and_the_two_meanings_of_its_effect():
    own, measured = (
        mr.Sensitivity(estimate=1.0, ci=(0.5, 1.5), **{name: 0.2})(**VALUES)
        for name in ("own_effect", "measured_effect")
    )
    close([own.bias, measured.bias], [(0.3 + 0.7 * 0.4) / (0.2 + 0.5 * 0.4), (0.3 + 0.7 * 0.4) / 0.2])
    close([own.estimate, own.ci_low, own.ci_high], np.array([1, 0.5, 1.5]) - own.bias.item())


@pytest.mark.parametrize("correlated", [False, True])
@pytest.mark.parametrize("estimator", ["tsls", "score"])
def test_the_formulas_match_a_simulated_cohort(estimator, correlated):
    generator, n = np.random.default_rng(0), 400_000
    chance = generator.random((2, n, 4))
    if correlated:
        chance[..., 3] = np.where(generator.random((2, n)) < 0.7, chance[..., 1], chance[..., 3])
    genotypes = (chance < MAF).sum(0).astype(float)
    shared = genotypes @ PATTERNS["confounder_pattern"] * 0.4 + generator.normal(size=n)
    x = genotypes @ OWN + 0.5 * shared + generator.normal(size=n)
    y = 0.5 * x + genotypes @ PATTERNS["direct_pattern"] * 0.3 + 0.7 * shared + generator.normal(size=n)
    weights = WEIGHTS if estimator == "score" else None
    result = mr.TwoStage("score" if weights else "variants", weights=weights)(mr.Cohort(genotypes, x, y))
    ld = np.corrcoef(genotypes.T) if correlated else None
    published = mr.Sensitivity(
        estimate=result.estimate, own_effect=OWN, estimator=estimator, maf=MAF, score_weights=weights, ld=ld, **PATTERNS
    )
    assert result.estimate > 0.6
    for analysis in (published, mr.Sensitivity(result, **PATTERNS)):
        close(analysis(**VALUES).estimate, 0.5, atol=3 * result.se.item())


@pytest.mark.parametrize("ld", [None, 0.3 ** (torch.arange(8) - torch.arange(8)[:, None]).abs().double()])
def test_ivw_is_corrected_as_if_the_effects_were_removed(ld):
    x, sx, y, sy = random_effects(3, 8)
    mask = torch.arange(8) != torch.tensor([[0], [3], [9]])
    cleaned = y - (0.01 + 0.7 * 0.02) * x.sign()
    before, after = (mr.IVW()(mr.Pairs(x, sx, outcome, sy, mask, ld=ld)) for outcome in (y, cleaned))
    close(mr.Sensitivity(before)(0.01, 0.02, 0.5, 0.7).estimate, after.estimate)
    published = mr.Sensitivity(
        estimate=before.estimate[2], measured_effect=x[2], se_outcome=sy[2], estimator="ivw", ld=ld
    )
    close(published(0.01, 0.02, 0.5, 0.7).estimate, after.estimate[2])


def test_lova_is_examined_on_its_valid_set_and_other_methods_are_refused():
    data = mr.simulate.lova().data
    result = mr.LOVA(n_boot=0, n_perm=0)(data)
    close(
        mr.Sensitivity(result)(0.01).estimate,
        mr.Sensitivity(mr.IVW()(mr.Pairs(*effects(data), result.valid)))(0.01).estimate,
    )
    with pytest.raises(ValueError, match="do not describe this weighted_median"):
        mr.Sensitivity(mr.WeightedMedian()(data))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.floats(-2, 2),
    st.floats(0.05, 1),
    st.floats(-1, 1),
    st.floats(0.1, 2),
    st.sampled_from(["own_effect", "measured_effect"]),
    st.sampled_from(["tsls", "score"]),
)
def test_a_tipping_point_is_the_nearest_value_that_tips(estimate, half, on_exposure, on_outcome, meaning, estimator):
    analysis = mr.Sensitivity(
        estimate=estimate,
        ci=(estimate - half, estimate + half),
        estimator=estimator,
        maf=MAF,
        **{meaning: OWN},
        **PATTERNS,
    )
    confounder = {"confounder_exposure": on_exposure, "confounder_outcome": on_outcome}
    for name, tipping in (
        ("direct", analysis.tipping_direct(**confounder)),
        ("confounder", analysis.tipping_confounder(**confounder)),
    ):
        if tipping.estimate.isnan():
            assert tipping.status == mr.Status.NO_TIPPING_POINT
            continue
        close(analysis(**{name: tipping.estimate}, **confounder).estimate, 0, atol=1e-7)
        if abs(estimate) <= half:
            assert tipping.interval == 0
        elif tipping.interval.isfinite():
            at, before = (analysis(**{name: tipping.interval * share}, **confounder) for share in (1, 0.99))
            close(min(at.ci_low.abs(), at.ci_high.abs()), 0, atol=1e-7)
            assert before.ci_low * before.ci_high > 0


def test_a_zero_first_stage_is_a_status_and_passes_no_gradient():
    own = torch.tensor([[0.0], [-0.1], [0.3]], dtype=torch.float64, requires_grad=True)
    corrected = mr.Sensitivity(estimate=1.0, own_effect=own)(0.1, 0.0)
    assert corrected.status.tolist() == [mr.Status.NO_EXPOSURE_EFFECT, 0, 0]
    corrected.estimate.nansum().backward()
    close(own.grad, [0, -10, 0.1 / 0.09])
    cancelled = mr.Sensitivity(estimate=1.0, own_effect=0.3)(0.1, -1.0, 0.3, 0.3)
    assert cancelled.status == mr.Status.NO_EXPOSURE_EFFECT
    assert cancelled.bias.isnan()


def test_gradcheck():
    def outputs(x, sx, y, sy, direct, on_outcome):
        analysis = mr.Sensitivity(mr.IVW()(mr.Pairs(x, sx, y, sy)))
        return torch.stack(
            [analysis(direct, 0.1, 0.3, on_outcome).ci_low, analysis.tipping_confounder(0.3, on_outcome).estimate]
        )

    leaves = [v.requires_grad_() for v in (*random_effects(2, 6), *torch.tensor([[0.01], [0.5]], dtype=torch.float64))]
    assert torch.autograd.gradcheck(outputs, leaves, eps=1e-8, atol=1e-4)


def test_tables_over_a_batch():
    x, sx, y, sy = random_effects(2, 6)
    y[1] = torch.nan
    analysis = mr.Sensitivity(mr.IVW()(mr.Pairs(x, sx, y, sy, exposure=["a", "b"])))
    grid = analysis.grid(direct=[0, 0.01, 0.02], confounder=[0.1, 0.2], confounder_outcome=0.3)
    assert grid.exposure.tolist() == ["a"] * 6 + ["b"] * 6
    assert grid.status.tolist() == ["ok"] * 6 + ["too_few_variants"] * 6
    close(grid.estimate[3], analysis(0.01, 0.2, 0, 0.3).estimate[0])
    assert len(analysis.tipping_points(confounder_outcome=[0.1, 0.2])) == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "one of measured_effect"),
        ({"own_effect": 0.1, "measured_effect": 0.1}, "one of measured_effect"),
        ({"own_effect": OWN}, "estimator must be"),
        ({"own_effect": OWN, "estimator": "tsls"}, "needs maf"),
        ({"own_effect": OWN, "estimator": "tsls", "maf": [0.1, 0.2]}, "each of the 4"),
        ({"own_effect": 0.1, "ci": (1.1, 1.5)}, "within its interval"),
    ],
)
def test_wrong_calls_say_why(options, message):
    with pytest.raises(ValueError, match=message):
        mr.Sensitivity(estimate=1.0, **options)
