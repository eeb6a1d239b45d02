"""Panels as PLINK writes them, and their index on disk."""

import shutil

import numpy as np
import pandas as pd
import pgenlib
import pyarrow as pa
import pytest
from bed_reader import to_bed

import torchmr as mr
from torchmr.data.table import TableError
from torchmr.gwas import panel, panel_index

# PLINK 1.9's --clump at r² 0.2 and 500 kb, on the files of `linked` with chromosome X.
PLINK_X = [
    204, 61, 79, 278, 74, 99, 33, 249, 123, 276, 5, 230, 50, 215, 283, 197, 139, 92, 235, 25, 295, 168, 222, 263,
    153, 16, 269, 108, 7, 189, 125, 194, 299, 150, 54, 68, 143, 15, 165, 132, 157, 2, 171, 116, 82, 213, 181, 24,
    118, 43, 175, 85, 241, 109, 13, 38, 297, 137, 146, 0
]  # fmt: skip


def linked(folder, chrom="X", variants=300, people=120):
    """Half are male. A few of their calls are heterozygous, as in real panels."""
    random = np.random.default_rng(1)
    latent = np.zeros((2, people, variants))
    for place in range(variants):
        latent[..., place] = 0.93 * latent[..., place - 1] + 0.37 * random.normal(size=(2, people))
    haplotypes, male = (latent > random.uniform(-0.8, 0.8, variants)).astype("int8"), np.arange(people) % 2 == 0
    counts = np.where(male[:, None] & (random.random((people, variants)) > 0.02), 2 * haplotypes[0], haplotypes.sum(0))
    gwas = pd.DataFrame({"snp": [f"rs{i}" for i in range(variants)], "chrom": chrom})
    gwas = gwas.assign(pos=5_000_000 + 1000 * gwas.index, effect_allele="A", other_allele="G", beta=0.1, se=0.01)
    names = {"sid": gwas.snp, "chromosome": gwas.chrom, "bp_position": gwas.pos, "sex": 2 - male}
    to_bed(
        folder / "p.bed", counts.astype("int8"), names | {"allele_1": gwas.effect_allele, "allele_2": gwas.other_allele}
    )
    return gwas.assign(neg_log10_p=random.uniform(8, 30, variants)), counts


def leads(gwas, prefix):
    return [int(name[2:]) for name in mr.clump(gwas, prefix, r2=0.2, kb=500)["snp"]]


def test_males_count_once_on_chromosome_x(tmp_path):
    gwas, _ = linked(tmp_path)
    assert leads(gwas, tmp_path / "p") == PLINK_X
    linked(tmp_path, "XY")
    assert leads(gwas, tmp_path / "p") != PLINK_X


def test_any_white_space_separates_plinks_columns(tmp_path):
    gwas, _ = linked(tmp_path, "1")
    wanted = leads(gwas, tmp_path / "p")
    for file in (tmp_path / "p.fam", tmp_path / "p.bim"):
        rows = [line.split() for line in file.read_text().splitlines()]
        file.write_text("".join(f" {row[0]}\t{row[1]}  {' '.join(row[2:])}\r\n" for row in rows))
    assert leads(gwas, tmp_path / "p") == wanted


def test_a_pgen_with_several_alleles_and_a_packed_pvar(tmp_path):
    gwas, counts = linked(tmp_path, "1")
    wanted, second = leads(gwas, tmp_path / "p"), gwas.index % 7 == 3
    with pgenlib.PgenWriter(bytes(tmp_path / "q.pgen"), len(counts), len(gwas), False, allele_ct_limit=3) as writer:
        for own, is_second in zip(counts.T, second, strict=True):
            codes = np.stack([own == 2, own > 0], 1).ravel().astype(np.int32)
            writer.append_alleles(codes * (1 + bool(is_second)), False, 2 + bool(is_second))
    text = "##fileformat=PVARv1.0\n#CHROM\tPOS\tID\tREF\tALT\tINFO\n"
    text += "".join(
        f"1\t{row.pos}\t{row.snp}\tG\t{'T,A' if second[row.Index] else 'A'}\ta b\n" for row in gwas.itertuples()
    )
    with pa.output_stream(tmp_path / "q.pvar.zst") as stream:
        stream.write(text.encode())
    (tmp_path / "q.psam").write_text("#IID\tSEX\n" + "".join(f"p{i}\tNA\n" for i in range(len(counts))))
    assert leads(gwas, tmp_path / "q") == wanted
    assert any(second[wanted])


def test_a_large_panel_is_indexed_once_and_again_when_it_changes(tmp_path, monkeypatch):
    gwas, _ = linked(tmp_path, "1")
    wanted, written, write = leads(gwas, tmp_path / "p"), [], panel_index._write
    monkeypatch.setenv("TORCHMR_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(panel_index, "KEPT_FROM", 0)
    monkeypatch.setattr(panel_index.table_file, "CHUNK", 1000)
    monkeypatch.setattr(panel_index, "_write", lambda *arguments: written.append(write(*arguments)))
    for _ in range(2):
        panel._opened.cache_clear()
        assert leads(gwas, tmp_path / "p") == wanted
    assert len(written) == 1
    (tmp_path / "p.bim").write_text((tmp_path / "p.bim").read_text().replace("rs", "rs77;rs9"))
    assert leads(gwas.assign(snp="rs9" + gwas.snp.str[2:], pos=None), tmp_path / "p") == [int(f"9{i}") for i in wanted]
    assert (len(written), len(list((tmp_path / "cache").iterdir()))) == (2, 1)

    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").touch()  # so that it cannot be written
    linked(tmp_path, "1")
    assert leads(gwas, tmp_path / "p") == wanted


def test_genotypes_that_are_cut_short(tmp_path):
    gwas, _ = linked(tmp_path, "1")
    (tmp_path / "p.bed").write_bytes((tmp_path / "p.bed").read_bytes()[:-30])
    with pytest.raises(TableError, match="cut short"):
        leads(gwas, tmp_path / "p")


def test_a_lone_palindrome_is_judged_by_its_whole_file(tmp_path):
    gwas, counts = linked(tmp_path, "1")
    lone = int(counts.mean(0).argmin())
    bim = (tmp_path / "p.bim").read_text().splitlines()
    bim[lone] = bim[lone][:-1] + "T"
    (tmp_path / "p.bim").write_text("\n".join(bim))
    gwas = gwas.drop(columns="neg_log10_p").assign(eaf=counts.mean(0) / 2, p=np.where(gwas.index == lone, 1.5e-23, 1))
    gwas = gwas.assign(beta=0.1 * (gwas.index == lone), other_allele=np.where(gwas.index == lone, "T", "G"))
    gwas.to_csv(tmp_path / "x.csv")
    gwas.to_csv(tmp_path / "y.csv", index=False)
    files = {"exposure": tmp_path / "x.csv", "outcome": tmp_path / "y.csv"}
    assert mr.fit(mr.prepare(files, tmp_path / "p"), "ivw").estimate[0] == pytest.approx(1)
    gwas.assign(eaf=1 - gwas.eaf).to_csv(tmp_path / "y.csv")
    with pytest.warns(UserWarning, match="inverted"):
        assert mr.fit(mr.prepare(files, tmp_path / "p"), "ivw").status[0] == "too_few_variants"


def test_a_case_control_phenotypes_zero_is_missing(tmp_path):
    linked(tmp_path, "1", variants=5)
    fam = [line.split() for line in (tmp_path / "p.fam").read_text().splitlines()]
    (tmp_path / "p.fam").write_text("".join(f"{row[0]}\t{row[1]} {' '.join(row[2:])}\n" for row in fam))
    table = pd.DataFrame({"IID": [row[1] for row in fam], "x": np.arange(120.0), "y": np.arange(120) % 3})
    with pytest.warns(UserWarning, match="case-control coding"):
        assert mr.Cohort.from_plink(tmp_path / "p", table, "x", "y").n_people == 80
    assert mr.Cohort.from_plink(tmp_path / "p", table, "x", "y", missing=None).n_people == 120
