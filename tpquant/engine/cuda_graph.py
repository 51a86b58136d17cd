"""Runs a function of fixed shapes, such as one decode step, as a CUDA graph."""

from collections.abc import Callable

import torch
from torch import Tensor


class CapturedStep:
    """Every rank builds one at the same time, since the collectives are part of the graph."""

    def __init__(self, function: Callable[..., Tensor], *inputs: Tensor) -> None:
        self._inputs, self._graph = inputs, torch.cuda.CUDAGraph()
        # Kernels compile and communicators start on first use, which a capture cannot include.
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            function(*inputs)
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(self._graph, stream=stream):
            self._output = function(*inputs)

    def __call__(self, *inputs: Tensor) -> Tensor:
        for static, value in zip(self._inputs, inputs):
            static.copy_(value)
        self._graph.replay()
        return self._output.clone()

    def close(self) -> None:
        """NCCL waits for every graph that holds its collectives, so `destroy_process_group` hangs before this."""
        self._graph.reset()
