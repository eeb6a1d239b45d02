import os
from pathlib import Path

import pandas as pd
import pytest
import torch

import torchmr as mr

ROOT = Path(__file__).parent.parent
DATA = Path(os.environ.get("TORCHMR_DATA", ROOT.parent / "shared" / "data"))
EFFECTS = ("beta_exposure", "se_exposure", "beta_outcome", "se_outcome")


def shared(name):
    """The path of a file of reference data, which belongs to its authors and is not in this repository."""
    if not (DATA / name).exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"the reference data {DATA / name} is missing")
    return DATA / name


def classic(dataset, rows=slice(None)):
    return mr.Pairs.from_frame(pd.read_csv(shared(f"classic/{dataset}.csv")).iloc[rows])


def expected(method):
    """The R packages' values for a method, as {(dataset, tool): {quantity: value}}."""
    table = pd.read_csv(shared("classic/expected.csv")).query("method == @method")
    assert len(table)
    return {key: dict(zip(rows.quantity, rows.value, strict=True)) for key, rows in table.groupby(["dataset", "tool"])}


def effects(pairs):
    return [getattr(pairs, name) for name in EFFECTS]


def random_effects(*shape, seed=0, slope=0.3):
    """Strong instruments with unequal standard errors, some of them pleiotropic."""
    generator = torch.Generator().manual_seed(seed)

    def draw(sampler):
        return sampler(shape, generator=generator, dtype=torch.float64)

    sx, sy = 0.004 + 0.003 * draw(torch.rand), 0.008 + 0.008 * draw(torch.rand)
    beta = (0.04 + 0.08 * draw(torch.rand)) * draw(torch.randn).sign()
    slopes = slope + 0.6 * (draw(torch.rand) < 0.25) + 0.08 * draw(torch.randn)
    direct = 0.02 * draw(torch.randn) * (draw(torch.rand) < 0.4)
    return [beta + sx * draw(torch.randn), sx, slopes * beta + direct + sy * draw(torch.randn), sy]


def close(actual, wanted, rtol=1e-9, atol=1e-12):
    actual = torch.as_tensor(actual, dtype=torch.float64).detach().cpu()
    wanted = torch.as_tensor(wanted, dtype=torch.float64).detach().cpu()
    wanted = wanted.expand_as(actual) if wanted.numel() != actual.numel() else wanted.reshape(actual.shape)
    torch.testing.assert_close(actual, wanted, rtol=rtol, atol=atol, equal_nan=True)
