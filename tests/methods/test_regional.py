"""The methods for one region, against their peers' values."""

import functools

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import close, effects, shared
from scipy import stats

import torchmr as mr
from torchmr.inference.tails import weighted_chi2_log_p

CASES = ["znrf3", "sim_causal", "sim_linked", "sim_secondary"]


@functools.cache
def region(case):
    table = pd.read_csv(shared(f"regional/{case}.csv")).rename(columns={"eaf": "eaf_exposure"})
    table = table.assign(scale_exposure="linear", scale_outcome="log_odds" if case == "sim_causal" else "linear")
    return table, mr.ld_matrix(table, shared("ld/1000G_eur_chr22.bed"), "forward")


def pairs(case, **changes):
    table, ld = region(case)
    return mr.Pairs.from_frame(table.assign(**changes)).with_ld(ld)


def matches(case, method, found):
    """Every quantity that was found is one that the peer gave, and agrees with it."""
    wanted = pd.read_csv(shared("regional/expected.csv")).query("case == @case and method == @method")
    wanted = wanted.set_index("quantity")
    for name, value in found.items():
        if isinstance(value, str):
            assert value == wanted.value[name]
        else:
            assert abs(value - float(wanted.value[name])) <= wanted.tolerance[name] + 1e-12, name
    return wanted


@pytest.mark.parametrize("case", CASES)
def test_coloc(case):
    row = mr.fit(pairs(case), "coloc").iloc[0]
    found = dict(row.filter(regex=r"^(pp_h\d$|sd_)").dropna())
    matches(case, "coloc_abf", found | {"top_snp": row.shared_snp, "top_snp_pp_h4": row.shared_snp_prob})
    assert (row.status, row.verdict) == ("ok", "colocalised" if case == "sim_causal" else "distinct")


def test_coloc_has_no_units_and_does_not_guess_a_scale():
    table, _ = region("sim_linked")
    usual = mr.fit(table, "coloc").iloc[0]
    close(usual.pp_h4_strict, 0.035, atol=5e-4)
    larger = table.assign(beta_outcome=100 * table.beta_outcome, se_outcome=100 * table.se_outcome)
    close(mr.fit(larger, "coloc").pp_h1[0], usual.pp_h1)
    assert mr.fit(table.drop(columns="scale_outcome"), "coloc").status[0] == "unknown_scale"
    assert mr.fit(table.drop(columns="scale_outcome"), mr.Coloc(outcome_scale="linear")).status[0] == "ok"
    unsized = mr.fit(table.drop(columns="n_outcome"), "coloc").iloc[0]
    assert (unsized.status, np.isnan(unsized.pp_h4)) == ("no_sample_size", True)
    close(mr.fit(table.drop(columns="n_outcome"), mr.Coloc(sd_outcome=usual.sd_outcome)).pp_h4[0], usual.pp_h4)


def test_one_dominant_variant_leaves_a_finite_gradient():
    x = torch.tensor([50.0, 1, -1], dtype=torch.float64, requires_grad=True)
    result = mr.Coloc(sd_exposure=100, sd_outcome=100)(mr.Pairs(x, 1, x, 1))
    assert (result.pp_h3, result.pp_h4) == (0, 1)
    assert torch.autograd.grad(result.pp_h4 + result.pp_h3, x)[0].isfinite().all()


@pytest.mark.parametrize("case", CASES)
def test_fine_mapping_and_colocalisation_by_signal(case):
    sets = mr.finemap(pairs(case))
    for trait, own in sets.groupby("trait"):
        found = {"n_sets": own["set"].nunique()}
        for _, members in own.groupby("set"):
            lead = members[members.lead].iloc[0]
            values = {"size": len(members), "pip": lead.pip, "log_bf": lead.log_bf, "purity": lead.purity}
            found |= {f"{name}_{lead.snp}": value for name, value in values.items()}
        matches(case, f"susie_{trait}", found)
    rows = mr.fit(pairs(case), "coloc_susie")
    found = {
        f"{name}_{row.lead_exposure}_{row.lead_outcome}": getattr(row, name)
        for row in rows.itertuples()
        for name in ("pp_h3", "pp_h4")
    }
    assert len(matches(case, "coloc_susie", found)) == len(found)
    assert rows[rows.status == "ok"].pp_h4.is_monotonic_decreasing
    if case == "znrf3":
        close(sets.set_index("snp").t[["rs134609", "rs6005923"]].abs().to_numpy(), [4.562, 5.081], atol=2e-3)


def test_a_small_panels_false_signals_are_marked():
    _, ld = region("sim_linked")
    values, vectors = np.linalg.eigh(ld)
    root, random, false = vectors * values.clip(min=0) ** 0.5, np.random.default_rng(0), []
    for _ in range(12):
        z = 30 * ld.to_numpy()[:, random.integers(len(ld))] + root @ random.normal(size=len(ld))
        panel = np.corrcoef(root @ random.normal(size=(len(ld), 378)))
        sets = mr.finemap(mr.Pairs(z, 1, z, 1, n_exposure=1e5, n_outcome=1e5, ld=panel, panel_size=378))
        sets = sets[sets.lead & (sets.trait == "exposure")]
        false.append((len(sets) > 1, (sets.status == "ok").sum() > 1))
    found, trusted = np.sum(false, 0)
    assert found >= 4
    assert trusted <= 1


def test_a_trait_without_a_signal_has_a_status():
    rows = mr.fit(pairs("sim_linked", beta_outcome=0.0), "coloc_susie")
    assert rows.status.tolist() == ["no_credible_set"]
    assert mr.finemap(pairs("sim_linked", beta_outcome=0.0)).status.iloc[-1] == "no_credible_set"


@pytest.mark.parametrize(("case", "snp"), [("znrf3", "rs5762900"), ("sim_causal", "rs1040427")])
def test_a_reversed_sign_is_found_and_left_out(case, snp):
    table, ld = region(case)
    turned = pairs(case, beta_exposure=table.beta_exposure.mask(table.snp == snp, -table.beta_exposure))
    for method, data in {"mismatch": pairs(case), "mismatch_flipped": turned}.items():
        rows = mr.check_ld(data).query("trait == 'exposure'").set_index("snp")
        found = {"s": rows.misfit.iloc[0], "max_abs_t": rows.residual.abs().max(), "n_flagged": rows.flagged.sum()}
        matches(case, method, found | ({"log_lr_flipped_snp": rows.log_lr[snp]} if data is turned else {}))
    methods = ["coloc_susie", "pcgmm", "pcivw"]
    found, wanted = mr.fit(turned, methods), mr.fit(mr.Pairs.from_frame(table[table.snp != snp]).with_ld(ld), methods)
    assert set(found.reversed_snp.dropna()) == {snp}
    columns = ["n_snps", "estimate", "pp_h4"]
    close(found[columns].to_numpy(float), wanted[columns].to_numpy(float), rtol=1e-6)


@pytest.mark.parametrize("method", ["coloc_susie", "smr", "pcgmm", "pcivw"])
def test_a_matrix_of_r_squared_is_never_ok(method):
    table, ld = region("sim_causal")
    assert "ok" not in set(mr.fit(mr.Pairs.from_frame(table).with_ld(ld**2), method).status)


@pytest.mark.parametrize("case", CASES)
def test_smr(case):
    row = mr.fit(pairs(case), "smr").iloc[0]
    found = {"top_snp": row.top_snp, "beta": row.estimate, "se": row.se, "pvalue": row.pvalue}
    matches(case, "smr", found | {"heidi_pvalue": row.heidi_pvalue, "heidi_variants": row.n_heidi})
    table, _ = region(case)
    smaller = pairs(case, beta_outcome=table.beta_outcome / 1000, se_outcome=table.se_outcome / 1000)
    close(mr.SMR()(smaller).heidi_pvalue, row.heidi_pvalue, rtol=1e-6)


@pytest.mark.parametrize("statistic", [0.01, 3, 6, 20, 3000])
def test_the_saddlepoint_is_near_an_exact_tail(statistic):
    found = weighted_chi2_log_p(torch.tensor([2.0 * statistic]).double(), torch.tensor([[2.0] * 6 + [0]]).double())
    wanted = stats.chi2.logsf(statistic, 6) if statistic < 100 else np.log(1 + 1500 + 1500**2 / 2) - 1500
    close(found, wanted, atol=0.03)


@pytest.mark.parametrize("case", CASES[:3])
def test_principal_components(case):
    plain, robust, ivw = (model(pairs(case)) for model in (mr.PCGMM(False), mr.PCGMM(), mr.PCIVW()))
    found = {"components": plain.n_components, "f": plain.f, "beta_plain": plain.estimate, "se_plain": plain.se}
    found |= {"q_plain": plain.q, "kappa": robust.kappa, "beta": robust.estimate, "se": robust.se}
    matches(case, "pcgmm_uncentred", found | {"beta_ivw": ivw.estimate, "se_ivw_fixed": ivw.se_fixed})
    matches(case, "pcgmm_peer_robust", {"beta": robust.estimate, "se": robust.se})


def test_outcomes_that_share_a_region_get_their_own_answers():
    (table, ld), one = region("sim_causal"), pairs("sim_causal")
    x, sx, y, sy = (each[0] for each in effects(one))
    outcomes = torch.stack([y, -y / 2, y.masked_fill(torch.arange(len(y)) % 7 == 0, torch.nan), y])
    sizes = {"n_exposure": table.n_exposure, "n_outcome": table.n_outcome, "ld": ld.to_numpy()}
    for method in ("coloc_susie", "smr", "pcgmm"):
        together = mr.fit(mr.Pairs(x, sx, outcomes, sy, **sizes), method).select_dtypes(float)
        alone = pd.concat(mr.fit(mr.Pairs(x, sx, own, sy, **sizes), method) for own in outcomes).select_dtypes(float)
        close(together.to_numpy(), alone.to_numpy(), rtol=1e-6, atol=1e-9)


def test_the_regional_plot_marks_ld_with_the_lead():
    (table, ld), ax = region("sim_causal"), mr.plot.region(mr.SMR()(pairs("sim_causal")))
    marks = dict(zip(*ax.get_legend_handles_labels()[::-1], strict=True))
    close(
        marks["r² 0.5 to 0.8"].get_xdata(), table.pos[(ld["rs8138930"] ** 2).between(0.5, 0.8).to_numpy()].values / 1e6
    )
    assert "rs8138930" in marks


@pytest.mark.parametrize("method", ["smr", "pcivw", "coloc_susie"])
def test_an_outcome_with_many_reversed_signs_is_not_ok(method):
    table, _ = region("sim_causal")
    signs = np.where(np.random.default_rng(0).random(len(table)) < 0.3, -1, 1)
    assert mr.fit(pairs("sim_causal", beta_outcome=table.beta_outcome * signs), method).status[0] == "ld_mismatch"
