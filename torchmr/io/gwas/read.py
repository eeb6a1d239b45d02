"""`read_gwas`."""

import logging
import re
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from torchmr.data.options import between, one_of
from torchmr.data.vocabulary import names_genes
from torchmr.io.checksums import checksum
from torchmr.io.gwas import cache as stored
from torchmr.io.gwas.formats import TWO_SAMPLE
from torchmr.io.gwas.source import Source, read_header
from torchmr.io.gwas.values import chromosomes
from torchmr.io.gwas.wanted import Wanted
from torchmr.io.notes import caution
from torchmr.io.table_file import explained

log = logging.getLogger("torchmr")


def read_gwas(
    path: str | PathLike[str],
    *,
    columns: Mapping[str, str | None] | None = None,
    p: float | None = None,
    snps: Iterable[str] | None = None,
    positions: Iterable[int] | None = None,
    region: str | None = None,
    trait: str | None = None,
    n: float | None = None,
    case_fraction: float | None = None,
    cache: bool = False,
    side: str = "exposure",
) -> pd.DataFrame:
    """Read summary statistics as `snp, chrom, pos, effect_allele, other_allele, beta, se, eaf, neg_log10_p, n`.

    Rows that cannot be used are kept, with missing values. `attrs` holds the `format`, the `columns` taken and the
    effects' `scale`. docs/gwas-files.md lists the formats and conversions.

    Parameters
    ----------
    columns : optional
        The file's column for a role, as in {"effect_allele": "A2"}. None takes a role away.
    p, snps, positions, region : optional
        Keep only rows with a p up to this; with one of these ids or base-pair positions; or within "CHR:FROM-TO".
        The file is streamed, so memory goes with the rows kept.
    trait : optional
        One of the traits in a file that has several. Otherwise they are told apart by a `trait` column.
    n : optional
        The sample size, for rows without one.
    case_fraction : optional
        Turn a linear model's effects on a 0/1 trait into approximate log odds.
    cache : bool
        Keep a Parquet copy in the user's cache folder, which makes later look-ups quick.
    side : "exposure" or "outcome"
        Which study to take from a harmonised table, which holds both.
    """
    wanted = Wanted.of(
        None if p is None else between("p", p, 1e-320, 1, ends=True),
        None if snps is None else [snps] if isinstance(snps, str) else list(snps),
        None if positions is None else list(positions),
    )
    one_of("side", side, "exposure", "outcome")
    gwas = read_rows(Path(path).expanduser(), wanted, columns, region, trait, n, case_fraction, cache, side)
    log.info("%s: %s", path, gwas.attrs.pop("description"))
    gwas.attrs = {key: value for key, value in gwas.attrs.items() if key not in ("sha256", "traits")}
    return gwas


def read_rows(
    path: Path,
    wanted: Wanted,
    columns: Mapping[str, str | None] | None = None,
    region: str | None = None,
    trait: str | None = None,
    n: float | None = None,
    case_fraction: float | None = None,
    cache: bool = False,
    side: str = "exposure",
) -> pd.DataFrame:
    """`attrs` also has a `description` of the columns, the `traits` read and, with the cache, the `sha256`."""
    given = dict(columns or {})
    size = None if n is None else between("n", n, 1, float("inf"))
    window = parse_region(region)

    def opened() -> tuple[Source, dict[str, Any]]:
        source = Source(path, given, trait, side)
        layout = source.layout
        layout.n = size or layout.n
        about = {"format": layout.format.name, "columns": layout.columns, "scale": layout.scale}
        return source, about | {"description": str(layout), "notes": layout.notes}

    if cache and path.is_file():
        copy = stored.cache_file(path, [given, trait, size, side if has_sides(path, given) else None])
        if not copy.exists():
            source, about = opened()
            stored.write(copy, source.read(Wanted()), about | {"sha256": checksum(path)})
        found, about = stored.read(copy, wanted, path)
        parts = [narrowed(found, window)]
    else:
        source, about = opened()
        parts = [narrowed(part, window) for part in source.read(wanted)]
        about["traits"] = list(source.traits)
    gwas = pd.concat(parts, ignore_index=True)
    for note in about.pop("notes"):
        caution(f"{path}: {note}")
    if case_fraction is not None:
        if about["scale"] in ("log_odds", "standardised"):
            raise ValueError(f"case_fraction is for a linear model of a 0/1 trait, but {path} is {about['scale']}.")
        gwas[["beta", "se"]] /= between("case_fraction", case_fraction, 0, 1) * (1 - case_fraction)
        about["scale"] = "log_odds"
    gwas.attrs = about | {"source": str(path)}
    return gwas


def has_sides(path: Path, columns: Mapping[str, str | None]) -> bool:
    with explained(path):
        return read_header(path, columns, "exposure")[2].format in TWO_SAMPLE.values()


def has_traits(path: Path, columns: Mapping[str, str | None], side: str = "exposure") -> bool:
    """Whether the file has a column of traits. A file that cannot be read says why when it is read."""
    try:
        with explained(path):
            layout = read_header(path, columns, side)[2]
        if any(map(names_genes, layout.groupings)) and "trait" not in layout.columns:
            layout = Source(path, columns, None, side).layout
        return "trait" in layout.columns
    except (ValueError, OSError):
        return False


def parse_region(region: str | None) -> tuple[str, int, int] | None:
    if region is None:
        return None
    parts = re.fullmatch(r"(\w+):(\d+)-(\d+)", re.sub(r"[\s,]", "", region))
    if not parts or int(parts[2]) > int(parts[3]):
        raise ValueError(f"A region is CHR:FROM-TO, such as 1:55000000-56000000, not {region!r}.")
    return chromosomes(pd.Series([parts[1]]))[0], int(parts[2]), int(parts[3])


def narrowed(part: pd.DataFrame, window: tuple[str, int, int] | None) -> pd.DataFrame:
    if window is not None:
        if len(part) and part["pos"].isna().all():
            raise ValueError("A region needs positions, and the file has none.")
        part = part[((part["chrom"] == window[0]) & part["pos"].between(*window[1:])).fillna(False)]
    return part
