"""The kernels of reference.py for NVIDIA GPUs. Nothing here waits for the device, so CUDA graphs capture it.

problem.py describes a call, choice.py picks its kernel and tiles, routes.py prepares the launches, and backend.py is
the way in. The modules named `triton_*` hold what runs on the device.
"""

import functools
import warnings
from types import ModuleType

import torch
from torch import Tensor

from tpquant.kernels import scaled_mm

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def backend_for(x: Tensor) -> ModuleType | None:
    """backend.py, if its kernels take this input."""
    if scaled_mm.capability(x.device) >= (8, 0):
        return _import_backend() if x.dtype in _FLOATS else None
    if x.is_cuda:
        _warn_of_slow_path("an NVIDIA GPU of compute capability 8.0")
    return None


@functools.cache
def _import_backend() -> ModuleType | None:
    try:
        from tpquant.kernels.cuda import backend
    except ImportError as error:
        _warn_of_slow_path(f"Triton ({error})")
        return None
    return backend


@functools.cache
def _warn_of_slow_path(missing: str) -> None:
    warnings.warn(f"tpquant is on its slow plain-torch path: its GPU kernels need {missing}", stacklevel=2)
