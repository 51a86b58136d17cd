"""Rounds one rank's part of a weight as the whole would be rounded. Ranks exchange only what cut blocks need."""

from typing import Any

import torch
from torch import Tensor

from tpquant.comm.collectives import all_max
from tpquant.formats import units
from tpquant.formats.format import MATRIX_SCALES, Format
from tpquant.formats.grid import Grid
from tpquant.sharding import maxima
from tpquant.sharding.halos import with_whole_blocks
from tpquant.sharding.layout import Ranges, take
from tpquant.sharding.region import Region
from tpquant.tensor import rounding
from tpquant.tensor.quantized import from_parts
from tpquant.tensor.scales import Scales, grid_of_box


def fitted_format(local: Tensor, region: Region, grid: Grid, format: Format, name: str) -> Format:
    """The format for a split weight, or an error if it cannot hold that weight. Every rank gets the same."""
    if _has_inputs_first(grid):
        return fitted_format(local.mT, region.transposed(), _transposed(grid), format, name)
    if rounding.may_lose_rows(grid, format) and not local.is_meta:
        rounding.check_rows(_whole_nonzero_rows(local, region, grid, format), name)
    if local.is_meta or not units.has_limits(format, rounding.group_size(grid)):
        return format
    peak = _over_all_ranks(torch.tensor([rounding.largest_magnitude(local)], device=local.device), region)
    return rounding.fitted_format(peak.item(), region.shape, grid, format, name)


def quantize_region(
    local: Tensor, region: Region, grid: Grid, format: Format, importance: Tensor | None = None
) -> Tensor:
    """This rank's part of the quantized whole, whose grid is `grid`. `importance` is `[..., inputs]` of the whole."""
    if _has_inputs_first(grid):
        # Inputs go last in memory, where the kernels want them.
        return quantize_region(local.mT, region.transposed(), _transposed(grid), format, importance).mT.detach()
    if format.is_nested and region.is_whole and importance is None:  # one pass over the floats, and not three
        return from_parts(*rounding.rounded_whole(local, grid.copied(), format), format, local.dtype)
    if rounding.is_searched(format):
        cut_blocks = [] if local.is_meta else maxima.cut_blocks(region, grid, local.device)[-1]
        row_maxima = _maxima(local, region, rounding.by_row(grid)) if format.is_nested else None
        all_scales = searched_scales(local, region, grid, format, cut_blocks, row_maxima, importance)
    else:
        all_scales = _scales_from_maxima(local, region, grid, format)
    return rounded_boxes(local, region, all_scales, format)


def _has_inputs_first(grid: Grid) -> bool:
    return not grid.axes[-1].is_input and grid.axes[-2].is_input


def _transposed(grid: Grid) -> Grid:
    *stack, cols, rows = grid.axes
    return Grid((*stack, rows, cols))


def rounded_boxes(local: Tensor, region: Region, all_scales: list[Scales], format: Format) -> Tensor:
    parts = [
        from_parts(rounding.rounded(piece, scales, format.element), scales, format, local.dtype)
        for (_, piece), scales in zip(region.boxes(local), all_scales)
    ]
    return region.joined(parts)


def searched_scales(
    local: Tensor,
    region: Region,
    grid: Grid,
    format: Format,
    cut_blocks: list[int],
    row_maxima: list[Tensor] | None,
    importance: Tensor | None = None,
) -> list[Scales]:
    """Returns each box's int4 scales. Every rank that holds a part of a group searches all of it.

    A nested weight needs `row_maxima`: for each box, the largest magnitude in each of its whole rows.
    """
    found, extended = [], with_whole_blocks(local, region, grid.axes[-1], cut_blocks)
    for index, ((box, _), (whole_box, piece)) in enumerate(zip(region.boxes(local), extended)):
        row_scales = None if row_maxima is None else rounding.row_scales_for(row_maxima[index])
        box_importance = None if importance is None else _part_of(importance, (*whole_box[:-2], whole_box[-1]))
        scales = rounding.searched_scales(piece, grid, format, box_importance, row_scales)
        found.append(scales.on(grid_of_box(grid, format, region.shape, box)[0]))
    return found


def _part_of(whole: Tensor, box: Ranges) -> Tensor:
    for dim, edges in enumerate(box):
        whole = take(whole, dim, (edges,))
    return whole


def _scales_from_maxima(local: Tensor, region: Region, grid: Grid, format: Format) -> list[Scales]:
    absmaxes: Any = _maxima(local, region, grid)
    peaks: Any = (
        _maxima(local, region, rounding.by_matrix(grid)) if format.extra in MATRIX_SCALES else [None] * len(absmaxes)
    )
    return [
        rounding.scales_from_maxima(absmax, grid_of_box(grid, format, region.shape, box)[0], format, peak)
        for (box, _), absmax, peak in zip(region.boxes(local), absmaxes, peaks)
    ]


def _maxima(local: Tensor, region: Region, grid: Grid) -> list[Tensor]:
    """Returns, for each box, the largest magnitude in each whole block that it touches."""
    boxes, pieces = zip(*region.boxes(local))
    absmaxes = [
        rounding.block_absmax(piece, grid.cut_to(region.shape, box)[0].blocking) for box, piece in zip(boxes, pieces)
    ]
    if not local.is_meta:
        maxima.over_region(absmaxes, list(boxes), region, grid)
    return absmaxes


def _whole_nonzero_rows(local: Tensor, region: Region, grid: Grid, format: Format) -> Tensor:
    whole = local.new_zeros((2, *region.shape[:-1]), dtype=torch.int32)
    for (box, piece), scales in zip(region.boxes(local), _scales_from_maxima(local, region, grid, format)):
        rows = (slice(None), *(slice(*edges) for edges in box[:-1]))
        whole[rows] |= rounding.nonzero_rows(piece, scales, format.element)
    return _over_all_ranks(whole, region).bool()


def _over_all_ranks(values: Tensor, region: Region) -> Tensor:
    for group in region.groups:
        values = all_max(values, group)
    return values
