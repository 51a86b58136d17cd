"""Records one call of a function of fixed shapes, and runs it again with almost no Python: a CUDA graph for the CPU.

Streaming a weight empties the CPU's caches, so an op's checks and dispatch take several times longer inside a model
than in a loop. With fixed shapes all of that can be done ahead. Weights stay where they are, so updates in place show.
"""

import ctypes
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tpquant._support import oplib, torch_private
from tpquant._support.reads import WatchForReads
from tpquant.kernels.cpu import abi, arithmetic, native

aten = torch.ops.aten
_ALLOCATIONS = (aten.empty.memory_format, aten.new_empty.default, aten.empty_like.default)
# A replay copies the outputs of torch's own ops. A step that rounds or dequantizes every weight would only get slower.
_MOST_COPIED_BYTES = 256 << 20
_LARGE = 1 << 20  # such a tensor, as the logits are, fills the cache anyway and can take a larger buffer
_PLAIN = (Tensor, torch.nn.Parameter)


class Arena:
    """Memory that recordings share. A buffer is lent again once its tensor is gone, so few of them fill the cache."""

    def __init__(self) -> None:
        self._free: dict[int, list[Tensor]] = defaultdict(list)
        self._buffers: dict[int, Tensor] = {}  # by address

    def like(self, tensor: Tensor) -> Tensor:
        size = 1 << max(tensor.untyped_storage().nbytes() - 1, 63).bit_length()
        if size >= _LARGE:
            size = min((other for other, free in list(self._free.items()) if other >= size and free), default=size)
        free = self._free[size]
        buffer = free.pop() if free else torch.empty(size, dtype=torch.uint8, device="cpu")
        self._buffers[buffer.data_ptr()] = buffer
        loan = buffer.numpy()  # it lives as long as any view of the tensor does
        weakref.finalize(loan, free.append, buffer)
        return torch.from_numpy(loan).view(tensor.dtype).as_strided(tensor.shape, tensor.stride())

    def holds(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self._buffers

    def alias(self, tensor: Tensor) -> Tensor:
        """Returns a view of the same memory that does not keep its buffer from being lent again."""
        if not self.holds(tensor) or tensor.is_conj() or tensor.is_neg():  # a new view would lose those flags
            return tensor
        buffer = self._buffers[tensor.untyped_storage().data_ptr()]
        return buffer.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class Recording:
    """Runs `function` once. It cannot be replayed if it looked at a tensor's values, or would copy too much memory."""

    def __init__(self, function: Callable[[], Tensor], arena: Arena) -> None:
        recorder = _Recorder(arena)
        native.recorded.steps = recorder.steps
        try:
            with recorder, WatchForReads() as watch:
                output = function()
        finally:
            native.recorded.steps = None
        self.output = torch_private.map_tensors(Tensor, arena.alias, output)
        self.is_replayable = recorder.can_replay and not watch.has_read
        self.parts: list[Callable[[], None]] = []
        if not self.is_replayable:
            return
        self._kept = recorder.kept, recorder.steps, arena  # all that native steps point to
        for is_native, steps in itertools.groupby(recorder.steps, lambda step: isinstance(step, native.Call)):
            run = list(steps)
            self.parts += [_NativeRun(run)] if is_native else run

    def replay(self) -> Tensor:
        """Runs the steps again. The output lasts until any recording on the same arena runs."""
        for part in self.parts:
            part()
        return self.output


class _TorchStep(NamedTuple):
    func: Any
    args: Any
    kwargs: dict[str, Any]
    outputs: list[Tensor]  # from the recorded call, which is where later steps look

    def __call__(self) -> None:
        result = self.func(*self.args, **self.kwargs)
        for output, fresh in zip(self.outputs, result if isinstance(result, (tuple, list)) else [result]):
            if not fresh.is_set_to(output):
                output.copy_(fresh)


class _NativeRun:
    def __init__(self, calls: list[native.Call]) -> None:
        steps = [abi.Step(ctypes.cast(function, ctypes.c_void_p), ctypes.addressof(call)) for function, call in calls]
        self._steps = (abi.Step * len(steps))(*steps)
        self._call = abi.ReplayCall(ctypes.addressof(self._steps), len(steps))

    def __call__(self) -> None:
        native.call("tpq_replay", self._call)


class _Recorder(torch_private.TorchDispatchMode):
    def __init__(self, arena: Arena) -> None:
        super().__init__()
        self.steps: list[Any] = []
        self.kept: list[Tensor] = []
        self.can_replay, self._copied_bytes = True, 0
        self._arena = arena

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands = _tensors((*args, *kwargs.values()))
        if any(type(x) not in _PLAIN for x in operands):
            return NotImplemented  # a subclass first turns this into ops on plain tensors
        self.can_replay &= _are_dense(operands)
        if not self.can_replay:
            return func(*args, **kwargs)
        self.kept += [x for x in operands if not self._arena.holds(x)]
        if func in oplib.IMPLEMENTATIONS:
            return self._record_tpquant_op(func, args, kwargs)
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result.is_meta:  # it only works out a layout
            return result
        if func in _ALLOCATIONS:
            return self._arena.like(result)
        outputs = _tensors([result])
        if not _are_dense(outputs):
            self.can_replay = False
            return result
        is_view = outputs and not torch_private.may_write(func) and all(_is_view(x, operands) for x in outputs)
        if is_view or not (operands or outputs):
            return result
        if (out := self._add_stand_in(func, args, kwargs, result)) is not None:
            return out
        if _acts_unseen(func, operands, result, outputs):
            self.can_replay = False
            return result
        return self._add_torch_step(func, args, kwargs, result)

    def _add_stand_in(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Tensor | None:
        """Records native calls in place of an op that torch has just run, and returns their output. Or returns None."""
        if not arithmetic.may_stand_in(func, result):
            return None
        is_in_place = torch_private.may_write(func)
        out = result if is_in_place else self._arena.like(result)
        if (calls := arithmetic.stand_in(func, args, kwargs, out)) is None:
            return None
        for call in calls:
            (native.record if is_in_place else native.call)("tpq_arithmetic", call)
        return out

    def _record_tpquant_op(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Records the op's native calls, or the whole op if it is not all native, as on the process group."""
        run, steps, kept, copied_bytes = oplib.IMPLEMENTATIONS[op], len(self.steps), len(self.kept), self._copied_bytes
        with self:
            result = run(*args, **kwargs)
        if not self.can_replay or {type(step) for step in self.steps[steps:]} != {native.Call}:
            del self.steps[steps:], self.kept[kept:]
            self.can_replay, self._copied_bytes = True, copied_bytes
            return self._add_torch_step(run, args, kwargs, result)
        return result

    def _add_torch_step(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        """Returns the result, moved into the arena so that each recording does not keep its own."""
        arena, operands = self._arena, _tensors((*args, *kwargs.values()))

        def moved(x: Tensor) -> Tensor:
            stays = arena.holds(x) or _is_view(x, operands) or not x.is_contiguous()
            return x if stays else arena.like(x).copy_(x)

        result = torch_private.map_tensors(Tensor, moved, result)
        args, kwargs, outputs = torch_private.map_tensors(Tensor, arena.alias, (args, kwargs, _tensors([result])))
        self.steps.append(_TorchStep(func, args, kwargs, outputs))
        self._copied_bytes += sum(x.nbytes for x in outputs)
        self.can_replay = self._copied_bytes <= _MOST_COPIED_BYTES
        return result


def _acts_unseen(func: Any, operands: list[Tensor], result: Any, outputs: list[Tensor]) -> bool:
    """Whether Python goes on to depend on this op: it waits for a collective, or learns a number or a shape."""
    gives_a_number = result is not None and not outputs
    return gives_a_number or torch_private.is_collective(func) or torch_private.has_shape_from_values(func, operands)


def _tensors(values: Any) -> list[Tensor]:
    groups = (value if isinstance(value, (tuple, list)) else [value] for value in values)
    return [x for group in groups for x in group if isinstance(x, Tensor)]


def _are_dense(tensors: list[Tensor]) -> bool:
    return all(x.layout == torch.strided for x in tensors)


def _is_view(tensor: Tensor, operands: list[Tensor]) -> bool:
    address = tensor.untyped_storage().data_ptr()
    return any(x.untyped_storage().data_ptr() == address for x in operands)
