"""The one iteration loop: each problem stops on its own, and leaves the batch when it does."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from torchmr.inference.replay import record

State = TypeVar("State", bound=tuple)
Step = Callable[[State, Tensor], tuple[State, Tensor]]

STEPS_BEFORE_REPLAY = 2  # recording costs about this many steps, which a loop that ends sooner would not repay
STEPS_BETWEEN_TESTS = 4


def iterate(
    step: Step[State], state: State, max_steps: int, wanted: Sequence[str], replay_from: int = 0
) -> tuple[Tensor, ...]:
    """Apply `step(state, rows) -> (state, done)` until every problem is done or the steps run out.

    `state` is a named tuple of tensors with the problem axis last, and `rows` numbers the problems still in
    it. Returns which problems finished, then the last value of each `wanted` field.

    Once no more than `replay_from` problems are left, they stay together and the step is replayed as a CUDA graph.
    Such a step must not wait for the device or change a tensor that it is given, and each field that it returns
    must be either a new tensor or the same field as before.
    """
    answers = {name: getattr(state, name).clone() for name in wanted}
    rows = torch.arange(state[0].shape[-1], device=state[0].device)
    finished = torch.ones_like(rows, dtype=torch.bool)

    def keep_answers(places: Tensor) -> None:
        leaving = rows[places]
        for name, answer in answers.items():
            values = _select(getattr(state, name), places)
            answer.scatter_(-1, leaving.expand_as(values), values)

    running, steps_with_few = None, 0
    for taken in range(max_steps):
        if len(rows) == 0:
            break
        if len(rows) <= replay_from:
            steps_with_few += 1
        if steps_with_few > STEPS_BEFORE_REPLAY:
            state, running = _replay(step, state, rows, max_steps - taken, wanted)
            break
        state, done = step(state, rows)
        leaving = int(done.sum())
        if leaving:
            order = done.argsort(stable=True)
            keep_answers(order[-leaving:])
            keep = order[:-leaving]
            rows = rows[keep]
            state = type(state)(*(_select(field, keep) for field in state))
    keep_answers(torch.arange(len(rows), device=rows.device))
    finished[rows] = False if running is None else ~running
    return finished, *answers.values()


def _replay(step: Step[State], state: State, rows: Tensor, steps: int, wanted: Sequence[str]) -> tuple[State, Tensor]:
    """The state with each problem's `wanted` fields as they were when it finished, and which are still running."""
    state = type(state)(*(field.clone(memory_format=torch.contiguous_format) for field in state))
    answers = {name: getattr(state, name).clone() for name in wanted}
    running = torch.ones_like(rows, dtype=torch.bool)

    def advance() -> None:
        after, done = step(state, rows)
        for name, answer in answers.items():
            torch.where(running, getattr(after, name), answer, out=answer)
        running.masked_fill_(done, False)
        for old, new in zip(state, after, strict=True):
            if new is not old:
                old.copy_(new)

    advance()  # any build for this size happens here, outside the recording
    launch = advance
    for taken in range(1, steps):
        if (taken - 1) % STEPS_BETWEEN_TESTS == 0 and not running.any():
            break
        if taken == 1:
            launch = record(advance, rows.device)
        launch()
    return state._replace(**answers), running  # type: ignore[attr-defined]


def _select(field: Tensor, places: Tensor) -> Tensor:
    # gather is several times faster than index_select along the last axis.
    return field.gather(-1, places.expand(*field.shape[:-1], -1))
