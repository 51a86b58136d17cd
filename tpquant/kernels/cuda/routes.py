"""Prepares the launches of a problem's GEMM once, so that a call only allocates and launches."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tpquant._support import torch_private
from tpquant.formats.elements import FP4, is_packed
from tpquant.formats.format import EXTRAS, OUTER_SCALES, ZERO_POINT
from tpquant.kernels import scaled_mm
from tpquant.kernels.cuda import (
    shared_inputs,
    triton_elements,
    triton_grouped,
    triton_matmul,
    triton_nested,
    triton_results,
)
from tpquant.kernels.cuda.choice import FIRST_WITH_FP8, Choice, Gemm, Tiles, choose, next_power_of_2
from tpquant.kernels.cuda.launch import Descriptor, Launcher, allocator_for, packed, tiles_in
from tpquant.kernels.cuda.problem import Layout, Problem
from tpquant.kernels.cuda.quantizer import Input, quantizer_for
from tpquant.kernels.interface import Weight

_DECODED_AT_ONCE = 4096
_FINISHED_AT_ONCE = 1024
_NOT_NESTED: dict[str, Any] = {"first_run": None, "nested_layout": None, "NESTED_BLOCK": 0, "RUN": 0}


class Parts(NamedTuple):
    """A weight's tensors, as a route's kernels read them."""

    codes: Tensor
    scale: Tensor
    extra: Tensor | None
    ends: Tensor | None


@functools.lru_cache(maxsize=4096)
def route_for(problem: Problem, device: torch.device) -> "Route":
    choice = choose(problem, scaled_mm.capability(device))
    if choice.gemm is Gemm.SCALED_MM:
        return _ScaledMM(problem, choice, device)
    if choice.gemm is Gemm.DECODED_MM:
        return _DecodedMM(problem, choice, device)
    if choice.gemm is Gemm.GROUPED:
        return _Grouped(problem, choice, device)
    return _TritonGemm(problem, choice, device)


class Route:
    """Runs any call that its problem describes. No dim may be empty."""

    def __init__(self, problem: Problem, choice: Choice, device: torch.device) -> None:
        self.problem, self.choice, self.device = problem, choice, device
        self._quantizer, self._empty, self._outputs = None, allocator_for(device), problem.layout.outputs
        if problem.spec.activations:
            self._quantizer = quantizer_for(problem.spec, problem.layout.inputs, problem.dtype, choice.operand, device)
        self._lacks_e4m3 = problem.element == torch.float8_e4m3fn and scaled_mm.capability(device) < FIRST_WITH_FP8

    def parts_of(self, weight: Weight) -> Parts:
        codes, scale, _, ends, extra, _ = weight
        codes = codes.view(torch.uint8) if self._lacks_e4m3 else codes
        return Parts(codes, _readable(scale), extra, None if ends is None else packed(ends))

    def __call__(
        self, x: Tensor, tokens: int, parts: Parts, bias: Tensor | None, x_scales: Tensor | None = None
    ) -> Tensor:
        if self._quantizer is None:
            prepared = Input(packed(x), None, tokens, tokens)
        elif x_scales is None:
            prepared = shared_inputs.quantize(x, self._quantizer, tokens)
        else:
            prepared = self._quantizer(x, tokens, x_scales)
        *leading, _ = x.shape
        return self._multiply(prepared, parts, None if bias is None else packed(bias), (*leading, self._outputs))

    def _multiply(self, x: Input, parts: Parts, bias: Tensor | None, shape: tuple[int, ...]) -> Tensor:
        raise NotImplementedError

    def _new_output(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self.problem.ends_dtype is None:
            return self._empty(shape, dtype)
        return torch.zeros(shape, dtype=dtype, device=self.device)  # tokens past the last expert's get zeros


class _TritonGemm(Route):
    def __init__(self, problem: Problem, choice: Choice, device: torch.device) -> None:
        super().__init__(problem, choice, device)
        assert choice.tiles is not None
        self._tiles = tiles = choice.tiles
        self._is_for_few, self._is_nested = choice.gemm is Gemm.FEW_TOKENS, problem.expands_to_int8
        nesting = _NOT_NESTED
        if self._is_nested:
            nesting, problem = _nesting(problem), problem.as_int8()
        if tiles.expands_first:
            chunk = _DECODED_AT_ONCE // (1 if nesting["RUN"] > 1 else 4)
            self._expand = Launcher(triton_nested.expand_rows, inputs=problem.layout.inputs, **nesting, CHUNK=chunk)
            nesting = _NOT_NESTED
        self._layout = layout = problem.layout
        spec = problem.spec
        self._gemm = Launcher(
            triton_matmul.few_tokens if self._is_for_few else triton_matmul.many_tokens,
            warps=tiles.warps,
            fuses_multiply_add=not spec.exact,  # the CPU rounds the scaled sum before it adds the bias
            steps=_step_count(problem, tiles),
            layout=layout,
            **nesting,
            LIMBS=choice.operand.limbs,
            BLOCK=spec.col_block,
            GROUP=spec.group,
            SCALES_ELEMENTS=tiles.scales_elements,
            EXPERTS=next_power_of_2(layout.experts),
            OUTPUTS=tiles.outputs,
            ROWS=tiles.rows,
            CHUNK=tiles.chunk,
            SPLITS=tiles.splits,
            STAGES=tiles.stages,
            **({"CHUNKS": tiles.chunks} if self._is_for_few else {"TMA": tiles.tma}),
        )
        self._finisher = Finisher(problem, tiles.splits)
        self._sum_rows = Launcher(triton_elements.sum_rows, layout=layout, CHUNK=4096)

    def parts_of(self, weight: Weight) -> Parts:
        """A nested weight's `scale` is that of its rows here, and its `extra` the pairs."""
        parts = super().parts_of(weight)
        return parts._replace(scale=weight.row_scales, extra=weight.scale) if self._is_nested else parts

    def _multiply(self, x: Input, parts: Parts, bias: Tensor | None, shape: tuple[int, ...]) -> Tensor:
        codes, scale, pairs, ends = parts
        if self._tiles.splits == 1:
            out = self._new_output(shape, self.problem.out_dtype)
            self._launch(x, codes, pairs, scale, bias, ends, out)
            return out
        sums = self._new_output((self._tiles.splits, *shape), self.problem.spec.sums_dtype)
        self._launch(x, codes, pairs, scale, None, ends, sums)
        out = self._empty(shape, self.problem.out_dtype)
        self._finisher(sums, x.scales, scale, bias, ends, out)
        return out

    def _launch(self, x: Input, codes: Tensor, pairs: Tensor | None, *others: Tensor | None) -> None:
        tiles, layout = self._tiles, self._layout
        rows = x.tokens * self.choice.operand.limbs
        output_tiles, token_tiles = tiles_in(layout.outputs, tiles.outputs), _token_tiles(x.tokens, rows, tiles, layout)
        last = *others, x.tokens, x.pitch
        if self._is_for_few:
            self._gemm((output_tiles, token_tiles, tiles.splits), x.rows, x.scales, codes, pairs, *last)
            return
        row_sums = None
        if tiles.expands_first or tiles.sums_rows_first:
            row_sums = self._empty((layout.outputs,), torch.int32)
        if tiles.expands_first:
            expanded = self._empty((layout.outputs, layout.inputs), torch.int8)
            self._expand((layout.outputs, 1, 1), codes, pairs, expanded, row_sums)
            codes, pairs, row_sums = expanded, None, row_sums if tiles.sums_rows_first else None
        elif tiles.sums_rows_first:
            self._sum_rows((layout.outputs, 1, 1), codes, row_sums)
        operand = x.rows
        if tiles.tma:
            operand = Descriptor(operand, [rows, layout.inputs], [layout.inputs, 1], [tiles.rows, tiles.chunk])
            codes = Descriptor(
                codes, [layout.outputs, layout.inputs], [layout.row_stride, 1], [tiles.outputs, tiles.chunk]
            )
        self._gemm((token_tiles, output_tiles, tiles.splits), operand, x.scales, codes, pairs, *last, row_sums)


class _Grouped(Route):
    def __init__(self, problem: Problem, choice: Choice, device: torch.device) -> None:
        super().__init__(problem, choice, device)
        assert choice.tiles is not None
        self._tiles = tiles = choice.tiles
        layout, spec, per_load = problem.layout, problem.spec, problem.codes_in_a_load
        extra, extra_layout = EXTRAS[spec.extra], layout.with_scale_strides(problem.extra_strides)
        outer_by_row = extra in OUTER_SCALES and not (extra_layout.scale_col_stride or spec.is_nested)
        has_short_scales = problem.scale_dtype not in (torch.float32, torch.float16)
        has_only_scales = extra in (None, ZERO_POINT) or outer_by_row
        self._gemm = Launcher(
            triton_grouped.grouped,
            warps=tiles.warps,
            fuses_multiply_add=not spec.exact,
            steps=_step_count(problem, tiles),
            first_load=problem.first_code // per_load,
            layout=layout,
            load_layout=layout.in_loads_of(per_load),
            extra_layout=extra_layout,
            PER_LOAD=per_load,
            IS_PACKED=is_packed(problem.element),
            IS_FP4=problem.element == FP4,
            EXTRA=spec.extra,
            OUTER_BY_ROW=outer_by_row,
            SCALES_FIT_OPERAND=choice.operand.dtype == torch.bfloat16 and has_short_scales and has_only_scales,
            UNIT_BITS=spec.unit_bits,
            LIMBS=choice.operand.limbs,
            BLOCK=spec.col_block,
            BY_ELEMENT=tiles.scales_elements,
            IN_HALVES=tiles.in_halves,
            EXPERTS=next_power_of_2(layout.experts),
            OUTPUTS=tiles.outputs,
            ROWS=tiles.rows,
            CHUNK=tiles.chunk,
            CHUNKS=tiles.chunks,
            STAGES=tiles.stages,
        )

    def parts_of(self, weight: Weight) -> Parts:
        return super().parts_of(weight)._replace(codes=weight.codes.view(torch.int8))

    def _multiply(self, x: Input, parts: Parts, bias: Tensor | None, shape: tuple[int, ...]) -> Tensor:
        codes, scale, extra, ends = parts
        tiles, layout = self._tiles, self.problem.layout
        out = self._new_output(shape, self.problem.out_dtype)
        token_tiles = _token_tiles(x.tokens, x.tokens * self.choice.operand.limbs, tiles, layout)
        grid = token_tiles * tiles_in(layout.outputs, tiles.outputs), 1, 1
        self._gemm(grid, x.rows, x.scales, codes, scale, extra, bias, ends, out, x.tokens, token_tiles)
        return out


class _ScaledMM(Route):
    def _multiply(self, x: Input, parts: Parts, bias: Tensor | None, shape: tuple[int, ...]) -> Tensor:
        codes, scale, _, _ = parts
        assert x.scales is not None
        has_blocks = self.problem.spec.col_block > 0
        scales = (x.scales.t(), scale.t()) if has_blocks else (x.scales.view(-1, 1), scale.view(1, -1))
        out = torch_private.scaled_mm(x.rows, codes.t(), *scales, bias=bias, out_dtype=self.problem.out_dtype)
        return (out if x.pitch == x.tokens else out[: x.tokens]).view(shape)


class _DecodedMM(Route):
    def __init__(self, problem: Problem, choice: Choice, device: torch.device) -> None:
        super().__init__(problem, choice, device)
        layout, block = problem.layout, problem.spec.col_block
        # A transposed weight, as in a backward pass, is decoded in the order that it lies in memory.
        self._is_transposed = layout.row_stride == 1 and layout.col_stride != 1
        if self._is_transposed:
            layout, block = layout.transposed(block), problem.spec.row_block
        chunk = min(next_power_of_2(block), 128) if block else 128
        chunks = _DECODED_AT_ONCE // chunk
        self._shape = layout.outputs, layout.inputs
        self._grid = (
            layout.outputs,
            tiles_in(_chunk_count(layout.inputs, block, layout.col_offset, chunk, False), chunks),
            1,
        )
        self._decode = Launcher(triton_elements.decode_rows, layout=layout, BLOCK=block, CHUNK=chunk, CHUNKS=chunks)

    def _multiply(self, x: Input, parts: Parts, bias: Tensor | None, shape: tuple[int, ...]) -> Tensor:
        codes, scale, _, _ = parts
        decoded = self._empty(self._shape, x.rows.dtype)
        self._decode(self._grid, codes, scale, decoded)
        left = x.rows.view(-1, self.problem.layout.inputs)[: x.tokens]
        right = decoded if self._is_transposed else decoded.t()
        # With `out`, autocast leaves the matmul alone.
        out = self._empty((x.tokens, shape[-1]), self.problem.out_dtype)
        if bias is not None:
            torch.addmm(bias, left, right, out=out)
        elif out.dtype == left.dtype:
            torch.mm(left, right, out=out)
        else:
            torch.mm(left, right, out_dtype=out.dtype, out=out)
        return out.view(shape)


class Finisher:
    """Launches `finish_sums`."""

    def __init__(self, problem: Problem, splits: int) -> None:
        self._outputs = problem.layout.outputs
        self._launcher = Launcher(
            triton_results.finish_sums,
            layout=problem.layout,
            UNIT_BITS=problem.spec.unit_bits,
            SPLITS=splits,
            EXPERTS=next_power_of_2(problem.layout.experts),
            OUTPUTS=_FINISHED_AT_ONCE,
        )

    def __call__(
        self,
        sums: Tensor,
        x_scales: Tensor | None,
        scale: Tensor,
        bias: Tensor | None,
        ends: Tensor | None,
        out: Tensor,
    ) -> None:
        grid = out.numel() // self._outputs, tiles_in(self._outputs, _FINISHED_AT_ONCE), 1
        self._launcher(grid, sums, x_scales, _readable(scale), bias, ends, out)


def _nesting(problem: Problem) -> dict[str, Any]:
    """Returns the arguments that tell a kernel where a nested weight's codes and pairs lie."""
    run = problem.nested_run
    layout, block = problem.layout.in_loads_of(run), problem.spec.col_block
    return {"first_run": problem.first_code // run, "nested_layout": layout, "NESTED_BLOCK": block, "RUN": run}


def _readable(scale: Tensor) -> Tensor:
    if scale.itemsize > 1:
        return scale
    return scale.view(torch.uint8 if scale.dtype == torch.float8_e8m0fnu else torch.int8)


def _token_tiles(tokens: int, rows: int, tiles: Tiles, layout: Layout) -> int:
    """However the tokens are routed, each expert in use past the first starts at most one more tile."""
    return min(tokens, tiles_in(rows, tiles.rows) + layout.experts - 1)


def _step_count(problem: Problem, tiles: Tiles) -> int:
    spec = problem.spec
    chunks = _chunk_count(problem.layout.inputs, spec.col_block, spec.col_offset, tiles.chunk, tiles.scales_elements)
    return tiles_in(chunks, tiles.chunks)


def _chunk_count(inputs: int, block: int, offset: int, chunk: int, may_join_blocks: bool) -> int:
    """How many of `chunk_columns`'s chunks it takes to cover the inputs."""
    if not block:
        return tiles_in(inputs, chunk)
    if may_join_blocks and chunk % block == 0:
        return tiles_in(offset + inputs, chunk)
    whole_blocks, rest = divmod(offset + inputs, block)
    return whole_blocks * tiles_in(block, chunk) + tiles_in(rest, chunk)
