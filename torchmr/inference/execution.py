"""Where and how work runs: the device, chunk sizes, compilation and the progress bar."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from tqdm import tqdm

Kernel = Callable[..., tuple[Tensor, ...]]

# Sizes count the elements of one [problem, snp] tensor. A kernel holds a few dozen such tensors.
CPU_CACHE = 100_000  # enough for torch to use several threads, while the live tensors stay in L2 and L3
CPU_MEMORY = 3_000_000
CUDA_CACHE = 16_000_000  # nothing stays in a GPU's cache; this only hides the launch cost
CUDA_BYTES_PER_ELEMENT = 260
CUDA_FROM = 20_000_000  # variant-fits; below this, a CPU is done before CUDA has started
LEAST_MEMORY = 20_000
QUIET_SECONDS = 1
# Variant-fits from which compiling saves more time than it takes, with nothing cached on disk.
COMPILE_FROM = {"cpu": 120_000_000, "cuda": 600_000_000}
# The compiler tunes a kernel to the first (problems, variants) it sees. A small shape would leave a CPU with
# one thread. A wide one gives each GPU thread more sums than it has registers, and runs 60 times slower.
BUILD_SHAPE = {"cpu": (2000, 128), "cuda": (512, 32)}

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
    def make(cls, device: str | torch.device, work: float = 0, compile: bool | None = None) -> "Plan":
        """Plan `work` variant-fits (problems times variants) on a device."""
        device = choose_device(device, work)
        compiled = work >= COMPILE_FROM[device.type] if compile is None else compile
        if device.type == "cpu":
            # glibc returns freed memory to the system, and pays a page fault to use it again, until it has
            # seen one block this large freed. Without this line a first fit takes twice as long.
            torch.empty(2**25 - 2**13, dtype=torch.uint8, device=device)
            return cls(device, CPU_CACHE, CPU_MEMORY, compiled)
        free, total = torch.cuda.mem_get_info(device)
        free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        memory = (total >> (total // max(free, 1)).bit_length()) // CUDA_BYTES_PER_ELEMENT
        return cls(device, min(CUDA_CACHE, memory // 8), memory, compiled)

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

    def evaluate(
        self, kernel: Kernel, theta: Tensor, data: Sequence[Tensor], rows: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """Run `kernel(theta, *data)` on the ascending `rows` of the data, a cache's worth at a time.

        `theta` and the outputs have the problem axis last, and the data have it first.
        """
        return join([outputs for _, outputs in self._pieces(kernel, theta, data, rows, -1)], -1)

    def transform(
        self,
        kernel: Kernel,
        theta: Tensor,
        data: Sequence[Tensor],
        rows: Tensor | None = None,
        into: Sequence[Tensor] = (),
    ) -> Sequence[Tensor]:
        """Like `evaluate`, for outputs shaped like the data. They can go `into` the tensors of a past call."""
        for place, outputs in self._pieces(kernel, theta, data, rows, 0):
            into = into or [output.new_empty(len(data[0]), *output.shape[1:]) for output in outputs]
            for whole, output in zip(into, outputs, strict=True):
                if isinstance(place, slice):
                    whole[place] = output
                else:
                    whole.index_copy_(0, place, output)
        return into

    def _pieces(
        self, kernel: Kernel, theta: Tensor, data: Sequence[Tensor], rows: Tensor | None, axis: int
    ) -> Iterator[tuple[slice | Tensor, tuple[Tensor, ...]]]:
        count, width = theta.shape[-1], max(column.shape[1:].numel() for column in data)
        for run in self.chunks(count, width, cached=True):
            if rows is None or count == len(data[0]):
                yield run, self.call(kernel, [theta[..., run]], [column[run] for column in data], axis)
            else:
                part = [column.index_select(0, rows[run]) for column in data]
                yield rows[run], self.call(kernel, [theta[..., run]], part, axis)

    def call(
        self, kernel: Kernel, states: Sequence[Tensor], data: Sequence[Tensor] = (), axis: int = -1
    ) -> tuple[Tensor, ...]:
        """`kernel(*states, *data)`, compiled if the plan says so.

        The problem axis is the last of the states, the first of the data, and `axis` of the outputs.
        """
        count = states[0].shape[-1]
        if not self.compiled or count == 0:
            return kernel(*states, *data)
        compiled = _compiled(kernel, self.device)
        if count > 1:
            return compiled(states, data)
        # An axis of 1 would be built apart, for the sake of one straggler.
        return tuple(output.narrow(axis, 0, 1) for output in compiled(*_resized(states, data, 2)))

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


class _Compiled:
    """A kernel under torch.compile, which caches its builds on disk; eager where it cannot be built."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.built = kernel, False
        self.current = torch.compile(kernel, dynamic=False, options={"split_reductions": False})

    def __call__(self, states: Sequence[Tensor], data: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if not self.built:
            self.built = True
            self(*_resized(states, data, *BUILD_SHAPE[states[0].device.type]))
        arguments = [_varying(state, [state.ndim - 1]) for state in states]
        arguments += [_varying(column, [0, 1][: column.ndim]) for column in data]
        try:
            return self.current(*arguments)
        except torch._dynamo.exc.TorchDynamoException as error:
            reason = str(error).splitlines()[0]
            warnings.warn(f"torch.compile failed, so the work runs uncompiled: {reason}", stacklevel=2)
            self.current = self.kernel
            return self.kernel(*arguments)


@functools.cache
def _compiled(kernel: Kernel, device: torch.device) -> _Compiled:
    return _Compiled(kernel)


def _resized(
    states: Sequence[Tensor], data: Sequence[Tensor], count: int, width: int | None = None
) -> tuple[list[Tensor], list[Tensor]]:
    """A kernel's arguments, repeated or cut to `count` problems and `width` variants."""

    def fit(tensor: Tensor, axis: int, length: int) -> Tensor:
        return tensor.index_select(axis, torch.arange(length, device=tensor.device) % tensor.shape[axis])

    rows = [fit(column, 0, count) for column in data]
    return [fit(s, -1, count) for s in states], [fit(c, 1, width) if width and c.ndim > 1 else c for c in rows]


def _varying(tensor: Tensor, axes: list[int]) -> Tensor:
    """Mark the problem and variant axes, so that one build serves all sizes while other sizes stay fixed."""
    # Fresh and dense: the strides and base of a view would each be a reason to compile again.
    fresh = tensor.contiguous().detach()
    torch._dynamo.maybe_mark_dynamic(fresh, axes)
    return fresh
