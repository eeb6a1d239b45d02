"""From a file's cells to the standard GWAS table."""

import math
import zlib
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from scipy import special

from torchmr.data.table import MISSING, Table
from torchmr.io.gwas.formats import SSF
from torchmr.io.gwas.layout import Layout

COLUMNS = ("snp", "chrom", "pos", "effect_allele", "other_allele", "beta", "se", "eaf", "neg_log10_p", "n")
# Columns that a table has only if some row needs them. `z` is there until a frequency turns it into an effect.
OCCASIONAL = ("other_ids", "z", "dropped")
NO_PLACE, LAST_POSITION = -1, 2**32 - 1
LN_10, Z_95 = math.log(10), 1.959963984540054
CHROMOSOMES = {"23": "X", "24": "Y", "25": "X", "XY": "X", "PAR1": "X", "PAR2": "X", "26": "MT", "M": "MT"}
# Where programs stop: 2.2e-16, the smallest normal double, and the smallest of all. Whole powers from 1e-30 count too.
CAPS = (15.66, 307.65, 323.31)
VARIANT = (
    r"^(?:chr)?(?P<chrom>[0-9]{1,2}|[XYM]T?)[:_](?P<pos>[0-9]{1,10})(?:[:_](?P<ref>[A-Za-z]+)[:_/](?P<alt>[A-Za-z]+))?"
)


def p_of_z(z: np.ndarray) -> np.ndarray:
    """Two-sided −log10 p."""
    return np.abs((special.log_ndtr(-np.abs(z)) + math.log(2)) / LN_10)


def z_of_p(neg_log10_p: np.ndarray) -> np.ndarray:
    return -special.ndtri_exp(-neg_log10_p * LN_10 - math.log(2))


def chromosomes(names: pd.Series) -> pd.Series:
    codes, found = pd.factorize(names)
    return pd.Series(pd.array([*map(_chromosome, found.tolist()), None], dtype="string").take(codes))


def _chromosome(written: object) -> str:
    name = str(written).upper().removeprefix("CHR")
    with suppress(ValueError):  # a spreadsheet writes 1 as 1.0 or 1.00E+00
        name = f"{float(name):g}".lstrip("0")
    return CHROMOSOMES.get(name, name)


def place_keys(chrom: pd.Series, pos: pd.Series) -> np.ndarray:
    """A whole number for each chromosome and position, which grows by one along a chromosome."""
    codes, names = pd.factorize(chrom)
    starts = np.array([*(zlib.crc32(name.encode()) >> 1 for name in names), 0], dtype=np.int64)[codes] << 32
    positions = pos.to_numpy(np.int64, na_value=NO_PLACE)
    return np.where((codes < 0) | (positions < 0), NO_PLACE, starts + positions)


class Cells:
    """A part of a file, by role."""

    def __init__(self, table: Table, layout: Layout) -> None:
        self.table, self.layout, self.rows = table, layout, len(table.frame)
        spelled = dict(zip(table.frame.columns, table.names, strict=True))
        self.names = {role: spelled[name] for role, name in layout.columns.items()}

    def numbers(self, role: str) -> np.ndarray:
        if role not in self.names:
            return np.full(self.rows, np.nan)
        return self.table.numbers(
            self.names[role], whole=role == "pos" or role.split("_")[0] == "n", bounds=role == "p"
        )

    def text(self, role: str, missing: tuple[str, ...] = MISSING) -> pd.Series:
        if role not in self.names:
            return pd.Series(pd.NA, index=range(self.rows), dtype="string")
        cells = self.table.cells(self.names[role]).astype("string").str.strip().reset_index(drop=True)
        return cells.mask(cells.str.lower().isin(missing))

    def alleles(self, role: str) -> pd.Series:
        # A dash is an absent sequence. Spreadsheets and R turn the allele T into TRUE.
        cells = self.text(role, tuple(word for word in MISSING if word != "-")).str.upper()
        return cells.replace(
            {"TRUE": "T"} | (dict(zip("1234", "ACGT", strict=True)) if self.layout.numbered_alleles else {})
        )

    def neg_log10_p(self) -> np.ndarray:
        p, logged = self.numbers("p"), np.abs(_first(self.numbers("neg_log10_p"), self.numbers("ln_p") / LN_10))
        p = np.where(p == -9, np.nan, p)  # PLINK's and GWAMA's code for missing
        wrong = (p < 0) | (p > 1.001)
        if wrong.any():
            raise self.table.error(
                self.names["p"], int(wrong.argmax()), "is not a p-value. If it is -log10 p, say so in columns=."
            )
        found, tiny = np.abs(np.log10(p)), np.flatnonzero(p < 1e-300)
        if len(tiny):  # a double cannot hold these, but their text does
            parts = self.text("p").iloc[tiny].str.replace(",", ".").str.extract(r"^([\d.]+)[eE](-\d+)$").astype(float)
            found[tiny] = _first(-np.log10(parts[0].to_numpy()) - parts[1].to_numpy(), found[tiny])
        return _first(logged, found)


def _first(*choices: np.ndarray) -> np.ndarray:
    """The first finite value in each row."""
    chosen = np.where(np.isfinite(choices[0]), choices[0], np.nan)
    for other in choices[1:]:
        chosen = np.where(np.isnan(chosen) & np.isfinite(other), other, chosen)
    return chosen


@np.errstate(all="ignore")
def standard_table(table: Table, layout: Layout, judged: bool = True) -> pd.DataFrame:
    """With `judged`, a row whose own numbers contradict each other is left without an effect."""
    cells = Cells(table, layout)
    columns: dict[str, Any] = {**identity(cells), **_statistics(cells)}
    columns["dropped"] = _drop_unusable(columns, cells, judged)
    frame = pd.DataFrame({name: columns[name] for name in (*COLUMNS, *OCCASIONAL)})
    if "trait" in layout.columns:
        first, *others = (cells.text(role, ("",)) for role in layout.columns if role.startswith("trait"))
        frame["trait"] = first.str.cat(pd.concat(others, axis=1), sep=", ") if others else first
    # The other rows of PLINK and REGENIE are covariates, or other models.
    return frame[cells.text("test").str.upper().eq("ADD").fillna(False)] if "test" in layout.columns else frame


def lists_ids(ids: pa.Array) -> pa.Array:
    return pc.or_(pc.match_substring(ids, ","), pc.match_substring(ids, ";"))


def first_and_other_ids(ids: pd.Series) -> tuple[pd.Series, pd.Series]:
    """A cell may list several ids of one variant. The others stay together, between commas."""
    if not pc.any(lists_ids(pa.array(ids))).as_py():
        return ids, pd.Series(pa.nulls(len(ids), pa.large_string()), ids.index, "string")
    listed = ids.str.replace(r"\s*[,;]\s*", ",", regex=True).str.strip(",")
    others = listed.str.replace("^[^,]*,?(.*)$", r"\1", regex=True)
    return listed.str.replace(",.*", "", regex=True), others.mask(others == "")


def each_other_id(other_ids: pa.Array | pa.ChunkedArray) -> tuple[np.ndarray, pa.Array]:
    """The ids of an `other_ids` column one by one, after their rows."""
    lists = pc.split_pattern(other_ids, ",")
    return pc.list_parent_indices(lists).to_numpy(), pc.list_flatten(lists)


def standardised(z: np.ndarray, frequency: np.ndarray, n: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The effect and its error, per standard deviation of the trait."""
    se = 1 / np.sqrt(np.where((frequency > 0) & (frequency < 1), 2 * frequency * (1 - frequency), np.nan) * (n + z**2))
    return z * se, se


def spelled_places(ids: pd.Series) -> pd.DataFrame:
    """The `chrom`, `pos`, `ref` and `alt` of ids such as 1:100:A:G."""
    parts = ids.astype(pd.ArrowDtype(pa.string())).str.extract(VARIANT).astype("string").replace("", pd.NA)
    return parts.astype({"pos": "Int64"})


def identity(cells: Cells) -> dict[str, pd.Series]:
    layout, snp = cells.layout, cells.text("snp")
    snp = snp.str.replace("RS", "rs", regex=False) if snp.str.startswith("RS").any() else snp
    snp, other_ids = first_and_other_ids(snp)
    variant = cells.text("variant")
    chrom, places = cells.text("chrom"), cells.numbers("pos")
    if (np.abs(places) > LAST_POSITION).any():
        raise cells.table.error(cells.names["pos"], int((np.abs(places) > LAST_POSITION).argmax()), "is no position.")
    pos = pd.Series(places).round().astype("Int64")
    effect, other = cells.alleles("effect_allele"), cells.alleles("other_allele")
    if layout.format.alleles_in_variant or not {"chrom", "pos"} <= set(layout.columns):
        parts = spelled_places(variant.fillna(snp))
        chrom, pos = chrom.fillna(parts["chrom"]), pos.fillna(parts["pos"])
        if layout.format.alleles_in_variant:
            effect, other = parts["alt"].str.upper(), parts["ref"].str.upper()
    if {"ref", "alt"} <= set(layout.columns) and "other_allele" not in layout.columns:
        ref, alt = cells.alleles("ref"), cells.alleles("alt")
        other = ref.mask((effect == ref).fillna(False), alt)
    if layout.format is SSF:  # which numbers the chromosomes unlike PLINK
        chrom = chrom.replace("25", "MT")
    chrom, snp = chromosomes(chrom), snp.fillna(variant)
    if snp.isna().any():
        snp = snp.fillna(chrom + ":" + pos.astype("string"))
    return {
        "snp": snp,
        "chrom": chrom,
        "pos": pos,
        "effect_allele": effect,
        "other_allele": other,
        "other_ids": other_ids,
    }


def _statistics(cells: Cells) -> dict[str, np.ndarray]:
    layout, odds, z, reported = cells.layout, cells.numbers("odds_ratio"), cells.numbers("z"), cells.neg_log10_p()
    if (odds < 0).any():
        raise cells.table.error(
            cells.names["odds_ratio"], int((odds < 0).argmax()), "is not an odds ratio, which is positive."
        )
    n = _first(
        cells.numbers("n"),
        cells.numbers("n_case") + cells.numbers("n_control"),
        np.full(cells.rows, layout.n or np.nan),
    )
    eaf = _first(cells.numbers("eaf"), cells.numbers("allele_count") / (2 * n))
    eaf = np.where((eaf >= 0) & (eaf <= 1), eaf, np.nan)
    beta, se = _first(cells.numbers("beta"), np.log(odds)), cells.numbers("se")
    if np.isnan(se).any():
        low, high = cells.numbers("ci_low"), cells.numbers("ci_high")
        if "ci" in cells.names:
            low, high = cells.text("ci").str.extract(r"^(\d+\.?\d*),(\d+\.?\d*)$").to_numpy(float, na_value=np.nan).T
        # An interval belongs to the odds ratio if it holds that, and otherwise to beta.
        width = np.where((low <= odds) & (odds <= high) & (low > 0), np.log(high / low), high - low)
        derived = _first(width / (2 * Z_95), np.abs(beta / z), np.abs(beta) / z_of_p(reported))
        se = _first(se, np.where(derived > 0, derived, np.nan))
    only_z = not {"beta", "odds_ratio"} & set(layout.columns)
    if only_z:
        beta, se = standardised(z, _first(eaf, cells.numbers("maf")), n)
    # Only rows whose p is missing or capped need their own.
    capped = (np.abs(reported[:, None] - CAPS) < 0.011).any(1) | (
        (reported >= 30) & (np.abs(reported - reported.round()) < 1e-9)
    )
    if "p" in cells.names and cells.table.cells(cells.names["p"]).dtype.kind != "f":
        capped |= (
            cells.table.cells(cells.names["p"])
            .astype("string")
            .str.lstrip()
            .str.startswith(("<", "≤"))
            .to_numpy(bool, na_value=False)
        )
    # Some converters store a p of 0 as 1.
    rows = np.flatnonzero(np.isnan(reported) | capped | ((reported == 0) & (np.abs(beta) > 8 * se)))
    implied = p_of_z(_first(beta[rows] / np.where(se[rows] > 0, se[rows], np.nan), z[rows]))
    reported[rows] = np.where(reported[rows] + 0.5 >= implied, reported[rows], _first(implied, reported[rows]))
    waiting = np.where(only_z & np.isnan(beta), z, np.nan)
    return {"beta": _first(beta), "se": _first(se), "eaf": eaf, "neg_log10_p": reported, "n": n, "z": waiting}


def _drop_unusable(columns: dict[str, Any], cells: Cells, judged: bool) -> pd.Series:
    """Take the effects from the rows that must not be used, and give the reasons."""
    unusable = {}
    if "low_confidence" in cells.names:
        unusable["marked as of low confidence"] = cells.table.flags(cells.names["low_confidence"])
    if "keep" in cells.names:
        unusable["mr_keep is FALSE"] = ~cells.table.flags(cells.names["keep"])
    if judged:
        # One says that there is nothing and the other much, which no rounding, cap or choice of test explains.
        z = np.abs(columns["beta"] / np.where(columns["se"] > 0, columns["se"], np.nan))
        from_p = z_of_p(columns["neg_log10_p"])
        low, high = np.minimum(z, from_p), np.maximum(z, from_p)
        unusable["p contradicts beta/se"] = (low < 3) & (high > 3 + 1.5 * low)
    reasons = pd.Series(pa.nulls(cells.rows, pa.large_string()), dtype="string")
    for reason, rows in unusable.items():
        if rows.any():
            reasons = reasons.mask(rows & reasons.isna(), reason)
            columns |= {name: np.where(rows, np.nan, columns[name]) for name in ("beta", "se", "z")}
    return reasons


@np.errstate(all="ignore")
def disagreeing(gwas: pd.DataFrame) -> np.ndarray:
    """The rows whose p-value is far from what beta/se gives, beyond what rounding or a saddlepoint test explains."""
    z, from_p = np.abs(gwas["beta"] / gwas["se"]).to_numpy(), z_of_p(gwas["neg_log10_p"].to_numpy())
    return np.abs(z - from_p) > 0.5 + 0.3 * np.maximum(z, from_p)


def rs_numbers(ids: pa.Array) -> pa.Array:
    """rsIDs as whole numbers, which are ten times as quick to search; -1 for other ids."""
    digits = pc.utf8_slice_codeunits(ids, 2, 18)
    return pc.if_else(pc.and_(pc.starts_with(ids, "rs"), pc.ascii_is_decimal(digits)), digits, "-1").cast(pa.int64())
