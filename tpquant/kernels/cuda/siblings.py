"""Lets layers that read the same input, such as Q, K and V, quantize it once.

Nothing tells us when a tensor is overwritten by a CUDA graph, by a custom kernel, or under inference mode. So only the
tensors that a caller vouches for are remembered, and only until it says so.
"""

import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch import Tensor

from tpquant._support import torch_private

T = TypeVar("T")


class _Shared(threading.local):
    inputs: tuple[Any, ...] = ()
    last: tuple[Tensor, Any, Any] | None = None  # an input, how it was quantized, and the result


_shared = _Shared()


def start_sharing(inputs: Iterable[Any]) -> None:
    """The caller knows that nothing writes to these unseen before `stop_sharing`."""
    _shared.inputs, _shared.last = tuple(inputs), None


def stop_sharing() -> None:
    start_sharing(())


def once_for(x: Tensor, quantize: Callable[[Tensor, int], T], tokens: int) -> T:
    """`quantize(x, tokens)`, or the last result if `x` is shared and that came from the same call."""
    if id(x) not in map(id, _shared.inputs):
        return quantize(x, tokens)
    how, last = (quantize, torch_private.version_of(x)), _shared.last
    if last is None or last[0] is not x or last[1] != how:
        last = _shared.last = x, how, quantize(x, tokens)
    return last[2]
