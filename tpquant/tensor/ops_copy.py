"""Ops that copy, allocate or overwrite codes and scales. None of them rounds a value again."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tpquant._support import torch_private
from tpquant.formats import casts
from tpquant.formats.grid import CUT, SHARED, SPANNING, WHOLE, Grid, may_reunite, picked
from tpquant.tensor import regrid
from tpquant.tensor.quantized import (
    FLOAT_DTYPES,
    QuantizedTensor,
    as_bytes,
    implements,
    quantize,
    unsupported,
)

aten = torch.ops.aten


@implements(aten.clone.default, aten._to_copy.default, folded=True)
def to_copy(
    x: QuantizedTensor,
    *,
    dtype: torch.dtype | None = None,
    memory_format: torch.memory_format | None = None,
    **where: Any,
) -> Tensor:
    """A new dtype changes what the tensor dequantizes to. Codes and scales keep theirs."""
    codes = aten._to_copy(as_bytes(x.qdata), memory_format=memory_format, **where).view(x.qdata.dtype)
    scale = aten._to_copy(as_bytes(x.scale), memory_format=memory_format, **where).view(x.scale.dtype)
    return QuantizedTensor(codes, scale, x.grid.copied(), x.format, _float_dtype(dtype or x.dtype))


@implements(aten.empty_like.default, aten.zeros_like.default, folded=True)
def zeros_like(x: QuantizedTensor, *, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    codes = aten.zeros_like(as_bytes(x.qdata), **options).view(x.qdata.dtype)
    scale = aten.zeros_like(as_bytes(x.scale), **options).view(x.scale.dtype)
    return QuantizedTensor(codes, scale, x.grid.copied(), x.format, _float_dtype(dtype or x.dtype))


@implements(aten.new_zeros.default, aten.new_empty.default)
def new_zeros(x: QuantizedTensor, shape: Sequence[int], *, dtype: torch.dtype | None = None, **where: Any) -> Tensor:
    """Blocks are fine enough that any `shape`-sized chunk of `x` can be copied in, as FSDP does."""
    axes = [SPANNING] * len(shape)
    if len(shape) == x.ndim:
        axes = [
            axis if old == new or new == 0 else axis.with_block(math.gcd(axis.block, axis.offset, old, new))
            for axis, old, new in zip(x.grid.axes, x.shape, shape)
        ]
    splits_blocks = any(axis.block != axis.home for axis in axes)
    grid = Grid(tuple(axes), CUT if splits_blocks else x.grid.copied().hold)
    codes = aten.new_zeros(as_bytes(x.qdata), shape, **where).view(x.qdata.dtype)
    scale = aten.new_zeros(as_bytes(x.scale), grid.counts(shape), **where).view(x.scale.dtype)
    return QuantizedTensor(codes, scale, grid, x.format, _float_dtype(dtype or x.dtype))


@implements(aten.constant_pad_nd.default)
def pad(x: QuantizedTensor, padding: Sequence[int], value: float = 0) -> Tensor:
    if value != 0 or any(padding[::2]) or min(padding, default=0) < 0:
        raise unsupported("aten.constant_pad_nd with anything but zeros at the end of a dim")
    codes = F.pad(as_bytes(x.qdata), padding).view(x.qdata.dtype)
    added = [new - old for new, old in zip(x.grid.counts(codes.shape), x.scale.shape)]
    scale = F.pad(as_bytes(x.scale), [side for count in reversed(added) for side in (0, count)])
    return x.rebuilt(codes, scale.view(x.scale.dtype), x.grid.copied())


@implements(aten.cat.default)
def cat(tensors: Sequence[QuantizedTensor], dim: int = 0) -> QuantizedTensor:
    first = tensors[0]
    if not all(isinstance(x, QuantizedTensor) and (x.format, x.dtype) == (first.format, first.dtype) for x in tensors):
        raise unsupported("aten.cat with plain tensors or with other formats or dtypes")
    codes = torch.cat([as_bytes(x.qdata) for x in tensors], dim).view(first.qdata.dtype)
    scales, grids, shapes = zip(*((x.scale, x.grid, x.shape) for x in tensors))
    dim %= first.ndim
    joined = first.rebuilt(codes, *regrid.join_scales(scales, grids, shapes, dim))
    reunited = may_reunite([grid.axes[dim] for grid in grids], [shape[dim] for shape in shapes])
    return regrid.coarsened(joined, () if reunited else (dim,))


@implements(aten.index_select.default)
def index_select(x: QuantizedTensor, dim: int, index: Tensor) -> QuantizedTensor:
    codes = as_bytes(x.qdata).index_select(dim, index).view(x.qdata.dtype)
    dim %= x.ndim
    axis, scale = x.grid.axes[dim], as_bytes(x.scale)
    scale = scale.index_select(dim, (index + axis.offset) // axis.block) if axis.block else scale.clone()
    grid = x.grid.copied().with_axis(dim, picked(axis), WHOLE if axis.home == 1 else CUT)
    return x.rebuilt(codes, scale.view(x.scale.dtype), grid)


@implements(aten.index.Tensor)
def index(x: QuantizedTensor, indices: Sequence[Tensor | None]) -> Tensor:
    *skipped, chosen = indices
    if chosen is None or any(i is not None for i in skipped) or chosen.ndim != 1 or chosen.itemsize == 1:
        raise unsupported("aten.index with anything but one vector of integers")
    dim = len(skipped)
    return index_select(x, dim, torch.where(chosen < 0, chosen + x.shape[dim], chosen))


@implements(aten.embedding.default)
def embedding(table: QuantizedTensor, ids: Tensor, *training_options: Any) -> Tensor:
    rows, flat = table.grid.axes[0], ids.reshape(-1)
    codes = as_bytes(table.qdata).index_select(0, flat).view(table.qdata.dtype)
    scale = as_bytes(table.scale).index_select(0, (flat + rows.offset) // rows.block if rows.block else flat * 0)
    vectors = casts.decode(codes, scale.view(table.scale.dtype), [(1, 0), table.grid.blocking[1]])
    return vectors.to(table.dtype).view(*ids.shape, table.shape[1])


@implements(aten.copy_.default)
def copy_(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if not isinstance(target, QuantizedTensor):
        return target.copy_(source.dequantize())  # the caller asked for floats
    if source.shape != target.shape:
        source = source.expand(target.shape)
    if target.numel() == 0 and not isinstance(source, QuantizedTensor):
        return target
    if not isinstance(source, QuantizedTensor):
        source = _requantized(source, target)
    if source.format != target.format:
        raise ValueError(f"cannot copy {source} into {target}: the formats differ, so it would round twice")
    scale = regrid.moved(source, target.grid)
    if scale is None:
        raise ValueError(f"cannot copy {source} into {target}: the target's blocks cannot hold its scales")
    scale = as_bytes(scale).to(target.device)
    if target.grid.hold != SHARED:
        as_bytes(target.scale).copy_(scale)
    elif target.numel() and not (torch_private.has_values(scale) and torch.equal(scale, as_bytes(target.scale))):
        raise ValueError(
            f"cannot copy into this slice, {target}: it shares scales with elements outside it, which would "
            "change too. Copy whole blocks, or the whole tensor."
        )
    as_bytes(target.qdata).copy_(as_bytes(source.qdata), non_blocking)
    return target


def _requantized(values: Tensor, like: QuantizedTensor) -> QuantizedTensor:
    if like.grid.hold != WHOLE:
        raise ValueError(
            f"cannot copy floats into {like}: it holds only part of its scale blocks, so its scales would "
            "depend on where it was cut. Quantize the whole tensor first and copy a slice of that."
        )
    home = Grid(tuple(axis.with_block(axis.home) for axis in like.grid.axes))
    return quantize(values.to(like.device, like.dtype), home, like.format)


@implements(aten.equal.default, folded=True)
def equal(first: Tensor, second: Tensor) -> bool:
    return torch.equal(*(x.dequantize() if isinstance(x, QuantizedTensor) else x for x in (first, second)))


@implements(aten.is_pinned.default, folded=True)
def is_pinned(x: QuantizedTensor, device: Any = None) -> bool:
    return x.qdata.is_pinned()


@implements("aten._pin_memory.default", folded=True)
def pin_memory(x: QuantizedTensor, device: Any = None) -> Tensor:
    return x.rebuilt(x.qdata.pin_memory(), x.scale.pin_memory(), x.grid.copied())


@implements(aten.dequantize.self, folded=True)
def dequantize(x: QuantizedTensor) -> Tensor:
    return x.dequantize()


def _float_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype not in FLOAT_DTYPES:
        raise unsupported(f"a cast to {dtype}")
    return dtype
