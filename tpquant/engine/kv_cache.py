"""The paged keys and values of every layer, the states of recurrent ones, and where one step's tokens lie in them."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tpquant._support import op_mode
from tpquant.engine.cache_layout import CacheLayout
from tpquant.engine.scheduler import Chunk
from tpquant.kernels import attention as kernels
from tpquant.kernels.functions import PAGE, Action

_OTHER_LAYERS = "a Generator needs the model to run the same attention and recurrent layers on every step"


class Size(NamedTuple):
    """How much a cache holds."""

    pages: tuple[int, ...]  # of each pool
    slots: int  # how many requests run at once, each with its recurrent states
    lasts: bool = False  # whether it is for requests that are yet to come, and has as many slots again for checkpoints

    @property
    def checkpoints(self) -> int:
        return self.slots * self.lasts

    def holds(self, other: "Size") -> bool:
        return self.joined(other) == self

    def joined(self, other: "Size") -> "Size":
        """Returns the smallest size that holds both."""
        pages = tuple(map(max, self.pages, other.pages))
        return Size(pages, max(self.slots, other.slots), self.lasts or other.lasts)


class Batch:
    """A step's chunks end to end, as one row of tokens. All of it lies in one array, which is one copy to a GPU.

    The fields are views of `numbers`, which is an array or a tensor.
    """

    def __init__(self, numbers: Any, tokens: int, sequences: int, pools: int, width: int) -> None:
        self.numbers, self._taken = numbers, 0
        self.tokens, self.positions = self._take(tokens), self._take(tokens)
        self.updates = self._take(tokens, 2)  # a state's slot, and an `Action`
        self.slots = [self._take(tokens) for _ in range(pools)]  # where each token's key goes
        self.spans = [self._take(tokens, 3) for _ in range(pools)]
        self.tables = [self._take(sequences, width) for _ in range(pools)]

    @staticmethod
    def length(tokens: int, sequences: int, pools: int, width: int) -> int:
        """Returns how many numbers it needs, at most."""
        return 4 * tokens + pools * (4 * tokens + sequences * width) + 3 * (1 + pools)

    def _take(self, *shape: int) -> Any:
        start, count = self._taken, int(np.prod(shape))
        self._taken += count + count % 2  # a GPU's kernels are compiled for multiples of 16 bytes
        return self.numbers[start : start + count].reshape(shape)


class KVCache:
    def __init__(self, layout: CacheLayout, size: Size) -> None:
        self.layout, self.size = layout, size
        self.longest = 0  # the most pages of one sequence, those behind its windows included
        self.firsts: list[np.ndarray] = []
        self.widen(1)
        # By a layer's place in the step. Each is allocated when it is first used, in the shape that it asks for.
        self.layers: dict[int, kernels.Pages] = {}
        self.states: dict[int, Tensor] = {}

    def widen(self, longest: int) -> None:
        self.longest, self.firsts = longest, [window.firsts(longest * PAGE) for window in self.layout.windows]

    def copy_states(self, source: int, target: int) -> None:
        for states in self.states.values():
            states[target] = states[source]

    def describe(self, chunks: list[Chunk], batch: Batch) -> None:
        """Fills in a batch of arrays. Any room after the chunks is padding, whose keys go to a spare page."""
        batch.tokens[:], batch.positions[:], batch.updates[:] = 0, 0, (0, Action.SKIP)
        for spare, slots, spans, table in zip(self.size.pages, batch.slots, batch.spans, batch.tables):
            slots[:], spans[:], table[:] = spare * PAGE, (len(table) - 1, 0, 1), spare
        done = 0
        for sequence, (request, start, stop, _) in enumerate(chunks):
            places, positions, done = slice(done, done + stop - start), np.arange(start, stop), done + stop - start
            batch.tokens[places], batch.positions[places] = request.inputs(start, stop), positions
            batch.updates[places] = request.slot, Action.CONTINUE
            if not start:
                batch.updates[places.start, 1] = Action.RESTART
            for pool, held in enumerate(request.tables):
                pages, spans = batch.tables[pool][sequence], batch.spans[pool][places]
                pages[held.start : held.stop] = held.pages
                batch.slots[pool][places] = pages[positions // PAGE] * PAGE + positions % PAGE
                spans[:, 0], spans[:, 1], spans[:, 2] = sequence, self.firsts[pool][start:stop], positions + 1


class StepCache:
    """What the model's attention and recurrent layers are handed."""

    def __init__(self, cache: KVCache, batch: Batch) -> None:
        self._cache, self._batch, self.updates = cache, batch, batch.updates
        self._attended = self._states = 0

    def check_complete(self) -> None:
        layout = self._cache.layout
        if (self._attended, self._states) != (len(layout.layers), len(layout.state_bytes)):
            raise RuntimeError(_OTHER_LAYERS)

    @op_mode.outside
    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Any, is_causal: bool, scores: Any) -> Tensor:
        """Takes `[1, heads, tokens, size]`, and returns `[1, tokens, heads, size]`."""
        cache, batch, index = self._cache, self._batch, self._attended
        if mask is not None and mask.numel():
            raise ValueError("a Generator masks attention itself, so a hook or a forward must not give it a mask")
        if index == len(cache.layout.layers):
            raise RuntimeError(_OTHER_LAYERS)
        self._attended += 1
        pool, source, *_ = cache.layout.layers[index]
        # Autocast leaves what was rotated in float32.
        query, key, value = (x[0].transpose(0, 1).to(value.dtype) for x in (query, key, value))
        if source == index:
            if index not in cache.layers:
                cache.layers[index] = kernels.new_cache(key, value, cache.size.pages[pool] + 1, cache.layout.kv_dtype)
            kernels.store(*cache.layers[index], key, value, batch.slots[pool])
        return kernels.attend(query, *cache.layers[source], batch.tables[pool], batch.spans[pool], *scores)[None]

    def state(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Returns the next recurrent layer's states, as `[slots, *shape]`."""
        states, index = self._cache.states, self._states
        self._states += 1
        if index not in states:
            size = self._cache.size
            states[index] = self.updates.new_empty(size.slots + size.checkpoints, *shape, dtype=dtype)
        return states[index]
