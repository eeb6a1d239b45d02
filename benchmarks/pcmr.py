"""PCMR, with its default replicate counts."""

import re
import subprocess
import sys
from collections.abc import Iterator

import torch

import torchmr as mr
from benchmarks.harness import DATA, Line, once, seconds, workload

SCZ, BACKGROUND = DATA / "pcmr/scz_mdd.csv", DATA / "pcmr/scz_mdd_background.csv.gz"
# CPU seconds of the authors' R package (PCMR 0.1.0), recorded on the same kind of machine; not run here.
R_ANALYSIS, R_FIT = 21_700, 32


def against_r(cpu_seconds: float, wall: float) -> str:
    return f"{cpu_seconds / 2 / wall:,.0f}x the recorded R time on two cores"


def like_scz(pairs: int) -> mr.Pairs:
    """Distinct pairs: the real one with its outcome effects blurred by half a standard error."""
    real = mr.read_pairs(SCZ)
    noise = torch.randn(pairs, 231, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    y = real.beta_outcome + noise * real.se_outcome / 2
    return mr.Pairs(real.beta_exposure, real.se_exposure, y, real.se_outcome)


def simulated(pairs: int, snps: int, device: torch.device) -> mr.Pairs:
    options = {"variants": 12 * snps + 400, "sample_size": 480 * snps + 16_000, "device": device}
    data = mr.simulate.pcmr(pairs, **options).data
    columns = (data.beta_exposure, data.se_exposure, data.beta_outcome, data.se_outcome)
    return mr.Pairs(*(column[:, :snps] for column in columns))


@workload("cpu")
def pcmr_one(device: torch.device) -> Iterator[Line]:
    pairs, background = mr.read_pairs(SCZ), mr.read_pairs(BACKGROUND)
    wall = seconds(lambda: mr.PCMR()(pairs, background=background), 5)
    yield Line("PCMR, whole analysis of scz_mdd", wall, "s", 2, note=against_r(R_ANALYSIS, wall))
    command = [sys.executable, "-m", "torchmr", "fit", SCZ, "--method", "ivw,pcmr", "--background", BACKGROUND]
    total, done = once(lambda: subprocess.run([*command, "--device", "cpu"], capture_output=True, text=True))
    computing = float(re.findall(r"in ([\d.]+) s", done.stderr)[0])
    yield Line("  the same from the command line, computing", computing, "s", 2, note=f"{total:.1f} s with start-up")


@workload("cpu")
def pcmr_batch(device: torch.device) -> Iterator[Line]:
    pairs, background = like_scz(64), mr.read_pairs(BACKGROUND)
    mr.PCMR()(pairs[:1], background=background)
    wall = once(lambda: mr.PCMR()(pairs, background=background))[0] / 64
    yield Line("PCMR, whole analysis, batch of 64", wall, "s/pair", 0.5, note=against_r(R_ANALYSIS, wall))


@workload("cpu")
def pcmr_compiled(device: torch.device) -> Iterator[Line]:
    pairs, background = like_scz(64), mr.read_pairs(BACKGROUND)
    first = once(lambda: mr.PCMR()(pairs[:2], background=background, compile=True))[0]
    wall = once(lambda: mr.PCMR()(pairs, background=background, compile=True))[0] / 64
    note = f"{against_r(R_ANALYSIS, wall)}; {first:.0f} s to compile or load"
    yield Line("PCMR, whole analysis, batch of 64, compile=True", wall, "s/pair", 0.5, note=note)


@workload("cpu")
def pcmr_fit(device: torch.device) -> Iterator[Line]:
    pairs = like_scz(1000)
    wall = seconds(lambda: mr.PCMR(n_boot=0)(pairs)) / 1000
    yield Line("PCMR, fit and causality test, batch of 1,000", wall * 1e3, "ms/pair", 2, note=against_r(R_FIT, wall))
    pairs = like_scz(30_000)
    yield Line("  batch of 30,000", once(lambda: mr.PCMR(n_boot=0)(pairs))[0] / 30, "ms/pair", 2)


@workload("cpu")
def pcmr_variants(device: torch.device) -> Iterator[Line]:
    walls = {}
    for snps in (10, 50, 500, 5000):
        pairs = simulated(1, snps, device)
        walls[snps] = seconds(lambda pairs=pairs: mr.PCMR()(pairs), 1)
        yield Line(f"PCMR, whole analysis, {snps:,} simulated variants", walls[snps], "s")
    yield Line("  5,000 variants over 500", walls[5000] / walls[500], "times", 12)


@workload("cuda")
def pcmr_gpu(device: torch.device) -> Iterator[Line]:
    pairs = simulated(1000, 200, device)
    yield Line("PCMR, whole analysis, one pair of 200 variants", seconds(lambda: mr.PCMR()(pairs[:1]), 1), "s")
    yield Line("PCMR, fit and test, 1,000 such pairs", seconds(lambda: mr.PCMR(n_boot=0)(pairs), 1), "s")
    first = once(lambda: mr.PCMR()(pairs))[0]
    note = f"first call {first:.0f} s"
    yield Line("PCMR, whole analysis, 1,000 such pairs", once(lambda: mr.PCMR()(pairs))[0], "s", 10, note=note)
