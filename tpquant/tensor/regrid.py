"""Moves scales from one grid to another without changing any value that they stand for."""

import functools
import math
from collections.abc import Container, Sequence

import torch
from torch import Tensor

from tpquant._support import torch_private
from tpquant.formats import casts
from tpquant.formats.elements import INT4
from tpquant.formats.format import ZERO_POINT
from tpquant.formats.grid import Axis, Grid, Hold, joined, narrowest, overlaid
from tpquant.tensor import reordering
from tpquant.tensor.quantized import QuantizedTensor
from tpquant.tensor.scales import Scales


def sampled(scales: Scales, shape: Sequence[int], target: Grid) -> Scales:
    """Returns the scale of the first element of each block of `target`. That is exact if `target` is finer."""
    return scales.copied(functools.partial(_sample, shape, scales.grid, target), target)


def _sample(shape: Sequence[int], source: Grid, target: Grid, blocks: Tensor) -> Tensor:
    for dim, (old, new) in enumerate(zip(source.axes, target.axes)):
        if (old.block, old.offset) == (new.block, new.offset):
            continue
        size = int(shape[dim])
        if size == 0:
            blocks = blocks.new_zeros((*blocks.shape[:dim], new.count(0), *blocks.shape[dim + 1 :]))
        else:
            indices = [old.block_of(start) for start in new.starts(size)]
            blocks = blocks.index_select(dim, torch.tensor(indices, device=blocks.device))
    return blocks


def moved(x: QuantizedTensor, target: Grid) -> Scales | None:
    """Scales on `target` that give `x`'s codes the same values, or None if there are none."""
    if x.grid.axes == target.axes:
        return x.scales.on(target)
    common = Grid(tuple(overlaid(pair) for pair in zip(target.axes, x.grid.axes)))
    fine = sampled(x.scales, x.shape, common)
    candidate = sampled(fine, x.shape, target)
    if common.blocking == target.blocking or x.numel() == 0:
        return candidate
    if not has_values(x):
        return candidate if x.is_meta else None
    differs = sampled(candidate, x.shape, common).differ_from(fine)
    if not differs.any():
        return candidate
    # Padding has scales of its own, but its zeros can be zeros under other scales too.
    if x.format.element == INT4:
        return candidate if torch.equal(candidate.decode(x.codes), x.scales.decode(x.codes)) else None
    return None if (differs & (casts.block_absmax(x.codes.unpacked(), common.blocking) > 0)).any() else candidate


def has_values(x: QuantizedTensor) -> bool:
    return all(map(torch_private.has_values, x.parts()))


def coarsened(x: QuantizedTensor, except_dims: Container[int] = ()) -> QuantizedTensor:
    """`x` back on the blocks it was quantized with, along each dim where its scales allow that."""
    for dim, axis in enumerate(x.grid.axes):
        if axis.block != axis.home and dim not in except_dims:
            home = x.grid.with_axis(dim, axis.with_block(axis.home))
            x = _with_padding_recoded(x, home)
            scales = moved(x, home)
            x = x if scales is None else x.rebuilt(x.codes, scales)
    return x


def _with_padding_recoded(x: QuantizedTensor, coarser: Grid) -> QuantizedTensor:
    """Gives padding, which an empty shard has under a scale of 0, the zero point of the block that it joins."""
    if x.scales.kind != ZERO_POINT or not has_values(x) or x.scales.stored.all():
        return x
    wanted = sampled(sampled(x.scales, x.shape, coarser), x.shape, x.grid)
    is_padding = casts.repeated((x.scales.stored == 0) & (wanted.stored != 0), x.shape, x.grid.blocking)
    codes = torch.where(is_padding, wanted.zero_codes(INT4, x.shape), x.codes.unpacked())
    return x.rebuilt(x.codes.repacked(codes), x.scales)


def with_whole_blocks(x: QuantizedTensor, dims: Container[int]) -> QuantizedTensor:
    """Refines these dims until they neither start nor end within a block."""
    axes = tuple(
        axis.with_block(math.gcd(axis.block, axis.offset, size)) if dim in dims else axis
        for dim, (axis, size) in enumerate(zip(x.grid.axes, x.shape))
    )
    return x.rebuilt(x.codes, sampled(x.scales, x.shape, x.grid._replace(axes=axes)))


def join_scales(pieces: Sequence[Scales], shapes: Sequence[Sequence[int]], dim: int) -> Scales:
    """Returns the scales of tensors of these shapes, laid end to end along `dim`."""
    hold = narrowest(*(piece.grid.hold for piece in pieces)).copied()
    filled = [index for index, shape in enumerate(shapes) if shape[dim]] or [0]
    pieces, shapes = [pieces[index] for index in filled], [shapes[index] for index in filled]
    sizes = [int(shape[dim]) for shape in shapes]
    by_dim: list[Sequence[Axis]] = list(zip(*(piece.grid.axes for piece in pieces)))
    axes = tuple(joined(along, sizes) if d == dim else overlaid(along) for d, along in enumerate(by_dim))
    whole, refined, position = Grid(axes, hold), [], 0
    for piece, shape, size in zip(pieces, shapes, sizes):
        refined.append(sampled(piece, shape, whole.with_axis(dim, axes[dim].at(position))))
        position += size
    return Scales.cat(refined, dim, whole)


def as_whole(tensor: Tensor, except_dims: Container[int] = ()) -> Tensor:
    """Marks a tensor that was just put together from all its shards as sharing no block with anything."""
    if not isinstance(tensor, QuantizedTensor):
        return tensor
    scales = tensor.scales.with_shared_outer_scales().on(tensor.grid._replace(hold=Hold.WHOLE))
    return reordering.sorted_by_group(coarsened(tensor.rebuilt(tensor.codes, scales), except_dims))
