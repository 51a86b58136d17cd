"""Has peft and transformers note a quantized base in an adapter's file, and keep that base as they read one."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from tpquant.checkpoint import adapter_base
from tpquant.nn import modules
from tpquant.tensor import QuantizedTensor

_metadata: contextvars.ContextVar[dict[str, str] | None] = contextvars.ContextVar("metadata", default=None)


@contextlib.contextmanager
def recording(base: nn.Module) -> Iterator[None]:
    """Has the files that `save_file` writes meanwhile say how this model is quantized."""
    token = _metadata.set(adapter_base.metadata_for(base))
    try:
        yield
    finally:
        _metadata.reset(token)


def save_file(original: Any, instance: None, args: Any, kwargs: Any) -> Any:
    if record := _metadata.get():
        kwargs = kwargs | {"metadata": (kwargs.get("metadata") or {}) | record}
    return original(*args, **kwargs)


def load_adapter(load: Any, model: nn.Module, args: Any, kwargs: Any) -> Any:
    """Keeps an adapted head or embedding quantized. transformers puts the floats that peft stored in its place."""
    weights = [(slot, slot.get()) for slots in modules.slots_by_parameter(model) for slot in slots]
    result = load(*args, **kwargs)
    for slot, old in weights:
        if not isinstance(old, QuantizedTensor) or type(new := slot.get()) is not nn.Parameter or new.is_meta:
            continue
        if torch.equal(old.dequantize().to(new), new):
            setattr(slot.module, slot.attribute, old)
    return result
