"""An instrument table's columns under their standard names, with its traits told apart."""

import re
from collections.abc import Mapping

import numpy as np
import pandas as pd

from torchmr.data import vocabulary
from torchmr.data.table import Table, TableError, canonical
from torchmr.data.vocabulary import VARIANT_IDS, names_genes, names_traits

Columns = Mapping[str, str | None]
SHORT = {"bx": "beta_exposure", "bxse": "se_exposure", "by": "beta_outcome", "byse": "se_outcome"}
# A locus or a bare id may be shared by different variants.
ID_NAMES = [name for name in VARIANT_IDS.split() if name not in ("locus", "id")] + ["variant_id", "variant", "varid"]
SIDES = ("exposure", "id_exposure", "outcome", "id_outcome")
RATIOS = ("or", "odds_ratio", "hr", "hazard_ratio")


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
    for name in (name for name in names if name in RATIOS and names[name].startswith("beta")):
        raise TableError(f"{table.source}: {name} holds ratios, and {names[name]} needs their logarithms.")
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
    own = [name for name in table.names if name not in (*SIDES, "snp") and table.names.count(name) == 1]
    texts = [name for name in own if table.cells(name).dtype.kind in "OUiu" and not re.match("(beta|se)_", name)]
    # "exposure" is the name that TwoSampleMR gives to a trait without one.
    named = set(table.codes("exposure")[1]) != {"exposure"} if "exposure" in table else "id_exposure" in table
    for name in filter(names_traits, texts):
        if _divides(table, name) and not table.codes(name)[1].str.match(r"p\.\(?[A-Z]").any():  # a changed amino acid
            side = _side(table, name)
            table = _split(table, name, side)
            if side == "exposure" and not vocabulary.names_context(name):
                named = True
    if named:
        return table
    unknown = [name for name in texts if vocabulary.is_unknown(name) and "beta_exposure" in table]
    for name in [*filter(names_genes, texts), *unknown]:
        try:
            codes, words = table.codes(name)
        except TableError:  # lists name nothing
            continue
        found = vocabulary.verdict(name, codes[_filled_rows(table)], words)
        if found == "traits":
            return _split(table, name, "exposure") if _divides(table, name) else table
        if found == "unclear" and _divides(table, name):
            raise TableError(vocabulary.question(table.source, str(table.cells(name).name), words, "exposure"))
    return table


def _divides(table: Table, column: str) -> bool:
    rows = _filled_rows(table)
    return vocabulary.divides(table.codes(column)[0][rows], [table.codes(s)[0][rows] for s in SIDES if s in table])


def _filled_rows(table: Table) -> np.ndarray:
    effect = next((name for name in table.names if name.startswith("beta_")), None)
    return np.arange(0) if effect is None else np.flatnonzero(~np.isnan(table.numbers(effect)))


def _split(table: Table, column: str, side: str) -> Table:
    rows, words = _filled_rows(table), table.texts(column)
    if words.iloc[rows].isna().any():
        raise table.error(column, int(rows[words.iloc[rows].isna().argmax()]), "is missing. Name it in every row.")
    if side in table and set(table.codes(side)[1]) != {side}:
        words = table.texts(side) + ", " + words
    frame = table.frame.loc[:, [name != side for name in table.names]].assign(**{side: words.array})
    return Table(frame, table.source, table.locate)


def _side(table: Table, column: str) -> str:
    """A column tells outcomes apart if it says so, or if the exposure's effects repeat from group to group."""
    if re.search("outcome|disease|cancer|endpoint", column):
        return "outcome"
    if "beta_exposure" not in table or "snp" not in table or "outcome" in table:
        return "exposure"
    effects = pd.DataFrame({"snp": table.codes("snp")[0], "beta": table.numbers("beta_exposure")}).dropna()
    return "outcome" if effects.duplicated().mean() >= 1 / 3 else "exposure"
