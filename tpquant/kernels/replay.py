"""Records the native calls of some ops once, and runs them again with almost no Python.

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

from tpquant import _torch, oplib
from tpquant.kernels import native

aten = torch.ops.aten
_ALLOCATIONS = (aten.empty.memory_format, aten.new_empty.default, aten.empty_like.default, aten.detach.default)
_PACK_CALL = [struct.Struct(f"{2 + inputs}q").pack for inputs in range(5)]
# A compiled graph names a program by its number, so that the graph can be cached and holds no weight.
_programs: dict[int, tuple[int, Any]] = {}


class _OnlyAllocations(_torch.TorchDispatchMode):
    """Keeps alive all that is allocated, and notices work that torch does, which a replay would skip."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []
        self.holds = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.holds &= func in _ALLOCATIONS
        self.tensors.append(func(*args, **(kwargs or {})))
        return self.tensors[-1]


class Program:
    """`Program` of csrc/abi.h. It can be replayed by its `number` for as long as it lives."""

    def __init__(
        self, calls: list[tuple[Any, bytes]], inputs: Sequence[Tensor], outputs: Sequence[Tensor], keep: Any
    ) -> None:
        arguments = [ctypes.create_string_buffer(packed) for _, packed in calls]
        functions = [ctypes.cast(function, ctypes.c_void_p).value for function, _ in calls]
        steps = _int64s(*itertools.chain(*zip(functions, map(ctypes.addressof, arguments))))
        buffers = _int64s(*itertools.chain(*((x.data_ptr(), x.nbytes) for x in (*inputs, *outputs))))
        program = _int64s(ctypes.addressof(steps), len(calls), ctypes.addressof(buffers), len(inputs), len(outputs))
        self._keep = keep, inputs, arguments, steps, buffers, program
        self.number = next(number for number in itertools.count() if number not in _programs)
        _programs[self.number] = ctypes.addressof(program), native.library().tpq_replay  # type: ignore[union-attr]
        weakref.finalize(self, _programs.pop, self.number)


def record(function: Callable[..., list[Tensor]], inputs: Sequence[Tensor]) -> Program | None:
    """Runs `function(*inputs)`. Returns None unless it did all its work in the native library."""
    native.recorded = calls = []
    try:
        with _OnlyAllocations() as mode:
            outputs = function(*inputs)
    finally:
        native.recorded = None
    return Program(calls, inputs, outputs, (function, mode.tensors)) if mode.holds and calls else None


def _int64s(*values: Any) -> Any:
    return (ctypes.c_int64 * len(values))(*values)


def _run(inputs: list[Tensor], number: int, size: int) -> Tensor:
    program, function = _programs[number]
    inputs = [x.contiguous() for x in inputs]
    out = inputs[0].new_empty(size)
    if status := function(_PACK_CALL[len(inputs)](program, out.data_ptr(), *map(Tensor.data_ptr, inputs))):
        raise native.error_for(status)
    return out


# The program's outputs, flat and end to end.
replay = oplib.define(
    "replay(Tensor[] inputs, int program, int size) -> Tensor",
    _run,
    lambda inputs, number, size: inputs[0].new_empty(size),
    collective=True,
)
