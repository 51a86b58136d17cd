"""Splits `nn.MultiheadAttention` by heads. Its own forward hands all its weights to one function."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tpquant._support import patches
from tpquant.comm.collectives import all_gather, all_sum, fan_out
from tpquant.parallel.styles import randomness
from tpquant.parallel.styles.base import Site, Style
from tpquant.parallel.styles.dropout import unmarked
from tpquant.parallel.styles.heads import HeadSplitter
from tpquant.parallel.styles.splitter import Splitter
from tpquant.sharding.layout import Layout

_SEPARATE = ("q_proj_weight", "k_proj_weight", "v_proj_weight")


def is_stock_attention(module: nn.Module) -> bool:
    return type(module).forward is nn.MultiheadAttention.forward


def heads_of(module: Any, world_size: int) -> HeadSplitter:
    return HeadSplitter(world_size, module.num_heads, module.num_heads, module.head_dim)


def leave_fast_paths(model: nn.Module, split: set[str]) -> None:
    """Takes each of torch's encoders that holds one of these modules off its fast path."""
    for name, module in model.named_modules():
        is_encoder = isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer)
        if is_encoder and not split.isdisjoint(inner for inner, _ in module.named_modules(prefix=name)):
            patches.leave_fast_path(module)


@dataclass(frozen=True)
class MultiheadAttention(Style):
    """Splits the input projections by heads. `out_proj` is a separate rowwise layer."""

    def layouts(self, module: Any, splitter: Splitter) -> dict[str, Layout]:
        if not is_stock_attention(module):
            raise TypeError(f"it takes an nn.MultiheadAttention, not a {type(module).__name__}")
        heads = heads_of(module, splitter.world_size)
        one, three = heads.layout(0, module.embed_dim), heads.layout(0, 3 * module.embed_dim, parts=3)
        layouts = {"in_proj_weight": three, "in_proj_bias": three, **dict.fromkeys(_SEPARATE, one)}
        layouts |= dict.fromkeys(("bias_k", "bias_v"), one._replace(dim=2))
        return {name: layout for name, layout in layouts.items() if getattr(module, name) is not None}

    def forward(self, site: Site, *args: Any, **kwargs: Any) -> Any:
        return _attend(site, *args, **kwargs)


def _attend(
    site: Site,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    module: Any = site.module
    heads, is_batched = heads_of(module, site.group.size), query.ndim == 3
    if is_causal and attn_mask is None:
        raise RuntimeError(f"{site.name}: is_causal is only a hint about attn_mask, which must be given too")
    if module.training:
        randomness.enter_split_region([stop - start for start, stop in heads.queries], query)
    q, k, v = map(site.as_shard, _projections(site, query, key, value))
    mask = _mask(attn_mask, key_padding_mask, q, module.num_heads)
    if mask is not None:
        mask = F.pad(fan_out(mask, site.group), (0, k.shape[2] - mask.shape[-1]))  # for the keys that the module adds
        mask = mask if mask.shape[1] == 1 else mask[:, slice(*heads.queries[site.group.rank])]

    dropout, weights = module.dropout if module.training else 0.0, None
    if need_weights:
        scores = q @ k.mT / math.sqrt(module.head_dim)
        local_weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), dropout)
        out, weights = local_weights @ v, _whole_weights(site, unmarked(local_weights), heads, average_attn_weights)
    else:
        out = F.scaled_dot_product_attention(q, k, v, mask, dropout)
    out = module.out_proj(out.transpose(1, 2).flatten(2))
    if not is_batched:
        return out[0], None if weights is None else weights[0]
    return out if module.batch_first else out.transpose(0, 1), weights


def _projections(site: Site, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Returns the queries, keys and values, each as `[batch, this rank's heads, tokens, head_dim]`."""
    module: Any = site.module
    is_fused = module.in_proj_weight is not None
    weights = site.local("in_proj_weight").chunk(3) if is_fused else [site.local(name) for name in _SEPARATE]
    biases = [None] * 3 if module.in_proj_bias is None else site.local("in_proj_bias").chunk(3)
    shared_query = fan_out(query, site.group)
    shared_key = shared_query if key is query else fan_out(key, site.group)
    shared_value = shared_key if value is key else fan_out(value, site.group)
    projected = []
    inputs = shared_query, shared_key, shared_value
    for x, weight, bias, extra in zip(inputs, weights, biases, (None, "bias_k", "bias_v")):
        x = x.unsqueeze(0) if x.ndim == 2 else x if module.batch_first else x.transpose(0, 1)
        x = F.linear(x, weight, bias)
        if extra and getattr(module, extra) is not None:
            x = torch.cat([x, site.local(extra).expand(len(x), -1, -1)], 1)
        if extra and module.add_zero_attn:
            x = F.pad(x, (0, 0, 0, 1))
        projected.append(x.unflatten(2, (-1, module.head_dim)).transpose(1, 2))
    return projected


def _mask(by_position: Tensor | None, padding: Tensor | None, q: Tensor, heads: int) -> Tensor | None:
    """Returns what to add to the scores: `[batch or 1, all heads or 1, queries or 1, keys]`."""
    masks = []
    if by_position is not None:
        masks.append(by_position[None, None] if by_position.ndim == 2 else by_position.unflatten(0, (-1, heads)))
    if padding is not None:
        masks.append(padding.view(len(q), 1, 1, -1))
    addends = [
        x.to(q.dtype) if x.is_floating_point() else q.new_zeros(x.shape).masked_fill(x, -math.inf) for x in masks
    ]
    return sum(addends[1:], addends[0]) if addends else None


def _whole_weights(site: Site, local_weights: Tensor, heads: HeadSplitter, averaged: bool) -> Tensor:
    counts = [stop - start for start, stop in heads.summed]
    local_weights, group = local_weights[:, : counts[site.group.rank]], site.group._replace(compress=False)
    return (
        all_sum(local_weights.sum(1), group) / heads.heads if averaged else all_gather(local_weights, 1, counts, group)
    )
