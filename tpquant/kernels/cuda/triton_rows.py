"""Norms, activations, softmax and routers. Sums are of integers, so no layout that the compiler picks changes a bit."""

import triton
import triton.language as tl

from tpquant.kernels.cuda.triton_quantize import quantize_row
from tpquant.kernels.functions import Function

_SILU = tl.constexpr(int(Function.SILU))
_GELU_TANH = tl.constexpr(int(Function.GELU_TANH))
_GELU = tl.constexpr(int(Function.GELU))
_SOFT_CAP = tl.constexpr(int(Function.SOFT_CAP))
_COS = tl.constexpr(int(Function.COS))
_UNITS = tl.constexpr(2.0**40)  # in the largest term of a sum


@triton.jit
def _sum_of_shares(shares: tl.tensor) -> tl.tensor:
    """Sums terms that are at most 1 in size, in units."""
    return tl.sum((shares * _UNITS).to(tl.int64), 0)


@triton.jit
def _sum(terms: tl.tensor) -> tl.tensor:
    # Magnitudes order as their bits do, with NaN on top. One that is not finite then spoils the result.
    peak = tl.max(terms.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 0)
    peak = tl.maximum(peak, 0x00800000).to(tl.float32, bitcast=True)
    return _sum_of_shares(terms * tl.div_rn(1.0, peak)).to(tl.float32) * (1.0 / _UNITS) * peak


@triton.jit
def soft_cap(x: tl.tensor, cap: tl.tensor) -> tl.tensor:
    small = tl.exp(-2.0 * tl.abs(x / cap))
    return tl.where(x < 0, -cap, cap) * ((1.0 - small) / (1.0 + small))


@triton.jit
def normalize(
    x: tl.tensor,
    gain: tl.tensor | None,
    bias: tl.tensor | None,
    out: tl.tensor,
    scales: tl.tensor | None,
    operand: tl.tensor | None,
    width: tl.tensor,
    eps: tl.tensor,
    CENTERS: tl.constexpr,
    ADDS_ONE: tl.constexpr,
    PART: tl.constexpr,
    RULE: tl.constexpr,
    LARGEST: tl.constexpr,
    EPSILON: tl.constexpr,
    SMALLEST_NORMAL: tl.constexpr,
) -> None:
    """Normalizes one token a program. With an `operand`, it also quantizes its output for the next layer."""
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PART)
    exists = columns < width
    values = tl.load(x + token * width + columns, mask=exists, other=0.0).to(tl.float32)
    if CENTERS:
        values = tl.where(exists, values - _sum(values) / width, 0.0)
    values *= tl.div_rn(1.0, tl.sqrt_rn(_sum(values * values) / width + eps))
    if gain is not None:
        values *= tl.load(gain + columns, mask=exists, other=0.0).to(tl.float32) + (1.0 if ADDS_ONE else 0.0)
    if bias is not None:
        values += tl.load(bias + columns, mask=exists, other=0.0).to(tl.float32)
    rounded = values.to(out.dtype.element_ty)
    tl.store(out + token * width + columns, rounded, mask=exists)
    if operand is not None:
        quantize_row(rounded, scales, operand, token, width, RULE, LARGEST, EPSILON, SMALLEST_NORMAL)


@triton.jit
def elementwise(
    x: tl.tensor,
    factor: tl.tensor | None,
    out: tl.tensor,
    scales: tl.tensor | None,
    operand: tl.tensor | None,
    width: tl.tensor,
    cap: tl.tensor,
    FUNCTION: tl.constexpr,
    PART: tl.constexpr,
    RULE: tl.constexpr,
    LARGEST: tl.constexpr,
    EPSILON: tl.constexpr,
    SMALLEST_NORMAL: tl.constexpr,
) -> None:
    """Applies an activation or a gate. The grid is (tokens, parts), and it can quantize only with one part."""
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * PART + tl.arange(0, PART)
    exists = columns < width
    values = tl.load(x + token * width + columns, mask=exists, other=0.0).to(tl.float32)
    if FUNCTION == _SILU:
        values *= tl.sigmoid(values)
    elif FUNCTION == _GELU_TANH:
        values *= tl.sigmoid(values * (1.59576912 + 0.0713548163 * (values * values)))
    elif FUNCTION == _GELU:
        values *= 0.5 + 0.5 * tl.erf(values * 0.70710678)
    elif FUNCTION == _SOFT_CAP:
        values = soft_cap(values, cap)
    elif FUNCTION == _COS:
        values = tl.cos(values)
    else:
        values = tl.sin(values)
    if factor is not None:
        values *= tl.load(factor + token * width + columns, mask=exists, other=0.0).to(tl.float32)
    rounded = values.to(out.dtype.element_ty)
    tl.store(out + token * width + columns, rounded, mask=exists)
    if operand is not None:
        quantize_row(rounded, scales, operand, token, width, RULE, LARGEST, EPSILON, SMALLEST_NORMAL)


@triton.jit
def _part_of(row: tl.tensor, start: tl.tensor, width: tl.tensor, PART: tl.constexpr) -> tl.tensor:
    columns = start + tl.arange(0, PART)
    return tl.load(row + columns, mask=columns < width, other=float("-inf")).to(tl.float32)


@triton.jit
def softmax(
    x: tl.tensor, out: tl.tensor, temperature: tl.tensor, width: tl.tensor, TAKES_LOG: tl.constexpr, PART: tl.constexpr
) -> None:
    """Computes the softmax of one row a program."""
    row = tl.program_id(0).to(tl.int64) * width
    peaks = tl.full((PART,), float("-inf"), tl.float32)
    for start in range(0, width, PART):
        values = _part_of(x + row, start, width, PART)
        peaks = tl.maximum(peaks, tl.where(values == values, values, float("inf")))
    peak = tl.max(peaks, 0)
    units = tl.zeros((), tl.int64)
    for start in range(0, width, PART):
        units += _sum_of_shares(tl.exp((_part_of(x + row, start, width, PART) - peak) / temperature))
    total = units.to(tl.float32) * (1.0 / _UNITS) + (peak - peak)  # NaN unless the peak is finite
    for start in range(0, width, PART):
        shifted, columns = (_part_of(x + row, start, width, PART) - peak) / temperature, start + tl.arange(0, PART)
        result = shifted - tl.log(total) if TAKES_LOG else tl.exp(shifted) / total
        tl.store(out + row + columns, result, mask=columns < width)


@triton.jit
def ordered_matmul(x: tl.tensor, weight: tl.tensor, out: tl.tensor, width: tl.tensor, PART: tl.constexpr) -> None:
    """Computes one dot product a program. The grid is (tokens, rows of the weight)."""
    token, row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, PART)
    values = tl.load(x + token * width + columns, mask=columns < width, other=0.0).to(tl.float32)
    weights = tl.load(weight + row * width + columns, mask=columns < width, other=0.0).to(tl.float32)
    tl.store(out + token * tl.num_programs(1) + row, _sum(values * weights).to(out.dtype.element_ty))
