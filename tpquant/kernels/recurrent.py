"""The ops of layers that carry a state from token to token. reference/recurrent.py says what each computes."""

from typing import Any

import torch
from torch import Tensor

from tpquant.kernels.invariant import check_shape, define, module_of_backend


def _kernels_for(x: Tensor, updates: Tensor, *others: Tensor | None) -> Any:
    """Returns recurrent.py of the backend that the other invariant kernels choose."""
    check_shape("the tensor of updates", updates, len(x), 2)
    if updates.dtype != torch.int64 or updates.device != x.device:
        raise RuntimeError(f"updates must be int64 and on {x.device}; got {updates.dtype} on {updates.device}")
    return module_of_backend("recurrent", x, *others)


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor, updates: Tensor, dilation: int) -> Tensor:
    (tokens, channels), taps, width = x.shape, weight.shape[-1], states.shape[-1]
    check_shape("a convolution's weight", weight, *([tokens] if weight.ndim > 2 else []), channels, taps)
    check_shape("a convolution's bias", bias, channels)
    check_shape("a convolution's state", states, len(states), channels, max(width, (taps - 1) * dilation))
    if min(taps, dilation) < 1 or states.dtype != x.dtype:
        raise RuntimeError("a convolution needs a tap, a positive dilation, and states of its input's dtype")
    kernels = _kernels_for(x, updates, weight, bias, states)
    return kernels.convolve(x, weight.expand(tokens, channels, taps), bias, states, updates, dilation)


def _recur(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor | None,
    states: Tensor,
    updates: Tensor,
    scale: float,
    normalizes: bool,
) -> Tensor:
    (tokens, heads, value_size), (_, key_heads, key_size) = value.shape, key.shape
    if not key_heads or heads % key_heads:
        raise RuntimeError(f"{heads} heads cannot share {key_heads} key heads evenly")
    for name, operand in (("a key", key), ("a query", query)):
        check_shape(name, operand, tokens, key_heads, key_size)
    decay_sizes = (1 if size == 1 else full for size, full in zip(log_decay.shape[-2:], (key_size, value_size)))
    check_shape("a decay", log_decay, tokens, heads, *decay_sizes)
    check_shape("beta", beta, tokens, heads)
    check_shape("a recurrent state", states, len(states), heads, key_size, value_size)
    if states.dtype != torch.float32 or not states.is_contiguous():
        raise RuntimeError("recurrent states must be contiguous and float32")
    kernels = _kernels_for(value, updates, query, key, log_decay, beta, states)
    return kernels.recur(query, key, value, log_decay, beta, states, updates, scale, normalizes)


convolve = define(
    "convolve(Tensor x, Tensor weight, Tensor? bias, Tensor(a!) states, Tensor updates, int dilation) -> Tensor",
    _convolve,
    lambda x, *others: x.new_empty(x.shape),
)
recur = define(
    "recur(Tensor query, Tensor key, Tensor value, Tensor log_decay, Tensor? beta, Tensor(a!) states, Tensor updates, "
    "float scale, bool normalizes) -> Tensor",
    _recur,
    lambda query, key, value, *others: value.new_empty(value.shape),
)
