"""The regions and variants that must not be instruments."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from torchmr.data.table import TableError
from torchmr.gwas.panel import Panel
from torchmr.gwas.variants import completed
from torchmr.io import table_file
from torchmr.io.studies import File, absolute, parse_region

MHC = "6:25000000-34000000"  # the extended MHC, with room for GRCh37 and GRCh38 alike
REGION = re.compile(r"\w+:[\d,]+-[\d,]+")
VARIANT = re.compile(r"(?i)rs\d+|(chr)?(\d+|[XYM]|MT)[:_]\d+([:_/]\w+)*")
HEADINGS = ("snp", "snps", "rsid", "rsids", "id", "variant", "variant_id", "region")


def exclusions(given: File | Sequence[File]) -> list[str]:
    """As they are recorded: each is a region, a variant or the full path of a list."""
    found = []
    for entry in [given] if isinstance(given, str | os.PathLike) else given:
        text = os.fspath(entry).strip()
        text = MHC if text.upper() in ("MHC", "HLA") else text
        if not (REGION.fullmatch(text) or VARIANT.fullmatch(text)) and not os.path.isfile(text := absolute(text)):
            raise ValueError(f"Cannot exclude {entry}: it is not MHC, CHR:FROM-TO, a variant's id or a file of them.")
        found.append(text)
    Excluded(found)
    return found


class Excluded:
    def __init__(self, recorded: Sequence[str], panel: Panel | None = None) -> None:
        names = [name for each in recorded for name in (_listed(Path(each)) if os.path.isabs(each) else [each])]
        self.regions = [window for name in names if REGION.fullmatch(name) and (window := parse_region(name))]
        # A variant that is named by its position is excluded under any id.
        places = [re.split("[:_]", name)[:2] for name in names if VARIANT.fullmatch(name) and name[:2].lower() != "rs"]
        windows = filter(None, (parse_region(f"{chrom}:{pos}-{pos}") for chrom, pos in places))
        self.places = {f"{chrom}:{pos}" for chrom, pos, _ in windows}
        self.ids = pd.Index([name.lower() for name in names if name[:2].lower() == "rs"], dtype="string")
        self.from_panel: set[str] | None = None  # where those rsIDs are, for a file that names variants otherwise
        if panel is not None and len(self.ids):
            rows = panel.locate(completed(pd.DataFrame({"snp": self.ids}), "", ()), strict=False)
            self.from_panel = set(_places(panel.variants(rows[rows >= 0])))

    def covers(self, variants: pd.DataFrame) -> np.ndarray:
        found = np.zeros(len(variants), dtype=bool)
        if (self.regions or self.places) and len(variants) and variants["pos"].isna().all():
            raise ValueError("Excluding by position needs positions, and the file has none. List the rsIDs instead.")
        for chrom, start, end in self.regions:
            found |= ((variants["chrom"] == chrom) & variants["pos"].between(start, end)).to_numpy(bool, na_value=False)
        if self.places:
            found |= _places(variants).isin(self.places).to_numpy(bool)
        if len(self.ids):
            found |= variants["snp"].isin(self.ids).to_numpy(bool)
            unnamed = ~variants["snp"].str.startswith("rs", na=False).to_numpy(bool)
            if self.from_panel is None and len(variants) and unnamed.all():
                raise ValueError("The file has no rsIDs to exclude. Give their positions, or a panel (--ld).")
            if self.from_panel and unnamed.any():
                found |= unnamed & _places(variants).isin(self.from_panel).to_numpy(bool)
        return found


def _places(variants: pd.DataFrame) -> pd.Series:
    return variants["chrom"].astype("string") + ":" + variants["pos"].astype("string")


def _listed(path: Path) -> list[str]:
    """Variants or regions, one in a line; or a BED file."""
    names = []
    with table_file.explained(path):
        for number, line in enumerate(table_file.lines(path), start=1):
            cells = [cell.strip(",") for cell in line.replace('"', " ").replace(";", " ").split() if cell.strip(",")]
            if not cells or cells[0].startswith("#") or cells[0].lower() in (*HEADINGS, "track", "browser"):
                continue
            if ".bed" in path.name.lower() and len(cells) >= 3 and cells[1].isdigit():
                cells = [f"{cells[0]}:{int(cells[1]) + 1}-{cells[2]}"]
            elif len(cells) > 1 or not (REGION.fullmatch(cells[0]) or VARIANT.fullmatch(cells[0])):
                raise TableError(f"{path}, line {number}: it should hold one variant's id, or one CHR:FROM-TO.")
            names.append(cells[0])
    if not names:
        raise TableError(f"{path} lists nothing to exclude.")
    return names
