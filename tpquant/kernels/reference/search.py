"""The searches for an int4 group's scale and zero point, or step and base. csrc/search.cpp gives the same bits."""

import functools

import torch
from torch import Tensor

from tpquant.formats import nested
from tpquant.formats.elements import MIDDLE_CODE

# Of the step that just covers a group. A smaller one clips the extremes, and rounds all the others less.
_STRETCHES = (1.06, 0.98, 0.9, 0.82)
# Errors are added as integers, which no device or order can round differently.
_ERROR_UNITS, _LARGEST_ERROR = 2.0**24, 64.0
# A scale keeps four significant bits. A code times its scale then fits the int16 that fast exact kernels multiply.
_DROPPED_BITS = 20
_PANEL_ELEMENTS = 1 << 22

# A nested group tries steps this much below the one that covers it, each with these shifts, in steps, from the centre.
_NARROWINGS, _SHIFTS = (0, 1, 2), (0.0, -0.375, 0.375)
_SNAP = 1.5 * 2.0**13  # adding and removing this rounds to 2^-10, so that no error is a subnormal number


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


def search_nested(matrix: Tensor, row_scales: Tensor, importance: Tensor | None, size: int) -> Tensor:
    """Returns the int16 pairs `[rows, groups]` of formats/nested.py. The last group may be short."""
    width = matrix.shape[1]
    weights = matrix.new_ones(width, dtype=torch.float32) if importance is None else importance
    whole, height = width // size * size, max(1, _PANEL_ELEMENTS // len(_SHIFTS) // width)
    parts = (slice(whole), size), (slice(whole, None), width - whole)
    found = []
    for panel, scales in zip(matrix.split(height), row_scales.split(height)):
        values = ((panel.float() / scales[:, None]).nan_to_num_(0.0).clamp_(-127, 127) + _SNAP) - _SNAP
        # A group's values go along the first dim, so that each term of a sum is contiguous.
        pairs = [
            _best_pair(
                values[:, columns].unflatten(1, (-1, length)).permute(2, 0, 1).contiguous(),
                weights[columns].view(-1, 1, length).permute(2, 1, 0),
            )
            for columns, length in parts
            if range(width)[columns]
        ]
        found.append(torch.cat(pairs, 1))
    return torch.cat(found)


def _best_pair(values: Tensor, weights: Tensor) -> Tensor:
    low, high, total_weight = values.amin(0), values.amax(0), _sum_in_order(weights)
    covering, centre = ((high - low) * (1 / 15)).ceil(), (high + low) * 0.5
    best, least = torch.zeros_like(low, dtype=torch.int16), torch.full_like(low, torch.inf)
    for narrowing in _NARROWINGS:
        step = (covering - narrowing).clamp(1, nested.LARGEST_STEP)
        inverse, highest_base = step.reciprocal(), 127 - 15 * step
        bases = torch.stack([centre + step * (shift - 7.5) for shift in _SHIFTS])
        bases = bases.round_().clamp_(min=-128).minimum(highest_base)
        steps = (values * inverse).unsqueeze(1) - bases * inverse
        missed = steps - steps.round().clamp_(0, 15)
        weighed = missed * weights.unsqueeze(1)
        pull, error = _sum_in_order(weighed) * step, _sum_in_order(weighed * missed) * step * step
        # With the codes as they are, moving the base by their mean error lowers the error by a known amount.
        refitted = (bases + (pull / total_weight).round()).clamp_(min=-128).minimum(highest_base)
        moved = refitted - bases
        for base, loss in zip(refitted, error + moved * (moved * total_weight - 2 * pull)):
            best, least = torch.where(loss < least, nested.pairs_of(step, base), best), torch.minimum(loss, least)
    return best


def _sum_in_order(terms: Tensor) -> Tensor:
    """Sums the first dim one term at a time, which every device rounds alike."""
    return functools.reduce(torch.add, terms)
