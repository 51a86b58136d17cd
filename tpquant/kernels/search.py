"""Chooses each int4 group's scale and zero point from that group alone, so that any shard chooses the same."""

import torch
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


def _run(matrices: Tensor, importance: Tensor | None, size: int, symmetric: bool, smallest: float) -> list[Tensor]:
    if not matrices.numel():
        return _empty(matrices, importance, size, symmetric, smallest)
    matrices = readable(matrices)
    search = cpu.search if cpu.supports(matrices) else reference.search
    weights = [None] * len(matrices) if importance is None else _relative(importance.to(matrices.device), size)
    found = [search(matrix, row, size, symmetric, smallest) for matrix, row in zip(matrices, weights)]
    return [torch.stack(parts) for parts in zip(*found)]


def _relative(importance: Tensor, size: int) -> Tensor:
    groups = importance.float().unflatten(1, (-1, size))
    return (groups / groups.amax(-1, keepdim=True)).nan_to_num(1.0).clamp(min=_LEAST_IMPORTANCE).flatten(1)


def _empty(matrices: Tensor, importance: Tensor | None, size: int, symmetric: bool, smallest: float) -> list[Tensor]:
    shape = (*matrices.shape[:2], matrices.shape[2] // size)
    return [matrices.new_empty(shape, dtype=dtype) for dtype in (torch.float32, torch.uint8)]


_op = oplib.define(
    "search_groups(Tensor matrices, Tensor? importance, int size, bool symmetric, float smallest) -> Tensor[]",
    _run,
    _empty,
)
