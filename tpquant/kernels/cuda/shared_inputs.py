"""Quantizes an input once for all the layers that read it, such as Q, K and V.

A tensor's quantized forms are kept in a `SharedInput`, and `quantize` looks there first. Nothing reports a write by a
CUDA graph, by a compiled kernel or under inference mode. So a tensor is shared only while a caller rules those out:

- in eager mode, an attention or MLP block's inputs while it runs (nn/shared_inputs.py);
- in a compiled graph, the input of layers that were merged into one op (linear/merging.py);
- in a `Generator`'s step, the output of the last norm or gate, whose kernel may have quantized it already (`fusing`).
"""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

from torch import Tensor

from tpquant._support import torch_private

T = TypeVar("T")
Fusions = dict[Hashable, Any]  # for each kind of norm or gate, the quantizer that its output went to


class SharedInput:
    """A tensor and its quantized forms. `producer` is the kind of kernel that made it, if that can quantize too."""

    def __init__(self, tensor: Tensor, producer: Hashable | None = None) -> None:
        self.tensor, self.producer = tensor, producer
        self._forms: dict[Any, Any] = {}
        self._stamp: tuple[int, int] | None = None

    def forms(self) -> dict[Any, Any]:
        """Returns the forms by quantizer. A write in place drops them, as does a change of stream, which would race."""
        stamp = torch_private.version_of(self.tensor), torch_private.current_stream(self.tensor)
        if stamp != self._stamp:
            self._forms, self._stamp = {}, stamp
        return self._forms


class _ThisThread(threading.local):
    inputs: tuple[SharedInput, ...] = ()
    last_output: SharedInput | None = None
    fusions: Fusions | None = None


_thread = _ThisThread()


def quantize(x: Tensor, quantizer: Callable[[Tensor, int], T], tokens: int) -> T:
    """Returns `quantizer(x, tokens)`, which runs only once for a shared tensor."""
    if (shared := _find(x)) is None:
        return quantizer(x, tokens)
    forms = shared.forms()
    if quantizer not in forms:
        forms[quantizer] = quantizer(x, tokens)
        if shared.producer is not None and _thread.fusions is not None:
            _thread.fusions[shared.producer] = quantizer
    return forms[quantizer]


def start_sharing(values: Iterable[Any]) -> None:
    """Shares the tensors among these values, in place of any others, until `stop_sharing`."""
    _thread.inputs = tuple([_find(x) or SharedInput(x) for x in values if isinstance(x, Tensor)])


def stop_sharing() -> None:
    _thread.inputs = ()


@contextlib.contextmanager
def fusing(fusions: Fusions | None) -> Iterator[None]:
    """Has norms and gates share their outputs, and learn in `fusions` how to quantize them. None turns that off."""
    outer, _thread.fusions, _thread.last_output = _thread.fusions, fusions, None
    try:
        yield
    finally:
        _thread.fusions, _thread.last_output = outer, None


def fused_quantizer(producer: Hashable) -> Any:
    """Returns the quantizer that this kind of kernel should apply to its output, or None."""
    return _thread.fusions.get(producer) if _thread.fusions else None


def share_output(x: Tensor, producer: Hashable, quantizer: Any, quantized: Any) -> None:
    """Shares a kernel's output while `fusing`, with the quantized form that it has made, if any."""
    if _thread.fusions is not None:
        shared = _thread.last_output = SharedInput(x, producer)
        if quantizer is not None:
            shared.forms()[quantizer] = quantized


def _find(x: Tensor) -> SharedInput | None:
    for shared in (_thread.last_output, *_thread.inputs):
        if shared is not None and shared.tensor is x:
            return shared
    return None
