"""Rounds floats to codes."""

import warnings

import torch
from torch import Tensor

from tpquant.formats import casts
from tpquant.formats.format import Format
from tpquant.formats.grid import Grid, cut
from tpquant.tensor.codes import Codes
from tpquant.tensor.scales import Scales

_CPU_PANEL_ELEMENTS = 1 << 18
_DEVICE_PANEL_ELEMENTS = 1 << 24  # smaller launches would leave a GPU waiting for the host


def rounded(floats: Tensor, absmax: Tensor, grid: Grid, format: Format) -> tuple[Codes, Scales]:
    """`absmax` has the largest magnitude of each block, including any part of it that `floats` lacks."""
    scale = casts.scale_for(absmax, format.element, format.scale_rule)
    return Codes.of(_encode(floats, scale, grid, format.element)), Scales(scale, grid)


def _encode(floats: Tensor, scale: Tensor, grid: Grid, element: torch.dtype) -> Tensor:
    panel = _CPU_PANEL_ELEMENTS if floats.is_cpu else _DEVICE_PANEL_ELEMENTS
    if torch.compiler.is_compiling() or floats.is_meta or floats.numel() <= panel:
        return casts.encode(floats, scale, grid.blocking, element).contiguous()
    # A panel at a time, so that the float32 copy is small and stays in cache.
    codes, rows = floats.new_empty(floats.shape, dtype=element), len(floats)
    height = max(1, panel * rows // floats.numel())
    for top in range(0, rows, height):
        axis, touched, _ = cut(grid.axes[0], rows, top, min(rows, top + height))
        blocking = grid.with_axis(0, axis).blocking
        codes[top : top + height] = casts.encode(floats[top : top + height], scale[touched], blocking, element)
    return codes


def may_lose_rows(grid: Grid) -> bool:
    """Rounding turns the quiet half of a fused weight into zeros, unless each row has scales of its own."""
    return len(grid.axes) >= 2 and grid.axes[-1].is_input and grid.axes[-2].home != 1


def nonzero_rows(floats: Tensor, codes: Codes) -> Tensor:
    """`[2, ..., rows]`: whether each row has any value but zero, before and after rounding."""
    return torch.stack([floats.any(-1), codes.magnitudes().any(-1).bool()])


def warn_of_lost_rows(nonzero: Tensor, name: str) -> None:
    before, after = nonzero
    if lost := int((before & ~after).sum()):
        warnings.warn(
            f"quantizing {name} turns {lost} of its {before.numel()} rows into zeros, because they share a scale with "
            "far larger rows. Use a format with a scale for each row",
            stacklevel=2,
        )
