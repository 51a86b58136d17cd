"""Attention of one new token over the filled part of a static cache."""

import torch
import torch.nn.functional as F
from torch import Tensor


def attend(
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
