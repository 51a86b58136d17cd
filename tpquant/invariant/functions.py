"""Kernels that stand for a whole torch function, each with that function's gradient."""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from tpquant._support import op_mode
from tpquant._support.checks import require
from tpquant._support.gradients import with_gradient_of
from tpquant.comm.collectives import needs_grad
from tpquant.kernels import invariant as kernels

_FLOAT32 = torch.finfo(torch.float32)
_OUTSIDE_VOCABULARY = (
    "a token id is out of bounds for the last dim of the logits, which must be the whole vocabulary. For labels that "
    "mark ignored tokens with -100, pass labels.clamp(min=0), and mask the result with labels != -100"
)


def logprobs(logits: Tensor, tokens: Tensor, temperature: float = 1.0) -> Tensor:
    """Returns the log-probability of each token, as float32, computed as a `Generator` does. It is differentiable.

    Args:
        logits: `[..., vocabulary]`. A model's logits at one position are for the token at the next.
        tokens: `[...]`, the id to score under each row of logits.
        temperature: Divides the logits. 0, which is greedy decoding, counts as 1.
    """
    check_temperature(temperature)
    if not isinstance(logits, Tensor) or not logits.is_floating_point() or not logits.ndim:
        raise TypeError("logits must be a float tensor whose last dim is the vocabulary")
    tokens = torch.as_tensor(tokens, device=logits.device)
    if tokens.is_floating_point() or tokens.dtype == torch.bool:
        raise TypeError(f"tokens must be integer ids; got {tokens.dtype}")
    if tokens.shape != logits.shape[:-1]:
        raise ValueError(
            f"logits of shape {list(logits.shape)} need tokens of shape {list(logits.shape[:-1])}; got "
            f"{list(tokens.shape)}. To score a sequence, pass logits[:, :-1] and tokens[:, 1:]"
        )
    ids = tokens.long().unsqueeze(-1)
    require(((ids >= 0) & (ids < logits.shape[-1])).all(), _OUTSIDE_VOCABULARY)
    return differentiable(_chosen, _plain_chosen, logits, ids, float(temperature or 1))


def check_temperature(temperature: float) -> None:
    if not isinstance(temperature, numbers.Real):
        raise TypeError(f"temperature must be a number; got {temperature!r}")
    if math.isnan(temperature) or not (temperature == 0 or _FLOAT32.tiny <= temperature <= _FLOAT32.max):
        raise ValueError(f"temperature must be 0, for greedy decoding, or positive and finite; got {temperature}")


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Computes torch's function of this name."""
    options: Any = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
    plain: Any = functools.partial(F.scaled_dot_product_attention, **options)
    if dropout_p:
        return plain(query, key, value, attn_mask)
    kernel = functools.partial(_attend, is_causal, query.shape[-1] ** -0.5 if scale is None else scale, enable_gqa)
    return differentiable(kernel, plain, query, key, value, attn_mask)


def _attend(
    is_causal: bool, scale: float, is_grouped: bool, query: Tensor, key: Tensor, value: Tensor, mask: Any
) -> Tensor:
    if torch.is_autocast_enabled(query.device.type) and query.dtype != torch.float64:
        query, key, value = (x.to(torch.get_autocast_dtype(query.device.type)) for x in (query, key, value))
    # The kernel takes one dim for the batch, and then the heads.
    shared = 3 if is_grouped else 2
    outer = torch.broadcast_shapes(*(x.shape[:-shared] for x in (query, key, value)))
    query, key, value = (x.expand(*outer, *x.shape[-shared:]) for x in (query, key, value))
    shape = [*query.shape[:-1], value.shape[-1]]
    if mask is not None:
        mask = _four_dims(mask.expand(*query.shape[:-1], key.shape[-2]))
    return kernels.attend_dense(*map(_four_dims, (query, key, value)), mask, None, scale, 0.0, is_causal).view(shape)


def _four_dims(x: Tensor) -> Tensor:
    return x.flatten(0, -4) if x.ndim >= 4 else x[(None,) * (4 - x.ndim)]


@op_mode.outside
def differentiable(kernel: Callable[..., Tensor], plain: Callable[..., Tensor], *operands: Any) -> Tensor:
    """Returns `kernel(*operands)`. If a gradient is wanted, `plain` runs too and provides it."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    if any(isinstance(x, DTensor) for x in tensors):
        raise TypeError(
            "invariant attention, recurrences and logprobs take plain tensors, not DTensors; keep use_local_output on"
        )
    if not any(needs_grad(x) for x in tensors):
        return kernel(*operands)
    value = kernel(*(x.detach() if isinstance(x, Tensor) else x for x in operands))
    return with_gradient_of(plain(*operands).to(value.dtype), value)


def _chosen(logits: Tensor, ids: Tensor, temperature: float) -> Tensor:
    return kernels.softmax(logits, temperature, True).gather(-1, ids).squeeze(-1).float()


def _plain_chosen(logits: Tensor, ids: Tensor, temperature: float) -> Tensor:
    return (logits.float() / temperature).log_softmax(-1).gather(-1, ids).squeeze(-1)
