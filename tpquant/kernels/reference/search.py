"""The search for each int4 group's scale and zero point. csrc/search.cpp gives the same bits."""

import torch
from torch import Tensor

from tpquant.formats.elements import MIDDLE_CODE

# Of the step that just covers a group. A smaller one clips the extremes, and rounds all the others less.
_STRETCHES = (1.06, 0.98, 0.9, 0.82)
# Errors are added as integers, which no device or order can round differently.
_ERROR_UNITS, _LARGEST_ERROR = 2.0**24, 64.0
# A scale keeps four significant bits. A code times its scale then fits the int16 that fast exact kernels multiply.
_DROPPED_BITS = 20
_PANEL_ELEMENTS = 1 << 22


def search(matrix: Tensor, importance: Tensor | None, size: int, symmetric: bool, smallest: float) -> list[Tensor]:
    """Float32 scales and uint8 zero points, `[rows, groups]`. `importance` is at most 1 for each input."""
    height = max(1, _PANEL_ELEMENTS // matrix.shape[1])
    weights = None if importance is None else importance.view(-1, size)
    found = [
        _best(panel.float().unflatten(1, (-1, size)), weights, symmetric, smallest) for panel in matrix.split(height)
    ]
    return [torch.cat(parts) for parts in zip(*found)]


def _best(groups: Tensor, weights: Tensor | None, symmetric: bool, smallest: float) -> tuple[Tensor, Tensor]:
    low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    covering = torch.maximum(high * (1 / 7), low * (-1 / 8)) if symmetric else high * (1 / 15) - low * (1 / 15)
    scales = [_storable(covering * stretch, smallest) for stretch in _STRETCHES]
    best_scale, best_zero = scales[0], torch.full_like(low, MIDDLE_CODE)
    best_error = torch.full_like(low, torch.inf)
    for scale in scales:
        inverse, relative = scale.reciprocal(), scale / scales[0]
        steps = groups * inverse
        centering = (7.5 - (high + low) * 0.5 * inverse).floor()
        for zero in [best_zero] if symmetric else [centering.clamp(0, 15), (centering + 1).clamp(0, 15)]:
            missed = steps - steps.round().clamp(-zero, 15 - zero)
            errors = (missed * missed).nan_to_num_(0).clamp_(max=_LARGEST_ERROR).mul_(_ERROR_UNITS)
            errors = errors if weights is None else errors.mul_(weights)
            error = errors.int().sum(-1, keepdim=True).float() * relative * relative
            is_better = (error < best_error) & (scale > 0)
            best_error, best_scale, best_zero = (
                torch.where(is_better, new, old)
                for new, old in ((error, best_error), (scale, best_scale), (zero, best_zero))
            )
    return torch.where(covering.isfinite(), best_scale, torch.nan).squeeze(-1), best_zero.to(torch.uint8).squeeze(-1)


def _storable(scale: Tensor, smallest: float) -> Tensor:
    """Rounds a scale to few bits, and to a whole number of `smallest`."""
    bits = (scale.abs().view(torch.int32) + (1 << _DROPPED_BITS - 1)) & -(1 << _DROPPED_BITS)
    scale = bits.view(torch.float32)
    return torch.where(scale < 8 * smallest, (scale * (1 / smallest)).ceil() * smallest, scale)
