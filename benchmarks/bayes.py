"""int2MR and FLOW-MR, beside stock Pyro NUTS and NumPyro on the same marginal models.

ESS is the smallest bulk effective sample size among the effects, and the time includes the warm-up.
"""

import statistics
from collections.abc import Iterator

import pandas as pd
import torch

import torchmr as mr
from benchmarks import nuts
from benchmarks.harness import DATA, Line, once, seconds, workload


def example() -> mr.GroupedPairs:
    shares = {"combined": 0.5, "group0": 0, "group1": 1}
    return mr.GroupedPairs.from_frame(pd.read_csv(DATA / "int2mr/example.csv"), shares)


def bmi() -> mr.Traits:
    return mr.Traits.from_frame(pd.read_csv(DATA / "flowmr/bmi_t2d.csv"))


def lipids() -> mr.Traits:
    frame = pd.read_csv(DATA / "flowmr/lipids_cad.csv").query("pval_selection < 1e-6")
    return mr.Traits.from_frame(frame, stages=[0, 0, 0, 1, 1, 1, 2])


def rate(label: str, model: mr.Method, data: object, target: float | None, seeds: int = 1, r: float = 0) -> Line:
    """Effective draws a second, summed over the batch: the median over seeds. `r` is the R package's rate."""
    walls, rates = [], []
    for seed in range(seeds):
        wall, result = once(lambda seed=seed: model(data, seed=seed))
        assert (result.status == mr.Status.OK).all(), result.status
        walls.append(wall)
        rates.append(float(torch.stack([row["ess"] for row in result.terms.values()]).amin(0).sum()) / wall)
    note = f"{statistics.median(walls):.3g} s" + (
        f"; {statistics.median(rates) / (2 * r):,.0f}x the recorded R rate" if r else ""
    )
    return Line(label, statistics.median(rates), "ESS/s", at_least=target, note=note)


@workload("cpu")
def int2mr(device: torch.device) -> Iterator[Line]:
    mr.Int2MR()(example())
    yield rate("int2MR, the authors' example", mr.Int2MR(), example(), 2600, 5, 1490 / 23)
    batch = mr.simulate.int2mr(1000, design="paper", variants=200).data
    yield rate("int2MR, batch of 64 with 200 variants", mr.Int2MR(), batch[:64], 13_000, 3, 1490 / 23)
    yield Line("int2MR, Laplace, batch of 1,000", seconds(lambda: mr.Int2MR("laplace")(batch)), "ms/pair", 1)
    for label, options in (("overlapping samples", {"overlap": 0.5}), ("LD blocks of ten", {"ld": 0.5})):
        yield rate(f"int2MR, one pair with {label}", mr.Int2MR(), mr.simulate.int2mr(**options).data, None)


@workload("cpu")
def flowmr(device: torch.device) -> Iterator[Line]:
    mr.FlowMR(target_ess=50)(bmi())
    yield rate("FLOW-MR, bmi_t2d, the authors' priors", mr.FlowMR(second_stage=False), bmi(), 600, 5, 98 / 106)
    yield rate("FLOW-MR, bmi_t2d", mr.FlowMR(), bmi(), 600, 5, 98 / 106)
    yield rate("FLOW-MR, lipids_cad", mr.FlowMR(), lipids(), 30, 1, 172 / 1248)
    yield rate("FLOW-MR, 12 simulated traits", mr.FlowMR(), mr.simulate.flowmr(traits=12, variants=300).data, None)


@workload("cpu", memory=None)
def peers_nuts(device: torch.device) -> Iterator[Line]:
    for label, model, data in (
        ("the int2MR example", mr.Int2MR("laplace"), example()),
        ("bmi_t2d", mr.FlowMR("laplace", second_stage=False), bmi()),
        ("lipids_cad", mr.FlowMR("laplace", second_stage=False), lipids()),
    ):
        yield Line(f"Stock Pyro NUTS, {label}", nuts.pyro_rate(model, data), "ESS/s")
        yield Line(f"NumPyro NUTS, {label}, compiling not counted", nuts.numpyro_rate(model, data), "ESS/s")


@workload("cuda")
def int2mr_gpu(device: torch.device) -> Iterator[Line]:
    batch = mr.simulate.int2mr(1000, design="paper", variants=200, device=device).data
    yield Line(
        "int2MR, 1,000 pairs of 200 variants to an ESS of 1,000", seconds(lambda: mr.Int2MR()(batch), 1), "s", 20
    )


@workload("cuda")
def flowmr_gpu(device: torch.device) -> Iterator[Line]:
    batch = mr.simulate.flowmr(200, device=device).data
    yield Line("FLOW-MR, 200 problems of three traits to an ESS of 1,000", once(lambda: mr.FlowMR()(batch))[0], "s")
