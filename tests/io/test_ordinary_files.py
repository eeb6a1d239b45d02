"""Files as studies publish them, in tests/inputs. All are made up, and IVW on the common 20 variants is 0.31908."""

import lzma
import struct
import warnings
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from bed_reader import to_bed
from scipy import stats

import torchmr as mr
from torchmr.cli import main

INPUTS = Path(__file__).parents[1] / "inputs"
EXPOSURE, OUTCOME, PANEL = (INPUTS / "common" / name for name in ("exposure.tsv", "outcome.tsv", "panel"))
COMMON, GENES = [[0.31908, 0.02779]], [[0.51057, 0.04199], [-0.47815, 0.03707]]
TWO = ["GENEA"] * 10 + ["GENEB"] * 10
pytestmark = pytest.mark.filterwarnings("ignore:.*no p-value column")


def ivw(data, **options):
    return mr.fit(data, "ivw", **options)


def from_files(exposure=EXPOSURE, outcome=OUTCOME, panel=PANEL, **options):
    return ivw(mr.prepare({"exposure": exposure, "outcome": outcome}, panel, **options))


def check(table, wanted):
    np.testing.assert_allclose(table[["estimate", "se"]], wanted, atol=3e-5)


def header(name, **options):
    return mr.read_gwas(INPUTS / "headers" / name, **options)


@pytest.fixture
def genes():
    return pd.read_csv(INPUTS / "table-gene-column/table.csv")


@pytest.mark.parametrize("name", ["target_gene", "Gene", "Gene Symbol", "PROTEIN", "probeID", "SeqId", "tissue"])
def test_a_column_of_traits_divides_a_table(genes, name):
    table = ivw(genes.rename(columns={"target_gene": name}).sample(frac=1, random_state=1).sort_values(name))
    check(table, GENES)
    assert table.exposure.tolist() == ["GENEA", "GENEB"]


def test_named_traits_and_twosamplemrs_placeholder_are_divided_too(genes):
    check(mr.fit(INPUTS / "table-gene-column/named_traits.csv", "mv_ivw"), GENES)
    placeholder = genes.rename(columns={"target_gene": "gene.exposure"}).assign(exposure="exposure")
    check(ivw(placeholder.assign(**{"id.exposure": "x1"})), GENES)


def test_tissues_divide_a_named_exposure_and_diseases_the_outcome(genes):
    table = ivw(genes.rename(columns={"target_gene": "Tissue"}).assign(exposure="IL6"))
    assert table.exposure.tolist() == ["IL6, GENEA", "IL6, GENEB"]
    one = genes[genes.target_gene == "GENEA"].drop(columns=["target_gene", "outcome"])
    table = ivw(pd.concat([one.assign(trait="gout"), one.assign(trait="rash", beta_outcome=-one.beta_outcome)]))
    assert table.outcome.tolist() == ["gout", "rash"]
    check(table, [GENES[0], [-GENES[0][0], GENES[0][1]]])


def test_a_column_that_may_be_traits_is_asked_about(genes, tmp_path):
    with pytest.raises(mr.TableError, match="--column exposure=batch"):
        ivw(unknown := genes.rename(columns={"target_gene": "batch"}))
    check(ivw(unknown, columns={"exposure": "batch"}), GENES)
    assert ivw(unknown, columns={"exposure": None}).n_snps.tolist() == [20]
    unknown.to_csv(tmp_path / "t.csv", index=False)
    assert main(["fit", str(tmp_path / "t.csv"), "--column", "exposure=batch", "--out", str(tmp_path / "o")]) == 0
    check(mr.open_results(tmp_path / "o").results().query("method == 'ivw'"), GENES)
    each_its_own = genes.drop(columns="target_gene").assign(Gene=[f"G{number}" for number in range(20)])
    with pytest.raises(mr.TableError, match="may name different traits"):
        ivw(each_its_own)
    for annotated in (each_its_own.rename(columns={"Gene": "Nearest gene"}), each_its_own.assign(exposure="BMI")):
        assert ivw(annotated.assign(EA=["A", "G"] * 10)).n_snps.tolist() == [20]


def test_the_genes_of_a_qtl_file_are_its_traits(tmp_path):
    path, outcome = INPUTS / "eqtlgen/eqtlgen_with_eaf.tsv", INPUTS / "eqtlgen/outcome.tsv"
    assert (from_files(path, outcome).estimate > 0).tolist() == [True, False]
    table = pd.read_csv(EXPOSURE, sep="\t")
    for name in ("Gene", "Protein"):
        table.assign(**{name: ["GENEA"] * 10 + ["GENEB"] * 10}).to_csv(tmp_path / "qtl.csv", index=False)
        check(from_files(tmp_path / "qtl.csv", outcome), GENES)
    table.assign(Gene=[f"G{number}" for number in range(20)]).to_csv(tmp_path / "each.csv", index=False)
    with pytest.raises(mr.TableError, match="--column trait=Gene"):
        from_files(tmp_path / "each.csv")
    check(from_files(tmp_path / "each.csv", options={"exposure": {"columns": {"trait": None}}}), COMMON)


def as_gwas(tmp_path, **columns):
    pd.read_csv(EXPOSURE, sep="\t").assign(**columns).to_csv(tmp_path / "qtl.csv", index=False)
    return from_files(tmp_path / "qtl.csv", INPUTS / "eqtlgen/outcome.tsv")


@pytest.mark.parametrize(
    ("columns", "answers"),
    [
        ({"Tissue": "Liver", "Gene": TWO}, 2),
        ({"Phenotype": "eQTL", "Gene": TWO}, 2),
        ({"Tissue": ["Liver", "Skin"] * 10, "Gene": TWO}, 4),
        ({"Biomarker": TWO}, 2),
        ({"Exposure name": TWO}, 2),
        ({"entrez_gene_id": [7297] * 10 + [3570] * 10}, 2),
        ({"Protein": TWO, "Gene": ["X", "Y"] * 10}, 2),
        ({"Other associated traits": TWO, "Type": TWO, "A1/A2": ["A/G", "C/T"] * 10}, 1),
        ({"Lipid": TWO}, None),
        ({"Gene": ["A", *[None] * 9, "B", *[None] * 9]}, None),
    ],
)
def test_tables_and_gwas_files_tell_traits_apart_alike(genes, tmp_path, columns, answers):
    for read in (
        lambda: ivw(genes.drop(columns="target_gene").assign(**columns)),
        lambda: as_gwas(tmp_path, **columns),
    ):
        if answers is None:
            with pytest.raises(mr.TableError, match="may name different traits"):
                read()
        elif answers == 2:
            check(read(), GENES)
        else:
            assert len(read()) == answers


def test_a_harmonised_table_keeps_its_ids_and_exclusions_as_a_gwas(tmp_path):
    table = pd.read_csv(INPUTS / "harmonised-as-outcome/dat.csv")
    table = table.assign(**{"id.exposure": TWO, "mr_keep": table.index % 5 > 0})
    table.to_csv(path := tmp_path / "dat.csv", index=False)
    check(from_files(path, path, None, palindromes="forward"), ivw(table)[["estimate", "se"]])


@pytest.mark.parametrize("rows", [3, 20])
def test_odds_ratios_of_risk_alleles(tmp_path, rows):
    odds = np.linspace(1.16, 1.57, rows)
    gwas = pd.DataFrame({"snp": [f"rs{n}" for n in range(rows)], "ea": "A", "beta": odds, "se": 0.02})
    gwas.assign(p=2 * stats.norm.sf(np.log(odds) / 0.02)).to_csv(tmp_path / "odds.csv")
    with pytest.warns(UserWarning, match="holds odds ratios"):
        np.testing.assert_allclose(mr.read_gwas(tmp_path / "odds.csv").beta, np.log(odds))
    with pytest.raises(mr.TableError, match="like an odds ratio"):
        mr.read_gwas(tmp_path / "odds.csv", columns={"se": None})
    table = pd.DataFrame({"OR": odds, "se_exposure": 0.02, "beta_outcome": 0.1, "se_outcome": 0.02})
    with pytest.raises(mr.TableError, match="logarithms"):
        ivw(table, columns={"beta_exposure": "OR"})
    with pytest.raises(mr.TableError, match="logarithms"):
        ivw(table.rename(columns={"OR": "beta_exposure"}))


def test_pan_ukb_without_europeans(tmp_path):
    pd.read_csv(INPUTS / "headers/pan.tsv", sep="\t").filter(regex="^(?!.*EUR)").to_csv(tmp_path / "pan.csv")
    row = mr.read_gwas(tmp_path / "pan.csv", columns={"beta": "beta_AFR"}).iloc[0]
    assert (row.effect_allele, row.beta, row.eaf, row.neg_log10_p) == ("C", 0.01, 0.8, 0.5)


def test_a_gene_that_annotates_a_whole_gwas_does_not_divide_it(files, tmp_path):
    table = pd.read_csv(files.exposures[0], sep="\t")
    table.assign(Gene="G" + (table.index // 9).astype(str)).to_csv(tmp_path / "annotated.csv", index=False)
    assert "trait" not in mr.read_gwas(tmp_path / "annotated.csv")
    both = [table.assign(Gene="A"), table.assign(Gene="B", beta=-table.beta)]
    pd.concat(both).sort_index().to_csv(tmp_path / "windows.csv", index=False)
    assert set(mr.read_gwas(tmp_path / "windows.csv").trait) == {"A", "B"}


def test_the_long_table_pivots_for_multivariable_methods(tmp_path):
    path, wanted = INPUTS / "mvmr-long/long.csv", [[0.51011, 0.05423], [-0.08438, 0.05616]]
    check(mr.fit(path, "mv_ivw"), wanted)
    check(mr.scan(instruments=path, methods="mv_ivw", out=tmp_path), wanted)
    table = pd.read_csv(path)
    table.loc[25:30, ["beta.exposure", "beta.outcome"]] *= -1
    check(mr.fit(table, "mv_ivw"), wanted)
    with pytest.raises(mr.TableError, match="no effect on FatB for 10 of its 20"):
        mr.fit(table[:30], "mv_ivw")


def test_odds_ratios_are_not_taken_for_betas(tmp_path):
    table = pd.read_csv(INPUTS / "table-odds-ratio/table.csv")
    for given in (table, table.drop(columns="pval.outcome"), table[:1]):
        with pytest.raises(mr.TableError, match="look like odds ratios"):
            ivw(given)
    check(from_files(outcome=INPUTS / "regenie-htp/outcome.regenie"), COMMON)
    gwas = pd.read_csv(OUTCOME, sep="\t")
    gwas.assign(beta=np.exp(gwas.beta)).drop(columns="p").to_csv(tmp_path / "odds.csv", index=False)
    with pytest.raises(mr.TableError, match="odds_ratio=beta"):
        from_files(outcome=tmp_path / "odds.csv")


def test_large_effects_are_not_taken_for_odds_ratios():
    effects = {"beta_exposure": [0.9, 1.1, 1.0, 0.95, 1.2], "se_exposure": 0.03, "pval_exposure": 1e-200}
    assert ivw(pd.DataFrame(effects | {"beta_outcome": 0.1, "se_outcome": 0.02})).status[0] == "ok"


@pytest.mark.parametrize("name", ["snp", "variant_id", "MarkerName", "rs_id"])
def test_a_repeated_variant_counts_once_under_any_heading(name):
    numbers = {"beta_exposure": 0.1, "se_exposure": 0.004, "beta_outcome": 0.01, "se_outcome": 0.01}
    assert ivw(pd.DataFrame({name: ["rs1"] * 10} | numbers)).n_snps[0] == 1


def test_other_names_for_a_tables_columns():
    check(ivw(INPUTS / "other-column-names/bx_by.csv"), COMMON)
    check(ivw(INPUTS / "identical-repeated-column/table.csv"), COMMON)
    wanted = [[0.51011, 0.05423], [-0.08438, 0.05616]]
    check(mr.fit(INPUTS / "other-column-names/suffix_mv.csv", "mv_ivw"), wanted)
    names = {"A": "gX1", "B": "gX2", "heart": "gY"}
    columns = {f"beta_{key}": own for key, own in names.items()} | {f"se_{k}": f"se{v}" for k, v in names.items()}
    check(mr.fit(INPUTS / "other-column-names/wide_mv.csv", "mv_ivw", columns=columns), wanted)


@pytest.mark.parametrize(
    ("side", "file"),
    [
        ("outcome", "harmonised-as-outcome/dat.csv"),
        ("exposure", "harmonised-as-outcome/dat.csv"),
        ("outcome", "hm-beta-empty/outcome.h.tsv"),
        ("exposure", "glgc/glgc2013.txt"),
        ("exposure", "glgc/glgc2021.txt"),
        ("outcome", "glgc/cardiogram.txt"),
    ],
)
def test_other_layouts_give_the_common_answer(side, file):
    check(from_files(**{side: INPUTS / file}, palindromes="forward"), COMMON)


def test_a_row_of_totals_does_not_cost_a_file_its_frequencies(tmp_path):
    table = pd.read_csv(OUTCOME, sep="\t")
    pd.concat([table, pd.DataFrame({"rsid": ["Total"], "eaf": table.eaf.sum()})]).to_csv(tmp_path / "t.csv")
    check(from_files(outcome=tmp_path / "t.csv"), COMMON)


def test_a_header_with_spaces_above_rows_with_tabs():
    columns = {"effect_allele": "A1", "beta": "EFFECT_A1", "eaf": "FREQ_A1"}
    check(
        from_files(outcome=INPUTS / "mixed-separators/outcome.txt", options={"outcome": {"columns": columns}}), COMMON
    )


def test_each_vcf_sample_has_its_own_header_line():
    assert [header("two.vcf", trait=name).n[0] for name in ("bmi", "ldl")] == [400_000, 100_000]
    newer = header("v12.vcf")
    assert (newer.n[0], newer.snp[0], newer.attrs["scale"]) == (462_933, "rs1", "log_odds")
    assert header("ukbb.vcf").attrs["scale"] == "linear"
    assert header("ukbb.vcf", case_fraction=0.5).beta[0] == pytest.approx(4 * 0.0013)


def test_what_a_header_says_and_does_not():
    assert header("finngen_BMI_IRN.tsv").attrs["scale"] is None
    assert (header("ssf25.tsv").chrom[0], header("giant18.txt").eaf[0]) == ("MT", 0.1)
    assert header("ssfhr.tsv").beta[0] == pytest.approx(0.02, abs=1e-5)
    with pytest.raises(mr.TableError, match="which allele"):
        header("munge_z.tsv")
    african = header("pan.tsv", columns={"beta": "beta_AFR"}).iloc[0]
    assert (african.beta, african.eaf, african.neg_log10_p) == (0.01, 0.8, 0.5)
    assert np.isnan([header("pan.tsv").beta[0], header("neale2.tsv").beta[0]]).all()


@pytest.mark.parametrize("file", ["small.vcf", "late.vcf.gz"])
def test_a_p_of_zero_that_was_stored_as_one(file):
    table = from_files(INPUTS / "p-zero-stored-as-one" / file, INPUTS / "p-zero-stored-as-one/outcome.tsv")
    check(table, [[0.30670, 0.01719]])


def test_effects_rounded_to_nothing_are_not_silently_lost():
    with pytest.raises(mr.TableError, match="rounded"):
        from_files(outcome=INPUTS / "rounded-or/or_p.tsv")


def test_cells_as_journals_print_them(tmp_path):
    rows = ["rs1,A,G,–0.11,0.01,3.8 × 10−28", "rs2,A,G,0.5,0.01,<1e-300", "rs3,A,G,0.02,0.01,-9"]
    (tmp_path / "t.csv").write_text("\n".join(["snp,ea,oa,beta,se,p", *rows]), encoding="utf-8")
    gwas = mr.read_gwas(tmp_path / "t.csv")
    np.testing.assert_allclose([gwas.beta[0], *gwas.neg_log10_p], [-0.11, 27.42, 544.66, 1.342], atol=0.01)


def bgzf_block(data):
    packer = zlib.compressobj(6, 8, -15)
    packed = packer.compress(data) + packer.flush()
    start = b"\x1f\x8b\x08\x04\0\0\0\0\0\xff\x06\0BC\x02\0" + struct.pack("<H", len(packed) + 25)
    return start + packed + struct.pack("<II", zlib.crc32(data), len(data))


def packed(table, path):
    text = table.to_csv(sep="\t", index=False).encode()
    if path.suffix == ".xlsx":
        table.to_excel(path, index=False, startrow=2, engine="xlsxwriter")
    elif path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("folder/table.txt", text)
    elif path.suffix == ".joined":
        path.write_text("".join(part.to_csv(index=False) for part in (table[:7], table[7:])))
    else:
        path.write_bytes(lzma.compress(text) if path.suffix == ".xz" else bgzf_block(text) + bgzf_block(b""))
    return path


@pytest.mark.parametrize("suffix", ["xlsx", "zip", "xz", "bgz", "joined"])
def test_every_container_reads_back_the_same(genes, tmp_path, suffix):
    path = packed(pd.read_csv(OUTCOME, sep="\t"), tmp_path / f"outcome.{suffix}")
    pd.testing.assert_frame_equal(mr.read_gwas(path), mr.read_gwas(OUTCOME))
    check(ivw(packed(genes, tmp_path / f"table.{suffix}")), GENES)


@pytest.mark.parametrize("suffix", ["xlsx", "zip", "xz", "bgz"])
def test_a_container_that_is_cut_short_is_refused(tmp_path, suffix):
    path = packed(pd.read_csv(OUTCOME, sep="\t"), tmp_path / f"outcome.{suffix}")
    path.write_bytes(path.read_bytes()[:-28])
    with pytest.raises(mr.TableError, match=r"cut short|cannot be read"):
        mr.read_gwas(path)


@pytest.mark.parametrize("carriers", [0, 2, 8])
def test_variants_that_the_panel_cannot_measure_are_not_independent(tmp_path, carriers):
    ids, places = [f"rs{number}" for number in range(20)], 10**6 + 500 * np.arange(20)
    genotypes = np.zeros((500, 20), "int8")
    genotypes[:carriers] = 1
    about = {
        "sid": ids,
        "chromosome": ["1"] * 20,
        "bp_position": places,
        "allele_1": ["A"] * 20,
        "allele_2": ["G"] * 20,
    }
    to_bed(tmp_path / "panel.bed", genotypes, about)
    gwas = pd.DataFrame({"snp": ids, "chrom": "1", "pos": places, "effect_allele": "A", "other_allele": "G"})
    gwas = gwas.assign(beta=0.8, se=0.07, neg_log10_p=29.5)
    assert len(mr.clump(gwas, tmp_path / "panel", missing="distance")) == 1
    if carriers < 5:
        with pytest.raises(ValueError, match="5 copies of each allele"):
            mr.clump(gwas, tmp_path / "panel")


def test_a_folder_of_populations_is_not_a_panel(tmp_path):
    for name in ("EUR", "AFR"):
        for suffix in (".bed", ".bim", ".fam"):
            (tmp_path / name).with_suffix(suffix).write_bytes(PANEL.with_suffix(suffix).read_bytes())
    with pytest.raises(mr.TableError, match="AFR, EUR"):
        from_files(panel=tmp_path)


def test_a_chromosome_that_the_panel_lacks():
    studies = INPUTS / "chromosome-x/protein.tsv", INPUTS / "chromosome-x/outcome.tsv"
    with pytest.raises(ValueError, match="no chromosome X"):
        from_files(*studies)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        check(from_files(*studies, missing="distance"), [[0.36364, 0.09091]])
