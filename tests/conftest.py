import os
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from jaxtyping import install_import_hook

# The axis names in these modules' annotations are checked on every call. The solvers' kernels are left out,
# because torch.compile has to trace them.
with install_import_hook(
    [f"torchmr.inference.{name}" for name in ("draws", "resample", "implicit", "solve")], "beartype.beartype"
):
    import torchmr.methods.registry

from helpers import shared

import torchmr as mr

os.environ["MPLBACKEND"] = "Agg"
# Test processes run side by side, and their problems are too small to gain from threads.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["TORCHMR_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NO_GPU)])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def cuda():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    return torch.device("cuda")


@pytest.fixture(scope="session")
def scz():
    return mr.read_pairs(shared("pcmr/scz_mdd.csv"))


@pytest.fixture(scope="session")
def scz_background():
    return mr.read_pairs(shared("pcmr/scz_mdd_background.csv.gz"))


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    return mr.simulate.files(tmp_path_factory.mktemp("gwas"))


@pytest.fixture
def work(monkeypatch):
    """Counts what the pipeline and a scan do: the files read, the exposures clumped and the pairs fitted."""
    from torchmr.gwas import choosing, reading
    from torchmr.scanning.tasks import Scan

    done = SimpleNamespace(read=[], clumped=0, fitted=Counter())
    read_rows, clump, fit_pairs = reading.read_rows, choosing.clump_each, Scan._fit_pairs

    def reading_counted(study, *arguments):
        done.read.append(os.path.basename(study.file))
        return read_rows(study, *arguments)

    def clumping_counted(tables, *arguments):
        done.clumped += len(tables)
        return clump(tables, *arguments)

    def fitting_counted(self, stage, pairs, *arguments):
        done.fitted[stage] += len(pairs)
        return fit_pairs(self, stage, pairs, *arguments)

    def reset():
        done.read, done.clumped, done.fitted = [], 0, Counter()

    done.reset = reset
    monkeypatch.setattr(reading, "read_rows", reading_counted)
    monkeypatch.setattr(choosing, "clump_each", clumping_counted)
    monkeypatch.setattr(Scan, "_fit_pairs", fitting_counted)
    return done
