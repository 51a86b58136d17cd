"""Reads, from a model's own mask function, which keys each position attends to."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tpquant.invariant.attention import CannotPage

MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # of batch, head, query and key, as transformers'


def causal(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return key <= query


class Window:
    """A mask under which each token sees an unbroken run of keys that ends with its own.

    That is full attention, a sliding window or a chunk. Any other raises `CannotPage`.

    Attributes:
        signature: Equal for equal masks, as far as `context` tokens.
    """

    def __init__(self, function: MaskFunction, context: int, device: torch.device) -> None:
        self._function, self._device = function, device
        powers = (1 << power for power in range(context.bit_length()))
        queries = sorted({min(at, context - 1) for power in powers for at in (power - 1, power + power // 3)})
        self.signature = tuple(self._firsts(torch.tensor(queries, device=device)).tolist())
        for query, first in zip(queries, self.signature):
            keys = torch.arange(min(query + 2, context), device=device)
            if not torch.equal(self._sees(keys.new_tensor(query), keys), (keys >= first) & (keys <= query)):
                raise CannotPage("under its mask, a token does not see just a run of keys that ends with its own")

    def firsts(self, length: int) -> np.ndarray:
        """Returns the first key that each of these positions sees."""
        firsts = self._firsts(torch.arange(length, device=self._device)).cpu().numpy()
        if (np.diff(firsts) < 0).any():
            raise CannotPage("under its mask, a token sees a key that an earlier one had left behind")
        return firsts

    def _firsts(self, queries: Tensor) -> Tensor:
        """Finds each query's first key by bisection."""
        low, high = torch.zeros_like(queries), queries
        if self._sees(queries, low).all():
            return low
        while (low < high).any():
            middle = (low + high) // 2
            sees = self._sees(queries, middle)
            low, high = torch.where(sees, low, middle + 1), torch.where(sees, middle, high)
        return high

    def _sees(self, queries: Tensor, keys: Tensor) -> Tensor:
        zero = keys.new_zeros(())
        with _TextGoesOn():
            return self._function(zero, zero, queries, keys).expand(keys.shape)


class _TextGoesOn(TorchFunctionMode):
    """A multimodal model's mask looks up each token's kind, in a table as short as the prompt that it was made for.

    For text, all its entries are one value, which then holds for any position.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ and len(values := args[0].unique()) == 1:
            return values[0]
        return func(*args, **(kwargs or {}))
