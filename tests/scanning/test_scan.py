"""What a scan computes and stores."""

import hashlib
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import close, shared
from scipy import stats

import torchmr as mr
from torchmr.analysis.multiplicity import adjusted
from torchmr.cli import main
from torchmr.inference import execution
from torchmr.scanning import from_table

NUMBERS = ["n_snps", "estimate", "se", "pvalue"]
QUICK_PCMR = mr.PCMR(n_boot=20, n_null=0)


@pytest.fixture(scope="module")
def scanned(files, tmp_path_factory):
    out = tmp_path_factory.mktemp("scan")
    return mr.scan(*files, out=out, follow_up=[QUICK_PCMR, mr.LOVA(n_perm=0)], follow_fdr=0.001), mr.open_results(out)


def command(files, out, *more):
    given = ["--exposure", *files.exposures, "--outcome", *files.outcomes, "--ld", files.panel, "--out", out, *more]
    return ["scan", *map(str, given)]


def test_a_scan_finds_the_true_effects_and_matches_prepare_and_fit(files, scanned):
    table, folder = scanned
    ivw = table.query("method == 'ivw'")
    true = ivw.exposure.str[-1] == ivw.outcome.str[-1]
    assert len(ivw) == 12
    assert (abs(ivw.estimate - 0.3 * true) < 4 * ivw.se).all()
    for exposure, outcome in ((files.exposures[1], files.outcomes[1]), (files.exposures[3], files.outcomes[0])):
        alone = mr.prepare({"exposure": exposure, "outcome": outcome}, files.panel).instruments
        rows, stored = folder.results(exposure.stem, outcome.stem), folder.instruments(exposure.stem, outcome.stem)
        close(rows[NUMBERS][:2].to_numpy(), mr.fit(alone, ["ivw", "egger"])[NUMBERS].to_numpy())
        pd.testing.assert_frame_equal(stored[alone.columns], alone, check_dtype=False)
        assert rows.n_dropped[0] == alone.dropped.notna().sum()
        close(rows.steiger_pvalue[0], mr.diagnostics.steiger(alone).pvalue[0], atol=0)
        close(rows.min_f[0], mr.diagnostics.strength(alone).min_f[0])


def test_real_files_match_prepare(tmp_path):
    height, disease = shared("ld/ukb_height_chr22.fastGWA.gz"), shared("ld/PH251_chr21_22.txt.gz")
    panel = shared("ld/1000G_eur_chr22.bed")
    table = mr.scan({"height": height}, [disease, height], panel, out=tmp_path, r2=0.1, kb=500)
    alone = mr.prepare({"exposure": height, "outcome": disease}, panel, r2=0.1, kb=500)
    close(table[NUMBERS][:2].to_numpy(), mr.fit(alone, ["ivw", "egger"])[NUMBERS].to_numpy())
    assert table.status.tolist() == ["ok"] * 3 + ["same_study"] * 3
    assert table.pvalue_bh[3:].isna().all()
    assert mr.fit(mr.open_results(tmp_path).instruments(), "ivw").status.tolist() == ["ok", "too_few_variants"]


def test_the_second_tier_takes_the_pairs_that_pass_and_counts_them_all_as_tests(scanned):
    table, folder = scanned
    ivw, pcmr = table.query("method == 'ivw'"), table.query("method == 'pcmr' and term == 'causal'")
    assert pcmr.pair.tolist() == ivw.pair[ivw.pvalue_bh <= 0.001].tolist() == [0, 5, 10]
    assert table.pair.is_monotonic_increasing
    close(ivw.pvalue_bh.tolist(), stats.false_discovery_control(ivw.pvalue), atol=0)
    close(pcmr.pvalue_bonferroni.tolist(), (pcmr.pvalue * 12).clip(upper=1).tolist(), atol=0)
    close(pcmr.pvalue_bh.tolist(), stats.false_discovery_control([*pcmr.pvalue, *[1] * 9])[:3], atol=0)
    alone = mr.LOVA(n_perm=0)(mr.Pairs.from_frame(folder.instruments("exposure_2", "outcome_2")))
    close(table.query("method == 'lova' and pair == 5").se.tolist(), alone.se)
    variants = folder.variants("exposure_2", "outcome_2").query("method == 'lova'")
    assert variants.snp.tolist() == alone.to_variant_frame().snp.tolist()
    assert variants.valid.tolist() == alone.valid[0].tolist()


def test_adjustment_skips_missing_values():
    p = np.random.default_rng(0).beta(0.2, 1, 200)
    bh, bonferroni = adjusted(np.append(np.nan, p))
    close(bh, [np.nan, *stats.false_discovery_control(p)])
    close(bonferroni, [np.nan, *np.minimum(200 * p, 1)])


def test_the_folder_records_how_it_was_made(files, scanned):
    table, folder = scanned
    assert (folder.settings["torchmr_format"], folder.settings["software"]["torch"]) == (2, torch.__version__)
    assert folder.settings["analysis"]["follow_up"][0]["options"]["n_boot"] == 20
    sums = {each["file"]: each["sha256"] for each in folder.summary["inputs"]}
    for path in (*files.exposures, *files.outcomes, files.panel.with_suffix(".bed")):
        assert sums[str(path)] == hashlib.sha256(path.read_bytes()).hexdigest()
    export = pd.read_csv(folder.path / "results.csv", float_precision="round_trip")
    pd.testing.assert_frame_equal(export.dropna(axis=1), table.dropna(axis=1), check_dtype=False, check_exact=True)
    assert len(folder.instruments()) == folder.summary["instrument_rows"]


def test_each_file_is_read_once_and_each_exposure_clumped_once(files, tmp_path, work):
    for shard in ("1/2", "2/2"):
        mr.scan(*files, out=tmp_path, methods=["ivw", mr.PCMR(n_boot=0)], task_size=2, shard=shard)
    assert (len(work.read), work.clumped) == (7, 4)


def test_a_bad_file_fails_its_own_pairs(files, scanned, tmp_path, capsys):
    (tmp_path / "junk.tsv").write_text("no\ttable\n1\t2\n")
    whole = pd.read_csv(files.outcomes[0], sep="\t")
    whole.assign(snp="v" + whole.snp, pos=whole.pos + 7).to_csv(tmp_path / "moved.csv", index=False)
    whole.query("neg_log10_p < 5").to_csv(tmp_path / "null.csv", index=False)
    exposures = [tmp_path / "absent.tsv", files.exposures[0], tmp_path / "null.csv"]
    outcomes = [tmp_path / "junk.tsv", files.outcomes[0], tmp_path / "moved.csv"]
    given = files._replace(exposures=exposures, outcomes=outcomes)
    assert main(command(given, tmp_path / "out", "--dry-run")) == 3
    assert capsys.readouterr().out.count("PROBLEM") == 2
    assert not (tmp_path / "out").exists()
    assert main(command(given, tmp_path / "out", "--method", "ivw,pcmr", "--set", "n_boot=0")) == 3
    assert "6 pairs failed" in capsys.readouterr().err
    table = (
        pd.read_parquet(tmp_path / "out/results.parquet").query("method == 'ivw'").set_index(["exposure", "outcome"])
    )
    assert table.status.value_counts().to_dict() == {"input_error": 6, "too_few_variants": 2, "ok": 1}
    assert table.estimate["exposure_1", "outcome_1"] == pytest.approx(scanned[0].estimate[0], rel=1e-12)
    for pair, reason in (
        (("absent", "outcome_1"), "There is no file"),
        (("exposure_1", "junk"), "no effect"),
        (("exposure_1", "moved"), "genome builds"),
        (("null", "outcome_1"), "no variant with a p"),
    ):
        assert reason in table.reason[pair]
    assert len(mr.open_results(tmp_path / "out").instruments()) > 100


def test_names_stay_text(files, tmp_path):
    names = ["=cmd|' /C calc'!A0", "../../escape", "NA", "007"]
    table = mr.scan(
        dict(zip(names, files.exposures, strict=True)), {"-y": files.outcomes[0]}, files.panel, out=tmp_path / "a/b"
    )
    assert table.exposure.unique().tolist() == names
    export = pd.read_csv(tmp_path / "a/b/results.csv", keep_default_na=False, dtype=str)
    assert (export.exposure[0], export.outcome[0], export.exposure[3]) == ("'" + names[0], "'-y", names[1])
    assert not any("escape" in str(path) or "cmd" in str(path) for path in tmp_path.rglob("*"))


def test_a_manifest_and_a_toml_file(files, scanned, tmp_path, monkeypatch):
    whole = pd.read_csv(files.outcomes[0], sep="\t").drop(columns="n")
    whole.rename(columns={"effect_allele": "A2", "other_allele": "A1"}).to_csv(tmp_path / "odd.csv", index=False)
    (tmp_path / "list.csv").write_text(
        "My studies\n\nRole;Name;Path;Sample size;Effect allele;Scale;Year\n"
        f"Exposure;BMI;{files.exposures[0]};;;;2020\n"
        ";;;;;;\noutcome;Höhe;odd.csv;100,000;A2;Log odds;2021\n",
        encoding="utf-8",
    )
    (tmp_path / "scan.toml").write_text(
        f'manifest = "list.csv"\nld = "{files.panel}"\nmethod = ["ivw", "egger"]\nout = "a"\nseed = 4\n'
        'cache = false\n[set]\nivw.effects = "fixed"\n'
    )
    monkeypatch.chdir(tmp_path)
    assert main(["scan", "--config", "scan.toml", "--out", "b"]) == 0
    assert main(["scan", "--config=scan.toml", "--method", "ivw,raps", "--set", "loss=l2", "--seed", "5"]) == 0
    settings = mr.open_results("a").settings["analysis"]
    first, second = (each["options"] for each in settings["methods"])
    assert (first["effects"], second["loss"], settings["seed"]) == ("fixed", "l2", 5)
    row, wanted = mr.open_results("b").results().iloc[0], scanned[0].iloc[0]
    assert (row.exposure, row.outcome, row.outcome_scale, row.estimator) == ("BMI", "Höhe", "log_odds", "fixed_effect")
    close([row.estimate, row.se, row.steiger_pvalue], [wanted.estimate, wanted.se_fixed, wanted.steiger_pvalue])


def test_a_sample_size_with_a_thousands_point_is_refused(files, tmp_path):
    (tmp_path / "list.csv").write_text("role;file;n\nboth;a.tsv;120.000\n")
    with pytest.raises(ValueError, match="ambiguous"):
        mr.scan(manifest=tmp_path / "list.csv", ld=files.panel, out=tmp_path / "o")


def test_globs_and_names_from_folders(files, tmp_path):
    for name, path in zip("ab", files.exposures, strict=False):
        (tmp_path / name).mkdir()
        shutil.copy(path, tmp_path / name / "stats.tsv")
    plan = mr.scan(
        str(tmp_path / "*/stats.tsv"), f"y={files.outcomes[0]}", files.panel, out=tmp_path / "o", dry_run=True
    )
    assert (plan["name"].tolist(), plan.attrs["pairs"]) == (["a/stats", "b/stats", "y"], 2)


def test_int2mr_over_many_exposures(files, tmp_path):
    studies, shares = {"men": files.outcomes[0], "women": files.outcomes[1]}, {"men": 1, "women": 0}
    options = {"methods": mr.Int2MR("laplace"), "follow_up": mr.Int2MR(target_ess=200), "follow_p": 1e-6}
    table = mr.scan(files.exposures, studies, files.panel, out=tmp_path, proportion=shares, **options)
    rows = table.query("term == 'interaction'")
    assert rows.method.tolist()[:2] == ["int2mr(inference='laplace')", "int2mr(target_ess=200)"]
    assert (rows.overlap == "background").all()
    assert (abs(rows.estimate - [0.3, 0.3, -0.3, -0.3, 0, 0]) < 4 * rows.se).all()


def test_flowmr_over_many_outcomes(files, tmp_path):
    methods = [mr.FlowMR("laplace"), "mv_ivw"]
    table = mr.scan(files.exposures[:2], files.outcomes, files.panel, out=tmp_path, methods=methods, stages=[0, 0, 1])
    for term in ("direct", "causal"):
        rows = table[table.term == term]
        assert rows.outcome.tolist() == rows.problem.tolist() == [f"outcome_{i}" for i in (1, 1, 2, 2, 3, 3)]
        assert (abs(rows.estimate - [0.3, 0, 0, 0.3, 0, 0]) < 4 * rows.se).all()
    studies = {"a": files.exposures[0], "b": files.exposures[1], "outcome": files.outcomes[1]}
    alone = mr.prepare(studies, files.panel, select=files.exposures[:2]).instruments
    close(rows[NUMBERS][2:4].to_numpy(), mr.fit(alone, "mv_ivw")[NUMBERS].to_numpy())


def test_a_network_is_followed_up_for_its_effects_on_the_outcome(tmp_path):
    frame = mr.simulate.flowmr(2).data.to_frame()
    frame.loc[frame.exposure == 0, "beta_outcome"] = 0.0
    table = mr.scan(instruments=frame, out=tmp_path, methods=mr.FlowMR("laplace"), follow_up="mv_ivw")
    assert table.query("method == 'mv_ivw'").pair.unique().tolist() == [1]


def test_the_background_measures_overlap(files, tmp_path):
    x, y = (mr.read_gwas(path) for path in (files.exposures[3], files.outcomes[0]))
    sign = np.where(x.effect_allele == y.effect_allele, 1, -1)
    y.assign(beta=0.8 * y.beta + 0.6 * sign * x.beta).drop(columns="neg_log10_p").to_parquet(tmp_path / "y.parquet")
    studies = {"a": tmp_path / "y.parquet", "b": files.outcomes[1]}
    options = {"proportion": {"a": 0, "b": 1}, "methods": mr.Int2MR("laplace")}
    with pytest.warns(match="no p-value column"):
        random = mr.prepare({"exposure": files.exposures[3], **studies}, files.panel, **options).background
    z = random.filter(like="beta_") / random.filter(like="se_").to_numpy()
    close(z.cov().iloc[0].div(z.beta_exposure.var()).tolist(), [1, 0.6, 0], atol=0.03)


@pytest.mark.parametrize("name", [name for name, method in mr.METHODS.items() if name != "tsls"])
def test_every_method_scans_a_table_as_fit_does(name, tmp_path, monkeypatch):
    from contract_cases import CASES

    case = next(case for case in CASES.values() if case.method == name)
    model, data = mr.METHODS[name](**case.options), case.kind.build(case.kind.columns(5, 20))
    frame = data.to_frame().assign(exposure=lambda t: "x" + t.exposure.astype(str), outcome="y")
    frame.loc[frame.exposure == "x2", frame.filter(regex="^se_").columns[-1]] = np.nan
    linked = {}
    if model.needs.requires_ld:
        names = [f"rs{place}" for place in range(20)]
        frame["snp"], linked["ld_matrix"] = names * 5, tmp_path / "ld.csv"
        ld = pd.DataFrame(case.kind.ld(torch.arange(1.0, 21).double()).numpy(), names, names)
        ld.rename_axis("snp").to_csv(linked["ld_matrix"])
    shares = {"proportion": dict(zip(data.studies, (0, 0.8), strict=True))} if name == "int2mr" else {}
    monkeypatch.setattr(from_table, "PAIRS_PER_PART", 3)
    table = mr.scan(
        instruments=frame.sample(frac=1, random_state=0),
        out=tmp_path / "out",
        methods=model,
        task_size=2,
        **shares,
        **linked,
    )
    shuffled = type(data).from_frame(frame.sample(frac=1, random_state=0), **shares)
    wanted = mr.fit(shuffled.with_ld(ld) if linked else shuffled, model)
    pd.testing.assert_frame_equal(table[wanted.columns], wanted, check_dtype=False, rtol=1e-6)


def test_fit_writes_the_same_folder(tmp_path, capsys):
    source, background = shared("pcmr/scz_mdd.csv"), shared("pcmr/scz_mdd_background.csv.gz")
    arguments = ["fit", str(source), "--method", "ivw,pcmr", "--set", "n_boot=0", "--out", str(tmp_path / "o")]
    assert main([*arguments, "--background", str(background)]) == 0
    folder = mr.open_results(tmp_path / "o")
    close(folder.results().pvalue[1], 0.328087, rtol=1e-3)
    assert len(folder.instruments()) == len(folder.variants()) == 231
    assert main(arguments) == 1
    assert "source.background was" in capsys.readouterr().err


def test_the_stored_instruments_keep_each_row_with_its_reason(tmp_path):
    frame = mr.simulate.lova(variants=6).data.to_frame().assign(snp=list("abcdea"), dropped=[None, "mine", *[None] * 4])
    frame.loc[2, "se_outcome"] = 0
    assert mr.scan(instruments=frame, out=tmp_path, methods="ivw").n_dropped.tolist() == [4]
    clash = "the variant's rows disagree"
    reasons = [clash, "mine", "se_outcome is not positive", "", "", clash]
    assert mr.open_results(tmp_path).instruments().dropped.fillna("").tolist() == reasons


def test_an_ld_matrix_reaches_a_folder(tmp_path):
    source, matrix = shared("classic/calcium_glucose.csv"), shared("classic/calcium_glucose_ld.csv")
    for out in ("o", "o.parquet"):
        assert main(["fit", str(source), "--ld-matrix", str(matrix), "--out", str(tmp_path / out)]) == 0
    close(mr.open_results(tmp_path / "o").results().se.tolist(), pd.read_parquet(tmp_path / "o.parquet").se.tolist())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shard": "0/4"}, "I from 1 to N"),
        ({"shard": "1/2", "overwrite": True}, "cannot overwrite"),
        ({"follow_p": 0.1}, "Name its methods"),
        ({"follow_up": "ivw"}, "already runs"),
        ({"follow_up": "flowmr"}, "different data"),
        ({"methods": "int2mr"}, "needs a proportion"),
        ({"stages": [0, 1]}, "a number for each trait"),
        ({"columns": {"size": "N"}}, "no column role"),
        ({"instruments": "table.csv"}, "fitted as it is"),
        ({"p": 2}, "p must be"),
    ],
)
def test_a_wrong_call_makes_no_folder(files, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        mr.scan(*files, out=tmp_path / "o", **options)
    assert not (tmp_path / "o").exists()


def test_chunks_are_halved_after_running_out_of_memory(monkeypatch):
    pairs, sizes, real = mr.simulate.lova(2000).data, [], mr.RAPS.fit_block
    wanted = mr.RAPS()(pairs).estimate

    def limited(self, block, job):
        sizes.append(job.plan.memory)
        if block["mask"].numel() > 60_000:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real(self, block, job)

    monkeypatch.setattr(mr.RAPS, "fit_block", limited)
    close(mr.RAPS()(pairs).estimate, wanted)
    assert sizes[:3] == [execution.CPU_MEMORY // 2**i for i in range(3)]


def test_a_scan_on_a_crowded_cuda_device(cuda, tmp_path):
    frame = mr.simulate.lova(3000).data.to_frame()
    wanted = mr.scan(instruments=frame, out=tmp_path / "a", methods=["ivw", "lova"], device=cuda)
    torch.cuda.empty_cache()
    roomy = execution.Plan.make(cuda).memory
    taken = torch.empty(torch.cuda.mem_get_info()[0] - 2**30, dtype=torch.uint8, device=cuda)
    assert execution.Plan.make(cuda).memory <= roomy // 4
    table = mr.scan(instruments=frame, out=tmp_path / "b", methods=["ivw", "lova"], device=cuda)
    del taken
    torch.cuda.empty_cache()
    pd.testing.assert_frame_equal(table, wanted)
    assert json.loads((tmp_path / "b/summary.json").read_text())["devices"] == [torch.cuda.get_device_name()]


def test_traits_that_share_a_file_stay_apart(files, scanned, tmp_path):
    first, second, outcome = (pd.read_csv(path, sep="\t") for path in (*files.exposures[:2], files.outcomes[0]))
    pd.concat([first.assign(trait="A"), second.assign(trait="B")]).to_csv(tmp_path / "long.csv", index=False)
    rows = pd.DataFrame({"file": str(tmp_path / "long.csv"), "trait": ["A", "B", "a", None]})
    with pytest.warns(match="1 pairs"):
        table = mr.scan(rows, files.outcomes[0], files.panel, out=tmp_path / "o", methods="ivw")
    close(table.estimate[:2].tolist(), scanned[0].query("method == 'ivw'").estimate[:2].tolist())
    assert table.reason[2] == "long.csv has no trait a."
    assert table.exposure.tolist() == ["A", "B", "a", "A (long)", "B (long)"]
    close(table.estimate[3:].tolist(), table.estimate[:2].tolist())

    sign = np.where(first.effect_allele == outcome.effect_allele, 1, -1)
    first.assign(cad=sign * outcome.beta, own=outcome.neg_log10_p).to_csv(wide := tmp_path / "wide.csv", index=False)
    studies = [
        "--exposure",
        f"LDL={wide}",
        "--outcome",
        f"CAD={wide}",
        "--column",
        "CAD.beta=cad",
        "CAD.neg_log10_p=own",
    ]
    assert main(["prepare", *studies, "--ld", str(files.panel), "--out", str(tmp_path / "w.csv")]) == 0
    row = mr.fit(tmp_path / "w.csv", "ivw").iloc[0]
    assert (row.exposure, row.outcome, row.estimate) == ("LDL", "CAD", pytest.approx(table.estimate[0]))


def test_effects_among_exposures_do_not_make_discoveries_of_the_others(tmp_path):
    table = mr.scan(instruments=mr.simulate.flowmr(4).data.to_frame(), out=tmp_path, methods=mr.FlowMR("laplace"))
    rows = table.query("term == 'direct' and outcome == 'outcome'")
    close(rows.pvalue_bh.tolist(), stats.false_discovery_control(rows.pvalue), atol=0)
    assert table.pvalue_bh[table.se == 0].isna().all()
