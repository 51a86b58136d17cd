"""The kernels of reference/attention.py, on the compiled library."""

import torch
from torch import Tensor

from tpquant.kernels.cpu import abi, native
from tpquant.kernels.cpu.invariant import with_dense_rows
from tpquant.kernels.functions import PAGE


def new_pages(like: Tensor, count: int, dtype: torch.dtype, for_keys: bool) -> Tensor:
    """A head's pages lie together, so that reading a long sequence is mostly one stream."""
    _, heads, size = like.shape
    pages = like.new_empty(heads, count, PAGE, size, dtype=dtype)
    return (pages.view(heads, count, size, PAGE).mT if for_keys else pages).transpose(0, 1)


def store(keys: Tensor, values: Tensor, scales: Tensor | None, key: Tensor, value: Tensor, slots: Tensor) -> None:
    key, value, slots = with_dense_rows(key), with_dense_rows(value), slots.contiguous()
    call = abi.StoreCall(_cache(keys, values, scales), abi.strided(key), abi.strided(value), slots.data_ptr())
    call.tokens, call.threads = len(slots), torch.get_num_threads()
    native.call("tpq_store", call)


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    scales: Tensor | None,
    table: Tensor,
    spans: Tensor,
    sinks: Tensor | None,
    scale: float,
    cap: float,
) -> Tensor:
    query, table, spans = with_dense_rows(query), table.contiguous(), spans.contiguous()
    out = query.new_empty(*query.shape[:2], values.shape[-1])
    call = abi.AttentionCall(_cache(keys, values, scales), abi.strided(query), scale=scale, cap=cap)
    call.table, call.spans, call.out = table.data_ptr(), spans.data_ptr(), out.data_ptr()
    call.tokens, call.heads = query.shape[:2]
    call.sequences, call.table_width = table.shape
    call.threads = torch.get_num_threads()
    if sinks is not None:
        sinks = sinks.float().contiguous()
        call.sinks = sinks.data_ptr()
    native.call("tpq_attend", call)
    return out


def _cache(keys: Tensor, values: Tensor, scales: Tensor | None) -> abi.Cache:
    assert all(x.transpose(0, 1).is_contiguous() for x in (keys.mT, values)), "the cache must come from new_pages"
    pages, heads, _, key_size = keys.shape
    addresses = keys.data_ptr(), values.data_ptr(), None if scales is None else scales.data_ptr()
    return abi.Cache(*addresses, abi.DTYPE_IDS[keys.dtype], pages, heads, key_size, values.shape[-1])
