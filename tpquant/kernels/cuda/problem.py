"""Describes a call of a layer by all that decides its kernels. It holds no tensor, so it can key a cache."""

from typing import NamedTuple

import torch
from torch import Tensor

from tpquant.kernels.interface import LinearSpec, Weight

ALIGNMENT = 16  # bytes: the widest load, and what TMA and cuBLAS ask of an address or a stride
LARGEST_BUCKET = 4096
_SPANNING = 1 << 30  # as a block size, it puts every index in block 0


class Layout(NamedTuple):
    """Where a weight's codes and scales lie, as the kernels take it. A lone weight is a stack of one."""

    experts: int
    outputs: int
    inputs: int
    expert_stride: int
    row_stride: int
    col_stride: int
    scale_expert_stride: int
    scale_row_stride: int
    scale_col_stride: int
    expert_block: int
    expert_offset: int
    row_block: int
    row_offset: int
    col_offset: int
    group_offset: int

    def transposed(self, col_block: int) -> "Layout":
        return self._replace(
            outputs=self.inputs,
            inputs=self.outputs,
            row_stride=self.col_stride,
            col_stride=self.row_stride,
            scale_row_stride=self.scale_col_stride,
            scale_col_stride=self.scale_row_stride,
            row_block=col_block or _SPANNING,
            row_offset=self.col_offset,
            col_offset=self.row_offset,
        )


class Problem(NamedTuple):
    tokens: int  # a bucket
    dtype: torch.dtype  # of the input
    out_dtype: torch.dtype  # int64 asks for exact sums, unscaled
    bias_dtype: torch.dtype | None
    ends_dtype: torch.dtype | None  # None for a lone weight
    element: torch.dtype
    scale_dtype: torch.dtype
    codes_aligned: bool
    scale_aligned: bool
    layout: Layout
    spec: LinearSpec

    @property
    def is_stack(self) -> bool:
        return self.ends_dtype is not None

    @property
    def has_aligned_rows(self) -> bool:
        """Whether every row, and every scale block in it, can be read 16 bytes at a time."""
        layout = self.layout
        steps = layout.inputs, layout.row_stride, layout.expert_stride, layout.col_offset
        return self.codes_aligned and layout.col_stride == 1 and all(step % ALIGNMENT == 0 for step in steps)


def bucket_of(tokens: int) -> int:
    """Token counts share kernels up to the next power of two."""
    return min(1 << (tokens - 1).bit_length(), LARGEST_BUCKET)


def is_aligned(tensor: Tensor) -> bool:
    return tensor.data_ptr() % ALIGNMENT == 0


def layout_of(weight: Weight) -> Layout:
    codes, scale, spec, ends = weight
    is_stack = ends is not None
    return Layout(
        experts=len(codes) if is_stack else 1,
        outputs=weight.outputs,
        inputs=weight.inputs,
        expert_stride=codes.stride(0) if is_stack else 0,
        row_stride=codes.stride(-2),
        col_stride=codes.stride(-1),
        scale_expert_stride=scale.stride(0) if is_stack else 0,
        scale_row_stride=scale.stride(-2),
        scale_col_stride=scale.stride(-1),
        expert_block=spec.stack_block or _SPANNING,
        expert_offset=spec.stack_offset,
        row_block=spec.row_block or _SPANNING,
        row_offset=spec.row_offset,
        col_offset=spec.col_offset,
        group_offset=spec.group_offset,
    )


def describe(tokens: int, dtype: torch.dtype, out_dtype: torch.dtype, weight: Weight, bias: Tensor | None) -> Problem:
    codes, scale, spec, ends = weight
    return Problem(
        tokens=bucket_of(tokens),
        dtype=dtype,
        out_dtype=out_dtype,
        bias_dtype=None if bias is None else bias.dtype,
        ends_dtype=None if ends is None else ends.dtype,
        element=codes.dtype,
        scale_dtype=scale.dtype,
        codes_aligned=is_aligned(codes),
        scale_aligned=is_aligned(scale),
        layout=layout_of(weight),
        spec=spec,
    )
