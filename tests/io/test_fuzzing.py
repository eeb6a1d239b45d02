"""Damaged files are read, or refused with a TableError. TORCHMR_FUZZ=20000 makes a long run."""

import contextlib
import gzip
import io
import os
import random
import shutil
import tarfile

import pandas as pd
import pytest
from test_ordinary_files import EXPOSURE, INPUTS, PANEL

import torchmr as mr
from torchmr.data.table import TableError
from torchmr.io.studies import gather

RUNS = int(os.environ.get("TORCHMR_FUZZ", 40))
PIECES = [*(bytes([each]) for each in b'\t\n\r ,;:|"#.-=<>\x00\xff0'), b"NA", b"1e999", b"inf", b"9" * 25, b"##", b""]
CHAIN = b"chain 9 chr1 9000000 + 0 6000150 chr1 9000000 - 10 6000110 1\n100 50 0\n6000000\n\n"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def damaged(data, draw):
    for _ in range(draw.randint(1, 3)):
        start = draw.randrange(1 + min(len(data), draw.choice([80, 400, 10**6])))
        end, copied = start + draw.choice([0, 0, 1, 1, 3, 12, 60, 10**6]), draw.randrange(1 + len(data))
        data = data[:start] + draw.choice([*PIECES, *[data[copied : copied + 30]] * 4]) + data[end:]
    return data


def packed(data):
    with tarfile.open(fileobj=(whole := io.BytesIO()), mode="w") as archive:
        for chrom in (1, 2):
            (member := tarfile.TarInfo(f"chr{chrom}.gz")).size = len(inner := gzip.compress(data, mtime=0))
            archive.addfile(member, io.BytesIO(inner))
    return whole.getvalue()[:4096]


def panel_part(path):
    for suffix in {".bed", ".bim", ".fam"} - {path.suffix}:
        shutil.copy(PANEL.with_suffix(suffix), path.with_suffix(suffix))
    gwas = pd.DataFrame({"snp": ["rs9000001", "rs9000002"], "neg_log10_p": 9.0})
    try:
        mr.clump(gwas, path.with_suffix(""))
    except ValueError as error:
        if "in the panel" not in str(error):
            raise


def sample(name):
    return (INPUTS / name).read_bytes()


GWAS = ["headers/v12.vcf", "headers/pan.tsv", "headers/neale2.tsv", "headers/ppp.txt", "headers/metalz.txt"]
GWAS += ["common/exposure.tsv", "decode/protein.txt", "eqtlgen/eqtlgen.tsv", "harmonised-as-outcome/dat.csv"]
CASES = {name: (sample(name), lambda path: mr.read_gwas(path, p=0.5, snps=["rs1", "rs9000002"])) for name in GWAS}
CASES |= {
    "whole.tsv": (sample("decode/finngen_style.tsv"), mr.read_gwas),
    "parts.tar": (packed(sample("common/exposure.tsv")), mr.read_gwas),
    "table.csv": (sample("table-gene-column/table.csv"), mr.read_pairs),
    "long.csv": (sample("mvmr-long/long.csv"), lambda path: mr.fit(path, "mv_ivw")),
    "over.chain": (CHAIN, lambda path: mr.read_gwas(EXPOSURE, chain=path)),
    "rsids.tsv": (sample("common/exposure.tsv"), lambda path: mr.read_gwas(EXPOSURE, rsids=path)),
    "panel.bim": (sample("common/panel.bim"), panel_part),
    "panel.fam": (sample("common/panel.fam"), panel_part),
    "manifest.csv": (
        b"file,role,n,scale,region\nx.tsv,exposure,1000,linear,1:5-9\ny.tsv,outcome,,,\n",
        lambda path: gather(None, None, path, {}),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_only_table_errors(tmp_path, name):
    (data, read), path, failures = CASES[name], tmp_path / os.path.basename(name), {}
    path.write_bytes(data)
    read(path)
    for seed in range(RUNS):
        path.write_bytes(damaged(data, random.Random(f"{name} {seed}")))
        try:
            with contextlib.suppress(TableError):
                read(path)
        except Exception as error:
            failures.setdefault(repr(error)[:45], (seed, repr(error)[:160]))
    assert not failures, "\n".join(map(str, failures.values()))
