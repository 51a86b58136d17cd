"""The invariant kernels, each with the gradient of the torch function that it stands for."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from tpquant._support.checks import require
from tpquant._support.gradients import with_gradient_of
from tpquant.comm.collectives import needs_grad
from tpquant.kernels import invariant as kernels
from tpquant.kernels.functions import Function
from tpquant.kernels.reference.invariant import plain_function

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


def normalize(
    x: Tensor, gain: Tensor | None, bias: Tensor | None, eps: float, centers: bool = False, adds_one: bool = False
) -> Tensor:
    return differentiable(kernels.normalize, _plain_normalize, x, gain, bias, eps, centers, adds_one)


def elementwise(x: Tensor, function: Function, factor: Tensor | None = None, cap: float = 0.0) -> Tensor:
    return differentiable(kernels.elementwise, _plain_elementwise, x, factor, int(function), cap)


def softmax(x: Tensor) -> Tensor:
    return differentiable(kernels.softmax, lambda x, *options: x.float().softmax(-1), x, 1.0, False)


def ordered_matmul(x: Tensor, weight: Tensor) -> Tensor:
    return differentiable(kernels.ordered_matmul, lambda x, weight: F.linear(x, weight.to(x.dtype)), x, weight)


def differentiable(kernel: Callable[..., Tensor], plain: Callable[..., Tensor], *operands: Any) -> Tensor:
    """Returns `kernel(*operands)`. If a gradient is wanted, `plain` runs too and provides it."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    if any(isinstance(x, DTensor) for x in tensors):
        raise TypeError("invariant modules and logprobs take plain tensors, not DTensors; keep use_local_output on")
    if not any(needs_grad(x) for x in tensors):
        return kernel(*operands)
    value = kernel(*(x.detach() if isinstance(x, Tensor) else x for x in operands))
    return with_gradient_of(plain(*operands).to(value.dtype), value)


def _chosen(logits: Tensor, ids: Tensor, temperature: float) -> Tensor:
    return kernels.softmax(logits, temperature, True).gather(-1, ids).squeeze(-1)


def _plain_chosen(logits: Tensor, ids: Tensor, temperature: float) -> Tensor:
    return (logits.float() / temperature).log_softmax(-1).gather(-1, ids).squeeze(-1)


def _plain_normalize(
    x: Tensor, gain: Tensor | None, bias: Tensor | None, eps: float, centers: bool, adds_one: bool
) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    out = (F.layer_norm if centers else F.rms_norm)(wide, x.shape[-1:], eps=eps)
    if gain is not None:
        out = out * (gain.to(out.dtype) + int(adds_one))
    return out if bias is None else out + bias


def _plain_elementwise(x: Tensor, factor: Tensor | None, function: int, cap: float) -> Tensor:
    values = plain_function(x, function, cap)
    return values if factor is None else values * factor
