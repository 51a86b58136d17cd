"""A quantized tensor's scales, on their grid. Only this file and the kernels know what a block stores."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tpquant._support import torch_private
from tpquant.formats import casts, units
from tpquant.formats.elements import INT4, MIDDLE_CODE
from tpquant.formats.format import DIVISOR, MATRIX_SCALES, OFFSET, OUTER_SCALES, ROW_SCALE, ZERO_POINT, Format
from tpquant.formats.grid import Grid, Hold, narrowest
from tpquant.tensor.codes import Codes, TensorOp


class Scales(NamedTuple):
    """Scales and their grid. The ops given to these methods see a tensor with an element for each block.

    `extra` has one for each block too, except that an outer scale is kept once for all the inputs that share it.
    """

    stored: Tensor
    grid: Grid
    extra: Tensor | None = None
    kind: str | None = None  # of `extra`, as in `Format`

    @property
    def shape(self) -> torch.Size:
        return self.stored.shape

    @property
    def has_outer_scale(self) -> bool:
        return self.kind in OUTER_SCALES

    def on(self, grid: Grid) -> "Scales":
        return self._replace(grid=grid)

    def spelled_out(self) -> "Scales":
        """Returns these scales with an extra for each block."""
        return self if self.extra is None else self._replace(extra=self.extra.expand(self.shape))

    def viewed(self, op: TensorOp, grid: Grid) -> "Scales":
        if self.extra is None:
            return Scales(op(self.stored), grid)
        stored, extra = op(self.stored), op(self.extra.expand(self.shape))
        for dim, stride in enumerate(extra.stride()):
            extra = extra.narrow(dim, 0, 1) if stride == 0 and extra.shape[dim] else extra
        if self.has_outer_scale and stored.numel() < self.stored.numel():
            hold = Hold.SHARED if extra.numel() == self.extra.numel() else Hold.CUT
            if self.kind == ROW_SCALE and _blocks_in_a_row(stored, grid) == _blocks_in_a_row(self.stored, self.grid):
                hold = Hold.SHARED if hold is Hold.SHARED else Hold.WHOLE  # whole rows have their own
            grid = grid._replace(hold=narrowest(grid.hold, hold))
        return Scales(stored, grid, extra, self.kind)

    def copied(self, op: TensorOp, grid: Grid | None = None) -> "Scales":
        grid = self.grid.copied() if grid is None else grid
        stored = op(as_bytes(self.stored)).view(self.stored.dtype)
        if self.extra is None:
            return Scales(stored, grid)
        extra = op(self.extra.expand(self.shape))
        for dim in self._shared_dims():
            if dim < extra.ndim and grid.axes[dim].is_input and extra.shape[dim] > 1:
                extra = extra.narrow(dim, 0, 1).clone()
        return Scales(stored, grid, extra, self.kind)

    @staticmethod
    def cat(pieces: Sequence["Scales"], dim: int, grid: Grid) -> "Scales":
        first = pieces[0]
        stored = torch.cat([as_bytes(piece.stored) for piece in pieces], dim).view(first.stored.dtype)
        if first.extra is None:
            return Scales(stored, grid)
        extra = torch.cat([piece.spelled_out().extra for piece in pieces], dim)  # type: ignore[misc]
        for along in range(extra.ndim):
            if along != dim and extra.shape[along] > 1 and all(along in piece._shared_dims() for piece in pieces):
                extra = extra.narrow(along, 0, 1).clone()
        return Scales(stored, grid, extra, first.kind).with_shared_outer_scales()

    def with_shared_outer_scales(self) -> "Scales":
        """Keeps an outer scale once for all inputs, if they all have the same."""
        extra = self.extra
        for dim, axis in enumerate(self.grid.axes):
            if extra is not None and self.has_outer_scale and axis.is_input and extra.shape[dim] > 1:
                if self.kind == ROW_SCALE:  # padding has the pair 0, and is zero under any row scale
                    extra = torch.where(self.stored == 0, extra.amax(dim, keepdim=True), extra)
                extra = extra.narrow(dim, 0, 1).clone() if _is_constant(extra, dim) else self.extra
        return self._replace(extra=extra)

    def can_hold(self, source: "Scales") -> bool:
        """Returns whether scales on the same blocks can be written here, where blocks may share an outer scale."""
        if self.extra is None or source.extra is None:
            return True
        return all(_is_constant(source.extra, dim) for dim, size in enumerate(self.extra.shape) if size == 1)

    def write(self, source: "Scales") -> None:
        as_bytes(self.stored).copy_(as_bytes(source.stored))
        if self.extra is not None and source.extra is not None and self.stored.numel():
            self.extra.copy_(source.extra[tuple(map(slice, self.extra.shape))])

    def times(self, factor: float) -> "Scales | None":
        """The scales of values that are `factor` times as large, or None if their dtypes cannot hold those."""
        stored: Tensor | None = self.stored
        extra = self.extra
        if not self.has_outer_scale:
            stored = _multiplied(self.stored, factor)
        if self.extra is not None and self.kind in (OFFSET, *OUTER_SCALES):
            extra = _multiplied(self.extra, 1 / factor if self.kind == DIVISOR else factor)
        if stored is None or (extra is None) != (self.extra is None):
            return None
        return self._replace(stored=stored, extra=extra)

    def differ_from(self, other: "Scales") -> Tensor:
        """Returns a flag for each block whose scale or extra differs."""
        differs = as_bytes(self.stored) != as_bytes(other.stored).to(self.stored.device)
        if self.extra is None or other.extra is None:
            return differs
        return differs | (self.extra != other.extra.to(self.extra.device))

    def decode(self, codes: Codes) -> Tensor:
        """Dequantizes the codes to float32."""
        values = codes.values().reshape(self.grid.folded_from or codes.shape)
        decoded = casts.decode(values, self.stored, self.grid.blocking, codes.element, self.extra, self.kind)
        return decoded.reshape(codes.shape)

    def zero_codes(self, element: torch.dtype, shape: Sequence[int]) -> Tensor | int:
        """The codes that stand for zero, to broadcast against `shape`. With offsets or bases there may be none."""
        if self.extra is not None and self.kind == ZERO_POINT:
            return casts.repeated(self.extra, shape, self.grid.blocking)
        return MIDDLE_CODE if element == INT4 else 0

    def _shared_dims(self) -> list[int]:
        if self.extra is None or not self.has_outer_scale:
            return []
        return [dim for dim, axis in enumerate(self.grid.axes) if axis.is_input and self.extra.shape[dim] == 1]

    def __reduce__(self) -> Any:
        # Ranks send these to each other, and plain pickle cannot read E8M0 back.
        return _from_bytes, (as_bytes(self.stored), self.stored.dtype, self.grid, self.extra, self.kind)


def _from_bytes(raw: Tensor, dtype: torch.dtype, *others: Any) -> Scales:
    return Scales(raw.view(dtype), *others)


def _blocks_in_a_row(stored: Tensor, grid: Grid) -> int:
    return next((count for count, axis in zip(stored.shape, grid.axes) if axis.is_input), 1)


def _multiplied(scale: Tensor, factor: float) -> Tensor | None:
    wanted = casts.scale_values(scale).double() * factor
    rounded = wanted.float().to(scale.dtype)
    is_lost = torch_private.has_values(scale) and not units.are_close(casts.scale_values(rounded).double(), wanted)
    return None if is_lost else rounded


def _is_constant(values: Tensor, dim: int) -> bool:
    if values.shape[dim] <= 1 or values.is_meta:
        return True
    return torch_private.has_values(values) and bool((values == values.narrow(dim, 0, 1)).all())


def grid_of_box(
    grid: Grid, format: Format, shape: Sequence[int], box: Sequence[tuple[int, int]]
) -> tuple[Grid, tuple[slice, ...]]:
    """Returns the grid of a copy of a part of a tensor, and the scales that it touches."""
    box_grid, touched = grid.cut_to(shape, box)
    cut_axes = [axis for axis, edges, size in zip(grid.axes, box, shape) if edges != (0, size)]
    shares_outer_scale = any(format.extra in MATRIX_SCALES or (format.is_nested and axis.is_input) for axis in cut_axes)
    return box_grid._replace(hold=Hold.CUT) if shares_outer_scale else box_grid.copied(), touched


def as_bytes(tensor: Tensor) -> Tensor:
    """One-byte floats as uint8, which more ops and all transports accept. `.view(dtype)` undoes it."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
