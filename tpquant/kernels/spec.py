"""What a kernel needs to know about a layer, as plain integers that can sit in a compiled graph."""

from typing import NamedTuple

import torch

# Positions in these tuples are the enums of csrc/abi.h.
DTYPES = (
    None,
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.float64,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.float8_e8m0fnu,
)
DTYPE_IDS = {dtype: index for index, dtype in enumerate(DTYPES)}
SCALE_RULES = ("float", "floor", "rceil")
_INTEGER_IDS = (DTYPE_IDS[torch.int8], DTYPE_IDS[torch.int16])


def as_matrix(x: torch.Tensor) -> torch.Tensor:
    """`[tokens, features]`, from any number of leading dims."""
    return x.unsqueeze(0).flatten(0, -2)


class LinearSpec(NamedTuple):
    """The grid of a weight `[outputs, inputs]`, and how its input is quantized. Block size 0 spans a dim."""

    row_block: int
    row_offset: int
    col_block: int
    col_offset: int
    activations: int = 0  # into DTYPES
    rule: int = 0  # into SCALE_RULES
    group: int = 0  # inputs that share an activation scale
    group_offset: int = 0
    static_scale_bits: int = 0  # a calibrated activation scale, as the bits of a float32

    @property
    def exact(self) -> bool:
        """Whether one scale covers each whole dot product, so that it can be summed in integers."""
        return self.activations in _INTEGER_IDS and not self.col_block and not self.group
