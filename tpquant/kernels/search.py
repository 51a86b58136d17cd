"""Chooses each int4 group's scale and zero point, or step and base, so that any shard chooses the same."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tpquant._support import oplib
from tpquant.kernels.cpu import search as cpu
from tpquant.kernels.memory import readable
from tpquant.kernels.reference import search as reference

_LEAST_IMPORTANCE = 2.0**-12  # of a group's greatest, so that an input that calibration never saw still counts


def search_groups(
    matrices: Tensor, importance: Tensor | None, size: int, symmetric: bool, smallest: float
) -> list[Tensor]:
    """Float32 scales and uint8 zero points for `[stack, rows, inputs]`, with an importance of `[stack, inputs]`.

    A scale is a whole number of `smallest`, and NaN for a group that is not finite.
    """
    return oplib.call(_op, matrices, importance, size, symmetric, smallest)


def search_nested(matrices: Tensor, row_scales: Tensor, importance: Tensor | None, size: int) -> Tensor:
    """Returns the int16 pairs for `[stack, rows, inputs]`, whose rows have the scales `[stack, rows]`."""
    return oplib.call(_nested_op, matrices, row_scales, importance, size)


def _run(matrices: Tensor, importance: Tensor | None, size: int, symmetric: bool, smallest: float) -> list[Tensor]:
    if not matrices.numel():
        return _empty(matrices, importance, size, symmetric, smallest)
    matrices = readable(matrices)
    search = cpu.search if cpu.supports(matrices) else reference.search
    weights = _relative(importance, matrices, size)
    found = [search(matrix, row, size, symmetric, smallest) for matrix, row in zip(matrices, weights)]
    return [torch.stack(parts) for parts in zip(*found)]


def _run_nested(matrices: Tensor, row_scales: Tensor, importance: Tensor | None, size: int) -> Tensor:
    if not matrices.numel():
        return _empty_nested(matrices, row_scales, importance, size)
    matrices = readable(matrices)
    search = cpu.search_nested if cpu.supports(matrices) else reference.search_nested
    operands = zip(matrices, readable(row_scales), _relative(importance, matrices, size))
    return torch.stack([search(matrix, scales, weights, size) for matrix, scales, weights in operands])


def _relative(importance: Tensor | None, matrices: Tensor, size: int) -> Sequence[Tensor | None]:
    """Returns, for each matrix, each input's share of the greatest importance in its group."""
    if importance is None:
        return [None] * len(matrices)
    width = importance.shape[1]
    groups = F.pad(importance.to(matrices.device).float(), (0, -width % size)).unflatten(1, (-1, size))
    shares = (groups / groups.amax(-1, keepdim=True)).nan_to_num(1.0).clamp(min=_LEAST_IMPORTANCE)
    return shares.flatten(1)[:, :width].unbind()


def _empty(matrices: Tensor, importance: Tensor | None, size: int, symmetric: bool, smallest: float) -> list[Tensor]:
    shape = (*matrices.shape[:2], matrices.shape[2] // size)
    return [matrices.new_empty(shape, dtype=dtype) for dtype in (torch.float32, torch.uint8)]


def _empty_nested(matrices: Tensor, row_scales: Tensor, importance: Tensor | None, size: int) -> Tensor:
    return matrices.new_empty((*matrices.shape[:2], (matrices.shape[2] + size - 1) // size), dtype=torch.int16)


_nested_op = oplib.define(
    "search_nested(Tensor matrices, Tensor row_scales, Tensor? importance, int size) -> Tensor",
    _run_nested,
    _empty_nested,
)
_op = oplib.define(
    "search_groups(Tensor matrices, Tensor? importance, int size, bool symmetric, float smallest) -> Tensor[]",
    _run,
    _empty,
)
