"""What the backends of the invariant kernels have in common. reference/invariant.py says what each computes."""

import enum

import torch

PAGE = 16  # tokens in a page of the key-value cache
KV_DTYPES = torch.float16, torch.bfloat16, torch.int8  # that it can hold in place of the model's dtype


def largest_cached(dtype: torch.dtype, kv_dtype: torch.dtype) -> float:
    """Returns the magnitude at which a finite key or value saturates, in a cache of another float type."""
    if (dtype, kv_dtype) == (torch.float16, torch.bfloat16):
        return 65280.0  # the next bfloat16 is infinite as a float16
    return torch.finfo(kv_dtype).max


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype in which a kernel computes on this one."""
    return dtype if dtype == torch.float64 else torch.float32


class Function(enum.IntEnum):
    SILU = 0
    GELU_TANH = 1
    GELU = 2
    SOFT_CAP = 3
    COS = 4
    SIN = 5
    EXP = 6
    LOG = 7
    SIGMOID = 8
    TANH = 9
    SOFTPLUS = 10
    SQRT = 11
    RSQRT = 12


class Action(enum.IntEnum):
    """What a token does to the state of a recurrent layer."""

    CONTINUE = 0
    RESTART = 1  # it is the first of a sequence, so the state starts as zeros
    SKIP = 2  # it is padding
