"""A folder of every format opens and reports, whole. tests/stored has one of a table and one of files for each."""

import shutil

import pandas as pd
import pytest
from helpers import ROOT, close

import torchmr as mr
from torchmr.engine import driver

STORED = ROOT / "tests/stored"


@pytest.mark.parametrize("stored", sorted(STORED.iterdir()), ids=lambda path: path.name)
def test_a_folder_of_every_format_opens_whole(stored, tmp_path):
    folder = mr.open_results(stored)
    table, instruments = folder.results(), folder.instruments("bmi", "cad")
    assert (table.method.tolist(), len(instruments), len(folder.variants())) == (["ivw", "lova"] * 2, 8, 16)
    close(table.estimate[0], mr.fit(instruments, "ivw").estimate[0])
    assert (folder.summary["pairs"], folder.settings["analysis"]["seed"]) == (2, 0)
    assert mr.merge_scan(stored).equals(table)
    page = mr.write_report(stored, tmp_path / "r.html", exposure="bmi").read_text()
    assert (page.count("<img"), "bmi → cad" in page, "Heterogeneity about" in page) == (6, True, True)
    assert ("clumped at r² 0.001" in page) == stored.name.endswith("files")


def test_both_formats_hold_the_same_scan():
    old, new = (mr.open_results(STORED / f"format-{number}-files") for number in (1, 2))
    for table in ("results", "instruments", "variants"):
        first, second = (getattr(folder, table)().dropna(axis=1, how="all") for folder in (old, new))
        order = [name for name in ("pair", "method") if name in first]
        first, second = (each.sort_values(order, kind="stable", ignore_index=True) for each in (first, second))
        pd.testing.assert_frame_equal(first, second, check_dtype=False, check_like=True)


def test_a_report_fits_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(driver, "_fit", None)
    assert "Steiger" in mr.write_report(STORED / "format-1-files", tmp_path / "r.html").read_text()


def test_an_older_folder_is_replaced_only_by_overwriting(files, tmp_path):
    out = shutil.copytree(STORED / "format-1-files", tmp_path / "o")
    with pytest.raises(ValueError, match=r"made with torchmr 0\.1\.0"):
        mr.scan(*files, out=out)
    with pytest.raises(ValueError, match="Every pair failed"):
        mr.scan(files.exposures, tmp_path / "absent.tsv", files.panel, out=out, overwrite=True)
    assert len(mr.open_results(out).instruments()) == 16
    assert len(mr.scan(*files, out=out, overwrite=True)) == 36
    assert not list(out.glob("instruments/*"))
