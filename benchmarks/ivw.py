"""IVW, from tensors and from a table."""

from collections.abc import Iterator

import torch

import torchmr as mr
from benchmarks.harness import Line, seconds, workload


def effects(exposures: tuple[int, ...], outcomes: tuple[int, ...], device: torch.device) -> mr.Pairs:
    generator = torch.Generator(device).manual_seed(0)

    def draw(shape: tuple[int, ...], size: float) -> tuple[torch.Tensor, torch.Tensor]:
        options = {"generator": generator, "dtype": torch.float64, "device": device}
        return size * torch.randn(shape, **options), 0.005 + 0.01 * torch.rand(shape, **options)

    return mr.Pairs(*draw(exposures, 0.08), *draw(outcomes, 0.012))


@workload("cpu")
def ivw_grid(device: torch.device) -> Iterator[Line]:
    one, grid = effects((100,), (100,), device), effects((1000, 1, 100), (1, 1000, 100), device)
    yield Line("IVW, one pair, to a table", 1e3 * seconds(lambda: mr.fit(one, "ivw"), 21), "ms")
    yield Line("IVW, 1,000 x 1,000 grid of 100 variants, to a table", seconds(lambda: mr.fit(grid, "ivw"), 5), "s", 0.4)


@workload("cuda")
def ivw_gpu(device: torch.device) -> Iterator[Line]:
    pairs = effects((1_000_000, 200), (1_000_000, 200), device)
    yield Line("IVW, a million pairs of 200 variants", seconds(lambda: mr.IVW()(pairs)), "s", 2)
