"""Runs a step's chunks through a transformers model's own forward pass, with a paged cache."""

import functools
import itertools

import numpy as np
import torch
from torch import Tensor

from tpquant._support import torch_private
from tpquant._support.log import logger
from tpquant.comm.group import Group
from tpquant.engine.agreement import all_min
from tpquant.engine.block_manager import BlockManager
from tpquant.engine.cache_layout import CacheLayout, no_mask
from tpquant.engine.graphs import CudaGraphs, Recordings
from tpquant.engine.kv_cache import Batch, KVCache, Size, StepCache
from tpquant.engine.model_copy import ModelCopy
from tpquant.engine.requests import Request
from tpquant.engine.scheduler import Chunk, Scheduler
from tpquant.invariant import context
from tpquant.kernels.cuda import shared_inputs
from tpquant.kernels.functions import PAGE

# A longer prompt is split, which bounds a step's memory and how long others wait for their next token.
STEP_TOKENS = {"cpu": 512, "cuda": 4096}


def step_tokens(device: torch.device) -> int:
    return STEP_TOKENS.get(device.type, STEP_TOKENS["cpu"])


class ModelRunner:
    """Runs steps for one state of a model and one size of cache."""

    def __init__(self, model: ModelCopy, groups: list[Group], layout: CacheLayout, size: Size) -> None:
        self.model, self.cache = model, KVCache(layout, size)
        self.graphs = CudaGraphs(groups) if model.device.type == "cuda" else Recordings(groups)
        # Autocast keeps copies of the weights. One rank alone may have a hook, and all must replay or none.
        can_replay = model.is_pure and not torch_private.is_any_autocast_enabled()
        self._can_replay = all_min(can_replay and model.device.type in ("cpu", "cuda"), groups)
        logger.info(
            "KV cache of %s pages; decode steps %s", size.pages, "replay" if self._can_replay else "run in Python"
        )
        self._inputs: dict[tuple[int, int | None], tuple[Batch, Batch, Tensor]] = {}
        self._fusions: shared_inputs.Fusions = {}
        self._no_mask = no_mask(model.device)

    def scheduler(self, requests: list[Request]) -> Scheduler:
        """Returns a scheduler with empty pools. No page outlives a call, so none can be stale after weights change."""
        cache = self.cache
        pools = [BlockManager(pages, PAGE, firsts) for pages, firsts in zip(cache.size.pages, cache.firsts)]
        return Scheduler(
            requests, pools, cache.size.slots, step_tokens(self.model.device), not cache.layout.state_bytes
        )

    def logits(self, chunks: list[Chunk]) -> Tensor:
        """Returns a row for each chunk that reaches its request's end. They last until the next call."""
        stops = list(itertools.accumulate(chunk.stop - chunk.start for chunk in chunks))
        wanted = [stop - 1 for stop, chunk in zip(stops, chunks) if chunk.reaches_the_end]
        is_decode = len(wanted) == stops[-1]
        bucket = self.graphs.bucket_of(stops[-1], is_decode) if self._can_replay else None
        if bucket is None:
            width = -(-max(chunk.stop for chunk in chunks) // PAGE)
            batch = self._filled(chunks, *self._new_batch(stops[-1], len(chunks), width))
            return self._forward(batch, torch.tensor(wanted or [0], device=self.model.device))[: len(wanted)]
        # A step with prefill has room for the logits of one request or of all, and a row of the table for its padding.
        rows = None if is_decode else 1 if len(chunks) == 1 else self.cache.size.slots
        key = bucket, rows
        is_new = key not in self._inputs
        if is_new:
            batches = self._new_batch(bucket, bucket if rows is None else rows + 1, self.cache.size.longest)
            self._inputs[key] = *batches, batches[1].numbers.new_zeros(rows or 0)
        on_host, on_device, places = self._inputs[key]
        if rows is not None:
            places.copy_(torch.tensor(wanted + [0] * (rows - len(wanted)), device="cpu"))
        step = functools.partial(self._forward, self._filled(chunks, on_host, on_device), 0 if is_decode else places)
        # A size that comes up once is not worth recording, and a first run sets up what later ones reuse.
        return (step() if is_new else self.graphs.run(key, step))[: len(wanted)]

    def close(self) -> None:
        self.graphs.close()

    def _new_batch(self, tokens: int, sequences: int, width: int) -> tuple[Batch, Batch]:
        """Returns an empty batch of arrays, and one of tensors on the device. On the CPU they share their memory."""
        shape = tokens, sequences, len(self.cache.size.pages), width
        numbers = np.zeros(Batch.length(*shape), dtype=np.int64)
        return Batch(numbers, *shape), Batch(torch.from_numpy(numbers).to(self.model.device), *shape)

    def _filled(self, chunks: list[Chunk], on_host: Batch, on_device: Batch) -> Batch:
        self.cache.describe(chunks, on_host)
        if not on_device.numbers.is_cpu:
            on_device.numbers.copy_(torch.from_numpy(on_host.numbers))
        return on_device

    def _forward(self, batch: Batch, wanted: Tensor | int) -> Tensor:
        self.model, cache = self.model.refreshed(), StepCache(self.cache, batch)
        # A user's hook could change a norm's output, unseen, after its kernel has quantized it.
        with (
            shared_inputs.fusing(self._fusions if self.model.is_pure else None),
            context.running(context.Call(cache=cache, model=self.model.module)),
        ):
            out = self.model.run(
                input_ids=batch.tokens[None],
                position_ids=batch.positions[None],
                attention_mask=self._no_mask,
                logits_to_keep=wanted,
                use_cache=False,
                tpquant_cache=cache,
            )
        cache.check_complete()
        if out.logits.shape[:-1] != (1, len(wanted) if isinstance(wanted, Tensor) else len(batch.tokens)):
            raise ValueError("a Generator needs the model's logits to be for the tokens in logits_to_keep")
        return out.logits[0]
