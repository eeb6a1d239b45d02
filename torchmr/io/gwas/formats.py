"""The layouts of GWAS files, as data. Column names are in the form that `plain` gives."""

from typing import NamedTuple

from torchmr.data.vocabulary import VARIANT_IDS

# For each role, the names that mean it in any file, best first. A1, Allele1, REF and ALT are not here: which of
# them is the effect allele differs between programs, so only a recognised format or the user can say.
USUAL = {
    "snp": VARIANT_IDS,
    "variant": "variant_id variant varid chrposid",
    "chrom": "chrom chr chromosome chr_name chromosome_b37 chromsome",  # the last is T2DGGI's spelling
    "pos": "pos position bp base_pair_location genpos variant_pos location chr_position pos_b37 position_b37 bp_hg19",
    "effect_allele": "effect_allele ea effectallele eff_allele tested_allele coded_allele assessed_allele "
    "assessedallele",
    "other_allele": "other_allele nea oa non_effect_allele noneffect_allele noneffectallele otherallele "
    "non_coded_allele",
    "beta": "beta b effect effect_size log_odds logor log_or slope fixed_effects_beta",
    "odds_ratio": "odds_ratio or hazard_ratio",
    "se": "se standard_error stderr std_err sebeta se_beta log_or_se log_odds_se slope_se se_dgc fixed_effects_se",
    "ci_low": "ci_lower l95 or_95_ci_l or_95l beta_95l or_lower lower_ci",
    "ci_high": "ci_upper u95 or_95_ci_u or_95u beta_95u or_upper upper_ci",
    "z": "z zscore z_score z_stat t_stat",
    "p": "p pval p_value pvalue p_val pval_nominal p_dgc fixed_effects_p_value",
    "neg_log10_p": "neg_log10_p neg_log_10_p_value mlogp neglog10_pval minus_log10_pval pvalue_neg_log10",
    "eaf": "eaf effect_allele_frequency effect_allele_freq effectallelefreq freq_tested_allele* eaf_controls",
    "maf": "maf minor_af impmaf",
    "n": "n n_samples samplesize sample_size n_total total_n totalsamplesize n_total_sum num_samples obs_ct nmiss",
    "n_case": "n_case n_cases num_cases ncase ncases ncas nca cases",
    "n_control": "n_ctrl n_control n_controls num_controls ncontrol ncontrols ncon nco controls",
    "trait": "trait molecular_trait_id phenotype_id phenotype gene_id",
}
# Roles that only a format gives: `ref` and `alt`, of which the effect allele is one; `test`, of which only ADD is
# kept; `allele_count` of the effect allele; `ln_p`; `ci`, with both ends in one cell; and `low_confidence` and `keep`,
# which say whether to use a row.
ROLES = (*USUAL, "ref", "alt", "test", "allele_count", "ln_p", "ci", "low_confidence", "keep")


class Format(NamedTuple):
    name: str
    signature: str  # the columns that identify it; * stands for any letters
    columns: str  # role=name, with alternatives after |; these replace the usual names
    source: str  # where its maker says which allele the effect is for, and on which scale
    scale: str | None = None
    alleles_in_variant: bool = False  # CHR:POS:REF:ALT, with ALT the effect allele
    only: str = ""  # the other columns that it may have, if its signature alone would fit other layouts too
    suffix: str = ""  # of the group that is taken, where a file has columns for several
    odds_if_controls: bool = False  # whether its effect is an odds ratio for a case-control trait


def _side(side: str) -> str:
    names = {"n": "samplesize", "p": "pval", "chrom": "chr"}
    roles = ("effect_allele", "other_allele", "beta", "se", "eaf", "pos", *names)
    return " ".join(f"{role}={names.get(role, role)}_{side}" for role in roles) + f" trait={side} keep=mr_keep"


# Sources that several layouts share. A path is on GitHub. "Second-hand" marks one that is not the maker's own text.
FORMATBOOK = "Second-hand: Cloufield/formatbook, a digest of the maker's manual"
METAL_LEGEND = "The legend that METAL writes beside its output (statgen/METAL, metal/Main.cpp)"
FINNGEN_GUIDE = "https://finngen.gitbook.io/documentation/r9/data-description"
FINNGEN_PIPELINE = "FINNGEN/META_ANALYSIS, scripts/meta_analysis.py, which aligns every study's effect to ALT"
PAN_GUIDE = "atgu/ukbb_pan_ancestry, website/docs/per-phenotype-files.md"
GTEX_PORTAL = "The GTEx portal's definition of the effect size, https://www.gtexportal.org/home/documentationPage"

A1, ALT = "effect_allele=a1 other_allele=a2", "effect_allele=alt other_allele=ref"
VCF_FIELDS = ("ES", "SE", "LP", "AF", "SS", "EZ")
PLAIN = Format("plain table", "", "", "The header, which names the effect allele")
VCF = Format(
    "GWAS-VCF",
    "chrom ref alt format info",
    f"{ALT} snp=id beta=es se=se z=ez neg_log10_p=lp eaf=af n=ss",
    "MRCIEU/gwas-vcf-specification, README.md",
)
SSF = Format(
    "GWAS-SSF",
    "chromosome base_pair_location effect_allele",
    "",
    "EBISPOT/gwas-summary-statistics-standard, gwas-ssf_v1.0.2.tex",
)
TWO_SAMPLE = {
    side: Format(f"TwoSampleMR, {side}", f"beta_{side} effect_allele_{side}", _side(side), PLAIN.source)
    for side in ("exposure", "outcome")
}
METAL = f"effect_allele=allele1 other_allele=allele2 eaf=freq1 n={'|'.join(USUAL['n'].split())}|weight"
PAN = (
    f"{ALT} beta=beta_eur se=se_eur neg_log10_p=neglog10_pval_eur ln_p=pval_eur eaf=af_eur|af_controls_eur "
    "low_confidence=low_confidence_eur"
)
NEALE = "allele_count=ac low_confidence=low_confidence_variant"
# SNP holds CHR:POS:REF:ALT here, and all_meta_N counts studies.
ALL_STUDIES = (
    f"{ALT} snp=rsid|rsids variant=snp beta=all_inv_var_meta_beta se=all_inv_var_meta_sebeta p=all_inv_var_meta_p "
    "neg_log10_p=all_inv_var_meta_mlogp eaf=all_meta_af|finngen_af_alt|fg_af_alt n=all_meta_sample_n "
    "n_case=all_inv_var_meta_cases n_control=all_inv_var_meta_controls"
)
HARMONISED = Format(
    "GWAS Catalog, hm_ columns",
    "hm_effect_allele hm_code",
    "snp=hm_rsid variant=hm_variant_id chrom=hm_chrom pos=hm_pos effect_allele=hm_effect_allele z= "
    "other_allele=hm_other_allele beta=hm_beta odds_ratio=hm_odds_ratio ci_low=hm_ci_lower ci_high=hm_ci_upper "
    "eaf=hm_effect_allele_frequency",
    PLAIN.source,
)
# The first that fits is taken.
FORMATS = (
    VCF,
    HARMONISED,
    SSF,
    *TWO_SAMPLE.values(),
    Format(
        "PLINK 2",
        "id ref alt a1 obs_ct",
        "effect_allele=a1 other_allele=omitted|ax ref=ref alt=alt eaf=a1_freq test=test "
        "neg_log10_p=neg_log10_p|log10_p",
        FORMATBOOK,
    ),
    Format("PLINK 1", "snp a1 test nmiss", f"{A1} z=stat test=test", FORMATBOOK),
    Format("PLINK 1 --assoc", "snp a1 f_a f_u a2", f"{A1} eaf=f_u", FORMATBOOK),
    Format(
        "BOLT-LMM",
        "allele1 allele0 p_bolt_lmm*",
        "effect_allele=allele1 other_allele=allele0 eaf=a1freq pos=bp p=p_bolt_lmm|p_bolt_lmm_inf",
        "The BOLT-LMM manual's list of output fields",
        "linear",
    ),
    Format(
        "REGENIE",
        "genpos allele0 allele1 log10p",
        "effect_allele=allele1 other_allele=allele0 eaf=a1freq neg_log10_p=log10p test=test",
        "rgcgithub/regenie, docs/docs/options.md",
    ),
    Format(
        "SAIGE",
        "allele1 allele2 af_allele2",
        "effect_allele=allele2 other_allele=allele1 eaf=af_allele2 z=",
        "https://github.com/weizhouUMICH/SAIGE/issues/176",
    ),
    Format("fastGWA", "snp a1 a2 af1 n", f"{A1} eaf=af1", FORMATBOOK),
    Format("CKDGen", "allele1 allele2 freq1 stderr n_total_sum", METAL, METAL_LEGEND),
    Format("METAL", "markername allele1 allele2 direction", METAL, METAL_LEGEND),
    Format("METAL", "allele1 allele2 freq1 stderr direction", METAL, METAL_LEGEND),
    Format("METAL", "allele1 allele2 weight zscore direction", METAL, METAL_LEGEND),
    Format(
        "REGENIE, HTP",
        "ref alt effect lci_effect uci_effect aaf",
        f"{ALT} snp=name beta=effect ci_low=lci_effect ci_high=uci_effect eaf=aaf",
        "rgcgithub/remeta, docs/docs/file_formats.md",
        odds_if_controls=True,
    ),
    Format(
        "GEMMA",
        "rs ps allele1 allele0 p_wald",
        "snp=rs pos=ps effect_allele=allele1 other_allele=allele0 eaf=af p=p_wald",
        "genetics-statistics/GEMMA, doc/manual.tex",
        "linear",
    ),
    Format(
        "MTAG",
        "a1 a2 mtag_beta mtag_se",
        f"{A1} pos=bp|bpos beta=mtag_beta se=mtag_se z=mtag_z p=mtag_pval eaf=frq|freq",
        "The JonJala/mtag wiki, Tutorial 1",
    ),
    Format(
        "SMR query",
        "snp a1 a2 freq probe probe_bp b",
        f"{A1} eaf=freq trait=probe",
        "The SMR manual, https://yanglab.westlake.edu.cn/software/smr",
        "linear",
    ),
    Format(
        "GLGC 2021",
        "pos_b37 ref alt pooled_alt_af effect_size",  # RAREMETAL's own output has the others, on any scale
        f"{ALT} eaf=pooled_alt_af",
        "Second-hand: public analyses of its *.meta.singlevar.results files, which take ALT",
        "linear",
    ),
    Format(
        "GLGC 2013",
        "snp_hg19 a1 a2 freq_a1_1000g_eur",
        f"{A1} variant=snp_hg19 eaf=freq_a1_1000g_eur",
        "Second-hand: public analyses of its jointGwasMc files, which take A1",
        "linear",
    ),
    Format(
        "GSCAN 2019",
        "ref alt effective_n number_of_studies",
        f"{ALT} eaf=af",
        "The README of GSCAN's release for Liu et al. 2019",
    ),
    Format(
        "Biobank Japan",
        "snp chr pos ref alt frq rsq",  # of its releases up to 2018; the later ones are SAIGE's and BOLT-LMM's
        f"{ALT} eaf=frq",
        "Second-hand: public analyses of its JENGER files, which take ALT",
        "linear",
    ),
    Format(
        "MiBioGen",
        "ref_allele eff_allele p_weightedsumz",
        "other_allele=ref_allele z=z_weightedsumz p=p_weightedsumz trait=bac",
        PLAIN.source,
    ),
    Format(
        "MVP",
        "snp_id ref alt ea af num_samples",
        "ref=ref alt=alt eaf=af ci=ci",
        "Second-hand: the GWAS Catalog's copies of dbGaP phs002453, where ea and af are the effect allele's",
    ),
    Format(
        "eQTLGen",
        "snpchr snppos assessedallele zscore nrsamples",
        "chrom=snpchr pos=snppos n=nrsamples trait=gene",
        "The README of eQTLGen's cis-eQTL files",
    ),
    Format(
        "GWAMA",
        "rs_number reference_allele other_allele",
        "effect_allele=reference_allele se=se",
        "The GWAMA manual's list of output columns",
    ),
    Format(
        "GBMI",
        "ref alt all_meta_af inv_var_meta_beta n_case",
        f"{ALT} beta=inv_var_meta_beta se=inv_var_meta_sebeta p=inv_var_meta_p eaf=all_meta_af",
        "GBMI's list of the columns in its release",
        "log_odds",
    ),
    Format(
        "COVID-19 HGI",
        "ref alt all_inv_var_meta_beta all_inv_var_meta_cases",
        ALL_STUDIES,
        FINNGEN_PIPELINE,
        "log_odds",
    ),
    Format(
        "FinnGen meta-analysis",
        "ref alt all_inv_var_meta_beta *_af_alt_cases",
        ALL_STUDIES,
        FINNGEN_PIPELINE,
        "log_odds",
    ),
    Format("FinnGen meta-analysis", "ref alt all_inv_var_meta_beta", ALL_STUDIES, FINNGEN_PIPELINE),
    Format("FinnGen", "ref alt sebeta af_alt af_alt_cases", f"{ALT} eaf=af_alt", FINNGEN_GUIDE, "log_odds"),
    Format("FinnGen", "ref alt sebeta af_alt", f"{ALT} eaf=af_alt", FINNGEN_GUIDE),
    Format(
        "FinnGen, early releases",
        "ref alt rsids nearest_genes sebeta maf maf_cases maf_controls",
        f"{ALT} eaf=maf maf=",  # despite its name, the frequency is ALT's
        "https://finngen.gitbook.io/documentation/r5/data-description",
        "log_odds",
    ),
    Format(
        "Neale lab, round 1",
        "variant ncompletesamples ac ytx",
        f"n=ncompletesamples {NEALE}",
        "Nealelab/UK_Biobank_GWAS, imputed-v2-gwas/README.md",
        "linear",
        alleles_in_variant=True,
    ),
    Format(
        "Neale lab, round 2",
        "variant n_complete_samples ac ytx",
        f"n=n_complete_samples {NEALE}",
        "The Neale lab's list of the columns in its round 2 files",
        "linear",
        alleles_in_variant=True,
    ),
    Format("Pan-UKB", "chr pos ref alt beta_eur se_eur", PAN, PAN_GUIDE, suffix="_eur"),
    Format("Pan-UKB", "chr pos ref alt beta_* low_confidence_*", PAN, PAN_GUIDE, suffix="_eur"),
    Format(
        "PGC daner",
        "a1 a2 frq_a_* frq_u_*",
        f"{A1} eaf=frq_u_*",
        "Second-hand: bulik/ldsc, munge_sumstats.py",
        "log_odds",
    ),
    Format("PGC", "a1 a2 fcas fcon", f"{A1} eaf=fcon", "The ## lines that open a PGC release file", "log_odds"),
    Format("GCTA-COJO", "snp a1 a2 freq b se p n", f"{A1} eaf=freq", FORMATBOOK),
    Format("SSGAC", "markername chr pos a1 a2 eaf beta se pval", A1, "The README of SSGAC's release on education"),
    Format(
        "eQTL Catalogue",
        "molecular_trait_id ref alt ma_samples",
        ALT,
        "eQTL-Catalogue/eQTL-Catalogue-resources, tabix/Columns.md",
        "linear",
    ),
    Format("GTEx", "ref alt ma_samples ma_count", f"{ALT} eaf=af", GTEX_PORTAL, "linear"),
    Format(
        "GTEx or tensorQTL pairs",
        "variant_id ma_samples slope slope_se",
        "eaf=af",
        f"{GTEX_PORTAL}; broadinstitute/tensorqtl, docs/outputs.md",
        "linear",
        alleles_in_variant=True,
    ),
    Format("LDSC", "snp a1 a2 z n", f"{A1} eaf=frq", "bulik/ldsc, munge_sumstats.py", only="frq info"),
    PLAIN,
)
