"""What a backend is given, and what it must provide.

A backend has three of a layer's four stages: `activation_scales`, `accumulate` and `finish`. Ranks reduce in between.
"""

import math
import struct
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tpquant.formats import casts, nested, nibbles, units
from tpquant.formats.elements import ELEMENTS, Element, byte_weight_dtypes, element_of
from tpquant.formats.format import EXTRAS, OUTER_SCALES, ROW_SCALE, SCALE_DTYPES, SCALE_RULES, Format, extra_dtype
from tpquant.formats.grid import Axis, Grid, block_count
from tpquant.formats.nibbles import Packing
from tpquant.kernels.memory import check_after_writes

_BYTE_SCALE_DTYPES = (torch.float32, torch.float8_e8m0fnu)
# A sum times a token's scale above this could overflow where the result does not, so this factor of it comes last.
HUGE_SCALE = 2.0**64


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
    extra: int = 0  # into EXTRAS
    activations: int = 0  # the element's place in ELEMENTS, counted from 1; 0 leaves the input in float
    rule: int = 0  # into SCALE_RULES
    group: int = 0  # inputs that share an activation scale
    group_offset: int = 0
    static_scale_bits: int = 0  # a calibrated activation scale, as the bits of a float32
    unit_bits: int = 0  # if sums over groups are exact: see formats/units.py

    @property
    def activation_element(self) -> Element:
        assert self.activations
        return ELEMENTS[self.activations - 1]

    @property
    def static_scale(self) -> float | None:
        return struct.unpack("f", struct.pack("i", self.static_scale_bits))[0] if self.static_scale_bits else None

    @property
    def is_nested(self) -> bool:
        return EXTRAS[self.extra] == ROW_SCALE

    @property
    def blocking(self) -> casts.Blocking:
        return [(self.row_block, self.row_offset), (self.col_block, self.col_offset)]

    @property
    def exact(self) -> bool:
        """Whether each dot product is summed in integers: one scale covers it, or it is counted in units."""
        has_one_scale = (not self.col_block or self.is_nested) and not self.group
        return bool(self.unit_bits or (self.activations and has_one_scale and self.activation_element.is_integer))

    @property
    def refuses_compress(self) -> bool:
        """Whether `compress=True` would round sums that must stay exact."""
        return self.exact

    @property
    def sums_dtype(self) -> torch.dtype:
        return torch.int64 if self.exact else torch.float32

    def with_float_input(self) -> "LinearSpec":
        return LinearSpec(*self[: self._fields.index("activations")])


def linear_spec(grid: Grid, format: Format) -> LinearSpec:
    """Returns the spec of a weight `[..., outputs, inputs]`."""
    *stack, rows, cols = grid.axes
    spec = LinearSpec(rows.block, rows.offset, cols.block, cols.offset, extra=EXTRAS.index(format.extra))
    if stack:
        spec = spec._replace(stack_block=stack[0].block, stack_offset=stack[0].offset)
    if format.activations is None or not cols.is_input:
        return spec
    place = ELEMENTS.index(element_of(format.activations))
    if format.is_nested:
        return spec._replace(activations=place + 1)
    if bits := units.unit_bits(format, cols.home):
        return spec._replace(activations=place + 1, unit_bits=bits)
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
    extra: Tensor | None = None  # it broadcasts against `scale`
    packing: Packing | None = None  # of 4-bit codes, with its offset counted from the start of `codes`

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape if self.packing is None else self.packing.shape

    @property
    def stride(self) -> tuple[int, ...]:
        return self.codes.stride() if self.packing is None else self.packing.stride

    @property
    def element(self) -> torch.dtype:
        return self.codes.dtype if self.packing is None else self.packing.element

    @property
    def outputs(self) -> int:
        return self.shape[-2]

    @property
    def inputs(self) -> int:
        return self.shape[-1]

    @property
    def extra_strides(self) -> tuple[int, ...]:
        """The strides of `extra` in blocks, with 0 along a dim that shares one outer scale."""
        if self.extra is None:
            return (0,) * self.scale.ndim
        return tuple(stride if size > 1 else 0 for size, stride in zip(self.extra.shape, self.extra.stride()))

    @property
    def has_row_scales(self) -> bool:
        """Whether this is a nested weight with one scale for each row, and so equal to an int8 one."""
        return self.spec.is_nested and self.extra is not None and self.extra.shape[-1] == 1

    @property
    def row_scales(self) -> Tensor:
        """`[..., row blocks, 1]`: the scales that finish exact sums, unless those are counted in units."""
        if not self.spec.is_nested:
            return self.scale
        assert self.extra is not None
        shape = (*self.scale.shape[:-1], 1)
        return self.extra.expand(shape) if self.extra.shape[-1] else self.extra.new_zeros(shape)

    def unpacked_codes(self) -> Tensor:
        return self.codes if self.packing is None else nibbles.read(self.codes, self.packing)

    def expanded(self) -> "Weight":
        """Returns the int8 weight that a nested one stands for."""
        spec = self.spec
        blocking = [(spec.stack_block, spec.stack_offset), *spec.blocking][-len(self.shape) :]
        codes = casts.expand_nested(self.unpacked_codes(), self.scale, blocking)
        return Weight(codes, self.row_scales, spec._replace(col_block=0, col_offset=0, extra=0), self.ends)

    def transposed(self) -> "Weight":
        """Returns the weight for the backward matmul, which leaves the gradient in float."""
        old = self.spec.with_float_input()
        spec = old._replace(
            row_block=old.col_block, row_offset=old.col_offset, col_block=old.row_block, col_offset=old.row_offset
        )
        if self.packing is None:
            return Weight(self.codes.mT, self.scale.mT, spec, self.ends)
        extra = None if self.extra is None else self.extra.mT
        return Weight(self.codes, self.scale.mT, spec, self.ends, extra, self.packing.transposed())

    def rows(self, start: int, count: int) -> "Weight":
        narrowed, offset = self._narrowed(-2, self.spec.row_block, self.spec.row_offset, start, count)
        return narrowed._replace(spec=self.spec._replace(row_offset=offset))

    def columns(self, start: int, count: int, group_offset: int) -> "Weight":
        narrowed, offset = self._narrowed(-1, self.spec.col_block, self.spec.col_offset, start, count)
        return narrowed._replace(spec=self.spec._replace(col_offset=offset, group_offset=group_offset))

    def expert(self, index: int) -> "Weight":
        block = Axis(self.spec.stack_block, self.spec.stack_block, self.spec.stack_offset).block_of(index)
        if self.packing is None:
            return Weight(self.codes[index], self.scale[block], self.spec)
        extra = None if self.extra is None else self.extra[block if len(self.extra) > 1 else 0]
        return Weight(self.codes, self.scale[block], self.spec, None, extra, self.packing.selected(index))

    def check(self) -> None:
        """Raises unless the parts fit together. The kernels read raw memory, and `.data` can be any tensor."""
        codes, scale, spec, _, extra, packing = self
        row_blocks = block_count(self.outputs, spec.row_block, spec.row_offset)
        col_blocks = block_count(self.inputs, spec.col_block, spec.col_offset)
        if packing is None:
            types_fit = scale.dtype in _BYTE_SCALE_DTYPES and codes.dtype in byte_weight_dtypes()
        else:
            types_fit = packed_parts_fit(codes, packing, scale, extra, EXTRAS[spec.extra])
        if not types_fit or scale.shape[-2:] != (row_blocks, col_blocks):
            raise RuntimeError(
                f"this weight's parts have been changed: {codes.dtype} codes of {list(codes.shape)} do not go with "
                f"{scale.dtype} scales of {list(scale.shape)}. Assign a whole QuantizedTensor instead"
            )
        if spec.unit_bits:
            check_after_writes(
                scale, lambda scale: units.check_scales(scale, spec.unit_bits, self.element, self.inputs)
            )
        if spec.is_nested:
            check_after_writes(scale, nested.check_pairs)

    def _narrowed(self, dim: int, block: int, offset: int, start: int, count: int) -> tuple["Weight", int]:
        blocks = Axis(block, block, offset)
        axis = blocks.at(start)
        touched = dim, blocks.block_of(start), axis.count(count)
        scale = self.scale.narrow(*touched)
        if self.packing is None:
            return Weight(self.codes.narrow(dim, start, count), scale, self.spec, self.ends), axis.offset
        is_shared = EXTRAS[self.spec.extra] in OUTER_SCALES and self.extra is not None and self.extra.shape[dim] == 1
        extra = self.extra if self.extra is None or is_shared else self.extra.narrow(*touched)
        return self._replace(scale=scale, extra=extra, packing=self.packing.narrowed(dim, start, count)), axis.offset


def packed_parts_fit(
    codes: Tensor, packing: Packing | None, scale: Tensor, extra: Tensor | None, kind: str | None
) -> bool:
    """Whether every code, and every block's extra, lies in the memory that is given for it."""
    if packing is None:
        return extra is None and kind is None
    has_codes = (
        codes.dtype == torch.uint8
        and codes.is_contiguous()
        and len(packing.shape) == len(packing.stride)
        and min((packing.offset, *packing.shape, *packing.stride)) >= 0
        and (not packing.span or packing.offset + packing.span <= 2 * codes.numel())
    )
    if not has_codes or scale.dtype not in SCALE_DTYPES.values() or (scale.dtype == torch.int16) != (kind == ROW_SCALE):
        return False
    if extra is None:
        return kind is None
    may_be_shared = kind in OUTER_SCALES
    sizes_fit = all(have == size or (may_be_shared and have == 1) for have, size in zip(extra.shape, scale.shape))
    types_fit = (extra.dtype, extra.device, extra.ndim) == (extra_dtype(kind, scale.dtype), scale.device, scale.ndim)
    return sizes_fit and types_fit


# `linear` for one weight, of an input and a bias. It returns None if the call needs the general path.
Prepared = Callable[[Tensor, Tensor | None], Tensor | None]


class Backend(Protocol):
    """The stages on one kind of device. `reference` defines their results. Callers have checked the shapes."""

    def activation_scales(self, x: Tensor, spec: LinearSpec) -> Tensor:
        """Returns float32 `[..., groups]`. A group that is not finite gets infinity, since a max could drop NaN."""

    def accumulate(self, x: Tensor, weight: Weight, x_scales: Tensor | None) -> Tensor:
        """`x @ weight.T`: unscaled int64 sums if the spec is exact, else float32."""

    def finish(
        self, sums: Tensor, weight: Weight, bias: Tensor | None, x_scales: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        """Scales integer sums, adds the bias, and rounds once."""

    def linear(self, x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
        """Runs all three at once, for a rank that has nothing to reduce."""

    def prepare(self, weight: Weight, dtype: torch.dtype) -> Prepared | None:
        """Does ahead all that stays the same between calls of `linear`, if that saves time."""


def as_matrix(x: Tensor) -> Tensor:
    """Returns `[tokens, features]`, from any number of leading dims."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])  # batched gradients have no `flatten`
