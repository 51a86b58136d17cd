"""`x @ weight.T` on the GPU. The weight is each dot's left operand, so that its codes are upcast in registers.

`x` is the operand that choice.py names, with LIMBS rows for each token. Its scales are `[groups, scale_pitch]`.
BLOCK and GROUP are the inputs that share a scale of the weight and of `x`, where 0 is all of them. With SPLITS above
one, `out` is `[SPLITS, tokens, outputs]`. With `ends` the weight is a stack, and EXPERTS a power of two that covers it.
With `pairs` the weight is nested, and `first_run`, `nested_layout`, NESTED_BLOCK and RUN are for triton_nested.py.
"""

import triton
import triton.language as tl

from tpquant.kernels.cuda.problem import Layout
from tpquant.kernels.cuda.triton_elements import (
    block_exists,
    chunk_columns,
    dealt_in_runs,
    row_starts,
    scale_row_starts,
    scale_values,
    scaled_codes,
    upcast,
)
from tpquant.kernels.cuda.triton_nested import nested_tile
from tpquant.kernels.cuda.triton_results import store_tile

_UNSPECIALIZED = ["tokens", "scale_pitch", "steps"]


@triton.jit
def token_tile(
    tile: tl.tensor,
    tokens: tl.tensor,
    ends: tl.tensor | None,
    layout: Layout,
    TOKENS: tl.constexpr,
    EXPERTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's expert, its first token, and the end of that expert's tokens. Each expert starts a new tile."""
    if ends is None:
        expert, first, end = tl.zeros((), tl.int32), tile * TOKENS, tokens
    else:
        experts = tl.arange(0, EXPERTS)
        exists = experts < layout.experts
        starts = tl.maximum(tl.load(ends + experts - 1, mask=exists & (experts > 0), other=0), 0).to(tl.int32)
        stops = tl.minimum(tl.load(ends + experts, mask=exists, other=0), tokens).to(tl.int32)
        tile_counts = tl.cdiv(tl.maximum(stops - starts, 0), TOKENS)
        tiles_into_expert = tile - (tl.cumsum(tile_counts, 0) - tile_counts)
        is_ours = (tiles_into_expert >= 0) & (tiles_into_expert < tile_counts)
        expert = tl.sum(tl.where(is_ours, experts, 0))
        first = tl.sum(tl.where(is_ours, starts + tiles_into_expert * TOKENS, 0))
        end = tl.sum(tl.where(is_ours, stops, 0))
    return expert, first, end


@triton.jit
def _group_of(block: tl.tensor, layout: Layout, BLOCK: tl.constexpr, GROUP: tl.constexpr) -> tl.tensor:
    """The group of `x` that holds a block of the weight. Joined weights can have several blocks in one."""
    if GROUP == BLOCK:
        group = block
    elif GROUP == 0:
        group = block * 0
    else:
        group = (tl.maximum(block * BLOCK - layout.col_offset, 0) + layout.group_offset) // GROUP
    return group


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, sums: tl.tensor | None = None) -> tl.tensor:
    if left.dtype == tl.int8:
        sums = tl.dot(left, right, sums, out_dtype=tl.int32)
    elif left.dtype.is_fp8() and sums is not None:
        # FP8 tensor cores keep few bits in their sums, so each chunk's is added in float32.
        sums = tl.dot(left, right, sums, max_num_imprecise_acc=left.shape[-1])
    elif left.dtype == tl.float32:
        sums = tl.dot(left, right, sums, input_precision="tf32x3")
    else:
        sums = tl.dot(left, right, sums)
    return sums


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def few_tokens(
    x: tl.tensor,
    x_scales: tl.tensor | None,
    codes: tl.tensor,
    pairs: tl.tensor | None,
    scale: tl.tensor,
    bias: tl.tensor | None,
    ends: tl.tensor | None,
    out: tl.tensor,
    tokens: tl.tensor,
    scale_pitch: tl.tensor,
    steps: tl.tensor,
    layout: Layout,
    first_run: tl.tensor | None,
    nested_layout: Layout | None,
    NESTED_BLOCK: tl.constexpr,
    RUN: tl.constexpr,
    LIMBS: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    SCALES_ELEMENTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
    SPLITS: tl.constexpr,
    STAGES: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    """A GEMM of many small programs, whose warps each take a chunk of a step, to keep enough loads in flight.

    The grid is (tiles of outputs, tiles of tokens, SPLITS).
    """
    expert, first_token, end_token = token_tile(tl.program_id(1), tokens, ends, layout, ROWS // LIMBS, EXPERTS)
    if ends is not None and first_token >= end_token:
        return
    outputs = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    safe_outputs = outputs % layout.outputs  # rows past the last are read from the first, and never stored
    code_rows = row_starts(codes, layout, expert, safe_outputs)[None, :, None]
    scale_rows = scale_row_starts(scale, layout, expert, safe_outputs)
    rows = first_token * LIMBS + tl.arange(0, ROWS)
    x_rows, has_row = x + rows.to(tl.int64)[None, :, None] * layout.inputs, (rows < end_token * LIMBS)[None, :, None]
    lanes = tl.arange(0, CHUNK)[None, None, :]

    OPERAND: tl.constexpr = x.dtype.element_ty
    sums = tl.zeros((CHUNKS, OUTPUTS, ROWS), tl.int32 if tl.int8 == OPERAND and not BLOCK else tl.float32)
    row_sums = tl.zeros((CHUNKS, OUTPUTS, 8), tl.int32)
    for step in tl.range(tl.program_id(2) if SPLITS > 1 else 0, steps, SPLITS, num_stages=STAGES):
        chunks = step * CHUNKS + tl.arange(0, CHUNKS)[:, None, None]
        columns, exists = chunk_columns(chunks, lanes, layout, CHUNK, BLOCK, SCALES_ELEMENTS)
        if pairs is None:
            left = tl.load(code_rows + columns.to(tl.int64) * layout.col_stride, mask=exists, other=0.0)
        else:
            weight_rows = safe_outputs[None, :, None]
            left = nested_tile(
                codes, pairs, first_run, nested_layout, expert, weight_rows, chunks, CHUNK, NESTED_BLOCK, RUN
            )
        right = tl.load(x_rows + columns, mask=exists & has_row, other=0.0)
        if RUN > 1:  # each thread then expands whole words, in the registers from which it multiplies
            left, right = dealt_in_runs(left, CHUNK // 16), dealt_in_runs(right, CHUNK // 16)
        right = tl.trans(right, 0, 2, 1)
        if SCALES_ELEMENTS:
            sums = dot(scaled_codes(left, scale_rows[None, :, None], chunks, layout, OPERAND, BLOCK), right, sums)
        elif BLOCK:
            blocks = (step * CHUNKS + tl.arange(0, CHUNKS)[:, None]) // ((BLOCK + CHUNK - 1) // CHUNK)
            has_block = block_exists(blocks, layout, BLOCK)
            stored = tl.load(scale_rows[None, :] + blocks * layout.scale_col_stride, mask=has_block, other=0)
            factors = scale_values(stored)[:, :, None]
            if x_scales is not None:
                places = _group_of(blocks, layout, BLOCK, GROUP) * scale_pitch + rows[None, :]
                factors *= tl.load(x_scales + places, mask=has_block & (rows < end_token)[None, :], other=0)[:, None, :]
            sums += dot(upcast(left, OPERAND), right) * factors
        else:
            left = upcast(left, OPERAND)
            sums = dot(left, right, sums)
            if LIMBS == 2:
                row_sums = dot(left, tl.full((CHUNKS, CHUNK, 8), 1, tl.int8), row_sums)

    if SPLITS > 1:
        out += tl.program_id(2).to(tl.int64) * tokens * layout.outputs
    sums, row_sums = tl.sum(sums, 0), tl.max(tl.sum(row_sums, 0), 1)
    store_tile(
        sums, row_sums, x_scales, scale_rows, bias, out, outputs, first_token, end_token, layout, LIMBS, BLOCK > 0
    )


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def many_tokens(
    x: tl.tensor,
    x_scales: tl.tensor | None,
    codes: tl.tensor,
    pairs: tl.tensor | None,
    scale: tl.tensor,
    bias: tl.tensor | None,
    ends: tl.tensor | None,
    out: tl.tensor,
    tokens: tl.tensor,
    scale_pitch: tl.tensor,
    known_row_sums: tl.tensor | None,
    steps: tl.tensor,
    layout: Layout,
    first_run: tl.tensor | None,
    nested_layout: Layout | None,
    NESTED_BLOCK: tl.constexpr,
    RUN: tl.constexpr,
    LIMBS: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    SCALES_ELEMENTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
    SPLITS: tl.constexpr,
    STAGES: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    """A tiled GEMM. With TMA, `x` and `codes` are tensor descriptors.

    The grid is (tiles of tokens, tiles of outputs, SPLITS), so that programs that run together share their weights.
    """
    expert, first_token, end_token = token_tile(tl.program_id(0), tokens, ends, layout, ROWS // LIMBS, EXPERTS)
    if ends is not None and first_token >= end_token:
        return
    first_output = tl.program_id(1) * OUTPUTS
    outputs = first_output + tl.arange(0, OUTPUTS)
    safe_outputs = outputs % layout.outputs
    scale_rows = scale_row_starts(scale, layout, expert, safe_outputs)
    rows = first_token * LIMBS + tl.arange(0, ROWS)
    has_row = rows < end_token * LIMBS

    OPERAND: tl.constexpr = x.dtype if TMA else x.dtype.element_ty
    sums = tl.zeros((OUTPUTS, ROWS), tl.int32 if tl.int8 == OPERAND and not BLOCK else tl.float32)
    row_sums = tl.zeros((OUTPUTS, 16), tl.int32)
    for chunk in tl.range(tl.program_id(2) if SPLITS > 1 else 0, steps, SPLITS, num_stages=STAGES):
        if TMA:
            first_column = chunk * CHUNK - layout.col_offset if BLOCK else chunk * CHUNK
            left, right = codes.load([first_output, first_column]), x.load([first_token * LIMBS, first_column])
        else:
            columns, exists = chunk_columns(chunk, tl.arange(0, CHUNK)[None, :], layout, CHUNK, BLOCK, SCALES_ELEMENTS)
            weight_rows = safe_outputs[:, None]
            if pairs is None:
                code_rows = row_starts(codes, layout, expert, weight_rows)
                left = tl.load(code_rows + columns.to(tl.int64) * layout.col_stride, mask=exists, other=0.0)
            else:
                left = nested_tile(
                    codes, pairs, first_run, nested_layout, expert, weight_rows, chunk, CHUNK, NESTED_BLOCK, RUN
                )
            x_rows = x + rows.to(tl.int64)[:, None] * layout.inputs
            right = tl.load(x_rows + columns, mask=exists & has_row[:, None], other=0.0)
        if SCALES_ELEMENTS:
            sums = dot(scaled_codes(left, scale_rows[:, None], chunk, layout, OPERAND, BLOCK), right.T, sums)
        elif BLOCK:
            block = chunk // ((BLOCK + CHUNK - 1) // CHUNK)
            factors = scale_values(tl.load(scale_rows + block * layout.scale_col_stride))[:, None]
            if x_scales is not None:
                places = _group_of(block, layout, BLOCK, GROUP) * scale_pitch + rows
                factors *= tl.load(x_scales + places, mask=has_row, other=0)[None, :]
            sums += dot(upcast(left, OPERAND), right.T) * factors
        else:
            left = upcast(left, OPERAND)
            sums = dot(left, right.T, sums)
            if LIMBS == 2 and known_row_sums is None:
                row_sums = dot(left, tl.full((CHUNK, 16), 1, tl.int8), row_sums)

    if SPLITS > 1:
        out += tl.program_id(2).to(tl.int64) * tokens * layout.outputs
    row_sums = tl.max(row_sums, 1) if known_row_sums is None else tl.load(known_row_sums + safe_outputs)
    store_tile(
        sums, row_sums, x_scales, scale_rows, bias, out, outputs, first_token, end_token, layout, LIMBS, BLOCK > 0
    )
