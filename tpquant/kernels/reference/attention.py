"""The paged key-value cache and attention over it, on any device. A token's result depends on its own keys alone."""

import torch
from torch import Tensor

from tpquant.kernels.functions import PAGE, largest_cached
from tpquant.kernels.reference.invariant import soft_cap, sum_in_any_order


def encode(x: Tensor, kv_dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """Returns keys or values as a cache of this type holds them, and for int8 a float32 scale for each last dim.

    A finite value saturates, and never becomes infinite. Infinity and NaN stay, or show in the scale.
    """
    if kv_dtype == x.dtype:
        return x, None
    if kv_dtype == torch.int8:
        scales = x.float().abs().amax(-1, keepdim=True) / 127
        return (x.float() / scales).nan_to_num(0).clamp(-127, 127).round().to(torch.int8), scales[..., 0]
    largest, wide = largest_cached(x.dtype, kv_dtype), x.float()
    return torch.where(x.isfinite(), wide.clamp(-largest, largest), wide).to(kv_dtype), None


def round_kv(x: Tensor, kv_dtype: torch.dtype) -> Tensor:
    """Returns what a cache of this type would give back for `x`, as a new tensor of its dtype."""
    codes, scales = encode(x, kv_dtype)
    return x.new_empty(x.shape).copy_(codes if scales is None else codes * scales[..., None])


def new_pages(like: Tensor, count: int, dtype: torch.dtype, for_keys: bool) -> Tensor:
    """Returns unset pages `[count, heads, PAGE, size]` for keys or values like these `[tokens, heads, size]`."""
    return like.new_empty(count, like.shape[1], PAGE, like.shape[2], dtype=dtype)


def store(keys: Tensor, values: Tensor, scales: Tensor | None, key: Tensor, value: Tensor, slots: Tensor) -> None:
    """Puts each token's key and value in its slot, which counts through all pages.

    An int8 cache has `scales` of `[pages, heads, 2, PAGE]`, with the keys' first.
    """
    for which, (pages, x) in enumerate([(keys, key), (values, value)]):
        pages[slots // PAGE, :, slots % PAGE], new_scales = encode(x, pages.dtype)
        if scales is not None and new_scales is not None:
            scales[slots // PAGE, :, which, slots % PAGE] = new_scales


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
    """Returns the paged attention `[tokens, heads, value size]` of a query of `[tokens, heads, key size]`.

    A row of `table` lists a sequence's pages. A token's span is its sequence, and the first key that it sees there and
    the one after the last. An empty span gives zeros. A sink is a score with no value, and a `cap` of 0 is none.
    """
    out = query.new_zeros(*query.shape[:2], values.shape[-1])
    for token, (sequence, first, stop) in enumerate(spans.tolist()):
        if first == stop:
            continue
        seen = torch.arange(first, stop, device=query.device)
        pages, within = table[sequence, seen // PAGE], seen % PAGE
        seen_keys, seen_values = (cache[pages, :, within].double().transpose(0, 1)[:, None] for cache in (keys, values))
        if scales is not None:
            key_scales, value_scales = scales[pages, :, :, within].permute(2, 1, 0)[:, :, None, :, None]
            seen_keys, seen_values = seen_keys * key_scales, seen_values * value_scales
        grouped = query[token].double().unflatten(0, (keys.shape[1], -1))
        scores = (
            sum_in_any_order(grouped[:, :, None] * seen_keys, query.dtype)[..., 0] * scale
        )  # [KV heads, group, keys]
        if cap:
            scores = soft_cap(scores, cap)
        if sinks is not None:
            scores = torch.cat([scores, sinks.double().view(*scores.shape[:2], 1)], -1)
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        mixed = sum_in_any_order(weights[:, :, None, : stop - first] * seen_values.mT, query.dtype)[..., 0]
        out[token] = (mixed / sum_in_any_order(weights, query.dtype)).flatten(0, 1)
    return out
