"""Casts one rank's part of a matrix to FP8, with the scales that the whole matrix would get."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tpquant._support import torch_private
from tpquant.comm.collectives import all_max
from tpquant.comm.group import Group
from tpquant.formats import casts
from tpquant.formats.elements import element_of
from tpquant.kernels.scaled_mm import Scaled, round_up
from tpquant.linear import TPContext
from tpquant.sharding import maxima
from tpquant.sharding.layout import Ranges

_SMALLEST_ABSMAX = 1e-12  # torchao's


def cast(x: Tensor, element: torch.dtype, block: int | None, tp: TPContext, split_dim: int | None) -> Scaled:
    """Casts a matrix to FP8, with `block` as in `Recipe`. Zeros are added to fill every block that `x` touches.

    `split_dim` is the dim of `x` that the ranks of `tp` divide, if there is one.
    """
    group, layout = tp.group, tp.layout
    if block is None:
        return cast_whole(x, element, None if split_dim is None else group)
    shares_scales = split_dim == 1 and group.size > 1
    if block:
        blocks = _whole_blocks(x, block, layout.ranges[group.rank] if shares_scales else ((0, x.shape[1]),))
    else:
        blocks = x.unsqueeze(1)
    absmax = _absmax(blocks, [2]).squeeze(2)
    if shares_scales:
        absmax = maxima.along_last_dim(absmax, block, layout, group)
    scale = _power_of_two(absmax, element)
    return Scaled(casts.round_to(blocks / scale.unsqueeze(2), element).flatten(1), scale)


def cast_whole(x: Tensor, element: torch.dtype, group: Group | None) -> Scaled:
    """Casts a tensor of any shape to FP8, with one scale."""
    absmax = _absmax(x, list(range(x.ndim)))
    absmax = all_max(absmax, group) if group else absmax
    # Multiplying, where inference divides, breaks ties as torchao does.
    factor = (element_of(element).largest / absmax.double().clamp(min=_SMALLEST_ABSMAX)).float()
    return Scaled(casts.round_to(x * factor, element), factor.reciprocal())


def _absmax(x: Tensor, dims: list[int]) -> Tensor:
    if torch_private.is_known(x.numel() == 0):
        return x.new_zeros([1 if dim in dims else size for dim, size in enumerate(x.shape)], dtype=torch.float32)
    # Unlike NaN, infinity survives every backend's max.
    return x.abs().amax(dims, keepdim=True).float().nan_to_num(torch.inf, torch.inf)


def _power_of_two(absmax: Tensor, element: torch.dtype) -> Tensor:
    scale = casts.scale_values(casts.scale_for(absmax, element, "rceil"))
    return torch.where(absmax.isfinite(), scale, torch.nan)  # a diverging run must show it


def _whole_blocks(x: Tensor, block: int, ranges: Ranges) -> Tensor:
    """Returns `x` as `[rows, blocks, block]`, padded with zeros to whole blocks."""
    pieces = []
    for piece, (start, stop) in zip(x.split([stop - start for start, stop in ranges], 1), ranges):
        before, after = start % block, round_up(stop, block) - stop
        is_ready = torch_private.is_known(before + after == 0) or torch_private.is_known(start == stop)
        pieces.append(piece if is_ready else F.pad(piece, (before, after)))
    joined = torch.cat(pieces, 1) if len(pieces) > 1 else pieces[0]
    return joined.unflatten(1, (joined.shape[1] // block, block))
