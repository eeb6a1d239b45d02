"""LD scores and their regression."""

import numpy as np
import pandas as pd
import pytest
from helpers import close, shared
from matplotlib import pyplot

import torchmr as mr
from torchmr.cli import main
from torchmr.gwas import ld_scores
from validation.designs import ld_blocks

pytestmark = pytest.mark.filterwarnings("ignore:.*(With under 200,000|no p-value column)")


@pytest.fixture(scope="module")
def reference():
    return pd.read_csv(shared("ldsc/chr22.csv.gz"))


@pytest.fixture(scope="module")
def scores():
    return mr.ld_scores(shared("ld/1000G_eur_chr22.bed"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory, reference, scores):
    """Files in ldsc's own layouts, each with its own order of rows and choice of effect alleles."""
    folder, random = tmp_path_factory.mktemp("ldsc"), np.random.default_rng(0)
    for name in ("a", "b", "height", "ph251"):
        turned, alleles = random.random(len(scores)) < 0.5, scores[["effect_allele", "other_allele"]].to_numpy().T
        columns = {"SNP": scores.snp, "A1": np.where(turned, *alleles[::-1]), "A2": np.where(turned, *alleles)}
        columns |= {"Z": reference[f"z_{name}"] * (1 - 2 * turned), "N": reference[f"n_{name}"]}
        pd.DataFrame(columns).dropna().sample(frac=1, random_state=1).to_csv(
            folder / f"{name}.sumstats", sep="\t", index=False
        )
    published = pd.DataFrame({"CHR": 22, "SNP": scores.snp, "BP": scores.pos, "L2": reference.ld_cm})
    (folder / "eur").mkdir()
    for name in ("22", "22_old"):
        published.to_csv(folder / f"eur/{name}.l2.ldscore.gz", sep="\t", index=False)
        (folder / f"eur/{name}.l2.M_5_50").write_text("14465\n")
    return folder


def test_a_panels_scores_are_ldscs(reference, scores):
    assert scores.snp.tolist() == reference.snp.tolist()
    assert scores.attrs["M"] == 14_465
    close(scores.ld_score.to_numpy(), reference.ld_cm.to_numpy(), atol=6e-4)
    close(
        mr.ld_scores(shared("ld/1000G_eur_chr22.bed"), kb=1000).ld_score.to_numpy(),
        reference.ld_kb.to_numpy(),
        atol=6e-4,
    )
    dense = mr.ld_scores(shared("ld/1000G_eur_chr1_dense.bed"), kb=100)
    close([dense.ld_score.mean(), dense.attrs["M"]], [48.4512, 1262], atol=1e-4)


def test_a_few_variants_get_the_scores_that_they_have_among_all(scores, monkeypatch):
    monkeypatch.setattr(ld_scores, "HELD", 100_000)
    few = mr.ld_scores(shared("ld/1000G_eur_chr22.bed"), most=1000)
    assert len(few) == 1000
    close(few.ld_score.to_numpy(), scores.set_index("snp").ld_score[few.snp].to_numpy(), atol=1e-4)


def test_the_pages_values_from_files(folder):
    table = mr.ldsc(folder / "*.sumstats", folder / "eur").set_index(["trait_a", "trait_b"])
    for traits, name, wanted in (
        (("a", "a"), "h2", [0.01215855, 0.001905286]),
        (("a", "a"), "intercept", [0.978681, 0.05414723]),
        (("a", "b"), "intercept", [0.3902514, 0.04054001]),
        (("a", "b"), "rg", [0.4506931, 0.08885089]),
        (("a", "b"), "rho", [0.3919484, 0.03197535]),
        (("height", "height"), "h2", [0.005089305, 0.0008788271]),
        (("height", "ph251"), "rg", [-0.305551, 0.135273]),
    ):
        close(table.loc[traits, [name, f"{name}_se"]].tolist(), wanted, rtol=1e-5)
    assert len(table) == 10


def test_the_command(folder, tmp_path, capsys):
    files = [str(folder / f"{name}.sumstats") for name in "ab"]
    outputs = ["--out", str(tmp_path / "table.csv"), "--plot", str(tmp_path / "map.png")]
    assert main(["ldsc", *files, "--ld", str(shared("ld/1000G_eur_chr22.bed")), *outputs]) == 0
    assert "0.392 (0.032)" in capsys.readouterr().out
    close(pd.read_csv(tmp_path / "table.csv").rg[2], 0.45069, atol=1e-4)
    assert (tmp_path / "map.png").stat().st_size
    assert main(["ldsc", *files]) == 1
    assert main(["ldsc", *files, "--ld-scores", str(tmp_path)]) == 1


def test_the_heat_map_has_rg_below_and_rho_above(folder):
    image = mr.plot.correlations(mr.ldsc([folder / f"{name}.sumstats" for name in "ab"], folder / "eur")).images[0]
    close([image.get_array()[1, 0], image.get_array()[0, 1]], [0.4506931, 0.3919484], rtol=1e-5)
    pyplot.close(image.figure)


def test_genetic_correlation_does_not_pass_for_overlap():
    random = np.random.default_rng(0)
    rows = []
    for _ in range(20):
        z, score = ld_blocks(random, rg=0.5, rho=0, intercept=1)
        rows.append(mr.ld_regression(["a", "b"], z, np.full((2, 1), 50_000.0), score, 200_000))
    table = pd.concat(rows)
    for name, truth in {"h2": 0.2, "rg": 0.5, "rho": 0}.items():
        errors = ((table[name] - truth) / table[f"{name}_se"]).dropna()
        assert abs(errors.mean()) < 0.6
        assert 0.6 < errors.std() < 1.4


def test_a_trait_without_sizes_or_heritability_says_so():
    z, score = ld_blocks(np.random.default_rng(0), rg=0.5, rho=0.3, intercept=1)
    z = np.vstack([z, np.random.default_rng(1).normal(size=len(score)) / score**0.05])
    table = mr.ld_regression(["a", "b", "c"], z, np.array([[5e4], [np.nan], [5e4]]), score, 200_000)
    assert table.status.tolist()[:4] == ["ok", "no_sample_size", "heritability_not_positive", "ok"]
    assert table.h2.isna().tolist()[:2] == [False, True]
    assert table.rg.isna().tolist()[3:] == [False, True, True]
    close([table.rg[3], table.rho[3]], [0.5, 0.3], atol=0.06)
