"""Notices ranks that are in different calls of a model. Their collectives would match, and mix unrelated data.

That happens after one rank catches an error that the others did not have, or when threads take turns in another order
on each rank. So before a call's first collective the ranks compare how many calls they have begun, and their inputs.
"""

import threading
import warnings
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

_DIGESTED_ELEMENTS = 4096
_UNKNOWN = -1


class Call(NamedTuple):
    number: int
    input: int  # a digest
    has_token_ids: int
    is_threaded: int  # whether several threads have used the group
    thread: int  # a digest of its name


class Steps:
    """The calls of the models on one group, on this rank."""

    def __init__(self) -> None:
        self.unchecked: Call | None = None
        self._count = 0
        self._running: list[int] = []  # the ids of models inside one another, the outermost first
        self._thread: int | None = None
        self._is_threaded = False
        self._lock = threading.Lock()

    def begin(self, model: object, first_input: Any) -> None:
        with self._lock:
            thread = threading.get_ident()
            self._is_threaded |= self._thread not in (None, thread)
            if self._running and self._thread != thread:
                raise RuntimeError(
                    "two threads are running a sharded model at once, which would mix up their collectives. "
                    "Have one thread make all calls, in the same order on every rank"
                )
            if id(model) in self._running:  # a KeyboardInterrupt skips `end`
                self._running.clear()
            self._thread = thread
            self._running.append(id(model))
        if len(self._running) == 1:
            self._count += 1
            has_token_ids = isinstance(first_input, Tensor) and not first_input.is_floating_point()
            name = zlib.crc32(threading.current_thread().name.encode())
            self.unchecked = Call(self._count, _digest(first_input), has_token_ids, self._is_threaded, name)

    def end(self, model: object) -> bool:
        """Whether that was the outermost model."""
        with self._lock:
            if self._thread != threading.get_ident() or self._running[-1:] != [id(model)]:
                return False
            self._running.pop()
            if not self._running:
                self.unchecked = None
            return not self._running

    def check(self, all_gather: Callable[[Tensor], Tensor]) -> None:
        own, self.unchecked = self.unchecked, None
        calls = [Call(*fields) for fields in all_gather(torch.tensor(own, device="cpu")).tolist()]
        numbers, inputs = [call.number for call in calls], {call.input for call in calls}
        # A plan can split its input, so different floats alone prove nothing.
        is_suspect = all(call.has_token_ids for call in calls) or len({call.thread for call in calls}) > 1
        if len(inputs) == 1 and _UNKNOWN not in inputs:
            self._count = max(numbers)  # whatever came before, this is the same call
        elif len(set(numbers)) > 1:
            raise RuntimeError(
                f"the ranks are out of step: they have begun {numbers} calls of the model, and their inputs differ. "
                "One of them may have caught an error. They are back in step once all pass the same input"
            )
        elif _UNKNOWN in inputs or not is_suspect:
            return
        elif any(call.is_threaded for call in calls):
            raise RuntimeError(
                "several threads call this sharded model, and the ranks have taken their inputs in another order. "
                "Have one thread make all calls, in the same order on every rank"
            )
        elif all(call.has_token_ids for call in calls):
            warnings.warn(
                "the ranks of a sharded model were given different token ids. Unless the plan splits its input, "
                "they all need the same",
                stacklevel=1,
            )


def _digest(x: Any) -> int:
    """Reading another device's tensor would make the host wait for it."""
    if type(x) is not Tensor or not x.is_cpu or x.layout != torch.strided:
        return _UNKNOWN
    flat = x.detach().reshape(-1)
    # An odd step does not keep to the same few columns.
    sample = flat[:: len(flat) // _DIGESTED_ELEMENTS | 1].clone(memory_format=torch.contiguous_format)
    return zlib.crc32(sample.view(torch.uint8).numpy().data, hash(x.shape) & 0xFFFFFFFF)
