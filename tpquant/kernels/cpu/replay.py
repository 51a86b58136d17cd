"""Records the native calls of a function once, and runs them again with almost no Python.

Streaming a weight empties the CPU's caches, so the checks and argument packing of an ordinary op call take
several times longer inside a model than in a loop. With fixed shapes all of that can be done ahead.
"""

import ctypes
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tpquant._support import oplib, torch_private
from tpquant.kernels.cpu import abi, native

aten = torch.ops.aten
Function = Callable[..., list[Tensor]]
NativeCall = tuple[Any, ctypes.Structure]  # a function and its arguments
_ALLOCATIONS = (aten.empty.memory_format, aten.new_empty.default, aten.empty_like.default, aten.detach.default)
# A compiled graph names a program by its number, so that the graph can be cached and holds no weight.
_programs: dict[int, Callable[[list[Tensor]], Tensor]] = {}


class Program:
    """`function` for inputs like `examples`. It can be replayed by its `number` for as long as it lives.

    Its outputs come flat and end to end, and last only until the next replay. If any of its work is not
    native, such as a collective on the process group, replaying it just calls it.
    """

    def __init__(self, function: Function, examples: Sequence[Tensor]) -> None:
        calls: list[NativeCall] = []
        native.recorded = calls
        try:
            with _OnlyAllocations() as mode:
                outputs = function(*examples)
        finally:
            native.recorded = None
        self.is_native = mode.holds and bool(calls)
        self.number = next(number for number in itertools.count() if number not in _programs)
        if self.is_native:
            _programs[self.number] = _Recording(calls, examples, outputs, (function, mode.tensors)).run
        else:
            _programs[self.number] = lambda inputs: torch.cat([out.flatten() for out in function(*inputs)])
        weakref.finalize(self, _programs.pop, self.number)


class _OnlyAllocations(torch_private.TorchDispatchMode):
    """Keeps alive all that is allocated, and notices work that torch does, which a replay would skip."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []
        self.holds = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in oplib.IMPLEMENTATIONS:
            with self:
                return oplib.IMPLEMENTATIONS[func](*args, **(kwargs or {}))
        self.holds &= func in _ALLOCATIONS
        self.tensors.append(func(*args, **(kwargs or {})))
        return self.tensors[-1]


class _Recording:
    """A `ReplayCall`, with everything that it points to."""

    def __init__(self, calls: list[NativeCall], inputs: Sequence[Tensor], outputs: list[Tensor], keep: Any) -> None:
        steps = [abi.Step(ctypes.cast(function, ctypes.c_void_p), ctypes.addressof(call)) for function, call in calls]
        buffers = [abi.Buffer(x.data_ptr(), x.nbytes) for x in (*inputs, *outputs)]
        self._keep = keep, inputs, calls
        self._out = outputs[0].new_empty(sum(map(Tensor.numel, outputs)))
        self._addresses = (ctypes.c_void_p * len(inputs))()
        call = abi.ReplayCall(
            steps=(abi.Step * len(steps))(*steps),
            buffers=(abi.Buffer * len(buffers))(*buffers),
            step_count=len(steps),
            input_count=len(inputs),
            output_count=len(outputs),
            inputs=self._addresses,
            out=self._out.data_ptr(),
        )
        self._call = ctypes.byref(call)
        self._replay = native.library().tpq_replay  # type: ignore[union-attr]

    def run(self, inputs: list[Tensor]) -> Tensor:
        inputs = [*map(Tensor.contiguous, inputs)]
        self._addresses[:] = [*map(Tensor.data_ptr, inputs)]
        if status := self._replay(self._call):
            raise native.error_for(status)
        return self._out


def run(inputs: list[Tensor], number: int, size: int) -> Tensor:
    return _programs[number](inputs)


# Not an ordered effect, which would keep the graph out of the compile cache. A caller must see to it that
# each program with a collective depends on the one before.
replay = oplib.define(
    "replay(Tensor[] inputs, int program, int size) -> Tensor",
    run,
    lambda inputs, number, size: inputs[0].new_empty(size),
)
