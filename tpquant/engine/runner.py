"""Runs a step's chunks through a transformers model's own forward pass."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor, nn

from tpquant._support import torch_private
from tpquant.comm.group import Group
from tpquant.engine.cache import Batch, Cache, CacheForStep
from tpquant.engine.graphs import CudaGraphs, Recordings
from tpquant.engine.scheduler import Chunk
from tpquant.kernels.cuda import siblings
from tpquant.tensor import QuantizedTensor

_SETTINGS = (bool, int, float, str)
_UNUSED_BY_A_STEP = {"training", "_tpquant_compared", "_tpquant_frequencies"}


class Runner:
    """For one model as it now is, and one size of cache. `longest` is the most pages that a request may have."""

    def __init__(self, model: Any, groups: list[Group], pages: int, longest: int) -> None:
        self.model, self.cache, self.longest = model, Cache(pages), longest
        self.device = next(model.parameters()).device
        self.graphs = CudaGraphs() if self.device.type == "cuda" else Recordings(groups)
        # FSDP gathers weights as it goes, and autocast keeps copies of them.
        self._can_replay = self.device.type in ("cpu", "cuda") and not (
            torch_private.is_any_autocast_enabled() or torch_private.has_fsdp(model)
        )
        self._inputs: dict[int, list[Tensor]] = {}
        self._quantizers: dict[Any, Any] = {}
        # transformers leaves a mask of four dims alone, where it would otherwise build one.
        self._no_mask = torch.empty(1, 1, 0, 0, dtype=torch.bool, device=self.device)

    def logits(self, chunks: list[Chunk]) -> Tensor:
        """A row for each chunk that reaches its request's end. They last until the next call."""
        is_decode = all(chunk.stop - chunk.start == 1 and chunk.reaches_the_end for chunk in chunks)
        bucket = self.graphs.bucket_of(len(chunks)) if is_decode and self._can_replay else None
        if bucket is None:
            return self._run_once(chunks)
        is_new = bucket not in self._inputs
        if is_new:
            shapes = (4, bucket), (bucket, self.longest)
            self._inputs[bucket] = [torch.zeros(shape, dtype=torch.int64, device=self.device) for shape in shapes]
        columns, table = self._inputs[bucket]
        new_columns, new_table = map(torch.from_numpy, self.cache.describe(chunks, bucket - len(chunks)))
        columns.copy_(new_columns)
        table[:, : new_table.shape[1]] = new_table
        step = functools.partial(self._forward, columns, table, 0)
        # A size that comes up once is not worth recording, and a first run sets up what later ones reuse.
        return (step() if is_new else self.graphs.run(bucket, step))[: len(chunks)]

    def _run_once(self, chunks: list[Chunk]) -> Tensor:
        columns, table = (torch.from_numpy(x).to(self.device) for x in self.cache.describe(chunks))
        stops = itertools.accumulate(chunk.stop - chunk.start for chunk in chunks)
        wanted = [stop - 1 for stop, chunk in zip(stops, chunks) if chunk.reaches_the_end]
        return self._forward(columns, table, torch.tensor(wanted or [0], device=self.device))[: len(wanted)]

    def _forward(self, columns: Tensor, table: Tensor, wanted: Tensor | int) -> Tensor:
        batch = Batch._make((*columns, table))
        with siblings.fusing(self._quantizers):
            out = self.model(
                input_ids=batch.tokens[None],
                position_ids=batch.positions[None],
                attention_mask=self._no_mask,
                logits_to_keep=wanted,
                use_cache=False,
                return_dict=True,
                tpquant_cache=CacheForStep(self.cache, batch),
            )
        return out.logits[0]


def fingerprint(model: nn.Module) -> list[Any]:
    """It changes with all that a replay would miss: a weight that moves, a hook, an adapter that is switched off."""
    found: list[Any] = [torch.get_num_threads(), torch_private.is_any_autocast_enabled()]
    for module in model.modules():
        for name, value in vars(module).items():
            if name in _UNUSED_BY_A_STEP:
                continue
            if not isinstance(value, (dict, list, tuple, set)):
                found.append(_identity(value))
            elif value:
                found += map(_identity, value.values() if isinstance(value, dict) else value)
    return found


def _identity(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value if isinstance(value, _SETTINGS) else id(value)
    local = torch_private.stored_local(value)
    parts = local.parts() if isinstance(local, QuantizedTensor) else [local]
    return id(value), local.dtype, [part.data_ptr() for part in parts]
