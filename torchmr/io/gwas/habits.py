"""What a header leaves open, settled from a file's first rows."""

import numpy as np
import pandas as pd

from torchmr.data.naming import ask_about
from torchmr.data.odds import look_like_odds
from torchmr.data.table import Table, TableError, canonical
from torchmr.data.vocabulary import forms_groups, names_traits
from torchmr.io.gwas.formats import PLAIN
from torchmr.io.gwas.layout import Layout
from torchmr.io.gwas.values import Cells, disagreeing, standard_table

LEAST_DISAGREEING = 10
MOST_ROUNDED_AWAY = 0.02
ROWS_OF_A_WINDOW = 200  # a gene with this many rows may be a cis window, and no annotation


@np.errstate(all="ignore")
def learn_habits(table: Table, layout: Layout) -> None:
    cells, columns = Cells(table, layout), layout.columns
    alleles = {*cells.alleles("effect_allele").dropna(), *cells.alleles("other_allele").dropna()}
    # Only 1 and 2 would be labels, as in PLINK's --recode 12.
    layout.numbered_alleles = alleles <= set("1234") and not alleles <= set("12")
    if "test" in columns and not cells.text("test").str.upper().eq("ADD").any():
        raise TableError(f"{table.source} has no rows of the additive test, ADD, in its column {columns['test']}.")
    if (cells.numbers("eaf") > 1).sum() > 1:  # a lone one, as in a row of totals, spoils only its own row
        layout.notes.append(f"{columns.pop('eaf')} has values above 1, so it is not used as a frequency.")
    if not {"p", "neg_log10_p", "ln_p"} & set(columns):
        layout.notes.append("there is no p-value column, so p comes from the effects.")
    _settle_effect(table, layout)
    gwas = standard_table(table, layout)
    _check_rounding(table, layout)
    _check_p(table.source, gwas, layout)
    _settle_scale(gwas, layout)
    _settle_traits(table, gwas, layout)


def _settle_effect(table: Table, layout: Layout) -> None:
    cells, columns = Cells(table, layout), layout.columns
    beta = cells.numbers("beta")
    if np.isnan(beta).all() and np.isfinite(cells.numbers("odds_ratio")).any():
        layout.scale = "log_odds"
    elif not {"beta", "odds_ratio"} & set(columns):
        layout.scale = "standardised"
    elif layout.format.odds_if_controls and "beta" not in layout.given and (cells.numbers("n_control") > 0).any():
        columns["odds_ratio"], layout.scale = columns.pop("beta"), "log_odds"
    elif look_like_odds(beta) and "beta" not in layout.given:
        as_odds = {("odds_ratio" if role == "beta" else role): name for role, name in columns.items()}
        wrong = [_share_disagreeing(table, layout, each) for each in (columns, as_odds)]
        if wrong[0] > 0.5 and wrong[1] < 0.2:
            layout.notes.append(f"{columns['beta']} holds odds ratios, as the p-values confirm, so it is logged.")
            columns["odds_ratio"], layout.scale = columns.pop("beta"), "log_odds"
        elif not (wrong[0] < 0.2 and wrong[1] > 0.5):
            raise TableError(
                f"{table.source}: {columns['beta']} is all positive and centred on 1, like an odds ratio. Say which it "
                f"is, with --column odds_ratio={columns['beta']} or --column beta={columns['beta']}."
            )


def _share_disagreeing(table: Table, layout: Layout, columns: dict[str, str]) -> float:
    return float(disagreeing(standard_table(table, Layout(layout.format, columns, None))).mean())


def _check_rounding(table: Table, layout: Layout) -> None:
    """A standard error cannot come from the p-value of an effect that was rounded to nothing."""
    cells = Cells(table, layout)
    if any(np.isfinite(cells.numbers(role)).any() for role in ("se", "ci_low")):
        return
    lost = ((cells.numbers("beta") == 0) | (cells.numbers("odds_ratio") == 1)) & (cells.neg_log10_p() > 0.005)
    if lost.mean() > MOST_ROUNDED_AWAY:
        raise TableError(
            f"{table.source} has no standard errors, and {lost.sum():,} of its first {len(lost):,} effects are rounded "
            "to no effect, so that none can be derived. Leaving them out would bias the estimate. Use a file with "
            "more digits, standard errors or intervals."
        )


def _check_p(source: str, gwas: pd.DataFrame, layout: Layout) -> None:
    wrong = disagreeing(gwas)
    telling = (gwas["neg_log10_p"] > 2) | ((gwas["beta"] / gwas["se"]).abs() > 2.6)
    if wrong[telling].sum() > max(LEAST_DISAGREEING, telling.sum() / 2):
        raise TableError(
            f"{source}: p disagrees with beta/se in most rows where either is significant, such as "
            f"{gwas['snp'][wrong & telling].iloc[0]}. Check the columns and the standard error's scale. To work "
            "from the p-values, use columns={'se': None} (--column se=); for the reverse, name p."
        )
    if wrong.any():
        layout.notes.append(
            f"p disagrees with beta/se in {wrong.sum():,} of the first {len(gwas):,} rows, such as "
            f"{gwas['snp'][wrong].iloc[0]}. Check the columns and the scale of the standard error."
        )


def _settle_scale(gwas: pd.DataFrame, layout: Layout) -> None:
    """A case-control study may have been fitted as a linear model, whose errors are k(1 − k) times the logistic's."""
    if layout.case_share is None or layout.scale != "log_odds":
        return
    variance, frequency = layout.case_share * (1 - layout.case_share), gwas["eaf"].fillna(0.5)
    ratio = gwas["se"] * np.sqrt(2 * frequency * (1 - frequency) * gwas["n"] * variance)
    if ratio.notna().any() and ratio.median() < np.sqrt(variance):  # halfway, on the log scale
        layout.scale = "linear"


def _settle_traits(table: Table, gwas: pd.DataFrame, layout: Layout) -> None:
    """Take a column of genes for the traits, unless it only says where each variant lies."""
    for column in layout.groupings if len(gwas) else ():
        codes, words = table.codes(canonical(column))
        codes = codes[gwas.index]
        if "trait" in layout.columns:
            pairs = pd.DataFrame({"trait": gwas["trait"], "other": codes}).drop_duplicates()
            if names_traits(column) and pairs["trait"].duplicated().any():
                raise TableError(
                    f"{table.source} tells its traits apart by both {layout.columns['trait']} and {column}. Join them "
                    "into one column, and name it with --column trait=NAME."
                )
            continue
        if (codes < 0).any():
            continue
        records = gwas[["snp", "effect_allele", "other_allele", "beta"]].assign(gene=codes).dropna(subset="beta")
        records = records.drop_duplicates(["snp", "beta"]).drop_duplicates(["snp", "gene"])
        measured_again = records.duplicated(["snp", "effect_allele", "other_allele"]).mean() > 0.01
        chosen = (gwas["neg_log10_p"] > 4).mean() > 0.5
        if measured_again or len(words) == 1 or (chosen and forms_groups(codes)):
            layout.columns["trait"] = column
            gwas = standard_table(table, layout)
        elif layout.format is PLAIN and (chosen or len(codes) >= ROWS_OF_A_WINDOW * len(words)):
            raise TableError(ask_about(table.source, column, words, "trait"))
