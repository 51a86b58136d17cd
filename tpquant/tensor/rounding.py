"""Rounds floats to codes: first the scales, by the format's rule, and then each value."""

import math
import operator
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tpquant.formats import casts, units
from tpquant.formats.elements import FP4, INT4, MIDDLE_CODE, element_of
from tpquant.formats.format import DIVISOR, MATRIX_SCALES, OFFSET, Format
from tpquant.formats.grid import SPANNING, Grid, cut
from tpquant.kernels.cpu import rounding as native
from tpquant.kernels.search import search_groups, search_nested
from tpquant.tensor.codes import Codes
from tpquant.tensor.scales import Scales, as_bytes

_CPU_PANEL_ELEMENTS = 1 << 18
_DEVICE_PANEL_ELEMENTS = 1 << 24  # smaller launches would leave a GPU waiting for the host
_SMALLEST_SCALE = 2.0**-120
# Trained models have a few rows of almost nothing, which any rounding turns into zeros.
_DEAD_ROW = 2.0**-40
_MOST_LOST_ROWS = 1 / 16


def is_searched(format: Format) -> bool:
    """Whether a block's scale depends on all its values, and not on their largest alone."""
    return format.element == INT4


def block_absmax(floats: Tensor, blocking: casts.Blocking) -> Tensor:
    absmax = native.block_absmax(floats, blocking)
    return casts.block_absmax(floats, blocking) if absmax is None else absmax


def largest_magnitude(floats: Tensor) -> float:
    """Returns the largest magnitude as a float32, in which all rounding is done, or NaN if there is one."""
    if not floats.numel() or floats.is_meta:
        return 0.0
    by_rows = [(1, 0)] * (floats.ndim - 1) + [(0, 0)]
    peaks = native.block_absmax(floats, by_rows) if floats.is_contiguous() else None
    return (torch.stack(floats.aminmax()).float().abs() if peaks is None else peaks).max().item()


def rounded_whole(floats: Tensor, grid: Grid, format: Format) -> tuple[Codes, Scales]:
    """Returns the codes and scales of a tensor that has all of its blocks."""
    if format.is_nested and (parts := native.round_nested(floats, grid.blocking)):
        codes, pairs, row_scales = parts
        return Codes.of_rows(codes, format.element), Scales(pairs, grid, row_scales, format.extra)
    scales = _scales_of_whole(floats, grid, format)
    return rounded(floats, scales, format.element), scales


def _scales_of_whole(floats: Tensor, grid: Grid, format: Format) -> Scales:
    if is_searched(format):
        return searched_scales(floats, grid, format)
    absmax = block_absmax(floats, grid.blocking)
    peaks = casts.block_absmax(absmax, by_matrix(grid).blocking) if format.extra in MATRIX_SCALES else None
    return scales_from_maxima(absmax, grid, format, peaks)


def by_matrix(grid: Grid) -> Grid:
    """Returns the grid with a block for each matrix of a stack."""
    return Grid((*grid.axes[:-2], *[SPANNING] * len(grid.axes[-2:])))


def by_row(grid: Grid) -> Grid:
    """Returns the grid with a block for all the inputs of each row."""
    return Grid(tuple(SPANNING._replace(is_input=True) if axis.is_input else axis for axis in grid.axes))


def row_scales_for(absmax: Tensor) -> Tensor:
    """Returns a nested weight's row scales, which are those of int8."""
    return casts.scale_for(absmax, torch.int8, "float")


def scales_from_maxima(absmax: Tensor, grid: Grid, format: Format, peaks: Tensor | None = None) -> Scales:
    """Returns the scales for each whole block's `absmax`. An outer scale needs each matrix's too, as `peaks`."""
    if peaks is None:
        scale = casts.scale_for(absmax, format.element, format.scale_rule)
        bits = units.unit_bits(format, group_size(grid))
        return Scales(units.snapped(scale, bits) if bits else scale, grid)
    largest_scale, largest_code = element_of(format.scale_dtype).largest, element_of(FP4).largest
    peaks = peaks.double().clamp(min=2.0**-100)
    if format.extra == DIVISOR:
        outer = (largest_scale * largest_code / peaks).float()
    else:
        outer = (peaks / (largest_scale * largest_code)).float()
    scale = casts.round_to((absmax / peaks * largest_scale).float(), format.scale_dtype)
    shape = [min(count, 1) if axis.is_input else count for axis, count in zip(grid.axes, absmax.shape)]
    return Scales(scale, grid, outer.expand(shape).contiguous(), format.extra)


def searched_scales(
    floats: Tensor, grid: Grid, format: Format, importance: Tensor | None = None, row_scales: Tensor | None = None
) -> Scales:
    """Searches the int4 scales of floats that start where a group does.

    `importance` weighs each input's errors, and is `[..., inputs]` for each matrix. A nested weight needs its
    `row_scales`, unless the floats are whole rows.
    """
    dim = _grouped_dim(floats, grid)
    rows, size = floats.movedim(dim, -1), grid.axes[dim].block or max(1, floats.shape[dim])
    if format.is_nested:
        if row_scales is None:
            row_scales = row_scales_for(block_absmax(floats, [(int(d != dim), 0) for d in range(floats.ndim)]))
        matrices, weights = _as_stack(rows, importance)
        pairs = search_nested(matrices, row_scales.movedim(dim, -1).reshape(matrices.shape[:2]), weights, size)
        return Scales(pairs.view(*rows.shape[:-1], pairs.shape[-1]).movedim(-1, dim), grid, row_scales, format.extra)
    if missing := -rows.shape[-1] % size:  # zero is in every range, and has no error
        rows, importance = F.pad(rows, (0, missing)), None if importance is None else F.pad(importance, (0, missing))

    is_coarse = units.unit_bits(format, size) or format.scale_dtype == torch.float16
    smallest = 2.0**-units.INT4_UNIT_BITS if is_coarse else _SMALLEST_SCALE
    found, width = search_groups(*_as_stack(rows, importance), size, format.extra is None, smallest), rows.shape[-1]
    scale, zero = (part.view(*rows.shape[:-1], width // size).movedim(-1, dim) for part in found)
    if not width and not grid.axes[dim].block:
        scale, zero = (part.new_ones(grid.counts(floats.shape)) for part in (scale, zero))

    extra = zero if format.extra else None
    if format.extra == OFFSET:
        extra = ((MIDDLE_CODE - zero.float()) * scale).to(format.scale_dtype)
    return Scales(scale.to(format.scale_dtype), grid, extra, format.extra)


def _grouped_dim(floats: Tensor, grid: Grid) -> int:
    grouped = [dim for dim, axis in enumerate(grid.axes) if axis.block != 1 and floats.shape[dim] != 1]
    if len(grouped) > 1 or any(axis.offset for axis in grid.axes):
        raise ValueError(f"cannot choose int4 scales for a view of shape {list(floats.shape)} that rearranges groups")
    inputs = [dim for dim, axis in enumerate(grid.axes) if axis.is_input]
    return (grouped or inputs or [floats.ndim - 1])[0]


def _as_stack(rows: Tensor, importance: Tensor | None) -> tuple[Tensor, Tensor | None]:
    *stack, height, width = rows.shape if rows.ndim > 1 else (1, len(rows))
    count = math.prod(stack)
    return rows.reshape(count, height, width), None if importance is None else importance.reshape(count, width)


def group_size(grid: Grid) -> int:
    """The inputs that share a scale, as it was quantized; 0 is all of them."""
    return next((axis.home for axis in grid.axes if axis.is_input), 0)


def input_count(shape: Sequence[int], grid: Grid) -> int:
    return next((size for size, axis in zip(shape, grid.axes) if axis.is_input), 1)


def fitted_format(peak: float, shape: Sequence[int], grid: Grid, format: Format, name: str) -> Format:
    return units.fitted(format, peak, group_size(grid), input_count(shape, grid), name)


def format_for_stored(
    scale: Callable[[], Tensor], shape: Sequence[int], grid: Grid, format: Format, name: str
) -> Format:
    """Returns the format that a file's scales allow. They are read only for grouped int8, which may have any size."""
    if format.element == INT4 or not units.unit_bits(format, group_size(grid)):
        return format
    values = scale()
    peak = values.float().abs().max().item() if values.numel() and not values.is_meta else 0
    format = fitted_format(peak * element_of(format.element).largest, shape, grid, format, name)
    bits = units.unit_bits(format, group_size(grid))
    if peak and bits and not units.can_count(values, bits, format.element, 1):
        return units.with_float_sums(format, f"the scales of {name} are too fine for exact sums over groups")
    return format


def rounded(floats: Tensor, scales: Scales, element: torch.dtype) -> Codes:
    if floats.is_meta:  # torch is slow to work out even the shapes there
        return Codes.of(floats.new_empty(floats.shape, dtype=torch.uint8), element)
    encoded = native.encode(floats, scales.stored, scales.grid.blocking, element, scales.extra, scales.kind)
    if encoded is not None:
        return Codes.of_rows(encoded, element)
    panel = _CPU_PANEL_ELEMENTS if floats.is_cpu else _DEVICE_PANEL_ELEMENTS
    if torch.compiler.is_compiling() or floats.numel() <= panel:
        return Codes.of(_encode(floats, scales, element).contiguous(), element)
    # A panel at a time, so that the float32 copy is small and stays in cache.
    codes, rows = floats.new_empty(floats.shape, dtype=torch.uint8), len(floats)
    height = max(1, panel * rows // floats.numel())
    for top in range(0, rows, height):
        axis, touched, _ = cut(scales.grid.axes[0], rows, top, min(rows, top + height))
        panel_scales = scales.viewed(operator.itemgetter(touched), scales.grid.with_axis(0, axis))
        codes[top : top + height] = _encode(floats[top : top + height], panel_scales, element).view(torch.uint8)
    return Codes.of(codes, element)


def _encode(floats: Tensor, scales: Scales, element: torch.dtype) -> Tensor:
    return casts.encode(floats, scales.stored, scales.grid.blocking, element, scales.extra, scales.kind)


def may_lose_rows(grid: Grid, format: Format) -> bool:
    """Returns whether rows share scales, so that rounding could turn the quiet half of a fused weight into zeros."""
    if len(grid.axes) < 2 or not grid.axes[-1].is_input:
        return False
    return grid.axes[-2].home != 1 or format.extra in MATRIX_SCALES


def nonzero_rows(floats: Tensor, scales: Scales, element: torch.dtype) -> Tensor:
    """`[2, ..., rows]`: whether each row has any value but zero, before rounding and after it."""
    *rows, cols = scales.grid.blocking
    peaks = block_absmax(floats, [*[(1, 0)] * len(rows), cols])
    if scales.has_outer_scale:  # it is the scales that vanish
        after = as_bytes(scales.stored)
    else:
        after = casts.encode(peaks, scales.stored, [*rows, (1, 0)], element).view(torch.uint8)
    return torch.stack([(peaks > _DEAD_ROW).any(-1), after.any(-1).bool()])


def check_rows(nonzero: Tensor, name: str) -> None:
    before, after = nonzero
    if (lost := int((before & ~after).sum())) > _MOST_LOST_ROWS * before.numel():
        raise ValueError(
            f"quantizing {name} turns {lost} of its {before.numel()} rows into zeros, because they share a scale with "
            "far larger rows. Use a format with a scale for each row, such as int8, or leave it out with filter_fn"
        )
