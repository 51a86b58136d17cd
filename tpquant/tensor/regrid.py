"""Moves scales from one grid to another without changing any value that they stand for."""

import math
from collections.abc import Container, Sequence

import torch
from torch import Tensor

from tpquant._support import torch_private
from tpquant.formats import casts
from tpquant.formats.grid import CUT, WHOLE, Axis, Grid, joined, overlaid
from tpquant.tensor.quantized import QuantizedTensor, as_bytes


def sampled(scale: Tensor, shape: Sequence[int], source: Grid, target: Grid) -> Tensor:
    """For each block of `target`, the scale of its first element. Exact if `target` is the finer grid."""
    raw = as_bytes(scale)
    for dim, (old, new) in enumerate(zip(source.axes, target.axes)):
        if (old.block, old.offset) == (new.block, new.offset):
            continue
        size = int(shape[dim])
        if size == 0:
            raw = raw.new_zeros((*raw.shape[:dim], new.count(0), *raw.shape[dim + 1 :]))
        else:
            indices = [old.block_of(start) for start in new.starts(size)]
            raw = raw.index_select(dim, torch.tensor(indices, device=raw.device))
    return raw.view(scale.dtype)


def moved(x: QuantizedTensor, target: Grid) -> Tensor | None:
    """Scales on `target` that give `x`'s codes the same values, or None if there are none."""
    common = Grid(tuple(overlaid(pair) for pair in zip(target.axes, x.grid.axes)))
    fine = sampled(x.scale, x.shape, x.grid, common)
    candidate = sampled(fine, x.shape, common, target)
    if common.blocking == target.blocking or x.numel() == 0:
        return candidate
    if not torch_private.has_values(x.scale):
        return candidate if x.is_meta else None
    differs = as_bytes(sampled(candidate, x.shape, target, common)) != as_bytes(fine)
    # Padding has scales of its own, but zero codes are zero under any scale.
    if differs.any() and (differs & (casts.block_absmax(as_bytes(x.qdata), common.blocking) > 0)).any():
        return None
    return candidate


def coarsened(x: QuantizedTensor, except_dims: Container[int] = ()) -> QuantizedTensor:
    """`x` back on the blocks it was quantized with, along each dim where its scales allow that."""
    for dim, axis in enumerate(x.grid.axes):
        if axis.block != axis.home and dim not in except_dims:
            target = x.grid.with_axis(dim, axis.with_block(axis.home))
            if (scale := moved(x, target)) is not None:
                x = x.rebuilt(x.qdata, scale, target)
    return x


def with_whole_blocks(x: QuantizedTensor) -> QuantizedTensor:
    """Refines each dim that is refined already, until it neither starts nor ends within a block."""
    axes = tuple(
        axis if axis.block == axis.home else axis.with_block(math.gcd(axis.block, axis.offset, size))
        for axis, size in zip(x.grid.axes, x.shape)
    )
    finer = x.grid._replace(axes=axes)
    return x.rebuilt(x.qdata, sampled(x.scale, x.shape, x.grid, finer), finer)


def join_scales(
    scales: Sequence[Tensor], grids: Sequence[Grid], shapes: Sequence[Sequence[int]], dim: int
) -> tuple[Tensor, Grid]:
    """The scales and grid of tensors laid end to end along `dim`."""
    parts = [part for part in zip(scales, grids, shapes) if part[2][dim]] or [(scales[0], grids[0], shapes[0])]
    sizes = [int(shape[dim]) for _, _, shape in parts]
    by_dim: list[Sequence[Axis]] = list(zip(*(grid.axes for _, grid, _ in parts)))
    axes = tuple(joined(along, sizes) if d == dim else overlaid(along) for d, along in enumerate(by_dim))
    whole = Grid(axes, min(CUT, max(abs(grid.hold) for grid in grids)))
    pieces, position = [], 0
    for (scale, grid, shape), size in zip(parts, sizes):
        pieces.append(as_bytes(sampled(scale, shape, grid, whole.with_axis(dim, axes[dim].at(position)))))
        position += size
    return torch.cat(pieces, dim).view(scales[0].dtype), whole


def as_whole(tensor: Tensor, except_dims: Container[int] = ()) -> Tensor:
    """For a tensor just put together from all its shards: it no longer shares a block with anything."""
    if not isinstance(tensor, QuantizedTensor):
        return tensor
    return coarsened(tensor.rebuilt(tensor.qdata, tensor.scale, tensor.grid._replace(hold=WHOLE)), except_dims)
