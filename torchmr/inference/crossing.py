"""Where a rising function first reaches 0, for many functions at once."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchmr.inference.loop import iterate

LAST_STEP, MAX_STEPS = 1e-5, 60
GROWTH, FURTHEST = 3.0, 1e5


class Bracket(NamedTuple):
    trial: Tensor
    before: Tensor  # the last point, and the value there
    value: Tensor
    low: Tensor
    high: Tensor


def first_crossing(function: Callable[[Tensor, Tensor], Tensor], guess: Tensor, most: Tensor) -> Tensor:
    """By secant steps from 0, where `function(points, rows)` is about −1, up to `most`.

    A function that stays below 0 gives `most`, which may be infinite. A guess of NaN gives NaN.
    """

    def step(state: Bracket, rows: Tensor) -> tuple[Bracket, Tensor]:
        at, value = state.trial, function(state.trial, rows)
        low, high = torch.where(value < 0, at, state.low), torch.where(value < 0, state.high, at)
        secant = at - value * (at - state.before) / (value - state.value)
        inside = (secant >= low) & (secant <= torch.minimum(high, GROWTH * at))
        trial = torch.where(inside, secant, torch.minimum((low + high) / 2, GROWTH * at))
        trial = trial.masked_fill(trial > FURTHEST, math.inf)
        return Bracket(trial, at, value, low, high), ~((trial - at).abs() > LAST_STEP) | trial.isinf()

    zero = torch.zeros_like(guess)
    return iterate(step, Bracket(torch.minimum(guess, most), zero, zero - 1, zero, most), MAX_STEPS, ["trial"])[1]
