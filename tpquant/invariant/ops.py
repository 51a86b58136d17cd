"""What runs in place of aten's ops. Each function takes its op's arguments, and lies below autograd.

A sum has no order, and a matmul adds its terms one after another. So in both, zeros change no bit wherever they are,
and padding or masked keys drop out.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tpquant._support import torch_private
from tpquant.kernels import invariant as kernels
from tpquant.kernels.functions import Function

aten = torch.ops.aten
Dims = Sequence[int] | None


class NotInvariant(NotImplementedError):
    """An op has no invariant version. The argument, if any, says why."""


def in_float64(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs an op in float64 and rounds once, which hides the last bits in which its code paths differ."""
    floats = [x for x in torch_private.tensors_in((args, kwargs)) if has_fractions(x)]
    dtypes = [x.dtype for x in floats if x.ndim] or [x.dtype for x in floats]  # as torch promotes them
    dtype = kwargs.pop("dtype", None) or functools.reduce(torch.promote_types, dtypes)
    real = dtype.to_real() if dtype.is_complex else dtype

    def cast(to: torch.dtype, x: Tensor) -> Tensor:
        return x.to(torch.promote_types(to, torch.complex64) if x.is_complex() else to) if has_fractions(x) else x

    args, kwargs = torch_private.map_tensors(Tensor, functools.partial(cast, torch.float64), (args, kwargs))
    return torch_private.map_tensors(Tensor, functools.partial(cast, real), op(*args, **kwargs))


def has_fractions(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def _float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


# Functions of each element.


def _function(function: Function, x: Tensor) -> Tensor:
    if x.is_contiguous():
        return kernels.elementwise(x, None, int(function), 0.0)
    # torch keeps the order of the dims in memory, which a later `view` may rely on.
    order = torch.empty_like(x).dim_order()
    out = kernels.elementwise(x.permute(order), None, int(function), 0.0)
    return out.permute([order.index(dim) for dim in range(x.ndim)])


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    return _function(Function.GELU_TANH if approximate == "tanh" else Function.GELU, x)


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    if (beta, threshold) == (1, 20):
        return _function(Function.SOFTPLUS, x)
    return in_float64(aten.softplus, x, beta, threshold)


def _pow(x: Any, exponent: Any) -> Tensor:
    if isinstance(exponent, int | float) and exponent in (2, 3):
        return x * x if exponent == 2 else (_float32(x) * x * x).to(x.dtype)
    if isinstance(exponent, float) and abs(exponent) == 0.5:
        return _function(Function.SQRT if exponent > 0 else Function.RSQRT, x)
    return in_float64(aten.pow, x, exponent)


# Sums.


def _dims(x: Tensor, dim: Dims) -> list[int]:
    return sorted(each % x.ndim for each in dim) if dim and x.ndim else list(range(x.ndim))


def _summed(x: Tensor, dim: Dims, keepdim: bool, divisor: Any) -> Tensor:
    dims = _dims(x, dim)
    kept = [each for each in range(x.ndim) if each not in dims]
    shape = [x.shape[each] for each in kept]
    rows = x if dims == [x.ndim - 1] else x.permute(*kept, *dims).reshape(*shape, _count(x, dim)) if dims else x[None]
    sums = kernels.row_sum(rows, divisor)
    return sums.view([1 if each in dims else size for each, size in enumerate(x.shape)] if keepdim else shape)


def _count(x: Tensor, dim: Dims) -> int:
    return math.prod(x.shape[each] for each in _dims(x, dim))


def _sum(x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    x = x.to(dtype or x.dtype)
    return _summed(x, dim, keepdim, 1) if x.is_floating_point() else aten.sum(x, dim, keepdim, dtype=dtype)


def _mean(x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    return _summed(x.to(dtype or x.dtype), dim, keepdim, _count(x, dim))


def _var_mean(x: Tensor, dim: Dims = None, correction: Any = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    mean = _mean(_float32(x), dim, True)
    centered = x - mean
    variance = _sum(centered * centered, dim, keepdim) / max(
        _count(x, dim) - (1 if correction is None else correction), 0
    )
    return variance.to(x.dtype), mean.view(variance.shape).to(x.dtype)


def _std_mean(x: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    variance, mean = _var_mean(_float32(x), *args, **kwargs)
    return _function(Function.SQRT, variance).to(x.dtype), mean.to(x.dtype)


def _vector_norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    if ord == 0 or math.isinf(ord):
        return aten.linalg_vector_norm(x, ord, dim, keepdim, dtype=dtype)
    dtype = dtype or x.dtype
    powers = _sum(_pow(_float32(x.to(dtype)).abs(), ord), dim, keepdim)
    return _pow(powers, 1 / ord).to(dtype)


def _logsumexp(x: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    peak = _float32(x).amax(_dims(x, dim), True).nan_to_num(0, 0, 0)
    logs = _function(Function.LOG, _sum(_function(Function.EXP, x - peak), dim, keepdim))
    return (logs + peak.view(logs.shape)).to(x.dtype)


def _softmax(takes_log: bool, x: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    rows = kernels.softmax(torch.atleast_1d(x).transpose(dim, -1), 1.0, takes_log)
    return rows.transpose(dim, -1).to(torch.float32 if half_to_float else x.dtype).contiguous().view(x.shape)


def _safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    return _softmax(False, x.to(dtype or x.dtype), dim).masked_fill(x.isneginf().all(dim, True), 0)


# Norms. What they return beside their output is for the backward pass, and comes from torch.


def _normalized(x: Tensor, shape: Sequence[int], gain: Any, bias: Any, eps: float, centers: bool) -> Tensor:
    gain, bias = (None if operand is None else operand.flatten() for operand in (gain, bias))
    return kernels.normalize(x.flatten(-len(shape)), gain, bias, eps, centers, False, False).view(x.shape)


def _layer_norm(x: Tensor, shape: Sequence[int], gain: Any, bias: Any, eps: float) -> tuple[Tensor, ...]:
    return _normalized(x, shape, gain, bias, eps, True), *aten.native_layer_norm(x, shape, gain, bias, eps)[1:]


def _layer_norm_alone(x: Tensor, shape: Sequence[int], gain: Any, bias: Any, eps: float) -> tuple[Tensor, ...]:
    unused = x.new_empty([*x.shape[: -len(shape)], *[1] * len(shape)])
    return _normalized(x, shape, gain, bias, eps, True), unused, torch.empty_like(unused)


def _rms_norm(x: Tensor, shape: Sequence[int], gain: Any, eps: float | None) -> tuple[Tensor, Tensor]:
    given = torch.finfo(_float32(x).dtype).eps if eps is None else eps
    return _normalized(x, shape, gain, None, given, False), aten._fused_rms_norm(x, shape, gain, eps)[1]


def _batch_norm(op: Any, x: Tensor, gain: Any, bias: Any, mean: Any, variance: Any, *options: Any) -> Any:
    if options[0] is True:
        raise NotInvariant("in training mode, it takes its statistics from the batch")
    out, *others = op(x, gain, bias, mean, variance, *options)
    return torch.empty_like(out).copy_(_by_channel(x, gain, bias, mean, variance, options[-1])), *others


def _instance_norm(op: Any, x: Tensor, gain: Any, bias: Any, mean: Any, variance: Any, *options: Any) -> Any:
    """Runs the batch norm to which torch hands each instance as a channel."""
    _, *others = op(x, gain, bias, mean, variance, *options)
    if options[0]:
        variance, mean = _var_mean(_float32(x), [0, *range(2, x.ndim)], 0)
    return _by_channel(x, gain, bias, mean, variance, options[-1]).to(x.dtype).contiguous(), *others


def _by_channel(x: Tensor, gain: Any, bias: Any, mean: Tensor, variance: Tensor, eps: float) -> Tensor:
    shape = [-1, *[1] * (x.ndim - 2)]
    factor = _function(Function.RSQRT, _float32(variance) + eps) * (1 if gain is None else gain)
    values = (_float32(x) - mean.view(shape)) * factor.view(shape)
    return values if bias is None else values + bias.view(shape)


# Matmuls. A bias is added to the rounded product, since torch fuses the two only for some shapes.


def _matmul(is_layer: bool, a: Tensor, b: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
    if a.dtype != b.dtype or a.ndim != b.ndim or a.shape[-1] != b.shape[-2] or a.shape[:-2] != b.shape[:-2]:
        raise RuntimeError(f"{a.dtype} of shape {list(a.shape)} and {b.dtype} of {list(b.shape)} cannot be multiplied")
    a, b = (x.to_dense().to(out_dtype or x.dtype) for x in (a, b))
    return (
        kernels.matmul(a, b, is_layer)
        if a.ndim == 3
        else kernels.matmul(a[None], b[None], is_layer).view(a.shape[0], b.shape[1])
    )


def _mv(a: Tensor, b: Tensor) -> Tensor:
    return _matmul(False, torch.atleast_2d(a), b[:, None]).view(a.shape[:-1])


def _added(multiply: Callable[..., Tensor], bias: Tensor, *operands: Any, beta: float = 1, alpha: float = 1) -> Tensor:
    out = multiply(*operands)
    out = out if alpha == 1 else out * alpha
    return out if beta == 0 else out + (bias if beta == 1 else bias * beta)


def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    if transposed:
        raise NotInvariant("it is transposed")
    rank = weight.ndim - 2
    stride, padding, dilation = (list(sizes) * (rank // len(sizes)) for sizes in (stride, padding, dilation))
    windows = F.pad(x, [size for size in reversed(padding) for _ in range(2)])
    for dim, (taps, step, gap) in enumerate(zip(weight.shape[2:], stride, dilation), 2):
        windows = windows.unfold(dim, (taps - 1) * gap + 1, step)[..., ::gap]
    places = windows.shape[2 : 2 + rank]
    # From [batch, groups, channels, *places, *taps] to [groups, batch, *places, channels, *taps].
    windows = windows.unflatten(1, (groups, -1)).movedim(2, 2 + rank).transpose(0, 1)
    filters = weight.reshape(groups, weight.shape[0] // groups, -1)
    out = _matmul(True, windows.reshape(groups, -1, filters.shape[2]), filters.mT)
    out = out.transpose(0, 1).reshape(x.shape[0], *places, weight.shape[0])
    return (out if bias is None else out + bias).movedim(-1, 1).contiguous()


# Of equal values, the first leads.


def _sort(x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None) -> tuple[Tensor, Tensor]:
    return aten.sort(x, stable=True, dim=dim, descending=descending)


def _topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Tensor, ...]:
    return tuple(part.narrow(dim, 0, k).contiguous() for part in _sort(x, dim, largest))


def _matmuls(is_layer: bool) -> dict[str, Callable[..., Any]]:
    matmul = functools.partial(_matmul, is_layer)
    return dict.fromkeys(("mm", "bmm"), matmul) | dict.fromkeys(("addmm", "baddbmm"), functools.partial(_added, matmul))


_SAME_NAMES = "SILU SIGMOID TANH EXP LOG COS SIN SQRT RSQRT"
_BATCH_NORMS = "native_batch_norm cudnn_batch_norm _native_batch_norm_legit_no_training _batch_norm_no_update"
# By aten's name, for real floats.
REPLACEMENTS: dict[str, Callable[..., Any]] = {
    **{name.lower(): functools.partial(_function, Function[name]) for name in _SAME_NAMES.split()},
    "gelu": _gelu,
    "softplus": _softplus,
    "pow": _pow,
    "sum": _sum,
    "mean": _mean,
    "var_mean": _var_mean,
    "std_mean": _std_mean,
    "var": lambda *args, **kwargs: _var_mean(*args, **kwargs)[0],
    "std": lambda *args, **kwargs: _std_mean(*args, **kwargs)[0],
    "linalg_vector_norm": _vector_norm,
    "logsumexp": _logsumexp,
    "_softmax": functools.partial(_softmax, False),
    "_log_softmax": functools.partial(_softmax, True),
    "_safe_softmax": _safe_softmax,
    "native_layer_norm": _layer_norm,
    "_fused_rms_norm": _rms_norm,
    **{name: functools.partial(_batch_norm, getattr(aten, name)) for name in _BATCH_NORMS.split()},
    **_matmuls(is_layer=False),
    "mv": _mv,
    "dot": _mv,
    "addmv": functools.partial(_added, _mv),
    "convolution": _convolution,
    "sort": _sort,
    "topk": _topk,
}
# Inside `F.linear` the sum runs over features, which are never padded, so a GPU may use its tensor cores.
IN_A_LAYER = REPLACEMENTS | _matmuls(is_layer=True)
# Inside `F.layer_norm` only a backward pass reads the statistics.
IN_A_NORM_WITHOUT_GRADIENTS = REPLACEMENTS | {"native_layer_norm": _layer_norm_alone}
IN_AN_INSTANCE_NORM = REPLACEMENTS | {
    name: functools.partial(_instance_norm, getattr(aten, name)) for name in ("native_batch_norm", "cudnn_batch_norm")
}
