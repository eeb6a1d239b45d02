"""Kernels under torch.compile: one build for all sizes, from the same source as the eager path."""

import functools
import inspect
import types
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Kernel = Callable[..., tuple[Tensor, ...]]

# The compiler tunes a kernel to the first (problems, variants) it sees. A small shape would leave a CPU with
# one thread. A wide one gives each GPU thread more sums than it has registers, and runs 60 times slower.
BUILD_SHAPE = {"cpu": (2000, 128), "cuda": (512, 32)}
BUILD_REPLICATES = 12
OPTIONS = {"split_reductions": False}


class Arguments(NamedTuple):
    """A kernel's tensors, in its order. The last of the data has the variants as its last axis."""

    states: Sequence[Tensor]  # the problem axis is last
    data: Sequence[Any]  # the problem axis is first; an optional column may be None
    noise: Sequence[Tensor] = ()  # [replicate, snp]
    rows: Tensor | None = None  # the rows of the data that the states belong to, if not all

    def apply(self, kernel: Kernel) -> tuple[Tensor, ...]:
        data = self.data
        if self.rows is not None:
            data = [None if column is None else column.index_select(0, self.rows) for column in data]
        return kernel(*self.states, *data, *self.noise)

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in (*self.states, *self.data, *self.noise) if tensor is not None]

    @property
    def fusable(self) -> bool:
        """A length of 0 or 1 would need a build of its own, and the builds carry no gradient."""
        lengths = [state.shape[-1] for state in self.states] + [len(each) for each in (*self.data[-1:], *self.noise)]
        recording = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self.tensors)
        return min(lengths) > 1 and not recording

    def changed(self, change: Callable[[Tensor, dict[int, str]], Tensor]) -> "Arguments":
        """With `change(tensor, {axis: what it counts})` in the place of each tensor."""
        width = self.data[-1].shape[-1] if self.data else 0

        def axes(column: Tensor, first: str) -> dict[int, str]:
            if column.ndim > 1 and column.shape[-1] == width:
                return {0: first, column.ndim - 1: "snp"}
            return {0: first}

        return Arguments(
            [change(state, {state.ndim - 1: "problem"}) for state in self.states],
            [None if column is None else change(column, axes(column, "problem")) for column in self.data],
            [change(column, axes(column, "replicate")) for column in self.noise],
            None if self.rows is None else change(self.rows, {0: "problem"}),
        )


def run_fused(kernel: Kernel, arguments: Arguments) -> tuple[Tensor, ...]:
    # Two bound methods are equal only if their objects are the same one, and each call makes its own objects.
    parts = (kernel.__func__, kernel.__self__) if inspect.ismethod(kernel) else (kernel, None)
    form = tuple(None if column is None else column.dtype for column in arguments.data), arguments.rows is None
    return _build(*parts, arguments.tensors[0].device, form)(arguments)


class _Build:
    """A kernel's build, which torch caches on disk. It runs eagerly where it cannot be built."""

    def __init__(self, kernel: Kernel) -> None:
        def fused(arguments: Arguments) -> tuple[Tensor, ...]:
            return arguments.apply(kernel)

        # torch counts builds by code object and gives up after eight, so each kernel gets a copy of its own.
        own = types.FunctionType(fused.__code__.replace(), globals(), closure=fused.__closure__)
        self.eager, self.tuned = fused, False
        self.current = torch.compile(own, dynamic=False, options=dict(OPTIONS))

    @torch.no_grad()
    def __call__(self, arguments: Arguments) -> tuple[Tensor, ...]:
        if not self.tuned:
            self.tuned = True
            self(arguments.changed(_at_build_shape))
        try:
            return self.current(arguments.changed(_with_free_lengths))
        except torch._dynamo.exc.TorchDynamoException as error:
            reason = str(error).splitlines()[0]
            warnings.warn(f"torch.compile failed, so the work runs uncompiled: {reason}", stacklevel=2)
            self.current = self.eager
            return self.eager(arguments)


@functools.cache
def _build(function: Kernel, owner: Hashable, device: torch.device, form: Hashable) -> _Build:
    return _Build(function if owner is None else types.MethodType(function, owner))


def _at_build_shape(tensor: Tensor, axes: dict[int, str]) -> Tensor:
    problems, variants = BUILD_SHAPE[tensor.device.type]
    lengths = {"problem": problems, "snp": variants, "replicate": BUILD_REPLICATES}
    for axis, counted in sorted(axes.items(), reverse=True):
        tensor = tensor.index_select(axis, torch.arange(lengths[counted], device=tensor.device) % tensor.shape[axis])
    # Whole numbers may be places in the other tensors.
    return tensor % min(problems, variants) if tensor.dtype == torch.int64 else tensor


def _with_free_lengths(tensor: Tensor, axes: dict[int, str]) -> Tensor:
    # Fresh and dense: the strides and base of a view would each be a reason to compile again.
    fresh = tensor.contiguous().detach()
    torch._dynamo.maybe_mark_dynamic(fresh, list(axes))
    return fresh
