"""A phenome-wide scan from cached files, through the command line."""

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
from benchmarks.harness import Line, once, workload

COMMAND = """
import sys
from torchmr.cli import main
assert main(sys.argv[1:]) == 0
print(open("/proc/self/status").read())
"""


@workload("cpu", memory=None)  # the scans run in processes of their own
def scan(device: torch.device) -> Iterator[Line]:
    with tempfile.TemporaryDirectory() as name:
        folder, os.environ["TORCHMR_CACHE"], times = Path(name), os.path.join(name, "cache"), []
        made = mr.simulate.files(folder, 1000, 1000, loci=4000, hits=105, suffix=".parquet")
        for path in made.exposures + made.outcomes:
            mr.read_gwas(path, p=1e-300, cache=True)
        for count, pattern in ((100, "outcome_*0.*"), (1000, "outcome_*")):
            out = folder / f"out{count}"
            files = [
                "--exposure",
                folder / "exposure_*",
                "--outcome",
                folder / pattern,
                "--ld",
                folder / "panel",
                "--out",
                out,
            ]
            command = [sys.executable, "-c", COMMAND, "scan", *files, "--cache", "--device", "cpu"]
            wall, done = once(
                lambda command=command: subprocess.run(command, capture_output=True, text=True, check=True)
            )
            used = pd.read_parquet(out / "results.parquet", columns=["n_snps"])["n_snps"].mean()
            label = f"Scan of 1,000 x {count:,} cached files, with start-up"
            yield Line(label, wall, "s", round(11 * times[0]) if times else 30, note=f"{used:.0f} instruments a pair")
            yield Line("  its peak memory", int(re.search(r"VmHWM:\s*(\d+)", done.stdout)[1]) / 1e6, "GB", 2)
            times.append(wall)
