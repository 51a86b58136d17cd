"""The stages of a linear layer, which `Backend` describes, on the compiled library."""

import ctypes
import functools
import math
from typing import Any

import torch
from torch import Tensor

from tpquant._support.heap import with_huge_pages
from tpquant.formats.elements import FP4, INT4
from tpquant.formats.grid import block_count
from tpquant.formats.nibbles import Packing
from tpquant.kernels.cpu import abi, native
from tpquant.kernels.cpu.abi import DTYPE_IDS
from tpquant.kernels.interface import LinearSpec, Weight
from tpquant.kernels.memory import PLAIN, is_readable

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_CODES = (torch.int8, torch.float8_e4m3fn, torch.float8_e5m2, INT4, FP4)  # that csrc/ can decode
_FINEST_GROUP = 16  # kFinestCell in csrc/grouped_rows.h
_CPU = torch.device("cpu")


def supports(x: Tensor, weight: Weight, bias: Tensor | None = None) -> bool:
    if weight.spec.is_nested:
        has_known_blocks = weight.has_row_scales
    else:
        needs_whole_cells = weight.packing is not None or weight.spec.unit_bits
        has_known_blocks = not (needs_whole_cells and weight.spec.col_block % _FINEST_GROUP)
    return (
        x.is_cpu
        and x.dtype in FLOATS
        and (bias is None or bias.dtype in FLOATS)
        and weight.element in _CODES
        and (weight.stride[-1] == 1 or weight.inputs <= 1)
        and has_known_blocks
        and native.library() is not None
    )


def activation_scales(x: Tensor, spec: LinearSpec) -> Tensor:
    groups = block_count(x.shape[-1], spec.group, spec.group_offset)
    x_scales = torch.empty(*x.shape[:-1], groups, dtype=torch.float32, device=_CPU)
    _run("tpq_activation_scales", abi.Weight(_spec_struct(spec)), x, x_scales, None, x_scales)
    return x_scales


def accumulate(x: Tensor, weight: Weight, x_scales: Tensor | None) -> Tensor:
    sums = torch.empty(*x.shape[:-1], weight.outputs, dtype=weight.spec.sums_dtype, device=_CPU)
    _run("tpq_linear", _weight_struct(weight), x, x_scales, None, sums)
    return sums


def finish(sums: Tensor, weight: Weight, bias: Tensor | None, x_scales: Tensor | None, dtype: torch.dtype) -> Tensor:
    out = torch.empty(*sums.shape, dtype=dtype, device=_CPU)
    _run("tpq_finish", _weight_struct(weight), sums, x_scales, bias, out)
    return out


def linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    out = torch.empty(*x.shape[:-1], weight.outputs, dtype=x.dtype, device=_CPU)
    _run("tpq_linear", _weight_struct(weight), x, None, bias, with_huge_pages(out))  # a trainer's logits are large
    return out


def dequantize(weight: Weight, dtype: torch.dtype = torch.float32) -> Tensor:
    """Returns an int8 or nested weight as floats."""
    out = torch.empty(weight.shape, dtype=dtype, device=_CPU)
    if out.numel():
        _run("tpq_dequantize", _weight_struct(weight), out, None, None, out)
    return out


def prepare(weight: Weight, dtype: torch.dtype) -> "PreparedLinear":
    return PreparedLinear(weight, dtype)


class PreparedLinear:
    """A layer's native call, filled in ahead. It takes a third of the time that torch's dispatcher does."""

    def __init__(self, weight: Weight, dtype: torch.dtype) -> None:
        self._dtype, self._outputs, self._inputs = dtype, weight.outputs, weight.inputs
        ids = dict.fromkeys(("x_dtype", "bias_dtype", "out_dtype"), DTYPE_IDS[dtype])
        template = abi.LinearCall(_weight_struct(weight), width=weight.inputs, extension=native.extension(), **ids)
        self._new_call = functools.partial(abi.LinearCall.from_buffer_copy, bytes(template))  # threads share none
        self._kernel = native.library().tpq_linear  # type: ignore[union-attr]

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor | None:
        dtype, outputs = self._dtype, self._outputs
        if not (type(x) is Tensor and x.dtype is dtype and x.is_cpu and is_readable(x) and x.is_contiguous()):
            return None
        leading = [*x.shape]
        if not leading or leading.pop() != self._inputs:
            return None
        call = self._new_call()
        if bias is not None:
            is_plain = type(bias) in PLAIN and is_readable(bias) and bias.is_cpu and bias.is_contiguous()
            if not (is_plain and bias.dtype is dtype and bias.shape == (outputs,)):
                return None
            call.bias = bias.data_ptr()
        out = torch.empty(*leading, outputs, dtype=dtype, device=_CPU)
        call.x = x.data_ptr()
        call.out = out.data_ptr()
        call.tokens = math.prod(leading)
        call.threads = torch.get_num_threads()
        if status := self._kernel(ctypes.byref(call)):
            raise native.error_for(status)
        return out


@functools.lru_cache(maxsize=4096)
def _spec_struct(spec: LinearSpec) -> abi.Spec:
    struct = abi.Spec(spec.row_block, spec.row_offset, spec.col_block, spec.col_offset, spec.extra)
    if spec.activations:
        element = spec.activation_element
        struct.quantizes_input, struct.exact = True, spec.exact
        struct.activations = abi.Element(
            element.largest, element.mantissa_bits, element.min_exponent, element.max_exponent
        )
        struct.rule, struct.group, struct.group_offset = spec.rule, spec.group, spec.group_offset
        struct.static_scale = spec.static_scale or 0
        struct.unit = 2.0**-spec.unit_bits if spec.unit_bits else 0
    return struct


def _weight_struct(weight: Weight) -> abi.Weight:
    codes, scale, spec, _, extra, packing = weight
    layout = packing or (codes.dtype, codes.shape, codes.stride(), 0)
    extras = (0, 0, 0) if extra is None else (extra.data_ptr(), *weight.extra_strides)
    scales = scale.data_ptr(), scale.dtype, scale.stride()
    return _struct_of_parts(spec, codes.data_ptr(), layout, 0 if packing is None else codes.numel(), scales, extras)


@functools.lru_cache(maxsize=4096)  # filling a struct takes longer than a small layer's matmul
def _struct_of_parts(
    spec: LinearSpec,
    codes: int,
    layout: tuple[Any, ...],
    packed_bytes: int,
    scales: tuple[int, torch.dtype, tuple[int, ...]],
    extras: tuple[int, ...],
) -> abi.Weight:
    struct, packing = abi.Weight(_spec_struct(spec)), Packing(*layout)
    struct.codes, struct.dtype, struct.row_stride = codes, DTYPE_IDS[packing.element], packing.stride[0]
    struct.outputs, struct.inputs = packing.shape
    struct.first_code, struct.readable_codes = packing.offset, 2 * packed_bytes or packing.span
    struct.scale, scale_dtype, (struct.scale_row_stride, struct.scale_col_stride) = scales
    struct.scale_dtype = DTYPE_IDS[scale_dtype]
    struct.extra, struct.extra_row_stride, struct.extra_col_stride = extras
    return struct


def _run(kernel: str, weight: abi.Weight, x: Tensor, x_scales: Tensor | None, bias: Tensor | None, out: Tensor) -> None:
    call = abi.LinearCall(weight, extension=native.extension())
    x = x.contiguous()
    *leading, call.width = x.shape
    call.x, call.x_dtype, call.tokens = x.data_ptr(), DTYPE_IDS[x.dtype], math.prod(leading)
    if x_scales is not None:
        x_scales = x_scales.contiguous()
        call.x_scales = x_scales.data_ptr()
    if bias is not None:
        bias = bias.contiguous()
        call.bias, call.bias_dtype = bias.data_ptr(), DTYPE_IDS[bias.dtype]
    call.out, call.out_dtype, call.threads = out.data_ptr(), DTYPE_IDS[out.dtype], torch.get_num_threads()
    native.call(kernel, call)
