import os
from pathlib import Path

import pandas as pd
import pytest
import torch
from scipy import stats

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


def assert_uniform_ranks(result, name, truth, bins=5):
    """Simulation-based calibration: each true value's rank among thinned draws is uniform."""
    ranks = []
    for pair, values in enumerate(truth):
        draws = result.draws(pair)[name].flatten(0, 1)
        ranks.append((draws[torch.linspace(0, len(draws) - 1, 8 * bins - 1).long()] < values).sum(0) // 8)
    counts = torch.nn.functional.one_hot(torch.stack(ranks), bins).sum(0).reshape(-1, bins)
    assert stats.chisquare(counts, axis=1).pvalue.min() > 0.002, counts


def stock_nuts(model, draws, start):
    import pyro
    from pyro.infer import MCMC, NUTS, autoguide

    with torch.random.fork_rng(devices=[]):
        pyro.set_rng_seed(0)
        kernel = NUTS(model, max_tree_depth=5, init_strategy=autoguide.init_to_value(values=start))
        chain = MCMC(kernel, draws, 150, disable_progbar=True)
        chain.run()
    return chain.get_samples()


def train(likelihood, data, steps, rate=0.05):
    optimiser = torch.optim.Adam(likelihood.parameters(), lr=rate)
    for _ in range(steps):
        optimiser.zero_grad()
        (-likelihood(data).sum()).backward()
        optimiser.step()


def assert_same_folder(first, second):
    """Two results folders hold the same tables and counts."""
    first, second = (mr.open_results(getattr(each, "path", each)) for each in (first, second))
    for table in ("results", "instruments", "variants"):
        pd.testing.assert_frame_equal(getattr(first, table)(), getattr(second, table)(), rtol=1e-7, atol=1e-300)
    # The studies that gave results are listed by tokens, which belong to a folder.
    assert first.summary | {"answered": 0} == second.summary | {"answered": 0}
    assert len(pd.read_csv(first.path / "results.csv")) == len(first.results())
