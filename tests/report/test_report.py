import math
import os
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import shared

import torchmr as mr
from torchmr.cli import main

HOSTILE = "</script><script>window.broken=1</script><img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


def opened(browser, path):
    page, events = browser.new_page(), []
    for kind in ("pageerror", "dialog", "console"):
        page.on(kind, lambda event: events.append(event))
    page.on("request", lambda request: request.url.startswith(("data:", path.as_uri())) or events.append(request))
    page.goto(path.as_uri())
    return page, events


def column(page, name):
    place = page.locator("#results th").all_inner_texts().index(name) + 1
    return page.locator(f"#results tbody td:nth-child({place})").all_inner_texts()


def test_a_scan_in_the_browser(browser, files, tmp_path):
    exposures = {HOSTILE: files.exposures[0], "b": files.exposures[1], "lost": tmp_path / "absent.tsv"}
    outcomes = pd.DataFrame({"file": map(str, files.outcomes[:2]), "name": ["cad", "bmi"], "scale": ["log_odds", None]})
    with pytest.warns(match="input_error"):
        table = mr.scan(exposures, outcomes, files.panel, out=tmp_path / "o", follow_up=mr.PCMR(n_boot=20, n_null=0))
    assert main(["report", str(tmp_path / "o"), "--out", str(tmp_path / "r.html")]) == 0
    page, events = opened(browser, tmp_path / "r.html")
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 300) && document.images.length > 8")
    assert page.get_by_role("heading", name=HOSTILE).count()
    assert (page.locator("script").count(), page.evaluate("window.broken")) == (2, None)
    assert str(tmp_path) not in (tmp_path / "r.html").read_text()

    page.get_by_role("button", name="estimate", exact=True).click()
    shown = [float(cell) for cell in column(page, "estimate") if cell != "-"]
    np.testing.assert_allclose(shown, table.estimate.dropna().sort_values(), rtol=1e-3)
    page.get_by_label("Filter method").fill("IVW")
    page.get_by_label("Filter p", exact=True).fill("<1e-5")
    found = dict(zip(column(page, "exposure"), column(page, "odds ratio"), strict=True))
    assert (set(found), found["b"]) == ({HOSTILE, "b"}, "-")
    assert float(found[HOSTILE]) == pytest.approx(math.exp(table.estimate[0]), rel=1e-3)
    assert events == []


def test_a_large_table_keeps_one_page_in_the_document(browser, tmp_path):
    generator = np.random.default_rng(0)
    table = mr.fit(mr.Pairs(generator.normal(size=(300, 1, 5)), 1, generator.normal(size=(1, 200, 5)), 1), "ivw")
    page, events = opened(browser, mr.write_report(table, tmp_path / "r.html"))
    assert page.locator("#place").inner_text() == "1 to 50 of 60,000 rows"
    page.get_by_role("button", name="Next").click()
    np.testing.assert_allclose(list(map(float, column(page, "p"))), table.pvalue.sort_values()[50:100], rtol=1e-2)
    page.get_by_label("Filter estimate").fill(">= 1.5")
    assert page.locator("#place").inner_text().endswith(f"of {(table.estimate >= 1.5).sum():,} rows")
    assert events == []


def test_a_pairs_page_has_its_numbers_and_odds_only_when_they_apply(tmp_path, scz):
    fit = ["fit", str(shared("pcmr/scz_mdd.csv")), "--method", "ivw,pcmr,lova", "--out", str(tmp_path / "o")]
    assert main([*fit, "--set", "n_boot=20", "--set", "n_null=0"]) == 0
    page, ivw = mr.write_report(tmp_path / "o", tmp_path / "a.html").read_text(), mr.IVW()(scz[0])
    for text in (
        "schizophrenia → depression",
        f"{ivw.estimate:.4g}",
        f"Q = {ivw.q:.4g}",
        "231 of 231",
        "STROBE-MR",
        "Leveraging",
    ):
        assert text in page
    assert (page.count("<img"), "<script" in page, "odds ratio (" in page) == (7, False, False)
    with pytest.raises(FileExistsError):
        mr.write_report(tmp_path / "o", tmp_path / "a.html")
    bare = mr.write_report(tmp_path / "o/results.csv", tmp_path / "b.html", log_odds=True).read_text()
    assert f"{ivw.estimate.exp():.4g} ({ivw.ci_low.exp():.4g} to" in bare
    assert "Diagnostics" not in bare


@pytest.mark.parametrize("design", ["int2mr", "flowmr"])
def test_several_studies_or_traits(design, tmp_path):
    data = getattr(mr.simulate, design)(2).data
    shares = {"proportion": dict(zip(data.studies, (0.5, 0, 1), strict=True))} if design == "int2mr" else {}
    mr.scan(instruments=data.to_frame(), out=tmp_path, methods=mr.METHODS[design]("laplace"), **shares)
    page = mr.write_report(tmp_path, tmp_path / "r.html", log_odds=True).read_text()
    assert page.count("<img") == 6
    for row in re.findall(r"<td>direct child → adult</td>.*", page):
        assert "(" not in row


def test_one_pair_of_a_scan_even_if_it_failed(files, tmp_path):
    mr.scan(files.exposures[:2], files.exposures[0], files.panel, out=tmp_path)
    page = mr.write_report(tmp_path, tmp_path / "r.html", exposure="exposure_1").read_text()
    assert "are the same study" in page
    assert "exposure_2" not in page
    with pytest.raises(ValueError, match="no pair with the outcome"):
        mr.write_report(tmp_path, tmp_path / "s.html", outcome="nobody")
