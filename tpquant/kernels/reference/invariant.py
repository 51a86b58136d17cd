"""The kernels between the linear layers, whose result for a token depends on nothing around it.

Torch's own sums change their order with the shape, so these add integers. Its float32 functions can round another way
in a loop's tail, so these work in float64 and round once. Where one says float32, a float64 input stays float64.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from tpquant.kernels.functions import Function, at_least_float32

_DIGIT = 2.0**20  # float64 adds billions of such integers exactly
_MOST_SUMS = 1 << 22  # that a matmul keeps in float64
# Written with the functions that torch computes in one way for every element, which its activations are not.
_FUNCTIONS: dict[int, Callable[[Tensor], Tensor]] = {
    Function.SILU: lambda x: x / (1 + (-x).exp()),
    Function.GELU_TANH: lambda x: x / (1 + (-math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)).exp()),
    Function.GELU: lambda x: x / 2 * (-math.sqrt(0.5) * x).erfc(),
    Function.COS: torch.cos,
    Function.SIN: torch.sin,
    Function.EXP: torch.exp,
    Function.LOG: torch.log,
    Function.SIGMOID: lambda x: 1 / (1 + (-x).exp()),
    Function.TANH: torch.tanh,
    Function.SOFTPLUS: lambda x: torch.where(x > 20, x, x.exp().log1p()),
    Function.SQRT: torch.sqrt,
}


def row_sum(x: Tensor, divisor: int) -> Tensor:
    """Returns the sum of the last dim, which is kept, over `divisor`. Neither order nor zeros change a bit.

    Every backend gives these bits.
    """
    return _rounded(sum_in_any_order(x.double(), x.dtype) / divisor, x.dtype)


def matmul(a: Tensor, b: Tensor, is_layer: bool) -> Tensor:
    """Returns `a @ b` for stacks of matrices. Each output adds its terms in order, so zeros change no bit.

    The other backends add by float32 FMAs. `is_layer` says that the sum is over features, which are never padded. A
    backend may then add in another order, if that depends on their number alone.
    """
    out = a.new_empty(*a.shape[:2], b.shape[2])
    rows = max(_MOST_SUMS // max(len(b) * b.shape[2], 1), 1)
    for block, place in zip(a.split(rows, 1), out.split(rows, 1)):
        sums = torch.zeros_like(place, dtype=torch.float64)
        for column, row in zip(block.double()[..., None].unbind(2), b[:, None].unbind(2)):
            sums += column * row
        place.copy_(sums)
    return out


def normalize(
    x: Tensor, gain: Tensor | None, bias: Tensor | None, eps: float, centers: bool, adds_one: bool, rounds_early: bool
) -> Tensor:
    """An RMS norm over the last dim, or with `centers` a layer norm. Every backend takes these float32 steps.

    `adds_one` multiplies by `1 + gain`. `rounds_early` rounds to the input's dtype before the gain too, as Llama does.
    """
    wide, width = at_least_float32(x.dtype), x.shape[-1]
    values = x.to(wide)
    if centers:
        values = values - row_sum(values, width)
    values = values * elementwise(row_sum(values * values, width) + eps, None, Function.RSQRT, 0.0)
    if rounds_early:
        values = values.to(x.dtype).to(wide)
    if gain is not None:
        values = values * (1 + gain.to(wide) if adds_one else gain.to(wide))
    return (values if bias is None else values + bias.to(wide)).to(x.dtype)


def elementwise(x: Tensor, factor: Tensor | None, function: int, cap: float) -> Tensor:
    """`function(x) * factor`, rounded to the input's dtype before the product as well as after it.

    `RSQRT` is one over the float32 `SQRT`.
    """
    doubles, wide = x.double(), at_least_float32(x.dtype)
    if function == Function.RSQRT:
        values = 1 / doubles.sqrt().to(wide)
    else:
        values = soft_cap(doubles, cap) if function == Function.SOFT_CAP else _FUNCTIONS[function](doubles)
    values = _rounded(values, x.dtype)
    return values if factor is None else (values.to(wide) * factor.to(wide)).to(x.dtype)


def plain_function(x: Tensor, function: int, cap: float) -> Tensor:
    if function == Function.SILU:
        return F.silu(x)
    if function == Function.SOFT_CAP:
        return (x / cap).tanh() * cap
    if function in (Function.COS, Function.SIN):
        return x.cos() if function == Function.COS else x.sin()
    return F.gelu(x, approximate="tanh" if function == Function.GELU_TANH else "none")


def softmax(x: Tensor, temperature: float, takes_log: bool) -> Tensor:
    """Returns the softmax of `x / temperature` over the last dim, or its logarithm, as float32.

    Masked logits change no bit of the others, wherever they are.
    """
    doubles = x.double()
    shifted = (doubles - doubles.amax(-1, keepdim=True)) / temperature
    total = sum_in_any_order(shares := shifted.exp(), x.dtype)
    return (shifted - total.log() if takes_log else shares / total).to(at_least_float32(x.dtype))


def soft_cap(x: Tensor, cap: float) -> Tensor:
    return (x / cap).tanh() * cap


def _rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(at_least_float32(dtype)).to(dtype)


def sum_in_any_order(terms: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Sums the last dim of doubles, which is kept, to the same bits in any order.

    Terms are rounded to 2^-40 of the largest one's power of two, or to 2^-80 if the result's `dtype` is float64.
    """
    if not terms.shape[-1]:
        return terms.sum(-1, keepdim=True)
    peak = terms.abs().amax(-1, keepdim=True)
    power = (peak.view(torch.int64) & 0x7FF << 52).view(torch.float64).clamp(min=2.0**-1022)
    rest, sums = terms / power, []
    for _ in range(4 if dtype == torch.float64 else 2):
        digits = rest.mul_(_DIGIT).round()
        rest -= digits
        sums.append(digits.sum(-1, keepdim=True))
    total = torch.zeros_like(peak)
    for digit_sum in reversed(sums):
        total = (total + digit_sum) / _DIGIT
    # Infinities and NaN decide alone. Scaled down, the other terms cannot overflow.
    return torch.where(peak.isfinite(), total * power, (terms * 2.0**-64).sum(-1, keepdim=True))
