"""CUDA graphs, for a function of many small kernels that is called again and again on tensors of one shape."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

Step = Callable[..., tuple[Tensor, ...]]
Output = TypeVar("Output")


class _Recorder:
    """One thread's graphs on one device. They never run side by side, so they share their working memory."""

    def __init__(self) -> None:
        self.pool, self.stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        self.latest: torch.cuda.CUDAGraph | None = None  # a pool lives only as long as one of its graphs

    def record(self, function: Callable[[], Output]) -> tuple[torch.cuda.CUDAGraph, Output]:
        graph = torch.cuda.CUDAGraph()
        self.stream.wait_stream(torch.cuda.current_stream())
        # Not torch.cuda.graph, which first collects garbage and empties the cache of the caller's own model.
        with torch.cuda.stream(self.stream):
            graph.capture_begin(self.pool, capture_error_mode="thread_local")
            try:
                outputs = function()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self.stream)
        self.latest = graph
        return graph, outputs


_recorders = threading.local()


def record(function: Callable[[], Output], device: torch.device) -> Callable[[], Output]:
    """The function as one launch, if the device is a GPU. The next launch of any graph may overwrite its outputs.

    The function must have run before, must not wait for the device, and whatever it reads must stay where it is.
    """
    if device.type != "cuda":
        return function
    with torch.cuda.device(device):
        # It is put back only after a success: a pool whose only graph failed cannot be recorded in again.
        recorder = vars(_recorders).pop(str(device), None) or _Recorder()
        graph, outputs = recorder.record(function)
        setattr(_recorders, str(device), recorder)

    def launch() -> Output:
        with torch.cuda.device(device):
            graph.replay()
        return outputs

    return launch


class Replay:
    """Calls `function(variant, *tensors)`, and replays its recording from a variant's second use."""

    def __init__(self, function: Step) -> None:
        self.function = function
        self.seen: set[Hashable] = set()
        self.graphs: dict[Hashable, Callable[[], tuple[Tensor, ...]]] = {}
        self.inputs: list[Tensor] = []

    def __call__(self, variant: Hashable, *tensors: Tensor) -> Sequence[Tensor]:
        if variant not in self.seen:  # which also sets up the libraries' workspaces
            self.seen.add(variant)
            return self.function(variant, *tensors)
        if not self.inputs:
            self.inputs = [tensor.clone() for tensor in tensors]
        if variant not in self.graphs:
            function, inputs = self.function, self.inputs
            self.graphs[variant] = record(lambda: function(variant, *inputs), tensors[0].device)
        for fixed, tensor in zip(self.inputs, tensors, strict=True):
            fixed.copy_(tensor)
        return [output.clone() for output in self.graphs[variant]()]
