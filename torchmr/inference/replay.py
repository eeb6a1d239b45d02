"""CUDA graphs, for a function of many small kernels that is called again and again on tensors of one shape."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

Step = Callable[..., tuple[Tensor, ...]]
Output = TypeVar("Output")
Memory = tuple[Any, torch.cuda.Stream]  # a pool, and the stream that allocates from it


def record(function: Callable[[], Output], device: torch.device, memory: Memory | None = None) -> Callable[[], Output]:
    """The function as one launch, if the device is a GPU. Graphs that share `memory` overwrite each other's outputs.

    The function must have run before, must not wait for the device, and whatever it reads must stay where it is.
    """
    if device.type != "cuda":
        return function
    with torch.cuda.device(device):
        graph, (pool, stream) = torch.cuda.CUDAGraph(), memory or new_memory(device)
        stream.wait_stream(torch.cuda.current_stream())
        # Not torch.cuda.graph, which first collects garbage and empties the cache of the caller's own model.
        with torch.cuda.stream(stream):
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                outputs = function()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)

    def launch() -> Output:
        with torch.cuda.device(device):
            graph.replay()
        return outputs

    return launch


def new_memory(device: torch.device) -> Memory:
    return torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)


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
            # Outputs are copied at once, so the graphs can share their memory.
            self.memory = new_memory(tensors[0].device) if tensors[0].is_cuda else None
        if variant not in self.graphs:
            function, inputs = self.function, self.inputs
            self.graphs[variant] = record(lambda: function(variant, *inputs), tensors[0].device, self.memory)
        for fixed, tensor in zip(self.inputs, tensors, strict=True):
            fixed.copy_(tensor)
        return [output.clone() for output in self.graphs[variant]()]
