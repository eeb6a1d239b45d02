"""A row of the table: a measure over replicates, its Monte Carlo error, and what is required of it."""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from torch import Tensor

import torchmr as mr

MANY, FEW, FEWEST, ESS = 1000, 200, 50, 200
HEADING = (
    "| Method | Design | Measure | Data sets | torchmr | Required | Paper | Other methods |\n" + "| --- " * 8 + "|"
)


@dataclass
class Size:
    share: float = 1
    seed: int = 0
    device: str = "cpu"
    _cells: itertools.count = field(default_factory=itertools.count)

    def draw(self, design: Callable, usual: int, /, **options: object):
        """Fresh data sets for a cell, so that the cells' errors are independent."""
        seed = 1000 * self.seed + next(self._cells)
        return design(max(4, round(usual * self.share)), seed=seed, device=self.device, **options)


@dataclass
class Cell:
    method: str
    design: str
    measure: str
    values: Tensor  # one for each data set: a flag, or an error
    least: float | None = None
    most: float | None = None
    paper: str = ""
    others: Mapping[str, Tensor] = field(default_factory=dict)

    @property
    def is_rate(self) -> bool:
        return not self.values.is_floating_point()

    @property
    def mean(self) -> float:
        return float(self.values.double().nanmean())

    def error(self, at: float | None = None) -> float:
        """A rate is compared with a bound by the error that it would have there."""
        if self.is_rate:
            rate = self.mean if at is None else at
            return math.sqrt(rate * (1 - rate) / len(self.values))
        known = self.values[self.values.isfinite()]
        return float(known.std()) / math.sqrt(len(known))

    @property
    def met(self) -> bool:
        return self.within(2)

    def within(self, errors: float) -> bool:
        above = self.least is None or self.mean >= self.least - errors * self.error(self.least)
        return above and (self.most is None or self.mean <= self.most + errors * self.error(self.most))

    def __str__(self) -> str:
        if self.is_rate:
            value, form = f"{self.mean:.1%} ± {100 * self.error():.1f}", "{:.0%}"
            bounds = [f"{sign} {bound:.0%}" for sign, bound in (("≥", self.least), ("≤", self.most)) if bound]
        else:
            value, form = f"{self.mean:.4f} ± {self.error():.4f}", "{:.3f}"
            bounds = (
                [f"within {self.most:g}" if self.most else "0"]
                if self.most is not None
                else ["> 0"] * (self.least == 0)
            )
        others = ", ".join(f"{name} {form.format(own.double().nanmean())}" for name, own in self.others.items())
        required = " ".join(bounds) + " **missed**" * (not self.met)
        cells = self.method, self.design, self.measure, f"{len(self.values):,}", value, required, self.paper, others
        return "| " + " | ".join(cells) + " |"


def rejects(result: mr.Result) -> Tensor:
    return result.pvalue < 0.05


def covers(result: mr.Result, truth: float) -> Tensor:
    """A data set without an interval counts as a miss."""
    return (result.ci_low <= truth) & (result.ci_high >= truth)
