"""The kernels of reference.py, on the compiled library. Callers have checked the shapes."""

import math
import struct

import torch
from torch import Tensor

from tpquant.formats import casts
from tpquant.kernels import native
from tpquant.kernels.spec import DTYPE_IDS, LinearSpec

_pack_linear_call = struct.Struct("29q").pack
_pack_direct_call = struct.Struct("q32sq24s2q72s9q").pack
_CPU = torch.device("cpu")
_PLAIN = (Tensor, torch.nn.Parameter)
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def supports(x: Tensor, codes: Tensor, bias: Tensor | None = None) -> bool:
    return (
        x.is_cpu
        and x.dtype in _FLOATS
        and (bias is None or bias.dtype in _FLOATS)
        and (codes.stride(-1) == 1 or codes.shape[-1] <= 1)
        and native.library() is not None
    )


def activation_scales(x: Tensor, spec: LinearSpec) -> Tensor:
    groups = casts.block_count(x.shape[-1], spec.group, spec.group_offset)
    x_scales = torch.empty(*x.shape[:-1], groups, dtype=torch.float32, device="cpu")
    _call("tpq_activation_scales", (0,) * 11, spec, x, x_scales, x_scales)
    return x_scales


def accumulate(x: Tensor, codes: Tensor, scale: Tensor, spec: LinearSpec, x_scales: Tensor | None) -> Tensor:
    sums = x.new_empty((*x.shape[:-1], codes.shape[0]), dtype=torch.int64 if spec.exact else torch.float32)
    _call("tpq_linear", weight_fields(codes, scale, None), spec, x, x_scales, sums)
    return sums


def finish(
    sums: Tensor,
    codes: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    spec: LinearSpec,
    x_scales: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    out = sums.new_empty(sums.shape, dtype=dtype)
    bias = bias if bias is None else bias.contiguous()
    _call("tpq_finish", weight_fields(codes, scale, bias), spec, sums, x_scales, out)
    return out


def linear(x: Tensor, codes: Tensor, scale: Tensor, bias: Tensor | None, spec: LinearSpec) -> Tensor:
    out = x.new_empty((*x.shape[:-1], codes.shape[0]))
    bias = bias if bias is None else bias.contiguous()
    _call("tpq_linear", weight_fields(codes, scale, bias), spec, x, None, out)
    return out


class Direct:
    """`linear` for one weight at one address, with all that does not change between calls packed ahead.

    In eager mode a small layer's time is all Python, and this is a third of the way through the dispatcher.
    """

    def __init__(self, codes: Tensor, scale: Tensor, spec: LinearSpec, dtype: torch.dtype) -> None:
        fields = weight_fields(codes, scale, None)
        self._codes, self._scale = codes.data_ptr(), scale.data_ptr()
        self._dtype, self._dtype_id = dtype, DTYPE_IDS[dtype]
        self._outputs, self._inputs = codes.shape
        self._fixed = struct.pack("4q", *fields[1:5]), struct.pack("3q", *fields[6:9]), struct.pack("9q", *spec)
        self._kernel = native.library().tpq_linear  # type: ignore[union-attr]

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor | None:
        """None for any input that needs a closer look."""
        dtype, dtype_id, inputs = self._dtype, self._dtype_id, self._inputs
        if not (type(x) is Tensor and x.dtype is dtype and x.is_cpu and x.is_contiguous()):
            return None
        if bias is not None and not (
            type(bias) in _PLAIN
            and bias.dtype is dtype
            and bias.is_cpu
            and bias.is_contiguous()
            and bias.shape == (self._outputs,)
        ):
            return None
        shape = [*x.shape]
        if not shape or shape.pop() != inputs:
            return None
        out = torch.empty(*shape, self._outputs, dtype=dtype, device=_CPU)
        matrix, scales, spec = self._fixed
        # fmt: off
        call = _pack_direct_call(
            self._codes, matrix, self._scale, scales, 0 if bias is None else bias.data_ptr(), dtype_id, spec,
            x.data_ptr(), dtype_id, math.prod(shape), inputs, inputs, 0, out.data_ptr(), dtype_id,
            torch.get_num_threads(),
        )
        # fmt: on
        if status := self._kernel(call):
            raise native.error_for(status)
        return out


def weight_fields(codes: Tensor, scale: Tensor, bias: Tensor | None) -> tuple[int, ...]:
    """`Weight` of abi.h, up to its spec."""
    return (
        codes.data_ptr(),
        DTYPE_IDS[codes.dtype],
        *codes.shape,
        codes.stride(0),
        scale.data_ptr(),
        DTYPE_IDS[scale.dtype],
        *scale.stride(),
        *((0, 0) if bias is None else (bias.data_ptr(), DTYPE_IDS[bias.dtype])),
    )


def _call(
    kernel: str, weight: tuple[int, ...], spec: LinearSpec, x: Tensor, x_scales: Tensor | None, out: Tensor
) -> None:
    x = x.contiguous()
    x_scales = x_scales if x_scales is None else x_scales.contiguous()
    *tokens, width = x.shape
    call = _pack_linear_call(
        *weight,
        *spec,
        *(x.data_ptr(), DTYPE_IDS[x.dtype], math.prod(tokens), width, width),
        0 if x_scales is None else x_scales.data_ptr(),
        out.data_ptr(),
        DTYPE_IDS[out.dtype],
        torch.get_num_threads(),
    )
    native.call(kernel, call)
