"""From a file's cells to the standard GWAS table."""

import math

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from scipy import special

from torchmr.data.table import MISSING, Table
from torchmr.io.gwas.formats import SSF
from torchmr.io.gwas.layout import Layout

COLUMNS = ("snp", "chrom", "pos", "effect_allele", "other_allele", "beta", "se", "eaf", "neg_log10_p", "n")
LN_10, Z_95 = math.log(10), 1.959963984540054
CHROMOSOMES = {"23": "X", "24": "Y", "25": "X", "XY": "X", "26": "MT", "M": "MT"}
# Where programs stop: 2.2e-16, the smallest normal double, and the smallest of all. Whole powers from 1e-30 count too.
CAPS = (15.66, 307.65, 323.31)
VARIANT = r"^(?:chr)?(?P<chrom>[0-9]{1,2}|[XYM]T?)[:_](?P<pos>[0-9]+)(?:[:_](?P<ref>[A-Za-z]+)[:_/](?P<alt>[A-Za-z]+))?"


def p_of_z(z: np.ndarray) -> np.ndarray:
    """Two-sided −log10 p."""
    return np.abs((special.log_ndtr(-np.abs(z)) + math.log(2)) / LN_10)


def z_of_p(neg_log10_p: np.ndarray) -> np.ndarray:
    return -special.ndtri_exp(-neg_log10_p * LN_10 - math.log(2))


def chromosomes(names: pd.Series) -> pd.Series:
    codes, found = pd.factorize(names)
    plain = [str(name).upper().removeprefix("CHR").removesuffix(".0").lstrip("0") for name in found.tolist()]
    return pd.Series(pd.array([*(CHROMOSOMES.get(name, name) for name in plain), None], dtype="string").take(codes))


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
def standard_table(table: Table, layout: Layout) -> pd.DataFrame:
    cells = Cells(table, layout)
    frame = pd.DataFrame({**_identity(cells), **_statistics(cells)})
    if "trait" in layout.columns:
        first, *others = (cells.text(role, ("",)) for role in layout.columns if role.startswith("trait"))
        frame["trait"] = first.str.cat(pd.concat(others, axis=1), sep=", ") if others else first
    # The other rows of PLINK and REGENIE are covariates, or other models.
    return frame[cells.text("test").str.upper().eq("ADD").fillna(False)] if "test" in layout.columns else frame


def _identity(cells: Cells) -> dict[str, pd.Series]:
    layout, snp = cells.layout, cells.text("snp")
    if snp.str.contains(",", regex=False).any():
        snp = snp.str.replace(",.*", "", regex=True)
    snp = snp.str.replace("RS", "rs", regex=False) if snp.str.startswith("RS").any() else snp
    variant = cells.text("variant")
    chrom, pos = cells.text("chrom"), pd.Series(cells.numbers("pos")).round().astype("Int64")
    effect, other = cells.alleles("effect_allele"), cells.alleles("other_allele")
    if layout.format.alleles_in_variant or not {"chrom", "pos"} <= set(layout.columns):
        import pyarrow as pa

        parts = (
            variant.fillna(snp)
            .astype(pd.ArrowDtype(pa.string()))
            .str.extract(VARIANT)
            .astype("string")
            .replace("", pd.NA)
        )
        chrom, pos = chrom.fillna(parts["chrom"]), pos.fillna(parts["pos"].astype("Int64"))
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
    return {"snp": snp, "chrom": chrom, "pos": pos, "effect_allele": effect, "other_allele": other}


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
        # An interval belongs to the odds ratio if it holds that, and otherwise to beta.
        width = np.where((low <= odds) & (odds <= high) & (low > 0), np.log(high / low), high - low)
        derived = _first(width / (2 * Z_95), np.abs(beta / z), np.abs(beta) / z_of_p(reported))
        se = _first(se, np.where(derived > 0, derived, np.nan))
    if not {"beta", "odds_ratio"} & set(layout.columns):  # per standard deviation of the trait
        se = 1 / np.sqrt(2 * eaf * (1 - eaf) * (n + z**2))
        beta = z * se
    # Only rows whose p is missing or capped need their own.
    capped = (np.abs(reported[:, None] - CAPS) < 0.011).any(1) | (
        (reported >= 30) & (np.abs(reported - reported.round()) < 1e-9)
    )
    # Some converters store a p of 0 as 1.
    rows = np.flatnonzero(np.isnan(reported) | capped | ((reported == 0) & (np.abs(beta) > 8 * se)))
    implied = p_of_z(_first(beta[rows] / np.where(se[rows] > 0, se[rows], np.nan), z[rows]))
    reported[rows] = np.where(reported[rows] + 0.5 >= implied, reported[rows], _first(implied, reported[rows]))
    for role in {"low_confidence", "keep"} & set(cells.names):
        unusable = cells.table.flags(cells.names[role]) != (role == "keep")
        beta, se, reported = (np.where(unusable, np.nan, values) for values in (beta, se, reported))
    return {"beta": _first(beta), "se": _first(se), "eaf": eaf, "neg_log10_p": reported, "n": n}


@np.errstate(all="ignore")
def disagreeing(gwas: pd.DataFrame) -> np.ndarray:
    """The rows whose p-value is far from what beta/se gives, beyond what rounding or a saddlepoint test explains."""
    z, from_p = np.abs(gwas["beta"] / gwas["se"]).to_numpy(), z_of_p(gwas["neg_log10_p"].to_numpy())
    return np.abs(z - from_p) > 0.5 + 0.3 * np.maximum(z, from_p)


def rs_numbers(ids: pa.Array) -> pa.Array:
    """rsIDs as whole numbers, which are ten times as quick to search; -1 for other ids."""
    digits = pc.utf8_slice_codeunits(ids, 2, 18)
    return pc.if_else(pc.and_(pc.starts_with(ids, "rs"), pc.ascii_is_decimal(digits)), digits, "-1").cast(pa.int64())
