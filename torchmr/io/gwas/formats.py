"""The layouts of GWAS files, as data. Column names are in the form that `plain` gives."""

from typing import NamedTuple

from torchmr.data.vocabulary import VARIANT_IDS

# For each role, the names that mean it in any file, best first. A1, Allele1, REF and ALT are not here: which of
# them is the effect allele differs between programs, so only a recognised format or the user can say.
USUAL = {
    "snp": VARIANT_IDS,
    "variant": "variant_id variant varid",
    "chrom": "chrom chr chromosome chr_name",
    "pos": "pos position bp base_pair_location genpos variant_pos location chr_position pos_b37 bp_hg19",
    "effect_allele": "effect_allele ea effectallele tested_allele coded_allele assessed_allele assessedallele",
    "other_allele": "other_allele nea oa non_effect_allele noneffect_allele otherallele non_coded_allele",
    "beta": "beta b effect effect_size log_odds logor log_or slope",
    "odds_ratio": "odds_ratio or hazard_ratio",
    "se": "se standard_error stderr std_err sebeta se_beta log_or_se log_odds_se slope_se se_dgc",
    "ci_low": "ci_lower l95 or_95_ci_l or_95l beta_95l or_lower lower_ci",
    "ci_high": "ci_upper u95 or_95_ci_u or_95u beta_95u or_upper upper_ci",
    "z": "z zscore z_score z_stat t_stat",
    "p": "p pval p_value pvalue p_val pval_nominal p_dgc",
    "neg_log10_p": "neg_log10_p neg_log_10_p_value mlogp neglog10_pval minus_log10_pval pvalue_neg_log10",
    "eaf": "eaf effect_allele_frequency effect_allele_freq freq_tested_allele* eaf_controls",
    "maf": "maf minor_af impmaf",
    "n": "n n_samples samplesize sample_size n_total total_n totalsamplesize obs_ct nmiss",
    "n_case": "n_case n_cases ncase ncases ncas nca cases",
    "n_control": "n_ctrl n_control n_controls ncontrol ncontrols ncon nco controls",
    "trait": "trait molecular_trait_id phenotype_id phenotype gene_id",
}
# Roles that only a format gives: `ref` and `alt`, of which the effect allele is one; `test`, of which only ADD is
# kept; `allele_count` of the effect allele; `ln_p`; and `low_confidence` and `keep`, which say whether to use a row.
ROLES = (*USUAL, "ref", "alt", "test", "allele_count", "ln_p", "low_confidence", "keep")


class Format(NamedTuple):
    name: str
    signature: str  # the columns that identify it; * ends a prefix
    columns: str  # role=name, with alternatives after |; these replace the usual names
    scale: str | None = None
    alleles_in_variant: bool = False  # CHR:POS:REF:ALT, with ALT the effect allele
    only: str = ""  # the other columns that it may have, if its signature alone would fit other layouts too
    suffix: str = ""  # of the group that is taken, where a file has columns for several
    odds_if_controls: bool = False  # whether its effect is an odds ratio for a case-control trait


def _side(side: str) -> str:
    names = {"n": "samplesize", "p": "pval", "chrom": "chr"}
    roles = ("effect_allele", "other_allele", "beta", "se", "eaf", "pos", *names)
    return " ".join(f"{role}={names.get(role, role)}_{side}" for role in roles) + f" trait={side} keep=mr_keep"


A1, ALT = "effect_allele=a1 other_allele=a2", "effect_allele=alt other_allele=ref"
VCF_FIELDS = ("ES", "SE", "LP", "AF", "SS", "EZ")
PLAIN = Format("plain table", "", "")
VCF = Format("GWAS-VCF", "chrom ref alt format info", f"{ALT} snp=id beta=es se=se z=ez neg_log10_p=lp eaf=af n=ss")
SSF = Format("GWAS-SSF", "chromosome base_pair_location effect_allele", "")
TWO_SAMPLE = {
    side: Format(f"TwoSampleMR, {side}", f"beta_{side} effect_allele_{side}", _side(side))
    for side in ("exposure", "outcome")
}
METAL = "effect_allele=allele1 other_allele=allele2 eaf=freq1 n=n|totalsamplesize|weight"
PAN = (
    f"{ALT} beta=beta_eur se=se_eur neg_log10_p=neglog10_pval_eur ln_p=pval_eur eaf=af_eur|af_controls_eur "
    "low_confidence=low_confidence_eur"
)
NEALE = "allele_count=ac low_confidence=low_confidence_variant"
HARMONISED = Format(
    "GWAS Catalog, hm_ columns",
    "hm_effect_allele hm_code",
    "snp=hm_rsid variant=hm_variant_id chrom=hm_chrom pos=hm_pos effect_allele=hm_effect_allele z= "
    "other_allele=hm_other_allele beta=hm_beta odds_ratio=hm_odds_ratio ci_low=hm_ci_lower ci_high=hm_ci_upper "
    "eaf=hm_effect_allele_frequency",
)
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
    ),
    Format("PLINK 1", "snp a1 test nmiss", f"{A1} z=stat test=test"),
    Format("PLINK 1 --assoc", "snp a1 f_a f_u a2", f"{A1} eaf=f_u"),
    Format(
        "REGENIE",
        "genpos allele0 allele1 log10p",
        "effect_allele=allele1 other_allele=allele0 eaf=a1freq neg_log10_p=log10p test=test",
    ),
    Format(
        "BOLT-LMM",
        "allele1 allele0 p_bolt_lmm*",
        "effect_allele=allele1 other_allele=allele0 eaf=a1freq pos=bp p=p_bolt_lmm|p_bolt_lmm_inf",
        "linear",
    ),
    Format("SAIGE", "allele1 allele2 af_allele2", "effect_allele=allele2 other_allele=allele1 eaf=af_allele2 z="),
    Format("fastGWA", "snp a1 a2 af1 n", f"{A1} eaf=af1"),
    Format("METAL", "markername allele1 allele2 direction", METAL),
    Format("METAL", "allele1 allele2 freq1 stderr direction", METAL),
    Format("METAL", "allele1 allele2 weight zscore direction", METAL),
    Format(
        "REGENIE, HTP",
        "ref alt effect lci_effect uci_effect aaf",
        f"{ALT} snp=name ci_low=lci_effect ci_high=uci_effect eaf=aaf n_case=num_cases n_control=num_controls",
        odds_if_controls=True,
    ),
    Format(
        "GEMMA",
        "rs ps allele1 allele0 p_wald",
        "snp=rs pos=ps effect_allele=allele1 other_allele=allele0 eaf=af p=p_wald",
        "linear",
    ),
    Format("GLGC 2021", "ref alt pooled_alt_af effect_size", f"{ALT} eaf=pooled_alt_af", "linear"),
    Format("GLGC 2013", "snp_hg19 a1 a2 freq_a1_1000g_eur", f"{A1} variant=snp_hg19 eaf=freq_a1_1000g_eur", "linear"),
    Format(
        "eQTLGen", "snpchr snppos assessedallele zscore nrsamples", "chrom=snpchr pos=snppos n=nrsamples trait=gene"
    ),
    Format("GWAMA", "rs_number reference_allele other_allele", "effect_allele=reference_allele se=se"),
    Format("FinnGen", "ref alt sebeta af_alt af_alt_cases", f"{ALT} eaf=af_alt", "log_odds"),
    Format("FinnGen", "ref alt sebeta af_alt", f"{ALT} eaf=af_alt"),
    Format("Neale lab, round 1", "variant ncompletesamples ac ytx", f"n=ncompletesamples {NEALE}", "linear", True),
    Format("Neale lab, round 2", "variant n_complete_samples ac ytx", f"n=n_complete_samples {NEALE}", "linear", True),
    Format("Pan-UKB", "chr pos ref alt beta_eur se_eur", PAN, suffix="_eur"),
    Format("Pan-UKB", "chr pos ref alt beta_* low_confidence_*", PAN, suffix="_eur"),
    Format("PGC daner", "a1 a2 frq_a_* frq_u_*", f"{A1} eaf=frq_u_*", "log_odds"),
    Format("PGC", "a1 a2 fcas fcon", f"{A1} eaf=fcon", "log_odds"),
    Format("GCTA-COJO", "snp a1 a2 freq b se p n", f"{A1} eaf=freq"),
    Format("SSGAC", "markername chr pos a1 a2 eaf beta se pval", A1),
    Format("eQTL Catalogue", "molecular_trait_id ref alt ma_samples", ALT, "linear"),
    Format("GTEx", "ref alt ma_samples ma_count", ALT, "linear"),
    Format("GTEx or tensorQTL pairs", "variant_id ma_samples slope slope_se", "eaf=af", "linear", True),
    Format("LDSC", "snp a1 a2 z n", f"{A1} eaf=frq", only="frq info"),
    PLAIN,
)
