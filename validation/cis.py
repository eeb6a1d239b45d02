"""Drug-target scans with real LD."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import torch

import torchmr as mr
from validation.cells import Cell, Size
from validation.controls import DATA

SCALES = {"exposure": {"scale": "linear"}, "outcome": {"scale": "linear"}}


def scanned(folder: Path, seed: int, methods: list[str]) -> pd.DataFrame:
    files = mr.simulate.cis(folder, 60, 6, variants=200, panel=DATA / "ld/1000G_eur_chr22", seed=seed)
    options = {"genes": files.genes, "options": SCALES, "methods": "ivw", "follow_up": methods, "seed": seed}
    table = mr.scan(files.exposure, files.outcomes, files.panel, out=folder / "results", **options)
    table = table.merge(files.truth, on=["exposure", "outcome"]).drop_duplicates(["exposure", "outcome", "method"])
    return table.assign(pair=table["pair"] + 10**6 * seed)


def drug_targets(size: Size) -> Iterator[Cell]:
    with tempfile.TemporaryDirectory() as folder:
        seeds = range(10 * size.seed, 10 * size.seed + max(1, round(3 * size.share)))
        methods = ["coloc", "coloc_susie", "smr"]
        table = pd.concat([scanned(Path(folder, str(seed)), seed, methods) for seed in seeds])
    rows = {method: own.set_index("pair") for method, own in table.groupby("method")}
    pairs = rows["ivw"]
    hit = pairs["pvalue_bh"] <= 0.05
    groups = {
        "causal, outcome's z of 6 or more": ((pairs["kind"] == "causal") & (pairs["z_outcome"].abs() >= 6), 0.85, None),
        "linked at r² up to 0.3": (pairs["kind"] == "linked", None, 0.05),
        "no signal for the outcome": (pairs["kind"] == "null", None, 0.01),
    }
    for method in ("coloc", "coloc_susie"):
        own = rows[method].reindex(pairs.index)
        found = hit & own["verdict"].eq("colocalised") & own["status"].eq("ok")
        passes = hit & (rows["smr"]["heidi_pvalue"].reindex(pairs.index) >= 0.05)
        for name, (chosen, *bounds) in groups.items():
            others = {"IVW's hits": hit, "those that pass HEIDI": passes} if method == "coloc" else {}
            flags = {label: torch.tensor(values[chosen].to_numpy(bool)) for label, values in others.items()}
            yield Cell(
                method, name, "colocalising hits", torch.tensor(found[chosen].to_numpy(bool)), *bounds, others=flags
            )
