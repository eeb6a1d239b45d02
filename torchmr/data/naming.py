"""An instrument table's columns under their standard names, with its traits told apart."""

import re
from collections.abc import Mapping

import numpy as np
import pandas as pd

from torchmr.data.table import FALSE, MISSING, NUMBER, TRUE, Table, TableError, canonical
from torchmr.data.vocabulary import VARIANT_IDS, forms_groups, names_genes, names_traits, plain

Columns = Mapping[str, str | None]
SHORT = {"bx": "beta_exposure", "bxse": "se_exposure", "by": "beta_outcome", "byse": "se_outcome"}
# A locus or a bare id may be shared by different variants.
ID_NAMES = [name for name in VARIANT_IDS.split() if name not in ("locus", "id")] + ["variant_id", "variant", "varid"]
DESCRIBES_VARIANTS = re.compile(
    "allele|chr|strand|snp|rsid|variant|marker|proxy|scale|units|dropped|origin|data_source|outcome|near|closest"
    "|mapped|candidate|locus|band|consequence|func|annot|direction|note|comment|novel|imput"
)
NO_NAME = rf"{NUMBER}|^(?:[acgtid]+|no?|y|{'|'.join(map(re.escape, TRUE + FALSE + MISSING))})$"


def standard(table: Table, columns: Columns | None = None) -> Table:
    """`columns` gives the table's own column for a standard name. None for `exposure` says that it has one only."""
    if table.is_standard:
        return table
    given = {canonical(role): name for role, name in (columns or {}).items()}
    table = _renamed(table, given)
    if "exposure" not in given:
        table = _divided(table)
    table.is_standard = True
    return table


def _renamed(table: Table, given: Columns) -> Table:
    own = [canonical(column) for column in table.frame.columns]
    names = {canonical(name): role for role, name in given.items() if name is not None}
    for name in set(names) - set(own):
        table.require([name])
    names = {role: f"unused_{role}" for role in given} | names
    for name, column in zip(own, table.frame.columns, strict=True):
        parts = re.fullmatch(r"(?i)(.+?)[\s._-]+(beta|se)", str(column).strip())
        paired = parts and all(canonical(f"{parts[1]}_{kind}") in own for kind in ("beta", "se"))
        usual = f"{parts[2].lower()}_{parts[1]}" if parts and paired else SHORT.get(name)
        if usual and canonical(usual) not in (*own, *given):
            names.setdefault(name, usual)
    if "snp" not in (*table.names, *given) and (found := table.first_of(ID_NAMES)):
        names.setdefault(found, "snp")
    headings = [names.get(name, column) for name, column in zip(own, table.frame.columns, strict=True)]
    return Table(table.frame.set_axis(headings, axis=1), table.source, table.locate)


def _divided(table: Table) -> Table:
    """With `exposure` or `outcome` also saying what any column of genes, proteins or tissues does."""
    repeated = {name for name in table.names if table.names.count(name) > 1}
    others = [name for name in table.names if name not in ("exposure", "id_exposure", "snp", *repeated)]
    texts = [name for name in others if table.cells(name).dtype.kind in "OU" and not re.match("(beta|se)_", name)]
    texts += [name for name in others if names_traits(name) and table.cells(name).dtype.kind in "iu"]
    for name in filter(names_traits, texts):
        table = _split(table, name)
    # "exposure" is the name that TwoSampleMR gives to a trait without one.
    if any(name in table and set(table.codes(name)[1]) != {"exposure"} for name in _naming_columns(table)):
        return table
    rows = _filled_rows(table)
    for name in sorted(texts, key=lambda name: not names_genes(name)):
        asks = "beta_exposure" in table and not names_traits(name) and not DESCRIBES_VARIANTS.search(plain(name))
        if not names_genes(name) and not asks:
            continue
        try:
            codes, words = table.codes(name)
        except TableError:  # lists name nothing
            continue
        codes = codes[rows]
        if len(pd.unique(codes)) < 2 or (codes < 0).any() or words.str.contains(NO_NAME).all():
            continue
        if names_genes(name) and forms_groups(codes):
            return _split(table, name)
        if names_genes(name) or forms_groups(codes):
            raise TableError(ask_about(table.source, str(table.cells(name).name), words, "exposure"))
    return table


def ask_about(source: str, column: str, words: pd.Index, role: str) -> str:
    return (
        f"{source}: the column {column} ({', '.join(words[:3])}) may name different traits, which must not be pooled. "
        f"If it does, pass --column {role}={column}; if all rows are of one trait, --column {role}= with no name. "
        f"In Python, that is columns={{'{role}': '{column}'}} or columns={{'{role}': None}}."
    )


def _naming_columns(table: Table) -> list[str]:
    return ["exposure"] if "exposure" in table else ["id_exposure"]


def _filled_rows(table: Table) -> np.ndarray:
    effect = next((name for name in table.names if name.startswith("beta_")), None)
    return np.arange(0) if effect is None else np.flatnonzero(~np.isnan(table.numbers(effect)))


def _split(table: Table, column: str) -> Table:
    rows = _filled_rows(table)
    keys = {
        name: table.codes(name)[0] for name in ("exposure", "id_exposure", "outcome", "id_outcome") if name in table
    }
    known = pd.DataFrame(keys | {"all": np.zeros(len(table.frame))}).iloc[rows]
    if len(known.assign(own=table.codes(column)[0][rows]).drop_duplicates()) == len(known.drop_duplicates()):
        return table
    side, words = _side(table, column, rows), table.texts(column)
    if words.iloc[rows].isna().any():
        raise table.error(column, int(rows[words.iloc[rows].isna().argmax()]), "is missing. Name it in every row.")
    if side in table and set(table.codes(side)[1]) != {side}:
        words = table.texts(side) + ", " + words
    frame = table.frame.loc[:, [name != side for name in table.names]].assign(**{side: words.array})
    return Table(frame, table.source, table.locate)


def _side(table: Table, column: str, rows: np.ndarray) -> str:
    """A column tells outcomes apart if it says so, or if the exposure's effects repeat from group to group."""
    if re.search("outcome|disease|endpoint", column):
        return "outcome"
    if "beta_exposure" not in table or "snp" not in table or "outcome" in table:
        return "exposure"
    effects = pd.DataFrame({"snp": table.codes("snp")[0], "beta": table.numbers("beta_exposure")}).iloc[rows]
    return "outcome" if effects.duplicated().mean() >= 1 / 3 else "exposure"
