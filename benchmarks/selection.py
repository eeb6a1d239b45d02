"""The methods for selection and overlap, and LD score regression."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import torchmr as mr
from benchmarks.classical import against
from benchmarks.harness import DATA, Line, once, seconds, workload
from torchmr.analysis.ld_regression import Scores, Studies, as_bytes, regress
from validation.designs import SelectedDesign
from validation.genome import Genome, Traits


@workload("cpu", "cuda")
def conditional(device: torch.device) -> Iterator[Line]:
    drawn = SelectedDesign(0.2, 0.3, causal=6000, pleiotropy=0.5)(10_000, 0)
    columns = (getattr(drawn, f"{kind}_{side}")[:, :100] for side in ("exposure", "outcome") for kind in ("beta", "se"))
    pairs = mr.Pairs(*columns, rho=0.3).to(device)
    for label, call, target in (
        ("conditional, its test", mr.Conditional(test_only=True), 8),
        ("conditional, with the estimate and interval", mr.Conditional(), 150),
        ("correct_selection", mr.correct_selection, None),
    ):
        yield Line(f"{label}, 10,000 pairs of 100", 100 * seconds(lambda call=call: call(pairs)), "µs/pair", target)


@workload("cpu")
def genome_wide(device: torch.device) -> Iterator[Line]:
    pairs = mr.read_pairs(DATA / "comparators/bmi_t2d_apss.csv.gz")[torch.zeros(200, dtype=torch.long)]
    model = mr.APSS(2.19e-5, intercepts=[1.152, 0.1618, 0.1618, 1.091], omega=[1.852e-7, 4.6e-8, 4.6e-8, 4.13e-8])
    wall = seconds(lambda: model(pairs)) / len(pairs)
    yield Line("MR-APSS, batch of 200 with 1,227 variants", 1e3 * wall, "ms/pair", 3, note=against("MRAPSS", 30, wall))
    prior = pd.read_csv(DATA / "comparators/cause_priors.csv").query("prior == 'ldl_cad'")
    cause = mr.CAUSE(
        rho=prior.rho.iloc[0], sd_exposure=prior.sd_exposure, sd_outcome=prior.sd_outcome, weights=prior.weight
    )
    pairs = mr.read_pairs(DATA / "comparators/ldl_cad_gsmr.csv")[torch.zeros(20, dtype=torch.long)]
    wall = seconds(lambda: cause(pairs)) / len(pairs)
    yield Line("CAUSE, batch of 20 with 152 variants", 1e3 * wall, "ms/pair", 25, note=against("cause", 27, wall))


@workload("cpu", memory=3)  # the z-scores and sizes alone take 1 GB
def ldsc(device: torch.device) -> Iterator[Line]:
    wall = seconds(lambda: mr.ld_scores(DATA / "ld/1000G_eur_chr22"))
    yield Line("LD scores of chromosome 22", wall, "s", note=against("ldsc", 1.1, wall))
    random, traits, size = np.random.default_rng(0), 100, 1_150_000
    score, z = random.gamma(2, 10, size), random.standard_normal((traits, size), np.float32)
    z *= np.sqrt(1 + 0.01 * score, dtype=np.float32)
    n = random.random((traits, size), np.float32) * 1e4 + 9e4
    wall = once(lambda: mr.ld_regression([*map(str, range(traits))], z, n, score, 6e6))[0] / 4950
    yield Line(
        "LD score regression, 100 traits of 1.15 million", 1e3 * wall, "ms/pair", 1, note=against("ldsc", 0.41, wall)
    )


@workload("cpu")
def overlap(device: torch.device) -> Iterator[Line]:
    scores = Scores.of(torch.rand(200_000, dtype=torch.float64) * 100 + 1, 1)
    z = torch.cat([as_bytes(torch.randn(100, 200_000)) for _ in range(10)])
    exposures = Studies(z, None, scores)
    wall = seconds(lambda: regress(exposures, Studies(z[:16], None, scores))) / 16
    yield Line("Overlap of 1,000 exposures with the 16 outcomes of a piece", wall, "ms/pair", 0.1)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHMR_CACHE"] = folder
        genome = Genome(Path(folder), 50_000)
        files = dict(zip(("exposure", "outcome"), (own[0] for own in genome.write(Traits(1))), strict=True))
        yield Line(
            "prepare, two files and a panel of a million, the first time",
            once(lambda: mr.prepare(files, genome.panel))[0],
            "s",
        )
        yield Line("The same again", seconds(lambda: mr.prepare(files, genome.panel)), "s")
        yield Line("The same with rho stated", seconds(lambda: mr.prepare(files, genome.panel, rho=0)), "s")
