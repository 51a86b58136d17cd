"""The recurrent kernels over rows of tokens, with gradients. kernels/reference/recurrent.py says what they compute.

Operands are `[batch, tokens, ...]`. Each function takes the rows' first states, and returns the output and their last
states. The values come from the kernels, and the gradients from formulas that take many tokens at a time.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tpquant._support import torch_private
from tpquant.comm.collectives import needs_grad
from tpquant.invariant.functions import differentiable
from tpquant.kernels import recurrent as kernels
from tpquant.kernels.functions import Action
from tpquant.kernels.reference.recurrent import EPSILON

Results = tuple[Tensor, Tensor]
_CHUNK = 64
_CHUNK_FOR_KEY_DECAYS = 16  # each pair of a chunk's tokens then takes a key's size in memory
_SMALLEST_LOG = -60.0  # a smaller decay counts as 0, which keeps slow subnormals out of the matmuls


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor, actions: Tensor | None, dilation: int = 1
) -> Results:
    """The causal convolution. `weight` is `[channels, taps]`, or `[batch, tokens, channels, taps]`."""
    return _differentiable(_convolve, _plain_convolve, x, states, x, weight, bias, states, actions, dilation)


def recur(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor | None,
    states: Tensor,
    actions: Tensor | None,
    scale: float,
    normalizes: bool,
) -> Results:
    """The linear recurrence."""
    operands = query, key, value, log_decay, beta, states, actions, scale, normalizes
    return _differentiable(_recur, _plain_recur, value, states, *operands)


def end_to_end(*operands: Tensor | None) -> list[Any]:
    """Returns the operands with their rows laid end to end, as the kernels take them."""
    return [None if x is None else x.flatten(0, 1) for x in operands]


def _differentiable(
    kernel: Callable[..., Results], plain: Callable[..., Results], like_out: Tensor, like_states: Tensor, *operands: Any
) -> Results:
    if not any(isinstance(x, Tensor) and needs_grad(x) for x in operands):
        return kernel(*operands)
    joined = differentiable(functools.partial(_joined, kernel), functools.partial(_joined, plain), *operands)
    out, states = joined.split([like_out.numel(), like_states.numel()])
    return out.view(like_out.shape).to(like_out.dtype), states.view(like_states.shape).to(like_states.dtype)


def _joined(function: Callable[..., Results], *operands: Any) -> Tensor:
    """Returns both of the function's results as one tensor, which is what `differentiable` takes."""
    # The compiler would otherwise trace the formulas in the invariant mode.
    with torch.autocast(operands[0].device.type, enabled=False), torch_private.without_torch_functions():
        return torch.cat([_wide(x).flatten() for x in function(*operands)])


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _updates(x: Tensor, actions: Tensor | None) -> Tensor:
    slots = torch.arange(len(x), device=x.device)[:, None].expand(x.shape[:2])
    actions = torch.full_like(slots, int(Action.CONTINUE)) if actions is None else actions
    return torch.stack([slots, actions], -1).flatten(0, 1)


def _convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor, actions: Tensor | None, dilation: int
) -> Results:
    states, weight = states.clone(), weight.flatten(0, 1) if weight.ndim > 2 else weight
    return kernels.convolve(x.flatten(0, 1), weight, bias, states, _updates(x, actions), dilation).view(x.shape), states


def _recur(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor | None,
    states: Tensor,
    actions: Tensor | None,
    *options: Any,
) -> Results:
    states = states.clone(memory_format=torch.contiguous_format)
    out = kernels.recur(*end_to_end(query, key, value, log_decay, beta), states, _updates(value, actions), *options)
    return out.view(value.shape), states


def _plain_convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor, actions: Tensor | None, dilation: int
) -> Results:
    (batch, tokens, _), width, taps = x.shape, states.shape[-1], weight.shape[-1]
    history, ages = _wide(torch.cat([states.mT, x], 1)), [(taps - 1 - tap) * dilation for tap in range(taps)]
    if actions is None:
        inputs, last = [history[:, width - age : width - age + tokens] for age in ages], history[:, tokens:]
    else:
        padded = F.pad(actions, (width, 0), value=int(Action.CONTINUE))
        is_real, sequences = padded != int(Action.SKIP), (padded == int(Action.RESTART)).cumsum(1)
        order = is_real.to(torch.uint8).argsort(dim=1, stable=True)  # with padding first, the rest has no gaps
        places, row_starts = order.argsort(1)[:, width:], torch.arange(batch, device=x.device) * (width + tokens)

        def inputs_at(places: Tensor, sequence: Tensor) -> Tensor:
            sources = order.gather(1, places.clamp(min=0))
            found = history.flatten(0, 1).index_select(0, (sources + row_starts[:, None]).flatten())
            return found.unflatten(0, sources.shape).where((sequences.gather(1, sources) == sequence)[..., None], 0)

        own = sequences.where(is_real, -1)[:, width:]
        inputs = [inputs_at(places - age, own) for age in ages]
        last = inputs_at(torch.arange(tokens, tokens + width, device=x.device).expand(batch, -1), sequences[:, -1:])
    out = functools.reduce(torch.add, (tap * seen for tap, seen in zip(weight.unbind(-1), inputs)))
    return _without_padding(out if bias is None else out + bias, actions), last.mT


def _without_padding(x: Tensor, actions: Tensor | None) -> Tensor:
    return x if actions is None else x.where((actions != int(Action.SKIP)).view(*x.shape[:2], *[1] * (x.ndim - 2)), 0)


def _plain_recur(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor | None,
    states: Tensor,
    actions: Tensor | None,
    scale: float,
    normalizes: bool,
) -> Results:
    # A token of zeros leaves the state as it is.
    query, key, value, log_decay = (_without_padding(_wide(x), actions) for x in (query, key, value, log_decay))
    beta = None if beta is None else _without_padding(_wide(beta), actions)[..., None]
    if normalizes:
        query, key = (x * (x.square().sum(-1, keepdim=True) + EPSILON).rsqrt() for x in (query, key))
    query, key = (x.repeat_interleave(value.shape[2] // x.shape[2], 2) for x in (query * scale, key))
    restarts = value.new_zeros(value.shape[:2], dtype=torch.bool) if actions is None else actions == int(Action.RESTART)
    formula = _by_chunks if log_decay.shape[-1] == 1 else _by_tokens
    return formula(query, key, value, log_decay, beta, states.to(value.dtype), restarts)


def _by_tokens(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor | None, state: Tensor, restarts: Tensor
) -> Results:
    """The recurrence as it is defined, for a decay of each element, which has no form in matmuls."""
    outs, decays = [], log_decay.exp().masked_fill(restarts[..., None, None, None], 0)
    for token, (q, k, v, decay) in enumerate(zip(*(x.unbind(1) for x in (query, key, value, decays)))):
        state = state * decay
        if beta is not None:
            v = beta[:, token] * (v - (k[..., None, :] @ state)[..., 0, :])
        state = state + k[..., None] * v[..., None, :]
        outs.append((q[..., None, :] @ state)[..., 0, :])
    return torch.stack(outs, 1), state


def _by_chunks(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor | None, state: Tensor, restarts: Tensor
) -> Results:
    """The recurrence as attention within each chunk of tokens, and one update of the state for the whole chunk."""
    tokens, decays_by_key = value.shape[1], log_decay.shape[-2] > 1
    size = _CHUNK_FOR_KEY_DECAYS if decays_by_key else _CHUNK

    def chunked(x: Tensor) -> Tensor:  # to [chunks, batch, heads, size, features]
        return F.pad(x, (0, 0, 0, 0, 0, -tokens % size)).unflatten(1, (-1, size)).permute(1, 0, 3, 2, 4).contiguous()

    query, key, value = chunked(query), chunked(key), chunked(value)
    # The clamp keeps the differences of these sums precise.
    logs = chunked(log_decay[..., 0]).clamp(min=2 * _SMALLEST_LOG).cumsum(-2)
    sequences = chunked(restarts[..., None, None].long()).cumsum(-2)
    from_start = _decay(logs, sequences == 0)
    to_end = _decay(logs[..., -1:, :] - logs, sequences == sequences[..., -1:, :])
    between = _decay(logs[..., None, :] - logs[..., None, :, :], (sequences == sequences.mT).tril()[..., None])
    if decays_by_key:
        seen_keys = between * key[..., None, :, :]

    def scores(x: Tensor) -> Tensor:
        return (seen_keys @ x[..., None])[..., 0] if decays_by_key else (x @ key.mT) * between[..., 0]

    recalls: Any = [None] * len(value)
    if beta is not None:
        # What a token writes depends on what those before it wrote, which is a triangular system.
        beta = chunked(beta)
        identity = torch.eye(size, dtype=value.dtype, device=value.device)
        inverse = torch.linalg.solve_triangular(scores(key) * beta, identity, upper=False, unitriangular=True) * beta.mT
        value, recalls = inverse @ value, (inverse @ (key * from_start)).unbind()
    outs, steps = [], (query * from_start, scores(query), (key * to_end).mT, value, from_start[..., -1, :, None])
    for recall, reads, attention, writes, written, kept in zip(recalls, *(x.unbind() for x in steps)):
        if recall is not None:
            written = written - recall @ state
        outs.append(reads @ state + attention @ written)
        state = state * kept + writes @ written
    return torch.cat(outs, -2).transpose(1, 2)[:, :tokens], state


def _decay(log_decay: Tensor, reaches: Tensor) -> Tensor:
    return log_decay.masked_fill(~reaches | (log_decay < _SMALLEST_LOG), -math.inf).exp()
