"""The function that tpquant registers with transformers' attention interface."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tpquant._support import torch_private
from tpquant._support.checks import require
from tpquant.invariant.functions import differentiable
from tpquant.invariant.packing import Packing
from tpquant.kernels import invariant as kernels
from tpquant.kernels.functions import Function
from tpquant.kernels.reference.invariant import plain_function

NAME = "tpquant"
_HIDDEN = -1e4  # an additive mask hides a key with this or less
_HAS_BIAS = "invariant attention takes a mask that only hides keys, not a bias"


def attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    tpquant_cache: Any = None,
    tpquant_packing: Packing | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes `[batch, heads, tokens, size]`, and returns `[batch, tokens, heads, size]` and no weights."""
    query, key = query.to(value.dtype), key.to(value.dtype)  # autocast leaves what was rotated in float32
    scores = s_aux, query.shape[-1] ** -0.5 if scaling is None else float(scaling), float(softcap or 0)
    if tpquant_cache is not None:
        if attention_mask is not None and attention_mask.numel():
            raise ValueError("a Generator masks attention itself, so a hook or a forward must not give it a mask")
        by_token = (x[0].transpose(0, 1) for x in (query, key, value))
        return tpquant_cache.attend(module.layer_idx, options.get("sliding_window"), *by_token, *scores)[None], None
    is_causal = module.is_causal if options.get("is_causal") is None else options["is_causal"]
    seen = _seen(attention_mask, query, key, is_causal)
    if tpquant_packing is not None and not getattr(module, "is_cross_attention", False):
        seen = tpquant_packing.restrict(seen)
    if dropout:
        return _plain(query, key, value, seen, *scores, dropout), None
    return differentiable(kernels.attend_masked, _plain, query, key, value, seen, *scores), None


def check_mask(mask: Tensor) -> None:
    """Raises for a mask of four dims that attention cannot take. On a GPU, its own checks would only assert."""
    if mask.is_floating_point():
        require(_only_hides(mask), _HAS_BIAS)
        mask = mask == 0
    require(kernels.spans_of(mask[:, 0].bool()).are_consecutive, kernels.HAS_GAPS)


def _only_hides(mask: Tensor) -> Tensor:
    return ((mask == 0) | (mask <= _HIDDEN)).all()


def _seen(mask: Tensor | None, query: Tensor, key: Tensor, is_causal: bool) -> Tensor:
    """Returns which keys each query attends to, as `[batch, queries, keys]`."""
    batch, queries, keys = query.shape[0], query.shape[2], key.shape[2]
    if mask is None:
        seen = torch.ones(queries, keys, dtype=torch.bool, device=query.device)
        return (seen.tril() if is_causal and queries > 1 else seen).expand(batch, queries, keys)
    if mask.ndim != 4 or mask.shape[1] != 1:
        raise ValueError(f"invariant attention takes one mask for all heads; got one of shape {list(mask.shape)}")
    if mask.is_floating_point():
        torch_private.assert_on_device(_only_hides(mask), _HAS_BIAS)
        mask = mask == 0
    return mask[:, 0, :, :keys].bool().expand(batch, queries, keys)


def _plain(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    seen: Tensor,
    sinks: Tensor | None,
    scale: float,
    cap: float,
    dropout: float = 0.0,
) -> Tensor:
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    if sinks is None and not cap:
        return F.scaled_dot_product_attention(query, key, value, seen[:, None], dropout, scale=scale).transpose(1, 2)
    scores = (query @ key.mT).float() * scale
    if cap:
        scores = plain_function(scores, Function.SOFT_CAP, cap)
    scores = scores.masked_fill(~seen[:, None], torch.finfo(scores.dtype).min)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().view(-1, 1, 1).expand(*scores.shape[:-1], 1)], -1)
    weights = scores.softmax(-1)[..., : key.shape[2]] * seen[:, None]
    return (F.dropout(weights, dropout).to(value.dtype) @ value).transpose(1, 2)
