"""The stages of a linear layer, which `Backend` describes, on an NVIDIA GPU. Importing this needs Triton."""

import functools
import math

import torch
from torch import Tensor

from tpquant.kernels import reference
from tpquant.kernels.cuda.launch import on_device_of, packed
from tpquant.kernels.cuda.problem import Problem, bucket_of, describe, is_aligned
from tpquant.kernels.cuda.quantizer import quantizer_for
from tpquant.kernels.cuda.routes import Finisher, Parts, Route, route_for
from tpquant.kernels.interface import LinearSpec, Weight
from tpquant.kernels.memory import PLAIN, is_readable


def activation_scales(x: Tensor, spec: LinearSpec) -> Tensor:
    if not x.numel():
        return reference.activation_scales(x, spec)
    with on_device_of(x):
        return quantizer_for(spec, x.shape[-1], x.dtype, None, x.device).scales(x)


def accumulate(x: Tensor, weight: Weight, x_scales: Tensor | None) -> Tensor:
    return _matmul(x, weight, None, x_scales, weight.spec.sums_dtype)


def finish(sums: Tensor, weight: Weight, bias: Tensor | None, x_scales: Tensor | None, dtype: torch.dtype) -> Tensor:
    out = sums.new_empty(sums.shape, dtype=dtype)
    if not out.numel():
        return out
    x_scales = packed(x_scales) if x_scales is not None and weight.spec.exact else None
    bias = None if bias is None else packed(bias)
    ends = None if weight.ends is None else packed(weight.ends)
    problem, scale = describe(1, sums.dtype, dtype, weight, bias), weight.scale
    if problem.expands_to_int8:
        scale = weight.row_scales  # for a shard with no inputs, this is a new tensor
        problem = problem._replace(extra_strides=scale.stride(), extra_aligned=is_aligned(scale)).as_int8()
    with on_device_of(sums):
        _finisher_for(problem, sums.device)(packed(sums), x_scales, scale, bias, ends, out)
    return out


def linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    return _matmul(x, weight, bias, None, x.dtype)


def prepare(weight: Weight, dtype: torch.dtype) -> "PreparedLinear":
    return PreparedLinear(weight, dtype)


def _matmul(x: Tensor, weight: Weight, bias: Tensor | None, x_scales: Tensor | None, out_dtype: torch.dtype) -> Tensor:
    if not (x.numel() and math.prod(weight.shape)):
        zeros = x.new_zeros((*x.shape[:-1], weight.outputs), dtype=out_dtype)
        return zeros if bias is None else zeros.copy_(bias)
    tokens = x.numel() // weight.inputs
    route = route_for(describe(tokens, x.dtype, out_dtype, weight, bias), x.device)
    with on_device_of(x):
        return route(x, tokens, route.parts_of(weight), bias, x_scales)


@functools.lru_cache(maxsize=4096)
def _finisher_for(problem: Problem, device: torch.device) -> Finisher:
    return Finisher(problem, splits=1)


class PreparedLinear:
    """A layer with a route kept for each bucket of token counts."""

    def __init__(self, weight: Weight, dtype: torch.dtype) -> None:
        self._weight, self._dtype, self._device = weight, dtype, weight.codes.device
        self._outputs, self._inputs = weight.outputs, weight.inputs
        self._routes: dict[tuple[int, bool], tuple[Route, Parts]] = {}

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor | None:
        dtype, device = self._dtype, self._device
        if not (
            type(x) is Tensor and x.dtype is dtype and x.device == device and x.ndim and x.shape[-1] == self._inputs
        ):
            return None
        if bias is not None and not (
            type(bias) in PLAIN and bias.dtype is dtype and bias.device == device and bias.shape == (self._outputs,)
        ):
            return None
        tokens = x.numel() // self._inputs
        if not (tokens and is_readable(x) and (bias is None or is_readable(bias))):
            return None
        key = bucket_of(tokens), bias is None
        if (kept := self._routes.get(key)) is None:
            route = route_for(describe(tokens, dtype, dtype, self._weight, bias), device)
            kept = self._routes[key] = route, route.parts_of(self._weight)
        route, parts = kept
        with on_device_of(x):
            return route(x, tokens, parts, bias)
