"""What a column's name says, alike in an instrument table and in a GWAS file."""

import re
from collections.abc import Sequence
from typing import Literal

import numpy as np
import pandas as pd

from torchmr.data.table import FALSE, MISSING, NUMBER, TRUE

VARIANT_IDS = "rsid rsids rs_id rs_number snp snpid snp_id markername marker_name markerid marker id locus"
_TRAIT = re.compile(
    r"(?:.*_)?(?:traits?|pheno(?:type)?|proteins?|probe(?:set)?|aptamer|somamer|seq_?id|assay|olink|uniprot|analyte"
    r"|metabolite|biomarker|cytokine|taxon|risk_factor|cpg|tissue|cell_?type|target|egene|disease|cancer|endpoint)"
    r"(?:_?(?:id|name|symbol|gene))?(?:_exposure|_outcome)?|(?:exposure|outcome)(?:_name)?"
)
_GENE = re.compile(r"(?:.*_)?(?:genes?|symbol|hgnc|ensg|ensembl|entrez)(?:_?(?:id|name|symbol))?(?:_exposure)?")
_NEARBY = re.compile("near|closest|mapped|candidate|locus|reported|overlap|priorit|annot|other|associated|previous")
_OF_VARIANTS = re.compile(
    "allele|chr|strand|snp|rsid|variant|(?<!bio)marker|proxy|scale|units|dropped|origin|data_source|outcome|band"
    f"|consequence|func|change|type|direction|note|comment|novel|imput|{_NEARBY.pattern}"
)
_NO_NAME = rf"{NUMBER}|^(?:[acgtid/>]+|no?|y|{'|'.join(map(re.escape, TRUE + FALSE + MISSING))})$"


def plain(name: object) -> str:
    return re.sub(r"[^a-z0-9]+", "_", str(name).lower()).strip("_")


def names_traits(column: object) -> bool:
    return bool(_TRAIT.fullmatch(plain(column))) and not _NEARBY.search(plain(column))


def names_context(column: object) -> bool:
    """Whether it says where something was measured, and not what."""
    return bool(re.search("tissue|cell", plain(column)))


def names_genes(column: object) -> bool:
    """Such a column may say whose expression was measured, or only where each variant lies."""
    return bool(_GENE.fullmatch(plain(column))) and not _NEARBY.search(plain(column))


def is_unknown(column: object) -> bool:
    return not (names_traits(column) or names_genes(column) or _OF_VARIANTS.search(plain(column)))


def divides(codes: np.ndarray, known: Sequence[np.ndarray]) -> bool:
    """Whether a column tells apart any rows that the `known` columns do not."""
    rows = pd.DataFrame(dict(enumerate([np.zeros(len(codes)), *known])))
    return len(rows.assign(own=codes).drop_duplicates()) > len(rows.drop_duplicates())


def verdict(column: str, codes: np.ndarray, words: pd.Index) -> Literal["traits", "unclear", "annotation"]:
    """What a column of genes, or an unknown one, is among chosen instruments. A code of -1 is an empty cell."""
    filled = codes[codes >= 0]
    distinct, genes = len(pd.unique(filled)), names_genes(column)
    if distinct < 2 or (not genes and words.str.contains(_NO_NAME).all()):
        return "annotation"
    if len(filled) < len(codes):
        # Merged cells name a group only in its first row.
        merged = genes and codes[0] >= 0 and distinct == len(filled) <= len(codes) / 2
        return "unclear" if merged else "annotation"
    if 2 * distinct <= len(codes):
        return "traits" if genes else "unclear"
    return "unclear" if genes else "annotation"


def question(source: str, column: str, words: pd.Index, role: str) -> str:
    return (
        f"{source}: the column {column} ({', '.join(words[:3])}) may name different traits, which must not be pooled. "
        f"If it does, pass --column {role}={column}; if all rows are of one trait, --column {role}= with no name. "
        f"In Python, that is columns={{'{role}': '{column}'}} or columns={{'{role}': None}}."
    )
