"""The kernels for NVIDIA GPUs. Nothing here waits for the device, so CUDA graphs capture it.

problem.py describes a call, choice.py picks its kernel and tiles, routes.py prepares the launches, and backend.py is
the way in. The modules named `triton_*` hold what runs on the device.
"""

import functools
import warnings

import torch
from torch import Tensor

from tpquant.kernels import scaled_mm
from tpquant.kernels.interface import Backend, Weight

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_CODES = (torch.int8, torch.float8_e4m3fn, torch.float8_e5m2)  # that triton_elements.py can decode


def backend_for(x: Tensor, weight: Weight) -> Backend | None:
    """backend.py, if its kernels take these operands."""
    if scaled_mm.capability(x.device) >= (8, 0):
        return _import_backend() if x.dtype in _FLOATS and weight.codes.dtype in _CODES else None
    if x.is_cuda:
        _warn_of_slow_path("an NVIDIA GPU of compute capability 8.0")
    return None


@functools.cache
def _import_backend() -> Backend | None:
    try:
        from tpquant.kernels.cuda import backend
    except ImportError as error:
        _warn_of_slow_path(f"Triton ({error})")
        return None
    return backend


@functools.cache
def _warn_of_slow_path(missing: str) -> None:
    warnings.warn(f"tpquant is on its slow plain-torch path: its GPU kernels need {missing}", stacklevel=2)
