"""Faults and habits that show only late in a file, files in parts, and files in another genome build."""

import gzip
import tarfile
import zipfile

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from test_ordinary_files import COMMON, EXPOSURE, GENES, INPUTS, OUTCOME, PANEL, check, from_files, ivw

import torchmr as mr
from torchmr.cli import main
from torchmr.data.table import TableError


@pytest.fixture
def exposure():
    return pd.read_csv(EXPOSURE, sep="\t")


@pytest.fixture
def outcome():
    return pd.read_csv(OUTCOME, sep="\t")


def saved(table, path):
    table.to_csv(path, sep="\t", index=False)
    return path


def null_gwas(rows=66_000):
    z = np.random.default_rng(0).normal(size=rows)
    place = {"rsid": [f"rs{i}" for i in range(rows)], "chr": 1 + np.arange(rows) * 22 // rows, "pos": np.arange(rows)}
    return pd.DataFrame(place).assign(ea="A", oa="G", beta=0.01 * z, se=0.01, p=2 * stats.norm.sf(abs(z)))


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("column", ["beta", "se", "p"])
def test_a_late_chromosome_that_contradicts_its_labels_refuses_the_file(tmp_path, column, cache):
    table = null_gwas()
    wrong = {"beta": np.exp(table.beta), "se": table.se / 10, "p": table.p.to_numpy()[::-1]}[column]
    table[column] = table[column].mask(table.chr == 21, wrong)
    with pytest.raises(TableError, match=r"p disagrees.*rs6[0-2]\d\d\d"):
        mr.read_gwas(saved(table, tmp_path / "late.tsv"), snps=["rs5"], cache=cache)


def test_late_odds_ratios_are_seen_without_p_values(tmp_path):
    table = null_gwas().drop(columns="p")
    with pytest.raises(TableError, match="chromosome 22 are all near 1"):
        mr.read_gwas(saved(table.assign(beta=table.beta + (table.chr == 22)), tmp_path / "late.tsv"), p=1e-8)


def test_a_row_that_contradicts_itself_is_dropped_with_that_reason(exposure, outcome, tmp_path):
    wanted = from_files(saved(exposure.drop([0, 3]), tmp_path / "less.tsv"))
    exposure.loc[0, "beta"], outcome.loc[3, "beta"] = 0.001, 1.02
    files = {"exposure": saved(exposure, tmp_path / "x.tsv"), "outcome": saved(outcome, tmp_path / "y.tsv")}
    prepared = mr.prepare(files, PANEL)
    assert prepared.settings["dropped"] == {"p contradicts beta/se": 1, "outcome: p contradicts beta/se": 1}
    check(ivw(prepared), wanted[["estimate", "se"]])


def test_low_confidence_is_the_reason():
    assert "marked as of low confidence" in mr.read_gwas(INPUTS / "headers/neale2.tsv")["dropped"].tolist()


def test_a_programs_output_with_another_effect_allele_is_asked_about(tmp_path):
    table = pd.read_csv(INPUTS / "decode/finngen_style.tsv", sep="\t")
    assert len(mr.read_gwas(saved(table.assign(effect_allele=table.alt), tmp_path / "same.tsv"))) == 20
    with pytest.raises(TableError, match="names another effect allele"):
        mr.read_gwas(saved(table.assign(effect_allele=table.ref), tmp_path / "other.tsv"))


def test_one_study_of_a_meta_analysis_is_taken_whole(tmp_path):
    row = {"CHR": 1, "POS": 5, "REF": "A", "ALT": "G", "UKBB_beta": 0.1, "UKBB_sebeta": 0.05, "UKBB_af_alt": 0.2}
    row |= {"UKBB_pval": 0.0455, "FINNGEN_af_alt": 0.4, "all_meta_N": 2, "rsid": "rs1"}
    row |= {f"all_inv_var_meta_{name}": value for name, value in {"beta": 0.2, "sebeta": 0.04, "p": 5.7e-7}.items()}
    gwas = mr.read_gwas(saved(pd.DataFrame([row]), tmp_path / "meta.tsv"), columns={"beta": "UKBB_beta"})
    np.testing.assert_allclose(gwas[["beta", "se", "eaf", "neg_log10_p"]], [[0.1, 0.05, 0.2, 1.342]], atol=1e-3)


@pytest.mark.parametrize("cache", [False, True])
def test_any_id_of_a_list_finds_its_variant(cache):
    protein, disease = INPUTS / "decode/protein.txt", INPUTS / "decode/finngen_style.tsv"
    check(from_files(EXPOSURE, disease, cache=cache), COMMON)
    for outcome in (disease, OUTCOME):  # deCODE's allele ! stands for several, and is dropped
        assert from_files(protein, outcome, cache=cache, palindromes="forward").n_snps.tolist() == [19]
    prepared = mr.prepare({"exposure": protein, "outcome": OUTCOME}, PANEL, ld_matrix=True)
    assert "rs9000001" in prepared.ld_matrix


def test_z_scores_take_the_panels_frequencies():
    folder = INPUTS / "eqtlgen"
    with_own, borrowed = (
        from_files(folder / f"eqtlgen{end}.tsv", folder / "outcome.tsv", palindromes="forward")
        for end in ("_with_eaf", "")
    )
    assert borrowed.n_snps.tolist() == [10, 10]
    np.testing.assert_allclose(borrowed.estimate, with_own.estimate, rtol=0.03)
    with pytest.raises(ValueError, match=r"eqtlgen\.tsv has only z-scores, which need frequencies"):
        from_files(folder / "eqtlgen.tsv", folder / "outcome.tsv", panel=None)


def test_a_vcfs_samples_are_its_traits(exposure, outcome, tmp_path):
    def sample(sign):
        return (sign * outcome.beta).astype(str) + ":" + outcome.se.astype(str) + ":" + outcome.eaf.astype(str)

    columns = {"#CHROM": outcome.chr, "POS": outcome.pos, "ID": outcome.rsid, "REF": outcome.other_allele}
    columns |= {"ALT": outcome.effect_allele, "QUAL": ".", "FILTER": "PASS", "INFO": ".", "FORMAT": "ES:SE:AF"}
    path = saved(pd.DataFrame(columns | {"up": sample(1), "down": sample(-1)}), tmp_path / "two.vcf")
    for table in (from_files(outcome=path), mr.scan(EXPOSURE, path, PANEL, out=tmp_path / "scan", methods="ivw")):
        assert table.outcome.tolist() == ["up", "down"]
        check(table, [COMMON[0], [-0.31908, 0.02779]])


def in_parts(table, folder):
    folder.mkdir()
    for chrom in range(1, 23):
        if (part := table[table.chr == chrom]).empty and len(table) > 20:
            continue
        (folder / f"discovery_chr{chrom}_A1BG:P04217:v1.gz").write_bytes(
            gzip.compress(part.to_csv(index=False).encode())
        )
    (folder / "README.txt").write_text("Thank you for downloading.")
    return folder


@pytest.mark.parametrize("kind", ["", ".tar", ".tar.gz", ".zip"])
def test_a_file_for_each_chromosome(exposure, tmp_path, kind):
    path = folder = in_parts(exposure, tmp_path / "A1BG")
    if kind == ".zip":
        with zipfile.ZipFile(path := tmp_path / "A1BG.zip", "w") as archive:
            for file in folder.iterdir():
                archive.write(file, f"A1BG/{file.name}")
    elif kind:
        with tarfile.open(path := tmp_path / f"A1BG{kind}", "w:gz" if "gz" in kind else "w") as archive:
            archive.add(folder, "./A1BG")
    check(from_files(path), COMMON)
    table = mr.scan(path, OUTCOME, PANEL, out=tmp_path / "scan", methods="ivw", cache=True)
    check(table, COMMON)
    assert table.exposure.tolist() == ["A1BG"]


def test_parts_that_are_not_one_studys_chromosomes(exposure, tmp_path):
    folder = in_parts(exposure, tmp_path / "parts")
    with tarfile.open(tmp_path / "whole.tar", "w") as archive:
        archive.add(folder, "parts")
    with tarfile.open(tmp_path / "whole.tar") as archive:
        (tmp_path / "cut.tar").write_bytes((tmp_path / "whole.tar").read_bytes()[: archive.getmembers()[5].offset])
    with pytest.raises(TableError, match="cut short"):
        mr.read_gwas(tmp_path / "cut.tar")
    exposure.iloc[:1, ::-1].to_csv(folder / "discovery_chrX_A1BG:P04217:v1.gz", index=False)
    with pytest.raises(TableError, match="same header"):
        mr.read_gwas(folder)
    saved(exposure, folder / "discovery_chr1_PCSK9.tsv")
    with pytest.raises(TableError, match="not one study's chromosomes"):
        mr.read_gwas(folder)


def test_a_lost_chromosome(tmp_path):
    with pytest.raises(TableError, match="no file for chromosome 6"):
        mr.read_gwas(in_parts(null_gwas(220).query("chr != 6"), tmp_path / "parts"))


def test_joined_files_whose_columns_differ(outcome, tmp_path):
    later = outcome[10:][[*outcome.columns[:3], "other_allele", "effect_allele", *outcome.columns[5:]]]
    (tmp_path / "joined.csv").write_text(outcome[:10].to_csv(index=False) + later.to_csv(index=False))
    with pytest.raises(TableError, match="second header"):
        mr.read_gwas(tmp_path / "joined.csv", snps=["rs9000015"])


@pytest.mark.parametrize("order", ["sex", "pos"])
@pytest.mark.parametrize("rows", [30, 30_000])
def test_stacked_analyses_are_not_mixed(tmp_path, order, rows):
    women = null_gwas(rows).assign(sex="female")
    path = saved(pd.concat([women, women.assign(beta=-women.beta, sex="male")]).sort_values(order), tmp_path / "x.tsv")
    with pytest.raises(TableError, match=r"several analyses.* sex"):
        mr.read_gwas(path, p=0.01)
    assert len(mr.read_gwas(path, columns={"trait": "sex"}, trait="male")) == rows


def test_a_p_that_is_only_a_bound(exposure, tmp_path):
    check(from_files(saved(exposure.assign(p=["<.0001"] * 5 + exposure.p[5:].tolist()), tmp_path / "x.tsv")), COMMON)


def test_a_column_that_is_named_for_the_wrong_role():
    with pytest.raises(TableError, match="se is by its name no effect"):
        mr.read_gwas(OUTCOME, columns={"beta": "se"})


def test_ids_and_alleles_that_are_already_in_the_panels_build(exposure, tmp_path):
    moved, helps = other_build(exposure, tmp_path)
    ids = exposure[["chr", "pos", "other_allele", "effect_allele"]].astype(str).agg(":".join, axis=1) + ":imp:v1"
    path = saved(exposure.assign(rsid=ids, pos=pd.read_csv(moved, sep="\t").pos), tmp_path / "ppp.tsv")
    names = {"ID": ids, "REF": exposure.other_allele, "ALT": exposure.effect_allele + ",TT", "rsid": exposure.rsid}
    for option in ({"chain": helps["chain"]}, {"rsids": saved(pd.DataFrame(names), tmp_path / "map.tsv")}):
        check(from_files(path, options={"exposure": option}, palindromes="forward"), COMMON)


def test_a_changed_part_is_not_read_from_the_cache(exposure, tmp_path):
    folder = in_parts(exposure, tmp_path / "parts")
    assert len(mr.read_gwas(folder, cache=True)) == 20
    exposure.iloc[:0].to_csv(next(folder.glob("*chr2_*")), index=False)
    assert len(mr.read_gwas(folder, cache=True)) == 19


SIZE, SHIFT = 200_000_000, 40_000


def other_build(table, tmp_path):
    """Odd chromosomes are shifted, and even ones are on the other strand. Only positions name the variants."""
    turned, complement = table.chr % 2 == 0, {"A": "T", "C": "G", "G": "C", "T": "A"}
    moved = table.assign(
        pos=np.where(turned, SIZE + 1 - table.pos, table.pos + SHIFT), chr="chr" + table.chr.astype(str)
    )
    for column in ("effect_allele", "other_allele"):
        moved[column] = table[column].mask(turned, table[column].map(complement))
    moved["rsid"] = (
        moved.chr + "_" + moved.pos.astype(str) + "_" + moved.other_allele + "_" + moved.effect_allele + "_b38"
    )
    chains = [f"chain 1 chr6_alt 9000000 + 0 9000000 chr6 {SIZE} + 0 9000000 99\n9000000\n"]
    for chrom in range(1, 23):
        old, new = f"chr{chrom} {SIZE + SHIFT} +", f"chr{chrom} {SIZE}"
        if chrom % 2:
            chains.append(f"chain 1 {old} 0 {SIZE + SHIFT} {new} + 0 {SIZE} 1\n100 {SHIFT} 0\n{SIZE - 100}\n")
        else:
            chains.append(f"chain 1 {old} 0 {SIZE} {new} - 0 {SIZE} 1\n{SIZE}\n")
    (tmp_path / "over.chain.gz").write_bytes(gzip.compress("\n".join(chains).encode()))
    lookup = {"variant_id": moved.rsid, "chr": moved.chr, "variant_pos": moved.pos, "ref": moved.other_allele}
    saved(pd.DataFrame(lookup | {"alt": moved.effect_allele, "rs_id_dbSNP151": table.rsid}), tmp_path / "lookup.txt")
    return saved(moved, tmp_path / "b38.tsv"), {"chain": tmp_path / "over.chain.gz", "rsids": tmp_path / "lookup.txt"}


@pytest.mark.parametrize("option", ["chain", "rsids"])
@pytest.mark.parametrize("side", ["exposure", "outcome"])
def test_a_study_in_another_build(request, tmp_path, side, option):
    path, helps = other_build(request.getfixturevalue(side), tmp_path)
    files = {"exposure": EXPOSURE, "outcome": OUTCOME, side: path}
    with pytest.raises(ValueError, match="option chain or rsids"):
        mr.prepare(files, PANEL)
    check(ivw(mr.prepare(files, PANEL, options={side: {option: helps[option], "cache": side == "outcome"}})), COMMON)
    given = [word for name, file in files.items() for word in (f"--{name}", str(file))]
    given += ["--ld", str(PANEL), "--method", "ivw", "--read", f"{side}.{option}={helps[option]}"]
    assert main(["scan", *given, "--out", str(tmp_path / "scan")]) == 0
    check(mr.open_results(tmp_path / "scan").results(), COMMON)


def test_positions_without_one_place_are_not_lifted(tmp_path):
    (tmp_path / "c.chain").write_text(
        "chain 9 chr1 1000 + 0 300 chr1 1000 + 10 260 1\n100 50 0\n150\n\n"
        "chain 9 chr2 1000 + 0 20 chr1 1000 + 10 30 2\n20\n\n"
        "chain 9 chr3 1000 + 0 100 chr3 1000 - 0 100 3\n100\n"
    )
    rows = [
        (1, 100, "G"),
        (1, 101, "G"),
        (1, 151, "G"),
        (1, 20, "G"),
        (1, 21, "G"),
        (2, 5, "G"),
        (3, 1, "G"),
        (3, 9, "AT"),
    ]
    table = pd.DataFrame(rows, columns=["chr", "pos", "ea"]).assign(oa="A", beta=0.0, se=0.1, p=1)
    gwas = mr.read_gwas(saved(table, tmp_path / "x.tsv"), chain=tmp_path / "c.chain")
    assert gwas.pos.fillna(0).tolist() == [110, 0, 111, 0, 31, 0, 1000, 0]
    assert gwas.dropped.notna().tolist() == gwas.pos.isna().tolist()
    assert gwas.loc[6, ["snp", "effect_allele"]].tolist() == ["3:1000:T:C", "C"]


def test_a_few_variants_without_an_id_do_not_stop_a_match_by_id(exposure, tmp_path):
    moved = exposure.assign(pos=exposure.pos + SHIFT, rsid=exposure.rsid.mask(exposure.index == 19))
    with pytest.warns(UserWarning, match="not in the panel"):
        assert from_files(saved(moved, tmp_path / "b38.tsv")).n_snps.tolist() == [19]


def test_an_empty_result_names_its_cause(outcome, tmp_path, capsys):
    path = saved(outcome.assign(effect_allele="AT", other_allele="ATT"), tmp_path / "y.tsv")
    files = ["--exposure", str(EXPOSURE), "--outcome", str(path), "--ld", str(PANEL)]
    table = saved(pd.DataFrame({"bx": [0.1], "bxse": 0.01, "by": 0.1, "byse": 0.0}), tmp_path / "table.tsv")
    for command, cause in (
        (["prepare", *files], "outcome: alleles do not match"),
        (["scan", *files, "--out", str(tmp_path / "scan")], "outcome: alleles do not match"),
        (["fit", str(table)], "se_outcome is not positive"),
    ):
        assert main(command) != 0
        assert cause in capsys.readouterr().err.splitlines()[-1]


def test_a_scale_is_stated_alike_everywhere(tmp_path):
    assert mr.read_gwas(OUTCOME, scale="log_odds").attrs["scale"] == "log_odds"
    files, stated = (
        ["--exposure", str(EXPOSURE), "--outcome", str(OUTCOME), "--ld", str(PANEL)],
        "outcome.scale=log_odds",
    )
    commands = [["scan", *files], ["fit", str(INPUTS / "table-gene-column/table.csv")]]
    for place, command in enumerate(commands):
        assert main([*command, "--method", "ivw", "--read", stated, "--out", str(tmp_path / str(place))]) == 0
        assert set(mr.open_results(tmp_path / str(place)).instruments()["scale_outcome"]) == {"log_odds"}
    check(mr.open_results(tmp_path / "1").results(), GENES)


def test_arrays_get_a_tables_checks():
    once = ivw(mr.Pairs([0.1] * 10, 0.004, [0.01] * 10, 0.01, snp=["rs1"] * 10))
    check(once, [[0.1, 0.1]])
    names = ["rs1", "rs2", "rs2", ".", "."]
    assert ivw(mr.Pairs([0.1] * 5, 0.004, [[0.01] * 5, [0, 1, 2, 3, 4]], 0.01, snp=names)).n_snps.tolist() == [4, 3]
    odds = [0.1, 0.2, 0.15, 0.1], 0.01, [1.02, 1.05, 0.99, 1.03], 0.01
    with pytest.raises(ValueError, match="looks like odds ratios"):
        mr.Pairs(*odds)
    assert ivw(mr.Pairs(*odds, outcome_scale="linear")).n_snps.tolist() == [4]


@pytest.mark.parametrize("written", ["1", "01", "chr1", "1.0", "1.00E+00", "１"])
def test_a_chromosome_is_the_same_however_its_number_is_written(tmp_path, written):
    path = tmp_path / "gwas.tsv"
    path.write_text(f"snp\tchr\tpos\tea\toa\tb\tse\tp\nrs1\t{written}\t5\tA\tG\t1\t1\t0.32\n", encoding="utf-8")
    assert mr.read_gwas(path)["chrom"].tolist() == ["1"]


def test_a_chain_that_leads_away_from_the_panel_is_refused(exposure, tmp_path):
    chain = other_build(exposure, tmp_path)[1]["chain"]
    with pytest.raises(ValueError, match="must lead from the study's genome build"):
        mr.prepare({"exposure": EXPOSURE, "outcome": OUTCOME}, PANEL, options={"exposure": {"chain": chain}})
