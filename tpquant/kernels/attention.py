"""Attention of one new token over the filled part of a static cache."""

import struct

import torch
import torch.nn.functional as F
from torch import Tensor

from tpquant._support import oplib
from tpquant.kernels import cpu, native
from tpquant.kernels.spec import DTYPE_IDS

_pack_call = struct.Struct("13qf4xq").pack


def reference(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    position: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    window: int,
) -> Tensor:
    """Stores `key` and `value`, each `[kv_heads, head_dim]`, at `position`, and attends up to there.

    `keys` and `values` are `[kv_heads, capacity, head_dim]`. A `window` above 0 limits how far back it looks.
    """
    keys.index_copy_(1, position, key.unsqueeze(1))
    values.index_copy_(1, position, value.unsqueeze(1))
    age = position - torch.arange(keys.shape[1], device=keys.device)
    seen = (age >= 0) & (age < (window or keys.shape[1]))
    grouped = query.unflatten(0, (len(keys), -1))
    return F.scaled_dot_product_attention(grouped, keys, values, seen.unsqueeze(0), scale=scale).flatten(0, 1)


def _run(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    position: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    window: int,
) -> Tensor:
    (heads, head_dim), (kv_heads, capacity, _) = query.shape, keys.shape
    fits = key.shape == value.shape == (kv_heads, head_dim) and keys.shape == values.shape == (
        kv_heads,
        capacity,
        head_dim,
    )
    fits &= heads % kv_heads == 0 and all(x.dtype == query.dtype for x in (key, value, keys, values))
    fits &= position.dtype == torch.int64 and keys.is_contiguous() and values.is_contiguous()
    if not (fits and head_dim % 8 == 0 and cpu.supports(query, keys)):
        return reference(query, key, value, position, keys, values, scale, window).contiguous()
    tensors = [
        query.contiguous(),
        key.contiguous(),
        value.contiguous(),
        keys,
        values,
        position,
        query.new_empty(query.shape),
    ]
    sizes = heads, kv_heads, head_dim, capacity, window
    pointers = (tensor.data_ptr() for tensor in tensors)
    native.call("tpq_attend", _pack_call(*pointers, DTYPE_IDS[query.dtype], *sizes, scale, torch.get_num_threads()))
    return tensors[-1]


attend = oplib.define(
    "attend(Tensor query, Tensor key, Tensor value, Tensor position, Tensor(a!) keys, Tensor(b!) values, "
    "float scale, int window) -> Tensor",
    _run,
    lambda query, *others: query.new_empty(query.shape),
)
