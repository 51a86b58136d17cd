"""The kernels of reference/invariant.py, on the compiled library."""

from typing import Any

import torch
from torch import Tensor

from tpquant.kernels.cpu import abi, native
from tpquant.kernels.cpu.linear import FLOATS

_SHORT_ROW = 16


def supports(*operands: Tensor) -> bool:
    return all(x.is_cpu and x.dtype in FLOATS for x in operands) and native.library() is not None


def row_sum(x: Tensor, divisor: int) -> Tensor:
    return _by_rows("tpq_row_sum", x.shape[-1], x, None, None, x.new_empty(*x.shape[:-1], 1), divisor=divisor)


def matmul(a: Tensor, b: Tensor, is_layer: bool) -> Tensor:
    out = a.new_empty(*a.shape[:2], b.shape[2])
    left, right = abi.Matrices(a.data_ptr(), a.stride()), abi.Matrices(b.data_ptr(), b.stride())
    sizes = *a.shape, b.shape[2], torch.get_num_threads()
    native.call("tpq_matmul", abi.MatmulCall(left, right, out.data_ptr(), abi.DTYPE_IDS[a.dtype], *sizes))
    return out


def normalize(
    x: Tensor, gain: Tensor | None, bias: Tensor | None, eps: float, centers: bool, adds_one: bool, rounds_early: bool
) -> Tensor:
    options = {"parameter": eps, "centers": centers, "adds_one": adds_one, "rounds_early": rounds_early}
    return _by_rows("tpq_normalize", x.shape[-1], x, gain, bias, x.new_empty(x.shape), **options)


def elementwise(x: Tensor, factor: Tensor | None, function: int, cap: float) -> Tensor:
    # Rows matter only where they save a copy, as for the two halves of one layer's output.
    is_flat = x.is_contiguous() and (factor is None or factor.is_contiguous())
    width = x.numel() if is_flat or x.shape[-1] < _SHORT_ROW else x.shape[-1]
    return _by_rows("tpq_elementwise", width, x, factor, None, x.new_empty(x.shape), parameter=cap, function=function)


def softmax(x: Tensor, temperature: float, takes_log: bool) -> Tensor:
    out = x.new_empty(x.shape, dtype=torch.float32)
    return _by_rows("tpq_softmax", x.shape[-1], x, None, None, out, parameter=temperature, takes_log=takes_log)


def with_dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def _by_rows(
    kernel: str, width: int, x: Tensor, factor: Tensor | None, bias: Tensor | None, out: Tensor, **options: Any
) -> Tensor:
    """Runs a kernel of csrc/rows.cpp on rows of `width` elements."""
    if not out.numel():
        return out
    rows = x.numel() // width if width else out.numel()
    call = abi.RowsCall(rows=rows, width=width, threads=torch.get_num_threads(), **options)
    call.out, copies = abi.Rows(out.data_ptr(), abi.DTYPE_IDS[out.dtype], out.numel() // rows), []
    for name, operand in (("x", x), ("factor", factor), ("bias", bias)):
        if operand is not None:
            stride = width
            if not operand.is_contiguous():
                copies.append(operand := with_dense_rows(operand.reshape(-1, width)))  # kept until the call is over
                stride = operand.stride(0)
            setattr(call, name, abi.Rows(operand.data_ptr(), abi.DTYPE_IDS[operand.dtype], stride))
    native.call(kernel, call)
    return out
