"""What a header leaves open, settled from a file's first rows."""

import numpy as np
import pandas as pd

from torchmr.data.odds import look_like_odds
from torchmr.data.table import Table, TableError, canonical
from torchmr.data.vocabulary import divides, is_unknown, names_context, names_genes, question, verdict
from torchmr.io.gwas.contradictions import check_numbers
from torchmr.io.gwas.formats import PLAIN
from torchmr.io.gwas.layout import Layout
from torchmr.io.gwas.values import Cells, disagreeing, standard_table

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
    gwas = check_numbers(table, layout)
    _check_other_effect_alleles(table, gwas, layout)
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
    elif layout.format.odds_if_controls and "n_case" in columns and not (cells.numbers("n_control") > 0).any():
        columns.setdefault("n", columns.pop("n_case"))  # a quantitative trait's people are all listed as cases
    elif (beta > 0).any() and not (beta <= 0).any() and "beta" not in layout.given:
        as_odds = {("odds_ratio" if role == "beta" else role): name for role, name in columns.items()}
        wrong = [_share_disagreeing(table, layout, each) for each in (columns, as_odds)]
        if wrong[0] > 0.5 and wrong[1] < 0.2:
            layout.notes.append(f"{columns['beta']} holds odds ratios, as the p-values confirm, so it is logged.")
            columns["odds_ratio"], layout.scale = columns.pop("beta"), "log_odds"
        elif look_like_odds(beta) and not (wrong[0] < 0.2 and wrong[1] > 0.5):
            raise TableError(
                f"{table.source}: {columns['beta']} is all positive and near 1, like an odds ratio. Say which it "
                f"is, with --column odds_ratio={columns['beta']} or --column beta={columns['beta']}."
            )


def _share_disagreeing(table: Table, layout: Layout, columns: dict[str, str]) -> float:
    return float(disagreeing(standard_table(table, Layout(layout.format, columns, None), judged=False)).mean())


def _check_other_effect_alleles(table: Table, gwas: pd.DataFrame, layout: Layout) -> None:
    """A program's output that was given an effect allele of its own is no longer in that program's layout."""
    for column in layout.rival_alleles:
        theirs = table.texts(canonical(column)).str.upper().replace("TRUE", "T").astype("string")
        if (theirs[gwas.index] != gwas["effect_allele"]).fillna(False).mean() > 0.05:
            raise TableError(
                f"{table.source} looks like {layout.format.name}, but its column {column} names another effect allele "
                "than that layout has. Say which the effects are for, with --column effect_allele=NAME."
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
    """Add to the traits' names each column that tells traits apart, and none that only describes the variants."""
    chosen = (gwas["neg_log10_p"] > 4).mean() > 0.5
    for column in layout.groupings if len(gwas) else ():
        if is_unknown(column) and column not in layout.certain_groupings and not chosen:
            continue
        try:
            codes, words = table.codes(canonical(column))
        except TableError:  # lists name nothing
            continue
        codes, known = codes[gwas.index], [table.codes(canonical(name))[0][gwas.index] for name in layout.trait_columns]
        found: str
        if column in layout.certain_groupings:
            found = "traits" if divides(codes, known) else "annotation"
        elif names_genes(column) and _measured_again(gwas, codes, known):
            found = "traits"
        elif any(divides(own, []) and not names_context(n) for own, n in zip(known, layout.trait_columns, strict=True)):
            found = "annotation"  # the traits are named already
        elif names_genes(column) and len(words) == 1 and all(map(names_context, layout.trait_columns)):
            found = "traits" if (codes >= 0).all() else "annotation"  # the other genes may come later
        elif chosen:
            found = verdict(column, codes, words) if divides(codes, known) else "annotation"
        else:
            windows = len(words) > 1 and (codes >= 0).all() and len(codes) >= ROWS_OF_A_WINDOW * len(words)
            found = "unclear" if windows else "annotation"
        if found == "traits":
            layout.columns[f"trait_{len(known) + 1}" if known else "trait"] = column
        elif found == "unclear" and layout.format is PLAIN:
            raise TableError(question(table.source, column, words, "trait"))


def _measured_again(gwas: pd.DataFrame, genes: np.ndarray, known: list[np.ndarray]) -> bool:
    """Whether variants have other effects under other genes."""
    traits = {f"known_{place}": codes for place, codes in enumerate(known)}
    records = gwas[["snp", "effect_allele", "other_allele", "beta"]].assign(gene=genes, **traits).dropna(subset="beta")
    records = records.drop_duplicates(["snp", "beta"]).drop_duplicates(["snp", "gene", *traits])
    return bool(records.duplicated(["snp", "effect_allele", "other_allele", *traits]).mean() > 0.01)
