"""The kernels of reference/invariant.py, on the compiled library."""

from typing import Any

import torch
from torch import Tensor

from tpquant.kernels.cpu import abi, native
from tpquant.kernels.cpu.linear import FLOATS
from tpquant.kernels.functions import PAGE


def supports(*operands: Tensor) -> bool:
    return all(x.is_cpu and x.dtype in FLOATS for x in operands) and native.library() is not None


def normalize(x: Tensor, gain: Tensor | None, bias: Tensor | None, eps: float, centers: bool, adds_one: bool) -> Tensor:
    out = x.new_empty(x.shape)
    return _by_rows("tpq_normalize", x, gain, bias, out, parameter=eps, centers=centers, adds_one=adds_one)


def elementwise(x: Tensor, factor: Tensor | None, function: int, cap: float) -> Tensor:
    return _by_rows("tpq_elementwise", x, factor, None, x.new_empty(x.shape), parameter=cap, function=function)


def softmax(x: Tensor, temperature: float, takes_log: bool) -> Tensor:
    out = x.new_empty(x.shape, dtype=torch.float32)
    return _by_rows("tpq_softmax", x, None, None, out, parameter=temperature, takes_log=takes_log)


def ordered_matmul(x: Tensor, weight: Tensor) -> Tensor:
    return _by_rows("tpq_ordered_matmul", x, weight, None, x.new_empty(*x.shape[:-1], len(weight)))


def new_pages(like: Tensor, count: int, for_keys: bool) -> Tensor:
    _, heads, size = like.shape
    return like.new_empty(count, heads, size, PAGE).mT if for_keys else like.new_empty(count, heads, PAGE, size)


def store(keys: Tensor, values: Tensor, key: Tensor, value: Tensor, slots: Tensor) -> None:
    key, value, slots = _with_dense_rows(key), _with_dense_rows(value), slots.contiguous()
    call = abi.StoreCall(_cache(keys, values), abi.strided(key), abi.strided(value), slots.data_ptr(), len(slots))
    native.call("tpq_store", call)


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    spans: Tensor,
    sinks: Tensor | None,
    scale: float,
    cap: float,
) -> Tensor:
    query, table, spans = _with_dense_rows(query), table.contiguous(), spans.contiguous()
    out = query.new_empty(*query.shape[:2], values.shape[-1])
    call = abi.AttentionCall(_cache(keys, values), abi.strided(query), scale=scale, cap=cap)
    call.table, call.spans, call.out = table.data_ptr(), spans.data_ptr(), out.data_ptr()
    call.tokens, call.heads = query.shape[:2]
    call.sequences, call.table_width = table.shape
    call.threads = torch.get_num_threads()
    if sinks is not None:
        sinks = sinks.float().contiguous()
        call.sinks = sinks.data_ptr()
    native.call("tpq_attend", call)
    return out


def _cache(keys: Tensor, values: Tensor) -> abi.Cache:
    assert keys.mT.is_contiguous() and values.is_contiguous(), "the cache must come from new_pages"
    pages, heads, _, key_size = keys.shape
    dtype = abi.DTYPE_IDS[keys.dtype]
    return abi.Cache(keys.data_ptr(), values.data_ptr(), dtype, pages, heads, key_size, values.shape[-1])


def _with_dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def _by_rows(kernel: str, x: Tensor, factor: Tensor | None, bias: Tensor | None, out: Tensor, **options: Any) -> Tensor:
    if not out.numel():
        return out
    width = x.shape[-1]
    call = abi.RowsCall(rows=x.numel() // width, width=width, outputs=out.shape[-1], **options)
    call.threads, matrices = torch.get_num_threads(), {}
    for name, operand in {"x": x, "factor": factor, "bias": bias, "out": out}.items():
        if operand is not None:
            # Kept until the call is over, since it may be a copy.
            matrix = matrices[name] = _with_dense_rows(operand.reshape(-1, operand.shape[-1]))
            setattr(call, name, abi.Rows(matrix.data_ptr(), abi.DTYPE_IDS[matrix.dtype], matrix.stride(0)))
    native.call(kernel, call)
    return out
