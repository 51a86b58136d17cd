"""Records the native calls of a function once, and runs them again with almost no Python.

Streaming a weight empties the CPU's caches, so the checks and argument packing of an ordinary op call take
several times longer inside a model than in a loop. With fixed shapes all of that can be done ahead.
"""

import ctypes
import itertools
import struct
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tpquant._support import oplib, torch_private
from tpquant.kernels import native

aten = torch.ops.aten
Function = Callable[..., list[Tensor]]
_ALLOCATIONS = (aten.empty.memory_format, aten.new_empty.default, aten.empty_like.default, aten.detach.default)
_MOST_INPUTS = 4  # in `ReplayCall` of csrc/abi.h
# A compiled graph names a program by its number, so that the graph can be cached and holds no weight.
_programs: dict[int, Callable[[list[Tensor]], Tensor]] = {}


class Program:
    """`function` for inputs like `examples`. It can be replayed by its `number` for as long as it lives.

    Its outputs come flat and end to end, and last only until the next replay. If any of its work is not
    native, such as a collective on the process group, replaying it just calls it.
    """

    def __init__(self, function: Function, examples: Sequence[Tensor]) -> None:
        calls: list[tuple[Any, bytes]] = []
        native.recorded = calls
        try:
            with _OnlyAllocations() as mode:
                outputs = function(*examples)
        finally:
            native.recorded = None
        self.is_native = mode.holds and bool(calls) and len(examples) <= _MOST_INPUTS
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
        self.holds &= func in _ALLOCATIONS
        self.tensors.append(func(*args, **(kwargs or {})))
        return self.tensors[-1]


class _Recording:
    """`Program` of csrc/abi.h, with everything that it points to."""

    def __init__(
        self, calls: list[tuple[Any, bytes]], inputs: Sequence[Tensor], outputs: list[Tensor], keep: Any
    ) -> None:
        arguments = [ctypes.create_string_buffer(packed) for _, packed in calls]
        functions = [ctypes.cast(function, ctypes.c_void_p).value for function, _ in calls]
        steps = _int64s(*itertools.chain(*zip(functions, map(ctypes.addressof, arguments))))
        buffers = _int64s(*itertools.chain(*((x.data_ptr(), x.nbytes) for x in (*inputs, *outputs))))
        program = _int64s(ctypes.addressof(steps), len(calls), ctypes.addressof(buffers), len(inputs), len(outputs))
        self._keep = keep, inputs, arguments, steps, buffers, program
        self._out = outputs[0].new_empty(sum(map(Tensor.numel, outputs)))
        self._head = struct.pack("2q", ctypes.addressof(program), self._out.data_ptr())
        self._pack = struct.Struct(f"16s{len(inputs)}q").pack
        self._replay = native.library().tpq_replay  # type: ignore[union-attr]

    def run(self, inputs: list[Tensor]) -> Tensor:
        inputs = [*map(Tensor.contiguous, inputs)]
        if status := self._replay(self._pack(self._head, *map(Tensor.data_ptr, inputs))):
            raise native.error_for(status)
        return self._out


def _int64s(*values: Any) -> Any:
    return (ctypes.c_int64 * len(values))(*values)


def run(inputs: list[Tensor], number: int, size: int) -> Tensor:
    return _programs[number](inputs)


# Not an ordered effect, which would keep the graph out of the compile cache. A caller must see to it that
# each program with a collective depends on the one before.
replay = oplib.define(
    "replay(Tensor[] inputs, int program, int size) -> Tensor",
    run,
    lambda inputs, number, size: inputs[0].new_empty(size),
)
