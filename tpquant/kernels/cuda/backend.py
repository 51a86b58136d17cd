"""The functions of reference.py on an NVIDIA GPU. Callers have checked the shapes. Importing this needs Triton."""

import functools

import torch
from torch import Tensor

from tpquant.kernels import reference
from tpquant.kernels.cuda.launch import packed
from tpquant.kernels.cuda.problem import Experts, Problem, bucket_of, describe
from tpquant.kernels.cuda.quantizer import quantizer_for
from tpquant.kernels.cuda.routes import Finisher, Route, route_for
from tpquant.kernels.spec import LinearSpec

_PLAIN = (Tensor, torch.nn.Parameter)


def activation_scales(x: Tensor, spec: LinearSpec) -> Tensor:
    if not x.numel():
        return reference.activation_scales(x, spec)
    with torch.cuda.device_of(x):
        return quantizer_for(spec, x.shape[-1], x.dtype, None, x.device).scales(x)


def accumulate(
    x: Tensor, codes: Tensor, scale: Tensor, spec: LinearSpec, x_scales: Tensor | None, experts: Experts | None = None
) -> Tensor:
    return _product(x, codes, scale, None, spec, x_scales, experts, torch.int64 if spec.exact else torch.float32)


def finish(
    sums: Tensor,
    codes: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    spec: LinearSpec,
    x_scales: Tensor | None,
    dtype: torch.dtype,
    experts: Experts | None = None,
) -> Tensor:
    out = sums.new_empty(sums.shape, dtype=dtype)
    if not out.numel():
        return out
    x_scales = packed(x_scales) if x_scales is not None and spec.exact else None
    bias = None if bias is None else packed(bias)
    ends = None if experts is None else packed(experts.ends)
    problem = describe(1, sums.dtype, dtype, codes, scale, bias, spec, experts)
    with torch.cuda.device_of(sums):
        _finisher_for(problem, sums.device)(packed(sums), x_scales, scale, bias, ends, out)
    return out


def linear(
    x: Tensor, codes: Tensor, scale: Tensor, bias: Tensor | None, spec: LinearSpec, experts: Experts | None = None
) -> Tensor:
    return _product(x, codes, scale, bias, spec, None, experts, x.dtype)


def _product(
    x: Tensor,
    codes: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    spec: LinearSpec,
    x_scales: Tensor | None,
    experts: Experts | None,
    out_dtype: torch.dtype,
) -> Tensor:
    if not (x.numel() and codes.numel()):
        zeros = x.new_zeros((*x.shape[:-1], codes.shape[-2]), dtype=out_dtype)
        return zeros if bias is None else zeros.copy_(bias)
    problem = describe(x.numel() // x.shape[-1], x.dtype, out_dtype, codes, scale, bias, spec, experts)
    with torch.cuda.device_of(x):
        return route_for(problem, x.device)(x, codes, scale, bias, x_scales, None if experts is None else experts.ends)


@functools.lru_cache(maxsize=4096)
def _finisher_for(problem: Problem, device: torch.device) -> Finisher:
    return Finisher(problem, splits=1)


class Direct:
    """`linear` for one weight at one address, with a route kept for each bucket of token counts."""

    def __init__(self, codes: Tensor, scale: Tensor, spec: LinearSpec, dtype: torch.dtype) -> None:
        self._codes, self._scale, self._spec, self._dtype, self._device = codes, scale, spec, dtype, codes.device
        self._outputs, self._inputs = codes.shape
        self._routes: dict[tuple[int, bool], Route] = {}

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor | None:
        """None for any input that needs a closer look."""
        dtype, device = self._dtype, self._device
        if not (type(x) is Tensor and x.dtype is dtype and x.device == device and x.shape[-1:] == (self._inputs,)):
            return None
        if bias is not None and not (
            type(bias) in _PLAIN and bias.dtype is dtype and bias.device == device and bias.shape == (self._outputs,)
        ):
            return None
        tokens = x.numel() // self._inputs
        if not tokens:
            return None
        key = bucket_of(tokens), bias is None
        if key not in self._routes:
            problem = describe(tokens, dtype, dtype, self._codes, self._scale, bias, self._spec)
            self._routes[key] = route_for(problem, device)
        with torch.cuda.device_of(x):
            return self._routes[key](x, self._codes, self._scale, bias)
