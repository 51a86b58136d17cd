"""The reference's attention, on the compiled library."""

import torch
from torch import Tensor

from tpquant.kernels.cpu import abi, native
from tpquant.kernels.cpu.linear import FLOATS


def supports(query: Tensor, key: Tensor, value: Tensor, position: Tensor, keys: Tensor, values: Tensor) -> bool:
    (heads, head_dim), (kv_heads, capacity, _) = query.shape, keys.shape
    return (
        key.shape == value.shape == (kv_heads, head_dim)
        and keys.shape == values.shape == (kv_heads, capacity, head_dim)
        and heads % kv_heads == 0
        and head_dim % 8 == 0
        and query.dtype in FLOATS
        and all(x.dtype == query.dtype for x in (key, value, keys, values))
        and position.dtype == torch.int64
        and keys.is_contiguous()
        and values.is_contiguous()
        and query.is_cpu
        and native.library() is not None
    )


def attend(
    query: Tensor, key: Tensor, value: Tensor, position: Tensor, keys: Tensor, values: Tensor, scale: float, window: int
) -> Tensor:
    query, key, value, out = query.contiguous(), key.contiguous(), value.contiguous(), query.new_empty(query.shape)
    call = abi.AttentionCall(*(x.data_ptr() for x in (query, key, value, keys, values, position, out)))
    call.heads = len(query)
    call.kv_heads, call.capacity, call.head_dim = keys.shape
    call.dtype, call.window, call.scale = abi.DTYPE_IDS[query.dtype], window, scale
    call.threads = torch.get_num_threads()
    native.call("tpq_attend", call)
    return out
