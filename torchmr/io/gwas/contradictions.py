"""Numbers that contradict their labels, in a whole file or in one of its chromosomes or traits."""

import numpy as np
import pandas as pd

from torchmr.data.odds import look_like_odds
from torchmr.data.table import Table, TableError
from torchmr.io.gwas.layout import Layout
from torchmr.io.gwas.values import Cells, disagreeing, standard_table

LEAST_DISAGREEING = 10
MOST_ROUNDED_AWAY = 0.02
LEAST_PART = 100  # rows, for a part to be judged by its effects alone


@np.errstate(all="ignore")
def check_numbers(table: Table, layout: Layout) -> pd.DataFrame:
    """Refuse the file, or give these rows of it as a standard table."""
    gwas = standard_table(table, layout, judged=False)
    beta, se, p = (gwas[name].to_numpy() for name in ("beta", "se", "neg_log10_p"))
    wrong, telling = disagreeing(gwas), (p > 2) | (np.abs(beta / se) > 2.6)
    # A standard error cannot come from the p-value of an effect that was rounded to nothing.
    lost = (beta == 0) & np.isnan(se) & (p > 0.005)

    parts = {"": np.arange(len(gwas))}
    for column, words in (("chrom", " of chromosome"), ("trait", " of")):
        if column in gwas and gwas[column].nunique() > 1:
            groups = gwas.groupby(column).indices.items()
            parts |= {f"{words} {name}": np.asarray(rows) for name, rows in groups if len(rows) > LEAST_DISAGREEING}
    for part, rows in parts.items():
        large = not part or len(rows) >= LEAST_PART
        rounded = large and lost[rows].sum() > MOST_ROUNDED_AWAY * len(rows)
        if rounded and not np.isfinite(Cells(table, layout).numbers("se")[gwas.index[rows]]).any():
            raise TableError(
                f"{table.source} has no standard errors, and {lost[rows].mean():.0%} of the effects{part} are "
                "rounded to no effect, so that none can be derived. Leaving them out would bias the estimate. Use "
                "a file with more digits, standard errors or intervals."
            )
        for among, least in ((rows[telling[rows]], LEAST_DISAGREEING), (rows, 2)):
            if wrong[among].sum() > max(least, len(among) / 2):
                raise TableError(
                    f"{table.source}: p disagrees with beta/se in most rows{part} where either is significant, such as "
                    f"{gwas['snp'].iloc[among[wrong[among]][0]]}. Check the columns, their rounding and the "
                    "standard error's scale. To work from the p-values, use columns={'se': None} (--column se=); "
                    "for the reverse, name p."
                )
        if part and large and look_like_odds(beta[rows]) and not look_like_odds(beta):
            raise TableError(f"{table.source}: the effects{part} are all near 1, like odds ratios, and others are not.")
    return gwas


def check_repeats(table: Table, layout: Layout, unused: list[str]) -> None:
    """Given all the rows of a few variants. A filter on p would leave a mixture of the analyses, and no repeats."""
    gwas = standard_table(table, layout, judged=False).dropna(subset=["snp", "neg_log10_p"])
    variant = [name for name in ("snp", "chrom", "pos", "effect_allele", "other_allele", "trait") if name in gwas]
    records = gwas.drop_duplicates([*variant, "beta", "z"])
    again = records["snp"][records.duplicated(variant)].unique()
    if len(again) > 1:
        raise TableError(
            f"{table.source} lists its variants, such as {again[0]}, more than once with different effects, so it "
            "holds several analyses. Name the column that tells them apart, with --column trait=NAME. Its "
            f"other columns are: {', '.join(unused[:20]) or 'none'}."
        )
