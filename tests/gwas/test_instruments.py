"""Clumping, harmonising, proxies and `torchmr prepare`."""

import collections
import io
import json
import math
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import close, shared
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize

import torchmr as mr
from torchmr.gwas import alleles
from torchmr.gwas.alleles import COMPLEMENT, Letters, Records
from torchmr.gwas.linkage import bit_planes, haplotype_r
from torchmr.gwas.panel import Panel

pytestmark = pytest.mark.filterwarnings("ignore:.*(leads its region|p disagrees)")
FILES = {"height": "ld/ukb_height_chr22.fastGWA.gz", "PH251": "ld/PH251_chr21_22.txt.gz"}
LISTS = [
    "height 5e-8 0.001 10000",
    "height 1e-3 0.001 10000",
    "height 5e-8 0.01 1000",
    "height 5e-8 0.1 500",
    "PH251 1e-3 0.001 10000",
    "PH251 1e-3 0.1 500",
]


@pytest.fixture(scope="module")
def panel():
    return shared("ld/1000G_eur_chr22.bed")


@pytest.fixture(scope="module")
def height():
    return mr.read_gwas(shared(FILES["height"]))


@pytest.fixture(scope="module")
def index(height, panel):
    return mr.clump(height, panel, r2=0.1, kb=500)


@pytest.fixture
def run(capsys):
    from torchmr.cli import main

    return lambda *arguments: (main([str(argument) for argument in arguments]), *capsys.readouterr())


@pytest.mark.parametrize("settings", LISTS)
def test_plinks_lists_in_order(panel, settings):
    trait, p, r2, kb = settings.split()
    wanted = shared(f"ld/expected/{trait}_p1-{p}_r2-{r2}_kb-{kb}.txt").read_text().split()
    gwas = mr.read_gwas(shared(FILES[trait])).sample(frac=1, random_state=0)
    assert mr.clump(gwas, panel, p=float(p), r2=float(r2), kb=float(kb)).snp.tolist() == wanted


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(4, 60))
def test_haplotype_r_maximises_the_likelihood(seed, people):
    generator = np.random.default_rng(seed)
    haplotypes = generator.choice(4, (2, people), p=generator.dirichlet([0.7] * 4))
    a, b = (haplotypes // 2).sum(0), np.where(generator.random(people) < 0.1, -9, (haplotypes % 2).sum(0))
    planes = bit_planes(np.array([a, b], dtype=np.int8))
    (r,), a, b = haplotype_r(planes[0], planes[1:]), a[b >= 0], b[b >= 0]
    p, q = a.mean() / 2, b.mean() / 2
    if not p * q * (1 - p) * (1 - q):
        assert math.isnan(r)
        return

    def loss(both):
        f = np.array([[1 - p - q + both, q - both], [p - both, both]]).clip(min=1e-300)
        joint = np.zeros((3, 3))
        for i, j in np.ndindex(2, 2):
            joint[i : i + 2, j : j + 2] += f[i, j] * f
        return -np.log(joint[a, b].clip(min=1e-300)).sum()

    best = optimize.brute(lambda v: loss(v[0]), [(max(0, p + q - 1), min(p, q))], Ns=200, finish=None)
    assert loss(p * q + r * math.sqrt(p * q * (1 - p) * (1 - q))) <= loss(best) + 1e-6


def test_a_variant_missing_from_the_panel_has_its_own_reason(height, panel):
    table = mr.clump(mr.read_gwas(shared(FILES["PH251"])), panel, 1e-3, 0.1, 500, keep_dropped=True)
    assert table.dropped.fillna("").value_counts().to_dict() == {
        "not in the panel": 105,
        "in LD with a stronger variant": 27,
        "": 19,
    }
    assert set(table.index_snp.dropna()) <= set(table.snp[table.dropped.isna()])
    lead = height.neg_log10_p.idxmax()
    moved = height.assign(snp=height.snp.mask(height.index == lead, "rs0"), pos=height.pos + (height.index == lead))
    with pytest.warns(UserWarning, match="rs0 leads its region"):
        assert "rs0" not in mr.clump(moved, panel).snp.tolist()
    assert mr.clump(moved, panel, missing="distance").snp[0] == "rs0"


def test_a_failure_is_an_error_and_never_an_empty_result(height, panel):
    with pytest.raises(ValueError, match="different genome builds"):
        mr.clump(height.assign(snp=pd.NA, pos=height.pos + 7), panel)
    with pytest.raises(ValueError, match="None of the 3 candidates"):
        mr.clump(height.nlargest(3, "neg_log10_p").assign(snp=list("abc"), chrom="1"), panel)
    with pytest.raises(ValueError, match="to rank by"):
        mr.clump(height[["snp", "beta"]], panel)
    with pytest.raises(FileNotFoundError, match="no panel"):
        mr.clump(height, "nowhere")


def test_ranking_by_z_positions_repeats_traits_and_joint_selection(height, panel, index):
    options = {"r2": 0.1, "kb": 500}
    with pytest.warns(UserWarning, match="ranked by beta/se"):
        assert mr.clump(height.drop(columns="neg_log10_p"), panel, **options).snp.tolist() == index.snp.tolist()
    tied = height.assign(neg_log10_p=height.neg_log10_p.clip(upper=10))
    for same in (tied, height.assign(snp=pd.NA), pd.concat([height, height])):
        assert mr.clump(same, panel, **options).pos.tolist() == index.pos.tolist()
    assert len(mr.clump(pd.concat([height.assign(trait=name) for name in "ab"]), panel, **options)) == 60
    early = height.pos < 35e6
    halves = [height.assign(neg_log10_p=height.neg_log10_p.where(part, 0)) for part in (early, ~early)]
    assert mr.clump(halves, panel, p=1e-7, **options).snp.tolist() == index.snp.tolist()


def test_pgen_and_split_panels(height, panel, index, tmp_path):
    pgenlib = pytest.importorskip("pgenlib")
    whole = Panel.open(panel)
    for part, rows in enumerate(np.array_split(np.arange(len(whole.pos)), 2)):
        with pgenlib.PgenWriter(
            bytes(tmp_path / f"part{part}.pgen"), 378, variant_ct=len(rows), nonref_flags=False
        ) as writer:
            writer.append_biallelic_batch(whole.genotypes(rows))
        variants = whole.variants(rows)[["chrom", "pos", "snp", "other_allele", "effect_allele"]]
        (tmp_path / f"part{part}.pvar").write_text(
            "##notes\n" + variants.to_csv(sep="\t", index=False, header=["#CHROM", "POS", "ID", "REF", "ALT"])
        )
        shutil.copy(panel.with_suffix(".fam"), tmp_path / f"part{part}.psam")
    for source in (tmp_path, tmp_path / "part{chrom}"):
        assert mr.clump(height, source, r2=0.1, kb=500).snp.tolist() == index.snp.tolist()


def test_inverted_frequencies_are_caught_and_never_orient_a_palindrome(height):
    bmi = mr.read_gwas(shared("formats/gwas_vcf_bmi.vcf.gz"))
    with pytest.warns(UserWarning, match="look inverted beside the panel"):
        clumped = mr.clump(bmi, shared("ld/1000G_eur_chr1_dense.bed"), p=1, r2=1)
    table = mr.harmonise(clumped, bmi)
    assert "outcome: palindromic, without a usable frequency" in table.attrs["dropped"]
    assert table.eaf_exposure.isna().all()
    some = height[:400]
    for wrong in (1 - some.eaf, np.minimum(some.eaf, 1 - some.eaf)):
        with pytest.warns(UserWarning, match="look inverted"):
            kept = mr.harmonise(some, some.assign(eaf=wrong)).query("dropped.isna()")
        assert (kept.beta_exposure == kept.beta_outcome).all()


@pytest.mark.filterwarnings("ignore:.*differ by over 0.5")
def test_every_harmonisation_case():
    exposure, outcome, cases = (
        pd.read_csv(shared(f"harmonise/{name}.csv")) for name in ("exposure", "outcome", "cases")
    )
    table = mr.harmonise(exposure, outcome)
    assert len(table) == len(exposure)
    for row, own in cases.groupby("exposure_row"):
        found, advised = table.iloc[row - 1], own[own.advised_sign != 0]
        assert pd.isna(found.dropped) == bool(len(advised)), own.case.iloc[0]
        for case in advised.itertuples():
            partner = outcome.iloc[int(case.outcome_row) - 1]
            assert (found.beta_exposure, found.beta_outcome) == (
                exposure.beta[row - 1],
                case.advised_sign * partner.beta,
            ), case.case
            close(found.eaf_outcome, partner.eaf if case.advised_sign > 0 else 1 - partner.eaf)
    assert sum(table.attrs["dropped"].values()) == table.dropped.notna().sum()
    forward, dropped = (
        mr.harmonise(exposure, outcome, palindromes=name).dropped.isna() for name in ("forward", "drop")
    )
    assert forward[8:14].tolist() == [True, True, False, False, True, True]
    assert not dropped[8:22].any()


ALLELES = st.sampled_from(["A", "C", "G", "T", "TA", "GT", "AC", "I", "D", "I2", "R", "-", "", "N"])
Record = collections.namedtuple("Record", "effect other frequency")


def match(first, second, policy):
    rows = (Records(np.array([0]), [Letters(*each[:2])], np.array([each.frequency])) for each in (first, second))
    return alleles.match(*rows, policy).kinds[0]


RECORDS = st.builds(Record, ALLELES, ALLELES, st.sampled_from([0.02, 0.2, 0.45, 0.6, 0.81, math.nan]))


@settings(max_examples=2000, deadline=None, derandomize=True)
@given(RECORDS, RECORDS, st.sampled_from(["frequency", "forward", "drop"]))
def test_the_rule_is_symmetric_and_never_gets_a_recoded_copy_wrong(first, second, policy):
    assert match(first, second, policy).sign == match(second, first, policy).sign
    assert bool(match(first, second, policy).sign) != bool(match(first, second, policy).reason)
    assert match(first, first, policy).sign >= 0
    assert match(first, Record(first.other, first.effect, 1 - first.frequency), policy).sign <= 0
    if Letters(*first[:2]).single_base and policy != "forward":
        assert (
            match(first, Record(*(allele.translate(COMPLEMENT) for allele in first[:2]), first.frequency), policy).sign
            >= 0
        )


def test_height_on_ph251(index):
    table = mr.harmonise(index, mr.read_gwas(shared(FILES["PH251"])))
    assert table.attrs["dropped"] == {"outcome: absent": 4, "outcome: palindromic, without a usable frequency": 2}
    row = mr.fit(table, mr.IVW("fixed")).iloc[0]
    close([row.n_snps, row.estimate, row.se], [24, -0.0940537, 0.0853829], rtol=1e-6)


def test_matching_by_position_builds_collisions_and_repeats(height, index):
    wanted = mr.harmonise(index, height)
    pd.testing.assert_frame_equal(mr.harmonise(index, height.assign(snp=pd.NA)), wanted)
    pd.testing.assert_frame_equal(mr.harmonise(index, pd.concat([height, height])), wanted)
    lifted = height.assign(pos=height.pos + 1000)
    pd.testing.assert_frame_equal(mr.harmonise(index, lifted), wanted)
    for outcome, by in ((lifted, "position"), (lifted.assign(snp=pd.NA), "auto")):
        with pytest.raises(ValueError, match="different genome builds"):
            mr.harmonise(index, outcome, by=by)
    collided = pd.concat([height, index[:1].assign(snp="rs0", beta=9.0)])
    assert "disagree" in mr.harmonise(index, collided, by="position").dropped[0]
    als = mr.read_gwas(shared("formats/gwas_vcf_als.vcf"))
    assert mr.harmonise(als, als).query("dropped.isna()").snp.is_unique


def test_several_traits_keep_the_same_variants_in_any_order(height):
    some = height[:600]
    studies = {"a": some, "b": some.assign(eaf=some.eaf * 0.85), "c": some[20:].assign(eaf=some.eaf * 0.7 + 0.05)}
    kept = []
    for first in studies:
        table = mr.harmonise(studies[first], {k: v for k, v in studies.items() if k != first}, name=first)
        kept.append(set(table.snp[table.dropped.isna()]))
    assert kept[0] == kept[1] == kept[2]
    assert 450 < len(kept[0]) < 580


def test_the_ld_matrix_is_signed_for_the_effect_alleles(height, panel):
    some = height[5000:5040].query("eaf < 0.35 or eaf > 0.65")
    matrix = mr.ld_matrix(some, panel)
    # Variants in strong LD have effects in the same direction.
    agreement = (matrix.to_numpy() * np.outer(*[np.sign(some.beta) * (abs(some.beta / some.se) > 1.5)] * 2))[
        matrix.abs() > 0.9
    ]
    assert (agreement >= 0).all()
    flipped = some.assign(effect_allele=some.other_allele, other_allele=some.effect_allele, eaf=1 - some.eaf)
    mixed = mr.ld_matrix(pd.concat([flipped[:1], some[1:]]), panel)
    close(mixed.iloc[0, 1:].tolist(), (-matrix.iloc[0, 1:]).tolist())


def test_inverted_frequencies_do_not_sign_the_ld_matrix(height, panel):
    some = height[5000:5200].query("eaf < 0.35 or eaf > 0.65")
    inverted = some.assign(eaf=1 - some.eaf)
    with pytest.warns(match="inverted"), pytest.raises(ValueError, match="palindromic, without a usable frequency"):
        mr.ld_matrix(inverted, panel)
    with pytest.warns(match="inverted"):
        assert mr.ld_matrix(inverted, panel, "forward").equals(mr.ld_matrix(some, panel))


def test_proxies_carry_the_right_sign_and_frequency(height, panel, index, tmp_path):
    height[~height.snp.isin(index.snp)].to_parquet(tmp_path / "rest.parquet")
    table = mr.prepare(
        {"exposure": shared(FILES["height"]), "outcome": tmp_path / "rest.parquet"}, panel, r2=0.1, kb=500, proxy_r2=0.8
    ).instruments
    used = table[table.dropped.isna()]
    assert len(used) >= 10
    assert (used.proxy_r2_outcome >= 0.8).all()
    close(used.beta_outcome.tolist(), used.beta_exposure.tolist(), rtol=0.3)
    close(used.eaf_outcome.tolist(), used.eaf_exposure.tolist(), atol=0.06)
    assert not used.proxy_snp_outcome.isin(index.snp).any()


def test_prepare_then_fit(run, panel, tmp_path):
    out, background, matrix = (tmp_path / name for name in ("out.csv", "background.csv", "ld.csv"))
    files = [
        "--exposure",
        shared(FILES["height"]),
        "--outcome",
        shared(FILES["PH251"]),
        "--ld",
        panel,
        "--r2",
        0.1,
        "--kb",
        500,
    ]
    code, _, stderr = run("prepare", *files, "--out", out, "--background", background, "--ld-matrix", matrix)
    assert code == 0, stderr
    for text in ("fastGWA", "effect_allele = EA", "Kept 24 of 30", "4 dropped: outcome: absent"):
        assert text in stderr
    assert json.loads((tmp_path / "out.csv.json").read_text())["r2"] == 0.1
    table = mr.fit(out, ["ivw", mr.PCMR(n_boot=0)])
    assert (table.status == "ok").all()
    assert table.attrs["settings"]["pcmr"]["background"]
    close(mr.fit(pd.read_csv(out), "ivw").estimate[0], -0.0940537, rtol=1e-6)
    with_ld = mr.Pairs.from_frame(pd.read_csv(out)).with_ld(pd.read_csv(matrix, index_col="snp"), panel_size=378)
    close(table.se[0], mr.IVW()(with_ld).se)
    assert "egger" in run("fit", out, "--ld-matrix", matrix)[1]
    assert run("prepare", *files, "--out", out)[0] == 1
    assert "No variant has a p" in run("prepare", *files, "--region", "1:1-2")[2]


@pytest.mark.filterwarnings("ignore:.*no p-value column")
@pytest.mark.filterwarnings("ignore:The variants were clumped")
def test_prepare_for_several_studies_and_from_a_separate_selection(run, height, panel, index, tmp_path):
    generator, paths = np.random.default_rng(0), {}
    for name, effect in (("child", 0.5), ("men", 0.2), ("women", 0.6)):
        paths[name] = tmp_path / f"{name}.parquet"
        height.assign(beta=effect * height.beta + height.se * generator.normal(size=len(height))).drop(
            columns="neg_log10_p"
        ).to_parquet(paths[name])
    named, source = [f"{name}={path}" for name, path in paths.items()], shared(FILES["height"])
    common = ["--ld", panel, "--r2", 0.1, "--kb", 500, "--overwrite", "--out", tmp_path / "out.csv"]
    assert run("prepare", "--exposure", source, "--outcome", *named[1:], *common)[0] == 0
    _, stdout, _ = run(
        "fit", tmp_path / "out.csv", "--proportion", "men=0", "women=1", "--set", "inference=laplace", "--format", "csv"
    )
    close(pd.read_csv(io.StringIO(stdout)).estimate[0], 0.4, atol=0.1)
    assert run("prepare", "--exposure", named[0], f"adult={source}", "--outcome", paths["women"], *common)[0] == 0
    assert (
        "direct adult -> outcome"
        in run("fit", tmp_path / "out.csv", "--stages", "0,1,2", "--set", "inference=laplace")[1]
    )
    assert (
        run("prepare", "--exposure", paths["child"], "--outcome", paths["women"], "--select", source, *common)[0] == 0
    )
    table = pd.read_csv(tmp_path / "out.csv")
    assert table.snp.tolist() == index.snp.tolist()
    close((table.beta_exposure / index.beta).median(), 0.5, atol=0.1)


def test_two_rsids_at_one_position_are_matched_only_if_the_builds_agree():
    rows = {"chrom": "1", "pos": [100, 200], "effect_allele": "A", "other_allele": "G", "beta": 0.1, "se": 0.01}
    exposure, outcome = pd.DataFrame({"snp": ["rs1", "rs2"], **rows}), pd.DataFrame({"snp": ["rs9", "rs2"], **rows})
    assert mr.harmonise(exposure, outcome).dropped.isna().all()
    assert mr.harmonise(exposure[:1], outcome).dropped.tolist() == ["outcome: absent"]
