"""Keeps a 4-bit weight with reordered groups (GPTQ's `desc_act`) small, by sorting its inputs by group.

Ops that know nothing of this work on `in_order()`, which has a scale for each code. `sorted_by_group` is the way back.
It finds the groups from the scales alone, so it serves any part of a weight, however that was cut or joined.
"""

import warnings
from typing import Any

import torch
from torch import Tensor

from tpquant._support import torch_private
from tpquant.formats.elements import INT4, MIDDLE_CODE
from tpquant.formats.grid import Axis, Grid
from tpquant.tensor import places as placing
from tpquant.tensor.quantized import QuantizedTensor, from_parts
from tpquant.tensor.scales import Scales

_BLOCK_STEP = 16  # the fast kernels take blocks that are multiples of this
_ROWS_AT_ONCE = 8


def sorted_by_group(x: Any) -> Any:
    """Returns an int4 weight that has a scale for each code as one with `places`, if that takes less memory."""
    if not isinstance(x, QuantizedTensor) or not _can_be_sorted(x):
        return x
    if x.grid.axes[-2].is_input:
        return sorted_by_group(x.mT).mT.detach()
    parts = [part.reshape(-1, *x.shape[-2:]) for part in (x.scale, x.extra) if part is not None]
    groups = torch.stack([_groups_of(matrices) for matrices in zip(*parts)])
    sizes = torch.zeros_like(groups).scatter_add_(1, groups, torch.ones_like(groups))
    block_bytes = sum(part.itemsize for part in parts)
    # A rank has a different number of inputs from each group. Each group is padded to whole blocks.
    widths = {
        block: int(_padded(sizes, block).sum(1).max())
        for block in range(_BLOCK_STEP, int(sizes.max()) + _BLOCK_STEP, _BLOCK_STEP)
    }
    row_bytes, block = min((width / 2 + width // block * block_bytes, block) for block, width in widths.items())
    if row_bytes >= x.shape[-1] * (1 / 2 + block_bytes):
        return x
    places = _places(groups, sizes, block).view(*x.shape[:-2], 1, -1)
    grid = Grid((*x.grid.axes[:-1], Axis(block, block, is_input=True)))
    codes = x.qdata.new_full((*x.shape[:-1], widths[block]), MIDDLE_CODE)
    scales = x.scales.copied(lambda part: part.new_zeros(grid.counts(codes.shape)), grid)
    return _scattered(x, codes, scales, places)


def sorted_like(source: QuantizedTensor, target: QuantizedTensor) -> QuantizedTensor:
    """A copy of `target`'s parts, with `source`'s values. Raises if those have other groups."""
    assert target.places is not None
    if source.grid.blocking == [(1, 0)] * source.ndim:
        source = source.to(target.device)  # type: ignore[assignment]
        codes, scales = target.codes.unpacked().clone(), target.scales.copied(Tensor.clone, target.grid)
        copy = _scattered(source, codes, scales, target.places)
        if target.is_meta or not copy.in_order().scales.differ_from(source.scales).any():
            return copy
    raise ValueError(f"cannot copy {source} into {target}: their groups differ. Assign the tensor itself")


def check_takes_floats(weight: QuantizedTensor, name: str) -> None:
    if weight.places is not None:
        raise ValueError(
            f"cannot write floats to {name}: its groups were reordered by a calibration that tpquant cannot repeat. "
            "Load the float model with a config such as int4"
        )


def for_any_groups(x: QuantizedTensor) -> QuantizedTensor:
    """Returns what to model a buffer on, if it may receive parts of a weight with any order."""
    if x.places is not None:
        warn_of_size("FSDP or distribute_tensor holds them")
    return x.in_order()


def warn_of_size(cause: str) -> None:
    warnings.warn(
        f"where {cause}, reordered groups (desc_act or actorder) need a scale for each weight. That takes more memory "
        "than bfloat16, and slow kernels",
        stacklevel=1,  # one place, so that it is shown once
    )


def _can_be_sorted(x: QuantizedTensor) -> bool:
    if x.format.element != INT4 or x.places is not None or x.ndim < 2 or x.grid.folded_from:
        return False
    has_a_scale_each = not x.format.is_nested and all(axis.block == axis.home == 1 for axis in x.grid.axes)
    is_a_weight = any(axis.is_input for axis in x.grid.axes[-2:])
    return has_a_scale_each and is_a_weight and x.numel() > 0 and torch_private.has_values(x.scale)


def _groups_of(parts: tuple[Tensor, ...]) -> Tensor:
    """Returns, for each column of a matrix, the first column with the same scales and zero points."""
    columns = torch.arange(parts[0].shape[1], device=parts[0].device)
    firsts = torch.zeros_like(columns)
    for part in parts:
        bits = part.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[part.itemsize])
        # A few rows tell nearly all groups apart. Any row that disagrees then splits them further.
        rows = bits[:_ROWS_AT_ONCE]
        while len(rows):
            labels = torch.cat([firsts[None], rows.long()]).unique(dim=1, return_inverse=True)[1]
            firsts = torch.full_like(columns, len(columns)).scatter_reduce_(0, labels, columns, "amin")[labels]
            rows = bits[(bits != bits.gather(1, firsts.expand(bits.shape))).any(1).nonzero()[:_ROWS_AT_ONCE, 0]]
    return firsts


def _padded(sizes: Tensor, block: int) -> Tensor:
    return (sizes + block - 1) // block * block


def _places(groups: Tensor, sizes: Tensor, block: int) -> Tensor:
    """Returns each input's index `[matrices, inputs]` once they are sorted by group, and each group is padded."""
    padding = _padded(sizes, block) - sizes
    padding_before = padding.cumsum(1) - padding
    return (groups.argsort(dim=1, stable=True).argsort(dim=1) + padding_before.gather(1, groups)).int()


def _scattered(x: QuantizedTensor, codes: Tensor, scales: Scales, places: Tensor) -> QuantizedTensor:
    """Writes `x`, which has a scale for each code, to these sorted parts."""
    grid = scales.grid
    codes.scatter_(*placing.indices(codes.shape, grid, places), x.codes.unpacked())
    blocks = placing.indices(scales.shape, grid, placing.blocks_of(places, grid))
    scales.stored.scatter_(*blocks, x.scale)
    if scales.extra is not None and x.extra is not None:
        scales.extra.scatter_(*blocks, x.extra)
    return from_parts(x.codes.repacked(codes), scales, x.format, x.dtype, places)
