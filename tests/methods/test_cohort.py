"""Cohorts and two-stage least squares, with the contract's promises as they apply to individual-level data."""

import math
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import close

import torchmr as mr
from torchmr.data import cohort as cohort_module

WEIGHTS = [0.3, 0.2, 0.1, 0.4, 0.2]


def people(n=600, seed=0):
    generator = np.random.default_rng(seed)
    genotypes = generator.binomial(2, 0.3, (n, 5)).astype(float)
    covariates, group, shared = generator.normal(50, 10, (n, 2)), generator.integers(0, 2, n), generator.normal(size=n)
    x = genotypes @ WEIGHTS * 2 + 0.02 * covariates[:, 0] + shared + generator.normal(size=n)
    y = (0.5 + 0.3 * group) * x + 0.05 * covariates[:, 1] + shared + generator.normal(size=n) * (1 + genotypes[:, 0])
    return genotypes, x, y, covariates, group


@pytest.mark.parametrize("interaction", [False, True])
@pytest.mark.parametrize("instrument", ["variants", "score"])
def test_two_stage_matches_linearmodels(instrument, interaction):
    iv = pytest.importorskip("linearmodels.iv")
    genotypes, x, y, covariates, group = people()
    model = mr.TwoStage(instrument, weights=WEIGHTS if instrument == "score" else None, interaction=interaction)
    result = model(mr.Cohort(genotypes, x, y, covariates, group=group))
    instruments, exposures = genotypes if instrument == "variants" else genotypes @ np.c_[WEIGHTS], x[:, None]
    if interaction:
        instruments, exposures = (np.hstack([v, v * group[:, None]]) for v in (instruments, exposures))
    reference = iv.IV2SLS(y, np.column_stack([np.ones(600), covariates, group]), exposures, instruments)
    robust, plain = (reference.fit(cov_type=kind, debiased=True) for kind in ("robust", "unadjusted"))
    close(
        [result.estimate, result.se, result.se_classical],
        [robust.params.iloc[-1], robust.std_errors.iloc[-1], plain.std_errors.iloc[-1]],
    )
    ordinary_f = plain.first_stage.diagnostics["f.stat"].iloc[-1]
    if not interaction:
        close(result.first_stage_f, ordinary_f, rtol=1e-8)
    else:
        assert result.first_stage_f != pytest.approx(ordinary_f)  # it is the conditional one
        close(
            [result["group1"].estimate, result["group1"].se ** 2],
            [robust.params.iloc[-2:].sum(), robust.cov.iloc[-2:, -2:].values.sum()],
        )


def test_summary_statistics_match_statsmodels():
    api = pytest.importorskip("statsmodels.api")
    genotypes, x, y, covariates, _ = people()
    pairs = mr.Cohort(genotypes, x, y, covariates).to_pairs(ld=True)
    fits = [api.OLS(trait, np.column_stack([genotypes[:, 2], np.ones(600), covariates])).fit() for trait in (x, y)]
    close([pairs.beta_exposure[2], pairs.se_outcome[2]], [fits[0].params[0], fits[1].bse[0]])
    close(pairs.rho[2], np.corrcoef(fits[0].resid, fits[1].resid)[0, 1])
    close(pairs.ld, np.corrcoef(genotypes.T), atol=0.02)
    close(mr.IVW()(pairs).estimate, mr.TwoStage()(mr.Cohort(genotypes, x, y, covariates)).estimate, rtol=0.01)


def test_missing_values_are_handled_and_counted(monkeypatch):
    genotypes, x, y, covariates, _ = people()
    x[0], y[1], covariates[2, 0], genotypes[1:6, 3] = math.nan, math.inf, math.nan, math.nan
    filled = np.where(np.isnan(genotypes), np.nanmean(genotypes[3:, 3]), genotypes)
    wanted = mr.TwoStage()(mr.Cohort(filled[3:], x[3:], y[3:], covariates[3:]))
    monkeypatch.setattr(cohort_module, "CHUNK", 333)
    for coded in (genotypes, np.nan_to_num(genotypes, nan=-127).astype(np.int8), pd.DataFrame(genotypes).fillna(-9)):
        result = mr.TwoStage()(mr.Cohort(coded, x, y, covariates))
        assert (result.n_people, result.n_excluded, result.n_imputed) == (597, 3, 3)
        close([result.estimate, result.se], [wanted.estimate, wanted.se])


def test_coding_order_units_and_redundant_columns_change_nothing():
    genotypes, x, y, covariates, _ = people()
    wanted = mr.TwoStage()(mr.Cohort(genotypes, x, y, covariates))
    changed = np.column_stack([2 - genotypes[:, ::-1], genotypes[:, 0], np.ones(600)])
    more = np.column_stack([covariates * 1e6, covariates.sum(1), np.full(600, 0.1)])
    result = mr.TwoStage()(mr.Cohort(changed, x * 1e-5 + 3, y * 7, more))
    close(
        [result.estimate / 7e5, result.neg_log10_p, result.first_stage_f],
        [wanted.estimate, wanted.neg_log10_p, wanted.first_stage_f],
        rtol=1e-7,
    )
    assert (result.n_snps, result.n_dropped) == (6, 1)


@pytest.mark.parametrize(
    "model", [mr.TwoStage(), mr.LOVA(p_exposure=0.5, p_direct=1e-3, n_boot=20, n_perm=0)], ids=["tsls", "lova"]
)
def test_batches_statuses_gradients_and_devices(model, device):
    genotypes, x, y, covariates, _ = (torch.from_numpy(values).to(device) for values in people(150))
    outcomes = torch.stack([y, y * math.nan, -y]).requires_grad_()
    with torch.device("meta"):
        result = model(mr.Cohort(genotypes, x.requires_grad_(), outcomes, covariates))
    alone = model(mr.Cohort(genotypes, x, y, covariates))
    assert (result.status != 0).tolist() == [False, True, False]
    assert result.estimate.device.type == device.type
    close(result.estimate, [alone.estimate.item(), math.nan, -alone.estimate.item()])
    close(torch.autograd.grad(result.estimate[:2].nansum(), x)[0], torch.autograd.grad(alone.estimate, x)[0])
    assert torch.autograd.gradcheck(
        lambda *v: model(mr.Cohort(*v)).estimate,
        [v.requires_grad_() for v in (genotypes, x, y, covariates)],
        fast_mode=True,
    )
    narrow = model(mr.Cohort(*(v.detach().float() for v in (genotypes, x, y, covariates))))
    assert narrow.estimate.dtype == torch.float32
    close(narrow.estimate, alone.estimate, atol=1e-3 * alone.se.item())
    assert pickle.loads(pickle.dumps(narrow)).summary() == narrow.summary()


def test_statuses_and_the_far_tail():
    genotypes, x, y, *_ = people()
    for arguments, status in (
        ((genotypes[:6], x[:6], y[:6]), mr.Status.TOO_FEW_PEOPLE),
        ((genotypes, x, 0 * y), mr.Status.NUMERICAL_FAILURE),
        ((0 * genotypes, x, y), mr.Status.TOO_FEW_VARIANTS),
        ((genotypes, 0 * x + 0.1, y), mr.Status.NO_EXPOSURE_EFFECT),
    ):
        result = mr.TwoStage()(mr.Cohort(*arguments))
        assert result.status == status
        assert result.estimate.isnan()
    assert 324 < mr.TwoStage()(mr.Cohort(genotypes, x, x + y / 100)).neg_log10_p < math.inf


def test_fit_takes_a_cohort_and_passes_over_it_once(monkeypatch):
    cohort, passes = mr.simulate.cohort(90_000, variants=20).data, []
    rows = mr.Cohort.rows
    monkeypatch.setattr(mr.Cohort, "rows", lambda *arguments: (passes.append(1), rows(*arguments))[1])
    assert mr.fit(cohort, ["ivw", "lova", mr.LOVA(start=0.2)]).status.eq("ok").all()
    assert len(passes) == 1
    assert mr.fit(cohort, "tsls").n_people[0] == 90_000


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"outcome": np.ones(5)}, "same people"),
        ({"group": np.full(600, 2)}, "0 or 1"),
        ({"genotypes": np.full((600, 2), 255, np.uint8)}, "hold 255"),
        ({"genotypes": np.ones(600)}, "person, snp"),
    ],
)
def test_wrong_cohorts_say_why(change, message):
    with pytest.raises(ValueError, match=message):
        mr.Cohort(**dict(zip(("genotypes", "exposure", "outcome"), people(), strict=False)) | change)


@pytest.fixture
def plink(tmp_path):
    bed_reader = pytest.importorskip("bed_reader")
    genotypes, x, y, covariates, _ = people()
    genotypes[5, 1] = math.nan
    ids = [f"{i:04d}" for i in range(600)]
    bed_reader.to_bed(tmp_path / "a.b.bed", genotypes, properties={"iid": ids, "sid": list("vwxyz")})
    table = pd.DataFrame({"FID": 0, "IID": ids, "BMI": x, "sbp": y, "age": covariates[:, 0]})
    return tmp_path / "a.b", table, genotypes


def test_plink_files_are_joined_on_the_sample_id(plink, tmp_path):
    prefix, table, genotypes = plink
    kept = table[2:]
    wanted = mr.TwoStage()(mr.Cohort(genotypes[2:, [3, 1]], kept.BMI, kept.sbp, kept.age))
    table.loc[1, "sbp"] = -9
    table["sbp"] = table.sbp.where(table.sbp.abs() != 10)
    shuffled = pd.concat([table[1:], table[:1].assign(IID="stranger")]).sample(frac=1, random_state=0)
    (tmp_path / "pheno.txt").write_text("#" + shuffled.to_csv(sep=" ", index=False))
    for source in (shuffled, tmp_path / "pheno.txt"):
        result = mr.TwoStage()(mr.Cohort.from_plink(prefix, source, "bmi", "sbp", covariates=["age"], snps=["y", "w"]))
        close([result.estimate, result.se], [wanted.estimate, wanted.se])
        assert (result.n_excluded, result.n_imputed) == (2, 1)
        assert "bmi -> sbp" in result.summary()


def test_plink_trouble_is_named(plink):
    prefix, table, _ = plink
    for frame, options, message in (
        (pd.concat([table, table[:1]]), {}, "row 601 .* twice"),
        (table.assign(IID=table.IID + "x"), {}, "none of the sample ids"),
        (table.drop(columns="sbp"), {}, "no column sbp"),
        (table.assign(sbp=np.arange(600) - 300), {}, "code for missing"),
        (table, {"snps": ["v", "rs1"]}, "lacks 1 of the snps, such as rs1"),
    ):
        with pytest.raises(mr.TableError, match=message):
            mr.Cohort.from_plink(prefix, frame, "bmi", "sbp", **options)


def test_correlated_variants_are_never_taken_for_independent_ones():
    genotypes, x, y, *_ = people(5000)
    copies = np.where(np.random.default_rng(1).random(genotypes.shape) < 0.9, genotypes, genotypes[::-1])
    cohort = mr.Cohort(np.hstack([genotypes, copies]), x, y)
    close(mr.fit(cohort, mr.IVW("fixed")).se[0], mr.fit(mr.Cohort(genotypes, x, y), mr.IVW("fixed")).se[0], rtol=0.02)
    assert cohort.to_pairs().ld is not None
    assert mr.fit(cohort, "weighted_median").n_snps[0] == genotypes.shape[1]


def test_standardised_genotypes_are_not_taken_for_missing_ones():
    genotypes, x, y, *_ = people()
    close(mr.TwoStage()(mr.Cohort((genotypes - 0.6) / 0.65, x, y)).se, mr.TwoStage()(mr.Cohort(genotypes, x, y)).se)
