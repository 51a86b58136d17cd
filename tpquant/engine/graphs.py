"""Replays a step of fixed shapes without its Python: as a CUDA graph, or on the CPU as a recording.

Every rank builds the same ones at the same time, since the collectives are part of them.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from tpquant._support.log import logger
from tpquant._support.reads import WatchForReads
from tpquant.comm.group import Group
from tpquant.engine.agreement import all_min
from tpquant.kernels.cpu import native
from tpquant.kernels.cpu.replay import Arena, Recording

Step = Callable[[], Tensor]  # it reads its inputs from tensors that stay where they are
_MOST_RECORDED_TOKENS = 64  # with more, Python's share of a step on the CPU is small
_MOST_CAPTURED_PREFILL = 1024  # with more, a GPU takes longer than Python does
_PREFILL_MULTIPLE = 128


class Recordings:
    def __init__(self, groups: list[Group]) -> None:
        self._arena, self._groups = Arena(), groups
        self.kept: dict[Hashable, Recording | None] = {}

    def bucket_of(self, tokens: int, is_decode: bool) -> int | None:
        """Returns the token count to pad to, or None to run in plain Python.

        Here padding would cost as much as it adds.
        """
        return tokens if is_decode and tokens <= _MOST_RECORDED_TOKENS and native.library() else None

    def run(self, bucket: Hashable, step: Step) -> Tensor:
        if bucket not in self.kept:
            recording = Recording(step, self._arena)
            # A plain step begins with a check between the ranks, so all must replay or none.
            self.kept[bucket] = recording if all_min(recording.is_replayable, self._groups) else None
            logger.debug("recorded a decode step of %d tokens; replayable: %s", bucket, recording.is_replayable)
            return recording.output
        kept = self.kept[bucket]
        return step() if kept is None else kept.replay()

    def close(self) -> None:
        self.kept.clear()


class CudaGraphs:
    def __init__(self, groups: Sequence[Group] = ()) -> None:
        self._groups = list(groups)
        self._pool: Any = None
        self.kept: dict[Hashable, tuple[torch.cuda.CUDAGraph, Tensor] | None] = {}

    def bucket_of(self, tokens: int, is_decode: bool) -> int | None:
        if is_decode:
            return 1 << (tokens - 1).bit_length()
        if tokens <= _PREFILL_MULTIPLE:
            return max(1 << (tokens - 1).bit_length(), 16)
        return -(-tokens // _PREFILL_MULTIPLE) * _PREFILL_MULTIPLE if tokens <= _MOST_CAPTURED_PREFILL else None

    def run(self, bucket: Hashable, step: Step) -> Tensor:
        if bucket not in self.kept:
            return self._run_and_capture(bucket, step)
        if (captured := self.kept[bucket]) is None:
            return step()
        graph, output = captured
        graph.replay()
        return output

    def close(self) -> None:
        """NCCL waits for every graph that holds its collectives, so `destroy_process_group` hangs before this."""
        for graph, _ in filter(None, self.kept.values()):
            graph.reset()
        self.kept.clear()
        self._pool = None

    def _run_and_capture(self, bucket: Hashable, step: Step) -> Tensor:
        """A capture runs nothing, so the step runs exactly once. A recurrent layer's state needs that."""
        # Kernels compile and communicators start on first use, which a capture cannot include.
        stream, watch = torch.cuda.Stream(), WatchForReads()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream), watch:
            result = step()
        torch.cuda.current_stream().wait_stream(stream)
        # A rank with no experts reads no routing. All must capture or none, or their collectives would not match.
        if not all_min(not watch.has_read, self._groups):
            self.kept[bucket] = None
            return result
        graph = torch.cuda.CUDAGraph()
        # By default a CUDA call from any thread, such as a DataLoader's that pins memory, would break the capture.
        with torch.cuda.graph(graph, pool=self._pool, stream=stream, capture_error_mode="thread_local"):
            output = step()
        self._pool, self.kept[bucket] = graph.pool(), (graph, output)
        return result
