"""Gives dropout an independent mask on each rank's shard of an activation.

All ranks draw from one random state, which is right for what they hold in common. So while a model trains, a split
layer's output is a `ShardedActivation`, and so is all that is computed from it, up to the next collective. A random op
on one takes a single seed from the common state, and mixes in the rank. The mark travels with the tensor, so it
holds wherever activation checkpointing or the compiler cuts the code.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from tpquant._support import patches, torch_private
from tpquant.linear import ops  # noqa: F401  (it defines those in _GATHERS)
from tpquant.parallel.styles.randomness import default_generator

_ELEMENTWISE_DRAWS: tuple[Any, ...] = (torch.rand_like, torch.randn_like, torch.bernoulli, Tensor.bernoulli)
_ELEMENTWISE_DRAWS += (Tensor.bernoulli_, Tensor.uniform_, Tensor.normal_)
# Their result takes only its dtype, device or shape from a shard.
_NEW = (Tensor.new_empty, Tensor.new_zeros, Tensor.new_ones, Tensor.new_full, Tensor.new_tensor)
_LIKE_THE_SECOND = (Tensor.to, Tensor.type_as)
_GATHERS = tuple(getattr(torch.ops.tpquant, name).default for name in ("all_reduce", "all_gather", "summed_linear"))
_BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_LOW_BITS = 2**32 - 1


class ShardedActivation(Tensor):
    """A tensor of which each rank has another part. It computes as a plain one does, but for random ops."""

    # torch writes these in Python, and the compiler cannot look such methods up through `__torch_function__`.
    def split(self, *args: Any, **kwargs: Any) -> Any:
        return _each(marked, unmarked(self).split(*args, **kwargs))

    def unflatten(self, *args: Any, **kwargs: Any) -> Any:
        return marked(unmarked(self).unflatten(*args, **kwargs))

    def norm(self, *args: Any, **kwargs: Any) -> Any:
        return marked(unmarked(self).norm(*args, **kwargs))

    @classmethod
    @patches.never_compiled_alone
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_eager = not torch.compiler.is_dynamo_compiling()
        if is_eager and _ends_the_mark(func):
            for x in torch_private.tensors_in((args, kwargs)):
                x.__class__ = Tensor if type(x) is cls else type(x)
            return func(*args, **kwargs)
        is_whole = func in _NEW or func in _GATHERS or (func in _LIKE_THE_SECOND and type(args[0]) is not cls)
        draws = _draws(func, args, kwargs)
        if is_eager and not (is_whole or draws) and all(kind is cls or kind is Tensor for kind in types):
            return super().__torch_function__(func, types, args, kwargs)
        args, kwargs = _each(unmarked, args), {name: _each(unmarked, value) for name, value in kwargs.items()}
        out = _with_rank_seed(func, args, kwargs) if draws else func(*args, **kwargs)
        return out if is_whole else _each(marked, out)


def _each(change: Callable[[Any], Any], value: Any) -> Any:
    """Maps the tensors in tuples and lists. The compiler traces this many times faster than a pytree map."""
    if type(value) is tuple or type(value) is list:
        return type(value)([_each(change, item) for item in value])
    return change(value) if isinstance(value, Tensor) else value


def marked(x: Any) -> Any:
    return x.as_subclass(ShardedActivation) if type(x) is Tensor else x


def unmarked(x: Tensor) -> Tensor:
    if type(x) is not ShardedActivation:
        return x
    with torch_private.without_subclass_functions():  # the compiler does not take `as_subclass(Tensor)`
        return x.view_as(x)


def without_marks(value: Any) -> Any:
    """Unmarks the tensors in any nesting of tuples and dicts."""
    if not any(type(x) is ShardedActivation for x in torch_private.tensors_in(value)):
        return value
    return torch_private.map_tensors(Tensor, unmarked, value)


def _ends_the_mark(func: Any) -> bool:
    """Whether `func` must get the very tensors, as plain ones.

    torch's collectives write into their arguments, and a backward pass must not run inside this class's handler.
    """
    module = getattr(func, "__module__", None) or ""
    return func in _BACKWARD or module.startswith("torch.distributed") or "c10d" in module


def _draws(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if func is F.dropout or func is torch.dropout:
        given = dict(zip(("input", "p", "training"), args)) | kwargs
        return given.get("training", given.get("train", True)) and given.get("p", 0.5) > 0
    if func is F.scaled_dot_product_attention:
        return (args[4] if len(args) > 4 else kwargs.get("dropout_p", 0)) > 0
    return func in _ELEMENTWISE_DRAWS and kwargs.get("generator") is None


def _with_rank_seed(func: Callable[..., Tensor], args: Any, kwargs: dict[str, Any]) -> Tensor:
    x = (*args, *kwargs.values())[0]
    if not torch.compiler.is_compiling() and not (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        seed, generator = int(torch.randint(2**62, (), device="cpu")), default_generator(x.device)
        common = generator.get_state()
        generator.manual_seed(seed + dist.get_rank())
        try:
            return func(*args, **kwargs)
        finally:
            generator.set_state(common)
    # A graph cannot switch generators, so there the op is spelled out over numbers that are a function of the seed.
    if func is F.dropout or func is torch.dropout:
        return _dropout(*args, **kwargs)
    if func is F.scaled_dot_product_attention:
        return _attention(*args, **kwargs)
    if func is torch.rand_like or func is torch.randn_like:
        values = _uniform(x) if func is torch.rand_like else torch.special.ndtri(_uniform(x))
        return values.to(kwargs.get("dtype") or x.dtype)
    if func is torch.bernoulli or func is Tensor.bernoulli or func is Tensor.bernoulli_:
        values = (_uniform(x) < (args[1] if len(args) > 1 else kwargs.get("p", x))).to(x.dtype)
        return x.copy_(values) if func is Tensor.bernoulli_ else values
    raise NotImplementedError(
        f"in a graph, {func.__name__} would draw the same numbers for every rank's shard; "
        "use dropout, bernoulli, rand_like or randn_like"
    )


def _uniform(like: Tensor) -> Tensor:
    """Numbers between 0 and 1, from an integer hash of each index, the rank and a common seed."""
    seeds = torch.randint(_LOW_BITS, (2,), device=like.device)
    x = torch.arange(like.numel(), device=like.device).view(like.shape)
    for key in (seeds[0], seeds[1] + dist.get_rank(), seeds[0]):
        x = (x + key) & _LOW_BITS
        x = ((x ^ (x >> 16)) * 0x45D9F3B) & _LOW_BITS
    return ((x >> 9).float() + 0.5) / 2**23


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, **unused: Any) -> Tensor:
    mask = (_uniform(input) >= p).to(input.dtype) * (1 / (1 - p) if p < 1 else 0)
    return input.mul_(mask) if inplace else input * mask


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = (query @ key.mT).float() * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    is_padding = (scores == -math.inf).all(-1, keepdim=True)  # torch gives zeros for a row that sees nothing
    weights = scores.masked_fill(is_padding, 0).softmax(-1).masked_fill(is_padding, 0)
    return _dropout(weights, dropout_p).to(value.dtype) @ value
