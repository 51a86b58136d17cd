"""Expands nested 4-bit weights to the int8 codes that they stand for, which the int8 GEMMs then multiply.

A group's pair is an int16, with its step in the low byte and its base in the high one. RUN is how many codes are read
together: 32 if rows and groups start at multiples of 16 bytes, and else 1. The layout here counts such runs, and its
scale strides are those of the pairs.
"""

import triton
import triton.language as tl

from tpquant.kernels.cuda.problem import Layout
from tpquant.kernels.cuda.triton_elements import INTERPRETED, over_elements, row_starts, scale_row_starts

_LOW_HALVES = tl.constexpr(0x0F0F0F0F)
_EACH_BYTE = tl.constexpr(0x01010101)
_SIGN_BITS = tl.constexpr(0x80808080 - (1 << 32))
_INTERLEAVED = tl.constexpr("prmt.b32 $0, $2, $3, 0x5140; prmt.b32 $1, $2, $3, 0x7362;")


@triton.jit
def _spread(words: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A word's first four codes and its last four, with a byte for each."""
    even, odd = words & _LOW_HALVES, (words >> 4) & _LOW_HALVES
    if INTERPRETED:
        first = even & 0xFF | (odd & 0xFF) << 8 | (even & 0xFF00) << 8 | (odd & 0xFF00) << 16
        even, odd = even >> 16, odd >> 16
        last = even & 0xFF | (odd & 0xFF) << 8 | (even & 0xFF00) << 8 | (odd & 0xFF00) << 16
    else:
        first, last = tl.inline_asm_elementwise(_INTERLEAVED, "=r,=r,r,r", [even, odd], (tl.int32, tl.int32), True, 1)
    return first, last


@triton.jit
def _bytes_of(words: tl.tensor) -> tl.tensor:
    even = tl.join(words.to(tl.int8), (words >> 16).to(tl.int8))
    odd = tl.join((words >> 8).to(tl.int8), (words >> 24).to(tl.int8))
    return tl.join(even, odd)


@triton.jit
def nested_tile(
    codes: tl.tensor,
    pairs: tl.tensor,
    first_run: tl.tensor,
    layout: Layout,
    expert: tl.tensor,
    rows: tl.tensor,
    chunks: tl.tensor,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    """The int8 codes `[..., rows, CHUNK]`, with zeros past a row's end. `rows` and `chunks` end in a dim of 1."""
    starts = row_starts(first_run, layout, expert, rows)
    runs = chunks * (CHUNK // RUN) + tl.arange(0, CHUNK // RUN)[None, :]
    groups, exists = (runs + layout.col_offset) // (BLOCK // RUN) if BLOCK else runs * 0, runs < layout.inputs
    pair_rows = scale_row_starts(pairs, layout, expert, rows)
    stored = tl.load(pair_rows + groups * layout.scale_col_stride, mask=exists, other=0).to(tl.int32)
    steps, bases = stored & 255, stored >> 8
    if RUN == 1:
        places = starts + runs.to(tl.int64) * layout.col_stride
        halves = (tl.load(codes + (places >> 1), mask=exists, other=0) >> (places & 1).to(tl.uint8) * 4) & 15
        tile = (halves.to(tl.int32) * steps + bases).to(tl.int8)
    else:
        WORDS: tl.constexpr = CHUNK // 8
        columns = chunks * WORDS + tl.arange(0, WORDS)[None, :]
        words = codes.to(tl.pointer_type(tl.int32)) + starts * (RUN // 8) + columns
        first, last = _spread(tl.load(words, mask=columns < layout.inputs * (RUN // 8), other=0))
        # With 128 added, a value lies between 0 and 255. So four share one multiply-add, and none carries over.
        steps, bases = over_elements(steps, WORDS), over_elements((bases + 128) * _EACH_BYTE, WORDS)
        tile = _bytes_of(tl.join(first * steps + bases, last * steps + bases) ^ _SIGN_BITS)
        tile = tl.reshape(tile, first.shape[:-1] + (CHUNK,))  # noqa: RUF005  (Triton has no starred items)
    return tile


@triton.jit
def expand_rows(
    codes: tl.tensor,
    pairs: tl.tensor,
    out: tl.tensor,
    row_sums: tl.tensor,
    inputs: tl.tensor,
    first_run: tl.tensor,
    nested_layout: Layout,
    NESTED_BLOCK: tl.constexpr,
    RUN: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Writes a weight's int8 codes and each row's sum. The grid is (rows,)."""
    row, expert = tl.program_id(0) + tl.zeros((1, 1), tl.int32), tl.zeros((), tl.int32)
    sums = tl.zeros((1,), tl.int32)
    for chunk in range(tl.cdiv(inputs, CHUNK)):
        tile = nested_tile(codes, pairs, first_run, nested_layout, expert, row, chunk, CHUNK, NESTED_BLOCK, RUN)
        columns = chunk * CHUNK + tl.arange(0, CHUNK)[None, :]
        tl.store(out + row.to(tl.int64) * inputs + columns, tile, mask=columns < inputs)
        sums += tl.sum(tile.to(tl.int32), 1)
    tl.store(row_sums + row, sums[:, None])
