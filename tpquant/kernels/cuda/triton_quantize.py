"""Quantizes a layer's input on the device, to the bits of casts.py."""

import triton
import triton.language as tl

from tpquant.formats.format import SCALE_RULES
from tpquant.kernels.cuda.triton_elements import scale_values

_FLOOR = tl.constexpr(SCALE_RULES.index("floor"))
_RCEIL = tl.constexpr(SCALE_RULES.index("rceil"))
_EXPONENT_BITS = tl.constexpr(0x7F800000)  # alone, they are infinity
_SMALLEST_SCALE = tl.constexpr(2.0**-126)
_ROUNDS_TO_INTEGER = tl.constexpr(1.5 * 2**23)  # added to a float32, it leaves the nearest integer in the low bits


@triton.jit
def _power_of_2(biased_exponent: tl.tensor) -> tl.tensor:
    return scale_values(tl.minimum(tl.maximum(biased_exponent, 0), 254).to(tl.uint8))


@triton.jit
def _scale_for(absmax_bits: tl.tensor, LARGEST: tl.constexpr, RULE: tl.constexpr) -> tl.tensor:
    largest = tl.full(absmax_bits.shape, LARGEST, tl.float32)
    scale = tl.div_rn(absmax_bits.to(tl.float32, bitcast=True), largest)
    if RULE == _FLOOR:
        scale = _power_of_2((absmax_bits >> 23) - (largest.to(tl.int32, bitcast=True) >> 23) + 127)
    elif RULE == _RCEIL:
        bits = scale.to(tl.int32, bitcast=True)
        scale = _power_of_2(tl.where(bits <= 0x400000, 0, (bits + 0x7FFFFF) >> 23))
    else:
        scale = tl.maximum(scale, _SMALLEST_SCALE)
    return scale


@triton.jit
def _rounded(scaled: tl.tensor, EPSILON: tl.constexpr, SMALLEST_NORMAL: tl.constexpr) -> tl.tensor:
    """The nearest code, ties to even, as a float32. An EPSILON of 0 stands for integer codes."""
    if EPSILON == 0:
        magic = _ROUNDS_TO_INTEGER
    else:
        power_of_2 = (scaled.to(tl.int32, bitcast=True) & _EXPONENT_BITS).to(tl.float32, bitcast=True)
        magic = tl.maximum(power_of_2, SMALLEST_NORMAL) * (EPSILON * _ROUNDS_TO_INTEGER)
    return (scaled + magic) - magic


@triton.jit
def _store_operand(
    values: tl.tensor,
    scale: tl.tensor,
    scales: tl.tensor | None,
    operand: tl.tensor,
    token: tl.tensor,
    width: tl.tensor,
    columns: tl.tensor,
    exists: tl.tensor,
    LARGEST: tl.constexpr,
    EPSILON: tl.constexpr,
    SMALLEST_NORMAL: tl.constexpr,
) -> None:
    scaled = tl.where(scale < float("inf"), tl.div_rn(values, scale), 0.0)
    scaled = tl.clamp(scaled, -LARGEST, LARGEST)
    if operand.dtype.element_ty.is_fp8():
        tl.store(operand + token * width + columns, scaled.to(operand.dtype.element_ty), mask=exists)
    elif operand.dtype.element_ty == tl.int8:
        bits = (scaled + _ROUNDS_TO_INTEGER).to(tl.int32, bitcast=True)
        if LARGEST > 127:  # two rows, for 256 * high + low + 128
            tl.store(operand + 2 * token * width + columns, (bits >> 8).to(tl.int8), mask=exists)
            tl.store(operand + (2 * token + 1) * width + columns, (bits ^ 128).to(tl.int8), mask=exists)
        else:
            tl.store(operand + token * width + columns, bits.to(tl.int8), mask=exists)
    else:
        codes = _rounded(scaled, EPSILON, SMALLEST_NORMAL)
        tl.store(operand + token * width + columns, codes * scale if scales is None else codes, mask=exists)


@triton.jit
def quantize_row(
    row: tl.tensor,
    scales: tl.tensor | None,
    operand: tl.tensor,
    token: tl.tensor,
    width: tl.tensor,
    RULE: tl.constexpr,
    LARGEST: tl.constexpr,
    EPSILON: tl.constexpr,
    SMALLEST_NORMAL: tl.constexpr,
) -> None:
    """What `quantize_tokens` does, for a kernel that holds a whole token with one scale."""
    columns = tl.arange(0, row.shape[0])[None, :]
    values = tl.where(columns < width, row[None, :].to(tl.float32), 0.0)
    absmax_bits = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)
    scale = tl.where(absmax_bits < _EXPONENT_BITS, _scale_for(absmax_bits, LARGEST, RULE), float("inf"))
    if scales is not None:
        tl.store(scales + token + tl.arange(0, 1), scale)
    exists = columns < width
    _store_operand(
        values, scale[:, None], scales, operand, token, width, columns, exists, LARGEST, EPSILON, SMALLEST_NORMAL
    )


@triton.jit(do_not_specialize=["token_stride", "group_stride"])
def quantize_tokens(
    x: tl.tensor,
    given_scales: tl.tensor | None,
    scales: tl.tensor | None,
    operand: tl.tensor | None,
    token_stride: tl.tensor,
    group_stride: tl.tensor,
    width: tl.tensor,
    groups: tl.tensor,
    group_size: tl.tensor,
    group_offset: tl.tensor,
    static_scale: tl.tensor | None,
    RULE: tl.constexpr,
    LARGEST: tl.constexpr,
    EPSILON: tl.constexpr,
    SMALLEST_NORMAL: tl.constexpr,
    GROUPS: tl.constexpr,
    SPAN: tl.constexpr,
    PART: tl.constexpr,
) -> None:
    """Quantizes each token. The grid is (tokens, tiles of GROUPS groups, programs that share out a group).

    Each program finds its groups' scales, SPAN inputs at a time, unless they are given. Then it rounds its own
    share, PART inputs at a time. Without `scales` to store, the operand gets the codes times their scale.
    """
    token = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    first_columns = group[:, None] * group_size - group_offset
    x += token * width

    if given_scales is not None:
        scale = tl.load(given_scales + token * groups + group, mask=group < groups, other=1.0)
    else:
        # Magnitudes order as their bits do, and NaN then comes out above infinity instead of being dropped.
        absmax_bits = tl.zeros((GROUPS,), tl.int32)
        for start in range(0, group_size, SPAN):
            within = start + tl.arange(0, SPAN)[None, :]
            columns = first_columns + within
            exists = (columns >= 0) & (columns < width) & (within < group_size)
            values = tl.load(x + columns, mask=exists, other=0.0).to(tl.float32)
            absmax_bits = tl.maximum(absmax_bits, tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1))
        scale = _scale_for(absmax_bits, LARGEST, RULE) if static_scale is None else static_scale
        scale = tl.where(absmax_bits < _EXPONENT_BITS, scale, float("inf"))
    if scales is not None and tl.program_id(2) == 0:
        tl.store(scales + token * token_stride + group * group_stride, scale, mask=group < groups)

    if operand is not None:
        scale = scale[:, None]
        for start in range(tl.program_id(2) * PART, group_size, tl.num_programs(2) * PART):
            within = start + tl.arange(0, PART)[None, :]
            columns = first_columns + within
            exists = (columns >= 0) & (columns < width) & (within < group_size)
            values = tl.load(x + columns, mask=exists, other=0.0).to(tl.float32)
            _store_operand(
                values, scale, scales, operand, token, width, columns, exists, LARGEST, EPSILON, SMALLEST_NORMAL
            )
