"""Rerun the papers' simulation studies. It fails if a requirement is missed by over two Monte Carlo errors."""

import argparse
import sys
import time

from validation.cells import HEADING, Size
from validation.studies import STUDIES

parser = argparse.ArgumentParser(prog="scripts/validate", description=__doc__)
parser.add_argument("names", nargs="*", help=f"studies, or their beginnings: {', '.join(STUDIES)}")
parser.add_argument("--share", type=float, default=1, help="of the usual replicates")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--device", default="cpu")
arguments = parser.parse_args()

missed, started = 0, time.perf_counter()
print(HEADING)
for name in (name for name in STUDIES if name.startswith(tuple(arguments.names or [""]))):
    for cell in STUDIES[name](Size(arguments.share, arguments.seed, arguments.device)):
        print(cell, flush=True)
        missed += not cell.met
    print(f"{name} done after {time.perf_counter() - started:.0f} s", file=sys.stderr)
sys.exit(f"{missed} requirements were missed." if missed else 0)
