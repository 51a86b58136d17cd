"""Runs a step's chunks through a transformers model's own forward pass."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from tpquant._support import torch_private
from tpquant._support.log import logger
from tpquant.comm.group import Group
from tpquant.engine.agreement import all_min
from tpquant.engine.graphs import CudaGraphs, Recordings
from tpquant.engine.kv_cache import Batch, KVCache, StepCache
from tpquant.engine.model_copy import ModelCopy
from tpquant.engine.scheduler import Chunk
from tpquant.kernels.cuda import shared_inputs

# A config may ask for these. They would cost memory, and a router's loss would read the mask.
_ONLY_LOGITS = {"output_attentions": False, "output_hidden_states": False, "output_router_logits": False}


class ModelRunner:
    """Runs steps for one state of a model and one size of cache. `longest` is the most pages of a request."""

    def __init__(self, model: ModelCopy, groups: list[Group], pages: int, longest: int) -> None:
        self.model, self.cache, self.longest = model, KVCache(pages), longest
        self.device = next(model.language_model.parameters()).device
        self.graphs = CudaGraphs(groups) if self.device.type == "cuda" else Recordings(groups)
        # Autocast keeps copies of the weights. One rank alone may have a hook, and all must replay or none.
        can_replay = model.is_pure and not torch_private.is_any_autocast_enabled()
        self._can_replay = all_min(can_replay and self.device.type in ("cpu", "cuda"), groups)
        logger.info("KV cache of %d pages; decode steps %s", pages, "replay" if self._can_replay else "run in Python")
        self._is_sharded, self._vocabulary = bool(groups), model.language_model.config.get_text_config().vocab_size
        self._inputs: dict[int, list[Tensor]] = {}
        self._fusions: shared_inputs.Fusions = {}
        # transformers leaves a mask of four dims alone, where it would otherwise build one.
        self._no_mask = torch.empty(1, 1, 0, 0, dtype=torch.bool, device=self.device)

    def logits(self, chunks: list[Chunk]) -> Tensor:
        """Returns a row for each chunk that reaches its request's end. They last until the next call."""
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
        self.model, cache = self.model.refreshed(), StepCache(self.cache, batch)
        # A user's hook could change a norm's output, unseen, after its kernel has quantized it.
        with shared_inputs.fusing(self._fusions if self.model.is_pure else None):
            out = self.model.module(
                input_ids=batch.tokens[None],
                position_ids=batch.positions[None],
                attention_mask=self._no_mask,
                logits_to_keep=wanted,
                use_cache=False,
                return_dict=True,
                tpquant_cache=cache,
                **_ONLY_LOGITS,
            )
        cache.check_complete()
        return self._logits_of(out, len(wanted) if isinstance(wanted, Tensor) else len(batch.tokens))

    def _logits_of(self, out: Any, rows: int) -> Tensor:
        logits = getattr(out, "logits", None)
        if not isinstance(logits, Tensor) or logits.shape[:-1] != (1, rows):
            raise ValueError("a Generator needs the model's output to have .logits, for the tokens in logits_to_keep")
        if self._is_sharded and logits.shape[-1] < self._vocabulary:
            raise ValueError(
                f"this rank has {logits.shape[-1]} of the {self._vocabulary} logits. Shard the model with "
                'tpquant.parallelize, or have the plan gather them, as "colwise_gather_output" does'
            )
        return logits[0]
