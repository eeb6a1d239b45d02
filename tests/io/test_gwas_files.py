import gzip
import os
import warnings

import numpy as np
import pandas as pd
import pytest
from helpers import DATA, close, shared
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import torchmr as mr
from torchmr.io import table_file

SAMPLES = pd.read_csv(DATA / "formats/expected.csv", dtype=str) if (DATA / "formats").exists() else None
ASKED = {"legacy_or_ci_glioma.txt": {"effect_allele": "Allele2"}}
PLAIN = "SNP\tCHR\tPOS\tEA\tNEA\tEAF\tBETA\tSE\tP\n"
PLAIN += "rs1\t1\t100\tA\tG\t0.2\t0.1\t0.05\t0.0455\nrs2\tX\t2000\tT\tC\t0.7\t-0.3\t0.1\t0.0027\n"


def sample(name, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return mr.read_gwas(shared(f"formats/{name}"), columns=ASKED.get(name), **options)


def read(tmp_path, text, name="gwas.txt", **options):
    (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return mr.read_gwas(tmp_path / name, **options)


@pytest.mark.parametrize("row", range(27))
def test_every_sample_reads_as_expected(row):
    shared("formats/expected.csv")
    wanted = SAMPLES.iloc[row].rename({"variant_id": "snp"})
    gwas = sample(wanted.file)
    assert (len(SAMPLES), len(gwas)) == (27, int(wanted.n_rows))
    first = gwas.iloc[0]
    for column in ("snp", "chrom", "pos", "effect_allele", "other_allele"):
        assert pd.isna(first[column]) if pd.isna(wanted[column]) else str(first[column]) == wanted[column], column
    if wanted.file == "gwas_vcf_als.vcf":
        wanted["n"] = "80610"  # from the header
    for column in ("beta", "se", "eaf", "neg_log10_p", "n"):
        close(first[column], float(wanted[column]), rtol=2e-5 if column == "neg_log10_p" else 1e-6)
    # A filtered read gives the same rows as filtering afterwards.
    some = gwas.snp.dropna().iloc[1::3]
    for options, kept in (({"p": 0.2}, gwas.neg_log10_p >= -np.log10(0.2)), ({"snps": some}, gwas.snp.isin(some))):
        found = sample(wanted.file, **options)
        pd.testing.assert_frame_equal(found, gwas.loc[kept, found.columns].reset_index(drop=True))


def test_the_quirks_in_later_rows():
    catalog = sample("gwas_catalog_hm_GCST006090.h.tsv.gz")
    assert catalog.loc[150, ["snp", "effect_allele", "beta"]].tolist() == ["rs1995852", "A", 0.1282]
    assert catalog.loc[1, ["effect_allele", "beta"]].isna().all()
    raw, plink = pd.read_csv(shared("formats/plink2_linear.tsv"), sep="\t"), sample("plink2_linear.tsv")
    assert ((plink.effect_allele == raw.REF) & (plink.other_allele == raw.ALT)).sum() == 93
    assert sample("gwas_vcf_bmi.vcf.gz").eaf.isna().sum() == 5
    assert sample("gwas_vcf_bmi.vcf.gz").n.notna().all()
    assert sample("gwas_vcf_als.vcf").snp.nunique() == 73
    assert sample("gwas_ssf_example.tsv").chrom.eq("X").any()
    assert sample("finngen_R9_AB1_ACTINOMYCOSIS.gz").snp.str.contains(":").sum() == 1
    assert (sample("neale_round1_3062.tsv").eaf > 0.5).sum() == 31
    assert sample("eqtl_catalogue_blueprint.tsv.gz").trait.nunique() == 8
    assert sample("eqtl_catalogue_blueprint.tsv.gz", trait="ENSG00000054219").trait.nunique() == 1
    assert sample("gtex_lung_cftr.txt").snp.str.endswith("b37").sum() == 2
    assert sample("pgc_daner.txt.gz").effect_allele.str.match("[ID]").sum() == 13
    assert sample("twosamplemr_harmonised_tc_ad.csv").neg_log10_p.max() > 250
    scales = [
        sample(name).attrs["scale"]
        for name in ("pgc_daner.txt.gz", "bolt_lmm.txt.gz", "saige_v1.txt", "gwas_vcf_als.vcf", "metal.txt")
    ]
    assert scales == ["log_odds", "linear", "log_odds", "log_odds", None]
    with pytest.raises(mr.TableError, match="which allele the effect is for"):
        mr.read_gwas(shared("formats/legacy_or_ci_glioma.txt"))


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        (
            "variant minor_allele minor_AF n_complete_samples AC ytx beta se pval\n"
            "1:5:C:T C 0.1 1000 1800 3 0.2 0.1 0.0455",
            ("T", "C", 0.2, 0.9),
        ),
        ("chr pos ref alt af_EUR beta_EUR se_EUR neglog10_pval_EUR\n1 5 C T 0.3 0.2 0.1 1.342", ("T", "C", 0.2, 0.3)),
        ("gene_id variant_id ma_samples maf slope slope_se\nG chr1_5_C_T_b38 9 0.1 0.2 0.1", ("T", "C", 0.2, np.nan)),
        ("CHR SNP BP A1 F_A F_U A2 P OR\n1 rs1 5 T 0.3 0.2 C 0.05 2", ("T", "C", np.log(2), 0.2)),
        ("SNP A1 A2 freq b se p N\nrs1 t c 0.3 0.2 0.1 0.0455 100", ("T", "C", 0.2, 0.3)),
        ("SNP A1 A2 Z N FRQ\nrs1 T C 5 9975 0.5", ("T", "C", 5 / np.sqrt(5000), 0.5)),
        (
            "CHR SNP BP A1 TEST NMISS BETA STAT P\n1 rs1 5 T AGE 9 7 2 0.05\n1 rs1 5 T ADD 9 0.2 2 0.0455",
            ("T", "", 0.2, np.nan),
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:.*no p-value column")
def test_formats_without_a_sample(tmp_path, text, wanted):
    (row,) = read(tmp_path, text).fillna({"other_allele": ""}).itertuples()
    assert (row.effect_allele, row.other_allele) == wanted[:2]
    close([row.beta, row.eaf], wanted[2:])


def test_the_effect_allele_is_asked_for_and_the_answer_is_followed(tmp_path):
    text = PLAIN.replace("\tEA\tNEA\tEAF", "\tA1\tA2\tMAF")
    with pytest.raises(mr.TableError, match="effect_allele=NAME"):
        read(tmp_path, text)
    gwas = read(tmp_path, text, columns={"effect_allele": "a2"})
    assert (gwas.effect_allele + gwas.other_allele).tolist() == ["GA", "CT"]
    assert gwas.eaf.isna().all()
    assert gwas.attrs["columns"]["effect_allele"] == "A2"


def test_p_values_beyond_a_double_zeros_and_caps(tmp_path):
    rows = zip((42.8, 48, 50, 40, 2), ("1e-400", "2.5E-502", "0", "1e-300", "NA"), strict=True)
    text = "rsid,ea,oa,beta,se,p\n" + "".join(f"rs{i},A,G,{z},1,{p}\n" for i, (z, p) in enumerate(rows))
    implied = -(stats.norm.logsf([50, 40, 2]) + np.log(2)) / np.log(10)
    close(read(tmp_path, text).neg_log10_p.tolist(), [400, 502 - np.log10(2.5), *implied])
    assert len(read(tmp_path, text, p=0.05)) == 5


def test_odds_ratios_and_scales(tmp_path):
    odds = np.array([0.8, 0.9, 1.05, 1.1, 1.3, 0.95])
    frame = pd.DataFrame(
        {"snp": list("abcdef"), "ea": "A", "OR": odds, "se": 0.05, "p": 2 * stats.norm.sf(abs(np.log(odds)) / 0.05)}
    )
    close(read(tmp_path, frame.to_csv(index=False)).beta.tolist(), np.log(odds))
    with pytest.warns(UserWarning, match="holds odds ratios"):
        close(read(tmp_path, frame.rename(columns={"OR": "beta"}).to_csv(index=False)).beta.tolist(), np.log(odds))
    with pytest.raises(mr.TableError, match="standard error's scale"):
        read(tmp_path, frame.assign(se=0.5).to_csv(index=False))
    with pytest.raises(mr.TableError, match=r"column OR, row 1.* not an odds ratio"):
        read(tmp_path, frame.assign(OR=-odds).to_csv(index=False))
    converted = read(tmp_path, PLAIN, case_fraction=0.2)
    assert (converted.beta[0], converted.attrs["scale"]) == (pytest.approx(0.1 / 0.16), "log_odds")


SAVED = {
    "semicolons": PLAIN.replace("\t", ";").replace(".", ","),
    "windows": "\ufeff" + PLAIN.replace("\n", "\r\n").lower(),
    "old mac": PLAIN.replace("\n", "\r"),
    "title": "Table 1: beta and se\n\n" + PLAIN.replace("\n", "\n\t\t\t\t\t\t\t\t\n\n"),
    "aligned": PLAIN.replace("\t", "   "),
    "write.table": '"' + PLAIN.replace("\t", '" "').replace("\n", '"\n"7" "', 2)[:-1] + '"\n',
    "spreadsheet": PLAIN.replace("\tT\t", "\tTRUE\t").replace("2000", "2,000").replace("\tX", "\tchr23"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it(tmp_path, form):
    pd.testing.assert_frame_equal(read(tmp_path, SAVED[form]), read(tmp_path, PLAIN))


@settings(max_examples=15, deadline=None, derandomize=True)
@given(
    st.integers(0, 10**6),
    st.sampled_from("\t, "),
    st.sampled_from([".txt", ".gz", ".bgz", ".parquet"]),
    st.integers(60, 900),
)
def test_any_container_and_chunk_size_gives_the_same_rows(tmp_path_factory, seed, separator, suffix, chunk):
    generator, path = np.random.default_rng(seed), tmp_path_factory.mktemp("gwas") / f"gwas{suffix}"
    z = 3 * generator.normal(size=60)
    frame = pd.DataFrame(
        {"rsid": [f"rs{i}" for i in range(60)], "chr": 2, "bp": np.arange(60), "ea": "A", "beta": z / 7, "se": 1 / 7}
    )
    frame["pval"] = np.where(generator.random(60) < 0.1, np.nan, 2 * stats.norm.sf(abs(z)))
    text = frame.to_csv(sep=separator, index=False, na_rep="NA").encode()
    blocks = gzip.compress(text[:500]) + gzip.compress(text[500:])
    path.write_bytes(frame.to_parquet() if suffix == ".parquet" else text if suffix == ".txt" else blocks)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(table_file, "CHUNK", 64 * chunk if suffix == ".parquet" else chunk)
        assert mr.read_gwas(path).beta.tolist() == frame.beta.tolist()
        assert mr.read_gwas(path, p=0.01).snp.tolist() == frame.rsid[abs(z) > stats.norm.isf(0.005)].tolist()
        assert mr.read_gwas(path, snps=["rs7"], positions=[59], region="chr2:5-59").pos.tolist() == [7, 59]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "", "is empty"),
        ("a.txt", PLAIN.split("\n")[0], "no rows"),
        ("a.txt", PLAIN[:-15], "line 3: the row has"),
        ("a.gz", gzip.compress((PLAIN + PLAIN[36:] * 50_000).encode())[:-400], "cut short"),
        ("a.txt", PLAIN + "x" * 300_000, "longer than"),
        ("a.txt", PLAIN.replace("0.0027", "2.57"), "column P, row 2: '2.57' is not a p-value"),
        ("a.txt", PLAIN.replace("-0.3", "big"), "column BETA, row 2"),
        ("a.txt", PLAIN.replace("BETA", "size"), "no effect"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_file_gets_an_error_that_names_the_cause(tmp_path, name, content, message):
    with pytest.raises(mr.TableError, match=message):
        read(tmp_path, content, name)


def test_the_cache_follows_its_source_and_stays_away_from_it(tmp_path, monkeypatch):
    folder = tmp_path / "data"
    folder.mkdir()
    monkeypatch.setenv("TORCHMR_CACHE", str(tmp_path / "cache"))
    wanted, path = read(folder, PLAIN.replace("rs2", "X:2000")), folder / "gwas.txt"
    for options, rows in (
        ({}, [0, 1]),
        ({"p": 0.01}, [1]),
        ({"snps": ["X:2000"]}, [1]),
        ({"snps": ["rs1"]}, [0]),
        ({"positions": [7]}, []),
    ):
        found = mr.read_gwas(path, cache=True, **options)
        pd.testing.assert_frame_equal(found, wanted.iloc[rows].reset_index(drop=True))
        assert found.attrs == wanted.attrs
    before = path.stat()
    path.write_text(path.read_text().replace("0.2", "0.4"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert mr.read_gwas(path, cache=True).eaf[0] == 0.4
    assert (len(list((tmp_path / "cache").iterdir())), list(folder.iterdir())) == (1, [path])


def test_standard_errors_on_another_scale_are_refused_until_the_user_chooses(files, tmp_path):
    true = pd.read_csv(files.exposures[0], sep="\t")
    true.assign(se=true.se * 5).to_csv(tmp_path / "odd.csv", index=False)
    with pytest.raises(mr.TableError, match="disagrees with beta/se in most rows"):
        mr.read_gwas(tmp_path / "odd.csv")
    np.testing.assert_allclose(mr.read_gwas(tmp_path / "odd.csv", columns={"se": None}).se, true.se, rtol=1e-6)
