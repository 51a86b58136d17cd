"""Sums, norms, activations and softmax. Sums are of integers, so no layout that the compiler picks changes a bit."""

import triton
import triton.language as tl

from tpquant.kernels.cuda.triton_quantize import quantize_row
from tpquant.kernels.functions import Function

_SILU = tl.constexpr(int(Function.SILU))
_GELU_TANH = tl.constexpr(int(Function.GELU_TANH))
_GELU = tl.constexpr(int(Function.GELU))
_SOFT_CAP = tl.constexpr(int(Function.SOFT_CAP))
_COS = tl.constexpr(int(Function.COS))
_SIN = tl.constexpr(int(Function.SIN))
_EXP = tl.constexpr(int(Function.EXP))
_LOG = tl.constexpr(int(Function.LOG))
_SIGMOID = tl.constexpr(int(Function.SIGMOID))
_TANH = tl.constexpr(int(Function.TANH))
_SQRT = tl.constexpr(int(Function.SQRT))
_RSQRT = tl.constexpr(int(Function.RSQRT))
_UNITS = tl.constexpr(2.0**40)  # in the largest term of a sum
_NOT_FINITE = tl.constexpr(255)  # as an exponent


@triton.jit
def _largest_exponent(terms: tl.tensor) -> tl.tensor:
    return tl.max((terms.to(tl.int32, bitcast=True) >> 23) & 255, 0)


@triton.jit
def _unit(exponent: tl.tensor) -> tl.tensor:
    """Returns 2^-40 of the power of two with this float32 exponent, as float64."""
    return ((exponent + (1023 - 127 - 40)).to(tl.int64) << 52).to(tl.float64, bitcast=True)


@triton.jit
def _count_units(terms: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    # Adding `magic` rounds a term to the unit, and leaves the number of units in the low bits.
    magic = _unit(exponent) * (1.5 * 2.0**52)
    return tl.sum((terms.to(tl.float64) + magic).to(tl.int64, bitcast=True) - magic.to(tl.int64, bitcast=True), 0)


@triton.jit
def _sum_not_finite(terms: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.abs(terms) < float("inf"), 0.0, terms), 0)


@triton.jit
def _mean(terms: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Returns what `row_sum` does, for a row that is in registers."""
    exponent = _largest_exponent(terms)
    if exponent == _NOT_FINITE:
        mean = _sum_not_finite(terms)
    else:
        mean = (_count_units(terms, exponent).to(tl.float64) * _unit(exponent) / width).to(tl.float32)
    return mean


@triton.jit
def _part_of(row: tl.tensor, start: tl.tensor, width: tl.tensor, other: tl.constexpr, PART: tl.constexpr) -> tl.tensor:
    columns = start + tl.arange(0, PART)
    return tl.load(row + columns, mask=columns < width, other=other).to(tl.float32)


@triton.jit(do_not_specialize=["divisor"])
def row_sum(x: tl.tensor, out: tl.tensor, divisor: tl.tensor, width: tl.tensor, PART: tl.constexpr) -> None:
    """Sums one row a program."""
    token = tl.program_id(0).to(tl.int64)
    row, exponent = x + token * width, tl.zeros((), tl.int32)
    for start in range(0, width, PART):
        exponent = tl.maximum(exponent, _largest_exponent(_part_of(row, start, width, 0.0, PART)))
    result = tl.zeros((), tl.float32)
    if exponent == _NOT_FINITE:
        for start in range(0, width, PART):
            result += _sum_not_finite(_part_of(row, start, width, 0.0, PART))
    else:
        high, low = tl.zeros((), tl.int64), tl.zeros((), tl.int64)  # millions of terms would overflow one integer
        for start in range(0, width, PART):
            units = _count_units(_part_of(row, start, width, 0.0, PART), exponent)
            high += units >> 32
            low += units - (units >> 32 << 32)
        total = (high.to(tl.float64) * 2.0**32 + low.to(tl.float64)) * _unit(exponent)
        result = (total / divisor.to(tl.float64)).to(tl.float32)
    tl.store(out + token, result.to(out.dtype.element_ty))


@triton.jit
def _root(x: tl.tensor) -> tl.tensor:
    """Returns the correctly rounded square root. The float32 instruction may take a subnormal for zero."""
    return tl.sqrt(x.to(tl.float64)).to(tl.float32)


@triton.jit
def _in_float64(x: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    """Applies a function for which float32's approximate instructions would be too far off."""
    doubles = x.to(tl.float64)
    if FUNCTION == _EXP:
        result = tl.exp(doubles)
    elif FUNCTION == _LOG:
        result = tl.log(doubles)
    elif FUNCTION == _SIGMOID:
        result = 1.0 / (1.0 + tl.exp(-doubles))
    elif FUNCTION == _TANH:
        small = tl.exp(-2.0 * tl.abs(doubles))
        result = tl.where(tl.abs(x) < 2.0**-14, doubles, tl.where(x < 0, small - 1.0, 1.0 - small) / (1.0 + small))
    else:  # softplus
        power = tl.exp(doubles)
        result = tl.where(x > 20, doubles, tl.where(x < -19, power, tl.log(1.0 + power)))
    return result.to(tl.float32)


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
    ROUNDS_EARLY: tl.constexpr,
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
        values = tl.where(exists, values - _mean(values, width), 0.0)
    values *= tl.div_rn(1.0, _root(_mean(values * values, width) + eps))
    if ROUNDS_EARLY:
        values = values.to(out.dtype.element_ty).to(tl.float32)
    if gain is not None:
        gains = tl.load(gain + columns, mask=exists, other=0.0).to(tl.float32)
        values *= 1.0 + gains if ADDS_ONE else gains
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
    """Applies an activation or a gate. A program takes one part of a token, and can quantize only a whole one."""
    program, parts = tl.program_id(0), (width + PART - 1) // PART
    token, columns = (program // parts).to(tl.int64), program % parts * PART + tl.arange(0, PART)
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
    elif FUNCTION == _SIN:
        values = tl.sin(values)
    elif FUNCTION == _SQRT:
        values = _root(values)
    elif FUNCTION == _RSQRT:
        values = tl.div_rn(1.0, _root(values))
    else:
        values = _in_float64(values, FUNCTION)
    if factor is not None:
        values = values.to(out.dtype.element_ty).to(tl.float32)
        values *= tl.load(factor + token * width + columns, mask=exists, other=0.0).to(tl.float32)
    rounded = values.to(out.dtype.element_ty)
    tl.store(out + token * width + columns, rounded, mask=exists)
    if operand is not None:
        rounded = tl.where(exists, values, 0.0).to(out.dtype.element_ty)  # not every function keeps padding at zero
        quantize_row(rounded, scales, operand, token, width, RULE, LARGEST, EPSILON, SMALLEST_NORMAL)


@triton.jit
def softmax(
    x: tl.tensor, out: tl.tensor, temperature: tl.tensor, width: tl.tensor, TAKES_LOG: tl.constexpr, PART: tl.constexpr
) -> None:
    """Computes the softmax of one row a program."""
    row = tl.program_id(0).to(tl.int64) * width
    peaks = tl.full((PART,), float("-inf"), tl.float32)
    for start in range(0, width, PART):
        values = _part_of(x + row, start, width, float("-inf"), PART)
        peaks = tl.maximum(peaks, tl.where(values == values, values, float("inf")))
    peak = tl.max(peaks, 0)
    units = tl.zeros((), tl.int64)
    for start in range(0, width, PART):
        shares = tl.exp((_part_of(x + row, start, width, float("-inf"), PART) - peak) / temperature)
        units += tl.sum((shares * _UNITS).to(tl.int64), 0)
    total = units.to(tl.float32) * (1.0 / _UNITS) + (peak - peak)  # NaN unless the peak is finite
    for start in range(0, width, PART):
        columns = start + tl.arange(0, PART)
        shifted = (_part_of(x + row, start, width, float("-inf"), PART) - peak) / temperature
        result = shifted - tl.log(total) if TAKES_LOG else tl.exp(shifted) / total
        tl.store(out + row + columns, result, mask=columns < width)
