"""One Triton kernel for `x @ weight.T`, with any scale grid and for stacks of experts. Importing it needs Triton.

FP8 codes are widened by moving their bits, so that the kernel also runs on GPUs that have no FP8.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tpquant.kernels.spec import LinearSpec

# How the elements behind a pointer are to be read.
_PLAIN, _E4M3, _E5M2, _E8M0 = map(tl.constexpr, range(4))
_KINDS = {torch.float8_e4m3fn: _E4M3.value, torch.float8_e5m2: _E5M2.value, torch.float8_e8m0fnu: _E8M0.value}
# Finer blocks, such as a transposed weight's, are applied to each element in float32. The input is then floats.
FINEST_TILED_BLOCK = tl.constexpr(32)
_OPERANDS = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


@triton.jit
def _values(stored: tl.tensor, KIND: tl.constexpr, OPERAND: tl.constexpr) -> tl.tensor:
    if KIND == _E4M3:
        stored = ((stored.to(tl.int16) << 7) & -0x4001).to(tl.int16).to(tl.float16, bitcast=True) * 256
    elif KIND == _E5M2:
        stored = (stored.to(tl.int16) << 8).to(tl.int16).to(tl.float16, bitcast=True)
    return stored.to(OPERAND)


@triton.jit
def _scales(stored: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == _E8M0:
        stored = tl.maximum((stored.to(tl.int32) & 255) << 23, 1 << 22).to(tl.float32, bitcast=True)
    return stored


@triton.jit
def kernel(
    x: tl.tensor, x_scales: tl.tensor, codes: tl.tensor, scale: tl.tensor,
    bias: tl.tensor, ends: tl.tensor, out: tl.tensor,
    # Annotated as int, these would not be specialized on being 1, and loads would not be vectors.
    tokens: tl.tensor, outputs: tl.tensor, inputs: tl.tensor, groups: tl.tensor, steps: tl.tensor,
    codes_stride_e: tl.tensor, codes_stride_n: tl.tensor, codes_stride_k: tl.tensor,
    scale_stride_e: tl.tensor, scale_stride_n: tl.tensor, scale_stride_k: tl.tensor,
    expert_block: tl.tensor, expert_offset: tl.tensor, row_block: tl.tensor, row_offset: tl.tensor,
    col_offset: tl.tensor, group_offset: tl.tensor,
    COL_BLOCK: tl.constexpr, GROUP: tl.constexpr,
    X_KIND: tl.constexpr, CODE_KIND: tl.constexpr, SCALE_KIND: tl.constexpr, OPERAND: tl.constexpr,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
) -> None:  # fmt: skip
    expert = tl.program_id(2).to(tl.int64)
    first, last = tl.program_id(0).to(tl.int64) * TILE_M, tokens
    if ends is not None:
        first += tl.load(ends + expert - 1, mask=expert > 0, other=0)
        last = tl.load(ends + expert)
    if first < last:
        m = first + tl.arange(0, TILE_M)
        n = tl.program_id(1).to(tl.int64) * TILE_N + tl.arange(0, TILE_N)
        has_m, has_n = m < last, n < outputs
        x_rows = x + m[:, None] * inputs
        code_rows = codes + expert * codes_stride_e + n[None, :] * codes_stride_n
        sums = tl.zeros((TILE_M, TILE_N), tl.int32 if scale is None else tl.float32)
        if scale is not None:
            scale += (expert + expert_offset) // expert_block * scale_stride_e
            scale_rows = scale + (n + row_offset) // row_block * scale_stride_n
        for step in range(steps):
            # A tile never crosses into the next block, so that one scale covers it.
            if COL_BLOCK >= FINEST_TILED_BLOCK:
                block = step // tl.cdiv(COL_BLOCK, TILE_K)
                within = step % tl.cdiv(COL_BLOCK, TILE_K) * TILE_K + tl.arange(0, TILE_K)
                k = block * COL_BLOCK - col_offset + within
                has_k = (k >= 0) & (k < inputs) & (within < COL_BLOCK)
            else:
                k = step * TILE_K + tl.arange(0, TILE_K)
                has_k = k < inputs
            left = tl.load(x_rows + k[None, :], mask=has_m[:, None] & has_k[None, :], other=0)
            right = tl.load(code_rows + k[:, None] * codes_stride_k, mask=has_k[:, None] & has_n[None, :], other=0)
            left, right = _values(left, X_KIND, OPERAND), _values(right, CODE_KIND, OPERAND)
            if scale is None:
                sums = tl.dot(left, right, sums, out_dtype=tl.int32)
            elif COL_BLOCK > 0 and COL_BLOCK < FINEST_TILED_BLOCK:
                blocks = (k[:, None] + col_offset) // COL_BLOCK * scale_stride_k
                each = tl.load(scale_rows[None, :] + blocks, mask=has_k[:, None] & has_n[None, :], other=0)
                sums = tl.dot(left, right * _scales(each, SCALE_KIND), sums, input_precision="tf32x3")
            elif COL_BLOCK:
                part = tl.dot(left, right, input_precision="tf32x3")
                if x_scales is not None:
                    group = (tl.maximum(block * COL_BLOCK - col_offset, 0) + group_offset) // GROUP
                    part *= tl.load(x_scales + m * groups + group, mask=has_m, other=0)[:, None]
                own = _scales(tl.load(scale_rows + block * scale_stride_k, mask=has_n, other=0), SCALE_KIND)
                sums += part * own[None, :]
            else:
                sums = tl.dot(left, right, sums, input_precision="tf32x3")
        if scale is not None and not COL_BLOCK:
            if x_scales is not None:
                sums *= tl.load(x_scales + m, mask=has_m, other=0)[:, None]
            sums *= _scales(tl.load(scale_rows, mask=has_n, other=0), SCALE_KIND)[None, :]
        if bias is not None:
            sums += tl.load(bias + n, mask=has_n, other=0).to(tl.float32)[None, :]
        tl.store(out + m[:, None] * outputs + n[None, :], sums, mask=has_m[:, None] & has_n[None, :])


def matmul(
    x: Tensor,
    x_scales: Tensor | None,
    codes: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    spec: LinearSpec,
    dtype: torch.dtype,
    experts: tuple[Tensor, int, int] | None = None,
) -> Tensor:
    """`x` is `[tokens, inputs]`: floats, or codes with `x_scales`. With no `scale`, both are int8 and sums int32.

    `experts` is for a stack of weights: where each one's tokens end, and the stack's block size and offset.
    """
    (tokens, inputs), outputs = x.shape, codes.shape[-2]
    ends, expert_block, expert_offset = experts or (None, 0, 0)
    if not tokens * inputs * outputs:
        zeros = x.new_zeros((tokens, outputs), dtype=dtype)
        return zeros if bias is None else zeros + bias.to(dtype)
    out = (x.new_empty if ends is None else x.new_zeros)((tokens, outputs), dtype=dtype)
    col_block = 0 if scale is None else spec.col_block
    is_fine = 0 < col_block < FINEST_TILED_BLOCK.value
    # Every 8-bit code is exact in each of the float types.
    operand = tl.int8 if scale is None else tl.float32 if is_fine else _OPERANDS.get(x.dtype, tl.float16)
    tiled_block = 0 if is_fine else col_block
    tile_m, tile_n, tile_k = _tiles(tokens, outputs, tiled_block, operand == tl.float32)
    blocks, span = (triton.cdiv(spec.col_offset + inputs, col_block), col_block) if tiled_block else (1, inputs)
    spanning = 1 << 30
    grid = triton.cdiv(tokens, tile_m), triton.cdiv(outputs, tile_n), 1 if ends is None else len(codes)
    with torch.cuda.device_of(x):
        kernel[grid](
            *(_stored(part) for part in (x.contiguous(), _dense(x_scales), codes, scale, _dense(bias), _dense(ends))),
            out, tokens, outputs, inputs, 1 if x_scales is None else x_scales.shape[-1],
            blocks * triton.cdiv(span, tile_k), *_strides(codes), *_strides(scale),
            expert_block or spanning, expert_offset, spec.row_block or spanning, spec.row_offset,
            spec.col_offset, spec.group_offset,
            COL_BLOCK=col_block, GROUP=spec.group or spanning,
            X_KIND=_kind(x), CODE_KIND=_kind(codes), SCALE_KIND=_kind(scale),
            OPERAND=operand,
            TILE_M=tile_m, TILE_N=tile_n, TILE_K=tile_k, num_warps=8 if tile_m > 64 else 4, num_stages=3,
            enable_fp_fusion=True,
        )  # fmt: skip
    return out


def _tiles(tokens: int, outputs: int, col_block: int, is_float32: bool) -> tuple[int, int, int]:
    """At few tokens the time goes to reading the weight, which wants many programs with long rows."""
    if tokens <= 16:
        tile_m, tile_n, tile_k = 16, 32 if outputs >= 8192 else 16, 256
    else:
        tile_m, tile_n, tile_k = (64, 64, 128) if tokens <= 256 else (128, 128, 64)
    tile_k //= 2 if is_float32 else 1  # float32 tiles must fit in shared memory too
    return tile_m, tile_n, min(tile_k, triton.next_power_of_2(col_block)) if col_block else tile_k


def _kind(tensor: Tensor | None) -> int:
    return _PLAIN.value if tensor is None else _KINDS.get(tensor.dtype, _PLAIN.value)


def _stored(tensor: Tensor | None) -> Tensor | None:
    return tensor.view(torch.int8) if tensor is not None and tensor.itemsize == 1 else tensor


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _strides(tensor: Tensor | None) -> tuple[int, ...]:
    return (0, 0, 0, *(() if tensor is None else tensor.stride()))[-3:]
