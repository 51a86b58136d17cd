"""Attention under any mask, composed of one backend's invariant kernels.

A masked key adds zero to an order-free sum, and a zero term to a matmul. So it changes no bit, wherever it lies.
"""

from typing import Any

import torch
from torch import Tensor

from tpquant.kernels.functions import Function, at_least_float32

# The scores of one block. A CPU wants them in its cache, and a GPU wants few launches.
_CPU_SCORES, _GPU_SCORES = 1 << 20, 1 << 26
_FEWEST_QUERIES = 16  # a block with fewer would spend its time reading the keys


def attend_dense(
    backend: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    cap: float,
    is_causal: bool,
) -> Tensor:
    """Returns attention `[batch, heads, queries, value size]`, from operands of `[batch, heads, tokens, size]`.

    A bool `mask` says which keys a query sees. A float one is added to the scores, after the cap, and hides a key
    where it is -inf or the dtype's lowest value. With `is_causal`, query i sees no key after key i. A query that sees
    nothing gives zeros. A sink is a score with no value, and a `cap` of 0 is none.
    """
    (batch, heads, queries, _), keys = query.shape, key.shape[2]
    out = query.new_zeros(batch, heads, queries, value.shape[3])
    if not out.numel() or not keys:
        return out
    if mask is not None:
        mask = mask[(None,) * (4 - mask.ndim)].expand(batch, -1, queries, keys)
    most_rows, wide = (_CPU_SCORES if query.is_cpu else _GPU_SCORES) // (heads * keys), at_least_float32(query.dtype)
    block_rows = min(max(most_rows, _FEWEST_QUERIES), queries)
    block_sequences = max(most_rows // block_rows, 1)
    for first in range(0, batch, block_sequences):
        sequences = slice(first, first + block_sequences)
        wide_key, wide_value = key[sequences].to(wide).contiguous(), value[sequences].to(wide).contiguous()
        for start in range(0, queries, block_rows):
            rows = slice(start, stop := min(start + block_rows, queries))
            seen = slice(stop if is_causal else keys)
            scores = _by_kv_head(backend, query[sequences, :, rows].to(wide), wide_key[:, :, seen].mT).mul_(scale)
            if cap:
                scores = backend.elementwise(scores, None, Function.SOFT_CAP, cap)
            hidden = None if mask is None else _add_mask(scores, mask[sequences, :, rows, seen], query.dtype)
            if is_causal:
                is_later = torch.ones(scores.shape[2:], dtype=torch.bool, device=query.device).triu_(start + 1)
                hidden = is_later[None, None] if hidden is None else hidden | is_later
            out[sequences, :, rows] = _mix(backend, scores, hidden, sinks, wide_value[:, :, seen])
    return out


def _by_kv_head(backend: Any, left: Tensor, right: Tensor) -> Tensor:
    """Returns `left @ right`, where each head of `right` serves a group of the heads of `left`."""
    right = right.flatten(0, 1)
    grouped = left.reshape(len(right), left.shape[:3].numel() // len(right), left.shape[3])
    return backend.matmul(grouped, right, False).view(*left.shape[:3], right.shape[2])


def _add_mask(scores: Tensor, mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Adds a float mask to the scores, and returns which of them any mask hides. `dtype` is the model's."""
    if mask.dtype == torch.bool:
        return ~mask
    scores += mask
    return mask <= max(torch.finfo(mask.dtype).min, torch.finfo(dtype).min)


def _mix(backend: Any, scores: Tensor, hidden: Tensor | None, sinks: Tensor | None, value: Tensor) -> Tensor:
    """Returns the values, weighted by the softmax of the scores."""
    if hidden is not None:
        scores.masked_fill_(hidden, -torch.inf)
        # Padding may hold NaN, which a weight of zero would let through.
        value = value.masked_fill(hidden.all(2).all(1)[:, None, :, None], 0)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(scores.dtype).view(-1, 1, 1).expand(*scores.shape[:3], 1)], -1)
    mixed = _by_kv_head(backend, backend.softmax(scores, 1.0, False)[..., : value.shape[2]], value)
    return mixed if hidden is None else mixed.masked_fill_(hidden.all(3, keepdim=True), 0)
