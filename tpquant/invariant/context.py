"""What a model's layers need to know of the running call, where transformers does not pass its arguments on."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor


class Call(NamedTuple):
    make_mask: Callable[..., Any] | None = None  # in place of the usual mask function
    cache: Any = None  # a Generator's, for this step
    actions: Tensor | None = None  # for recurrent layers, an `Action` for each token
    boundaries: Mapping[str, Tensor] = {}  # the arguments that say where sequences start, which a head may drop
    model: Any = None  # that the cache is for

    def is_a_step_of(self, module: Any) -> bool:
        """Whether a Generator is running this module, and not another model whose hook has called it."""
        return self.model is not None and any(inner is module for inner in self.model.modules())


class _Thread(threading.local):
    call = Call()


_thread = _Thread()


def current() -> Call:
    return _thread.call


@contextlib.contextmanager
def running(call: Call) -> Iterator[None]:
    before, _thread.call = _thread.call, call
    try:
        yield
    finally:
        _thread.call = before


def checkpoint_with_context(checkpoint: Callable[..., Any], function: Callable[..., Any], *args: Any) -> Any:
    """Has a function find the present call also when the backward pass runs it again."""
    return checkpoint(functools.partial(_run_in, current(), function), *args)


def _run_in(call: Call, function: Callable[..., Any], *args: Any) -> Any:
    with running(call):
        return function(*args)
