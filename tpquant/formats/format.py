"""What a quantized tensor's codes and scales mean."""

from typing import NamedTuple

import torch

# A scale is a float32, or else a power of two that is rounded down ("floor") or up ("rceil").
SCALE_RULES = ("float", "floor", "rceil")


class Format(NamedTuple):
    element: torch.dtype  # of the codes
    scale_rule: str
    activations: torch.dtype | None  # what a layer rounds its input to
    static_scale: float | None = None  # a checkpoint's calibrated activation scale

    @property
    def scale_dtype(self) -> torch.dtype:
        return torch.float32 if self.scale_rule == "float" else torch.float8_e8m0fnu
