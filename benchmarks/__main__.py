"""Time torchmr against its targets. Each workload runs in a fresh process, which gives its peak memory."""

import argparse
import os
import resource
import subprocess
import sys

import torch

from benchmarks import bayes, classical, everywhere, files, lova, pcmr, regional, scan, selection  # noqa: F401
from benchmarks.harness import WORKLOADS, Line

ON_REQUEST = ("minute",)  # which takes a quarter of an hour

parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
parser.add_argument("names", nargs="*", help=f"workloads, or their beginnings: {', '.join(WORKLOADS)}")
parser.add_argument("--device", default="cpu")
parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
arguments = parser.parse_args()
device = torch.device(arguments.device)

if arguments.child:
    met, (measure, _, limit) = True, WORKLOADS[arguments.names[0]]
    for line in measure(device):
        print(line, flush=True)
        met &= line.met
    if device.type == "cuda":
        memory = Line("  peak GPU memory", torch.cuda.max_memory_allocated() / 1e9, "GB")
    else:
        unit = 1 if sys.platform == "darwin" else 1024
        memory = Line("  peak memory", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9, "GB", limit)
    print(memory)
    sys.exit(not (met and memory.met))

wanted = tuple(arguments.names or [""])
chosen = [name for name, (_, devices, _) in WORKLOADS.items() if device.type in devices and name.startswith(wanted)]
chosen = [name for name in chosen if arguments.names or name not in ON_REQUEST]
if not chosen:
    parser.error(f"no such workload for {device.type}")
hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{os.cpu_count()} CPU cores"
print(f"torch {torch.__version__}, {hardware}", flush=True)
command = [sys.executable, "-m", "benchmarks", "--child", "--device", arguments.device]
failed = [name for name in chosen if subprocess.run([*command, name]).returncode]
sys.exit(f"Missed or failed: {', '.join(failed)}" if failed else 0)
