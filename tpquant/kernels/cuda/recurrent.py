"""The kernels of reference/recurrent.py, on an NVIDIA GPU. Importing this needs Triton.

Nothing here waits for the device, so a bad slot or action cannot raise. Its token gets NaN instead.
"""

from torch import Tensor

from tpquant.kernels.cuda import triton_recurrent
from tpquant.kernels.cuda.choice import next_power_of_2
from tpquant.kernels.cuda.launch import launch, packed, tiles_in

_CHANNELS = 256
_STATE_PER_WARP = 1024  # more would spill registers


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor, updates: Tensor, dilation: int) -> Tensor:
    (tokens, channels, taps), (slots, _, width), out = weight.shape, states.shape, x.new_empty(x.shape)
    if not out.numel():
        return out
    x, updates, parts = _with_dense_tokens(x), packed(updates), tiles_in(channels, _CHANNELS)
    weight, weight_stride = (packed(weight), channels * taps) if weight.stride(0) else (packed(weight[0]), 0)
    tensors = x, weight, None if bias is None else packed(bias), states, updates, out
    sizes = *states.stride(), width, channels
    arguments = *tensors, x.stride(0), weight_stride, *sizes, slots
    launch(triton_recurrent.convolve, (tokens, parts, 1), arguments, 2, TAPS=taps, DILATION=dilation, PART=_CHANNELS)
    arguments = x, states, updates, x.stride(0), *sizes, tokens
    launch(triton_recurrent.remember, (slots, parts, 1), arguments, 2, PART=_CHANNELS)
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
    (slots, heads, key_size, value_size), tokens, out = states.shape, len(value), value.new_empty(value.shape)
    if not out.numel():
        return out
    updates, operands = packed(updates), [_with_dense_tokens(x) for x in (query, key, value)]
    launch(triton_recurrent.blank, (tokens, 1, 1), (updates, out, heads * value_size, slots), 1, PART=_CHANNELS)
    rows = next_power_of_2(key_size)
    part = min(max(_STATE_PER_WARP // rows, 8), 64)
    tensors = *operands, packed(log_decay), None if beta is None else packed(beta), states, updates, out
    sizes = *(x.stride(0) for x in operands), tokens, heads, heads // key.shape[1], value_size
    launch(
        triton_recurrent.recur,
        (slots, heads, tiles_in(value_size, part)),
        (*tensors, *sizes, float(scale)),
        min(max(rows * part // _STATE_PER_WARP, 1), 16),
        KEY_SIZE=key_size,
        ROWS=rows,
        DECAYS_BY_KEY=log_decay.shape[2] > 1,
        DECAYS_BY_VALUE=log_decay.shape[3] > 1,
        NORMALIZES=normalizes,
        PART=part,
    )
    return out


def _with_dense_tokens(x: Tensor) -> Tensor:
    """Returns the tensor with each token contiguous. A slice of a wider projection is so already."""
    return x if x[0].is_contiguous() else x.contiguous()
