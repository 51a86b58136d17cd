"""Moves between a weight's own order of inputs and the sorted order in which reordered groups are kept.

`places` has a weight's dims, with size 1 along its outputs. For each input it holds the index in the sorted weight,
whose other inputs are padding.
"""

import torch
from torch import Tensor

from tpquant.formats.grid import Axis, Grid, Hold
from tpquant.tensor.codes import Codes
from tpquant.tensor.scales import Scales


def input_dim(grid: Grid) -> int | None:
    return next((dim for dim, axis in enumerate(grid.axes) if axis.is_input), None)


def outline(codes: Codes, grid: Grid, places: Tensor) -> Codes:
    """The shape and strides that sorted codes would have in their own order. Their values are not to be read."""
    assert codes.packing is not None
    shape = [inputs if axis.is_input else size for size, inputs, axis in zip(codes.shape, places.shape, grid.axes)]
    strides, stride = [0] * len(shape), 1
    for dim in reversed(codes.packing.memory_order):
        strides[dim], stride = stride, stride * max(shape[dim], 1)
    return Codes(codes.stored, codes.packing._replace(shape=tuple(shape), stride=tuple(strides), offset=0))


def indices(shape: torch.Size, grid: Grid, places: Tensor) -> tuple[int, Tensor]:
    """The dim and the index that `gather` and `scatter` take, for a sorted tensor of this shape."""
    dim = input_dim(grid)
    assert dim is not None
    return dim, places.long().expand(*shape[:dim], -1, *shape[dim + 1 :])


def picked(values: Tensor, grid: Grid, places: Tensor) -> Tensor:
    return values.gather(*indices(values.shape, grid, places))


def blocks_of(places: Tensor, grid: Grid) -> Tensor:
    return places // next(axis.block for axis in grid.axes if axis.is_input)


def in_order(codes: Codes, scales: Scales, places: Tensor) -> tuple[Codes, Scales]:
    """The codes in their own order, and a scale for each."""
    grid, layout = scales.grid, outline(codes, scales.grid, places)
    values = codes.stored.new_empty_strided(layout.shape, layout.stride())
    values.copy_(picked(codes.unpacked(), grid, places))
    axes = tuple(Axis(1, 1, is_input=True) if axis.is_input else axis for axis in grid.axes)
    blocks = blocks_of(places, grid)
    return codes.repacked(values), scales.copied(lambda part: picked(part, grid, blocks), Grid(axes, Hold.WHOLE))


def sorted_input(x: Tensor, places: Tensor, width: int, ends: Tensor | None) -> Tensor:
    """A layer's input in its weight's sorted order, with zeros for the padding. `ends` are those of a stack's runs."""
    index = places.squeeze(-2).long()
    if ends is not None:
        experts = torch.bucketize(torch.arange(len(x), device=x.device), ends, right=True)
        index = index[experts.clamp(max=len(index) - 1)]
    return x.new_zeros(*x.shape[:-1], width).scatter(-1, index.expand(x.shape), x)
