"""LOVA, and a large cohort."""

from collections.abc import Iterator

import torch

import torchmr as mr
from benchmarks.harness import Line, once, seconds, workload

R_SECONDS = 4.0  # MRLOVA 0.1.0 with 1,000 permutations and no bootstrap; recorded, not run here


@workload("cpu")
def lova(device: torch.device) -> Iterator[Line]:
    pairs = mr.simulate.lova(1000).data
    yield Line("LOVA, one pair of 100 variants", 1e3 * seconds(lambda: mr.LOVA()(pairs[:1]), 5), "ms")
    wall = once(lambda: mr.LOVA()(pairs))[0]
    note = f"{R_SECONDS / 2 / wall * 1000:,.0f}x the recorded R time on two cores"
    yield Line("LOVA, 1,000 permutations and the bootstrap, batch of 1,000", wall, "ms/pair", 10, note=note)
    linked = mr.simulate.lova(ld=0.5).data
    yield Line("LOVA, one pair with LD", seconds(lambda: mr.LOVA()(linked), 1), "s")


@workload("cpu")
def cohort(device: torch.device) -> Iterator[Line]:
    data = mr.simulate.cohort(500_000, variants=500).data
    yield Line("Cohort of 500,000 by 500, LOVA with its cross-products", once(lambda: mr.LOVA()(data))[0], "s")
    yield Line("  LOVA again, with other options", once(lambda: mr.LOVA(start=0.1)(data))[0], "s")
    yield Line("  two-stage least squares, robust errors", once(lambda: mr.TwoStage()(data))[0], "s")


@workload("cuda")
def lova_gpu(device: torch.device) -> Iterator[Line]:
    pairs = mr.simulate.lova(1_000_000, variants=200, device=device).data
    point = mr.LOVA(n_boot=0, n_perm=0)
    yield Line(
        "LOVA, point estimates of a million pairs of 200 variants", seconds(lambda: point(pairs, brief=True), 1), "s", 2
    )
    yield Line("LOVA, whole analysis of 10,000 such pairs", once(lambda: mr.LOVA()(pairs[:10_000]))[0], "s")
