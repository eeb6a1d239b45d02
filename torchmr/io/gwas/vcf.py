"""GWAS-VCF, in its first form and in version 1.2: each sample is a study, with a header line of its own."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchmr.data.table import TableError
from torchmr.data.vocabulary import plain
from torchmr.io.gwas.formats import VCF_FIELDS
from torchmr.io.gwas.layout import Layout


def samples_of(names: Sequence[str]) -> list[str]:
    return list(names[[*map(plain, names)].index("format") + 1 :])


def describe_sample(layout: Layout, names: Sequence[str], comments: str, trait: str | None, source: str) -> None:
    """Give the layout its sample, and what the header says of that."""
    samples = samples_of(names)
    if trait not in samples and len(samples) != 1:
        raise TableError(f"{source} has the traits {', '.join(samples) or 'none'}. Choose one with trait=.")
    layout.sample = trait if trait and trait in samples else str(samples[0])
    lines = re.findall(r"(?mi)^##(?:SAMPLE|trait)=<(.*)>", comments)
    records = [dict(re.findall(r'(\w+)="?([^,"]*)', line)) for line in lines]
    own = [record for record in records if record.get("ID") == layout.sample or len(records) == len(samples) == 1]
    about = own[0] if own else {}
    cases, controls, total = (
        float(found[0]) if (found := re.fullmatch(r"\d+\.?\d*", about.get(f"Total{key}", ""))) else 0
        for key in ("Cases", "Controls", "Samples")
    )
    layout.n = total or cases + controls or None
    kind = about.get("StudyType", about.get("Type", "")).lower()
    layout.scale = {"casecontrol": "log_odds", "binary": "log_odds", "continuous": "linear"}.get(kind)
    if layout.n and 0 < cases < layout.n:
        layout.case_share = cases / layout.n


def spread(part: pa.Table, sample: str) -> pa.Table:
    """Spread a VCF's sample into columns. Rows differ in their FORMAT, and may leave out its last fields."""
    key = next(name for name in part.column_names if plain(name) == "format")
    formats, cells = (
        part[key].combine_chunks().dictionary_encode(),
        pc.split_pattern(part[sample].combine_chunks(), ":"),
    )
    starts, lengths = cells.offsets.to_numpy()[:-1], np.diff(cells.offsets.to_numpy())
    orders = [text.strip().upper().split(":") for text in formats.dictionary.to_pylist()]
    if any("NS" in order for order in orders):  # version 1.2's name for the sample size
        orders = [order if "SS" in order else ["SS" if name == "NS" else name for name in order] for order in orders]
    for name in VCF_FIELDS:
        place = np.array([order.index(name) if name in order else 1 << 20 for order in orders])[
            formats.indices.to_numpy()
        ]
        values = cells.values.take(pa.array(starts + place, mask=place >= lengths))
        # A row with several alternative alleles has a value for each, and cannot be one variant.
        part = part.append_column(name, pc.if_else(pc.match_substring(values, ","), None, values))
    ids, info = (next((name for name in part.column_names if name.upper() == own), None) for own in ("ID", "INFO"))
    if ids and info and pc.any(unnamed := pc.equal(part[ids], ".")).as_py():
        listed = pc.struct_field(pc.extract_regex(part[info], r"(?:^|;)RSID=(?P<id>[^;]+)"), "id")
        part = part.set_column(part.column_names.index(ids), ids, pc.if_else(unnamed, listed, part[ids]))
    return part
