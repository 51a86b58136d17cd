"""Casts one rank's part of a matrix to FP8, with the scales that the whole matrix would get."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tpquant._support import torch_private
from tpquant.comm.collectives import all_max
from tpquant.comm.group import Group
from tpquant.formats import casts
from tpquant.kernels.scaled_mm import Scaled, round_up
from tpquant.tensor.summed_linear import Split

_SMALLEST_ABSMAX = 1e-12  # torchao's


class Part(NamedTuple):
    """Says that a matrix is one rank's part of a larger one."""

    dim: int
    split: Split
    group: Group

    def t(self) -> "Part":
        return self._replace(dim=1 - self.dim)


def cast(x: Tensor, element: torch.dtype, block: int | None, part: Part | None) -> Scaled:
    """`block` is as in `Recipe`. With blocks, zeros are added to fill every block that `x` touches."""
    if block is None:
        return cast_whole(x, element, part and part.group)
    across = part if part and part.dim == 1 else None  # only then do several ranks share a scale
    if not block:
        absmax = _absmax(x, [1])
        scale = _power_of_two(all_max(absmax, across.group) if across else absmax, element)
        return Scaled(casts.round_to(x / scale, element), scale)
    blocks = _whole_blocks(x, block, across.split.ranges if across else [(0, x.shape[1])])
    absmax = _absmax(blocks, [2]).squeeze(2)
    if across and across.split.cuts % block:
        absmax = _over_cut_blocks(absmax, block, across)
    scale = _power_of_two(absmax, element)
    return Scaled(casts.round_to(blocks / scale.unsqueeze(2), element).flatten(1), scale)


def cast_whole(x: Tensor, element: torch.dtype, group: Group | None) -> Scaled:
    """One scale for a tensor of any shape."""
    absmax = _absmax(x, list(range(x.ndim)))
    absmax = all_max(absmax, group) if group else absmax
    # Multiplying, where inference divides, breaks ties as torchao does.
    factor = (casts.LARGEST[element] / absmax.double().clamp(min=_SMALLEST_ABSMAX)).float()
    return Scaled(casts.round_to(x * factor, element), factor.reciprocal())


def _absmax(x: Tensor, dims: list[int]) -> Tensor:
    if torch_private.is_known(x.numel() == 0):
        return x.new_zeros([1 if dim in dims else size for dim, size in enumerate(x.shape)], dtype=torch.float32)
    # Unlike NaN, infinity survives every backend's max.
    return x.abs().amax(dims, keepdim=True).float().nan_to_num(torch.inf, torch.inf)


def _power_of_two(absmax: Tensor, element: torch.dtype) -> Tensor:
    scale = casts.scale_values(casts.scale_for(absmax, element, "rceil"))
    return torch.where(absmax.isfinite(), scale, torch.nan)  # a diverging run must show it


def _whole_blocks(x: Tensor, block: int, ranges: list[tuple[int, int]]) -> Tensor:
    """`[rows, blocks, block]`"""
    pieces = []
    for piece, (start, stop) in zip(x.split([stop - start for start, stop in ranges], 1), ranges):
        before, after = start % block, round_up(stop, block) - stop
        pieces.append(piece if torch_private.is_known(before + after == 0) else F.pad(piece, (before, after)))
    joined = torch.cat(pieces, 1) if len(pieces) > 1 else pieces[0]
    return joined.unflatten(1, (joined.shape[1] // block, block))


def _over_cut_blocks(absmax: Tensor, block: int, part: Part) -> Tensor:
    own = [torch.arange(a // block, round_up(b, block) // block, device=absmax.device) for a, b in part.split.ranges]
    indices = torch.cat(own).expand_as(absmax)
    whole = absmax.new_zeros(absmax.shape[0], round_up(part.split.width, block) // block)
    return all_max(whole.scatter_reduce(1, indices, absmax, "amax"), part.group).gather(1, indices)
