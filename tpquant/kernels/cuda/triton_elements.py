"""Reads a weight's codes and scales on the device.

Triton has no E8M0 type, and no e4m3 type before compute capability 8.9. Both then arrive as uint8, except that
e4m3 scales arrive as int8.
"""

import triton
import triton.language as tl

from tpquant.kernels.cuda.problem import Layout

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

# Four int8 codes to four bfloat16: 128 plus the low seven bits, less 128 or, if the sign bit is set, 256.
_INT8_TO_BFLOAT16 = tl.constexpr("""{
    .reg .b32 pair, low, sign, minus_one;
    mov.b32 minus_one, 0xBF80BF80;
    prmt.b32 pair, 0x43, $2, 0x0504;
    and.b32 low, pair, 0xFF7FFF7F;
    and.b32 sign, pair, 0xFF80FF80;
    fma.rn.bf16x2 $0, sign, minus_one, low;
    prmt.b32 pair, 0x43, $2, 0x0706;
    and.b32 low, pair, 0xFF7FFF7F;
    and.b32 sign, pair, 0xFF80FF80;
    fma.rn.bf16x2 $1, sign, minus_one, low;
}""")
# Four e4m3 codes to four bfloat16: move the bits into place, and multiply by 2^120 to correct the exponent's bias.
_E4M3_TO_BFLOAT16 = tl.constexpr("""{
    .reg .b32 pair, factor, zero;
    mov.b32 factor, 0x7B807B80;
    mov.b32 zero, 0x80008000;
    prmt.b32 pair, $2, 0, 0x9180;
    shl.b32 pair, pair, 4;
    and.b32 pair, pair, 0x87F087F0;
    fma.rn.bf16x2 $0, pair, factor, zero;
    prmt.b32 pair, $2, 0, 0xB3A2;
    shl.b32 pair, pair, 4;
    and.b32 pair, pair, 0x87F087F0;
    fma.rn.bf16x2 $1, pair, factor, zero;
}""")


@triton.jit
def upcast(codes: tl.tensor, TO: tl.constexpr) -> tl.tensor:
    """Codes as a dot with an operand of type `TO` takes them. Every float type holds every code exactly."""
    if TO.primitive_bitwidth == 8:
        values = codes
    elif codes.dtype == tl.float8e5:
        values = codes.to(tl.float16).to(TO)
    elif tl.bfloat16 == TO and not INTERPRETED:  # Triton's own conversions can go through a slow unit
        PROGRAM: tl.constexpr = _INT8_TO_BFLOAT16 if codes.dtype == tl.int8 else _E4M3_TO_BFLOAT16
        stored = codes.to(tl.int8, bitcast=True)
        values = tl.inline_asm_elementwise(PROGRAM, "=r,=r,r", [stored], tl.bfloat16, is_pure=True, pack=4)
    elif codes.dtype == tl.int8:
        values = codes.to(TO)
    elif codes.dtype == tl.uint8:
        moved = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4001
        values = (moved.to(tl.int16).to(tl.float16, bitcast=True) * 256).to(TO)
    else:
        values = codes.to(tl.float16).to(TO)
    return values


@triton.jit
def scale_values(stored: tl.tensor) -> tl.tensor:
    if stored.dtype == tl.uint8:
        # Byte 0 is 2^-127, a subnormal.
        stored = tl.maximum(stored.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    return stored


@triton.jit
def row_starts(codes: tl.tensor, layout: Layout, expert: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return codes + expert.to(tl.int64) * layout.expert_stride + rows.to(tl.int64) * layout.row_stride


@triton.jit
def scale_row_starts(scale: tl.tensor, layout: Layout, expert: tl.tensor, rows: tl.tensor) -> tl.tensor:
    matrix = scale + ((expert + layout.expert_offset) // layout.expert_block).to(tl.int64) * layout.scale_expert_stride
    return matrix + (rows + layout.row_offset) // layout.row_block * layout.scale_row_stride


@triton.jit
def chunk_columns(
    chunk: tl.tensor,
    lanes: tl.tensor,
    layout: Layout,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
    MAY_JOIN_BLOCKS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The inputs at `lanes` of a chunk, and which of them exist.

    Chunks start where the first scale block does, and none holds part of a block beside another block. Only with
    MAY_JOIN_BLOCKS does one hold several whole blocks.
    """
    if BLOCK == 0:
        columns = chunk * CHUNK + lanes
        exists = columns < layout.inputs
    elif BLOCK % CHUNK == 0 or (MAY_JOIN_BLOCKS and CHUNK % BLOCK == 0):
        columns = chunk * CHUNK + lanes - layout.col_offset
        exists = (columns >= 0) & (columns < layout.inputs)
    else:
        CHUNKS_IN_BLOCK: tl.constexpr = (BLOCK + CHUNK - 1) // CHUNK
        within = chunk % CHUNKS_IN_BLOCK * CHUNK + lanes
        columns = chunk // CHUNKS_IN_BLOCK * BLOCK + within - layout.col_offset
        exists = (columns >= 0) & (columns < layout.inputs) & (within < BLOCK)
    return columns, exists


@triton.jit
def block_exists(block: tl.tensor, layout: Layout, BLOCK: tl.constexpr) -> tl.tensor:
    return block * BLOCK < layout.col_offset + layout.inputs


@triton.jit
def over_elements(by_block: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """Repeats `[..., blocks of a chunk]` so that it broadcasts against `[..., CHUNK]`."""
    if by_block.shape[-1] > 1 and by_block.shape[-1] < CHUNK:
        repeated, _ = tl.broadcast(tl.expand_dims(by_block, -1), tl.arange(0, CHUNK // by_block.shape[-1]))
        by_block = tl.reshape(repeated, by_block.shape[:-1] + (CHUNK,))  # noqa: RUF005  (Triton has no starred items)
    return by_block


@triton.jit
def dealt_in_runs(tile: tl.tensor, RUNS: tl.constexpr) -> tl.tensor:
    """Reorders the last dim, by taking four elements from each of its RUNS parts in turn.

    A dot deals that dim out to its threads in fours or eights, so each thread now gets whole runs.
    """
    CHUNKS: tl.constexpr = tile.shape[0]
    runs = tl.reshape(tile, (CHUNKS, tile.shape[1], RUNS, tile.shape[2] // (4 * RUNS), 4))
    return tl.reshape(tl.permute(runs, 0, 1, 3, 2, 4), tile.shape)


@triton.jit
def scaled_codes(
    codes: tl.tensor, scale_rows: tl.tensor, chunk: tl.tensor, layout: Layout, TO: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The values of a tile of codes `[..., CHUNK]`, for a chunk that holds several whole blocks."""
    BLOCKS: tl.constexpr = codes.shape[-1] // BLOCK
    blocks = chunk * BLOCKS + tl.arange(0, BLOCKS)
    stored = tl.load(scale_rows + blocks * layout.scale_col_stride, mask=block_exists(blocks, layout, BLOCK), other=0)
    IN: tl.constexpr = tl.bfloat16 if stored.dtype == tl.uint8 and tl.bfloat16 == TO else tl.float32
    factors, _ = tl.broadcast(tl.expand_dims(scale_values(stored).to(IN), -1), tl.arange(0, BLOCK))
    return (upcast(codes, IN) * tl.reshape(factors, codes.shape)).to(TO)


@triton.jit
def decode_rows(
    codes: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    layout: Layout,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    """Dequantizes a weight. The grid is (rows, groups of CHUNKS chunks), and a chunk lies in one block."""
    row, expert = tl.program_id(0), tl.zeros((), tl.int32)
    chunks = tl.program_id(1) * CHUNKS + tl.arange(0, CHUNKS)[:, None]
    columns, exists = chunk_columns(chunks, tl.arange(0, CHUNK)[None, :], layout, CHUNK, BLOCK, False)
    stored = tl.load(row_starts(codes, layout, expert, row) + columns.to(tl.int64) * layout.col_stride, mask=exists)
    scale_row = scale_row_starts(scale, layout, expert, row)
    if BLOCK:
        blocks = chunks // ((BLOCK + CHUNK - 1) // CHUNK)
        factors = tl.load(scale_row + blocks * layout.scale_col_stride, mask=block_exists(blocks, layout, BLOCK))
    else:
        factors = tl.load(scale_row)
    values = upcast(stored, tl.bfloat16).to(tl.float32) * scale_values(factors)
    tl.store(out + row.to(tl.int64) * layout.inputs + columns, values, mask=exists)


@triton.jit
def sum_rows(codes: tl.tensor, out: tl.tensor, layout: Layout, CHUNK: tl.constexpr) -> None:
    """Adds up each row of int8 codes. The grid is (rows,)."""
    row = tl.program_id(0)
    start = row_starts(codes, layout, tl.zeros((), tl.int32), row)
    sums = tl.zeros((CHUNK,), tl.int32)
    for first in range(0, layout.inputs, CHUNK):
        columns = first + tl.arange(0, CHUNK)
        sums += tl.load(start + columns.to(tl.int64) * layout.col_stride, mask=columns < layout.inputs, other=0)
    tl.store(out + row, tl.sum(sums))
