"""Has peft and transformers note a quantized base in the adapter's file that they write."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

from torch import nn

from tpquant.checkpoint import adapter_base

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
