"""Runs one request at a time, for a model that a paged cache cannot serve."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tpquant.engine.model_copy import ModelCopy
from tpquant.engine.scheduler import Chunk, Scheduler
from tpquant.nn import modules


class SequenceRunner:
    """Runs steps with the model's own cache, or else over the whole sequence each time."""

    def __init__(self, model: ModelCopy, uses_cache: bool) -> None:
        self.model, self._uses_cache = model, uses_cache
        self._cache: dict[str, Any] = {}
        self._takes_a_count = "logits_to_keep" in modules.forward_signature(model.language_model).parameters

    def scheduler(self, kept_share: float = 0) -> Scheduler:
        return Scheduler([], 1, sys.maxsize)

    def most_tokens(self, limit: int) -> int:
        return limit

    def logits(self, chunks: list[Chunk], copies: Sequence[tuple[int, int]] = ()) -> Tensor:
        ((request, start, _, rows),) = chunks
        self.model, cache = self.model.refreshed(), self._cache if start else {}
        tokens = torch.tensor([request.tokens[start if cache else 0 :]], device=self.model.device)
        count = {"logits_to_keep": rows} if self._takes_a_count else {}
        out = self.model.run(input_ids=tokens, use_cache=self._uses_cache, **cache, **count)
        if self._uses_cache:
            self._cache = cache_in(out)
            if not self._cache:
                raise ValueError("it returns no cache")
        return out.logits[0, -rows:]

    def close(self) -> None:
        self._cache = {}


def cache_in(output: Any) -> dict[str, Any]:
    """Returns the cache in a model's output, if any, under the name by which the model takes it back."""
    return next(({name: output[name]} for name in modules.CACHE_NAMES if output.get(name) is not None), {})
