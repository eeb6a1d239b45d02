"""From genome-wide files with LD and shared samples, through the pipeline, with no option."""

import shutil
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from helpers import close
from scipy import stats

import torchmr as mr
from torchmr.cli import main
from validation.genome import Genome, Traits, truths

DESIGN = Traits(count=18)


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    genome = Genome(tmp_path_factory.mktemp("genome"))
    exposures, outcomes = genome.write(DESIGN)
    table = mr.scan(exposures, outcomes, genome.panel, out=genome.folder / "scan")
    return SimpleNamespace(genome=genome, panel=genome.panel, exposures=exposures, outcomes=outcomes, table=table)


def one(world, exposure=0, outcome=0, **settings):
    return mr.prepare(
        {"exposure": world.exposures[exposure], "outcome": world.outcomes[outcome]}, world.panel, **settings
    )


def test_a_scan_holds_its_level_and_covers(world):
    table = world.table.assign(truth=truths(world.table, DESIGN))
    first, ivw = table.drop_duplicates("pair"), table[table.method == "ivw"]
    assert set(zip(first.method, first.overlap, first.status, strict=True)) == {("conditional", "estimated", "ok")}
    assert 115 < first.n_snps.mean() < 145
    close(first.rho.to_numpy(), DESIGN.rho, atol=0.04)
    assert 0.03 <= (first.pvalue[first.truth == 0] < 0.05).mean() <= 0.08
    assert ((first.ci_low <= first.truth) & (first.truth <= first.ci_high)).mean() >= 0.9
    assert (ivw.pvalue[ivw.truth == 0] < 0.05).mean() > 0.6


def test_every_route_gives_the_same_row(world, tmp_path):
    prepared, columns = one(world, 2, 1), ["estimate", "se", "pvalue", "rho", "rho_se"]
    prepared.save(tmp_path / "table.csv")
    wanted = world.table.query("exposure == 'exposure_2' and outcome == 'outcome_1'")
    stored = mr.open_results(world.genome.folder / "scan").instruments("exposure_2", "outcome_1")
    for source in (prepared, tmp_path / "table.csv", mr.read_pairs(tmp_path / "table.csv"), stored):
        close(mr.fit(source, "conditional")[columns].to_numpy(), wanted[columns][:1].to_numpy(), rtol=1e-6)
    several = mr.prepare({"x": world.exposures[2], "a": world.outcomes[1], "b": world.outcomes[2]}, world.panel)
    close(mr.fit(several, "conditional").rho[0], wanted.rho.iloc[0])


def test_the_corrected_test_gates_the_follow_up_and_no_file_is_read_twice(world, tmp_path, work):
    sides = world.exposures[:3], world.outcomes[:3]
    table = mr.scan(*sides, world.panel, out=tmp_path / "scan", follow_up=["raps", "rivw", "apss"], follow_p=1e-3)
    assert set(Counter(work.read).values()) == {1}
    followed = table[table.method.isin(["raps", "rivw", "apss"])]
    assert truths(followed, DESIGN).tolist() == [DESIGN.effect] * 9
    own = followed[followed.method != "raps"]
    assert (own.status == "ok").all()
    assert (own.n_snps > 200).all()
    assert ((own.estimate - DESIGN.effect).abs() < 3 * own.se).all()
    assert set(own.background.dropna()) == {"estimated"}
    mr.write_report(tmp_path / "scan", tmp_path / "report.html")
    assert "sample overlap is estimated" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_grown_scan_has_the_same_rows(world, tmp_path):
    mr.scan(world.exposures[:1], world.outcomes[:1], world.panel, out=tmp_path / "scan")
    grown = mr.scan(world.exposures[:2], world.outcomes[:2], world.panel, out=tmp_path / "scan")
    both = grown.merge(world.table, on=["exposure", "outcome", "method"])
    assert len(both) == 12
    close(both.pvalue_x.to_numpy(), both.pvalue_y.to_numpy())


def test_each_method_selects_at_its_own_threshold(world):
    prepared = one(world, methods=["ivw", "rivw", "apss", "cause"])
    with pytest.warns(UserWarning, match="80,000 variants"):
        table = mr.fit(prepared, ["ivw", "rivw", "apss", "cause"]).set_index("method")
    assert table.n_snps["ivw"] < table.n_snps["apss"] < table.n_snps["cause"]
    assert (table.status == "ok").all()
    close(table.estimate.to_numpy(), DESIGN.effect, atol=0.06)
    with pytest.raises(ValueError, match="Name the method in prepare"):
        mr.fit(one(world), "rivw")


def test_files_that_cannot_tell_say_so(world, tmp_path, capsys):
    gwas = pd.read_parquet(world.exposures[0])
    gwas[gwas.neg_log10_p > 0.5].to_parquet(filtered := tmp_path / "filtered.parquet")
    files = ["--exposure", str(filtered), str(world.exposures[1]), "--outcome", str(world.outcomes[0])]
    assert main(["scan", *files, "--ld", str(world.panel), "--out", str(tmp_path / "scan")]) == 0
    assert "overlap is not known for 1 pair" in capsys.readouterr().err
    table = mr.open_results(tmp_path / "scan").results()
    assert table.drop_duplicates("pair").method.tolist() == ["ivw", "conditional"]
    stated = mr.fit(mr.prepare({"exposure": filtered, "outcome": world.outcomes[0]}, world.panel, rho=0.3))
    assert stated[["method", "overlap", "rho"]].iloc[0].tolist() == ["conditional", "stated", 0.3]


def test_methods_of_several_studies_get_their_noise_correlation(world):
    studies = {"exposure": world.exposures[0], "men": world.outcomes[0], "women": world.outcomes[1]}
    model = mr.Int2MR("laplace")
    prepared = mr.prepare(studies, world.panel, methods=model, proportion={"men": 1, "women": 0}, background=0)
    table = mr.fit(prepared, model).set_index("term")
    assert table.overlap["interaction"] == "estimated"
    assert ((table.estimate - [DESIGN.effect, 0, DESIGN.effect]).abs() < 3 * table.se).all()
    traits = mr.prepare(studies, world.panel, methods="flowmr", select=list(studies.values())[:2], background=0)
    matrix = mr.Traits.from_frame(traits.instruments).noise_corr[0]
    close(matrix[[0, 0, 1], [1, 2, 2]], DESIGN.rho, atol=0.04)


def test_dense_signals_with_much_overlap(world):
    """rivw's noise must have the errors' LD, and MR-APSS's normal effects cannot size so large an allowance."""
    dense = Traits(4, rho=0.6, causal=6000, size=2.4)
    table = mr.scan(
        *world.genome.write(dense, "dense_"), world.panel, out=world.genome.folder / "dense", methods=["rivw", "apss"]
    )
    rivw = table.assign(error=(table.estimate - truths(table, dense)) / table.se).query("method == 'rivw'")
    assert abs(rivw.error.mean()) < 0.8
    assert (table.status[table.method == "apss"] == "strong_overlap").mean() > 0.7


def test_rounding_and_genomic_control_do_not_move_the_correction(world, tmp_path):
    gwas, wanted = pd.read_parquet(world.exposures[0]), mr.fit(one(world, 0, 1), "conditional").iloc[0]
    controlled = gwas.assign(neg_log10_p=-stats.chi2.logsf((gwas.beta / gwas.se) ** 2 / 1.2, 1) / np.log(10))
    stricter = mr.fit(one(world, 0, 1, p=2 * stats.norm.sf(5.45131 * 1.2**0.5)), "conditional").iloc[0]
    for name, (table, row) in {"a": (gwas.round({"beta": 3, "se": 3}), wanted), "b": (controlled, stricter)}.items():
        table.to_parquet(path := tmp_path / f"{name}.parquet")
        found = mr.fit(mr.prepare({"exposure": path, "outcome": world.outcomes[1]}, world.panel), "conditional").iloc[0]
        assert found.n_snps == row.n_snps
        assert abs(found.estimate - row.estimate) < 0.25 * row.se


def test_a_copy_of_the_exposure_is_no_separate_selection(world, tmp_path):
    shutil.copy(world.exposures[0], copy := tmp_path / "copy.parquet")
    found, wanted = (mr.fit(one(world, **select), "conditional") for select in ({"select": [copy]}, {}))
    close(found.estimate[0], wanted.estimate[0])


def test_apss_when_the_outcomes_size_varies(world, tmp_path):
    gwas = pd.read_parquet(world.outcomes[0])
    noisy = gwas.chrom.astype(int) > 7  # which keeps the true effects, and triples the errors
    extra = np.random.default_rng(0).normal(size=len(gwas)) * gwas.se * 8**0.5 * noisy
    gwas = gwas.assign(beta=gwas.beta + extra, se=gwas.se * (1 + 2 * noisy))
    gwas.assign(neg_log10_p=-stats.chi2.logsf((gwas.beta / gwas.se) ** 2, 1) / np.log(10)).to_parquet(
        tmp_path / "y.parquet"
    )
    row = mr.fit(
        mr.prepare({"exposure": world.exposures[0], "outcome": tmp_path / "y.parquet"}, world.panel, methods="apss"),
        "apss",
    ).iloc[0]
    assert abs(row.estimate - DESIGN.effect) < 2.5 * row.se


def test_ldsc_refuses_a_filtered_file(world):
    gwas = mr.read_gwas(world.exposures[0], p=0.5)
    with pytest.raises(ValueError, match="filtered on its p-values"):
        mr.ldsc({"cut": gwas}, mr.ld_scores(world.panel, most=5000))
