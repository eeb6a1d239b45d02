"""Timing and reporting. A workload is a function of the device that yields `Line`s."""

import os
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

DATA = Path(os.environ.get("TORCHMR_DATA", Path(__file__).parents[2] / "shared" / "data"))


class Line(NamedTuple):
    label: str
    value: float
    unit: str
    at_most: float | None = None
    at_least: float | None = None
    note: str = ""

    @property
    def met(self) -> bool:
        return (self.at_most is None or self.value <= self.at_most) and self.value >= (self.at_least or 0)

    def __str__(self) -> str:
        bound = f"<= {self.at_most:g}" if self.at_most else f">= {self.at_least:g}" if self.at_least else ""
        verdict = f"{'met' if self.met else 'MISSED'} {bound}" if bound else ""
        return f"{self.label:<66}{self.value:>10.4g} {self.unit:<8}{verdict:<18}{self.note}".rstrip()


Workload = Callable[[torch.device], Iterator[Line]]
WORKLOADS: dict[str, tuple[Workload, tuple[str, ...], float | None]] = {}


def workload(*devices: str, memory: float | None = 2) -> Callable[[Workload], Workload]:
    """Register a workload under its function's name, for "cpu", "cuda" or both, with its limit in GB."""

    def register(function: Workload) -> Workload:
        WORKLOADS[function.__name__.replace("_", "-")] = function, devices, memory
        return function

    return register


def once(call: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    value = call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started, value


def seconds(call: Callable[[], Any], repeats: int = 3) -> float:
    """The median wall time after one warm-up call."""
    once(call)
    return statistics.median(once(call)[0] for _ in range(repeats))
