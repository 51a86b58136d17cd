"""What a quantized tensor's codes and scales mean."""

from typing import NamedTuple

import torch

# The first three are also how activations are scaled: by a float32, or by a power of two that is rounded down or up.
SCALE_DTYPES = {
    "float": torch.float32,
    "floor": torch.float8_e8m0fnu,
    "rceil": torch.float8_e8m0fnu,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "e4m3": torch.float8_e4m3fn,
    "nested": torch.int16,  # a group's step and base: see nested.py
}
SCALE_RULES = tuple(SCALE_DTYPES)

# What a 4-bit format can keep beside each scale. The last three are outer scales, which many blocks have in common.
ZERO_POINT = "zero_point"  # value = (code - zero point) * scale
OFFSET = "offset"  # value = (code - 8) * scale + offset
FACTOR = "factor"  # value = code * (scale * factor)
DIVISOR = "divisor"  # value = code * (scale / divisor)
ROW_SCALE = "row_scale"  # value = (code * step + base) * row scale
EXTRAS = (None, ZERO_POINT, OFFSET, FACTOR, DIVISOR, ROW_SCALE)
MATRIX_SCALES = (FACTOR, DIVISOR)
OUTER_SCALES = (*MATRIX_SCALES, ROW_SCALE)


class Format(NamedTuple):
    element: torch.dtype  # of the codes
    scale_rule: str
    activations: torch.dtype | None  # what a layer rounds its input to
    static_scale: float | None = None  # a checkpoint's calibrated activation scale
    extra: str | None = None
    sums_floats: bool = False  # set for grouped int8 weights that are too large or small for exact sums

    def as_configured(self) -> "Format":
        return self._replace(sums_floats=False)

    @property
    def is_nested(self) -> bool:
        return self.extra == ROW_SCALE

    @property
    def scale_dtype(self) -> torch.dtype:
        return SCALE_DTYPES[self.scale_rule]

    @property
    def extra_dtype(self) -> torch.dtype | None:
        return extra_dtype(self.extra, self.scale_dtype)


def extra_dtype(extra: str | None, scale_dtype: torch.dtype) -> torch.dtype | None:
    if extra in OUTER_SCALES:
        return torch.float32
    return {None: None, ZERO_POINT: torch.uint8, OFFSET: scale_dtype}[extra]


def float_rule(scale_dtype: torch.dtype) -> str:
    """The rule that keeps a checkpoint's float scales as they are."""
    return {torch.bfloat16: "bfloat16", torch.float16: "float16"}.get(scale_dtype, "float")
