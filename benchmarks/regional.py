"""The methods for one region, and a scan of many genes."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import torch

import torchmr as mr
from benchmarks.classical import against
from benchmarks.harness import DATA, Line, once, seconds, workload
from benchmarks.scan import COMMAND

EFFECTS = ("beta_exposure", "se_exposure", "beta_outcome", "se_outcome")


@workload("cpu")
def regional(device: torch.device) -> Iterator[Line]:
    table = pd.read_csv(DATA / "regional/sim_causal.csv")
    ld = torch.tensor(mr.ld_matrix(table, DATA / "ld/1000G_eur_chr22.bed", "forward").to_numpy())
    x, sx, y, sy, eaf = (torch.tensor(table[name].to_numpy()) for name in (*EFFECTS, "eaf"))
    values, vectors = torch.linalg.eigh(ld)
    known = {"n_exposure": 20_000, "n_outcome": 200_000, "eaf_exposure": eaf, "ld": ld}
    for model, count, target, peer, recorded in (
        (mr.Coloc(), 5000, 0.015, "coloc", 0.0025),
        (mr.ColocSuSiE(), 200, 3, "susieR", 0.045),
        (mr.SMR(), 1000, 0.2, "SMR", 0.6),
        (mr.PCGMM(), 20, None, "MendelianRandomization", 0.08),
    ):
        noise = torch.randn(count, len(x), dtype=torch.float64) @ (vectors * values.clamp(min=0).sqrt()).T
        pairs = mr.Pairs(x, sx, y + noise * sy, sy, exposure_scale="linear", outcome_scale="log_odds", **known)
        wall = seconds(lambda model=model, pairs=pairs: model(pairs)) / count
        label = f"{model.name}, 315 variants, one exposure by {count:,} outcomes"
        yield Line(label, 1e3 * wall, "ms/pair", target, note=against(peer, recorded, wall))


@workload("cpu", memory=None)  # the scan runs in a process of its own
def cis(device: torch.device) -> Iterator[Line]:
    with tempfile.TemporaryDirectory() as name:
        folder, os.environ["TORCHMR_CACHE"] = Path(name), os.path.join(name, "cache")
        made = mr.simulate.cis(folder, 500, 20, variants=1000, suffix=".parquet")
        # Four genes to a place, as their windows overlap in a real file.
        qtl, genes = pd.read_parquet(made.exposure), pd.read_csv(made.genes, sep="\t", header=None)
        pd.concat([qtl.assign(gene_id=qtl["gene_id"] + copy) for copy in "ABCD"]).to_parquet(made.exposure)
        genes = pd.concat([genes.assign(name=genes[3] + copy) for copy in "ABCD"]).drop(columns=3)
        genes.to_csv(made.genes, sep="\t", header=False, index=False)
        for path in made.outcomes:
            mr.read_gwas(path, p=1e-300, cache=True, side="outcome")
        options = f"--exposure {made.exposure} --outcome {folder}/disease_* --ld {made.panel} --genes {made.genes} "
        options += f"--window 1000 --method ivw,coloc --out {folder}/out --cache --device cpu"
        command = [sys.executable, "-c", COMMAND, "scan", *options.split()]
        wall, done = once(lambda: subprocess.run(command, capture_output=True, text=True, check=True))
        yield Line("2,000 genes of 1,000 variants by 20 cached outcomes, ivw and coloc", wall, "s", 30)
        yield Line("  its peak memory", int(re.search(r"VmHWM:\s*(\d+)", done.stdout)[1]) / 1e6, "GB", 2)
