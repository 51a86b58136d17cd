"""The function that tpquant registers with transformers' attention interface."""

import functools
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tpquant._support import patches, torch_private
from tpquant._support.checks import require
from tpquant.invariant import context
from tpquant.invariant.functions import differentiable
from tpquant.invariant.overridden import original_of
from tpquant.kernels import attention as kernels
from tpquant.kernels.functions import Function
from tpquant.kernels.reference.invariant import plain_function
from tpquant.nn import modules
from tpquant.nn.state import state_of

NAME = "tpquant"
# The sinks, and what flash attention needs to know of the batch.
_KNOWN = {"s_aux", "position_ids", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}
_HIDDEN = -1e4  # an additive mask hides a key with this or less
_HAS_BIAS = "invariant attention takes a mask that only hides keys, not a bias"


class CannotPage(ValueError):
    """A model's attention is not a span of keys for each token. The argument says why."""


def attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, Any]:
    """Takes `[batch, heads, tokens, size]`, and returns `[batch, tokens, heads, size]` and no weights."""
    cache, keywords = context.current().cache, _keywords_of(type(original_of(module)))
    is_causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    unknown = [name for name, given in options.items() if isinstance(given, Tensor) and name in keywords]
    if attention_mask is not None and attention_mask.ndim == 4 and attention_mask.shape[1] != 1:
        unknown.append("a mask for each head")
    if unknown and cache is not None:
        raise CannotPage(f"its attention takes {unknown[0]}")
    kv_dtype = state_of(original_of(module)).kv_dtype
    if unknown:
        return _models_own(
            module, query, _rounded(key, kv_dtype), _rounded(value, kv_dtype), attention_mask, is_causal, options
        )
    scale = query.shape[-1] ** -0.5 if options.get("scaling") is None else float(options["scaling"])
    scores = options.get("s_aux"), scale, float(options.get("softcap") or 0)
    if cache is not None:
        return cache.attend(query, key, value, attention_mask, is_causal, scores), None
    query, key = query.to(value.dtype), key.to(value.dtype)  # autocast leaves what was rotated in float32
    seen = _seen(attention_mask, query, key, is_causal)
    if dropout := options.get("dropout"):
        return _plain(query, key, value, seen, kv_dtype, *scores, dropout), None
    return differentiable(kernels.attend_masked, _plain, query, key, value, seen, kv_dtype, *scores), None


def _rounded(x: Tensor, kv_dtype: torch.dtype | None) -> Tensor:
    """Returns keys or values as a narrower cache would give them back. The gradient passes straight through."""
    return x if kv_dtype is None else differentiable(kernels.round_kv, lambda x, _: x, x, kv_dtype)


def _models_own(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, is_causal: bool, options: dict[str, Any]
) -> tuple[Tensor, Any]:
    """Runs the model's eager attention, by ops, for what the kernel lacks: a position bias, or a sparse mask."""
    if mask is None and is_causal and query.shape[2] > 1:
        mask = _seen(None, query, key, is_causal)[:, None]
    if mask is not None and not mask.is_floating_point():
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, torch.finfo(query.dtype).min)
    eager = sys.modules[modules.author_of(module).__module__].eager_attention_forward
    return eager(module, query, key, value, mask, **options)


def uses_the_interface(module: Any) -> bool:
    """Whether it looks its attention function up by the name in its config."""
    return "ALL_ATTENTION_FUNCTIONS" in names_used_by(module) and "config" in vars(module)


def names_used_by(module: Any) -> tuple[str, ...]:
    """Returns the globals and attributes that its class's `forward` mentions."""
    return getattr(getattr(inspect.unwrap(type(module).forward), "__code__", None), "co_names", ())


def replaceable(module: Any, takes_a_kernel: bool = False) -> Iterator[Any]:
    """Yields the attention modules that run a function of transformers, in a model not tied to its eager one."""
    if modules.is_transformers_model(module):
        takes_a_kernel = any(
            getattr(module, f"_supports_{kind}", False) for kind in ("sdpa", "flash_attn", "flex_attn")
        )
    if takes_a_kernel and uses_the_interface(module):
        name = getattr(module.config, "_attn_implementation", "") or "eager"
        if name in ("eager", "sdpa", "flex_attention") or "flash" in name:
            yield module
    for child in module.children():
        yield from replaceable(child, takes_a_kernel)


@patches.constant_in_graph
def _keywords_of(cls: type) -> tuple[str, ...]:
    return _unknown_keywords(cls.forward)  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=1024)
def _unknown_keywords(forward: Any) -> tuple[str, ...]:
    """Returns the keywords that a `forward` spells out, and that the kernel does not know.

    Any others are a caller's, which every attention function ignores.
    """
    constants = getattr(getattr(inspect.unwrap(forward), "__code__", None), "co_consts", ())
    names = (name for constant in constants for name in (constant if isinstance(constant, tuple) else [constant]))
    return tuple(name for name in names if isinstance(name, str) and name not in _KNOWN)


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
    kv_dtype: torch.dtype | None,
    sinks: Tensor | None,
    scale: float,
    cap: float,
    dropout: float = 0.0,
) -> Tensor:
    key, value = (_rounded(x, kv_dtype).repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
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
