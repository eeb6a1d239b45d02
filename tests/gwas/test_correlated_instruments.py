"""Instruments in LD bring their matrix, which is matched by name and allele and allows for its panel's size."""

import numpy as np
import pandas as pd
import pytest
from bed_reader import open_bed, to_bed
from helpers import ROOT, close, shared
from scipy import stats

import torchmr as mr
from torchmr.cli import main
from validation.designs import correlated_nulls

INPUTS = ROOT / "tests" / "inputs"
LOCI, PER_LOCUS, EXPOSURES, OUTCOMES = 40, 8, 4, 15


def fitted(tmp_path, table, *options):
    assert main(list(map(str, ["fit", table, *options, "--out", tmp_path / "fitted.csv"]))) == 0
    return pd.read_csv(tmp_path / "fitted.csv").set_index("method")


@pytest.fixture(scope="module")
def linked(tmp_path_factory):
    """Loci whose variants all pass clumping at r² 0.3. Exposure i acts on outcome i, and on no other."""
    folder, random, size = tmp_path_factory.mktemp("linked"), np.random.default_rng(0), LOCI * PER_LOCUS
    locus, within = np.divmod(np.arange(size), PER_LOCUS)
    variants = {"snp": [f"rs{i + 1}" for i in range(size)], "chrom": (1 + locus % 20).astype(str)}
    variants["pos"] = 1 + locus // 20 * 20_000_000 + within * 5000
    # Two variants copy their locus's allele together with a chance of 0.45, which is then their correlation.
    chance = random.random((2, 500, LOCI))[..., locus]
    chance = np.where(random.random(chance.shape) < 0.45**0.5, chance, random.random(chance.shape))
    fields = dict(zip(("sid", "chromosome", "bp_position"), variants.values(), strict=True))
    to_bed(
        folder / "panel.bed",
        (chance < 0.3).sum(0).astype("int8"),
        fields | {"allele_1": ["A"] * size, "allele_2": ["G"] * size},
    )

    def write(name, scores):
        z = (scores + 0.45**0.5 * random.normal(size=LOCI))[locus] + 0.55**0.5 * random.normal(size=size)
        turned = random.random(size) < 0.5
        alleles = {"effect_allele": np.where(turned, "G", "A"), "other_allele": np.where(turned, "A", "G")}
        effects = {"beta": 0.005 * np.where(turned, -z, z), "se": 0.005, "p": 2 * stats.norm.sf(abs(z))}
        pd.DataFrame(variants | alleles | effects).to_csv(folder / f"{name}.csv", index=False)
        return folder / f"{name}.csv"

    scores = random.uniform(10, 20, LOCI) * (np.arange(LOCI) % EXPOSURES == np.arange(OUTCOMES)[:, None])
    exposures = [write(f"x{i}", scores[i]) for i in range(EXPOSURES)]
    return exposures, [write(f"y{i}", 0.3 * scores[i]) for i in range(OUTCOMES)], folder / "panel"


def test_a_scan_of_correlated_instruments_finds_only_the_planted_effects(linked, tmp_path):
    exposures, outcomes, panel = linked
    table = mr.scan(exposures, outcomes, panel, r2=0.3, methods=["ivw", "raps"], out=tmp_path / "scan")
    ivw, raps = (table[table.method == name] for name in ("ivw", "raps"))
    planted = ivw.exposure.str[1:] == ivw.outcome.str[1:]
    assert (table.status == "ok").all()
    assert (ivw.n_snps > 70).all()
    assert (planted.sum(), (ivw.pvalue_bonferroni < 0.05).tolist()) == (4, planted.tolist())
    assert (ivw.pvalue[~planted] < 0.05).mean() <= 0.1
    # A method that cannot use LD keeps at most one variant of a locus.
    assert (raps.n_snps <= LOCI // EXPOSURES).all()
    assert (raps.n_snps + raps.n_correlated).tolist() == ivw.n_snps.tolist()

    studies = ["--exposure", exposures[0], "--outcome", outcomes[0], "--ld", panel]
    assert main(list(map(str, ["prepare", *studies, "--r2", 0.3, "--out", tmp_path / "table.csv"]))) == 0
    row, scanned = fitted(tmp_path, tmp_path / "table.csv", "--method", "ivw").iloc[0], ivw[planted].iloc[0]
    close([row.estimate, row.se], [scanned.estimate, scanned.se], rtol=1e-5)


def test_close_variants_without_ld_keep_their_numbers_and_get_a_status(tmp_path):
    path = INPUTS / "cis-variants" / "table.csv"
    row, table = fitted(tmp_path, path, "--method", "ivw").iloc[0], pd.read_csv(path)
    apart = mr.fit(table.assign(**{"pos.exposure": 1 + 10**6 * np.arange(5)}), "ivw").iloc[0]
    assert (row.status, apart.status) == ("correlated_variants", "ok")
    close([row.estimate, row.se], [apart.estimate, apart.se])


@pytest.mark.parametrize(
    "matrix", ["cis-variants/ld.csv", "ld-matrix-alleles/ld_with_alleles.csv"], ids=["names", "names and alleles"]
)
def test_a_given_matrix_is_taken_as_it_is_and_signed_by_its_alleles(matrix, tmp_path):
    options = ["--method", "ivw", "--ld-matrix", INPUTS / matrix]
    row = fitted(tmp_path, INPUTS / "cis-variants" / "table.csv", *options).iloc[0]
    assert row.status == "ok"
    close([row.estimate, row.se], [0.33653, 0.07446], atol=1e-5)


def test_a_labelled_matrix_is_matched_by_name():
    random, place = np.random.default_rng(0), np.arange(30)
    names = [f"rs{i}" for i in place]
    ld = pd.DataFrame(0.8 ** abs(place[:, None] - place), names, names)
    x, y = (size * np.linalg.cholesky(ld) @ random.normal(size=30) for size in (0.05, 0.01))
    order, columns = random.permutation(30), (x, 0.004, y, 0.01)
    for pairs in (
        mr.Pairs(*columns, ld=ld.to_numpy()),
        mr.Pairs(*columns, snp=names, ld=ld.iloc[order, order]),
        mr.Pairs(*columns, snp=names).with_ld(ld.iloc[order, order]),
    ):
        close(mr.IVW()(pairs).pvalue, 0.056, atol=5e-4)


@pytest.fixture(scope="module")
def small_panel(tmp_path_factory):
    """Every second of the 378 people whose LD is taken as the truth."""
    path = tmp_path_factory.mktemp("panel") / "half.bed"
    with open_bed(shared("ld/1000G_eur_chr22.bed")) as bed:
        fields = {key: getattr(bed, key) for key in ("sid", "chromosome", "bp_position", "allele_1", "allele_2")}
        to_bed(path, bed.read(dtype="int8")[::2].copy(), fields)
    return path


@pytest.fixture(scope="module")
def height():
    return mr.read_gwas(shared("ld/ukb_height_chr22.fastGWA.gz"), p=5e-8)


@pytest.mark.parametrize("r2", [0.1, 0.3, 0.8])
def test_the_false_positive_rate_with_a_panel_of_189_people(height, small_panel, r2):
    index = mr.clump(height, small_panel, r2=r2, keep_dropped=True).query("dropped.isna()")
    index = index[~(index.effect_allele + index.other_allele).isin(["AT", "TA", "CG", "GC"])]
    truth, measured = (mr.ld_matrix(index, panel) for panel in (shared("ld/1000G_eur_chr22.bed"), small_panel))
    x, se = index.beta.to_numpy(), index.se.to_numpy()
    y = correlated_nulls(1000, 0, "cpu", x, se, truth.to_numpy())
    result = mr.IVW()(mr.Pairs(x, se, y, se, snp=index.snp.tolist(), ld=measured), compile=False)
    assert (result.status == mr.Status.OK).all()
    assert 0.03 <= (result.pvalue < 0.05).double().mean() <= 0.07
