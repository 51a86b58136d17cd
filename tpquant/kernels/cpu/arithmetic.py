"""Native stand-ins for the small torch ops between a model's kernels, so that a replay need not return to Python.

Each gives torch's bits: it copies, or does one operation in float32 and rounds once.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tpquant.kernels.cpu import abi, native
from tpquant.kernels.cpu.abi import Operation
from tpquant.kernels.cpu.linear import FLOATS
from tpquant.kernels.memory import is_readable

aten = torch.ops.aten
_MOST_DIMS = 5
_BINARY: dict[Operation, Any] = {
    Operation.ADD: aten.add.Tensor,
    Operation.SUBTRACT: aten.sub.Tensor,
    Operation.MULTIPLY: aten.mul.Tensor,
    Operation.DIVIDE: aten.div.Tensor,
}
_OPERATIONS = {
    overload: operation
    for operation, packets in {
        Operation.ADD: (aten.add, aten.add_),
        Operation.SUBTRACT: (aten.sub, aten.sub_),
        Operation.MULTIPLY: (aten.mul, aten.mul_),
        Operation.DIVIDE: (aten.div, aten.div_),
    }.items()
    for packet in packets
    for overload in (packet.Tensor, packet.Scalar)
}
_JOINS = {aten.cat.default, aten.stack.default}
# Inside another op, or in inference mode, torch does not turn the later ones into the first two.
_COPIES = {aten.clone.default, aten._to_copy.default, aten.contiguous.default, aten.type_as.default}
_COPIES |= {aten.to.dtype, aten.to.dtype_layout, aten.to.device, aten.reshape.default, aten.flatten.using_ints}
# For each op, its operation and operands from its arguments.
_OTHERS: dict[Any, Callable[..., tuple[Any, ...] | None]] = {
    aten.copy_.default: lambda x, source, non_blocking=False: (Operation.COPY, source),
    aten.neg.default: lambda x: (Operation.NEGATE, x),
    aten.neg_.default: lambda x: (Operation.NEGATE, x),
    aten.reciprocal.default: lambda x: (Operation.DIVIDE, 1, x),
    aten.rsub.Scalar: lambda x, other, alpha=1: (Operation.SUBTRACT, other, x) if alpha == 1 else None,
    aten.square.default: lambda x: (Operation.MULTIPLY, x, x),
    aten.pow.Tensor_Scalar: lambda x, exponent: (Operation.MULTIPLY, x, x) if exponent == 2 else None,
}
_KNOWN = {*_OPERATIONS, *_JOINS, *_COPIES, *_OTHERS}


def stand_in(func: Any, args: Any, kwargs: dict[str, Any], out: Tensor) -> list[abi.ArithmeticCall] | None:
    """Returns native calls that write the op's result to `out`, or None if there are none for it."""
    if func in _JOINS:
        calls = _join(args[0], args[1] if len(args) > 1 else 0, func is aten.stack.default, out)
    elif func in _COPIES:
        calls = [_call(out.view(args[0].shape), Operation.COPY, args[0])]
    elif (described := _describe(func, args)) and kwargs.get("alpha", 1) == 1:
        calls = [_call(out, *described)]
    else:
        return None
    return None if None in calls else calls


def may_stand_in(func: Any, result: Any) -> bool:
    """Whether `stand_in` knows this op and its result's type. It can still refuse the operands."""
    return func in _KNOWN and _fits(result) and native.library() is not None


def _describe(func: Any, args: Any) -> tuple[Any, ...] | None:
    if func in _OPERATIONS:
        return (_OPERATIONS[func], *args) if len(args) == 2 else None
    return _OTHERS[func](*args) if func in _OTHERS else None


def _join(pieces: list[Tensor], dim: int, adds_dim: bool, out: Tensor) -> list[Any]:
    pieces = [piece.unsqueeze(dim) if adds_dim else piece for piece in pieces if piece.numel()]
    places = out.split([piece.shape[dim] for piece in pieces], dim) if pieces else []
    return [_call(place, Operation.COPY, piece) for piece, place in zip(pieces, places)]


def _fits(x: Any) -> bool:
    if isinstance(x, Tensor):
        return x.is_cpu and x.dtype in FLOATS and is_readable(x)
    return isinstance(x, float) or (isinstance(x, int) and abs(x) <= 2**53)


def _call(out: Tensor, operation: Operation, *operands: Any) -> abi.ArithmeticCall | None:
    if not all(map(_fits, (out, *operands))):
        return None
    strides: list[Any] = [
        x.expand_as(out).stride() if isinstance(x, Tensor) else [0] * out.ndim for x in (out, *operands)
    ]
    dims = _merged(out.shape, strides)
    if len(dims) > _MOST_DIMS:
        return None
    shape, *strides = zip(*[(1, *[0] * len(strides))] * (_MOST_DIMS - len(dims)), *dims)
    written, *read = map(_operand, (out, *operands), strides)
    if operation in _BINARY and (common := torch.result_type(*operands)) != torch.float32:
        for place, x in enumerate(operands):
            is_tensor = isinstance(x, Tensor)
            if not (is_tensor and x.dtype == common) and _rounds_scalar(operation, common, place, is_tensor):
                read[place].rounding = abi.DTYPE_IDS[common]
    return abi.ArithmeticCall(operation, *read, out=written, shape=shape, threads=torch.get_num_threads())


def _operand(x: Any, strides: Sequence[int]) -> abi.Operand:
    if isinstance(x, Tensor):
        return abi.Operand(x.data_ptr(), abi.DTYPE_IDS[x.dtype], strides)
    return abi.Operand(number=x)


def _merged(shape: Sequence[int], strides: list[Any]) -> list[tuple[int, ...]]:
    """Returns the fewest dims that visit the same elements, in the first tensor's order in memory.

    A dim is its size, and then its stride in each tensor.
    """
    dims: list[tuple[int, ...]] = []
    for size, *steps in sorted(zip(shape, *strides), key=lambda dim: -dim[1]):
        if size != 1:
            continues = dims and list(dims[-1][1:]) == [size * step for step in steps]
            dims.append((dims.pop()[0] * size if continues else size, *steps))
    return dims


@functools.cache
def _rounds_scalar(operation: Operation, dtype: torch.dtype, place: int, is_tensor: bool) -> bool:
    """Whether torch rounds a wider scalar to a 16-bit operand's dtype first. That varies by op, so this tries it."""
    x = torch.linspace(-1, 1, 256, dtype=dtype, device="cpu")
    scalar = torch.tensor(0.3, dtype=torch.float32, device="cpu")
    results = []
    for other in (scalar if is_tensor else 0.3, scalar.to(dtype)):
        results.append(_BINARY[operation](*((x, other) if place else (other, x))))
    return torch.equal(*results)
