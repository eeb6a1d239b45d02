"""The LD score files that ldsc publishes and writes."""

import glob
import os
import re
from pathlib import Path

import pandas as pd

from torchmr.data.table import TableError
from torchmr.io.gwas.values import chromosomes
from torchmr.io.tables import File, read_table

SUFFIX = r"\.l2\.ldscore(\.\w+)?$"


def read_ld_scores(source: File) -> pd.DataFrame:
    """From a folder, a prefix or one file. `attrs["M"]` is the sum of the .l2.M_5_50 files beside them."""
    text = os.path.expanduser(source)
    start = glob.escape(os.path.join(text, "") if os.path.isdir(text) else text).replace("{chrom}", "*")
    found = [file for file in glob.glob(start + "*") if re.search(SUFFIX, file)]
    # A prefix is followed by a chromosome's number. The published folder also has a 6_old.
    files = [
        file for file in found if re.fullmatch(r"[._]?(chr)?\d*", re.sub(SUFFIX, "", file)[len(text) :].lstrip("/"))
    ]
    files = files or [file for file in found if "_old." not in file]
    if not files:
        raise FileNotFoundError(f"There are no .l2.ldscore files at {source}.")
    parts, m = [], 0.0
    for file in files:
        table, counts = read_table(file, ("chr", "snp", "bp", "l2")), Path(re.sub(SUFFIX, ".l2.M_5_50", file))
        table.require(["chr", "snp", "bp", "l2"])
        columns = {"snp": table.texts("snp"), "chrom": chromosomes(table.texts("chr"))}
        part = pd.DataFrame(columns | {"pos": table.numbers("bp", whole=True), "ld_score": table.numbers("l2")})
        parts.append(part[~table.commented()].dropna())
        try:
            m += float(counts.read_text(encoding="utf-8-sig"))
        except (FileNotFoundError, ValueError):
            raise TableError(f"{file} needs {counts.name} beside it, with the one number of its variants.") from None
    scores = pd.concat(parts).astype({"pos": "int64"})
    if 2 * scores["snp"].duplicated().sum() >= len(scores):
        raise TableError(f"{source} holds no LD scores, or several sets of them. Give the prefix of one.")
    scores = scores.drop_duplicates("snp", keep=False)
    scores = scores.sort_values(["chrom", "pos"], key=lambda own: pd.to_numeric(own, "coerce"), ignore_index=True)
    scores.attrs["M"] = m
    return scores
