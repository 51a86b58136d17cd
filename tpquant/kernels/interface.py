"""What a backend is given, and what it must provide.

A layer is three stages, so that ranks can meet between them: `activation_scales`, `accumulate`, `finish`.
"""

import struct
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tpquant.formats.elements import ELEMENTS, Element, element_of, weight_dtypes
from tpquant.formats.format import SCALE_RULES, Format
from tpquant.formats.grid import Axis, Grid, block_count

_SCALE_DTYPES = (torch.float32, torch.float8_e8m0fnu)


class LinearSpec(NamedTuple):
    """The grid of a weight, and how its input is quantized, as integers that can sit in a compiled graph.

    A block size of 0 spans its dim. An offset is how far into its first block the weight starts.
    """

    row_block: int
    row_offset: int
    col_block: int
    col_offset: int
    stack_block: int = 0
    stack_offset: int = 0
    activations: int = 0  # the element's place in ELEMENTS, counted from 1; 0 leaves the input in float
    rule: int = 0  # into SCALE_RULES
    group: int = 0  # inputs that share an activation scale
    group_offset: int = 0
    static_scale_bits: int = 0  # a calibrated activation scale, as the bits of a float32

    @property
    def activation_element(self) -> Element:
        assert self.activations
        return ELEMENTS[self.activations - 1]

    @property
    def static_scale(self) -> float | None:
        return struct.unpack("f", struct.pack("i", self.static_scale_bits))[0] if self.static_scale_bits else None

    @property
    def exact(self) -> bool:
        """Whether one scale covers each whole dot product, so that it can be summed in integers."""
        return bool(self.activations) and not self.col_block and not self.group and self.activation_element.is_integer

    @property
    def sums_dtype(self) -> torch.dtype:
        return torch.int64 if self.exact else torch.float32

    def with_float_input(self) -> "LinearSpec":
        return LinearSpec(
            self.row_block, self.row_offset, self.col_block, self.col_offset, self.stack_block, self.stack_offset
        )


def linear_spec(grid: Grid, format: Format) -> LinearSpec:
    """For a weight `[..., outputs, inputs]`."""
    *stack, rows, cols = grid.axes
    spec = LinearSpec(rows.block, rows.offset, cols.block, cols.offset)
    if stack:
        spec = spec._replace(stack_block=stack[0].block, stack_offset=stack[0].offset)
    if format.activations is None or not cols.is_input:
        return spec
    place = ELEMENTS.index(element_of(format.activations))
    spec = spec._replace(activations=place + 1, rule=SCALE_RULES.index(format.scale_rule))
    if format.static_scale is not None:
        (bits,) = struct.unpack("i", struct.pack("f", format.static_scale))
        return spec._replace(static_scale_bits=bits)
    return spec._replace(group=cols.home, group_offset=cols.phase % cols.home if cols.home else 0)


class Weight(NamedTuple):
    """A quantized matrix `[outputs, inputs]` as plain tensors, or with `ends` a stack of them."""

    codes: Tensor
    scale: Tensor
    spec: LinearSpec
    ends: Tensor | None = None  # the tokens are sorted by expert, and these are the ends of their runs

    @property
    def outputs(self) -> int:
        return self.codes.shape[-2]

    @property
    def inputs(self) -> int:
        return self.codes.shape[-1]

    def transposed(self) -> "Weight":
        """For the backward product, which leaves the gradient in float."""
        old = self.spec
        spec = LinearSpec(
            old.col_block, old.col_offset, old.row_block, old.row_offset, old.stack_block, old.stack_offset
        )
        return Weight(self.codes.mT, self.scale.mT, spec, self.ends)

    def rows(self, start: int, count: int) -> "Weight":
        codes, scale, offset = self._narrowed(-2, self.spec.row_block, self.spec.row_offset, start, count)
        return Weight(codes, scale, self.spec._replace(row_offset=offset), self.ends)

    def columns(self, start: int, count: int, group_offset: int) -> "Weight":
        codes, scale, offset = self._narrowed(-1, self.spec.col_block, self.spec.col_offset, start, count)
        return Weight(codes, scale, self.spec._replace(col_offset=offset, group_offset=group_offset), self.ends)

    def expert(self, index: int) -> "Weight":
        blocks = Axis(self.spec.stack_block, self.spec.stack_block, self.spec.stack_offset)
        return Weight(self.codes[index], self.scale[blocks.block_of(index)], self.spec)

    def check(self) -> None:
        """The kernels read raw memory, and a swap of `.data` can leave any tensor in the place of these."""
        codes, scale, spec, _ = self
        row_blocks = block_count(self.outputs, spec.row_block, spec.row_offset)
        col_blocks = block_count(self.inputs, spec.col_block, spec.col_offset)
        types_fit = scale.dtype in _SCALE_DTYPES and codes.dtype in weight_dtypes()
        if not types_fit or scale.shape[-2:] != (row_blocks, col_blocks):
            raise RuntimeError(
                f"this weight's parts have been changed: {codes.dtype} codes of {list(codes.shape)} do not go with "
                f"{scale.dtype} scales of {list(scale.shape)}. Assign a whole QuantizedTensor instead"
            )

    def _narrowed(self, dim: int, block: int, offset: int, start: int, count: int) -> tuple[Tensor, Tensor, int]:
        blocks = Axis(block, block, offset)
        own = blocks.at(start)
        scale = self.scale.narrow(dim, blocks.block_of(start), own.count(count))
        return self.codes.narrow(dim, start, count), scale, own.offset


# `linear` for one weight, of an input and a bias. It gives None for any that need a closer look.
Prepared = Callable[[Tensor, Tensor | None], Tensor | None]


class Backend(Protocol):
    """The stages on one kind of device. `reference` defines their results. Callers have checked the shapes."""

    def activation_scales(self, x: Tensor, spec: LinearSpec) -> Tensor:
        """Float32 `[..., groups]`. Infinity marks a group that is not finite: unlike NaN it survives a max."""

    def accumulate(self, x: Tensor, weight: Weight, x_scales: Tensor | None) -> Tensor:
        """`x @ weight.T`: unscaled int64 sums if the spec is exact, else float32."""

    def finish(
        self, sums: Tensor, weight: Weight, bias: Tensor | None, x_scales: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        """Scales integer sums, adds the bias, and rounds once."""

    def linear(self, x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
        """All three at once, for a rank that meets no other."""

    def prepare(self, weight: Weight, dtype: torch.dtype) -> Prepared | None:
        """Does ahead all that stays the same between calls of `linear`, if that saves time."""


def as_matrix(x: Tensor) -> Tensor:
    """`[tokens, features]`, from any number of leading dims."""
    return x.unsqueeze(0).flatten(0, -2)
