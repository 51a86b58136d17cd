"""From a problem and a compute capability to a kernel and its tiles. Arithmetic only: nothing here touches a tensor."""

import enum
from typing import NamedTuple

import torch

from tpquant.formats.elements import FP4
from tpquant.formats.format import SCALE_RULES
from tpquant.kernels.cuda.problem import ALIGNMENT, Problem

Capability = tuple[int, int]

FIRST_WITH_FP8 = (8, 9)
_WITH_TMA_AND_227_KIB = (9, 10)  # major versions; every other GPU has at least 99 KiB of shared memory
_MOST_INT32_TERMS = 1 << 15  # a term is at most 2^15, and a program's share can pass this by a tile
_LARGEST_DECODED_WEIGHT = 1 << 28  # elements; its float or int8 copy lives for one call
_FEWEST_EXPANDED_ROWS = 512
_SHALLOWEST_DOT = 32  # for int8; and Triton compiles a float dot of 16 interleaved codes to wrong sums


class Gemm(enum.Enum):
    FEW_TOKENS = enum.auto()  # our kernel for when reading the weight takes the time
    MANY_TOKENS = enum.auto()  # our kernel for when arithmetic does
    GROUPED = enum.auto()  # our kernel for 4-bit weights, and for exact sums over groups
    SCALED_MM = enum.auto()  # torch's FP8 GEMM
    DECODED_MM = enum.auto()  # decode the weight, then torch's float GEMM


class Operand(NamedTuple):
    """The form in which the input enters the GEMM."""

    dtype: torch.dtype
    has_scales: bool = False  # else it holds the values themselves
    limbs: int = 1  # rows for each token: an int16 is two rows of int8


class Tiles(NamedTuple):
    """One program's share of a GEMM."""

    outputs: int
    rows: int  # of the operand
    chunk: int  # inputs in one dot
    warps: int
    stages: int
    chunks: int = 1  # dots side by side in a step, one for each warp
    splits: int = 1  # programs that share out the inputs; above one, another launch adds their sums
    tma: bool = False
    scales_elements: bool = False  # block scales multiply the codes, and not each chunk's sum
    in_halves: bool = False  # the low and the high halves of packed bytes each get a dot
    sums_rows_first: bool = False  # an earlier launch adds up each row of codes, which two limbs need
    expands_first: bool = False  # an earlier launch expands a nested weight to int8, and adds up its rows


class Choice(NamedTuple):
    gemm: Gemm
    operand: Operand
    tiles: Tiles | None = None  # for our own kernels


def choose(problem: Problem, capability: Capability) -> Choice:
    operand = _operand(problem, capability)
    rows = next_power_of_2(max(1, problem.tokens // problem.layout.experts)) * operand.limbs
    if problem.is_grouped:
        return Choice(Gemm.GROUPED, operand, _grouped_tiles(problem, operand, rows))
    if problem.expands_to_int8:
        return _nested_choice(problem, operand, rows, capability)
    if _suits_scaled_mm(problem, operand, capability):
        return Choice(Gemm.SCALED_MM, operand)
    if _suits_decoding(problem, operand):
        return Choice(Gemm.DECODED_MM, operand)
    if rows <= 16:
        gemm, tiles = Gemm.FEW_TOKENS, Tiles(16, 8 if rows <= 8 else 16, 256, warps=4, stages=3, chunks=4)
    else:
        gemm, tiles = Gemm.MANY_TOKENS, _many_token_tiles(problem, operand, rows, capability)
    return Choice(gemm, operand, _fitted(tiles, problem, operand))


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _operand(problem: Problem, capability: Capability) -> Operand:
    spec = problem.spec
    if not spec.activations:
        return Operand(problem.dtype)
    element = spec.activation_element.dtype
    if SCALE_RULES[spec.rule] != "float":
        return Operand(torch.bfloat16)  # it holds any FP8 code times a power of two
    if element == torch.int16:
        return Operand(torch.int8, has_scales=True, limbs=2) if spec.exact else Operand(torch.float32)
    if element.is_floating_point and capability < FIRST_WITH_FP8:
        return Operand(torch.bfloat16, has_scales=True)
    return Operand(element, has_scales=True)


def _suits_scaled_mm(problem: Problem, operand: Operand, capability: Capability) -> bool:
    """Returns whether `torch._scaled_mm` takes the weight as it lies, and is the faster for this many tokens."""
    layout, spec = problem.layout, problem.spec
    types_fit = (
        operand.dtype == problem.element == torch.float8_e4m3fn
        and problem.out_dtype == torch.bfloat16
        and problem.bias_dtype in (None, torch.bfloat16)
    )
    weight_fits = (
        not problem.is_stack
        and problem.has_aligned_rows
        and problem.scale_aligned
        and layout.row_stride == layout.inputs
        and layout.outputs % ALIGNMENT == 0
    )
    if not (types_fit and weight_fits and capability >= (9, 0)):
        return False
    if not spec.col_block:
        return problem.tokens >= 256 and spec.row_block == 1 and layout.scale_row_stride == 1
    blocks_fit = (
        spec.row_block == spec.col_block == spec.group == 128
        and spec.row_offset == spec.col_offset == 0
        and layout.outputs % 128 == 0
        and layout.inputs % 512 == 0  # cuBLAS reads four scales at a time
        and (layout.scale_row_stride, layout.scale_col_stride) == (layout.inputs // 128, 1)
    )
    return problem.tokens >= 128 and blocks_fit and capability == (9, 0) and problem.bias_dtype is None


def _suits_decoding(problem: Problem, operand: Operand) -> bool:
    if operand.has_scales or operand.dtype == torch.float32 or problem.is_stack:
        return False
    types_fit = problem.out_dtype == operand.dtype and problem.bias_dtype in (None, operand.dtype)
    wants_sums = problem.out_dtype == torch.float32 and problem.bias_dtype is None
    is_small_enough = problem.layout.outputs * problem.layout.inputs <= _LARGEST_DECODED_WEIGHT
    return problem.tokens >= 1024 and (types_fit or wants_sums) and is_small_enough


def _many_token_tiles(problem: Problem, operand: Operand, rows: int, capability: Capability) -> Tiles:
    """The largest tiles that still give each multiprocessor a program."""
    is_large_gpu = capability[0] in _WITH_TMA_AND_227_KIB
    tma = is_large_gpu and problem.has_aligned_rows and not problem.is_stack and problem.spec.col_block % ALIGNMENT == 0
    results = rows * problem.layout.outputs * problem.layout.experts
    chunk = 128 // operand.dtype.itemsize
    if not problem.has_aligned_rows or operand.dtype == torch.float32:
        # Loads of single bytes, and float32's three dots, need many more registers.
        return Tiles(64, 64 if rows > 16 else 16, 32, warps=4, stages=3, tma=tma)
    if results >= 256 * 128 * 128 and rows >= 128:
        # Reading the weight once more then costs less than a second dot in every tile.
        sums_rows_first = operand.limbs == 2 and problem.tokens >= 1024 and not problem.is_stack
        return Tiles(128, 128, chunk, warps=8, stages=3, tma=tma, sums_rows_first=sums_rows_first)
    height = next((height for height in (128, 64, 32) if rows >= height and results >= 128 * 64 * height), 16)
    chunk *= 2 if height <= 64 else 1
    return Tiles(64, height, chunk, warps=4, stages=4 if is_large_gpu else 3, tma=tma)


def _nested_choice(problem: Problem, operand: Operand, rows: int, capability: Capability) -> Choice:
    """Each program expands the codes that it reads, until so many would repeat it that an int8 copy costs less."""
    as_int8, layout = problem.as_int8(), problem.layout
    if (
        rows >= _FEWEST_EXPANDED_ROWS
        and not problem.is_stack
        and layout.outputs * layout.inputs <= _LARGEST_DECODED_WEIGHT
    ):
        tiles = _many_token_tiles(as_int8, operand, rows, capability)._replace(expands_first=True)
        gemm, tiles = Gemm.MANY_TOKENS, tiles._replace(sums_rows_first=operand.limbs == 2)
    elif problem.nested_run == 1:
        gemm, tiles = Gemm.MANY_TOKENS, Tiles(64, 16 if rows <= 16 else 64, 32, warps=4, stages=3)
    elif rows <= 16:
        gemm, tiles = Gemm.FEW_TOKENS, Tiles(32, 8 if rows <= 8 else 16, 128, warps=8, stages=3, chunks=8)
    else:
        gemm, tiles = Gemm.MANY_TOKENS, Tiles(64, min(rows, 128), 256 if rows <= 64 else 128, warps=4, stages=3)
    return Choice(gemm, operand, _fitted(tiles, as_int8, operand))


def _grouped_tiles(problem: Problem, operand: Operand, rows: int) -> Tiles:
    block, is_exact = problem.spec.col_block, problem.spec.exact
    is_plain = problem.has_aligned_rows and operand.dtype != torch.float32  # others need many more registers
    widest = 128 if is_plain else _SHALLOWEST_DOT
    in_one_block = min(widest, max(next_power_of_2(block), _SHALLOWEST_DOT)) if block else widest
    height = 8 if rows <= 8 else 16
    # Exact sums need a dot for each block, and halves make it half as deep.
    suits_halves = block % 64 == 0 if is_exact else block % 128 == 0 or block in (16, 32, 64)
    if rows <= 16 and is_plain and problem.codes_in_a_load == 2 and suits_halves:
        chunk = in_one_block if is_exact else 128
        would_spill = operand.dtype == torch.float16 or (not is_exact and height == 16 and problem.element != FP4)
        outputs, warps = (16, 4) if would_spill else (32, 8)
        return Tiles(outputs, height, chunk, warps, 3, chunks=warps, scales_elements=not is_exact, in_halves=True)
    if rows <= 16 and (is_exact or not 0 < block < _SHALLOWEST_DOT):
        chunks = min(1024 // in_one_block, 128 // height) if is_plain else 4
        return Tiles(16, height, in_one_block, warps=4, stages=3, chunks=chunks)
    if is_exact:  # an int64 for each sum leaves room for few
        return Tiles(64, 32 if is_plain else 16, in_one_block, warps=4, stages=3)
    chunk = min(widest, 64) if block == next_power_of_2(block) else min(in_one_block, 64)
    if is_plain and rows >= 128 and rows * problem.layout.outputs * problem.layout.experts >= 256 * 128 * 128:
        return Tiles(128, 128, chunk, warps=8, stages=3, scales_elements=True)
    return Tiles(64, min(max(rows, 16), 64 if is_plain else 16), chunk, warps=4, stages=3, scales_elements=True)


def _fitted(tiles: Tiles, problem: Problem, operand: Operand) -> Tiles:
    """Adapts tiles to scale blocks, to loads of single bytes, and to the range of an int32."""
    block = problem.spec.col_block
    if not problem.has_aligned_rows or operand.dtype == torch.float32:
        tiles = tiles._replace(chunk=min(tiles.chunk, 64 if problem.has_aligned_rows else 32))
    if block and not operand.has_scales and block <= 16 and block == next_power_of_2(block):
        tiles = tiles._replace(scales_elements=True, chunk=min(tiles.chunk, 64))
    elif block:
        chunk = min(tiles.chunk, max(next_power_of_2(block), _SHALLOWEST_DOT))
        tiles = tiles._replace(chunk=chunk, tma=tiles.tma and block % chunk == 0)
    if problem.spec.exact:
        splits = -(-problem.layout.inputs // _MOST_INT32_TERMS)
        # Each split needs the sums of its own part of the rows.
        tiles = tiles._replace(splits=splits, sums_rows_first=tiles.sums_rows_first and splits == 1)
    return tiles
