"""The column names that mean the same in an instrument table and in a GWAS file, in the form that `plain` gives."""

import re

import numpy as np
import pandas as pd

VARIANT_IDS = "rsid rsids rs_id rs_number snp snpid snp_id markername marker_name markerid marker id locus"
_TRAIT = re.compile(
    r"(?:.*_)?(?:traits?|pheno(?:type)?|proteins?|probe(?:set)?|aptamer|somamer|seq_?id|assay|olink|uniprot|analyte"
    r"|metabolite|cpg|tissue|cell_?type|target|egene|disease|endpoint)(?:_?(?:id|name|symbol|gene))?"
    r"(?:_exposure|_outcome)?"
)
_GENE = re.compile(r"(?:.*_)?(?:genes?|symbol|hgnc|ensg|ensembl)(?:_?(?:id|name|symbol))?(?:_exposure)?")
_NEARBY = re.compile("near|closest|mapped|candidate|locus|reported|overlap|priorit|annot")


def plain(name: object) -> str:
    return re.sub(r"[^a-z0-9]+", "_", str(name).lower()).strip("_")


def names_traits(column: object) -> bool:
    return bool(_TRAIT.fullmatch(plain(column))) and not _NEARBY.search(plain(column))


def names_genes(column: object) -> bool:
    """Such a column may say whose expression was measured, or only where each variant lies."""
    return bool(_GENE.fullmatch(plain(column))) and not _NEARBY.search(plain(column))


def forms_groups(codes: np.ndarray) -> bool:
    """Whether every row has a value, and the values have two rows each on average."""
    return bool((codes >= 0).all()) and 2 * len(pd.unique(codes)) <= len(codes)
