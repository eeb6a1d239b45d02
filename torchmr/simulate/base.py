"""What the simulators share."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

from torchmr.data.options import seed_number, whole_number
from torchmr.inference.draws import Draws
from torchmr.inference.execution import Plan

Data = TypeVar("Data")

GENOME_WIDE_Z = 5.451310437845478  # p = 5e-8


@dataclass(frozen=True)
class Simulation(Generic[Data]):
    """Simulated data, what is true of them, and random variants of the same studies if those were asked for."""

    data: Data
    truth: dict[str, Tensor]
    background: Data | None = None


def generate(
    design: Callable[[Draws], dict[str, Tensor]], n: int, width: int, seed: int, device: str | torch.device
) -> dict[str, Tensor]:
    """Run a design for `n` data sets of `width` variants. Its tensors are [data set, snp, ...].

    If it gives a `mask`, each data set keeps only those variants, padded with NaN to the longest.
    """
    plan = Plan.make(device)
    n = whole_number("n", n, 1, 10**8)
    root = Draws(torch.zeros(1, dtype=torch.int64, device=plan.device)).fork(seed_number(seed))
    whole: dict[str, Tensor] = {}
    for run in plan.chunks(n, width, cached=True):
        part = design(root.fork(torch.arange(run.start, run.stop, device=plan.device)))
        if "mask" in part:
            order = part["mask"].logical_not().argsort(dim=1, stable=True)[:, : int(part["mask"].sum(1).max())]
            rows = torch.arange(len(order), device=plan.device)[:, None]
            kept = part["mask"][rows, order]
            part = {name: _blanked(values[rows, order], kept) for name, values in part.items()}
        # Written in place: thousands of small parts between large temporaries would fragment the heap.
        for name, values in part.items():
            if name not in whole or whole[name].shape[1] < values.shape[1]:
                whole[name] = _padded(whole.get(name, values.new_empty(n, 0, *values.shape[2:])), values.shape[1])
            whole[name][run, : values.shape[1]] = values
    return whole


def _blanked(values: Tensor, kept: Tensor) -> Tensor:
    return values.masked_fill(~kept.view(*kept.shape, *[1] * (values.ndim - 2)), _blank(values))


def _padded(values: Tensor, width: int) -> Tensor:
    padded = values.new_full((len(values), width, *values.shape[2:]), _blank(values))
    padded[:, : values.shape[1]] = values
    return padded


def _blank(values: Tensor) -> float:
    return math.nan if values.is_floating_point() else 0


def correlated_studies(draws: Draws, variants: int, studies: int, correlation: Tensor | None = None) -> Tensor:
    """Standard normal [data set, snp, study], correlated along the last axis."""
    normal = draws.normal(variants * studies).view(-1, variants, studies)
    return normal if correlation is None else normal @ torch.linalg.cholesky(correlation).T


def ld_blocks(variants: int, neighbours: float, device: torch.device, size: int = 10) -> Tensor:
    """Correlations that fall geometrically with distance, within independent blocks."""
    places = torch.arange(variants, device=device)
    return neighbours ** (places - places[:, None]).abs().double() * (places // size == places[:, None] // size)
