"""The winner's curse and sample overlap: conditional, rivw, correct_selection, and the methods that use rho."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import close, effects, shared
from scipy import integrate, stats

import torchmr as mr
from torchmr.cli import main
from torchmr.engine.selection import Tails
from torchmr.methods.univariable.conditional_score import Score
from validation.cells import covers
from validation.designs import PairDesign, SelectedDesign, selected_groups

PAGE = [SelectedDesign(0.2, 0), SelectedDesign(0, 0.3), SelectedDesign(0.2, 0.5)]
HARDER = [SelectedDesign(0.2, 0.5, heavy=True), SelectedDesign(0.2, 0.5, pleiotropy=1)]


@pytest.fixture(scope="module")
def controls():
    return pd.read_csv(shared("controls/instruments.csv.gz"))


@pytest.fixture(scope="module")
def truth():
    return pd.read_csv(shared("controls/truth.csv"))


def coverage(result, value):
    return covers(result, value).double().mean()


def on_controls(table, truth):
    """The same-trait pairs' median and coverage, and the false positives."""
    table = table[table.term == "causal"].merge(truth[["exposure", "outcome", "category"]])
    same, null = (table[table.category == name] for name in ("same_trait", "negative_control"))
    return same.estimate.median(), ((same.ci_low <= 1) & (same.ci_high >= 1)).mean(), (null.pvalue < 0.05).mean()


@pytest.mark.parametrize(("t", "h", "threshold"), [(5.2, 0.7, 5.45), (0.3, 0.9, 1.0), (1.0, 0.1, 5.45), (9, 0.5, 0)])
def test_a_selected_errors_moments_match_quadrature(t, h, threshold):
    above, below = (threshold - t) / h, (threshold + t) / h
    top = max(above, 0)

    def moment(power):
        spans = [(max(above, -12), top + 12), (-below - 12, -below)]
        return sum(integrate.quad(lambda e: e**power * np.exp((top**2 - e**2) / 2), *span)[0] for span in spans)

    tails = Tails.of(*torch.tensor([t, h, threshold], dtype=torch.float64))
    close([tails.mean, tails.square], [moment(1) / moment(0), moment(2) / moment(0)], rtol=1e-7, atol=1e-9)


def test_the_scores_jacobian_is_autograds():
    x, sx, y, sy = (each[:, :15] for each in effects(SelectedDesign(0.7, 0.2, pleiotropy=1)(1, 0)))
    data = [(x / sx).abs(), y * x.sign() / sy, sx / sy, 1e-4 / sy**2, 0.2 + 0 * x, 5.45 + 0 * x, 1 + 0 * x]
    at = torch.tensor([[0.9], [0.4]], dtype=torch.float64)
    wanted = torch.autograd.functional.jacobian(lambda theta: Score(*theta, *data).equations(), at)
    close(Score(*at, *data).jacobian()[..., 0], wanted[:, 0, :, 0])


def test_conditional_gives_the_pages_values(controls):
    same = mr.Conditional()(mr.Pairs.from_frame(controls[controls.exposure == "ukb-b-19953:1"]))
    close([same.estimate, same.se, same.tau2], [0.9898439, 0.01938751, 3.788235e-6], rtol=1e-5)
    bmi = mr.Conditional(rho=0.144)(mr.Pairs.from_frame(controls[controls.exposure == "bmi_ukb_standardised"]))
    close([bmi.estimate, bmi.se], [0.2412432, 0.01363087], rtol=1e-5)


def test_rivw_gives_the_published_values(truth):
    table = pd.read_csv(shared("controls/rerandomised.csv.gz"))
    both = mr.fit(table, mr.RIVW(rerandomised=True)).merge(truth, on=["exposure", "outcome"])
    fitted = both[both.status == "ok"]
    assert both.status.value_counts().to_dict() == {"ok": 134, "weak_instruments": 16}
    close(fitted[["estimate", "se"]].to_numpy(), fitted[["rivw_estimate", "rivw_se"]].to_numpy(), rtol=1e-5)
    one = mr.fit(table.query("exposure == 'ieu-a-2' and outcome == 'ukb-b-533'"), mr.RIVW(rerandomised=True), rho=0.2)
    close(one[["estimate", "se"]].to_numpy(), [-0.009210469, 0.02940673], rtol=1e-5)
    with pytest.raises(ValueError, match="rerandomised"):
        mr.fit(table, "rivw")


@pytest.mark.parametrize("design", PAGE + HARDER)
@pytest.mark.parametrize("method", ["conditional", "rivw"])
def test_they_are_unbiased_and_cover(method, design):
    design = design._replace(p=5e-5, eta=0.5) if method == "rivw" else design
    result = mr.METHODS[method]()(design(300, 1))
    assert abs(result.estimate.mean() - design.effect) < 0.004
    assert 0.92 <= coverage(result, design.effect) <= 0.985


def test_the_error_of_an_estimated_overlap_is_allowed_for():
    pairs = SelectedDesign(0, 0.3, causal=15_000, rho_se=0.05)(300, 0)
    assert 0.02 < (mr.Conditional()(pairs).pvalue < 0.05).double().mean() < 0.08
    assert (mr.Conditional()(pairs.without_columns("rho_se")).pvalue < 0.05).double().mean() > 0.09


@pytest.mark.parametrize(
    "design", [SelectedDesign(0.15, 0.5, causal=150), SelectedDesign(0.05, 0.2, causal=1500, pleiotropy=1)]
)
def test_the_interval_holds_0_exactly_when_the_test_does_not_reject(design):
    pairs = design(400, 2)
    result, quick = mr.Conditional()(pairs), mr.Conditional(test_only=True)(pairs)
    ok = result.status == 0
    assert torch.equal((result.pvalue >= 0.05)[ok], covers(result, 0)[ok])
    assert ((result.ci_low <= result.estimate) & (result.estimate <= result.ci_high))[ok].all()
    assert covers(result, design.effect)[ok].double().mean() > 0.9
    close(quick.pvalue, result.pvalue)
    close(quick.estimate, result.ivw_estimate)


def test_conditional_on_real_pairs(controls, truth):
    table = mr.fit(controls, ["conditional", "ivw"], rho=0)
    median, covered, false = on_controls(table[table.method == "conditional"], truth)
    assert 0.98 < median < 1.02
    assert covered > 0.9
    assert false <= on_controls(table[table.method == "ivw"], truth)[2]


def test_what_is_assumed_about_selection():
    x, sx, y, sy = (each[0, :40] for each in effects(SelectedDesign()(1, 0)))
    for weak, assumed, used in ((0, 5e-8, 40), (8, 5e-8, 32), (9, 1, 40)):
        pairs = mr.Pairs(torch.cat([3 * sx[:weak], x[weak:]]), sx, y, sy)
        result = mr.Conditional()(pairs)
        assert (result.status, result.n_snps, result.n_dropped) == (0, used, 40 - used)
        close(result.p_selection, assumed, rtol=1e-6)
        assert ("in other people" in " ".join(result.summary().split())) == (assumed == 1)
    assert mr.Conditional(5e-8)(pairs).status == mr.Status.SELECTION_MISMATCH
    assert mr.IVW()(mr.correct_selection(pairs, 5e-8)).status == mr.Status.SELECTION_MISMATCH


def test_the_corrected_row_leads_only_where_overlap_is_known():
    x, sx, y, sy = effects(SelectedDesign(0, 0.4)(2, 3))
    pairs = mr.Pairs(x, sx, y, sy, rho=[[0.4], [np.nan]])
    table = mr.fit(pairs, ["conditional", "ivw", "egger"])
    assert table.method.tolist() == ["conditional", "ivw", "egger", "ivw", "egger", "conditional"]
    assert table.overlap.dropna().tolist() == ["stated", "unknown"]
    assert mr.fit(pairs[1]).method[0] == "ivw"
    assert mr.fit(pairs[1], rho=0).method[0] == "conditional"

    doubtful = mr.Conditional()(pairs[1])
    assert doubtful.pvalue < 0.01
    assert "only if the two studies share no people" in " ".join(doubtful.summary().split())
    close(mr.Conditional(rho=doubtful.rho_to_vanish.item())(pairs[1]).pvalue, 0.05, atol=0.01)


def test_a_gap_in_a_pairs_rho_is_refused():
    table = SelectedDesign(rho=0.2)(1, 0).to_frame()
    table.loc[3, "rho"] = np.nan
    with pytest.raises(mr.TableError, match="all of a pair's rows"):
        mr.fit(table)


@pytest.mark.parametrize("design", PAGE)
def test_the_correction_serves_other_methods(design):
    pairs = mr.correct_selection(design(150, 4))
    quick = [mr.WeightedMedian(n_boot=100), mr.LOVA(n_boot=40, n_perm=0), mr.CML(1e5, n_boot=0)]
    for model in [mr.IVW(), mr.RAPS(), mr.DebiasedIVW(), *quick]:
        result = model(pairs)
        assert coverage(result, design.effect) > 0.9, model
        assert abs(result.estimate.median() - design.effect) < 0.02, model


@pytest.mark.parametrize("method", ["ivw", "raps"])
def test_the_correction_on_real_pairs(controls, truth, method):
    median, covered, _ = on_controls(mr.fit(controls, method, correct_selection=True, rho=0), truth)
    assert abs(median - 1) < 0.015
    assert covered > 0.9


def test_corrected_rows_are_labelled_also_after_saving(tmp_path, capsys):
    pairs = SelectedDesign(0.2, 0.5)(1, 0)
    wanted = mr.fit(pairs, ["conditional", "raps"], correct_selection=True)
    assert wanted.corrected.fillna("").tolist() == ["", "selection and overlap"]
    mr.correct_selection(pairs).to_frame().to_csv(tmp_path / "corrected.csv", index=False)
    close(
        mr.fit(tmp_path / "corrected.csv", "raps")[["estimate", "se"]].to_numpy(),
        wanted[["estimate", "se"]][1:].to_numpy(),
    )
    close(mr.fit(tmp_path / "corrected.csv").estimate[0], wanted.estimate[0], rtol=1e-7)
    pairs.to_frame().drop(columns=["rho", "rho_se"]).to_csv(tmp_path / "plain.csv", index=False)
    arguments = ["fit", str(tmp_path / "plain.csv"), "--method", "raps", "--correct-selection", "--rho", "0.5"]
    assert main(arguments) == 0
    assert "raps (corrected)" in capsys.readouterr().out
    assert main([*arguments, "--out", str(tmp_path / "folder")]) == 0
    close(mr.open_results(tmp_path / "folder").results().estimate[0], wanted.estimate[1])


def test_the_correction_is_refused_where_it_is_not_valid():
    corrected = mr.correct_selection(SelectedDesign()(1, 0))
    for call in (mr.correct_selection, lambda pairs: mr.fit(pairs, rho=0.2)):
        with pytest.raises(ValueError, match="already corrected"):
            call(corrected)
    with pytest.raises(ValueError, match="not valid for mv_ivw"):
        mr.fit(mr.simulate.flowmr().data, "mv_ivw", correct_selection=True)


def test_a_grid_stays_a_grid_and_each_pair_is_its_own():
    x, sx, y, _ = effects(SelectedDesign(causal=1000)(3, 0))
    grid = mr.Pairs(x[:, None], sx[:, None], y.nan_to_num(0.0)[None], 0.01, rho=0.2)
    corrected = mr.correct_selection(grid)
    assert corrected.beta_exposure.shape[:2] == (3, 1)
    close(mr.IVW()(corrected).se[1, 2], mr.IVW()(mr.correct_selection(grid[1, 2])).se)


@pytest.mark.parametrize("method", ["conditional", "ivw", "raps", "int2mr"])
def test_gradients_pass_through_selection(method):
    leaves = [each[0, :12].clone().requires_grad_() for each in effects(SelectedDesign(0.6, 0.3, pleiotropy=1.5)(1, 0))]

    def estimate(x, sx, y, sy):
        if method == "int2mr":
            outcomes = torch.stack([y, y.flip(0) * x.sign()], -1), torch.stack([sy, sy], -1)
            return mr.Int2MR("laplace")(mr.GroupedPairs(x, sx, *outcomes, [0, 1])).estimate
        pairs = mr.Pairs(x, sx, y, sy, rho=0.3)
        return mr.METHODS[method]()(pairs if method == "conditional" else mr.correct_selection(pairs)).estimate

    assert torch.autograd.gradcheck(estimate, leaves, eps=1e-7, atol=1e-5, rtol=1e-3, fast_mode=True)


@pytest.mark.parametrize(
    "model", [mr.DebiasedIVW(), mr.RAPS(), mr.RAPS(equations="profile"), mr.CML(1e5, n_boot=0)], ids=repr
)
@pytest.mark.parametrize("effect", [0, 0.8])
def test_weak_variants_from_overlapping_studies(model, effect):
    pairs = PairDesign(100, effect=effect, z=2.5, rho=0.6)(200, seed=0, device="cpu")
    result = model(pairs)
    assert abs(result.estimate.median() - effect) < 0.3 * result.se.median()
    assert 0.9 < coverage(result, effect) < 0.99
    assert coverage(model(pairs.without_columns("rho")), effect) < 0.9


@pytest.mark.parametrize("design", [SelectedDesign(0.8, 0, 3000), SelectedDesign(0.1, 0.5, heavy=True)])
def test_int2mr_allows_for_selection(design):
    groups = selected_groups(150, 0, "cpu", design)
    assert coverage(mr.Int2MR("laplace")(groups)["group1"], design.effect) > 0.9
    assert coverage(mr.Int2MR("laplace", p_selection=1)(groups)["group1"], design.effect) < 0.8


@pytest.mark.parametrize("p", [5e-6, 5e-9, 1e-11])
def test_another_threshold_is_found_from_the_variants(p):
    pairs = SelectedDesign(0, 0.5, p=p, size=2.6)(200, 0)
    pairs.selection = None
    conditional, ivw = mr.Conditional()(pairs), mr.IVW()(mr.correct_selection(pairs))
    assert coverage(conditional, 0) > 0.9
    assert coverage(ivw, 0) > 0.85 > coverage(mr.IVW()(pairs), 0)
    for result in (conditional, ivw):
        assert 0.3 < result.p_selection.median() / p < 3


def test_a_stated_threshold_serves_every_corrected_row():
    table = SelectedDesign(0, 0.5, causal=100, p=5e-6)(1, 1).to_frame()
    stated = mr.fit(table, ["conditional", "ivw"], p_selection=5e-6, correct_selection=True)
    close(stated.p_selection.to_numpy(), 5e-6, rtol=1e-6)
    by_option = mr.fit(table, [mr.Conditional(5e-6), "ivw"], correct_selection=True)
    close(by_option.estimate.to_numpy(), stated.estimate.to_numpy())
    assert mr.fit(table, "conditional", p_selection=1).p_selection[0] == 1


@pytest.mark.parametrize("change", ["rounded", "genomic control"])
def test_selection_is_judged_by_the_p_values(change):
    inflation = 1.2 if change == "genomic control" else 1
    table = SelectedDesign(0, 0.5, p=2 * stats.norm.sf(5.4514 * inflation**0.5), size=2.6)(150, 0).to_frame()
    table["pval_exposure"] = stats.chi2.sf((table.beta_exposure / table.se_exposure) ** 2 / inflation, 1)
    table = table.round({"beta_exposure": 3, "se_exposure": 3}) if change == "rounded" else table
    found = mr.fit(table, "conditional")
    assert (found.n_dropped == 0).all()
    assert (found.pvalue < 0.05).mean() < 0.09
