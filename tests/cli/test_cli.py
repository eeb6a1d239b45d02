import io
import subprocess
import sys

import pandas as pd
import pytest
from helpers import ROOT, shared

import torchmr as mr

pytest.importorskip("cyclopts")
from torchmr.cli import main


@pytest.fixture
def run(capsys):
    def call(*arguments):
        try:
            code = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return call


@pytest.fixture
def table(tmp_path, run):
    assert run("simulate", "--pairs", 2, "--out", tmp_path / "table.csv")[0] == 0
    return tmp_path / "table.csv"


def test_the_main_job():
    paths = shared("pcmr/scz_mdd.csv"), shared("pcmr/scz_mdd_background.csv.gz")
    command = [sys.executable, "-m", "torchmr", "fit", paths[0], "--method", "ivw,pcmr", "--background", paths[1]]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    for text in (
        "schizophrenia -> depression",
        "0.1089",
        "0.01729",
        "0.1862",
        "0.328",
        "discernible",
        "pleiotropy test",
        "'causal' row applies",
    ):
        assert text in done.stdout
    assert done.stderr.startswith("Fitted 1 pair")


def test_help_does_not_import_torch():
    code = "import sys; from torchmr.cli import main; main(['fit', '--help']); assert 'torch' not in sys.modules"
    assert (
        "--background"
        in subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    )


@pytest.mark.parametrize("suffix", ["csv", "tsv", "parquet"])
def test_out_holds_what_python_returns(run, table, suffix):
    out = table.with_name(f"results.{suffix}")
    code, stdout, _ = run(
        "fit",
        table,
        "--method",
        "ivw, PCMR",
        "--set",
        "n_boot=20",
        "--set",
        "pcmr.n_null=0",
        "--set",
        "ivw.effects=fixed",
        "--seed",
        4,
        "--device",
        "cpu",
        "--out",
        out,
    )
    assert (code, stdout) == (0, "")
    saved = pd.read_parquet(out) if suffix == "parquet" else pd.read_csv(out, sep=None, engine="python")
    wanted = mr.fit(table, [mr.IVW("fixed"), mr.PCMR(n_boot=20, n_null=0)], seed=4)
    pd.testing.assert_frame_equal(saved.drop(columns="preferred"), wanted.drop(columns="preferred"))


def test_csv_on_standard_output_keeps_names_as_text(run, table):
    pd.read_csv(table).assign(outcome="=1+1").to_csv(table, index=False)
    _, stdout, _ = run("fit", table, "--method", "ivw", "--format", "csv")
    assert pd.read_csv(io.StringIO(stdout)).outcome.tolist() == ["'=1+1"] * 2


def test_trouble_with_rows_and_pairs_is_noted_and_the_rest_goes_on(run, table):
    frame = pd.read_csv(table)
    frame.loc[0, "se_outcome"], frame.loc[1:2, "exposure"] = 0, "tiny"
    frame.to_csv(table, index=False)
    code, stdout, stderr = run("fit", table, "--method", "pcmr", "--set", "n_boot=0")
    assert code == 0
    assert "left out 1 row: se_outcome is not positive" in stderr
    assert "pcmr: 4 rows with the status too_few_variants" in stderr
    assert stdout.count("cluster shares") == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--method", "nope"], "no method 'nope'"),
        (["--method", ","], "at least one method"),
        (["--set", "clusters=3"], "ivw: effects"),
        (["--method", "pcmr", "--set", "clusters=many"], "clusters must be a whole number"),
        (["--device", "cuda:99"], "not available"),
        (["--seed", "x"], "--seed"),
        (["--background", "missing.csv"], "no file missing.csv"),
        (["--out", "results.xlsx"], ".csv, .tsv or .parquet"),
        (["--out", "no/such/results.csv"], "no folder"),
    ],
)
def test_a_wrong_call_exits_with_a_message(run, table, arguments, message):
    code, stdout, stderr = run("fit", table, *arguments)
    assert code != 0
    assert stdout == ""
    assert message in stderr


def test_a_bad_file_exits_with_a_message(run, table):
    table.write_text(table.read_text().replace("0.005", "oops", 1))
    code, _, stderr = run("fit", table)
    assert code == 1
    assert stderr.startswith(f"torchmr: error: {table}, column se_exposure, row 1 (line 2): 'oops'")


def test_no_file_is_replaced_unasked(run, table):
    before, out = table.read_bytes(), table.with_name("results.csv")
    assert run("fit", table, "--out", table, "--overwrite")[0] == 1
    assert run("simulate", "--seed", 1, "--out", table)[0] == 1
    assert table.read_bytes() == before
    out.write_text("earlier results")
    assert run("fit", table, "--out", out)[0] == 1
    assert out.read_text() == "earlier results"
    assert run("fit", table, "--out", out, "--overwrite")[0] == 0
    assert sorted(path.name for path in table.parent.iterdir()) == ["results.csv", "table.csv"]


def test_simulated_pairs_and_backgrounds_belong_together(run, tmp_path):
    table, background = tmp_path / "table.tsv", tmp_path / "background.parquet"
    run(
        "simulate",
        "pcmr",
        "--pairs",
        3,
        "--set",
        "effect=-0.5",
        "--set",
        "pleiotropic_share=0",
        "--out",
        table,
        "--background",
        background,
    )
    results = mr.fit(table, mr.PCMR(n_boot=0), background=background).query("term == 'single'")
    assert results.estimate.between(-0.55, -0.4).all()
    assert results.rho.nunique() == 3


def test_int2mr(run, tmp_path):
    table, background, matrix = (tmp_path / name for name in ("table.csv", "background.csv", "matrix.csv"))
    run("simulate", "int2mr", "--set", "overlap=0.5", "--out", table, "--background", background)
    matrix.write_text(",group1,Combined,group0\ngroup1,1,0.5,0\nCombined,0.5,1,0.5\ngroup0,0,0.5,1\n")
    shares = ["--proportion", "combined=0.5", "group0=0", "--proportion", "group1=1"]
    wanted = mr.Int2MR("laplace")(mr.simulate.int2mr(overlap=0.5).data)["group0"].se.item()
    for extra, tolerance in ((["--noise-corr", matrix], 1e-6), (["--background", background], 0.05)):
        _, stdout, _ = run(
            "fit", table, "--method", "int2mr", *shares, *extra, "--set", "inference=laplace", "--format", "csv"
        )
        assert pd.read_csv(io.StringIO(stdout)).se[1] == pytest.approx(wanted, rel=tolerance)
    for arguments, message in (
        ([], "combined, group0, group1"),
        (["--proportion", "group0=1", "group1=1"], "interaction cannot be estimated"),
        (["--proportion", "group0"], "NAME=SHARE"),
        (["--stages", "0,1"], "does not apply"),
    ):
        code, _, stderr = run("fit", table, "--method", "int2mr", *arguments)
        assert code == 1
        assert message in stderr


def test_flowmr(run, tmp_path):
    table = tmp_path / "table.csv"
    run("simulate", "flowmr", "--out", table)
    _, stdout, stderr = run("fit", table, "--method", "flowmr", "--stages", "0,0,1", "--set", "target_ess=100")
    assert "Stages: child 0, adult 0, outcome 1" in stderr
    assert "direct adult -> outcome" in stdout
    assert "child -> adult" not in stdout
    assert "R-hat" in stdout
    _, stdout, _ = run("fit", table, "--method", "flowmr", "--traits", "adult,outcome", "--set", "inference=laplace")
    assert "child" not in stdout
    assert "out of order" in run("fit", table, "--method", "flowmr", "--stages", "1,0,2")[2]
    assert "different data" in run("fit", table, "--method", "flowmr,ivw")[2]


def test_sensitivity(run, table):
    published = ["--estimate", 1.4, "--ci", "-0.2,3", "--own-effect", 0.0529, "--invalid", 0.5]
    ranges = [
        "--direct",
        "0.1:0.5:0.05",
        "--confounder",
        "0.1:0.5:0.05",
        "--confounder-exposure",
        0.1,
        "--confounder-outcome",
        "0.1,0.3",
    ]
    _, stdout, _ = run("sensitivity", *published, *ranges, "--show", "quartiles", "--format", "csv")
    assert pd.read_csv(io.StringIO(stdout)).bias_q1.tolist() == pytest.approx([1.56, 1.92], rel=0.1)
    assert len(run("sensitivity", *published, *ranges)[1].splitlines()) == 1 + 9 * 9 * 2
    _, stdout, _ = run("sensitivity", table, "--format", "csv")
    tipping, wanted = pd.read_csv(io.StringIO(stdout)), mr.Sensitivity(mr.IVW()(mr.read_pairs(table))).tipping_direct()
    assert tipping.direct_interval.tolist() == pytest.approx(wanted.interval.tolist())
    assert tipping.status.tolist() == ["ok", "ok"]
    for arguments, message in (
        ([], "published estimate"),
        ([table, "--direct", "1:0:0"], "FROM:TO:STEP"),
        ([table, "--confounder", 1], "needs"),
    ):
        code, _, stderr = run("sensitivity", *arguments)
        assert code == 1
        assert message in stderr
    assert "individual-level" in run("fit", table, "--method", "tsls")[2]


def test_printed_tables_are_utf8_whatever_the_locale(table, monkeypatch):
    pd.read_csv(table).assign(exposure="Sjögren").to_csv(table, index=False)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    assert main(["fit", str(table), "--method", "ivw", "--format", "csv"]) == 0
    assert "Sjögren" in sys.stdout.buffer.getvalue().decode()
