"""The kernels of reference/recurrent.py, on the compiled library. They take any strides, so a replay copies nothing."""

from typing import Any

import torch
from torch import Tensor

from tpquant.kernels.cpu import abi, native
from tpquant.kernels.reference.recurrent import BAD_UPDATE


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor, updates: Tensor, dilation: int) -> Tensor:
    out = x.new_empty(x.shape)
    call = abi.ConvolutionCall(*map(_view, (x, weight, bias, states, out)), dilation=dilation)
    call.tokens, call.channels, call.taps = weight.shape
    call.slots, _, call.width = states.shape
    _run("tpq_convolve", call, updates)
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
    out = value.new_empty(value.shape)
    call = abi.RecurrenceCall(*map(_view, (query, key, value, log_decay, beta, out)), states.data_ptr())
    call.tokens, call.key_heads, _ = key.shape
    call.slots, call.heads, call.key_size, call.value_size = states.shape
    call.scale, call.normalizes = scale, normalizes
    _run("tpq_recur", call, updates)
    return out


def _view(x: Tensor | None) -> Any:
    """Returns the `View` of a tensor. A dim of size 1 gets stride 0, and so broadcasts."""
    if x is None:
        return abi.View()
    strides = tuple(0 if size == 1 else stride for size, stride in zip(x.shape, x.stride()))
    return abi.View(x.data_ptr(), abi.DTYPE_IDS[x.dtype], strides)


def _run(kernel: str, call: Any, updates: Tensor) -> None:
    updates = updates.contiguous()
    call.updates, call.threads = updates.data_ptr(), torch.get_num_threads()
    try:
        native.call(kernel, call)
    except IndexError:
        raise IndexError(BAD_UPDATE) from None
