"""`x @ weight.T` for 4-bit weights, and for exact sums over groups. Codes are upcast in registers, tile by tile.

The conventions are those of triton_matmul.py. With CHUNKS above one, a tile has a leading dim for its chunks.
With IN_HALVES, which needs that dim, the even and the odd inputs each get a dot. The bytes then reach the tensor cores
in the order in which they lie, and shared memory gives them out many times faster.
"""

import triton
import triton.language as tl

from tpquant.formats import elements, format
from tpquant.kernels.cuda.problem import Layout
from tpquant.kernels.cuda.triton_elements import (
    INTERPRETED,
    block_exists,
    chunk_columns,
    dealt_in_runs,
    over_elements,
    row_starts,
    scale_row_starts,
    scale_values,
    upcast,
)
from tpquant.kernels.cuda.triton_matmul import dot, token_tile
from tpquant.kernels.cuda.triton_results import scaled_sums, store_tile

_MIDDLE_CODE = tl.constexpr(elements.MIDDLE_CODE)
_ZERO_POINT, _OFFSET, _FACTOR, _DIVISOR, _ROW_SCALE = (
    tl.constexpr(format.EXTRAS.index(kind))
    for kind in (format.ZERO_POINT, format.OFFSET, format.FACTOR, format.DIVISOR, format.ROW_SCALE)
)
_WHOLE_NUMBERS = tl.constexpr(2.0**23)  # from here up a float32 has no fraction, so adding it rounds

# Triton would take each byte into a register of its own. These programs keep four to a register.
_HALVES = tl.constexpr("""{
    .reg .b32 shifted;
    shr.u32 shifted, $2, 4;
    and.b32 $0, $2, 0x0F0F0F0F;
    and.b32 $1, shifted, 0x0F0F0F0F;
}""")
# As the low byte of a bfloat16, a code is added to 128.
_INT4_TO_BFLOAT16_PLUS_128 = tl.constexpr("""{
    prmt.b32 $0, $2, 0x43, 0x4140;
    prmt.b32 $1, $2, 0x43, 0x4342;
}""")
# The product puts the magnitude and the sign in their places, and 2^126 corrects the exponent's bias.
_FP4_TO_BFLOAT16 = tl.constexpr("""{
    .reg .b32 pair, factor, zero;
    mov.b32 factor, 0x7E807E80;
    mov.b32 zero, 0x80008000;
    prmt.b32 pair, $2, 0, 0x4140;
    mul.lo.u32 pair, pair, 0x1040;
    and.b32 pair, pair, 0x81C081C0;
    fma.rn.bf16x2 $0, pair, factor, zero;
    prmt.b32 pair, $2, 0, 0x4342;
    mul.lo.u32 pair, pair, 0x1040;
    and.b32 pair, pair, 0x81C081C0;
    fma.rn.bf16x2 $1, pair, factor, zero;
}""")


@triton.jit
def _load_codes(
    codes: tl.tensor,
    starts: tl.tensor,
    chunks: tl.tensor,
    layout: Layout,
    PER_LOAD: tl.constexpr,
    IS_PACKED: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
    BY_ELEMENT: tl.constexpr,
    IN_HALVES: tl.constexpr,
) -> tl.tuple:
    """An int8 for each code: one tile, or with IN_HALVES the even inputs' and the odd inputs'.

    `starts` and `layout` count loads: bytes, or lone halves of bytes if rows split any.
    """
    lanes = tl.arange(0, CHUNK // PER_LOAD)[None, :]
    columns, exists = chunk_columns(chunks, lanes, layout, CHUNK // PER_LOAD, BLOCK // PER_LOAD, BY_ELEMENT)
    places = starts + columns.to(tl.int64) * layout.col_stride
    if IS_PACKED and PER_LOAD == 1:
        values = ((tl.load(codes + (places >> 1), mask=exists, other=0) >> (places & 1) * 4) & 15).to(tl.int8)
    else:
        values = tl.load(codes + places, mask=exists, other=0)
    if PER_LOAD == 2:
        if INTERPRETED:
            even, odd = values & 15, (values >> 4) & 15
        else:
            even, odd = tl.inline_asm_elementwise(_HALVES, "=r,=r,r", [values], (tl.int8, tl.int8), True, 4)
        tiles = (even, odd) if IN_HALVES else (tl.interleave(even, odd),)
    else:
        tiles = (values,)
    return tiles


@triton.constexpr_function
def _integer_of(bits: int) -> tl.dtype:
    return tl.dtype(f"int{bits}")


@triton.jit
def _load_even_and_odd(
    x_rows: tl.tensor,
    has_row: tl.tensor,
    chunks: tl.tensor,
    layout: Layout,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
    BY_ELEMENT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Reads two inputs as one integer. `layout` counts such pairs."""
    OPERAND: tl.constexpr = x_rows.dtype.element_ty
    BITS: tl.constexpr = OPERAND.primitive_bitwidth
    lanes = tl.arange(0, CHUNK // 2)[None, :]
    columns, exists = chunk_columns(chunks, lanes, layout, CHUNK // 2, BLOCK // 2, BY_ELEMENT)
    pairs = tl.load(x_rows.to(tl.pointer_type(_integer_of(2 * BITS))) + columns, mask=exists & has_row, other=0)
    pairs = tl.trans(pairs, 0, 2, 1)
    even, odd = pairs.to(_integer_of(BITS)), (pairs >> BITS).to(_integer_of(BITS))
    return even.to(OPERAND, bitcast=True), odd.to(OPERAND, bitcast=True)


@triton.jit
def _dots(lefts: tl.tuple, rights: tl.tuple, sums: tl.tensor | None = None) -> tl.tensor:
    for index in tl.static_range(len(lefts)):
        sums = dot(lefts[index], rights[index], sums)
    return sums


@triton.jit
def _ones_like(tiles: tl.tuple) -> tl.tuple:
    return [tl.full(tile.shape, 1, tile.dtype) for tile in tiles]


@triton.constexpr_function
def _lift(dtype: tl.dtype) -> int:
    return 128 if dtype == tl.bfloat16 else 0


@triton.jit
def _as_floats(codes: tl.tensor, TO: tl.constexpr, IS_FP4: tl.constexpr) -> tl.tensor:
    """FP4's values, or int4's codes plus `_lift(TO)`."""
    if tl.bfloat16 == TO and not INTERPRETED:
        PROGRAM: tl.constexpr = _FP4_TO_BFLOAT16 if IS_FP4 else _INT4_TO_BFLOAT16_PLUS_128
        values = tl.inline_asm_elementwise(PROGRAM, "=r,=r,r", [codes], tl.bfloat16, is_pure=True, pack=4)
    elif IS_FP4:
        wide = codes.to(tl.int32)
        values = (((wide & 7) << 9 | (wide & 8) << 12).to(tl.int16).to(tl.float16, bitcast=True) * 16384).to(TO)
    else:
        values = (codes.to(tl.float32) + _lift(TO)).to(TO)
    return values


@triton.jit
def _load_blocks(
    scale_rows: tl.tensor,
    extra_rows: tl.tensor | None,
    blocks: tl.tensor,
    layout: Layout,
    extra_layout: Layout,
    BLOCK: tl.constexpr,
    EXTRA: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each block's scale, zero point and offset. The scale is zero for a block past the end."""
    exists = block_exists(blocks, layout, BLOCK)
    stored = tl.load(scale_rows + blocks * layout.scale_col_stride, mask=exists, other=0)
    if stored.dtype == tl.int8:
        scales = upcast(stored.to(tl.uint8, bitcast=True), tl.float32)
    else:
        scales = scale_values(stored).to(tl.float32)
    zeros, offsets = tl.full(scales.shape, _MIDDLE_CODE, tl.int32), tl.zeros_like(scales)
    if extra_rows is not None:
        extras = tl.load(extra_rows + blocks * extra_layout.scale_col_stride, mask=exists, other=0)
        if EXTRA == _ZERO_POINT:
            zeros = extras.to(tl.int32)
        elif EXTRA == _OFFSET:
            offsets = extras.to(tl.float32)
        elif EXTRA == _ROW_SCALE:  # the stored pair has a nested group's step and base
            scales, offsets = (stored & 255).to(tl.float32) * extras, (stored >> 8).to(tl.float32) * extras
            zeros *= 0
        else:
            scales *= _outer_factor(extras, EXTRA)
    return scales, zeros, offsets


@triton.jit
def _outer_factor(outer: tl.tensor, EXTRA: tl.constexpr) -> tl.tensor:
    return outer if EXTRA == _FACTOR else 1 / tl.maximum(outer, 2.0**-126)


@triton.jit
def _in_units(scales: tl.tensor, UNIT_BITS: tl.constexpr) -> tl.tensor:
    units = scales * 2.0**UNIT_BITS
    magic = tl.where(tl.abs(units) < _WHOLE_NUMBERS, tl.where(units < 0, -_WHOLE_NUMBERS, _WHOLE_NUMBERS), 0.0)
    return ((units + magic) - magic).to(tl.int32)


@triton.constexpr_function
def _scales_in_a_chunk(chunk: int, block: int, in_halves: bool) -> int:
    whole_blocks = chunk // block if block and chunk % block == 0 else 1
    # For a lone scale Triton would send all the codes through shared memory, so it is read four times.
    return max(whole_blocks, 4) if in_halves else whole_blocks


@triton.jit
def _inputs_in(chunks: tl.tensor, layout: Layout, CHUNK: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """How many of a chunk's lanes exist."""
    first, _ = chunk_columns(chunks, 0, layout, CHUNK, BLOCK, False)
    room = CHUNK
    if BLOCK % CHUNK:
        room = tl.minimum(CHUNK, BLOCK - chunks % ((BLOCK + CHUNK - 1) // CHUNK) * CHUNK)
    return tl.maximum(tl.minimum(first + room, layout.inputs) - tl.maximum(first, 0), 0)


@triton.jit(do_not_specialize=["tokens", "token_tiles", "steps"])
def grouped(
    x: tl.tensor,
    x_scales: tl.tensor | None,
    codes: tl.tensor,
    scale: tl.tensor,
    extra: tl.tensor | None,
    bias: tl.tensor | None,
    ends: tl.tensor | None,
    out: tl.tensor,
    tokens: tl.tensor,
    token_tiles: tl.tensor,
    steps: tl.tensor,
    first_load: tl.tensor,
    layout: Layout,
    load_layout: Layout,
    extra_layout: Layout,
    PER_LOAD: tl.constexpr,
    IS_PACKED: tl.constexpr,
    IS_FP4: tl.constexpr,
    EXTRA: tl.constexpr,
    OUTER_BY_ROW: tl.constexpr,
    SCALES_FIT_OPERAND: tl.constexpr,
    UNIT_BITS: tl.constexpr,
    LIMBS: tl.constexpr,
    BLOCK: tl.constexpr,
    BY_ELEMENT: tl.constexpr,
    IN_HALVES: tl.constexpr,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Computes one tile of the output. Scales multiply each chunk's sum, or with BY_ELEMENT the codes.

    The grid is one dim, of each tile of tokens within each tile of outputs.
    """
    expert, first_token, end_token = token_tile(
        tl.program_id(0) % token_tiles, tokens, ends, layout, ROWS // LIMBS, EXPERTS
    )
    if ends is not None and first_token >= end_token:
        return
    outputs = tl.program_id(0) // token_tiles * OUTPUTS + tl.arange(0, OUTPUTS)
    safe_outputs = (outputs % layout.outputs)[:, None]
    starts = row_starts(first_load, load_layout, expert, safe_outputs)
    scale_rows = scale_row_starts(scale, layout, expert, safe_outputs)
    extra_rows = None if extra is None or OUTER_BY_ROW else scale_row_starts(extra, extra_layout, expert, safe_outputs)
    rows = first_token * LIMBS + tl.arange(0, ROWS)
    x_rows, has_row = x + rows.to(tl.int64)[:, None] * layout.inputs, rows[:, None] < end_token * LIMBS

    OPERAND: tl.constexpr = x.dtype.element_ty
    SCALES: tl.constexpr = _scales_in_a_chunk(CHUNK, BLOCK, IN_HALVES) if BY_ELEMENT else 1
    WIDTH: tl.constexpr = CHUNK // 2 if IN_HALVES else CHUNK  # of a dot
    STACKED: tl.constexpr = (CHUNKS,) if CHUNKS > 1 else ()
    sums = tl.zeros(STACKED + (OUTPUTS, ROWS), tl.int64 if UNIT_BITS else tl.float32)  # noqa: RUF005
    for step in tl.range(steps, num_stages=STAGES):
        chunks = (
            step * CHUNKS + tl.arange(0, CHUNKS)[:, None, None] if CHUNKS > 1 else step + tl.zeros((1, 1), tl.int32)
        )
        lefts = _load_codes(
            codes, starts, chunks, load_layout, PER_LOAD, IS_PACKED, CHUNK, BLOCK, BY_ELEMENT, IN_HALVES
        )
        if IN_HALVES:
            rights = _load_even_and_odd(x_rows, has_row, chunks, load_layout, CHUNK, BLOCK, BY_ELEMENT)
        else:
            columns, exists = chunk_columns(chunks, tl.arange(0, CHUNK)[None, :], layout, CHUNK, BLOCK, BY_ELEMENT)
            right = tl.load(x_rows + columns, mask=exists & has_row, other=0.0)
            if CHUNKS > 1:
                lefts, rights = (dealt_in_runs(lefts[0], 4),), (tl.trans(dealt_in_runs(right, 4), 0, 2, 1),)
            else:
                rights = (tl.trans(right),)
        if SCALES > 1:
            runs = chunks * SCALES + tl.arange(0, SCALES)[None, :]
            blocks = runs // (BLOCK * SCALES // CHUNK) if BLOCK else runs * 0
        else:
            blocks = chunks // ((BLOCK + CHUNK - 1) // CHUNK) if BLOCK else chunks * 0
        scales, zeros, offsets = _load_blocks(scale_rows, extra_rows, blocks, layout, extra_layout, BLOCK, EXTRA)

        if UNIT_BITS:
            # With two limbs a code multiplies 256 * high + low + 128, and the low row takes the 128.
            part, code_sums = _dots(lefts, rights), _dots(lefts, _ones_like(rights))
            if IS_PACKED:
                part -= zeros * _dots(_ones_like(lefts), rights)
                code_sums -= zeros * _inputs_in(chunks, layout, CHUNK, BLOCK)
            if LIMBS == 2:
                part += code_sums * (rows[None, :] % 2 * 128)
            sums += part.to(tl.int64) * _in_units(scales, UNIT_BITS).to(tl.int64)
        elif BY_ELEMENT:
            for index in tl.static_range(len(lefts)):
                values = _as_floats(lefts[index], OPERAND, IS_FP4)
                if not IS_FP4:
                    values -= over_elements((zeros + _lift(OPERAND)).to(OPERAND), WIDTH)
                if SCALES_FIT_OPERAND:
                    values *= over_elements(scales.to(OPERAND), WIDTH)
                else:
                    values = values.to(tl.float32) * over_elements(scales, WIDTH) + over_elements(offsets, WIDTH)
                sums = dot(values.to(OPERAND), rights[index], sums)
        else:
            # Taken from the codes, the zero points would send the whole tile through shared memory.
            lefts = [_as_floats(left, OPERAND, IS_FP4) for left in lefts]
            part = _dots(lefts, rights)
            if not IS_FP4:
                x_sums = _dots(_ones_like(lefts), rights)
                part -= (zeros + _lift(OPERAND)).to(tl.float32) * x_sums
                if EXTRA == _OFFSET or EXTRA == _ROW_SCALE:  # noqa: SIM109  (Triton has no `in`)
                    sums += offsets * x_sums
            sums += part * scales

    if CHUNKS > 1:
        sums = tl.sum(sums, 0)
    if LIMBS == 2:
        high, low = tl.split(tl.reshape(sums, (OUTPUTS, ROWS // 2, 2)))
        sums = high * 256 + low
    if OUTER_BY_ROW:
        sums *= _outer_factor(tl.load(scale_row_starts(extra, extra_layout, expert, safe_outputs)), EXTRA)
    if UNIT_BITS and out.dtype.element_ty != tl.int64:
        tile_tokens = first_token + tl.arange(0, ROWS // LIMBS)[None, :]
        sums = scaled_sums(
            sums.to(tl.float32), tl.load(x_scales + tile_tokens, mask=tile_tokens < end_token), 2.0**-UNIT_BITS
        )
    store_tile(sums, None, None, None, bias, out, outputs, first_token, end_token, layout, 1, True)
