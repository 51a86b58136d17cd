"""Completes the blocks that a split cuts through, with the values that other ranks hold."""

import torch
from torch import Tensor

from tpquant.comm.collectives import all_max
from tpquant.formats.grid import Axis
from tpquant.sharding.layout import Ranges
from tpquant.sharding.region import Region


def with_whole_blocks(local: Tensor, region: Region, axis: Axis, cut_blocks: list[int]) -> list[tuple[Ranges, Tensor]]:
    """Returns `region.boxes(local)`, extended along the last dim to the edges of their blocks. Every rank calls it.

    `cut_blocks` lists those that any rank holds only a part of. Only their values are sent.
    """
    size = region.shape[-1]
    width = axis.block or max(size, 1)
    shared = _shared_blocks(local, region, width, cut_blocks)

    def values_of(box: Ranges, start: int, stop: int) -> Tensor:
        """Returns the values from `start` to `stop`, which lie within one block."""
        block = start // width
        if block not in cut_blocks or start == stop:
            return local.new_zeros((*(end - first for first, end in box[:-1]), stop - start))
        in_block = _rows_of(shared, box).select(-2, cut_blocks.index(block))
        return in_block.narrow(-1, start % width, stop - start).to(local.dtype)

    extended = []
    for box, piece in region.boxes(local):
        start, stop = box[-1]
        first, end = (start // width * width, min(size, -(-stop // width) * width)) if axis.block else (0, size)
        if (first, end) == (start, stop) or (axis.block and start == stop):
            extended.append((box, piece))
        else:
            parts = [values_of(box, first, start), piece, values_of(box, stop, end)]
            extended.append(((*box[:-1], (first, end)), torch.cat(parts, -1)))
    return extended


def _shared_blocks(local: Tensor, region: Region, width: int, cut_blocks: list[int]) -> Tensor:
    """Returns the values of the cut blocks as `[..., cut blocks, width]`, the same on every rank."""
    shared = local.new_full((*region.shape[:-1], len(cut_blocks), width), -torch.inf, dtype=torch.float32)
    for box, piece in region.boxes(local):
        start, stop = box[-1]
        for place, block in enumerate(cut_blocks):
            first, end = max(start, block * width), min(stop, (block + 1) * width)
            if first < end:
                target = _rows_of(shared, box).select(-2, place).narrow(-1, first % width, end - first)
                target.copy_(piece.narrow(-1, first - start, end - first))
    for group in region.groups if cut_blocks else ():
        shared = all_max(shared, group)
    return shared


def _rows_of(shared: Tensor, box: Ranges) -> Tensor:
    return shared[tuple(slice(*edges) for edges in box[:-1])]
