"""`read_gwas`."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from torchmr.data.options import between, one_of
from torchmr.data.vocabulary import names_genes
from torchmr.io.cache_folder import cache_entry
from torchmr.io.checksums import checksum
from torchmr.io.gwas import cache as stored
from torchmr.io.gwas.builds import converter
from torchmr.io.gwas.formats import TWO_SAMPLE
from torchmr.io.gwas.source import Source, read_header
from torchmr.io.gwas.values import OCCASIONAL
from torchmr.io.gwas.wanted import Wanted
from torchmr.io.notes import caution
from torchmr.io.studies import Study, parse_region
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
    scale: str | None = None,
    chain: str | PathLike[str] | None = None,
    rsids: str | PathLike[str] | None = None,
    cache: bool = False,
    side: str = "exposure",
) -> pd.DataFrame:
    """Read summary statistics as `snp, chrom, pos, effect_allele, other_allele, beta, se, eaf, neg_log10_p, n`.

    Rows that cannot be used are kept, with missing values and any reason in `dropped`. `attrs` holds the `format`,
    the `columns` taken and the effects' `scale`. docs/gwas-files.md lists the formats and conversions.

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
    scale : "log_odds", "linear" or "standardised", optional
        The scale of the file's effects, in place of what the file shows.
    chain, rsids : optional
        For a file in another genome build than the panel: a chain file that lifts it, or a table that gives its
        positions rsIDs. `positions` and `region` are then those after lifting.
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
    options: dict[str, Any] = {"n": n, "case_fraction": case_fraction, "scale": scale, "chain": chain, "rsids": rsids}
    study = Study("", os.path.expanduser(path), dict(columns or {}), trait, **options)
    gwas = read_rows(study, wanted, region, cache, side)
    log.info("%s: %s", path, gwas.attrs.pop("description"))
    gwas.attrs = {key: value for key, value in gwas.attrs.items() if key not in ("sha256", "traits")}
    return gwas


def read_rows(
    study: Study, wanted: Wanted, region: str | None = None, cache: bool = False, side: str = "exposure"
) -> pd.DataFrame:
    """`attrs` also has a `description` of the columns, the `traits` read and, with the cache, the `sha256`."""
    path, window = Path(study.file), parse_region(region)

    def opened(wanted: Wanted) -> tuple[Source, Iterator[pd.DataFrame], dict[str, Any]]:
        source = Source(path, study.columns, study.trait, side)
        layout = source.layout
        layout.n = study.n or layout.n
        about = {"format": layout.format.name, "columns": layout.columns, "scale": layout.scale}
        parts = source.read(wanted, converter(study.chain, study.rsids))
        return source, parts, about | {"description": str(layout), "notes": layout.notes}

    if cache and path.exists():
        options = [study.columns, study.trait, study.n, side if has_sides(path, study.columns) else None]
        sources = [Path(file) for file in (study.file, study.chain, study.rsids) if file]
        copy = cache_entry(sources, options, stored.LAYOUT, ".parquet")
        if not copy.exists():
            _, parts, about = opened(Wanted())
            stored.write(copy, parts, about | {"sha256": checksum(path)})
        found, about = stored.read(copy, wanted, path)
        gwas = narrowed(found, window).reset_index(drop=True)
    else:
        source, parts, about = opened(wanted)
        gwas = pd.concat([narrowed(part, window) for part in parts], ignore_index=True)
        about["traits"] = list(source.traits)
    gwas = gwas.drop(columns=[name for name in OCCASIONAL if name in gwas and gwas[name].isna().all()])
    for note in about.pop("notes"):
        caution(f"{path}: {note}")
    if study.case_fraction is not None:
        if about["scale"] in ("log_odds", "standardised") and study.scale != "linear":
            raise ValueError(
                f"case_fraction is for a linear model of a 0/1 trait, but {path} is {about['scale']}. If it is linear, "
                "say so with its option scale."
            )
        gwas[["beta", "se"]] /= study.case_fraction * (1 - study.case_fraction)
        about["scale"] = "log_odds"
    elif study.scale is not None:
        about["scale"] = study.scale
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


def narrowed(part: pd.DataFrame, window: tuple[str, int, int] | None) -> pd.DataFrame:
    if window is not None:
        if len(part) and part["pos"].isna().all():
            raise ValueError("A region needs positions, and the file has none.")
        pos = part["pos"].to_numpy(float, na_value=np.nan)
        inside = (pos >= window[1]) & (pos <= window[2]) & part["chrom"].eq(window[0]).to_numpy(bool, na_value=False)
        part = part if inside.all() else part[inside]
    return part
