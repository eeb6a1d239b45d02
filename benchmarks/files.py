"""Reading a large GWAS file beside pandas, and clumping beside plink1.9."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import torchmr as mr
from benchmarks.harness import DATA, Line, once, seconds, workload

PANEL, HEIGHT = DATA / "ld/1000G_eur_chr22", DATA / "ld/ukb_height_chr22.fastGWA.gz"
ROWS, PARTS = 10_000_000, 40
# In a process of its own, so that its peak memory is its own.
REDUCE = """
import resource, sys, time, torchmr as mr
mr.read_gwas, mr.clump
started = time.perf_counter()
index = mr.clump(mr.read_gwas(sys.argv[1], p=5e-8), sys.argv[2])
print(time.perf_counter() - started, len(index), open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def write_gwas(path: Path) -> None:
    """The real height results, then null variants, in fastGWA's layout."""
    import pyarrow as pa
    import pyarrow.csv
    from isal import igzip
    from scipy.special import erfc

    real, generator, size = pd.read_csv(HEIGHT, sep="\t"), np.random.default_rng(0), ROWS // PARTS
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    with igzip.open(path, "wb") as stream:
        stream.write(real.to_csv(sep="\t", index=False).encode())
        for part in range(PARTS):
            ids, z, se = (
                10**9 + part * size + np.arange(size),
                generator.normal(size=size),
                generator.uniform(0.002, 0.02, size),
            )
            alleles = {name: generator.choice(list(letters), size) for name, letters in (("A1", "AT"), ("A2", "CG"))}
            columns = {
                "CHR": np.full(size, 1 + part // 2),
                "SNP": np.char.add("rs", ids.astype(str)),
                "POS": ids % 10**9 * 20,
                **alleles,
            }
            columns |= {"N": generator.integers(430_000, 456_000, size), "AF1": generator.random(size).round(6)}
            columns |= {"BETA": (z * se).round(8), "SE": se.round(8), "P": erfc(abs(z) / 2**0.5).round(7)}
            pyarrow.csv.write_csv(pa.table(columns), stream, options)


@workload("cpu", memory=None)  # pandas runs here too
def gwas_file(device: torch.device) -> Iterator[Line]:
    with tempfile.TemporaryDirectory() as folder:
        path, os.environ["TORCHMR_CACHE"] = Path(folder, "gwas.tsv.gz"), os.path.join(folder, "cache")
        write_gwas(path)
        done = subprocess.run([sys.executable, "-c", REDUCE, path, PANEL], capture_output=True, text=True, check=True)
        wall, count, memory = map(float, done.stdout.split())
        peer = once(lambda: len(pd.read_csv(path, sep="\t")))[0]
        note = f"{count:.0f} instruments; pandas.read_csv took {peer:.1f} s"
        yield Line("A gzipped GWAS of 10 million rows to its instruments", wall, "s", round(peer / 3, 2), note=note)
        yield Line("  its peak memory", memory / 1e6, "GB", 1.5)
        snps = [f"rs{10**9 + i}" for i in range(0, ROWS, ROWS // 100)]
        yield Line(
            "  a look-up of 100 variants, without the cache", once(lambda: mr.read_gwas(path, snps=snps))[0], "s"
        )
        yield Line("  the same, making the cache", once(lambda: mr.read_gwas(path, snps=snps, cache=True))[0], "s")
        yield Line("  the same, from the cache", once(lambda: mr.read_gwas(path, snps=snps, cache=True))[0], "s", 0.3)


@workload("cpu")
def clumping(device: torch.device) -> Iterator[Line]:
    from torchmr.gwas.panel import _opened

    plink, height, generator = shutil.which("plink1.9"), mr.read_gwas(HEIGHT), np.random.default_rng(0)
    traits = [
        height.assign(neg_log10_p=np.roll(height["neg_log10_p"], generator.integers(len(height)))) for _ in range(100)
    ]
    with tempfile.TemporaryDirectory() as folder:
        for number, trait in enumerate([height, *traits]):
            pd.DataFrame({"SNP": trait["snp"], "P": 10 ** -trait["neg_log10_p"]}).to_csv(
                f"{folder}/{number}", sep="\t", index=False
            )

        def theirs(numbers: range) -> None:
            options = "--clump-p1 5e-8 --clump-p2 1 --clump-r2 0.001 --clump-kb 10000 --threads 2 --silent"
            for number in numbers:
                files = ["--bfile", PANEL, "--clump", f"{folder}/{number}", "--out", f"{folder}/out"]
                subprocess.run([plink, *files, *options.split()], check=True, capture_output=True)

        def ours(tables: list[pd.DataFrame]) -> None:
            _opened.cache_clear()  # opening the panel counts
            for table in tables:
                mr.clump(table, PANEL)

        for label, tables, numbers, factor in (
            ("one trait", [height], range(1), 1),
            ("100 traits", traits, range(1, 101), 2),
        ):
            wall = seconds(lambda tables=tables: ours(tables))
            peer = seconds(lambda numbers=numbers: theirs(numbers), 1) if plink else None
            note = f"plink1.9 took {peer:.3g} s" if peer else "plink1.9 is not installed"
            yield Line(
                f"Clumping {label} on chromosome 22", wall, "s", peer and float(f"{peer / factor:.3g}"), note=note
            )
