"""A method is served from what it declares, by `fit`, `prepare`, `scan` and `report` alike."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import close
from toy_method import SharedPeak

import torchmr as mr
from torchmr.cli import main

REGION = "1:1-11500000"  # two loci of five variants


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(mr.METHODS, "shared_peak", SharedPeak)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    """Files in which every locus has an effect."""
    return mr.simulate.files(tmp_path_factory.mktemp("dense"), 2, 2, loci=66, hits=66, effect=0.8)


def expected(files, exposure, outcome):
    x, y = (mr.read_gwas(path, region=REGION) for path in (files.exposures[exposure], files.outcomes[outcome]))
    table = mr.harmonise(x, y).query("dropped.isna()")
    first, second = ((table[f"beta_{s}"] / table[f"se_{s}"]).abs().idxmax() for s in ("exposure", "outcome"))
    r = mr.ld_matrix(table, files.panel).loc[table.snp[first], table.snp[second]]
    return len(table), r**2, abs(table.pos[first] - table.pos[second])


def test_a_method_without_an_estimate_runs_on_tensors():
    x, y, ld = torch.tensor([1.0, 5, 2]), torch.tensor([[1.0, 2, 6], [0, 9, 1]]), torch.eye(3) * 0.4 + 0.6
    result = SharedPeak()(mr.Pairs(x, 1, y, 1, pos=[100, 250_000_001, 250_000_004], ld=ld).to(torch.float32))
    close(result.peak_r2, [0.36, 1], rtol=1e-6)
    assert (result.peak_distance.tolist(), result.status.tolist()) == ([3, 0], [0, 0])
    assert result.to_frame().estimate.isna().all()
    assert "peak_r2 = 0.36" in result.summary()
    with pytest.raises(ValueError, match="needs pos and ld"):
        SharedPeak()(mr.Pairs(x, 1, y, 1))
    assert SharedPeak()(mr.Pairs(x, 1, y[0], 1, pos=[1, math.nan, 3], ld=ld)).status == mr.Status.INCOMPLETE_VARIANTS


def test_it_runs_through_prepare_fit_scan_and_report(dense, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    common = ["--ld", str(dense.panel), "--region", REGION, "--method", "ivw,shared_peak"]
    studies = ["--exposure", str(dense.exposures[0]), "--outcome", str(dense.outcomes[0])]
    assert main(["prepare", *studies, *common, "--out", "pair.csv"]) == 0
    assert main(["fit", "pair.csv", "--method", "ivw,shared_peak"]) == 0
    assert "peak_r2 = " in capsys.readouterr().out
    assert main(["fit", "pair.csv", "--method", "ivw,shared_peak", "--out", "fitted"]) == 0
    studies = ["--exposure", *map(str, dense.exposures), "--outcome", *map(str, dense.outcomes)]
    assert main(["scan", *studies, *common, "--out", "scanned"]) == 0

    columns, scanned = ["n_snps", "peak_r2", "peak_distance"], mr.open_results("scanned").results()
    wanted = [expected(dense, exposure, outcome) for outcome in (0, 1) for exposure in (0, 1)]
    close(scanned.query("method == 'shared_peak'")[columns].to_numpy(float), wanted)
    assert (scanned.query("method == 'ivw'").n_snps <= 2).all()
    for table in (mr.fit("pair.csv", ["ivw", "shared_peak"]), mr.open_results("fitted").results()):
        close(table[["estimate", *columns]].to_numpy(float), scanned[["estimate", *columns]][:2].to_numpy(float))
    for folder, pairs in (("fitted", 1), ("scanned", 3)):
        assert main(["report", folder, "--out", f"{folder}.html"]) == 0
        page = (tmp_path / f"{folder}.html").read_text()
        assert page.count("<figcaption>Each variant&#39;s r² with the exposure") == pairs
        assert page.count("<th>peak_r2</th>") == pairs
        assert "each trait has one signal" in page


def test_it_can_be_a_scans_only_method_or_its_follow_up(dense, tmp_path):
    alone = mr.scan(*dense, region=REGION, methods="shared_peak", out=tmp_path / "a")
    assert (alone.status == "ok").all()
    assert "peak_r2" in mr.write_report(tmp_path / "a", tmp_path / "a.html").read_text()
    table = mr.scan(*dense, region=REGION, methods="ivw", follow_up="shared_peak", follow_p=1e-6, out=tmp_path / "b")
    followed = table.query("method == 'shared_peak'")
    assert {0, 3} <= set(followed.pair)
    close(followed.peak_r2.tolist(), alone.peak_r2[followed.pair].tolist())


def test_a_region_is_never_replaced_by_instruments(dense, tmp_path):
    studies = {"exposure": dense.exposures[0], "outcome": dense.outcomes[0]}
    with pytest.raises(ValueError, match="needs a whole region"):
        mr.fit(mr.prepare(studies, dense.panel, ld_matrix=True), "shared_peak")
    with pytest.raises(ValueError, match="needs instruments"):
        mr.fit(mr.prepare(studies, dense.panel, region=REGION, methods="shared_peak"), "raps")
    with pytest.raises(ValueError, match="--region"):
        mr.scan(*dense, methods="shared_peak", out=tmp_path)


class Witness(mr.Method):
    """Reports what reaches it."""

    name = "witness"
    needs = mr.Needs(p=1e-3, background="unpruned", columns=("eaf_exposure", "eaf_outcome", "n_outcome", "pos"))
    shows = mr.Shows(values=("weakest_z",))

    def __init__(self):
        super().__init__()

    def prepare(self, data, plan, background):
        assert data.selection == mr.Selection("exposure", 1e-3, 0.001, 10_000)
        assert data.labels["outcome_scale"].names[data.labels["outcome_scale"].codes[0]] == "log_odds"
        return background.rows.sizes

    def fit_block(self, block, job):
        mask, chrom, allele = block["mask"], job.labels("chrom", block), job.labels("effect_allele", block)
        columns = {
            "weakest_z": (block["beta_exposure"] / block["se_exposure"]).abs().masked_fill(~mask, 99).amin(1),
            "frequency_gap": (block["eaf_exposure"] - block["eaf_outcome"]).abs().amax(1),
            "size": block["n_outcome"].amax(1),
            "on_chromosome_2": torch.from_numpy((chrom.codes == chrom.names.get_loc("2")).sum(1)),
            "with_allele_a": torch.from_numpy((allele.codes == allele.names.get_loc("A")).sum(1)),
            "random": job.shared[block.index],
        }
        return mr.Fit({"seen": columns})


def test_a_method_gets_its_own_threshold_background_and_annotations(files, tmp_path, monkeypatch):
    monkeypatch.setitem(mr.METHODS, "witness", Witness)
    methods, studies = ["ivw", "witness"], {"exposure": files.exposures[0], "outcome": files.outcomes[0]}
    prepared = mr.prepare(studies, files.panel, methods=methods, options={"outcome": {"scale": "log_odds"}})
    prepared.save(tmp_path / "pair.tsv")
    outcome = pd.DataFrame({"file": [str(files.outcomes[0])], "scale": "log_odds"})
    scanned = mr.scan(files.exposures[0], outcome, files.panel, methods=methods, out=tmp_path / "a")
    loose = mr.harmonise(
        mr.clump(mr.read_gwas(studies["exposure"]), files.panel, 1e-3), mr.read_gwas(files.outcomes[0])
    )
    loose = loose[loose.dropped.isna()]
    for table in (
        scanned,
        mr.fit(prepared, methods),
        mr.fit(tmp_path / "pair.tsv", methods),
        mr.scan(instruments=prepared, methods=methods, out=tmp_path / "b"),
    ):
        usual, seen = table.to_dict("records")
        assert usual["n_snps"] < seen["n_snps"] == len(loose)
        assert 3.29 < seen["weakest_z"] < 5
        assert (seen["frequency_gap"] < 1e-9, seen["size"]) == (True, 100_000)
        assert (seen["on_chromosome_2"], seen["with_allele_a"]) == (
            np.sum(loose.chrom == "2"),
            np.sum(loose.effect_allele == "A"),
        )
        assert 4000 < seen["random"] < 5000  # all of the panel but its palindromes; pruned, it has about 1,000
