"""Where and how work runs: the device, chunk sizes, compilation and the progress bar."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from torchmr.inference.fusion import Arguments, Kernel, run_fused
from torchmr.inference.objective import Problems

# Sizes count the elements of one [problem, snp] tensor. A kernel holds a few dozen such tensors.
CPU_CACHE = 100_000  # enough for torch to use several threads, while the live tensors stay in L2 and L3
CPU_MEMORY = 3_000_000
CUDA_CACHE = 16_000_000  # nothing stays in a GPU's cache; this only hides the launch cost
CUDA_BYTES_PER_ELEMENT = 260
CUDA_FROM = 20_000_000  # variant-fits; below this, a CPU is done before CUDA has started
LEAST_MEMORY = 20_000
QUIET_SECONDS = 1
# The size up to which a solver replays its step. About a million should suit a GPU, where launching a smaller step
# takes longer than running it. It stays 0 until scripts/gpu, whose tests switch it on, has passed and timed it.
REPLAYED_UP_TO = {"cpu": 0, "cuda": 0}

_hidden = ContextVar("hidden", default=False)


def choose_device(name: str | torch.device, work: float = 0) -> torch.device:
    """Turn "auto", "cpu", "cuda" or "cuda:N" into a device that exists, for `work` variant-fits."""
    if name == "auto":
        return torch.device("cuda" if work >= CUDA_FROM and torch.cuda.is_available() else "cpu")
    kind, _, number = str(name).partition(":")
    if kind not in ("cpu", "cuda") or not (number.isdigit() or number == ""):
        raise ValueError(f"Unknown device {str(name)!r}. Use auto, cpu, cuda or cuda:N.")
    if kind == "cuda" and int(number or 0) >= torch.cuda.device_count():
        found = torch.cuda.device_count()
        raise ValueError(f"Device {str(name)!r} is not available: torch finds {found} CUDA devices. Use cpu.")
    return torch.device(name)


@dataclass(frozen=True)
class Plan:
    """How one call runs.

    On a GPU, chunks take half of the card, halved until that fits its free memory. Small changes in that leave
    the plan as it is, so that the same call repeats exactly.
    """

    device: torch.device
    cache: int
    memory: int
    compiled: bool = False
    bar: tqdm | None = None

    @classmethod
    def make(cls, device: str | torch.device, work: float = 0) -> "Plan":
        """Plan `work` variant-fits (problems times variants) on a device."""
        device = choose_device(device, work)
        if device.type == "cpu":
            # glibc returns freed memory to the system, and pays a page fault to use it again, until it has
            # seen one block this large freed. Without this line a first fit takes twice as long.
            torch.empty(2**25 - 2**13, dtype=torch.uint8, device=device)
            return cls(device, CPU_CACHE, CPU_MEMORY)
        free, total = torch.cuda.mem_get_info(device)
        free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        memory = (total >> (total // max(free, 1)).bit_length()) // CUDA_BYTES_PER_ELEMENT
        return cls(device, min(CUDA_CACHE, memory // 8), memory)

    def after(self, error: Exception) -> "Plan | None":
        """The plan with chunks of half the size, if the error is a lack of memory that this could cure."""
        lacking = isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)
        if not lacking or self.memory < 2 * LEAST_MEMORY:
            return None
        return replace(self, cache=min(self.cache, self.memory // 16), memory=self.memory // 2)

    @property
    def stream(self) -> int:
        """The block size for a closed form, whose few passes gain less from the cache than a block costs."""
        return min(self.memory, 8 * self.cache)

    def eager(self) -> "Plan":
        """The plan for a side job too small to repay its own compilation."""
        return replace(self, compiled=False)

    def chunks(self, count: int, width: int, *, cached: bool = False) -> list[slice]:
        """Cut `count` rows of `width` elements into even runs that fit in memory, or in the cache."""
        rows = max(1, (self.cache * (4 if self.compiled else 1) if cached else self.memory) // max(width, 1))
        pieces = max(1, -(-count // rows))
        return [slice(count * i // pieces, count * (i + 1) // pieces) for i in range(pieces)]

    def replay_from(self, problems: Problems) -> int:
        """How few problems must be left for a solver to replay its step. See `loop.iterate`."""
        return self.replayed_rows(problems.data) if problems.objective.never_waits else 0

    def replayed_rows(self, data: Sequence[Tensor]) -> int:
        return REPLAYED_UP_TO[self.device.type] // max(1, _row_size(data))

    def evaluate(
        self, kernel: Kernel, theta: Tensor, data: Sequence[Tensor], rows: Tensor | None = None, axis: int = -1
    ) -> tuple[Tensor, ...]:
        """Run `kernel(theta, *data)` on the ascending `rows` of the data, a cache's worth at a time.

        The problem axis is the last of `theta`, the first of the data, and `axis` of the outputs.
        """
        count, parts = theta.shape[-1], []
        if self.compiled and rows is None:
            rows = torch.arange(count, device=theta.device)  # so that one build serves both
        for run in self.chunks(count, _row_size(data), cached=True):
            if rows is not None and (self.compiled or count < len(data[0])):
                parts.append(self.call(kernel, [theta[..., run]], data, rows=rows[run], axis=axis))
            else:
                parts.append(kernel(theta[..., run], *(column[run] for column in data)))
        return join(parts, axis)

    def call(
        self,
        kernel: Kernel,
        states: Sequence[Tensor],
        data: Sequence[Any] = (),
        noise: Sequence[Tensor] = (),
        rows: Tensor | None = None,
        axis: int = -1,
    ) -> tuple[Tensor, ...]:
        """`kernel(*states, *data, *noise)`, compiled if the plan says so. See `fusion.Arguments` for their axes."""
        arguments = Arguments(states, data, noise, rows)
        if self.compiled and states and states[0].shape[-1] == 1 and (rows is not None or not data):
            # A lone straggler can take many steps, and the build needs two problems.
            twice = [torch.cat([state, state], -1) for state in states]
            outputs = self.call(kernel, twice, data, noise, None if rows is None else rows.repeat(2))
            return tuple(output.narrow(axis, 0, 1) for output in outputs)
        if self.compiled and arguments.fusable:
            return run_fused(kernel, arguments)
        return arguments.apply(kernel)

    @contextmanager
    def progress(self, name: str, total: int) -> Iterator["Plan"]:
        """Show a bar over `total` fits, on a terminal and only once the work has taken a while."""
        hidden = _hidden.get() or None
        with tqdm(
            total=total, desc=name, unit=" fits", unit_scale=True, delay=QUIET_SECONDS, leave=False, disable=hidden
        ) as bar:
            yield replace(self, bar=bar)

    def advance(self, fits: int) -> None:
        if self.bar is not None:
            self.bar.update(fits)

    def reach(self, fits: int) -> None:
        if self.bar is not None:
            self.bar.update(fits - self.bar.n)


@contextmanager
def without_bars() -> Iterator[None]:
    """For a caller that shows its own progress."""
    token = _hidden.set(True)
    try:
        yield
    finally:
        _hidden.reset(token)


def join(parts: Sequence[Sequence[Tensor]], axis: int = 0) -> tuple[Tensor, ...]:
    """Put the outputs of several chunks together."""
    if len(parts) == 1:
        return tuple(parts[0])
    return tuple(torch.cat(outputs, axis) for outputs in zip(*parts, strict=True))


def _row_size(data: Sequence[Tensor]) -> int:
    return max(column.shape[1:].numel() for column in data)
