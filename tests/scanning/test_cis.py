"""Scans of genes, each in its own window."""

import pandas as pd
import pytest
from helpers import close
from scipy import stats

import torchmr as mr
from torchmr.cli import main
from torchmr.gwas.cis import Genes
from torchmr.gwas.excluding import Excluded, exclusions

SCALES = {"exposure": {"scale": "linear"}, "outcome": {"scale": "linear"}}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return mr.simulate.cis(tmp_path_factory.mktemp("cis"), 21, 2, variants=60)


def scan(made, out, exposure=None, outcomes=None, **options):
    options = {"genes": made.genes, "methods": "ivw", "options": SCALES} | options
    return mr.scan(exposure or made.exposure, outcomes or made.outcomes, made.panel, out=out, **options)


@pytest.fixture(scope="module")
def results(made):
    scan(made, made.genes.parent / "results", follow_up=["coloc", "smr"])
    return mr.open_results(made.genes.parent / "results")


def saved(table, path):
    table.to_csv(path, sep="\t", index=False)
    return path


def test_causal_genes_colocalise_and_linked_hits_do_not(made, results):
    pairs = results.results().groupby(["exposure", "outcome"]).first().reset_index().merge(made.truth)
    causal, linked = pairs.query("kind == 'causal' and abs(z_outcome) > 6"), pairs.query("kind == 'linked'")
    assert (causal.verdict == "colocalised").all()
    assert (abs(causal.estimate - causal.effect) < 3.5 * causal.se).all()
    assert (linked.pvalue_bh < 0.05).mean() > 0.5 > 0 == (linked.verdict == "colocalised").sum()


def test_one_gene_by_prepare_and_fit_is_the_scans(made, results, tmp_path):
    options = SCALES | {"exposure": {"scale": "linear", "trait": "GENE1"}}
    studies, methods = {"exposure": made.exposure, "outcome": made.outcomes[0]}, ["ivw", "coloc", "smr"]
    mr.prepare(studies, made.panel, genes=made.genes, options=options, methods=methods).save(tmp_path / "one.csv")
    columns = ["estimate", "se", "pp_h4", "heidi_pvalue", "n_snps"]
    wanted = results.results("GENE1", "disease_1")[columns].to_numpy()
    close(mr.fit(tmp_path / "one.csv", methods)[columns].to_numpy(), wanted, rtol=1e-6)
    assert main(["fit", f"{tmp_path}/one.csv", "--method", ",".join(methods), "--out", f"{tmp_path}/out"]) == 0
    ax = mr.plot.region(mr.open_results(tmp_path / "out"))
    assert "r² 0.8 to 1" in ax.get_legend_handles_labels()[1]


def test_the_report_lists_the_hits_apart(made, results, tmp_path):
    page = mr.write_report(results, tmp_path / "report.html").read_text()
    shared, rest = page.split("<h2>All pairs")[0].split("Hits that do not colocalise")
    kinds = made.truth.set_index(["exposure", "outcome"]).kind
    assert kinds["GENE1", "disease_1"] == "causal" != kinds["GENE2", "disease_1"]
    assert ("GENE1<" in shared, "GENE2<" in shared, "GENE2<" in rest) == (True, False, True)
    assert sum(len(line.get_xdata()) for line in mr.plot.manhattan(results).lines) == 42


def test_a_gene_without_an_instrument_keeps_its_row_and_its_reason(made, tmp_path):
    qtl = pd.read_csv(made.exposure, sep="\t").replace({"gene_id": {"GENE2": "NEW"}})
    # Another gene's strong variants, far from this one, are no instruments for it.
    far = qtl[qtl.gene_id == "GENE5"].assign(gene_id="GENE3")
    qtl = pd.concat([qtl[qtl.gene_id != "GENE3"], far])
    table = scan(
        made, tmp_path / "out", saved(qtl, tmp_path / "qtl.tsv"), exclude="4:1-90,000,000", methods=["ivw", "coloc"]
    )
    rows = table.query("outcome == 'disease_1'").groupby("exposure").agg({"reason": "first", "status": set})
    assert "NEW is not in the gene file" in rows.reason["NEW"]
    assert "no variant with a p up to 5e-08 in 3:" in rows.reason["GENE3"]
    assert "but for those excluded" in rows.reason["GENE4"]
    assert rows.status.map(str).value_counts().to_dict() == {"{'ok'}": 18, "{'too_few_variants'}": 3}


def test_tissues_stay_apart_and_files_are_placed_by_their_names(made, results, tmp_path):
    qtl = pd.read_csv(made.exposure, sep="\t").query("gene_id == 'GENE1'")
    both = pd.concat([qtl.assign(tissue="liver"), qtl.assign(tissue="lung", beta=2 * qtl.beta, se=2 * qtl.se)])
    own = saved(qtl.drop(columns="gene_id"), tmp_path / "GENE1_Q8NBP7_OID20235_v1.tsv")
    table = scan(made, tmp_path / "out", [saved(both, tmp_path / "qtl.tsv"), own], made.outcomes[:1], follow_up="coloc")
    wanted = results.results("GENE1", "disease_1")
    close(table.query("method == 'ivw'").estimate.to_numpy() * [1, 2, 1], wanted.estimate[0])
    close(table.query("method == 'coloc'").pp_h4.to_numpy(), wanted.pp_h4[1])


def test_a_qtl_file_places_its_own_genes_and_takes_the_panels_frequencies(made, results, tmp_path):
    qtl = pd.read_csv(made.exposure, sep="\t")
    names = {"snp": "SNP", "chrom": "SNPChr", "pos": "SNPPos", "effect_allele": "AssessedAllele", "gene_id": "Gene"}
    names |= {"other_allele": "OtherAllele", "n": "NrSamples"}
    table = qtl[list(names)].rename(columns=names).assign(Zscore=qtl.beta / qtl.se, Pvalue=10**-qtl.neg_log10_p)
    table = table.assign(GeneChr=qtl.chrom, GenePos=qtl.groupby("gene_id").pos.transform("median").astype(int))
    file = saved(table, tmp_path / "eqtlgen.txt")
    found = scan(made, tmp_path / "out", file, genes=file, follow_up="coloc").query("method == 'coloc'")
    close(found.pp_h4.to_numpy(), results.results().query("method == 'coloc'").pp_h4.to_numpy(), atol=0.02)


def test_genes_of_another_build_are_refused(made, tmp_path):
    genes = pd.read_csv(made.genes, sep="\t", names=["chrom", "start", "end", "gene"])
    moved = saved(genes.assign(start=genes.start + 400_000, end=genes.end + 400_000), tmp_path / "genes.tsv")
    with pytest.warns(UserWarning, match="input_error"):
        table = scan(made, tmp_path / "out", genes=moved)
    assert table.reason.str.contains("another genome build").all()


def test_how_a_name_finds_its_gene(tmp_path):
    rows = [("chr1", 1000, "ENSG01.5", "HLA-A"), ("chrX", 50, "ENSG02", "PAR"), ("chrY", 9, "ENSG02_PAR_Y", "PAR")]
    rows += [("chr2", 10, "ENSG03", "TWICE"), ("chr3", 10, "ENSG04", "TWICE")]
    lines = [f'{c}\t.\tgene\t{p}\t{p + 5}\t.\t+\t.\tgene_id "{i}"; gene_name "{n}";\n' for c, p, i, n in rows]
    (tmp_path / "genes.gtf").write_text("".join(lines))
    genes = Genes(tmp_path / "genes.gtf", 0.1)
    for name in ("hla-a", "ENSG01", "ENSG01.7, Liver", "123_4_HLA-A_antigen"):
        assert genes.around(genes.body(name)) == ("1", 900, 1105)
    assert genes.body("PAR")[0] == "X"
    for name, message in {"TWICE": "several places", "PAR_HLA-A": "several genes", "HLA": "not in the"}.items():
        with pytest.raises(LookupError, match=message):
            genes.body(name)


def test_what_can_be_excluded(tmp_path):
    variants = pd.DataFrame({"snp": [f"rs{i}" for i in range(5)], "chrom": [*"66123"], "pos": [3e7, 4e7, 5, 6, 7]})
    variants = variants.astype({"pos": "Int64"})
    (tmp_path / "list.txt").write_text("SNP\nRS2\n\nchr2_6_A_G_b38\n")
    (tmp_path / "spans.bed").write_text("chr3\t6\t7\nchr2\t6\t9\n")
    for given, wanted in (("mhc", [0]), (tmp_path / "list.txt", [2, 3]), ([tmp_path / "spans.bed", "rs1"], [1, 4])):
        assert Excluded(exclusions(given)).covers(variants).nonzero()[0].tolist() == wanted
    with pytest.raises(ValueError, match="Cannot exclude"):
        exclusions("APOE")


@pytest.mark.parametrize("lacking", ["exposure", "outcome"])
def test_a_region_without_a_traits_lead_has_no_verdict(made, tmp_path, lacking):
    """Each study lacks the variant at which the other's signal is."""
    qtl = pd.read_csv(made.exposure, sep="\t").query("gene_id == 'GENE1'").drop(columns="gene_id")
    tables = {"exposure": qtl, "outcome": pd.read_csv(made.outcomes[0], sep="\t")}
    other, variant = tables["outcome" if lacking == "exposure" else "exposure"], qtl.snp[5]
    other.loc[other.snp == variant, ["beta", "neg_log10_p"]] = 37 * other.se[5], 298.94
    tables[lacking] = tables[lacking][tables[lacking].snp != variant]
    files = [
        saved(table, tmp_path / f"{name}.tsv") for name, table in zip(("GENE1", "y"), tables.values(), strict=True)
    ]
    methods = ["coloc", "coloc_susie"]
    prepared = mr.prepare(
        dict(zip(SCALES, files, strict=True)), made.panel, region="1:1-90000000", methods=methods, options=SCALES
    )
    for table in (scan(made, tmp_path / "out", files[0], files[1:], methods=methods), mr.fit(prepared, methods)):
        assert table[["status", "verdict"]].to_numpy().tolist() == [["lead_missing", "undecided"]] * 2


def test_a_variant_under_two_ids_counts_once(made, results, tmp_path):
    qtl = pd.read_csv(made.exposure, sep="\t").query("gene_id == 'GENE1'")
    qtl = pd.concat([qtl.nlargest(1, "neg_log10_p").assign(snp="rs999999"), qtl])
    table = scan(made, tmp_path / "out", saved(qtl, tmp_path / "GENE1.tsv"), follow_up=["coloc", "smr"])
    columns = ["estimate", "pp_h4", "heidi_pvalue", "n_snps"]
    close(table[columns][:3].to_numpy(), results.results("GENE1", "disease_1")[columns].to_numpy())


@pytest.mark.parametrize("why", ["excluded by its rsID", "palindromic"])
def test_the_next_best_variant_takes_a_leads_place(made, tmp_path, why):
    qtl = pd.read_csv(made.exposure, sep="\t").query("gene_id == 'GENE1'").drop(columns="gene_id")
    lead, second = qtl.neg_log10_p.nlargest(2).index
    if why == "palindromic":
        qtl.loc[lead, ["effect_allele", "other_allele", "eaf"]] = "A", "T", 0.5
    file, exclude = saved(qtl.drop(columns="snp"), tmp_path / "GENE1.tsv"), [qtl.snp[lead]] * (why != "palindromic")
    scan(made, tmp_path / "out", file, made.outcomes[:1], exclude=exclude)
    assert mr.open_results(tmp_path / "out").instruments().pos[0] == qtl.pos[second]


def test_a_second_instrument_does_not_hide_a_gene_from_its_follow_up(made, tmp_path):
    two = pd.read_csv(made.exposure, sep="\t").iloc[[0, 59]].drop(columns=["gene_id", "neg_log10_p"])
    exposure, outcome = two.assign(beta=30 * two.se), two.assign(beta=two.se * [12, 9])
    files = [
        saved(table.assign(p=2 * stats.norm.sf(table.beta / table.se)), tmp_path / name)
        for name, table in (("GENE1.tsv", exposure), ("y.tsv", outcome))
    ]
    table = scan(made, tmp_path / "out", files[0], files[1:], follow_up="coloc", r2=0.01)
    assert (table.n_snps[0], table.pvalue[0] > 0.05, table.method.tolist()) == (2, True, ["ivw", "coloc"])


def test_a_named_gene_column_keeps_its_tissues_apart(made, tmp_path):
    qtl = pd.read_csv(made.exposure, sep="\t")[:120].rename(columns={"gene_id": "gene"})
    file = saved(pd.concat([qtl.assign(tissue="liver"), qtl.assign(tissue="lung", beta=-qtl.beta)]), tmp_path / "q.tsv")
    assert mr.read_gwas(file, columns={"trait": "gene"}).trait.nunique() == 4
