"""Ops that copy, allocate or overwrite codes and scales. None of them rounds a value again."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tpquant.formats.configs import EARLIER_INT4_EXACT, format_of
from tpquant.formats.elements import FLOAT_DTYPES
from tpquant.formats.format import MATRIX_SCALES, OFFSET, ROW_SCALE
from tpquant.formats.grid import SEPARATE, SPANNING, Grid, Hold, may_reunite, picked
from tpquant.tensor import regrid, reordering
from tpquant.tensor.places import input_dim
from tpquant.tensor.quantized import QuantizedTensor, from_parts, implements, quantize, unsupported

aten = torch.ops.aten


@implements(aten.clone.default, aten._to_copy.default, folded=True, reordered=True)
def to_copy(
    x: QuantizedTensor,
    *,
    dtype: torch.dtype | None = None,
    memory_format: torch.memory_format | None = None,
    **where: Any,
) -> Tensor:
    """Copies the tensor. A new dtype changes what it dequantizes to, and codes and scales keep theirs."""
    if x.places is not None and x.grid.hold is Hold.SHARED:  # a copy of some inputs has no use for the others
        x = reordering.sorted_by_group(x.in_order())
    if x.format.is_nested and x.grid.hold is Hold.SHARED and not x.grid.folded_from:
        x = regrid.coarsened(x)  # `pad` splits groups, and DTensor copies what is left when it drops the padding
    return _with_both_copied(x, aten._to_copy, dtype, memory_format=memory_format, **where)


@implements(aten.empty_like.default, aten.zeros_like.default, folded=True, reordered=True)
def zeros_like(x: QuantizedTensor, *, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    return _with_both_copied(reordering.for_any_groups(x), aten.zeros_like, dtype, **options)


@implements(aten.new_zeros.default, aten.new_empty.default, reordered=True)
def new_zeros(x: QuantizedTensor, shape: Sequence[int], *, dtype: torch.dtype | None = None, **where: Any) -> Tensor:
    """Returns zeros with blocks fine enough that any `shape`-sized chunk of `x` can be copied in, as FSDP does."""
    x, axes = reordering.for_any_groups(x), [SPANNING] * len(shape)
    if len(shape) == x.ndim:
        axes = [
            axis if old == new or new == 0 else axis.with_block(math.gcd(axis.block, axis.offset, old, new))
            for axis, old, new in zip(x.grid.axes, x.shape, shape)
        ]
    splits_blocks = any(axis.block != axis.home for axis in axes)
    grid = Grid(tuple(axes), Hold.CUT if splits_blocks else x.grid.hold.copied())
    scales = x.scales
    if scales.has_outer_scale and tuple(shape) != x.shape:
        cuts_rows = any(axis.is_input and old != new for axis, old, new in zip(axes, x.shape, shape))
        if cuts_rows or scales.kind in MATRIX_SCALES:
            grid = grid._replace(hold=Hold.CUT)
        if cuts_rows:
            scales = scales.spelled_out()  # or a chunk would share its outer scales with the padding
    codes = x.codes.repacked(aten.new_zeros(x.qdata, shape, dtype=torch.uint8, **where))
    scales = scales.copied(lambda blocks: aten.new_zeros(blocks, grid.counts(shape), **where), grid)
    return from_parts(codes, scales, x.format, _float_dtype(dtype or x.dtype))


@implements(aten.constant_pad_nd.default)
def pad(x: QuantizedTensor, padding: Sequence[int], value: float = 0) -> Tensor:
    if value != 0 or any(padding[::2]) or min(padding, default=0) < 0:
        raise unsupported("aten.constant_pad_nd with anything but zeros at the end of a dim")
    shape = F.pad(torch.empty(x.shape, device="meta"), padding).shape
    if x.format.extra in (OFFSET, ROW_SCALE):  # no code stands for zero, so the padding needs blocks of its own
        x = regrid.with_whole_blocks(x, [dim for dim, size in enumerate(shape) if size != x.shape[dim]])
    added = [new - old for new, old in zip(x.grid.counts(shape), x.scales.shape)]
    block_padding = [side for count in reversed(added) for side in (0, count)]
    scales = x.scales.copied(lambda blocks: F.pad(blocks, block_padding))
    old_zeros, new_zeros = x.scales.zero_codes(x.format.element, x.shape), scales.zero_codes(x.format.element, shape)
    return x.rebuilt(x.codes.copied(lambda codes: F.pad(codes ^ old_zeros, padding) ^ new_zeros), scales)


@implements(aten.cat.default, reordered=True)
def cat(tensors: Sequence[QuantizedTensor], dim: int = 0) -> QuantizedTensor:
    first = tensors[0]
    if not all(isinstance(x, QuantizedTensor) and (x.format, x.dtype) == (first.format, first.dtype) for x in tensors):
        raise unsupported("aten.cat with plain tensors or with other formats or dtypes")
    was_sorted = any(x.places is not None for x in tensors)
    first, *_ = tensors = [x.in_order() for x in tensors]
    codes = first.codes.repacked(torch.cat([x.codes.unpacked() for x in tensors], dim))
    dim %= first.ndim
    joined = first.rebuilt(codes, regrid.join_scales([x.scales for x in tensors], [x.shape for x in tensors], dim))
    reunited = may_reunite([x.grid.axes[dim] for x in tensors], [x.shape[dim] for x in tensors])
    joined = reordering.sorted_by_group(regrid.coarsened(joined, () if reunited else (dim,)))
    if was_sorted and joined.places is None and dim != input_dim(joined.grid) and regrid.has_values(joined):
        reordering.warn_of_size("weights with different orders are joined")
    return joined


@implements(aten.index_select.default)
def index_select(x: QuantizedTensor, dim: int, index: Tensor) -> QuantizedTensor:
    codes = x.codes.copied(lambda codes: codes.index_select(dim, index))
    dim %= x.ndim
    axis = x.grid.axes[dim]
    takes_whole_blocks = axis.home == 1 and not (
        x.format.extra in MATRIX_SCALES or (x.format.is_nested and axis.is_input)
    )
    grid = x.grid.copied().with_axis(dim, picked(axis), Hold.WHOLE if takes_whole_blocks else Hold.CUT)
    if not axis.block:
        return x.rebuilt(codes, x.scales.copied(Tensor.clone, grid))
    block_indices = (index + axis.offset) // axis.block
    return x.rebuilt(codes, x.scales.copied(lambda blocks: blocks.index_select(dim, block_indices), grid))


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
    block_indices = (flat + rows.offset) // rows.block if rows.block else torch.zeros_like(flat)
    codes = table.codes.rows(flat)
    scales = table.scales.copied(
        lambda blocks: blocks.index_select(0, block_indices), table.grid.with_axis(0, SEPARATE)
    )
    return scales.decode(codes).to(table.dtype).view(*ids.shape, table.shape[1])


@implements(aten.copy_.default, reordered=True)
def copy_(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if not isinstance(target, QuantizedTensor):
        return target.copy_(source.dequantize())  # the caller asked for floats
    if source.shape != target.shape:
        source = source.expand(target.shape)
    if target.numel() == 0 and not isinstance(source, QuantizedTensor):
        return target
    if not isinstance(source, QuantizedTensor):
        reordering.check_takes_floats(target, str(target))
        source = _requantized(source, target)
    if source.format != target.format:
        raise ValueError(
            f"cannot copy {source} into {target}: the formats differ, so it would round twice{_remedy(source)}"
        )
    source = source.in_order()
    if target.places is not None:
        source = reordering.sorted_like(source, target)
    scales = source.scales if target.places is not None else regrid.moved(source, target.grid)
    if scales is None or not target.scales.can_hold(scales):
        raise ValueError(f"cannot copy {source} into {target}: the target's blocks cannot hold its scales")
    if target.grid.hold is not Hold.SHARED:
        target.check_scales(scales.stored)
        target.scales.write(scales)
    elif target.numel() and (not regrid.has_values(target) or target.scales.differ_from(scales).any()):
        raise ValueError(
            f"cannot copy into this slice, {target}: it shares scales with elements outside it, which would "
            "change too. Copy whole blocks, or the whole tensor."
        )
    target.codes.write(source.codes, non_blocking)
    return target


@implements(aten.mul_.Tensor, aten.mul_.Scalar, reordered=True)
def mul_(x: QuantizedTensor, factor: Any) -> QuantizedTensor:
    """Multiplies the scales by a power of two. RWKV rescales its weights in this way."""
    is_power_of_two = isinstance(factor, int | float) and math.frexp(factor)[0] == 0.5
    if not (isinstance(x, QuantizedTensor) and is_power_of_two) or x.grid.hold is Hold.SHARED:
        raise unsupported("aten.mul_ or aten.div_, except of whole blocks by a power of two")
    if (scales := x.scales.times(factor)) is None:
        raise ValueError(f"the scales of {x} cannot hold {factor:g} times its values. Quantize the scaled floats")
    x.check_scales(scales.stored)
    x.scales.write(scales)
    return x


@implements(aten.div_.Tensor, aten.div_.Scalar, reordered=True)
def div_(x: QuantizedTensor, divisor: Any) -> QuantizedTensor:
    return mul_(x, 1 / divisor if isinstance(divisor, int | float) and divisor else None)


def _remedy(source: QuantizedTensor) -> str:
    if source.format != format_of(EARLIER_INT4_EXACT):
        return ""
    return ". For what was stored as int4-exact before 0.2, quantize the model with Int4Config(activations=torch.int16)"


def _requantized(values: Tensor, like: QuantizedTensor) -> QuantizedTensor:
    if like.grid.hold is not Hold.WHOLE:
        raise ValueError(
            f"cannot copy floats into {like}: it holds only part of its scale blocks, so its scales would "
            "depend on where it was cut. Quantize the whole tensor first and copy a slice of that."
        )
    home = Grid(tuple(axis.with_block(axis.home) for axis in like.grid.axes))
    return quantize(values.to(like.device, like.dtype), home, like.format)


@implements(aten.equal.default, folded=True, reordered=True)
def equal(first: Tensor, second: Tensor) -> bool:
    return torch.equal(*(x.dequantize() if isinstance(x, QuantizedTensor) else x for x in (first, second)))


@implements(aten.is_pinned.default, folded=True, reordered=True)
def is_pinned(x: QuantizedTensor, device: Any = None) -> bool:
    return all(part.is_pinned() for part in x.parts())


@implements("aten._pin_memory.default", folded=True, reordered=True)
def pin_memory(x: QuantizedTensor, device: Any = None) -> Tensor:
    return _with_both_copied(x, Tensor.pin_memory, x.dtype)


@implements(aten.dequantize.self, folded=True, reordered=True)
def dequantize(x: QuantizedTensor) -> Tensor:
    return x.dequantize()


def _with_both_copied(x: QuantizedTensor, op: Any, dtype: torch.dtype | None, **options: Any) -> Tensor:
    copy = functools.partial(op, **options)
    reorders = options.get("memory_format") not in (None, torch.preserve_format) and not x.is_contiguous()
    codes = x.codes.copied(copy) if reorders else x.codes.copied_in_order(copy)
    places = None if x.places is None else copy(x.places)
    return from_parts(codes, x.scales.copied(copy), x.format, _float_dtype(dtype or x.dtype), places)


def _float_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype not in FLOAT_DTYPES:
        raise unsupported(f"a cast to {dtype}")
    return dtype
