"""Native stand-ins for the small torch ops between a model's kernels, so that a replay need not return to Python.

Each gives torch's bits: it copies, or adds or multiplies in float32 and rounds once.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tpquant.kernels.cpu import abi, native
from tpquant.kernels.cpu.abi import Operation
from tpquant.kernels.cpu.linear import FLOATS
from tpquant.kernels.memory import is_readable

aten = torch.ops.aten
_MOST_DIMS = 4
_OPERATIONS = {
    aten.add.Tensor: Operation.ADD,
    aten.mul.Tensor: Operation.MULTIPLY,
    aten.neg.default: Operation.NEGATE,
    aten.clone.default: Operation.COPY,
    aten._to_copy.default: Operation.COPY,
}


def stand_in(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Callable[[Tensor], None] | None:
    """A function that writes what torch has just returned to a tensor laid out like it, if there is one."""
    if func is aten.cat.default and _fits(result) and all(_fits(x) and x.ndim == result.ndim for x in args[0]):
        dim = args[1] if len(args) > 1 else 0
        return lambda out: _join(args[0], dim, out)
    if func not in _OPERATIONS or "alpha" in kwargs or not _fits(result):
        return None
    if not all(isinstance(x, Tensor) and x.ndim and _fits(x.expand_as(result)) for x in args):
        return None
    return lambda out: _run(_OPERATIONS[func], out, *args)


def _fits(x: Tensor) -> bool:
    is_plain = x.is_cpu and x.dtype in FLOATS and is_readable(x)
    return is_plain and 0 < x.ndim <= _MOST_DIMS and (x.stride(-1) == 1 or x.shape[-1] == 1)


def _join(pieces: list[Tensor], dim: int, out: Tensor) -> None:
    for piece, place in zip(pieces, out.split([piece.shape[dim] for piece in pieces], dim)):
        _run(Operation.COPY, place, piece)


def _run(operation: Operation, out: Tensor, *operands: Tensor) -> None:
    call = abi.ArithmeticCall(operation, *(abi.strided(x.expand_as(out)) for x in operands))
    call.out, call.shape = abi.strided(out), (1, 1, 1, *out.shape)[-_MOST_DIMS:]
    native.call("tpq_arithmetic", call)
