"""Describes a call of a layer by all that decides its kernels. It holds no tensor, so it can key a cache."""

from typing import NamedTuple

import torch
from torch import Tensor

from tpquant.formats.elements import is_packed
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

    def in_loads_of(self, codes: int) -> "Layout":
        """Returns the layout counted in loads, each of which brings this many codes of a row."""
        counted = ("inputs", "expert_stride", "row_stride", "col_offset")
        return self._replace(**{name: getattr(self, name) // codes for name in counted})

    def with_scale_strides(self, strides: tuple[int, ...]) -> "Layout":
        *_, expert, row, col = 0, 0, 0, *strides
        return self._replace(scale_expert_stride=expert, scale_row_stride=row, scale_col_stride=col)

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
    first_code: int = 0  # where packed codes start in their bytes
    extra_strides: tuple[int, ...] = ()
    extra_aligned: bool = True

    @property
    def is_grouped(self) -> bool:
        """Whether it is for triton_grouped.py."""
        return (is_packed(self.element) and not self.expands_to_int8) or bool(self.spec.unit_bits)

    @property
    def expands_to_int8(self) -> bool:
        """Whether it is a nested weight that the int8 GEMMs multiply. With a float input it is a grouped one."""
        return self.spec.is_nested and self.spec.exact

    @property
    def nested_run(self) -> int:
        """The codes of a nested weight that are read together: see triton_nested.py."""
        run = 2 * ALIGNMENT
        return run if self.has_aligned_rows and self.spec.col_block % run == 0 else 1

    def as_int8(self) -> "Problem":
        """Returns the problem of the int8 weight that a nested one expands to."""
        layout, spec = self.layout, self.spec._replace(col_block=0, col_offset=0, extra=0)
        strides = {"expert_stride": layout.outputs * layout.inputs, "row_stride": layout.inputs, "col_stride": 1}
        layout = layout._replace(**strides, col_offset=0).with_scale_strides(self.extra_strides)
        call = self.tokens, self.dtype, self.out_dtype, self.bias_dtype, self.ends_dtype
        return Problem(*call, torch.int8, torch.float32, True, self.extra_aligned, layout, spec)

    @property
    def codes_in_a_load(self) -> int:
        """The codes that one load brings: two if they are packed and no row or block starts within a byte."""
        layout = self.layout
        steps = layout.inputs, layout.row_stride, layout.expert_stride, layout.col_offset, self.spec.col_block
        fill_bytes = layout.col_stride == 1 and not any(step % 2 for step in (*steps, self.first_code))
        return 2 if is_packed(self.element) and fill_bytes else 1

    @property
    def is_stack(self) -> bool:
        return self.ends_dtype is not None

    @property
    def has_aligned_rows(self) -> bool:
        """Whether every row, and every scale block in it, can be read 16 bytes at a time."""
        layout = self.layout
        steps = layout.inputs, layout.row_stride, layout.expert_stride, layout.col_offset, self.first_code
        codes = ALIGNMENT * (2 if is_packed(self.element) else 1)
        return self.codes_aligned and layout.col_stride == 1 and all(step % codes == 0 for step in steps)


def bucket_of(tokens: int) -> int:
    """Returns the next power of two, up to which token counts share kernels."""
    return min(1 << (tokens - 1).bit_length(), LARGEST_BUCKET)


def is_aligned(tensor: Tensor) -> bool:
    return tensor.data_ptr() % ALIGNMENT == 0


def layout_of(weight: Weight) -> Layout:
    scale, spec, stride, is_stack = weight.scale, weight.spec, weight.stride, weight.ends is not None
    return Layout(
        experts=weight.shape[0] if is_stack else 1,
        outputs=weight.outputs,
        inputs=weight.inputs,
        expert_stride=stride[0] if is_stack else 0,
        row_stride=stride[-2],
        col_stride=stride[-1],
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
    codes, scale, spec, ends, extra, packing = weight
    return Problem(
        tokens=bucket_of(tokens),
        dtype=dtype,
        out_dtype=out_dtype,
        bias_dtype=None if bias is None else bias.dtype,
        ends_dtype=None if ends is None else ends.dtype,
        element=weight.element,
        scale_dtype=scale.dtype,
        codes_aligned=is_aligned(codes),
        scale_aligned=is_aligned(scale),
        layout=layout_of(weight),
        spec=spec,
        first_code=0 if packing is None else packing.offset,
        extra_strides=() if extra is None else weight.extra_strides,
        extra_aligned=extra is None or is_aligned(extra),
    )
