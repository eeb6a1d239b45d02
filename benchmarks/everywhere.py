"""Every method with its defaults, through every interface, on shapes and data that nothing was tuned on."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

import torchmr as mr
from benchmarks.harness import Line, once, seconds, workload

SHARES = {"a": 0.0, "b": 1.0}
OTHER_DATA = {"tsls", "rivw", "cause"} | {name for name, method in mr.METHODS.items() if method.needs.region}
NAMES = [name for name in mr.METHODS if name not in OTHER_DATA]
# What is left of a method for training: its point estimate.
POINT = {"n_boot": 0, "n_perm": 0, "inference": "laplace"}
HEADING = (
    "| Method | One pair of 3 | of 70 | of 5,000 | Batch | Null | Weak | Pleiotropic | Ragged | `mr.fit` | Scan "
    "| `torchmr fit` | Forward | Backward |\n" + "| --- " * 14 + "|"
)
FIRST_FIT = """
import sys, time, torch
started = time.perf_counter()
import torchmr as mr
mr.fit(mr.read_pairs(sys.argv[1]), sys.argv[2].split(","))
print(time.perf_counter() - started)
"""


def data(name: str, pairs: int, snps: int, kind: str = "usual", device: str | torch.device = "cpu"):
    """`kind` is usual, null, weak, pleiotropic, or ragged: from 3 variants up to `snps`, evenly in the logarithm."""
    generator = torch.Generator(device).manual_seed(11)

    def draw(sampler: Callable, *shape: int) -> torch.Tensor:
        return sampler(pairs, *shape, generator=generator, dtype=torch.float64, device=device)

    def trait(truth: torch.Tensor, scale: float) -> tuple[torch.Tensor, torch.Tensor]:
        se = scale * (1 + draw(torch.rand, snps))
        return truth + se * draw(torch.randn, snps), se

    x = (0.005 if kind == "weak" else 0.03) * (1 - draw(torch.rand, snps).log() / 2) * draw(torch.randn, snps).sign()
    direct = (draw(torch.rand, snps) < (0.7 if kind == "pleiotropic" else 0.1)) * (
        0.3 * x + 0.02 * draw(torch.randn, snps)
    )
    y = (0 if kind == "null" else 0.15) * x + direct
    sizes = 3 * (snps / 3) ** draw(torch.rand, 1) if kind == "ragged" else snps
    mask, first, last = torch.arange(snps, device=device) < sizes, trait(x, 0.003), trait(y, 0.006)
    if (accepts := mr.METHODS[name].needs.data or mr.Pairs) is mr.Pairs:
        return mr.Pairs(*first, *last, mask, n_exposure=1e5, n_outcome=5e4)
    middle = trait(0.4 * x + 0.03 * draw(torch.randn, snps) * (accepts is mr.Traits), 0.005)
    if accepts is mr.GroupedPairs:
        return mr.GroupedPairs(
            *first, *(torch.stack(both, -1) for both in zip(middle, last, strict=True)), SHARES, mask
        )
    return mr.Traits(*(torch.stack(each, -1) for each in zip(first, middle, last, strict=True)), mask=mask)


def batch_for(name: str, model: mr.Method, duration: float, device: torch.device) -> int:
    """How many pairs of 70 variants take about so many seconds, up to a million."""
    count = 2
    model(data(name, 1, 70, device=device))  # which imports what it needs
    while (
        wall := once(lambda count=count: model(data(name, count, 70, device=device), brief=True))[0]
    ) < 0.25 and count < 10**5:
        count *= 4
    return max(2, min(10**6, round(count * duration / wall)))


def cell(wall: float, pairs: int) -> str:
    return f"{float(f'{1e3 * wall / pairs:.2g}'):g}"


def row(name: str, device: torch.device, folder: Path) -> list[str]:
    """Milliseconds a pair."""
    model = mr.METHODS[name]()
    point = mr.METHODS[name](**{option: value for option, value in POINT.items() if option in model.options})
    count, cells = batch_for(name, model, 1, device), [name]
    for snps in (3, 70, 5000):
        one = data(name, 1, snps, device=device)
        wall, result = once(lambda one=one: model(one))
        wall = seconds(lambda one=one: model(one)) if wall < 0.3 else wall
        cells.append(cell(wall, 1) if result.status != mr.Status.TOO_FEW_VARIANTS else "")
    for kind, snps in (("usual", 70), ("null", 70), ("weak", 70), ("pleiotropic", 70), ("ragged", 450)):
        batch = data(name, min(count, 50_000), snps, kind, device)
        cells.append(cell(once(lambda batch=batch: model(batch))[0], len(batch)))

    batch = data(name, min(count, 20_000), 70, device=device)
    batch.to_frame().to_parquet(table := folder / f"{name}.parquet")
    shares = {"proportion": SHARES} if name == "int2mr" else {}
    command = [sys.executable, "-m", "torchmr", "fit", table, "--method", name, "--out", folder / f"{name}-out.parquet"]
    command += ["--device", str(device), *(["--proportion", "a=0", "b=1"] if shares else [])]
    cells.append(cell(once(lambda: mr.fit(batch, name))[0], len(batch)))
    cells.append(
        cell(
            once(lambda: mr.scan(instruments=table, methods=name, out=folder / name, device=device, **shares))[0],
            len(batch),
        )
    )
    cells.append(
        f"{once(lambda: subprocess.run(command, capture_output=True, check=True))[0]:.1f} s for {len(batch):,}"
    )

    training = data(name, 256, 70, device=device)
    (training.beta if isinstance(training, mr.Traits) else training.beta_outcome).requires_grad_()
    point(training).estimate.nansum().backward()
    forward, loss = once(lambda: point(training).estimate.nansum())
    return [*cells, cell(forward, 256), cell(once(loss.backward)[0], 256)]


@workload("cpu", memory=None)
def everywhere(device: torch.device) -> Iterator[Line]:
    print(HEADING)
    with tempfile.TemporaryDirectory() as folder:
        for name in NAMES:
            print("| " + " | ".join(row(name, device, Path(folder))) + " |", flush=True)
    yield from ()


@workload("cpu", memory=None)  # making a million problems takes over 10 GB
def minute(device: torch.device) -> Iterator[Line]:
    for name in NAMES:
        model = mr.METHODS[name]()
        small, large = (data(name, batch_for(name, model, duration, device), 70) for duration in (2, 50))
        before, after = (
            1e3 * once(lambda batch=batch, model=model: model(batch, brief=True))[0] / len(batch)
            for batch in (small, large)
        )
        note = f"{before:.2g} in a batch of {len(small):,}"
        yield Line(f"{name}, batch of {len(large):,}", after, "ms/pair", float(f"{2 * before:.2g}"), note=note)


@workload("cpu")
def start(device: torch.device) -> Iterator[Line]:
    def run(*arguments: object) -> str:
        return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True).stdout

    yield Line("torchmr --help", seconds(lambda: run("-m", "torchmr", "--help"), 5), "s", 0.3)
    with tempfile.TemporaryDirectory() as folder:
        data("ivw", 1, 70).to_frame().to_csv(path := Path(folder, "pair.csv"))
        for methods in ("ivw", "ivw,egger,weighted_median,simple_mode,weighted_mode", "lova", "pcmr"):
            wall = min(float(run("-c", FIRST_FIT, path, methods)) for _ in range(3))
            yield Line(f"From importing torch to a first table: {methods[:20]}", wall, "s", 1)
