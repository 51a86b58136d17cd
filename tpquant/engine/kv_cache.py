"""The paged keys and values of every layer, and where one step's tokens lie in them."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tpquant.engine.scheduler import Chunk
from tpquant.kernels import invariant as kernels
from tpquant.kernels.functions import PAGE


class Batch(NamedTuple):
    """A step's chunks end to end, as one row of tokens."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    sequences: Tensor  # for each token, its row of the table
    table: Tensor  # the pages of each chunk's request


class KVCache:
    def __init__(self, pages: int) -> None:
        self.pages = pages
        # By a layer's index and how often it has run in the step, since a model may repeat one.
        self.layers: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}  # each is allocated when its first keys come
        self.runs: Counter[int] | None = None

    def describe(self, chunks: list[Chunk], padding: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Returns the first four fields of a `Batch` as rows, and its table.

        Padding goes to a spare page after the others.
        """
        columns = [
            (request.tokens[at], at, request.pages[at // PAGE] * PAGE + at % PAGE, sequence)
            for sequence, (request, start, stop) in enumerate(chunks)
            for at in range(start, stop)
        ]
        columns += [(0, 0, self.pages * PAGE, len(chunks))] * padding
        table = np.full((len(chunks) + padding, max(len(chunk.request.pages) for chunk in chunks)), self.pages)
        for row, chunk in zip(table, chunks):
            row[: len(chunk.request.pages)] = chunk.request.pages
        return np.array(columns).T.copy(), table


class StepCache:
    """What the model's attention is handed."""

    def __init__(self, cache: KVCache, batch: Batch) -> None:
        self._cache, self._batch = cache, batch
        self._spans: dict[int | None, Tensor] = {}
        self._runs: Counter[int] = Counter()

    def check_complete(self) -> None:
        """Raises unless this step ran the same layers as the call's others, which later tokens rely on."""
        if self._cache.runs not in (None, self._runs):
            raise RuntimeError("a Generator needs the model to run the same attention layers on every step")
        if not self._runs:
            raise RuntimeError("a Generator's cache did not reach attention; every forward must pass on its **kwargs")
        self._cache.runs = self._runs

    def attend(
        self,
        index: int,
        window: int | None,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        scale: float,
        cap: float,
    ) -> Tensor:
        batch, layers = self._batch, self._cache.layers
        layer = index, self._runs[index]
        self._runs[index] += 1
        if layer not in layers:
            layers[layer] = kernels.new_cache(key, value, self._cache.pages + 1)
        if window not in self._spans:
            stops = batch.positions + 1
            firsts = (stops - window).clamp(min=0) if window else torch.zeros_like(stops)
            self._spans[window] = torch.stack([batch.sequences, firsts, stops], -1)
        kernels.store(*layers[layer], key, value, batch.slots)
        return kernels.attend(query, *layers[layer], batch.table, self._spans[window], sinks, scale, cap)
