"""The causal convolution and the linear recurrence.

The compiler chooses the order of a sum. So nothing is specialized on a count, a stride or an address, and the same
machine code serves any number of tokens and heads.
"""

import triton
import triton.language as tl

from tpquant.kernels.functions import Action
from tpquant.kernels.reference.recurrent import EPSILON

_CONTINUE = tl.constexpr(int(Action.CONTINUE))
_RESTART = tl.constexpr(int(Action.RESTART))
_SKIP = tl.constexpr(int(Action.SKIP))
_EPSILON = tl.constexpr(EPSILON)
_SCAN = tl.constexpr(256)  # updates that are searched at a time
# An input's place is a token's index, or -n for the nth last input in the state, or at most this before a restart.
_NOWHERE = tl.constexpr(-(2**40))

_SIZES = ["tokens", "slots", "width", "channels", "heads", "group", "value_size"]
_STRIDES = [f"{name}_stride" for name in ("x", "weight", "slot", "channel", "age", "query", "key", "value")]
_UNALIGNED = ["x", "states", "query", "key", "value"]
_kernel = triton.jit(do_not_specialize=_SIZES + _STRIDES, do_not_specialize_on_alignment=_UNALIGNED)


@triton.jit
def _is_valid(slot: tl.tensor, action: tl.tensor, slots: tl.tensor) -> tl.tensor:
    return (slot >= 0) & (slot < slots) & ((action == _CONTINUE) | (action == _RESTART))


@triton.jit
def _tokens_of(updates: tl.tensor, slot: tl.tensor, tokens: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the slot's first token and the one after its last. The range is empty if it has none."""
    firsts, stops = tl.zeros((_SCAN,), tl.int64) + tokens, tl.zeros((_SCAN,), tl.int64)
    for start in range(0, tokens, _SCAN):
        indices = tl.arange(0, _SCAN).to(tl.int64) + start
        is_own = tl.load(updates + 2 * indices, mask=indices < tokens, other=-1) == slot
        is_own &= tl.load(updates + 2 * indices + 1, mask=indices < tokens, other=0) != _SKIP
        firsts = tl.where(is_own, tl.minimum(firsts, indices), firsts)
        stops = tl.where(is_own, indices + 1, stops)
    return tl.min(firsts, 0), tl.max(stops, 0)


@triton.jit
def _place_before(updates: tl.tensor, slot: tl.tensor, place: tl.tensor) -> tl.tensor:
    """Returns the place of the input that precedes this one in its sequence."""
    before = place - 1
    if place >= 0:
        while (before >= 0) & (tl.load(updates + 2 * tl.maximum(before, 0) + 1) == _SKIP):
            before -= 1
        before = tl.where(tl.load(updates + 2 * tl.maximum(before, 0)) == slot, before, -1)
        before = tl.where(tl.load(updates + 2 * place + 1) == _RESTART, _NOWHERE, before)
    return before


@_kernel
def convolve(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    states: tl.tensor,
    updates: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    weight_stride: tl.tensor,
    slot_stride: tl.tensor,
    channel_stride: tl.tensor,
    age_stride: tl.tensor,
    width: tl.tensor,
    channels: tl.tensor,
    slots: tl.tensor,
    TAPS: tl.constexpr,
    DILATION: tl.constexpr,
    PART: tl.constexpr,
) -> None:
    """Computes the outputs, and leaves the states to `remember`. The grid is (tokens, parts of the channels)."""
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * PART + tl.arange(0, PART)
    slot, action, exists = tl.load(updates + 2 * token), tl.load(updates + 2 * token + 1), columns < channels
    total = tl.zeros((PART,), tl.float32) + tl.where(action == _SKIP, 0.0, float("nan"))
    if _is_valid(slot, action, slots):
        total = tl.zeros((PART,), tl.float32)
        if bias is not None:
            total = tl.load(bias + columns, mask=exists, other=0.0).to(tl.float32)
        state, place = states + slot * slot_stride + columns * channel_stride, token
        for age in tl.static_range((TAPS - 1) * DILATION + 1):
            if age > 0:
                place = _place_before(updates, slot, place)
            if age % DILATION == 0:
                seen = tl.zeros((PART,), tl.float32)
                if place >= 0:
                    seen = tl.load(x + place * x_stride + columns, mask=exists, other=0.0).to(tl.float32)
                elif place > _NOWHERE:
                    seen = tl.load(state + (width + place) * age_stride, mask=exists, other=0.0).to(tl.float32)
                taps = weight + token * weight_stride + columns * TAPS + (TAPS - 1 - age // DILATION)
                total += seen * tl.load(taps, mask=exists, other=0.0).to(tl.float32)
    tl.store(out + token * channels + columns, total.to(out.dtype.element_ty), mask=exists)


@_kernel
def remember(
    x: tl.tensor,
    states: tl.tensor,
    updates: tl.tensor,
    x_stride: tl.tensor,
    slot_stride: tl.tensor,
    channel_stride: tl.tensor,
    age_stride: tl.tensor,
    width: tl.tensor,
    channels: tl.tensor,
    tokens: tl.tensor,
    PART: tl.constexpr,
) -> None:
    """Moves each slot's last inputs into its state. The grid is (slots, parts of the channels)."""
    slot, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * PART + tl.arange(0, PART)
    first, stop = _tokens_of(updates, slot, tokens)
    if first < stop:
        state, exists = states + slot * slot_stride + columns * channel_stride, columns < channels
        place, count = stop - 1, tl.zeros((), tl.int64)
        while (place >= 0) & (count < width):
            place = _place_before(updates, slot, place)
            count += 1
        # The old inputs that stay move down first, to make room for `count` new ones.
        for index in range(0, width - count):
            old = tl.zeros((PART,), tl.float32)
            if place > _NOWHERE:
                old = tl.load(state + (index + count) * age_stride, mask=exists, other=0.0).to(tl.float32)
            tl.store(state + index * age_stride, old.to(states.dtype.element_ty), mask=exists)
            tl.debug_barrier()
        place = stop - 1
        for age in range(0, count):
            new = tl.load(x + place * x_stride + columns, mask=exists, other=0.0)
            tl.store(state + (width - 1 - age) * age_stride, new, mask=exists)
            place = _place_before(updates, slot, place)


@_kernel
def blank(updates: tl.tensor, out: tl.tensor, width: tl.tensor, slots: tl.tensor, PART: tl.constexpr) -> None:
    """Writes the outputs that `recur` does not: zeros for a skipped token, and NaN for a bad update."""
    token = tl.program_id(0).to(tl.int64)
    action = tl.load(updates + 2 * token + 1)
    if _is_valid(tl.load(updates + 2 * token), action, slots) == 0:
        values = tl.zeros((PART,), tl.float32) + tl.where(action == _SKIP, 0.0, float("nan"))
        for start in range(0, width, PART):
            columns = start + tl.arange(0, PART)
            tl.store(out + token * width + columns, values.to(out.dtype.element_ty), mask=columns < width)


@triton.jit
def _of_length_one(x: tl.tensor) -> tl.tensor:
    return x * tl.div_rn(1.0, tl.sqrt_rn(tl.sum(x * x, 0) + _EPSILON))


@_kernel
def recur(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    log_decay: tl.tensor,
    beta: tl.tensor | None,
    states: tl.tensor,
    updates: tl.tensor,
    out: tl.tensor,
    query_stride: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    value_size: tl.tensor,
    scale: tl.tensor,
    KEY_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    DECAYS_BY_KEY: tl.constexpr,
    DECAYS_BY_VALUE: tl.constexpr,
    NORMALIZES: tl.constexpr,
    PART: tl.constexpr,
) -> None:
    """Takes some columns of a state through its tokens, in registers. The grid is (slots, heads, parts of a value)."""
    slot, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    first, stop = _tokens_of(updates, slot, tokens)
    if first < stop:
        rows, columns = tl.arange(0, ROWS), tl.program_id(2) * PART + tl.arange(0, PART)
        has_row, has_column = rows < KEY_SIZE, columns < value_size
        in_state, exists = rows[:, None] * value_size + columns[None, :], has_row[:, None] & has_column[None, :]
        places = states + (slot * heads + head) * KEY_SIZE * value_size + in_state
        state = tl.zeros((ROWS, PART), tl.float32)
        if tl.load(updates + 2 * first + 1) != _RESTART:
            state = tl.load(places, mask=exists, other=0.0)
        in_key, in_value = head // group * KEY_SIZE + rows, head * value_size + columns
        for token in range(first, stop):
            action, index = tl.load(updates + 2 * token + 1), token * heads + head
            if (tl.load(updates + 2 * token) == slot) & _is_valid(slot, action, slot + 1):
                q = tl.load(query + token * query_stride + in_key, mask=has_row, other=0.0).to(tl.float32)
                k = tl.load(key + token * key_stride + in_key, mask=has_row, other=0.0).to(tl.float32)
                v = tl.load(value + token * value_stride + in_value, mask=has_column, other=0.0).to(tl.float32)
                if DECAYS_BY_KEY and DECAYS_BY_VALUE:
                    log = tl.load(log_decay + index * KEY_SIZE * value_size + in_state, mask=exists, other=0.0)
                elif DECAYS_BY_KEY:
                    log = tl.load(log_decay + index * KEY_SIZE + rows, mask=has_row, other=0.0)[:, None]
                elif DECAYS_BY_VALUE:
                    log = tl.load(log_decay + index * value_size + columns, mask=has_column, other=0.0)[None, :]
                else:
                    log = tl.load(log_decay + index)
                if NORMALIZES:
                    q, k = _of_length_one(q), _of_length_one(k)
                state = tl.where(action == _RESTART, 0.0, state * tl.exp(log.to(tl.float32)))
                if beta is not None:
                    v = (v - tl.sum(state * k[:, None], 0)) * tl.load(beta + index).to(tl.float32)
                state += k[:, None] * v[None, :]
                result = tl.sum(state * q[:, None], 0) * scale
                tl.store(out + index * value_size + columns, result.to(out.dtype.element_ty), mask=has_column)
        tl.store(places, state, mask=exists)
