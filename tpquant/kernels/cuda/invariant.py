"""The kernels of reference/invariant.py, on an NVIDIA GPU. Importing this needs Triton."""

from typing import Any

import torch
from torch import Tensor

from tpquant.kernels.cuda import shared_inputs, triton_ordered, triton_rows
from tpquant.kernels.cuda.attention import rotate
from tpquant.kernels.cuda.choice import next_power_of_2
from tpquant.kernels.cuda.launch import launch, packed, tiles_in
from tpquant.kernels.cuda.problem import is_aligned

__all__ = ["elementwise", "matmul", "normalize", "rotate", "row_sum", "softmax"]

_PART = 1024
_SHORT_ROW = 32  # shorter rows would leave most of a warp idle
_WIDEST_FUSED = 16384  # one program holds the whole token in registers
_NOT_QUANTIZING = dict.fromkeys(("RULE", "LARGEST", "EPSILON", "SMALLEST_NORMAL"), 0)


def row_sum(x: Tensor, divisor: int) -> Tensor:
    out, width = x.new_empty(*x.shape[:-1], 1), x.shape[-1]
    part = min(next_power_of_2(width), 8 * _PART)
    arguments = packed(x), out, divisor
    launch(triton_rows.row_sum, (_tokens(x), 1, 1), arguments, _warps(part), (divisor >> 31,), width=width, PART=part)
    return out


def matmul(a: Tensor, b: Tensor, is_layer: bool) -> Tensor:
    (batch, rows, depth), columns = a.shape, b.shape[2]
    out, uses_tensor_cores = a.new_empty(batch, rows, columns), is_layer and a.itemsize == 2
    # Tensor cores add in an order of their own, so their tile never changes. No tile can change a chain of FMAs.
    tile = {
        "ROWS": 64 if uses_tensor_cores or rows > 16 else 16,
        "DEPTH": 64 if uses_tensor_cores else 16,
        "COLUMNS": 64,
    }
    grid = batch * tiles_in(rows, tile["ROWS"]) * tiles_in(columns, tile["COLUMNS"]), 1, 1
    sizes = depth, columns, *a.stride(), *b.stride()
    variant = is_aligned(a), is_aligned(b), *[(size == 1, size % 16 == 0, size >> 31) for size in sizes]
    arguments, bound = (a, b, out, rows, *sizes), {"USES_TENSOR_CORES": uses_tensor_cores, **tile}
    launch(triton_ordered.ordered_matmul, grid, arguments, 4, variant, avoids_spills=True, **bound)
    return out


def normalize(
    x: Tensor, gain: Tensor | None, bias: Tensor | None, eps: float, centers: bool, adds_one: bool, rounds_early: bool
) -> Tensor:
    options = {"eps": float(eps), "CENTERS": centers, "ADDS_ONE": adds_one, "ROUNDS_EARLY": rounds_early}
    return _tokenwise(triton_rows.normalize, x, (gain, bias), x.shape[-1], None, **options)


def elementwise(x: Tensor, factor: Tensor | None, function: int, cap: float) -> Tensor:
    width = x.shape[-1] if x.ndim and x.shape[-1] >= _SHORT_ROW else x.numel()
    return _tokenwise(triton_rows.elementwise, x, (factor,), width, _PART, cap=float(cap), FUNCTION=int(function))


def softmax(x: Tensor, temperature: float, takes_log: bool) -> Tensor:
    out, width = x.new_empty(x.shape, dtype=torch.float32), x.shape[-1]
    part = min(next_power_of_2(width), 8 * _PART)
    bound = {"width": width, "TAKES_LOG": takes_log, "PART": part}
    launch(triton_rows.softmax, (_tokens(x), 1, 1), (packed(x), out, float(temperature)), _warps(part), **bound)
    return out


def _tokenwise(
    kernel: Any, x: Tensor, others: tuple[Tensor | None, ...], width: int, part: int | None, **bound: Any
) -> Tensor:
    """Launches a norm or gate, which also quantizes its output once it is known how.

    A token is `width` elements. A program takes `part` of one, or all of it.
    """
    out = x.new_empty(x.shape)
    if not out.numel():
        return out
    tokens = out.numel() // width
    kind = kernel.__name__, bound.get("FUNCTION"), width, x.shape[-1:], x.dtype, next_power_of_2(tokens)
    quantizer = shared_inputs.fused_quantizer(kind)
    if not (quantizer and quantizer.has_one_scale_a_token and x.shape[-1:] == (width,) and width <= _WIDEST_FUSED):
        quantizer = None
    quantized = quantizer and quantizer.allocate(tokens)
    part = part if part and not quantizer else next_power_of_2(width)
    inputs = (None if operand is None else packed(operand) for operand in (x, *others))
    outputs = (out, quantized.scales, quantized.rows) if quantized else (out, None, None)
    bound |= quantizer.constants if quantizer else _NOT_QUANTIZING
    launch(
        kernel,
        (tokens * tiles_in(width, part), 1, 1),
        (*inputs, *outputs),
        _warps(part),
        width=width,
        PART=part,
        **bound,
    )
    shared_inputs.share_output(out, kind, quantizer, quantized)
    return out


def _tokens(x: Tensor) -> int:
    return x.shape[:-1].numel()


def _warps(part: int) -> int:
    return min(max(part // 512, 1), 32)
