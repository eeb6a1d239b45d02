"""One table of variants, written as each program or consortium writes it, reads back the same."""

import io
import lzma
import tarfile
import zipfile
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import stats

import torchmr as mr
from torchmr.io.gwas.formats import FORMATS
from torchmr.io.gwas.layout import detect

ROWS = 24
# These all unpack to the same bytes, so the layouts take them in turn.
PACKED = ("txt.gz", "txt.bz2", "txt.xz", "txt.zst", "zip", "tar")


class Writer(NamedTuple):
    format: str
    # The maker's header. NAME=x holds the variants' column x, or else the text x. A bare NAME holds numbers that fit
    # nothing, so that taking it for any role shows.
    header: str
    scale: str | None = None
    lacks: str = ""
    ids: str = "rsid"
    separator: str = "\t"


def cohort(name):
    return f"{name}_beta {name}_sebeta {name}_pval {name}_af_alt"


META = "#CHR=chrom POS=pos REF=oa ALT=ea SNP=cpra"
ALL = "all_meta_N=3 all_inv_var_meta_beta=beta all_inv_var_meta_sebeta=se all_inv_var_meta_p=p all_inv_var_het_p"
LEAVE = "all_inv_var_meta_mlogp=mlogp leave_UKBB_inv_var_meta_beta leave_UKBB_inv_var_meta_sebeta rsid=rsid"
FINNGEN = "#chrom=chrom pos=pos ref=oa alt=ea rsids=rsid nearest_genes=APOE pval=p mlogp=mlogp beta=beta sebeta=se"
HTP = "Name=rsid Chr=chrom Pos=pos Ref=oa Alt=ea Trait=Y1 Cohort=UKB Model=ADD-WGR"
MVP = "SNP_ID=rsid chrom=chrom pos=pos ref=either alt=rest ea=ea af=eaf num_samples=n"
PLINK_2 = "#CHROM=chrom POS=pos ID=rsid REF=either ALT=rest A1=ea"
REGENIE = "ALLELE0=oa ALLELE1=ea A1FREQ=eaf INFO N=n TEST=ADD BETA=beta SE=se CHISQ LOG10P=mlogp EXTRA=NA"
PAN = "chr=chrom pos=pos ref=oa alt=ea af_meta beta_meta se_meta af_AFR beta_AFR se_AFR low_confidence_AFR=false"
SIDE = "effect_allele.{0}=ea other_allele.{0}=oa beta.{0}=beta se.{0}=se pval.{0}=p eaf.{0}=eaf {0}=LDL"
WRITERS = {
    "vcf": Writer("GWAS-VCF", "#CHROM=chrom POS=pos ID=rsid REF=oa ALT=ea QUAL=. FILTER=PASS INFO=. "
        "FORMAT=ES:SE:LP:AF ieu-a-2=sample"),
    "catalog_hm": Writer("GWAS Catalog, hm_ columns", "hm_variant_id=cpra hm_rsid=rsid hm_chrom=chrom hm_pos=pos "
        "hm_other_allele=oa hm_effect_allele=ea hm_beta=beta hm_odds_ratio=NA hm_effect_allele_frequency=eaf "
        "hm_code=11 chromosome=chrom base_pair_location=pos effect_allele=oa other_allele=ea "
        "effect_allele_frequency p_value=p beta standard_error=se"),
    "ssf": Writer("GWAS-SSF", "chromosome=chrom base_pair_location=pos effect_allele=ea other_allele=oa beta=beta "
        "standard_error=se effect_allele_frequency=eaf p_value=p variant_id=cpra rsid=rsid"),
    "magic": Writer("GWAS-SSF", "variant=rsid chromosome=chrom base_pair_location=pos effect_allele=ea other_allele=oa "
        "effect_allele_frequency=eaf beta=beta standard_error=se p_value=p sample_size=n het_p_value"),
    "exposure": Writer("TwoSampleMR, exposure", f"SNP=rsid {SIDE.format('exposure')}", separator=","),
    "outcome": Writer("TwoSampleMR, outcome", f"SNP=rsid {SIDE.format('outcome')}", separator=","),
    "plink2_linear": Writer("PLINK 2", f"{PLINK_2} OMITTED=oa A1_FREQ=eaf TEST=ADD OBS_CT=n BETA=beta SE=se T_STAT=z "
        "P=p ERRCODE=."),
    "plink2_logistic": Writer("PLINK 2", f"{PLINK_2} FIRTH?=N TEST=ADD OBS_CT=n OR=odds LOG(OR)_SE=se Z_STAT=z P=p",
        "log_odds", "eaf"),
    "plink1": Writer("PLINK 1", "CHR=chrom SNP=rsid BP=pos A1=ea TEST=ADD NMISS=n BETA=beta STAT=z P=p",
        lacks="eaf other_allele", separator=" "),
    "plink1_assoc": Writer("PLINK 1 --assoc", "CHR=chrom SNP=rsid BP=pos A1=ea F_A F_U=eaf A2=oa CHISQ P=p OR=odds",
        "log_odds", separator=" "),
    "bolt": Writer("BOLT-LMM", "SNP=rsid CHR=chrom BP=pos GENPOS ALLELE1=ea ALLELE0=oa A1FREQ=eaf F_MISS P_LINREG "
        "BETA=beta SE=se P_BOLT_LMM_INF P_BOLT_LMM=p", "linear"),
    "regenie": Writer("REGENIE", f"CHROM=chrom GENPOS=pos ID=rsid {REGENIE}", separator=" "),
    "ukb_ppp": Writer("REGENIE", f"CHROM=chrom GENPOS=pos ID=cpra {REGENIE}", ids="cpra", separator=" "),
    "htp_linear": Writer("REGENIE, HTP", f"{HTP} Effect=beta LCI_Effect=low UCI_Effect=high Pval=p AAF=eaf "
        "Num_Cases=n Num_Controls=NA Info=MAC=9"),
    "htp_logistic": Writer("REGENIE, HTP", f"{HTP} Effect=odds LCI_Effect=odds_low UCI_Effect=odds_high Pval=p "
        "AAF=eaf Num_Cases=cases Num_Controls=controls Info=MAC=9", "log_odds"),
    "saige": Writer("SAIGE", "CHR=chrom POS=pos MarkerID=rsid Allele1=oa Allele2=ea AC_Allele2=count AF_Allele2=eaf "
        "BETA=beta SE=se Tstat var p.value=p p.value.NA AF_case AF_ctrl N_case=cases N_ctrl=controls", "log_odds"),
    "fastgwa": Writer("fastGWA", "CHR=chrom SNP=rsid POS=pos A1=ea A2=oa N=n AF1=eaf BETA=beta SE=se P=p"),
    "ckdgen": Writer("CKDGen", "Chr=chrom Pos_b37=pos RSID=rsid Allele1=small_ea Allele2=small_oa Freq1=eaf "
        "Effect=beta StdErr=se P-value=p n_total_sum=n", separator=" "),
    "metal": Writer("METAL", "MarkerName=rsid Allele1=small_ea Allele2=small_oa Freq1=eaf FreqSE MinFreq MaxFreq "
        "Effect=beta StdErr=se P-value=p Direction=+-? HetISq HetPVal"),
    "metal_renamed": Writer("METAL", "SNP=rsid Allele1=small_ea Allele2=small_oa Freq1=eaf Effect=beta StdErr=se "
        "P-value=p Direction=+-?"),
    "metal_z": Writer("METAL", "SNP=rsid Allele1=small_ea Allele2=small_oa Freq1=eaf Weight=n Zscore=z P-value=p "
        "Direction=+-?", "standardised"),
    "gemma": Writer("GEMMA", "chr=chrom rs=rsid ps=pos n_miss=0 allele1=ea allele0=oa af=eaf beta=beta se=se l_remle "
        "p_wald=p p_lrt p_score", "linear"),
    "mtag": Writer("MTAG", "SNP=rsid CHR=chrom BP=pos A1=ea A2=oa Z N=n FRQ=eaf mtag_beta=beta mtag_se=se mtag_z=z "
        "mtag_pval=p"),
    "smr": Writer("SMR query", "SNP=rsid Chr=chrom BP=pos A1=ea A2=oa Freq=eaf Probe=cg01 Probe_Chr=1 Probe_bp=1101 "
        "Gene=PCSK9 Orientation=+ b=beta SE=se p=p", "linear"),
    "glgc_2021": Writer("GLGC 2021", "rsID=rsid CHROM=chrom POS_b37=pos REF=oa ALT=ea N=n N_studies=9 "
        "POOLED_ALT_AF=eaf EFFECT_SIZE=beta SE=se pvalue_neg_log10=mlogp pvalue=p pvalue_neg_log10_GC pvalue_GC",
        "linear"),
    "glgc_2013": Writer("GLGC 2013", "SNP_hg18=chr1:1 SNP_hg19=place rsid=rsid A1=small_ea A2=small_oa beta=beta se=se "
        "N=n P-value=p Freq.A1.1000G.EUR=eaf", "linear"),
    "gscan": Writer("GSCAN 2019", "CHROM=chrom POS=pos RSID=rsid REF=oa ALT=ea AF=eaf STAT PVALUE=p BETA=beta SE=se "
        "N=n EFFECTIVE_N Number_of_Studies=9 ANNO=Intergenic ANNOFULL=Intergenic"),
    "bbj": Writer("Biobank Japan", "SNP=rsid CHR=chrom POS=pos REF=oa ALT=ea Frq=eaf Rsq BETA=beta SE=se P=p "
        "LOG10P=mlogp N=n", "linear"),
    "mibiogen": Writer("MiBioGen", "bac=genus.Blautia chr=chrom bp=pos rsID=rsid ref.allele=oa eff.allele=ea beta=beta "
        "SE=se Z.weightedSumZ=z P.weightedSumZ=p N=n Ncohorts=9", lacks="eaf"),
    "mvp_linear": Writer("MVP", f"{MVP} beta=beta sebeta=se pval=p r2 q_pval i2 direction=NA"),
    "mvp_logistic": Writer("MVP", f"{MVP} case_af num_cases=cases control_af num_controls=controls or=odds "
        "ci=interval pval=p r2 q_pval i2 direction=NA", "log_odds"),
    "eqtlgen": Writer("eQTLGen", "Pvalue=p SNP=rsid SNPChr=chrom SNPPos=pos AssessedAllele=ea OtherAllele=oa Zscore=z "
        "Gene=ENSG01 GeneSymbol=PCSK9 GeneChr=1 GenePos=1101 NrCohorts=9 NrSamples=n FDR",
        "standardised", "eaf beta se"),
    "gwama": Writer("GWAMA", "rs_number=rsid reference_allele=ea other_allele=oa eaf=eaf OR=odds OR_se "
        "OR_95L=odds_low OR_95U=odds_high z=z p-value=p q_p-value n_samples=n effects=+-?", "log_odds"),
    "gbmi": Writer("GBMI", "#CHR=chrom POS=pos REF=oa ALT=ea rsid=rsid all_meta_AF=eaf inv_var_meta_beta=beta "
        "inv_var_meta_sebeta=se inv_var_meta_p=p inv_var_het_p direction=+-? N_case=cases N_ctrl=controls n_dataset=3 "
        "n_bbk=3 is_strand_flip=no is_diff_AF_gnomAD=no", "log_odds"),
    "covid_hgi": Writer("COVID-19 HGI", f"{META} {ALL} all_inv_var_meta_cases=cases all_inv_var_meta_controls=controls "
        "all_inv_var_meta_effective all_meta_AF=eaf rsid=rsid", "log_odds"),
    "finngen_ukb_estbb": Writer("FinnGen meta-analysis", f"{META} {cohort('FINNGEN')}=eaf FINNGEN_af_alt_cases "
        f"FINNGEN_af_alt_controls {cohort('UKBB')} {cohort('ESTBB')} {ALL} {LEAVE}", "log_odds"),
    "finngen_mvp_ukb": Writer("FinnGen meta-analysis", f"{META} {cohort('fg')}=eaf fg_af_alt_cases fg_af_alt_controls "
        f"{cohort('MVP_EUR')} {cohort('ukbb')} {ALL} {LEAVE}", "log_odds"),
    "finngen_ukb_measure": Writer("FinnGen meta-analysis", f"{META} {cohort('FINNGEN')}=eaf {cohort('UKBB')} {ALL} "
        f"{LEAVE}"),
    "finngen": Writer("FinnGen", f"{FINNGEN} af_alt=eaf af_alt_cases af_alt_controls", "log_odds"),
    "finngen_measure": Writer("FinnGen", f"{FINNGEN} af_alt=eaf"),
    "finngen_r5": Writer("FinnGen, early releases", "#chrom=chrom pos=pos ref=oa alt=ea rsids=rsid nearest_genes=APOE "
        "pval=p beta=beta sebeta=se maf=eaf maf_cases maf_controls n_hom_cases", "log_odds"),
    "neale_1": Writer("Neale lab, round 1", "variant=cpra rsid=rsid nCompleteSamples=n AC=count ytx beta=beta se=se "
        "tstat=z pval=p", "linear"),
    "neale_2": Writer("Neale lab, round 2", "variant=cpra minor_allele=minor minor_AF=maf low_confidence_variant=false "
        "n_complete_samples=n AC=count ytx beta=beta se=se tstat=z pval=p", "linear", ids="cpra"),
    "pan_ukb": Writer("Pan-UKB", f"{PAN} af_EUR=eaf beta_EUR=beta se_EUR=se neglog10_pval_EUR=mlogp "
        "low_confidence_EUR=false", ids="chrpos"),
    "pan_ukb_ln_p": Writer("Pan-UKB", f"{PAN} af_cases_EUR af_controls_EUR=eaf beta_EUR=beta se_EUR=se pval_EUR=ln_p "
        "low_confidence_EUR=false", ids="chrpos"),
    "pan_ukb_african": Writer("Pan-UKB", "chr=chrom pos=pos ref=oa alt=ea af_AFR=eaf af_CSA beta_AFR=beta beta_CSA "
        "se_AFR=se se_CSA neglog10_pval_AFR=mlogp neglog10_pval_CSA low_confidence_AFR=false low_confidence_CSA=true",
        ids="chrpos"),
    "daner": Writer("PGC daner", "CHR=chrom SNP=rsid BP=pos A1=ea A2=oa FRQ_A_4000 FRQ_U_6000=eaf INFO OR=odds SE=se "
        "P=p ngt=0 Direction=+-?", "log_odds"),
    "pgc": Writer("PGC", "CHROM=chrom ID=rsid POS=pos A1=ea A2=oa FCAS FCON=eaf IMPINFO BETA=beta SE=se PVAL=p "
        "NCAS=cases NCON=controls NEFF", "log_odds"),
    "cojo": Writer("GCTA-COJO", "SNP=rsid A1=ea A2=oa freq=eaf b=beta se=se p=p N=n", separator=" "),
    "ssgac": Writer("SSGAC", "MarkerName=rsid CHR=chrom POS=pos A1=ea A2=oa EAF=eaf Beta=beta SE=se Pval=p"),
    "eqtl_catalogue": Writer("eQTL Catalogue", "molecular_trait_id=ENSG01 chromosome=chrom position=pos ref=oa alt=ea "
        "variant=gtex ma_samples=9 maf=maf pvalue=p beta=beta se=se type=SNP r2 gene_id=ENSG01 rsid=rsid",
        "linear", "eaf"),
    "gtex_genes": Writer("GTEx", "gene_id=ENSG01 variant_id=gtex chr=chrom variant_pos=pos ref=oa alt=ea ma_samples=9 "
        "ma_count=9 af=eaf pval_nominal=p slope=beta slope_se=se pval_beta", "linear", ids="gtex"),
    "tensorqtl": Writer("GTEx or tensorQTL pairs", "phenotype_id=ENSG01 variant_id=gtex start_distance af=eaf "
        "ma_samples=9 ma_count=9 pval_nominal=p slope=beta slope_se=se", "linear", ids="gtex"),
    "ldsc": Writer("LDSC", "SNP=rsid A1=ea A2=oa Z=z N=n FRQ=eaf", "standardised"),
    "decode": Writer("plain table", "Chrom=chrom Pos=pos Name=cpra rsids=rsid effectAllele=ea otherAllele=oa Beta=beta "
        "Pval=p minus_log10_pval=mlogp SE=se N=n ImpMAF=maf", lacks="eaf"),
    "diamante": Writer("plain table", "chromosome(b37)=chrom position(b37)=pos chrposID=place rsID=rsid "
        "effect_allele=small_ea other_allele=small_oa effect_allele_frequency=eaf MR-MEGA_p-value_association "
        "Fixed-effects_beta=beta Fixed-effects_SE=se Fixed-effects_p-value=p", separator=" "),
    "t2dggi": Writer("plain table", "Chromsome=chrom Position=pos EffectAllele=ea NonEffectAllele=oa Beta=beta SE=se "
        "EAF=eaf Pval=p", ids="chrpos"),
}  # fmt: skip
CHOSEN = {"pan_ukb_african": {"beta": "beta_AFR"}}
# These files hold only one of se and p, and the other is derived from it.
LOOSE = {"plink1_assoc": ["se"], "mvp_logistic": ["se"], "ldsc": ["neg_log10_p"]}


def variants(seed):
    """The effect allele is the rarer one in some rows and the commoner in others, and effects have both signs."""
    rng = np.random.default_rng(seed)
    ea, oa = np.array([rng.choice(["A", "C", "G", "T", "CAT"], 2, replace=False) for _ in range(ROWS)]).T
    n, eaf, z = rng.integers(9000, 11_000, ROWS), rng.uniform(0.02, 0.98, ROWS), rng.normal(0, 2.5, ROWS)
    se = 1 / np.sqrt(2 * eaf * (1 - eaf) * (n + z**2))  # so that layouts with only z give the same effects
    # A little off the p of beta/se, which the reader would fall back on if it missed the column.
    beta, p, reach = z * se, 2 * stats.norm.sf(np.abs(z)) * (1 - 1e-5), stats.norm.isf(0.025) * se
    chrom, pos, swapped = rng.integers(1, 23, ROWS), rng.integers(1, 10**8, ROWS), rng.random(ROWS) < 0.5
    table = pd.DataFrame({"chrom": chrom, "pos": pos, "ea": ea, "oa": oa, "n": n, "eaf": eaf, "z": z, "se": se})
    table = table.assign(beta=beta, p=p, mlogp=-np.log10(p), ln_p=np.log(p), low=beta - reach, high=beta + reach)
    table = table.assign(odds=np.exp(beta), odds_low=np.exp(beta - reach), odds_high=np.exp(beta + reach))
    table = table.assign(cases=4000, controls=n - 4000, count=2 * n * eaf, maf=np.minimum(eaf, 1 - eaf))
    table = table.assign(small_ea=np.char.lower(ea), small_oa=np.char.lower(oa), minor=np.where(eaf < 0.5, ea, oa))
    table = table.assign(either=np.where(swapped, ea, oa), rest=np.where(swapped, oa, ea), decoy=rng.random(ROWS))
    texts = {
        "rsid": "rs{pos}",
        "chrpos": "{chrom}:{pos}",
        "place": "chr{chrom}:{pos}",
        "cpra": "{chrom}:{pos}:{oa}:{ea}",
        "gtex": "chr{chrom}_{pos}_{oa}_{ea}_b38",
        "sample": "{beta}:{se}:{mlogp}:{eaf}",
        "interval": "{odds_low:.4f},{odds_high:.4f}",
    }
    rows = table.to_dict("records")
    return table.assign(**{name: [text.format(**row) for row in rows] for name, text in texts.items()})


def laid_out(writer, table):
    entries = (entry.partition("=") for entry in writer.header.split())
    return pd.DataFrame({name: table.get(held or "decoy", held) for name, _, held in entries})


def write(frame, path, separator):
    text, kind = frame.to_csv(sep=separator, index=False).encode(), path.suffix[1:]
    if kind == "parquet":
        frame.to_parquet(path)
    elif kind == "xlsx":
        frame.to_excel(path, index=False, engine="xlsxwriter")
    elif kind == "zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("study/gwas.txt", text)
    elif kind == "tar":
        member = tarfile.TarInfo("study/gwas.txt")
        member.size = len(text)
        with tarfile.open(path, "w") as archive:
            archive.addfile(member, io.BytesIO(text))
    elif kind == "xz":
        path.write_bytes(lzma.compress(text, preset=0))
    else:
        with pa.output_stream(path) as stream:  # which compresses as the suffix says
            stream.write(text)
    return path


def check(name, table, frame, path):
    writer = WRITERS[name]
    gwas = mr.read_gwas(write(frame, path, writer.separator), columns=CHOSEN.get(name))
    assert (gwas.attrs["format"], gwas.attrs["scale"]) == (writer.format, writer.scale), path.name
    wanted = {"snp": writer.ids, "effect_allele": "ea", "other_allele": "oa", "neg_log10_p": "mlogp"}
    for column in ("snp", "effect_allele", "other_allele", "beta", "se", "eaf", "neg_log10_p"):
        found, true, where = gwas[column], table[wanted.get(column, column)], f"{column} in {path.name}"
        if column in writer.lacks.split():
            assert found.isna().all(), where
        elif true.dtype != float:
            assert found.tolist() == true.tolist(), where
        elif column in LOOSE.get(name, ()):
            np.testing.assert_allclose(found, true, rtol=0.01, atol=1e-5, err_msg=where)
        else:
            np.testing.assert_allclose(found, true, rtol=1e-8, err_msg=where)


@pytest.mark.filterwarnings("ignore:.*no p-value column")
@pytest.mark.parametrize(("seed", "name"), list(enumerate(WRITERS)), ids=list(WRITERS))
def test_a_layout_reads_back(tmp_path, seed, name):
    table = variants(seed)
    frame = laid_out(WRITERS[name], table)
    tables = ["xlsx"] if name == "vcf" else ["xlsx", "parquet"]  # a VCF's samples are split only as text
    for container in (PACKED[seed % len(PACKED)], *tables):
        check(name, table, frame, tmp_path / f"gwas.{container}")


@pytest.mark.parametrize("container", ["txt", *PACKED])
@pytest.mark.parametrize("name", ["vcf", "regenie", "exposure"])  # tabs, spaces and commas
def test_a_container_reads_back(tmp_path, name, container):
    table = variants(0)
    check(name, table, laid_out(WRITERS[name], table), tmp_path / f"gwas.{container}")


@pytest.mark.parametrize(("seed", "name"), list(enumerate(WRITERS, 100)), ids=list(WRITERS))
def test_an_annotation_changes_nothing(tmp_path, seed, name):
    table = variants(seed)
    frame = laid_out(WRITERS[name], table)
    # Not at the end, where a VCF has its studies.
    frame.insert(3, "consequence", np.resize(["intron_variant", "missense_variant", "intergenic"], ROWS))
    if name == "ldsc":  # its five names are too common to settle the effect allele beside any others
        with pytest.raises(mr.TableError, match="which allele the effect is for"):
            check(name, table, frame, tmp_path / "gwas.txt")
    else:
        check(name, table, frame, tmp_path / "gwas.txt")


def test_every_format_has_a_writer_and_a_source():
    headers = {name: [entry.partition("=")[0] for entry in each.header.split()] for name, each in WRITERS.items()}
    written = {detect(header, name, CHOSEN.get(name, {})).format for name, header in headers.items()}
    assert written == set(FORMATS)
    assert all(each.source for each in FORMATS)


@pytest.mark.parametrize(
    "header",
    [
        "SNP CHR POS REF ALT AF BETA SE P N",
        "SNP CHR BP A1 A2 FRQ BETA SE P N",
        "SNP Allele1 Allele2 Freq1 Effect StdErr P",
        "chrom pos ref alt rsids nearest_genes pval beta sebeta maf",
    ],
)
def test_a_header_that_only_resembles_a_layout_is_refused(header):
    with pytest.raises(mr.TableError, match="which allele the effect is for"):
        detect(header.split(), "gwas.txt", {})
