"""Lets layers that read the same input, such as Q, K and V, quantize it once, or have the kernel before them do it.

Nothing tells us when a tensor is overwritten by a CUDA graph, by a custom kernel, or under inference mode. So only the
tensors that a caller vouches for are remembered, and only until it says so.
"""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

from torch import Tensor

from tpquant._support import torch_private

T = TypeVar("T")


class _Shared(threading.local):
    inputs: tuple[Any, ...] = ()
    last: tuple[Tensor, Any, Any] | None = None  # an input, how it was quantized, and the result
    quantizers: dict[Hashable, Any] | None = None  # for each kind of kernel, what its output went to
    made: tuple[Tensor, Hashable, Any, Any] | None = None  # the last such output, its kind, and as in `last`


_shared = _Shared()


def start_sharing(inputs: Iterable[Any]) -> None:
    """The caller knows that nothing writes to these unseen before `stop_sharing`."""
    _shared.inputs, _shared.last = tuple(inputs), None


def stop_sharing() -> None:
    start_sharing(())


@contextlib.contextmanager
def fusing(quantizers: dict[Hashable, Any]) -> Iterator[None]:
    """Norms and gates learn in `quantizers` how their output gets quantized, and from then on do that themselves."""
    _shared.quantizers = quantizers
    try:
        yield
    finally:
        _shared.quantizers = _shared.made = None


def quantizer_after(kind: Hashable) -> Any:
    return _shared.quantizers and _shared.quantizers.get(kind)


def note_output(x: Tensor, kind: Hashable, quantize: Any, quantized: Any) -> None:
    if _shared.quantizers is not None:
        _shared.made = x, kind, (quantize, torch_private.version_of(x)), quantized


def once_for(x: Tensor, quantize: Callable[[Tensor, int], T], tokens: int) -> T:
    """`quantize(x, tokens)`, or the last result if `x` is shared and that came from the same call."""
    if _shared.made and _shared.made[0] is x and _shared.quantizers is not None:
        _, kind, how, quantized = _shared.made
        if how == (quantize, torch_private.version_of(x)):
            return quantized
        _shared.quantizers[kind] = quantize
    if id(x) not in map(id, _shared.inputs):
        return quantize(x, tokens)
    how, last = (quantize, torch_private.version_of(x)), _shared.last
    if last is None or last[0] is not x or last[1] != how:
        last = _shared.last = x, how, quantize(x, tokens)
    return last[2]
