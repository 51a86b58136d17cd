"""Ops whose result shares codes and scales with its argument."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from tpquant.formats import grid as grids
from tpquant.formats.grid import SEPARATE, SPANNING, Grid
from tpquant.tensor.quantized import QuantizedTensor, implements, unsupported
from tpquant.tensor.scales import Scales

aten = torch.ops.aten


@implements(aten.detach.default, aten.alias.default, folded=True)
def alias(x: QuantizedTensor) -> Tensor:
    return x.rebuilt(x.codes.viewed(Tensor.detach), _same_scales(x, x.grid))


@implements(aten.slice.Tensor)
def slice_(
    x: QuantizedTensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> QuantizedTensor:
    codes = x.codes.viewed(lambda codes: aten.slice(codes, dim, start, end, step))
    dim %= x.ndim
    start, end, _ = slice(start, end).indices(x.shape[dim])
    axis, touched, hold = grids.cut(x.grid.axes[dim], int(x.shape[dim]), start, max(start, end), step)
    edges, grid = (touched.start, touched.stop, touched.step or 1), x.grid.with_axis(dim, axis, hold)
    return x.rebuilt(codes, x.scales.viewed(lambda blocks: aten.slice(blocks, dim, *edges), grid))


@implements(aten.split.Tensor)
def split(x: QuantizedTensor, size: int, dim: int = 0) -> list[QuantizedTensor]:
    return split_with_sizes(x, [part.shape[dim] for part in _shaped_like(x).split(size, dim)], dim)


@implements(aten.split_with_sizes.default)
def split_with_sizes(x: QuantizedTensor, sizes: Sequence[int], dim: int = 0) -> list[QuantizedTensor]:
    _shaped_like(x).split_with_sizes(sizes, dim)  # for torch's own errors
    return [slice_(x, dim, *edges) for edges in itertools.pairwise([0, *itertools.accumulate(sizes)])]


@implements(aten.select.int)
def select(x: QuantizedTensor, dim: int, index: int) -> Tensor:
    codes = x.codes.viewed(lambda codes: codes.select(dim, index))
    dim %= x.ndim
    index %= x.shape[dim]
    _, touched, hold = grids.cut(x.grid.axes[dim], x.shape[dim], index, index + 1)
    grid = x.grid.with_axis(dim, None, hold)
    return x.rebuilt(codes, x.scales.viewed(lambda blocks: blocks.select(dim, touched.start or 0), grid))


@implements(aten.unbind.int)
def unbind(x: QuantizedTensor, dim: int = 0) -> list[Tensor]:
    return [select(x, dim, index) for index in range(x.shape[dim])]


@implements(aten.permute.default)
def permute(x: QuantizedTensor, dims: list[int]) -> QuantizedTensor:
    codes = x.codes.viewed(lambda codes: codes.permute(dims))
    grid = x.grid._replace(axes=tuple(x.grid.axes[dim] for dim in dims))
    return x.rebuilt(codes, x.scales.viewed(lambda blocks: blocks.permute(dims), grid))


@implements(aten.transpose.int)
def transpose(x: QuantizedTensor, first: int, second: int) -> QuantizedTensor:
    dims = list(range(x.ndim))
    if dims:
        dims[first], dims[second] = dims[second], dims[first]
    return permute(x, dims)


@implements(aten.t.default)
def t(x: QuantizedTensor) -> QuantizedTensor:
    x.codes.viewed(Tensor.t)  # for torch's own errors
    return transpose(x, 0, -1)


@implements(aten.unsqueeze.default)
def unsqueeze(x: QuantizedTensor, dim: int) -> QuantizedTensor:
    codes = x.codes.viewed(lambda codes: codes.unsqueeze(dim))
    dim %= len(codes.shape)
    axes = (*x.grid.axes[:dim], SEPARATE, *x.grid.axes[dim:])  # so that stacked tensors keep their own scales
    return x.rebuilt(codes, x.scales.viewed(lambda blocks: blocks.unsqueeze(dim), x.grid._replace(axes=axes)))


@implements(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def squeeze(x: QuantizedTensor, dim: int | Sequence[int] | None = None) -> Tensor:
    named = list(range(x.ndim)) if dim is None else dim
    named = [named] if isinstance(named, int) else list(named)
    codes = x.codes.viewed(lambda codes: codes.squeeze(named))
    dims = [d % x.ndim for d in named if x.ndim and x.shape[d] == 1]
    axes = tuple(axis for d, axis in enumerate(x.grid.axes) if d not in dims)
    return x.rebuilt(codes, x.scales.viewed(lambda blocks: blocks.squeeze(dims), x.grid._replace(axes=axes)))


@implements(aten.expand.default)
def expand(x: QuantizedTensor, shape: Sequence[int], *, implicit: bool = False) -> Tensor:
    codes = x.codes.viewed(lambda codes: codes.expand(shape))
    while x.ndim < len(codes.shape):
        x = unsqueeze(x, 0)
    axes = [axis if old == new else SPANNING for axis, old, new in zip(x.grid.axes, x.shape, codes.shape)]
    return x.rebuilt(codes, _same_scales(x, x.grid._replace(axes=tuple(axes))))


@implements(aten.view.default, "aten._unsafe_view.default", folded=True)
def view(x: QuantizedTensor, shape: Sequence[int]) -> Tensor:
    codes = x.codes.viewed(lambda codes: codes.view(shape))
    described = x.grid.folded_from or tuple(x.shape)
    if codes.shape == described:
        return x.rebuilt(codes, _same_scales(x, x.grid._replace(folded_from=None)))
    axes = grids.reshaped(x.grid.axes, described, codes.shape)
    if axes is not None:
        grid = Grid(axes, x.grid.hold)
        counts = grid.counts(codes.shape)
        if x.numel() == 0:
            return x.rebuilt(codes, x.scales.copied(lambda blocks: blocks.new_empty(counts), grid))
        try:
            return x.rebuilt(codes, x.scales.viewed(lambda blocks: blocks.view(counts), grid))
        except (RuntimeError, ValueError):
            pass  # the scales' strides do not allow it, and a copy would not follow later writes
    return x.rebuilt(codes, _same_scales(x, x.grid._replace(folded_from=described)))


@implements("aten._reshape_alias.default", folded=True)
def reshape_alias(x: QuantizedTensor, shape: Sequence[int], stride: Sequence[int]) -> Tensor:
    return view(x, shape)


@implements(aten.as_strided.default)
def as_strided(x: QuantizedTensor, shape: Sequence[int], stride: Sequence[int], offset: int | None = None) -> Tensor:
    """Only a leading corner of the tensor, which is how FSDP and DTensor drop padding."""
    same_steps = all(size <= 1 or new == old for size, new, old in zip(shape, stride, x.stride()))
    fits = len(shape) == x.ndim and all(new <= old for new, old in zip(shape, x.shape))
    if not (fits and (same_steps or 0 in shape) and offset in (None, x.storage_offset())):
        raise unsupported(f"aten.as_strided from {list(x.shape)} to {list(shape)} with strides {list(stride)}")
    corner = x
    for dim, size in enumerate(shape):
        corner = slice_(corner, dim, 0, size)
    return x.rebuilt(x.codes.viewed(lambda codes: codes.as_strided(shape, stride, offset)), corner.scales)


def _same_scales(x: QuantizedTensor, grid: Grid) -> Scales:
    return x.scales.viewed(Tensor.detach, grid)


def _shaped_like(x: QuantizedTensor) -> Tensor:
    return torch.empty(x.shape, device="meta")
