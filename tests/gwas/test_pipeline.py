"""`prepare` and `scan` are one pipeline, and `fit` reads whatever `prepare` wrote."""

import json
import os
import warnings

import numpy as np
import pandas as pd
import pytest
from helpers import close, shared

import torchmr as mr
from torchmr.cli import main

QUICK = ["--set", "n_boot=20", "--set", "n_null=5", "--set", "n_null_boot=3"]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*arguments):
    assert main(list(map(str, arguments))) == 0


def by_both_routes(studies, methods, *settings):
    """The table of `prepare` and `fit`, after checking that it is the one of `scan` and of a fit into a folder."""
    run("prepare", *studies, "--method", methods, "--out", "table.csv")
    run("fit", "table.csv", "--method", methods, *settings, "--out", "fitted.parquet")
    run("fit", "table.csv", "--method", methods, *settings, "--out", "folder")
    run("scan", *studies, "--method", methods, *settings, "--out", "scanned")
    fitted = pd.read_parquet("fitted.parquet")
    for folder in ("scanned", "folder"):
        table = mr.open_results(folder).results()[fitted.columns]
        pd.testing.assert_frame_equal(table, fitted, check_dtype=False, rtol=1e-7, atol=1e-300, obj=folder)
    assert (fitted.status == "ok").any()
    return fitted


def named(files, exposure=0, outcome=0):
    return ["--exposure", f"x={files.exposures[exposure]}", "--outcome", f"y={files.outcomes[outcome]}"]


def read(path):
    return pd.read_csv(path, sep="\t", dtype={"chrom": str})


def test_every_method_gives_the_same_table_by_both_routes(files):
    table = by_both_routes([*named(files), "--ld", files.panel], "ivw,egger,weighted_median,raps,cml,lova,pcmr", *QUICK)
    assert table.query("method == 'pcmr'").rho.iloc[0] != 0  # which only a background gives
    assert (abs(table.query("term == 'causal'").estimate - 0.3) < 0.1).all()


def test_real_files_give_the_same_table_by_both_routes():
    height, disease = shared("ld/ukb_height_chr22.fastGWA.gz"), shared("ld/PH251_chr21_22.txt.gz")
    studies = ["--exposure", f"x={height}", "--outcome", f"y={disease}", "--ld", shared("ld/1000G_eur_chr22.bed")]
    by_both_routes([*studies, "--r2", 0.01, "--kb", 500, "--proxy-r2", 0.8], "ivw,pcmr", *QUICK)


def test_a_scan_finds_proxies_with_the_right_sign(files):
    leads = mr.clump(mr.read_gwas(files.exposures[0]), files.panel).snp
    outcome = read(files.outcomes[0])
    outcome[~outcome.snp.isin(leads)].to_csv("thin.csv", index=False)
    studies = ["--exposure", f"x={files.exposures[0]}", "--outcome", "y=thin.csv", "--ld", files.panel]
    row = by_both_routes([*studies, "--proxy-r2", 0.7], "ivw").iloc[0]
    assert (row.n_snps > 45, abs(row.estimate - 0.3) < 4 * row.se) == (True, True)
    used = mr.open_results("scanned").instruments().query("dropped.isna()")
    assert (used.proxy_r2_outcome >= 0.7).all()


def test_a_separate_selection_study(files):
    studies = [*named(files), "--ld", files.panel, "--select", files.outcomes[0]]
    row = by_both_routes(studies, "ivw,pcmr", *QUICK).iloc[0]
    wanted = mr.clump(mr.read_gwas(files.outcomes[0]), files.panel).snp.tolist()
    assert mr.open_results("scanned").instruments().snp.tolist() == wanted
    assert mr.read_pairs("table.csv").selection.source == "separate"
    manifest = pd.DataFrame({"file": map(str, files.exposures[:2]), "select": [str(files.outcomes[0]), None]})
    table = mr.scan(manifest, files.outcomes[0], files.panel, out="own", methods="ivw")
    assert (table.estimate[0], table.n_snps[1] > row.n_snps) == (pytest.approx(row.estimate), True)


@pytest.fixture
def long_files(files):
    """Three exposures in one file, the last without a significant variant, and two outcomes in another."""
    first, second, *outcomes = (read(path) for path in (*files.exposures[:2], *files.outcomes[:2]))
    traits = {"A": first, "B": second, "null": first.query("neg_log10_p < 3")}
    for name, tables in (("exposures.csv", traits), ("outcomes.csv", dict(zip("PQ", outcomes, strict=True)))):
        pd.concat(tables, names=["trait"]).reset_index("trait").sample(frac=1, random_state=0).sort_values(
            "trait", kind="stable"
        ).to_csv(name, index=False)
    return ["--exposure", "exposures.csv", "--outcome", "outcomes.csv", "--ld", files.panel]


@pytest.mark.parametrize("cache", [[], ["--cache"]])
def test_files_of_many_traits_are_expanded_in_one_read(files, long_files, work, cache, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHMR_CACHE", str(tmp_path / "cache"))
    table = by_both_routes([*long_files, *cache], "ivw,pcmr", "--set", "n_boot=0").query("method == 'ivw'")
    assert work.read == ["exposures.csv", "outcomes.csv"] * 2
    assert list(zip(table.exposure, table.outcome, strict=True)) == [(x, y) for y in "PQ" for x in ("A", "B", "null")]
    assert table.status.tolist() == ["ok", "ok", "too_few_variants"] * 2
    apart = mr.scan(files.exposures[:2], files.outcomes[:2], files.panel, out="apart", methods="ivw")
    close(table.estimate.dropna().tolist(), apart.estimate.tolist())


def test_a_manifests_rows_for_one_file_share_its_reading(files, long_files, work):
    rows = {"role": ["exposure"] * 2 + ["outcome"] * 2, "trait": list("BAQP")}
    manifest = pd.DataFrame(rows | {"file": ["exposures.csv"] * 2 + ["outcomes.csv"] * 2})
    table = mr.scan(manifest=manifest, ld=files.panel, out="o", methods="ivw")
    assert work.read == ["exposures.csv", "outcomes.csv"]
    assert (abs(table.estimate - [0.3, 0, 0, 0.3]) < 4 * table.se).all()


def test_rows_without_a_trait_are_not_guessed(files, long_files):
    table = pd.read_csv("exposures.csv", keep_default_na=False)
    table.assign(trait=table.trait.mask(table.trait.duplicated())).to_csv("merged_cells.csv", index=False)
    with pytest.raises(ValueError, match="some rows name none"):
        mr.prepare({"exposure": "merged_cells.csv", "outcome": files.outcomes[0]}, files.panel)


def test_chosen_instruments_need_no_panel(files, long_files):
    chosen = mr.clump(mr.read_gwas("exposures.csv"), files.panel)
    chosen.to_csv("chosen.csv", index=False)
    table = by_both_routes(["--exposure", "chosen.csv", "--outcome", "outcomes.csv"], "ivw").set_index(
        ["exposure", "outcome"]
    )
    wanted = mr.scan("exposures.csv", "outcomes.csv", files.panel, out="o", methods="ivw").set_index(
        ["exposure", "outcome"]
    )
    close(table.estimate.tolist(), wanted.estimate[table.index].tolist())
    assert mr.read_pairs("table.csv").selection == mr.Selection("given")


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda gwas: gwas, {}, "within 100 kb of another"),
        (lambda gwas: gwas, {"p": 5e-8}, "within 100 kb of another"),
        (lambda gwas: gwas.drop(columns=["chrom", "pos"]), {}, "p above 0.01"),
        (lambda gwas: gwas[:1], {"r2": 0.1}, "Clumping needs"),
        (lambda gwas: gwas[:1], {"proxy_r2": 0.8}, "Proxies need"),
    ],
)
def test_without_a_panel_a_whole_gwas_is_refused(files, change, options, message):
    change(read(files.exposures[0])).to_csv("x.csv", index=False)
    with pytest.raises(ValueError, match=message):
        mr.prepare({"exposure": "x.csv", "outcome": files.outcomes[0]}, **options)


def test_int2mr_by_both_routes(files):
    studies = ["--exposure", f"ldl={files.exposures[0]}", "--ld", files.panel]
    studies += [
        "--outcome",
        f"men={files.outcomes[0]}",
        f"women={files.outcomes[1]}",
        "--proportion",
        "men=1",
        "women=0",
    ]
    table = by_both_routes(studies, "int2mr", "--set", "inference=laplace")
    assert table.overlap[0] == "background"
    close(mr.fit("table.csv", mr.Int2MR("laplace")).estimate.tolist(), table.estimate.tolist())


def test_several_outcomes_serve_either_kind_of_fit(files, capsys):
    outcomes = [f"men={files.outcomes[0]}", f"women={files.outcomes[1]}"]
    run(
        "prepare",
        "--exposure",
        f"ldl={files.exposures[0]}",
        "--outcome",
        *outcomes,
        "--ld",
        files.panel,
        "--out",
        "t.csv",
    )
    run("fit", "t.csv", "--proportion", "men=1", "women=0", "--set", "inference=laplace", "--out", "groups.csv")
    close(pd.read_csv("groups.csv").estimate[0], 0.3, atol=0.06)
    run("fit", "t.csv", "--out", "apart.csv")
    table = pd.read_csv("apart.csv").query("method == 'ivw'")
    assert (table.exposure.tolist(), table.outcome.tolist()) == (["ldl", "ldl"], ["men", "women"])
    close(table.estimate.tolist(), [0.3, 0], atol=0.05)


def test_several_exposures_by_both_routes(files):
    studies = [
        "--exposure",
        f"a={files.exposures[0]}",
        f"b={files.exposures[1]}",
        "--outcome",
        f"y={files.outcomes[1]}",
    ]
    table = by_both_routes(
        [*studies, "--ld", files.panel, "--stages", "0,0,1"], "flowmr,mv_ivw", "--set", "inference=laplace"
    )
    close(table.query("method == 'mv_ivw'").estimate.tolist(), [0, 0.3], atol=0.05)
    assert set(mr.fit("table.csv").method) == {"flowmr"}


def test_settings_ld_and_background_reach_the_folder_and_the_report(files, tmp_path):
    run(
        "prepare",
        *named(files),
        "--ld",
        files.panel,
        "--r2",
        0.9,
        "--p",
        1e-9,
        "--out",
        "t.csv",
        "--ld-matrix",
        "ld.csv",
        "--background",
        "b.csv",
    )
    (tmp_path / "moved").mkdir()
    for name in ("t.csv", "t.csv.json", "ld.csv", "b.csv"):
        (tmp_path / name).rename(tmp_path / "moved" / name)
    mr.scan(instruments="moved/t.csv", methods=["ivw", mr.PCMR(n_boot=0)], out="o")
    folder, matrix = mr.open_results("o"), pd.read_csv("moved/ld.csv", index_col="snp")
    close(folder.ld_matrix().to_numpy(), matrix.to_numpy())
    assert len(folder.background()) == len(pd.read_csv("moved/b.csv"))
    close(folder.results().se[0], mr.IVW()(mr.read_pairs("moved/t.csv")).se)
    page = mr.write_report("o", "r.html").read_text()
    for text in ("up to 1e-09", "r² 0.9", "exposure_1.tsv", "outcome_1.tsv", "panel.bed", "correlations were given"):
        assert text in page
    assert str(files.panel.parent) not in page


def test_what_travels_with_a_table_must_still_belong_to_it(files, tmp_path):
    run("prepare", *named(files), "--ld", files.panel, "--method", "pcmr", "--out", "t.csv")
    (tmp_path / "t.background.csv").write_text("other")
    assert mr.fit("t.csv", "ivw").status[0] == "ok"
    with pytest.raises(ValueError, match="is gone or has changed"):
        mr.fit("t.csv", "pcmr")
    mr.simulate.pcmr().data.to_frame().to_csv("t.csv", index=False)
    with pytest.warns(match="has changed since it was prepared"):
        assert mr.fit("t.csv", mr.PCMR(n_boot=0)).rho[0] == 0
    (tmp_path / "t.csv.json").write_text(json.dumps({"torchmr": "0.1.0", "r2": 0.1}))
    assert mr.fit("t.csv", "ivw").status[0] == "ok"


def test_an_outcomes_frequencies_are_judged_alike_for_any_exposures(files):
    outcome, exposure = read(files.outcomes[0]), read(files.exposures[0])
    outcome.assign(eaf=1 - outcome.eaf).to_csv("inverted.csv", index=False)
    clear = exposure.query("neg_log10_p > 8 and eaf < 0.3")
    clear[clear.effect_allele.isin(["A", "T"]) & clear.other_allele.isin(["A", "T"])][:1].to_csv(
        "lone.csv", index=False
    )
    with pytest.warns(match="look inverted"):
        table = mr.prepare({"exposure": "lone.csv", "outcome": "inverted.csv"}, files.panel).instruments
    assert table.dropped.tolist() == ["outcome: palindromic, without a usable frequency"]
    assert np.isnan(table.eaf_outcome[0])


def test_traits_that_are_clumped_together_fare_as_they_do_alone(files):
    first, second = (read(path) for path in files.exposures[:2])
    lost = first.assign(snp="v" + first.snp, pos=first.pos + 7)
    partly = pd.concat([second[:2500], second[2500:].assign(snp=lambda t: "rs9" + t.snp.str[2:] + "0000", pos=1)])
    traits = {"lost": lost, "whole": first, "partly": partly, "again": first}
    pd.concat(traits, names=["trait"]).reset_index("trait").to_csv("long.csv", index=False)
    with pytest.warns(match="input_error"), pytest.warns(match="cautions"):
        folder = mr.scan("long.csv", files.outcomes[0], files.panel, out="o", methods="ivw")
    assert folder.status.tolist() == ["input_error", "ok", "ok", "ok"]
    for name in ("whole", "partly", "again"):
        with warnings.catch_warnings(action="ignore"):
            wanted = mr.clump(traits[name], files.panel, keep_dropped=True).query("index_snp.isna()")
        assert mr.open_results("o").instruments(name).snp.tolist() == wanted.snp.tolist()


def test_outcomes_side_by_side_do_not_lose_each_others_variants(files):
    leads = mr.clump(mr.read_gwas(files.exposures[0]), files.panel).snp
    for name, path, lacking in (("a", files.outcomes[0], leads[:9]), ("b", files.outcomes[1], leads[5:25])):
        table = read(path)
        table[~table.snp.isin(lacking)].to_csv(f"{name}.csv", index=False)
    studies = ["--exposure", f"x={files.exposures[0]}", "--outcome", "a=a.csv", "b=b.csv", "--ld", files.panel]
    run("prepare", *studies, "--out", "table.csv")
    run("scan", *studies, "--method", "ivw", "--out", "scanned")
    fitted = mr.fit("table.csv", "ivw")
    pd.testing.assert_frame_equal(mr.open_results("scanned").results()[fitted.columns], fitted, check_dtype=False)
    assert fitted.n_snps[0] > fitted.n_snps[1] > pd.read_csv("table.csv").dropped.isna().sum()


@pytest.mark.parametrize(
    ("prepared_for", "fitted", "message"), [("ivw", "mv_ivw", "one by one"), ("mv_ivw", "ivw", "selected jointly")]
)
def test_exposures_are_fitted_only_as_they_were_selected(files, prepared_for, fitted, message):
    studies = ["--exposure", f"a={files.exposures[0]}", f"b={files.exposures[1]}", "--outcome", files.outcomes[0]]
    run("prepare", *studies, "--ld", files.panel, "--method", prepared_for, "--out", "table.csv")
    with pytest.raises(ValueError, match=message):
        mr.fit("table.csv", fitted)


def test_a_method_does_not_get_anothers_threshold(files):
    class Loose(mr.IVW):
        needs = mr.Needs(p=0.01)

    prepared = mr.prepare({"exposure": files.exposures[0], "outcome": files.outcomes[0]}, files.panel, methods=Loose())
    with pytest.raises(ValueError, match="ivw needs instruments at the usual threshold"):
        mr.fit(prepared, "ivw")


def test_loosely_clumped_variants_carry_their_ld_on_every_route(files):
    studies = {"exposure": files.exposures[0], "outcome": files.outcomes[0]}
    prepared = mr.prepare(studies, files.panel, r2=0.5)
    prepared.save("table.csv")
    wanted = mr.IVW()(mr.Pairs.from_frame(prepared.instruments).with_ld(prepared.ld_matrix)).se
    for table in (
        mr.scan(*studies.values(), files.panel, r2=0.5, out="scanned"),
        mr.fit(prepared, "ivw"),
        mr.fit("table.csv", "ivw"),
        mr.fit(mr.read_pairs("table.csv"), "ivw"),
    ):
        close(table.se[0], wanted)
    os.truncate("table.csv.json", 300)
    with pytest.raises(ValueError, match="is damaged"):
        mr.fit("table.csv", "ivw")


def test_a_traits_variants_do_not_depend_on_which_of_its_neighbours_are_asked_for(files):
    plain, other = read(files.outcomes[0]), read(files.outcomes[1])
    inverted = other.assign(eaf=1 - other.eaf)
    pd.concat([inverted.assign(trait="B"), inverted.assign(trait="C"), plain.assign(trait="A")]).to_csv("many.csv")
    tables = []
    for traits in ("A", "AB"):
        rows = [(files.exposures[0], "exposure", "x", None), *(("many.csv", "outcome", each, each) for each in traits)]
        manifest = pd.DataFrame(rows, columns=["file", "role", "name", "trait"])
        tables.append(mr.scan(manifest=manifest, ld=files.panel, out=traits, load=False).instruments("x", "A"))
    pd.testing.assert_frame_equal(*tables)
