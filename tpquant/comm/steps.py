"""Notices ranks that are in different calls of a model, or have different inputs. Their collectives would still match.

That happens when each rank has its own batch, after one rank catches an error that the others did not have, or when
threads take turns in another order on each. So before a call's first collective the ranks compare how many calls they
have begun, and their inputs.
"""

import threading
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tpquant._support import torch_private
from tpquant.comm.group import exchange

_UNKNOWN = -1
_ROUNDINGS = 16  # how far floats that each host has computed for itself may be apart


class Inputs(NamedTuple):
    """A call's tensors and numbers, by name."""

    replicated: dict[str, Any]
    split: dict[str, Any]  # those that the plan lets differ between the ranks
    reads_devices: bool  # otherwise only the shape of a GPU's tensor counts, and the host does not wait


class Call(NamedTuple):
    number: int
    replicated: int  # a digest
    everything: int  # a digest, if all inputs were read
    is_threaded: int  # whether several threads have used the group
    thread: int  # a digest of its name


class Steps:
    """The calls of the models on one group, on this rank."""

    def __init__(self) -> None:
        self.unchecked: tuple[Call, dict[str, Any], str] | None = None  # with the replicated inputs and the group
        self.at_end: Callable[[], None] | None = None
        self._count = 0
        self._running: list[str] = []  # models inside one another, the outermost first
        self._thread: int | None = None
        self._is_threaded = False
        self._lock = threading.Lock()

    def begin(self, model: str) -> bool:
        """Enters a model. Returns whether it is the outermost one."""
        with self._lock:
            thread = threading.get_ident()
            self._is_threaded |= self._thread not in (None, thread)
            if self._running and self._thread != thread:
                raise RuntimeError(
                    "two threads are running a sharded model at once, which would mix up their collectives. "
                    "Have one thread make all calls, in the same order on every rank"
                )
            if model in self._running:  # a KeyboardInterrupt skips `end`, and so does any error in a compiled graph
                self._finish()
            self._thread = thread
            self._running.append(model)
            return len(self._running) == 1

    def note(self, inputs: Inputs, group: str) -> None:
        """Has the next collective compare these inputs first."""
        self._count += 1
        replicated, split = (_readable(values, inputs.reads_devices) for values in (inputs.replicated, inputs.split))
        digest, thread = _digest(replicated, 0), zlib.crc32(threading.current_thread().name.encode())
        values = (*replicated.values(), *split.values())
        is_known = values and not any(isinstance(value, torch.Size) for value in values)
        call = Call(self._count, digest, _digest(split, digest) if is_known else _UNKNOWN, self._is_threaded, thread)
        self.unchecked = call, replicated, group

    def end(self, model: str) -> None:
        with self._lock:
            if self._thread == threading.get_ident() and model in self._running:
                del self._running[self._running.index(model) :]
                if not self._running:
                    self._finish()

    def _finish(self) -> None:
        at_end, self.at_end, self.unchecked = self.at_end, None, None
        self._running.clear()
        if at_end:
            at_end()

    def check(self, all_gather: Callable[[Tensor], Tensor]) -> None:
        assert self.unchecked is not None
        (call, replicated, group), self.unchecked = self.unchecked, None
        calls = [Call(*fields) for fields in all_gather(torch.tensor(call, device="cpu")).tolist()]
        numbers, digests = [call.number for call in calls], {call.everything for call in calls}
        if len(digests) == 1 and _UNKNOWN not in digests:
            self._count = max(numbers)  # whatever came before, this is the same call
            return
        if len(set(numbers)) > 1:
            raise RuntimeError(
                f"the ranks are out of step: they have begun {numbers} calls of the model, and their inputs differ. "
                "One of them may have caught an error. They are back in step once all pass the same input"
            )
        in_other_threads = any(call.is_threaded for call in calls) and len({call.thread for call in calls}) > 1
        if in_other_threads and _UNKNOWN not in digests:
            raise RuntimeError(
                "several threads call this sharded model, and the ranks have taken their inputs in another order. "
                "Have one thread make all calls, in the same order on every rank"
            )
        if len({call.replicated for call in calls}) > 1:
            _check_alike(exchange(replicated, torch_private.process_group(group)))


def _readable(inputs: dict[str, Any], reads_devices: bool) -> dict[str, Any]:
    """Returns the values with each tensor on the CPU, or else its shape in its place."""
    return {
        name: x if not isinstance(x, Tensor) or x.is_cpu else x.cpu() if reads_devices and not x.is_meta else x.shape
        for name, x in inputs.items()
    }


def _digest(inputs: dict[str, Any], digest: int) -> int:
    for name, x in sorted(inputs.items()):
        is_tensor = isinstance(x, Tensor)
        digest = zlib.crc32(f"{name}{x.shape if is_tensor else x}".encode(), digest)
        if is_tensor and x.numel():
            digest = zlib.crc32(_memory(x), digest)
    return digest


def _memory(x: Tensor) -> Any:
    if x.dtype is torch.int64:  # a decode step's inputs, which should cost it nothing
        return x.contiguous().numpy()
    return x.detach().resolve_conj().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8).numpy()


def _check_alike(everyones: list[dict[str, Any]]) -> None:
    first = everyones[0]
    for rank, theirs in enumerate(everyones):
        for name in {**first, **theirs}:
            if name not in first or name not in theirs or not _are_alike(first[name], theirs[name]):
                raise RuntimeError(
                    f"the ranks of a sharded model were given different inputs: rank {rank}'s {name} is not rank 0's. "
                    "They work on one batch together, so split the data only between groups of ranks, and not with a "
                    "DistributedSampler over all. An input that is meant to be split needs a style such as "
                    "sequence_gather"
                )


def _are_alike(one: Any, other: Any) -> bool:
    if isinstance(one, torch.Size) or isinstance(other, torch.Size):
        return getattr(one, "shape", one) == getattr(other, "shape", other)
    one, other = (x.detach() if isinstance(x, Tensor) else torch.tensor(x, dtype=torch.float64) for x in (one, other))
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    if not one.is_floating_point() or not one.numel():
        return torch.equal(one, other)
    # Against the typical size, since a mask has entries that dwarf all others.
    tolerance = _ROUNDINGS * torch.finfo(torch.promote_types(one.dtype, torch.float32)).eps
    rounding, (one, other) = torch.finfo(one.dtype).eps, (one.double(), other.double())
    floor = tolerance * one.abs().nan_to_num(0, 0).median().clamp(max=1).item()
    return torch.allclose(one, other, max(tolerance, rounding), floor, equal_nan=True)
