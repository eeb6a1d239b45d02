"""Instrument tables as people save them, and as they get them wrong."""

import bz2
import gzip
import io

import numpy as np
import pandas as pd
import pytest
from helpers import EFFECTS, close, shared
from hypothesis import given, settings
from hypothesis import strategies as st

import torchmr as mr

HEADER = "exposure,outcome,snp,beta_exposure,se_exposure,beta_outcome,se_outcome\n"
ROWS = "NA,Größe,rs1,0.11,0.01,0.052,0.02\nNA,Größe,rs2,-0.2,0.02,-0.09,0.03\nNA,Größe,rs3,0.15,0.01,0.08,0.01\n"
CLEAN = HEADER + ROWS
FRAME = pd.read_csv(io.StringIO(CLEAN), keep_default_na=False)


def read(tmp_path, content, name="table.csv"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return mr.read_pairs(tmp_path / name)


SAVED = {
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "aligned": "  " + CLEAN.replace(",", "   ").replace("\n", " \n  "),
    "spaces after commas": CLEAN.replace(",", ", "),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "upper case": HEADER.upper() + ROWS,
    "dots in names": HEADER.replace("_", ".").title() + ROWS,
    "title": "Table S1, instruments; beta_exposure is per allele\n\n" + CLEAN,
    "title with a quote": 'Table S1 "draft\n' + CLEAN,
    "comments": "# " + HEADER + CLEAN + "# the end\n",
    "commented header": "#" + CLEAN,
    "empty rows": "\n,,,,,,\n" + CLEAN.replace("\n", "\n\n,,,,,,\n  \n,,\n"),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "trailing separators in rows only": HEADER + ROWS.replace("\n", ",\n"),
    "no final newline": CLEAN.rstrip(),
    "typeset minus": CLEAN.replace("-", "−"),
    "write.csv": FRAME.to_csv(quoting=2),
    "write.table": FRAME.to_csv(sep=" ", quoting=2, index_label=False),
    "other columns": FRAME.assign(note='a, "b"\nc', pval="<0.001").to_csv(index=False),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, form):
    pairs = read(tmp_path, SAVED[form])
    assert pairs.rows.dropped.tolist() == [0]
    pd.testing.assert_frame_equal(pairs.to_frame(), FRAME)


def test_compressed_and_parquet_files(tmp_path):
    for name, content in (
        ("a.csv.gz", gzip.compress(CLEAN.encode())),
        ("b.tsv.bz2", bz2.compress(SAVED["tabs"].encode())),
        ("c.parquet", FRAME.set_index(["exposure", "snp"]).to_parquet()),
    ):
        pd.testing.assert_frame_equal(read(tmp_path, content, name).to_frame(), FRAME)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(st.floats(1e-12, 1e6), min_size=4, max_size=4),
    st.text("ab ,;\t|'\"é=", min_size=1).map(lambda text: f"x{text}y"),
    st.sampled_from(",;\t| "),
)
def test_numbers_and_names_survive_a_file_exactly(tmp_path_factory, numbers, name, separator):
    frame = pd.DataFrame([[name, "o", "rs1", *numbers]], columns=FRAME.columns)
    text = frame.to_csv(sep=separator, index=False)
    pd.testing.assert_frame_equal(read(tmp_path_factory.mktemp("file"), text).to_frame(), frame, check_exact=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("se_outcome", "stderr"), r"has no column se_outcome\. Its columns are: .*stderr"),
        ("a,b,c\n1,2,3\n", "has no column beta_exposure, se_exposure, beta_outcome, se_outcome"),
        (CLEAN.replace("-0.09", "high"), r"column beta_outcome, row 2 \(line 3\): 'high' is not a number"),
        (
            "Title\n\n" + CLEAN.replace("\nNA,Größe,rs3,0.15", "\n\nNA,Größe,rs3,0.15*"),
            r"beta_exposure, row 3 \(line 7\)",
        ),
        (CLEAN.replace("0.03", "<0.03"), "column se_outcome, row 2"),
        (CLEAN.replace("0.11", '"1,100"'), "column beta_exposure, row 1 .* ambiguous"),
        (CLEAN.replace("NA,Größe,rs2", ",Größe,rs2"), "column exposure, row 2 .* is missing"),
        (CLEAN.replace("NA,", "bmi,", 2), "column exposure, row 3 .* is missing"),
        (HEADER[:-1] + ",note\n" + ROWS.replace("\n", ',"\n', 2)[:-1] + ",\n", "row 1: a cell's opening quote"),
        (CLEAN[:-12], "line 4: the row has 5 cells and the header 7"),
        (CLEAN.replace("rs2,", "rs2,extra,"), "line 3: the row has 8 cells"),
        (CLEAN.replace("snp", "BETA.exposure"), "beta_exposure more than once"),
        (CLEAN.replace("Größe,rs2", "größe.,rs2"), "column outcome, row 2 .* almost another outcome's name"),
        (HEADER, "no rows"),
        ("\n\n", "is empty"),
        ("", "is empty"),
        ("x" * 200_000, "longer than 100,000 characters"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.encode("latin-1"), "not UTF-8"),
    ],
    ids=lambda value: str(value)[:25],
)
def test_a_bad_file_gets_an_error_that_names_it(tmp_path, content, message):
    with pytest.raises(mr.TableError, match=rf"table\.csv.*{message}"):
        read(tmp_path, content)


def test_damaged_and_missing_files(tmp_path):
    for name, content in (("a.csv.gz", gzip.compress(CLEAN.encode())[:-20]), ("b.parquet", b"PAR1"), ("c.xlsx", b"PK")):
        with pytest.raises(mr.TableError, match=name):
            read(tmp_path, content, name)
    with pytest.raises(FileNotFoundError, match="nowhere"):
        mr.read_pairs(tmp_path / "nowhere.csv")


def test_text_in_a_frame_is_named_with_its_row():
    frame = FRAME.assign(se_outcome=[0.02, "n.s.", 0.01]).set_axis([10, 20, 30])
    with pytest.raises(mr.TableError, match=r"DataFrame, column se_outcome, row 2 \(index 20\): 'n.s.'"):
        mr.Pairs.from_frame(frame)


def test_unusable_rows_are_left_out_and_counted(tmp_path):
    bad = ["rs4,NA,0.1,0.1,0.1", "rs5,0.1,0.1,,0.1", "rs6,0.1,0,0.1,0.1", "rs7,0.1,0.1,0.1,-1", "rs8,Inf,0.1,0.1,0.1"]
    repeats = ["rs1,0.11,0.01,0.052,0.02", "rs9,0.1,0.1,0.1,0.1", "rs9,0.1,0.1,0.2,0.1"]
    pairs = read(tmp_path, CLEAN + "".join(f"NA,Größe,{row}\n" for row in bad + repeats) + "NA,c,rs1,,,,\n")
    assert pairs.rows.reasons == {
        "beta_exposure is missing or infinite": 3,
        "se_exposure is not positive": 1,
        "beta_outcome is missing or infinite": 1,
        "se_outcome is not positive": 1,
        "the variant's rows disagree": 2,
        "a copy of another row": 1,
    }
    table = mr.fit(pairs, "ivw")
    assert table[["n_snps", "n_dropped", "status"]].to_numpy().tolist() == [[3, 8, "ok"], [0, 1, "too_few_variants"]]
    close(table.estimate[0], mr.fit(FRAME, "ivw").estimate[0])


def test_a_row_commented_out_is_left_out(tmp_path):
    text = FRAME.iloc[:, 2:].to_csv(index=False).replace("rs2", "#rs2")
    assert read(tmp_path, text).rows.reasons == {"commented out with #": 1}
    assert read(tmp_path, text.replace("#rs2", "Total")).rows.reasons == {"a summary row": 1}
    assert mr.fit(read(tmp_path, CLEAN.replace("NA", "bmi").replace("bmi", "#bmi", 1)), "ivw").n_snps.tolist() == [2]
    assert mr.fit(read(tmp_path, CLEAN.replace("NA", "# of children")), "ivw").n_snps.tolist() == [3]


def test_variants_without_names_are_not_taken_for_copies():
    assert mr.fit(FRAME.assign(snp=[".", ".", None]), "ivw").n_snps[0] == 3


def test_dropped_and_mr_keep_are_obeyed():
    for column, values in (
        ("dropped", [None, "palindromic", ""]),
        ("mr_keep", [True, False, True]),
        ("MR.KEEP", ["T", "NA", "1"]),
    ):
        assert mr.Pairs.from_frame(FRAME.assign(**{column: values})).to_frame().snp.tolist() == ["rs1", "rs3"]
    with pytest.raises(mr.TableError, match="neither TRUE nor FALSE"):
        mr.Pairs.from_frame(FRAME.assign(mr_keep="perhaps"))


def test_twosamplemr_table():
    path = shared("formats/twosamplemr_harmonised_tc_ad.csv")
    frame = pd.read_csv(path)
    kept = frame[frame.mr_keep]
    wanted = mr.IVW()(mr.Pairs(*(kept[name.replace("_", ".")] for name in EFFECTS))).estimate
    for pairs in (mr.read_pairs(path), mr.Pairs.from_frame(frame)):
        row = mr.fit(pairs, "ivw").iloc[0]
        assert (row.exposure, row.outcome, row.n_snps, row.n_dropped) == ("TC", "AD", 84, 2)
        close(row.estimate, wanted)
        assert pairs.n_outcome[0, 0] == 63926


def test_twosamplemr_studies_that_share_a_name_stay_apart():
    frame = pd.concat([FRAME.assign(**{"id.exposure": study}) for study in ("a-1", "b-2")])
    assert mr.fit(frame, "ivw").exposure.tolist() == ["NA (a-1)", "NA (b-2)"]


def test_a_table_that_was_not_harmonised_is_refused():
    frame = FRAME.assign(effect_allele_exposure=list("ACG"), effect_allele_outcome=["a", "T", None])
    with pytest.raises(mr.TableError, match=r"effect_allele_outcome, row 2.*Harmonise"):
        mr.Pairs.from_frame(frame)


def test_sample_sizes_may_have_thousands_marks():
    sizes = mr.Pairs.from_frame(FRAME.assign(n_outcome=["336,107", "1,200,000", "9\u00a0500"])).n_outcome
    assert np.array_equal(sizes, [[336107, 1200000, 9500]])
