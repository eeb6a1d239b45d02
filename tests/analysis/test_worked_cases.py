"""Cases with a known answer for the sensitivity analysis, Steiger's test and the enrichment step."""

import io
import re
import urllib.error
import urllib.request

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, close

import torchmr as mr

# The first and third quartiles of the bias, for each of the paper's nine confounders.
TABLE_2 = [1.56, 3.02, 1.92, 3.37, 2.37, 3.83, 1.09, 2.11, 1.38, 2.43, 1.71, 2.72, 0.83, 1.67, 1.07, 1.88, 1.28, 2.09]
TABLE_4 = [1.67, 3.13, 2.10, 3.49, 2.51, 3.97, 1.15, 2.17, 1.44, 2.48, 1.77, 2.79, 0.87, 1.70, 1.11, 1.90, 1.34, 2.12]


def test_the_docs_reproduce_the_papers_tables_2_and_4(capsys):
    page, names = (ROOT / "docs/sensitivity.md").read_text(), {}
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code, names)
    quartiles = ["bias_q1", "bias_q3"]
    second, fourth = (names[name][quartiles].to_numpy(copy=True) for name in ("table_2", "table_4"))
    close(second, TABLE_2, rtol=0.09)
    close(fourth, TABLE_4, rtol=0.05)

    def numbers(lines):
        return [[float(number) for number in re.findall(r"\d\.\d+", line)] for line in lines]

    shown = np.array(numbers(re.findall(r"(?m)^\| 0\.\d .*", page)))
    printed = np.array([row for row in numbers(capsys.readouterr().out.splitlines()) if row])
    close(printed, np.vstack([shown[:, [0, 1, 2, 3]], shown[:, [0, 1, 6, 7]]]))
    close(shown[:, 4:6].copy(), TABLE_2)
    close(shown[:, 8:].copy(), TABLE_4)

    unequal = mr.Sensitivity(**names["score"], maf=[0.444, 0.258, 0.167, 0.424]).quartiles(**names["values"])
    shortfall = 1 - unequal[quartiles].to_numpy().ravel() / TABLE_4
    close([shortfall.min(), shortfall.max()], [0.09, 0.23], atol=0.005)


@pytest.mark.parametrize("table", ["grid", "quartiles"])
def test_a_confounder_without_its_effect_on_the_outcome_is_refused(table):
    with pytest.raises(ValueError, match="needs confounder_outcome"):
        getattr(mr.Sensitivity(estimate=1.4, own_effect=0.0529), table)(confounder=[0.1, 0.5])


def test_steiger_takes_a_rare_disease_on_the_liability_scale():
    table = pd.read_csv(ROOT / "tests/inputs/steiger-binary/table.csv")
    row = mr.diagnostics.steiger(table).iloc[0]
    assert (row.status, row.correct_direction) == ("ok", True)
    close([row.r2_exposure, row.r2_outcome], [0.020, 0.0021], rtol=0.01)
    assert mr.fit(mr.diagnostics.steiger_filter(table), "ivw").n_snps[0] == 5
    assert pd.isna(mr.diagnostics.steiger(table.drop(columns=["eaf.exposure", "eaf.outcome"])).correct_direction[0])


@pytest.fixture(scope="module")
def clustered():
    random = np.random.default_rng(0)
    x = random.uniform(0.1, 0.2, 40)
    y = random.normal(np.where(np.arange(40) < 15, 0.8, 0.1) * x, 0.005)
    return mr.PCMR(n_boot=20, n_null=0)(mr.Pairs(x, 0.005, y, 0.005, snp=[f"rs{i}" for i in range(40)]))


def test_a_gene_outside_the_sets_does_not_hide_the_gene_around_it(clustered, tmp_path):
    starts = 1 + 10**6 * np.arange(100)
    coding = pd.DataFrame(
        {"gene": [f"G{i}" for i in range(100)], "chrom": "1", "start": starts, "end": starts + 50_000}
    )
    nested = coding.assign(gene=coding.gene + "-AS1", start=starts + 900, end=starts + 1100)
    positions = pd.DataFrame({"snp": [f"rs{i}" for i in range(40)], "chrom": "1", "pos": starts[:40] + 1000})
    sets = {"planted": coding.gene[:15], "others": coding.gene[15:]}
    (tmp_path / "sets.gmt").write_text("\n".join("\t".join([name, "about", *genes]) for name, genes in sets.items()))
    found = mr.enrich(clustered, pd.concat([nested, coding]), tmp_path / "sets.gmt", positions=positions)
    assert found.variants.gene.tolist() == coding.gene[:40].tolist()
    assert (found.table.gene_set.iloc[0], found.table.overlap.iloc[0]) == ("planted", 15)


def test_gprofilers_reason_for_refusing_a_query_is_passed_on(clustered, monkeypatch):
    def refuse(request, timeout):
        body = io.BytesIO(b'{"message": "Unknown source: GO:XX"}')
        raise urllib.error.HTTPError(request.full_url, 400, "Bad Request", {}, body)

    monkeypatch.setattr(urllib.request, "urlopen", refuse)
    with pytest.raises(ConnectionError, match=r"400.*Unknown source: GO:XX"):
        mr.enrich(clustered, gprofiler="http://gprofiler.invalid")


def test_case_counts_show_steiger_that_a_trait_is_a_disease():
    frame = pd.DataFrame({"beta.exposure": [0.108] * 20, "se.exposure": 0.0347, "ncase.exposure": 2000})
    frame = frame.assign(**{"ncontrol.exposure": 198_000, "beta.outcome": 0.016, "se.outcome": 0.00345})
    frame = frame.assign(**{"samplesize.exposure": 200_000, "samplesize.outcome": 200_000})
    frame = frame.assign(**{"eaf.exposure": 0.3, "eaf.outcome": 0.3})
    stated = mr.diagnostics.steiger(frame.assign(**{"units.exposure": "log odds"}))
    pd.testing.assert_frame_equal(mr.diagnostics.steiger(frame), stated)
    linear = frame.assign(**{"beta.exposure": 0.00107, "se.exposure": 0.00034})
    assert mr.Pairs.from_frame(linear).labels.get("exposure_scale") is None
