"""The standard estimators, on fastMR's workloads and beside pytwosamplemr."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch

import torchmr as mr
from benchmarks.harness import Line, once, seconds, workload


def effects(exposures: tuple[int, ...], outcomes: tuple[int, ...], device: torch.device) -> mr.Pairs:
    generator = torch.Generator(device).manual_seed(0)

    def draw(shape: tuple[int, ...], size: float) -> tuple[torch.Tensor, torch.Tensor]:
        options = {"generator": generator, "dtype": torch.float64, "device": device}
        return size * torch.randn(shape, **options), 0.005 + 0.01 * torch.rand(shape, **options)

    return mr.Pairs(*draw(exposures, 0.08), *draw(outcomes, 0.012))


def against(peer: str, cpu_seconds: float, wall: float) -> str:
    return f"{cpu_seconds / 2 / wall:,.1f}x the recorded {peer} time on two cores"


@workload("cpu")
def classical(device: torch.device) -> Iterator[Line]:
    one = mr.simulate.lova().data
    yield Line("IVW, one pair of 100 variants, to a table", 1e3 * seconds(lambda: mr.fit(one, "ivw"), 21), "ms")
    yield Line("The standard five methods, the same", 1e3 * seconds(lambda: mr.fit(one), 5), "ms")
    short, long = (mr.simulate.lova(500, variants=snps).data for snps in (100, 400))
    five = ["ivw", "egger", *(model(n_boot=100) for model in (mr.WeightedMedian, mr.SimpleMode, mr.WeightedMode))]
    for label, data, methods, peer, target, repeats in (
        ("IVW, 1,000 x 1,000 grid", effects((1000, 1, 100), (1, 1000, 100), device), "ivw", 1.67, 0.4, 5),
        ("IVW and Egger, 300 x 300 grid", effects((300, 1, 100), (1, 300, 100), device), five[:2], 0.67, 0.08, 9),
        ("Weighted median, 500 x 100, 1,000 draws", short, "weighted_median", 2.06, 0.5, 5),
        ("Weighted mode, the same", short, "weighted_mode", 74, 7, 1),
        ("Five methods, 500 x 400, 100 draws", long, five, 14.7, 2.5, 1),
    ):
        wall = seconds(lambda data=data, methods=methods: mr.fit(data, methods), repeats)
        yield Line(f"{label}, to a table", wall, "s", target, note=against("fastMR", peer, wall))


@workload("cpu")
def robust(device: torch.device) -> Iterator[Line]:
    pairs = mr.simulate.lova(1000).data
    for method, peer, cpu_seconds, target in (
        ("presso", "MRPRESSO", 152, 10),
        ("raps", "mr.raps", 0.23, 0.2),
        ("cml", "pytwosamplemr", 201 * 0.061, 15),
        ("conmix", None, 0, None),
    ):
        wall = seconds(lambda method=method: mr.fit(pairs, method), 1)
        note = against(peer, cpu_seconds * 1000, wall) if peer else ""
        yield Line(f"{method}, batch of 1,000 with 100 variants", wall, "ms/pair", target, note=note)


@workload("cpu", memory=None)  # the DataFrame alone takes 1 GB
def table(device: torch.device) -> Iterator[Line]:
    generator = np.random.default_rng(0)
    pair = np.repeat(np.arange(100_000), generator.integers(20, 181, 100_000))
    slot = np.arange(len(pair)) - np.searchsorted(pair, pair)
    names = {
        "exposure": ("exposure_", pair // 100),
        "outcome": ("outcome_", pair % 100),
        "snp": ("rs", pair // 100 * 200 + slot),
    }
    columns = {
        name: (stem + pd.Index(range(codes.max() + 1)).astype(str)).take(codes) for name, (stem, codes) in names.items()
    }
    del names, slot
    for side in ("exposure", "outcome"):
        columns |= {
            f"beta_{side}": generator.normal(0, 0.05, len(pair)),
            f"se_{side}": generator.uniform(0.005, 0.01, len(pair)),
        }
    frame = pd.DataFrame(columns, copy=False)
    del columns, pair
    wall = seconds(lambda: mr.fit(frame, ["ivw", "egger"]), 1)
    yield Line("IVW and Egger, ragged DataFrame of 100,000 pairs, 10 million rows", wall, "s", 3)


@workload("cpu")
def peers_classical(device: torch.device) -> Iterator[Line]:
    import pytwosamplemr as peer

    pairs = mr.simulate.lova(200).data
    first = pairs[:1]
    one = peer.mr_input(*(getattr(pairs, name)[0].numpy() for name in list(pairs.COLUMNS)[:4]))
    for method, call in (
        ("ivw", lambda: peer.mr_ivw(one)),
        ("egger", lambda: peer.mr_egger(one)),
        ("weighted_median", lambda: peer.mr_median(one, iterations=1000)),
        ("weighted_mode", lambda: peer.mr_mbe(one, iterations=1000)),
        ("divw", lambda: peer.mr_divw(one)),
        ("conmix", lambda: peer.mr_conmix(one)),
        ("cml", lambda: peer.mr_cml(one, n=50_000, dp=False)),
    ):
        model = mr.CML(n_boot=0) if method == "cml" else mr.METHODS[method]()
        theirs, alone = seconds(call, 9), seconds(lambda model=model: model(first), 9)
        batch = once(lambda model=model: model(pairs))[0] / 200
        note = f"torchmr: {1e3 * alone:.3g} ms alone, {1e3 * batch:.3g} ms/pair in a batch of 200"
        yield Line(f"pytwosamplemr, {method}, 100 variants", 1e3 * theirs, "ms/pair", note=note)


@workload("cuda")
def classical_gpu(device: torch.device) -> Iterator[Line]:
    pairs = effects((1_000_000, 200), (1_000_000, 200), device)
    yield Line(
        "IVW and Egger, a million pairs of 200 variants", seconds(lambda: (mr.IVW()(pairs), mr.Egger()(pairs))), "s", 2
    )
    few = mr.simulate.lova(10_000, device=device).data
    yield Line("The standard five methods, 10,000 pairs of 100, to a table", once(lambda: mr.fit(few))[0], "s")
