"""The ops of paged attention and its key-value cache. reference/attention.py says what each computes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tpquant._support import torch_private
from tpquant.kernels.functions import KV_DTYPES, PAGE
from tpquant.kernels.invariant import check_shape, define, like_input, module_of_backend
from tpquant.kernels.reference import attention as reference

HAS_GAPS = "invariant attention needs a mask under which each token sees consecutive tokens, padding aside"


class Pages(NamedTuple):
    """One layer's cache. Only int8 keys and values have scales."""

    keys: Tensor
    values: Tensor
    scales: Tensor | None


def new_cache(key: Tensor, value: Tensor, pages: int, kv_dtype: torch.dtype | None = None) -> Pages:
    """Returns unset pages for keys and values like these `[tokens, heads, size]`, by default in their dtype."""
    backend, dtype = module_of_backend("attention", key, value), kv_dtype or value.dtype
    scales = key.new_empty(pages, key.shape[1], 2, PAGE, dtype=torch.float32) if dtype == torch.int8 else None
    return Pages(backend.new_pages(key, pages, dtype, True), backend.new_pages(value, pages, dtype, False), scales)


def head_bytes(features: int, dtype: torch.dtype) -> int:
    """Returns what one token and head take in a cache of this type. `features` counts the key's and the value's."""
    return features * dtype.itemsize + (2 * torch.float32.itemsize if dtype == torch.int8 else 0)


def _check_cache(x: Tensor, keys: Tensor, values: Tensor, scales: Tensor | None) -> None:
    assert (
        keys.dtype == values.dtype and keys.dtype in (x.dtype, *KV_DTYPES) and keys.device == values.device == x.device
    )
    assert (scales is not None) == (keys.dtype == torch.int8)
    check_shape("the cache's scales", scales, *keys.shape[:2], 2, PAGE)


def _store(keys: Tensor, values: Tensor, scales: Tensor | None, key: Tensor, value: Tensor, slots: Tensor) -> None:
    check_shape("a key", key, len(slots), keys.shape[1], keys.shape[3])
    check_shape("a value", value, len(slots), keys.shape[1], values.shape[3])
    _check_cache(key, keys, values, scales)
    assert key.dtype == value.dtype and slots.dtype == torch.int64
    module_of_backend("attention", key, value).store(keys, values, scales, key, value, slots)


def _attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    scales: Tensor | None,
    table: Tensor,
    spans: Tensor,
    sinks: Tensor | None,
    *options: float,
) -> Tensor:
    tokens, heads, _ = query.shape
    check_shape("a query", query, tokens, heads - heads % keys.shape[1], keys.shape[3])
    check_shape("the sinks", sinks, heads)
    _check_cache(query, keys, values, scales)
    assert spans.shape == (tokens, 3) and table.dtype == spans.dtype == torch.int64
    backend = module_of_backend("attention", query, sinks)
    return backend.attend(query, keys, values, scales, table, spans, sinks, *options)


class Spans(NamedTuple):
    """The keys that each query sees. Those that none sees are moved to the end, so padding breaks no span."""

    places: Tensor  # of each key, after that move
    first: Tensor
    counts: Tensor
    are_consecutive: Tensor


def spans_of(seen: Tensor) -> Spans:
    """Returns the spans of a mask of `[batch, queries, keys]`."""
    places = (~seen.any(1)).to(torch.uint8).argsort(dim=-1, stable=True).argsort(-1)
    flags = seen.view(torch.uint8)
    first, counts = places.gather(1, flags.argmax(-1)), flags.sum(-1)
    last = places.gather(1, seen.shape[-1] - 1 - flags.flip(-1).argmax(-1))
    return Spans(places, first, counts, ((last - first + 1 == counts) | (counts == 0)).all())


def _attend_masked(
    query: Tensor, key: Tensor, value: Tensor, seen: Tensor, kv_dtype: torch.dtype | None, *options: Any
) -> Tensor:
    """Computes attention under a mask, by packing the keys into pages.

    Operands are `[batch, heads, tokens, size]`, and `seen` `[batch, queries, keys]`. The output has heads third.
    """
    batch, queries, length = seen.shape
    pages, sequences = -(-length // PAGE), torch.arange(batch, device=seen.device)[:, None]
    places, first, counts, are_consecutive = spans_of(seen)
    torch_private.assert_on_device(are_consecutive, HAS_GAPS)
    query, key, value = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    cache = new_cache(key, value, batch * pages, kv_dtype)
    _store(*cache, key, value, (sequences * pages * PAGE + places).flatten())
    table = torch.arange(batch * pages, device=seen.device).view(batch, pages)
    spans = torch.stack([sequences.expand_as(first), first, first + counts], -1).flatten(0, 1)
    return _attend(query, *cache, table, spans, *options).unflatten(0, (batch, queries))


round_kv = define("round_kv(Tensor x, ScalarType kv_dtype) -> Tensor", reference.round_kv, like_input)
store = define(
    "store(Tensor(a!) keys, Tensor(b!) values, Tensor(c!)? scales, Tensor key, Tensor value, Tensor slots) -> ()",
    _store,
    lambda *operands: None,
)
attend = define(
    "attend(Tensor query, Tensor keys, Tensor values, Tensor? scales, Tensor table, Tensor spans, Tensor? sinks, "
    "float scale, float cap) -> Tensor",
    _attend,
    lambda query, keys, values, *others: query.new_empty(*query.shape[:2], values.shape[-1]),
)
attend_masked = define(
    "attend_masked(Tensor query, Tensor key, Tensor value, Tensor seen, ScalarType? kv_dtype, Tensor? sinks, "
    "float scale, float cap) -> Tensor",
    _attend_masked,
    lambda query, key, value, *others: query.new_empty(query.shape[0], query.shape[2], query.shape[1], value.shape[-1]),
)
