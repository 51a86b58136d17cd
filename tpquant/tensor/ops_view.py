"""Ops whose result shares codes and scales with its argument."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from tpquant.formats import grid as grids
from tpquant.formats.grid import SEPARATE, SPANNING, Grid, Hold
from tpquant.kernels.memory import check_after_writes
from tpquant.tensor.quantized import QuantizedTensor, implements, unsupported
from tpquant.tensor.scales import Scales

aten = torch.ops.aten


@implements(aten.detach.default, aten.alias.default, folded=True, reordered=True)
def alias(x: QuantizedTensor) -> Tensor:
    return x.rebuilt(x.codes.viewed(Tensor.detach), _same_scales(x, x.grid))


@implements(aten.slice.Tensor, reordered=True)
def slice_(
    x: QuantizedTensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> QuantizedTensor:
    def sliced(tensor: Tensor) -> Tensor:
        return aten.slice(tensor, dim, start, end, step)

    if _is_reordered_along(x, dim):  # these inputs lie all over the stored rows
        hold = Hold.WHOLE if len(range(x.shape[dim])[start:end:step]) == x.shape[dim] else Hold.SHARED
        grid = x.grid.with_axis(dim % x.ndim, x.grid.axes[dim], hold)
        return x.rebuilt(x.codes.viewed(Tensor.detach), _same_scales(x, grid), sliced)
    codes = x.codes.viewed(sliced)
    dim %= x.ndim
    start, end, _ = slice(start, end).indices(x.shape[dim])
    axis, touched, hold = grids.cut(x.grid.axes[dim], int(x.shape[dim]), start, max(start, end), step)
    edges, grid = (touched.start, touched.stop, touched.step or 1), x.grid.with_axis(dim, axis, hold)
    scales = x.scales.viewed(lambda blocks: aten.slice(blocks, dim, *edges), grid)
    return x.rebuilt(codes, scales, lambda places: places if places.shape[dim] == 1 else sliced(places))


@implements(aten.split.Tensor, reordered=True)
def split(x: QuantizedTensor, size: int, dim: int = 0) -> list[QuantizedTensor]:
    return split_with_sizes(x, [part.shape[dim] for part in _shaped_like(x).split(size, dim)], dim)


@implements(aten.split_with_sizes.default, reordered=True)
def split_with_sizes(x: QuantizedTensor, sizes: Sequence[int], dim: int = 0) -> list[QuantizedTensor]:
    _shaped_like(x).split_with_sizes(sizes, dim)  # for torch's own errors
    return [slice_(x, dim, *edges) for edges in itertools.pairwise([0, *itertools.accumulate(sizes)])]


@implements(aten.select.int, reordered=True)
def select(x: QuantizedTensor, dim: int, index: int) -> Tensor:
    x = _copy_in_order(x) if _is_reordered_along(x, dim) else x
    codes = x.codes.viewed(lambda codes: codes.select(dim, index))
    dim %= x.ndim
    index %= x.shape[dim]
    _, touched, hold = grids.cut(x.grid.axes[dim], x.shape[dim], index, index + 1)
    grid = x.grid.with_axis(dim, None, hold)
    scales = x.scales.viewed(lambda blocks: blocks.select(dim, touched.start or 0), grid)
    return x.rebuilt(codes, scales, lambda places: places.select(dim, index % places.shape[dim]))


@implements(aten.unbind.int, reordered=True)
def unbind(x: QuantizedTensor, dim: int = 0) -> list[Tensor]:
    return [select(x, dim, index) for index in range(x.shape[dim])]


@implements(aten.permute.default, reordered=True)
def permute(x: QuantizedTensor, dims: list[int]) -> QuantizedTensor:
    check_after_writes(x.scale, x.check_scales)  # a matmul is about to take this view, which knows of no write
    codes = x.codes.viewed(lambda codes: codes.permute(dims))
    grid = x.grid._replace(axes=tuple(x.grid.axes[dim] for dim in dims))
    return x.rebuilt(
        codes, x.scales.viewed(lambda blocks: blocks.permute(dims), grid), lambda places: places.permute(dims)
    )


@implements(aten.transpose.int, reordered=True)
def transpose(x: QuantizedTensor, first: int, second: int) -> QuantizedTensor:
    dims = list(range(x.ndim))
    if dims:
        dims[first], dims[second] = dims[second], dims[first]
    return permute(x, dims)


@implements(aten.t.default, reordered=True)
def t(x: QuantizedTensor) -> QuantizedTensor:
    x.codes.viewed(Tensor.t)  # for torch's own errors
    return transpose(x, 0, -1)


@implements(aten.unsqueeze.default, reordered=True)
def unsqueeze(x: QuantizedTensor, dim: int) -> QuantizedTensor:
    codes = x.codes.viewed(lambda codes: codes.unsqueeze(dim))
    dim %= len(codes.shape)
    axes = (*x.grid.axes[:dim], SEPARATE, *x.grid.axes[dim:])  # so that stacked tensors keep their own scales
    scales = x.scales.viewed(lambda blocks: blocks.unsqueeze(dim), x.grid._replace(axes=axes))
    return x.rebuilt(codes, scales, lambda places: places.unsqueeze(dim))


@implements(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, reordered=True)
def squeeze(x: QuantizedTensor, dim: int | Sequence[int] | None = None) -> Tensor:
    x = _copy_in_order(x)
    named = list(range(x.ndim)) if dim is None else dim
    named = [named] if isinstance(named, int) else list(named)
    codes = x.codes.viewed(lambda codes: codes.squeeze(named))
    dims = [d % x.ndim for d in named if x.ndim and x.shape[d] == 1]
    axes = tuple(axis for d, axis in enumerate(x.grid.axes) if d not in dims)
    return x.rebuilt(codes, x.scales.viewed(lambda blocks: blocks.squeeze(dims), x.grid._replace(axes=axes)))


@implements(aten.expand.default, reordered=True)
def expand(x: QuantizedTensor, shape: Sequence[int], *, implicit: bool = False) -> Tensor:
    x = _copy_in_order(x)
    codes = x.codes.viewed(lambda codes: codes.expand(shape))
    while x.ndim < len(codes.shape):
        x = unsqueeze(x, 0)
    axes = [axis if old == new else SPANNING for axis, old, new in zip(x.grid.axes, x.shape, codes.shape)]
    return x.rebuilt(codes, _same_scales(x, x.grid._replace(axes=tuple(axes))))


@implements(aten.view.default, "aten._unsafe_view.default", folded=True, reordered=True)
def view(x: QuantizedTensor, shape: Sequence[int]) -> Tensor:
    if x.places is not None and tuple(shape) == x.shape:
        return alias(x)
    x = _copy_in_order(x)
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


@implements("aten._reshape_alias.default", folded=True, reordered=True)
def reshape_alias(x: QuantizedTensor, shape: Sequence[int], stride: Sequence[int]) -> Tensor:
    return view(x, shape)


@implements(aten.as_strided.default, reordered=True)
def as_strided(x: QuantizedTensor, shape: Sequence[int], stride: Sequence[int], offset: int | None = None) -> Tensor:
    """Returns a leading corner of the tensor, which is how FSDP and DTensor drop padding. Any other view raises."""
    same_steps = all(size <= 1 or new == old for size, new, old in zip(shape, stride, x.stride()))
    fits = len(shape) == x.ndim and all(new <= old for new, old in zip(shape, x.shape))
    if not (fits and (same_steps or 0 in shape) and offset in (None, x.storage_offset())):
        raise unsupported(f"aten.as_strided from {list(x.shape)} to {list(shape)} with strides {list(stride)}")
    corner = x
    for dim, size in enumerate(shape):
        corner = slice_(corner, dim, 0, size)
    if x.places is not None:
        return corner
    return x.rebuilt(x.codes.viewed(lambda codes: codes.as_strided(shape, stride, offset)), corner.scales)


def _is_reordered_along(x: QuantizedTensor, dim: int) -> bool:
    return x.places is not None and x.grid.axes[dim].is_input


def _copy_in_order(x: QuantizedTensor) -> QuantizedTensor:
    """Returns a copy for a view that reordered groups cannot give. It refuses new scales, which would miss `x`."""
    if x.places is None:
        return x
    copy = x.in_order()
    return copy.rebuilt(copy.codes, copy.scales.on(copy.grid._replace(hold=Hold.SHARED)))


def _same_scales(x: QuantizedTensor, grid: Grid) -> Scales:
    return x.scales.viewed(Tensor.detach, grid)


def _shaped_like(x: QuantizedTensor) -> Tensor:
    return torch.empty(x.shape, device="meta")
