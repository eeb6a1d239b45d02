"""The one iteration loop: each problem stops on its own, and leaves the batch when it does."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

State = TypeVar("State", bound=tuple)


def iterate(
    step: Callable[[State, Tensor], tuple[State, Tensor]], state: State, max_steps: int, wanted: Sequence[str]
) -> tuple[Tensor, ...]:
    """Apply `step(state, rows) -> (state, done)` until every problem is done or the steps run out.

    `state` is a named tuple of tensors with the problem axis last, and `rows` numbers the problems still in
    it. Returns which problems finished, then the last value of each `wanted` field.
    """
    answers = {name: getattr(state, name).clone() for name in wanted}
    rows = torch.arange(state[0].shape[-1], device=state[0].device)
    finished = torch.ones_like(rows, dtype=torch.bool)

    def record(places: Tensor) -> None:
        for name, answer in answers.items():
            values = _select(getattr(state, name), places)
            answer.scatter_(-1, rows[places].expand_as(values), values)

    for _ in range(max_steps):
        if len(rows) == 0:
            break
        state, done = step(state, rows)
        leaving = int(done.sum())
        if leaving:
            order = done.argsort(stable=True)
            record(order[-leaving:])
            keep = order[:-leaving]
            rows = rows[keep]
            state = type(state)(*(_select(field, keep) for field in state))
    record(torch.arange(len(rows), device=rows.device))
    return finished.index_fill(0, rows, False), *answers.values()


def _select(field: Tensor, places: Tensor) -> Tensor:
    # gather is several times faster than index_select along the last axis.
    return field.gather(-1, places.expand(*field.shape[:-1], -1))
