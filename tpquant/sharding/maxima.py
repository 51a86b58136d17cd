"""The largest magnitude in each block of a split tensor, as one rank would find it if it held the whole."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tpquant.comm.collectives import all_max
from tpquant.comm.group import Group
from tpquant.formats.grid import Axis, Grid, block_count
from tpquant.sharding.layout import Layout, Range, Ranges
from tpquant.sharding.region import Region


def cuts_blocks(layout: Layout, block: int) -> bool:
    """Whether some block is on several ranks. A block of 0 spans the dim."""
    return not block or layout.cuts % block != 0


def blocks_cut_by(layout: Layout, axis: Axis) -> list[int]:
    return _blocks_cut_at([edges for ranges in layout.ranges for edges in ranges], axis, layout.size)


def along_last_dim(local: Tensor, block: int, layout: Layout, group: Group) -> Tensor:
    """Returns the maxima over all ranks of the blocks that this rank touches.

    `local` is `[..., blocks]`, with an entry for each block that each of this rank's ranges touches.
    """
    if not block:
        return all_max(local, group)
    if not cuts_blocks(layout, block):
        return local
    touched = [
        start // block + torch.arange(block_count(stop - start, block, start % block), device=local.device)
        for start, stop in layout.ranges[group.rank]
    ]
    places = torch.cat(touched).expand_as(local)
    whole = local.new_zeros((*local.shape[:-1], block_count(layout.size, block, 0)))
    return all_max(whole.scatter_reduce(-1, places, local, "amax"), group).gather(-1, places)


def over_region(maxima: list[Tensor], boxes: list[Ranges], region: Region, grid: Grid) -> None:
    """Corrects each box's maxima in place. Only blocks on the edge of some box are stored or sent."""
    counts, device = grid.counts(region.shape), maxima[0].device
    touched = [grid.cut_to(region.shape, box)[1] for box in boxes]
    for dim, blocks in enumerate(cut_blocks(region, grid, device)):
        if not blocks:
            continue
        edge = maxima[0].new_zeros([len(blocks) if d == dim else count for d, count in enumerate(counts)])
        # For each cut block in each box: its view of that box's maxima, and its place in `edge`.
        overlaps: list[tuple[Tensor, Any]] = []
        for box_maxima, slices in zip(maxima, touched):
            box_blocks = range(counts[dim])[slices[dim]]
            for place, block in enumerate(blocks):
                if block in box_blocks:
                    in_edge = (*slices[:dim], place, *slices[dim + 1 :])
                    overlaps.append((box_maxima.select(dim, box_blocks.index(block)), in_edge))
        for box_maxima, in_edge in overlaps:
            edge[in_edge] = torch.maximum(edge[in_edge], box_maxima)
        for group in region.groups:
            edge = all_max(edge, group)
        for box_maxima, in_edge in overlaps:
            box_maxima.copy_(edge[in_edge])


def cut_blocks(region: Region, grid: Grid, device: torch.device) -> list[list[int]]:
    """Returns, for each dim, the blocks within which a range of any rank starts or stops."""
    own = [_blocks_cut_at(*each) for each in zip(region.ranges, grid.axes, region.shape)]
    if not region.groups:
        return own
    # A block of one element cannot be cut, and needs no flag.
    counts = [0 if axis.block == 1 else axis.count(size) for axis, size in zip(grid.axes, region.shape)]
    flags = torch.zeros(sum(counts), dtype=torch.int32, device="cpu")
    for is_cut, blocks in zip(flags.split(counts), own):
        for block in blocks:
            is_cut[block] = 1
    for group in region.groups if len(flags) else ():
        flags = all_max(flags.to(device), group).cpu()
    return [is_cut.nonzero().flatten().tolist() for is_cut in flags.split(counts)]


def _blocks_cut_at(ranges: Sequence[Range], axis: Axis, size: int) -> list[int]:
    inner = (edge for edges in ranges for edge in edges if 0 < edge < size)
    return sorted({axis.block_of(edge) for edge in inner if axis.block_of(edge - 1) == axis.block_of(edge)})
