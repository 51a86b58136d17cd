"""What the backends of the invariant kernels have in common. reference/invariant.py says what each computes."""

import enum

PAGE = 16  # tokens in a page of the key-value cache


class Function(enum.IntEnum):
    SILU = 0
    GELU_TANH = 1
    GELU = 2
    SOFT_CAP = 3
    COS = 4
    SIN = 5
