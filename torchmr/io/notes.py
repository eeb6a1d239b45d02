"""Cautions about a file: warnings, unless a scan is collecting them to store beside its results."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# Unlike the warnings module's own recorder, this is safe in threads.
_collected: ContextVar[list[str] | None] = ContextVar("collected", default=None)


def caution(text: str) -> None:
    notes = _collected.get()
    if notes is None:
        warnings.warn(text, stacklevel=3)
    else:
        notes.append(text)


@contextmanager
def collecting(notes: list[str]) -> Iterator[None]:
    token = _collected.set(notes)
    try:
        yield
    finally:
        _collected.reset(token)
