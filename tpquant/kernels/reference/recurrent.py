"""The kernels of layers that carry a state from token to token. Each serves prefill, decode and a trainer's forward.

Tokens lie end to end. A row of `updates` is a token's slot in `states` and its `Action`, and the tokens of one slot are
consecutive. States change in place. A restart never reads the old state. A skipped token gives zeros and changes
nothing, whatever its slot. The bits for a token do not depend on how its sequence is cut into calls.
"""

from collections.abc import Iterator

from torch import Tensor

from tpquant.kernels.functions import Action
from tpquant.kernels.reference.invariant import sum_in_any_order

EPSILON = 1e-6  # under the root of a query's or a key's length
BAD_UPDATE = "each token needs a known action and a slot among the states, and the tokens of a slot must be consecutive"


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor, updates: Tensor, dilation: int) -> Tensor:
    """Returns the causal depthwise convolution of `x`, which is `[tokens, channels]`.

    `weight` is `[tokens, channels, taps]`, and the last tap is for the token itself. `states` is
    `[slots, channels, width]`: the last inputs, oldest first, and at least as many as the taps reach back.
    """
    out, reach = x.new_zeros(x.shape), (weight.shape[-1] - 1) * dilation
    for token, state in _steps(states, updates):
        window = x.new_empty(x.shape[1], state.shape[1] + 1)
        window[:, :-1], window[:, -1] = state, x[token]
        total = sum_in_any_order(window[:, -reach - 1 :: dilation].double() * weight[token].double())[:, 0]
        out[token] = total if bias is None else total + bias.double()
        state.copy_(window[:, 1:])
    return out


def recur(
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
    """Returns the output of a linear recurrence: the gated delta rule, or without `beta` Mamba's scan.

    For each token and head, with a float32 state S of `[key size, value size]`:

        S *= exp(log_decay);  value = beta * (value - S.T @ key);  S += outer(key, value);  out = S.T @ (query * scale)

    `query` and `key` are `[tokens, key heads, key size]`, and `normalizes` first scales them to length 1. `value` is
    `[tokens, heads, value size]`, `beta` `[tokens, heads]`, and `log_decay` broadcasts over the last two dims of S.
    """
    out = value.new_zeros(value.shape)
    queries, keys = (x.double().repeat_interleave(value.shape[1] // key.shape[1], 1) for x in (query, key))
    if normalizes:
        queries, keys = (x / (sum_in_any_order(x * x) + EPSILON).sqrt() for x in (queries, keys))
    for token, state in _steps(states, updates):
        decayed, written = state.double() * log_decay[token].double().exp().float(), value[token].double()
        if beta is not None:
            written = beta[token, :, None] * (written - sum_in_any_order(decayed.mT * keys[token, :, None])[..., 0])
        state.copy_(decayed + keys[token, :, :, None] * written[:, None])
        out[token] = sum_in_any_order(state.mT * queries[token, :, None])[..., 0] * scale
    return out


def _steps(states: Tensor, updates: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Yields each token that is not skipped, with its state, which is zeroed if the token restarts it."""
    steps = [(token, slot, action) for token, (slot, action) in enumerate(updates.tolist()) if action != Action.SKIP]
    runs = [slot for index, (_, slot, _) in enumerate(steps) if not index or slot != steps[index - 1][1]]
    are_known = all(
        0 <= slot < len(states) and action in (Action.CONTINUE, Action.RESTART) for _, slot, action in steps
    )
    if not are_known or len(set(runs)) < len(runs):
        raise IndexError(BAD_UPDATE)
    for token, slot, action in steps:
        yield token, states[slot].zero_() if action == Action.RESTART else states[slot]
