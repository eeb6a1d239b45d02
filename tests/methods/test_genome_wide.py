"""CAUSE and MR-APSS, against the values of their pages."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import classic, close, effects, shared

import torchmr as mr
from torchmr.methods.cause.nuisance import Nuisance, fit_nuisance
from torchmr.methods.cause.posterior import Model
from validation import designs
from validation.cells import covers

C = [[1.1520503527, 0.1617686722], [0.1617686722, 1.0911427576]]
OMEGA = [[1.852219936e-7, 4.599093463e-8], [4.599093463e-8, 4.132105538e-8]]
P = 2.193201627e-5


def table(name):
    return pd.read_csv(shared(f"comparators/{name}"))


@pytest.mark.parametrize(
    ("threshold", "omega", "wanted"),
    [
        (P, OMEGA, [0.2167070, 0.02633183, 67.73042, 2.14617e-6, 4.94183e-7, 0.228038]),
        (P, None, [0.2393864, 0.01241164, 371.99797, 1.01310e-6, 1.87673e-7, 0.682872]),
        (1, OMEGA, [0.2112902, 0.00892682, 560.22903, 3.24356e-6, 9.67166e-8, 0.9999]),
        (5e-8, OMEGA, [0.2282442, 0.03552251, 41.28497, 2.52433e-6, 6.86137e-7, 0.368253]),
    ],
)
def test_apss(threshold, omega, wanted):
    rows = table("bmi_t2d_apss.csv.gz")
    rows = rows[(rows.beta_exposure / rows.se_exposure).abs() > 5.45131] if threshold == 5e-8 else rows
    found = mr.fit(rows, mr.APSS(threshold, intercepts=C, omega=omega)).iloc[0]
    close(found[["estimate", "se", "likelihood_ratio"]].tolist(), wanted[:3], rtol=1e-5)
    close(found[["sigma2", "tau2", "foreground_share"]].tolist(), wanted[3:], rtol=1e-3)


def test_apss_without_a_background_says_so_and_is_not_trapped_by_its_start():
    result = mr.APSS(1)(classic("ldl_chd"))
    close([result.estimate, result.se], [2.825289, 0.6678057], rtol=1e-5)
    assert "no background" in result.summary()
    extra = zip(effects(classic("bmi_cad")), (0, 0.01, 0, 0.2), strict=True)
    result = mr.APSS(1)(mr.Pairs(*(np.append(column, value) for column, value in extra)))
    close([result.estimate, result.se, result.pvalue], [0.29808, 0.12430, 0.016485], rtol=1e-4)


@pytest.mark.parametrize("effect", [0, 0.2])
def test_apss_needs_its_background_to_hold_its_level(effect):
    pairs = designs.apss_model(80, 0, "cpu", effect)
    result = mr.APSS(5e-5, intercepts=designs.APSS_INTERCEPTS, omega=designs.APSS_OMEGA)(pairs)
    assert abs(result.estimate.mean() - effect) < 0.01
    assert covers(result, effect).double().mean() > 0.88
    assert effect or covers(mr.APSS(5e-5)(pairs), effect).double().mean() < 0.5


def test_gradients_reach_apsss_background():
    pairs = mr.Pairs.from_frame(table("bmi_t2d_apss.csv.gz")[:200])

    def estimate(scales):
        matrices = [
            torch.tensor(each, dtype=torch.float64) * scale for each, scale in zip((C, OMEGA), scales, strict=True)
        ]
        return mr.APSS(P, intercepts=matrices[0], omega=matrices[1])(pairs).estimate

    assert torch.autograd.gradcheck(estimate, torch.ones(2, dtype=torch.float64, requires_grad=True), rtol=1e-4)


def test_causes_nuisance_parameters():
    columns = [each[0] for each in effects(mr.Pairs.from_frame(table("height_ph251_chr22.csv.gz")))]
    found = fit_nuisance(*columns)
    a = [
        0,
        0.0016014898,
        0.0022648486,
        0.0045296972,
        0.0045296972,
        0.0045296972,
        0.0064059593,
        0.0128119185,
        0.0181187889,
    ]
    close(found.sd_exposure, a, rtol=1e-6)
    close(
        found.sd_outcome, [0, 0, 0, 0, 0.0037815651, 0.0106958812, 0.0037815651, 0.0037815651, 0.0106958812], rtol=1e-6
    )
    close(found.weights, [0.24484, 0.24601, 0.11608, 0.09460, 0.26292, 0.00275, 0.02550, 0.00317, 0.00413], atol=1e-4)
    close(found.rho, -0.20426, atol=1e-4)
    close(Model(*columns, found, 10**5).log_f(torch.zeros(1)).sum(), 102123.8570, rtol=0, atol=1e-4)


def cause(prior, p):
    rows = table("cause_priors.csv").query("prior == @prior")
    return mr.CAUSE(
        p, rho=rows.rho.iloc[0], sd_exposure=rows.sd_exposure, sd_outcome=rows.sd_outcome, weights=rows.weight
    )


@pytest.mark.parametrize(
    ("file", "prior", "p", "likelihoods", "slopes", "others", "gaps"),
    [
        ("ldl_cad_gsmr.csv", "ldl_cad", 1e-3, [-312.867593, -275.443758], [0.4194, 0.3224, 0.5161, 0.4924, 0.6354],
            [1.488434, -0.0435, 0.0252], [-29.438, 5.123, -36.850, 6.534, -7.412, 1.560, -4.752]),
        ("bmi_t2d_cause.csv.gz", "bmi_t2d", 1.2442e-15, [72.145627, 90.095719],
            [0.2213, 0.1697, 0.2730, 0.2554, 0.6253],
            [0.258485, -0.0057, 0.0440], [-29.567, 4.878, -36.376, 6.447, -6.809, 1.829, -3.722]),
    ],
)  # fmt: skip
def test_causes_posteriors(file, prior, p, likelihoods, slopes, others, gaps):
    model, pairs = cause(prior, p), mr.Pairs.from_frame(table(file))
    result = model(pairs)
    row, used = result.to_frame().iloc[0], result.shared_prob[0].isfinite()
    close(row[["estimate", "ci_low", "ci_high", "sharing_eta", "sharing_q"]].tolist(), slopes, atol=0.001)
    close(row[["prior_sd", "eta", "q"]].tolist(), others, atol=0.002)
    names = [
        f"{kind}_elpd_{models}"
        for models in ("null_sharing", "null_causal", "sharing_causal")
        for kind in ("delta", "se")
    ]
    close(row[[*names, "z_sharing_causal"]].tolist(), gaps, atol=0.01)
    nuisance = Nuisance(
        *(
            torch.tensor(model.options[name], dtype=torch.float64)
            for name in ("rho", "sd_exposure", "sd_outcome", "weights")
        )
    )
    one = Model(*(each[0, used] for each in effects(pairs)), nuisance, 10**5)
    at = torch.tensor([[0, 0, 0], [0.4, -0.2, 0.1]], dtype=torch.float64)
    close(torch.stack([one.log_likelihood(*each) for each in at]), likelihoods, atol=1e-6)


def test_cause_refines_its_grid_where_it_must():
    result = cause("bmi_t2d", 5e-8)(mr.Pairs.from_frame(table("bmi_t2d_cause.csv.gz")))
    close(result.estimate, 0.1919, atol=0.001)
    close(result.z_sharing_causal, -4.783, atol=0.02)


def test_cause_with_a_background_does_not_depend_on_units():
    x, sx, y, sy = (each[0] for each in effects(mr.Pairs.from_frame(table("height_ph251_chr22.csv.gz"))))
    rows = ((x / sx).abs() > 6).nonzero()[::40, 0]
    results = []
    for unit in (1, 300):
        background = mr.Pairs(x, sx, y * unit, sy * unit)
        with pytest.warns(UserWarning, match="13,077 variants"):
            results.append(mr.CAUSE()(mr.Pairs(*(each[rows] for each in effects(background))), background=background))
    close([results[1].estimate / 300, results[1].pvalue], [results[0].estimate, results[0].pvalue], rtol=1e-4)
    with pytest.raises(ValueError, match="needs a background"):
        mr.CAUSE()(background)
