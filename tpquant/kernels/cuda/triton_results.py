"""Turns sums into results on the device, in the order of the reference's `finish`."""

import triton
import triton.language as tl

from tpquant.kernels import interface
from tpquant.kernels.cuda.problem import Layout
from tpquant.kernels.cuda.triton_elements import scale_row_starts, scale_values

_HUGE_SCALE = tl.constexpr(interface.HUGE_SCALE)


@triton.jit
def _joined_limbs(sums: tl.tensor, row_sums: tl.tensor, AS_INTEGER: tl.constexpr) -> tl.tensor:
    """Joins the sums of each token's two rows into those of its int16 codes, which are 256 * high + low + 128."""
    high, low = tl.split(tl.reshape(sums, (sums.shape[0], sums.shape[1] // 2, 2)))
    low += row_sums[:, None] * 128
    if AS_INTEGER:
        joined = high.to(tl.int64) * 256 + low
    else:
        # Both terms are exact floats, so their sum rounds as the int64 would, and takes half the registers.
        high += low >> 8
        joined = (high >> 12).to(tl.float32) * 2.0**20 + ((high & 4095) << 8 | low & 255).to(tl.float32)
    return joined


@triton.jit
def scaled_sums(sums: tl.tensor, x_scales: tl.tensor, row_scales: tl.tensor) -> tl.tensor:
    is_huge = x_scales > _HUGE_SCALE
    first, last = tl.where(is_huge, x_scales * (1 / _HUGE_SCALE), x_scales), tl.where(is_huge, _HUGE_SCALE, 1.0)
    return sums * first * row_scales * last


@triton.jit
def store_tile(
    sums: tl.tensor,
    row_sums: tl.tensor,
    x_scales: tl.tensor | None,
    scale_rows: tl.tensor,
    bias: tl.tensor | None,
    out: tl.tensor,
    outputs: tl.tensor,
    first_token: tl.tensor,
    end_token: tl.tensor,
    layout: Layout,
    LIMBS: tl.constexpr,
    IS_SCALED: tl.constexpr,
) -> None:
    """Scales and stores `sums`, which is `[outputs, rows of the operand]`. An int64 `out` takes them unscaled."""
    tokens = first_token + tl.arange(0, sums.shape[1] // LIMBS)
    has_token, has_output = tokens < end_token, outputs < layout.outputs
    if LIMBS == 2:
        sums = _joined_limbs(sums, row_sums, out.dtype.element_ty == tl.int64)
    if out.dtype.element_ty != tl.int64:
        sums = sums.to(tl.float32)
        if not IS_SCALED:
            row_scales = scale_values(tl.load(scale_rows))[:, None]
            if x_scales is not None:
                sums = scaled_sums(sums, tl.load(x_scales + tokens, mask=has_token)[None, :], row_scales)
            else:
                sums *= row_scales
        if bias is not None:
            sums += tl.load(bias + outputs, mask=has_output).to(tl.float32)[:, None]
    places = tokens[None, :].to(tl.int64) * layout.outputs + outputs[:, None]
    tl.store(out + places, sums, mask=has_token[None, :] & has_output[:, None])


@triton.jit
def finish_sums(
    sums: tl.tensor,
    x_scales: tl.tensor | None,
    scale: tl.tensor,
    bias: tl.tensor | None,
    ends: tl.tensor | None,
    out: tl.tensor,
    layout: Layout,
    UNIT_BITS: tl.constexpr,
    SPLITS: tl.constexpr,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """Adds `sums[SPLITS, tokens, outputs]` in order, scales them if they are integers, and adds the bias.

    The grid is (tokens, tiles of OUTPUTS outputs).
    """
    token, outputs = tl.program_id(0), tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    places, exists = token.to(tl.int64) * layout.outputs + outputs, outputs < layout.outputs
    split_stride = tl.num_programs(0).to(tl.int64) * layout.outputs
    total = tl.load(sums + places, mask=exists)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(sums + split * split_stride + places, mask=exists)

    if sums.dtype.element_ty == tl.int64 and out.dtype.element_ty != tl.int64:
        expert = tl.zeros((), tl.int32)
        if ends is not None:
            experts = tl.arange(0, EXPERTS)
            each_end = tl.load(ends + experts, mask=experts < layout.experts, other=2**31 - 1)
            expert = tl.sum((each_end <= token).to(tl.int32))
        if UNIT_BITS:
            row_scales = 2.0**-UNIT_BITS
        else:
            rows = scale_row_starts(scale, layout, tl.minimum(expert, layout.experts - 1), outputs)
            row_scales = scale_values(tl.load(rows, exists))
        x_scale = tl.load(x_scales + token, mask=expert < layout.experts, other=0)  # a token with no expert stays zero
        total = scaled_sums(total.to(tl.float32), x_scale, row_scales)
    if bias is not None:
        total += tl.load(bias + outputs, mask=exists).to(tl.float32)
    tl.store(out + places, total, mask=exists)
