"""CUDA graphs, for a function of many small kernels that is called again and again on tensors of one shape."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

Step = Callable[..., tuple[Tensor, ...]]


class Replay:
    """Calls `function(variant, *tensors)`, and on a GPU replays it as one launch from a variant's second use.

    The function must not wait for the device, and whatever else it reads must stay where it is.
    """

    def __init__(self, function: Step) -> None:
        self.function = function
        self.seen: set[Hashable] = set()
        self.graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, tuple[Tensor, ...]]] = {}
        self.inputs: list[Tensor] = []

    def __call__(self, variant: Hashable, *tensors: Tensor) -> Sequence[Tensor]:
        if variant not in self.seen:  # which also sets up the libraries' workspaces
            self.seen.add(variant)
            return self.function(variant, *tensors)
        with torch.cuda.device(tensors[0].device):
            if variant not in self.graphs:
                self._record(variant, tensors)
            for fixed, tensor in zip(self.inputs, tensors, strict=True):
                fixed.copy_(tensor)
            graph, outputs = self.graphs[variant]
            graph.replay()
            return [output.clone() for output in outputs]

    def _record(self, variant: Hashable, tensors: Sequence[Tensor]) -> None:
        if not self.inputs:
            self.inputs = [tensor.clone() for tensor in tensors]
            # Outputs are copied at once, so the graphs can share their memory.
            self.pool, self.stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        graph = torch.cuda.CUDAGraph()
        self.stream.wait_stream(torch.cuda.current_stream())
        # Not torch.cuda.graph, which first collects garbage and empties the cache of the caller's own model.
        with torch.cuda.stream(self.stream):
            graph.capture_begin(self.pool, capture_error_mode="thread_local")
            try:
                outputs = self.function(variant, *self.inputs)
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self.stream)
        self.graphs[variant] = graph, outputs
