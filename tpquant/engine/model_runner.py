"""Runs a step's chunks through a transformers model's own forward pass, with a paged cache."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tpquant._support import torch_private
from tpquant._support.log import logger
from tpquant.comm.group import Group
from tpquant.engine.agreement import all_min
from tpquant.engine.block_manager import BlockManager, longest_that_fits
from tpquant.engine.cache_layout import CacheLayout, no_mask
from tpquant.engine.graphs import CudaGraphs, Recordings
from tpquant.engine.kv_cache import Batch, KVCache, Size, StepCache
from tpquant.engine.model_copy import ModelCopy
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

    def scheduler(self, kept_share: float = 0) -> Scheduler:
        """Returns a scheduler with empty pools, of which this share may keep pages that no request holds."""
        cache, size, checkpoints = self.cache, self.cache.size, None
        # A small cache keeps one whole context, or the next turn of a long conversation would find nothing.
        least = math.ceil((self.model.context or 0) / PAGE) if kept_share else 0
        pools = [
            BlockManager(pages, PAGE, firsts, max(int(pages * kept_share), least))
            for pages, firsts in zip(size.pages, cache.firsts)
        ]
        if cache.layout.state_bytes:
            checkpoints = BlockManager(size.checkpoints * bool(kept_share), PAGE, np.zeros(0), size.checkpoints)
        return Scheduler(pools, size.slots, step_tokens(self.model.device), checkpoints)

    def widen(self, tokens: int, scheduler: Scheduler | None = None) -> None:
        """Makes the page tables wide enough for a sequence of this length. The pages stay, but the graphs cannot."""
        if tokens > self.cache.longest * PAGE:
            self.close()
            self.cache.widen(1 << math.ceil(tokens / PAGE).bit_length())
            for pool, firsts in zip(scheduler.pools if scheduler else (), self.cache.firsts):
                pool.firsts = firsts

    def most_tokens(self, limit: int) -> int:
        """Returns the length of the longest sequence that the pools hold, up to `limit`."""
        pools = zip(self.cache.layout.windows, self.cache.size.pages)
        small = [(window, pages) for window, pages in pools if pages * PAGE < limit]
        return min((longest_that_fits(window.firsts(limit), pages, PAGE) for window, pages in small), default=limit)

    def logits(self, chunks: list[Chunk], copies: Sequence[tuple[int, int]] = ()) -> Tensor:
        """Returns the chunks' rows, one after another. They last until the next call."""
        for source, target in copies:
            self.cache.copy_states(source, target)
        stops = list(itertools.accumulate(chunk.stop - chunk.start for chunk in chunks))
        wanted = [row for stop, chunk in zip(stops, chunks) for row in range(stop - chunk.rows, stop)]
        is_decode = len(wanted) == stops[-1]
        # A step with prefill has room for the logits of one request or of all, and a row of the table for its padding.
        rows = None if is_decode else 1 if len(chunks) == 1 else self.cache.size.slots
        can_replay = self._can_replay and (rows is None or len(wanted) <= rows)
        bucket = self.graphs.bucket_of(stops[-1], is_decode) if can_replay else None
        if bucket is None:
            width = max((table.stop for chunk in chunks for table in chunk.request.tables), default=0)
            batch = self._filled(chunks, *self._new_batch(stops[-1], len(chunks), width))
            return self._forward(batch, torch.tensor(wanted or [0], device=self.model.device))[: len(wanted)]
        key = bucket, rows
        is_new = key not in self._inputs
        if is_new:
            batches = self._new_batch(bucket, bucket if rows is None else rows + 1, self.cache.longest)
            self._inputs[key] = *batches, batches[1].numbers.new_zeros(rows or 0)
        on_host, on_device, places = self._inputs[key]
        if rows is not None:
            places.copy_(torch.tensor(wanted + [0] * (rows - len(wanted)), device="cpu"))
        step = functools.partial(self._forward, self._filled(chunks, on_host, on_device), 0 if is_decode else places)
        # A size that comes up once is not worth recording, and a first run sets up what later ones reuse.
        return (step() if is_new else self.graphs.run(key, step))[: len(wanted)]

    def close(self) -> None:
        self.graphs.close()
        self._inputs.clear()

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
