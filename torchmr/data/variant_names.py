"""Matching labelled values, such as an LD matrix's rows or a score's weights, to variants by name and allele."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from torchmr.data.labels import Labels
from torchmr.data.table import canonical

# TwoSampleMR writes rs1_A_G and PLINK rs1_A, each with the counted allele first.
WITH_ALLELES = r"^(?P<name>rs\d+|.+?)_(?P<counted>[acgt]+)(?:_(?P<other>[acgt]+))?$"
COMPLEMENTS = {"a": "t", "c": "g", "g": "c", "t": "a"}


def aligned_matrix(matrix: pd.DataFrame, labels: Mapping[str, Labels]) -> np.ndarray:
    """An LD matrix as [..., snp, snp], in the order of some variants and signed for their effect alleles."""
    names = [name for name in ("snp", "effect_allele", "other_allele") if name in labels]
    codes = np.stack(np.broadcast_arrays(*(labels[name].codes for name in names)), -1)
    named = codes[..., 0] >= 0
    distinct, which = np.unique(codes[named], axis=0, return_inverse=True)
    variants = pd.DataFrame({name: labels[name].text(own) for name, own in zip(names, distinct.T, strict=True)})
    (rows, row_signs), (columns, column_signs) = np.zeros((2, 2, *named.shape), dtype=np.int64)
    for axis, places, signs in zip(matrix.axes, (rows, columns), (row_signs, column_signs), strict=True):
        places[named], signs[named] = (each[which.ravel()] for each in find_variants(axis, variants, "The LD matrix"))
    values = matrix.to_numpy(float)[rows[..., None], columns[..., None, :]]
    return values * row_signs[..., None] * column_signs[..., None, :]


def find_variants(labels: pd.Index, variants: pd.DataFrame, what: str) -> tuple[np.ndarray, np.ndarray]:
    """Each variant's place among the labels, and -1 where that is for its other allele, else 1.

    `variants` has `snp`, and `effect_allele` and `other_allele` where they are known.
    """
    ours = variants.reindex(columns=["snp", "effect_allele", "other_allele"]).map(canonical, na_action="ignore")
    ours, theirs = ours.astype("str").reset_index(drop=True), pd.Series(labels.map(canonical), dtype="str")
    if not theirs.is_unique:
        raise ValueError(f"{what} has {labels[int(theirs.duplicated().argmax())]} more than once.")
    places, signs = pd.Index(theirs).get_indexer(pd.Index(ours["snp"])), np.ones(len(ours))
    if (places >= 0).all():
        return places, signs

    lacking = ours[places < 0]
    spelled = lacking["snp"].str.extract(WITH_ALLELES).set_axis(lacking.columns, axis=1)
    lacking = lacking.mask(spelled["snp"].notna() & lacking["effect_allele"].isna(), spelled, axis=0)
    offered = theirs.str.extract(WITH_ALLELES)
    offered = offered.assign(name=offered["name"].fillna(theirs), place=np.arange(len(theirs)))
    both = lacking.reset_index().merge(offered, left_on="snp", right_on="name")
    both["sign"] = [
        _sign(*alleles) for alleles in both[["effect_allele", "other_allele", "counted", "other"]].to_numpy()
    ]
    found = both[both["sign"] != 0].sort_values("sign", ascending=False).drop_duplicates("index")
    places[found["index"]], signs[found["index"]] = found["place"], found["sign"]
    if (places < 0).any():
        row = int(places.argmin())
        name, named = variants["snp"].iloc[row], both[both["index"] == row]
        if named.empty:
            raise ValueError(f"{what} has no variant {name}.")
        problem = (
            "the data do not say its effect allele" if named["effect_allele"].isna().all() else "its alleles differ"
        )
        raise ValueError(f"{what} has {labels[named['place'].iloc[0]]}, but {problem}, so its sign is not known.")
    return places, signs


def _sign(effect: str | float, other: str | float, counted: str | float, uncounted: str | float) -> int:
    if not isinstance(counted, str):
        return 1
    readings = [(counted, uncounted)]
    if isinstance(uncounted, str) and isinstance(other, str):  # only two alleles can show the other strand
        readings.append((COMPLEMENTS.get(counted, ""), COMPLEMENTS.get(uncounted, "")))
    for first, second in readings:
        if first == effect and (second == other or not (isinstance(second, str) and isinstance(other, str))):
            return 1
        if (second == effect and (first == other or not isinstance(other, str))) or (
            first == other and not isinstance(second, str)
        ):
            return -1
    return 0
