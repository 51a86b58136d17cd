"""Notices rows that quantizing turns into zeros, as it does to the quiet half of a fused weight."""

import warnings

import torch
from torch import Tensor

from tpquant.formats.grid import Grid


def are_possible(grid: Grid) -> bool:
    """A row with scales of its own keeps at least its largest value."""
    return len(grid.axes) >= 2 and grid.axes[-1].is_input and grid.axes[-2].home != 1


def nonzero_rows(floats: Tensor, codes: Tensor) -> Tensor:
    """`[2, ..., rows]`: whether each row has any value but zero, before and after quantizing."""
    magnitudes = codes.view(torch.uint8) & 0x7F if codes.is_floating_point() else codes
    return torch.stack([floats.any(-1), magnitudes.any(-1).bool()])


def warn_of(nonzero: Tensor, name: str) -> None:
    before, after = nonzero
    if lost := int((before & ~after).sum()):
        warnings.warn(
            f"quantizing {name} turns {lost} of its {before.numel()} rows into zeros, because they share a scale with "
            "far larger rows. Use a format with a scale for each row",
            stacklevel=2,
        )
