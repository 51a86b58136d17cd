"""The kernels for NVIDIA GPUs. Nothing here waits for the device, so CUDA graphs capture it.

problem.py describes a call, choice.py picks its kernel and tiles, routes.py prepares the launches, and backend.py is
the way in. invariant.py and attention.py have what lies between the layers, and shared_inputs.py quantizes one input
for several. The modules named `triton_*` hold what runs on the device.
"""

import functools
import importlib
import warnings
from typing import Any

import torch
from torch import Tensor

from tpquant._support.log import logger
from tpquant.formats.elements import FP4, INT4
from tpquant.kernels import scaled_mm
from tpquant.kernels.interface import Backend, Weight

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_CODES = (torch.int8, torch.float8_e4m3fn, torch.float8_e5m2, INT4, FP4)  # that the kernels can decode


def backend_for(x: Tensor, weight: Weight) -> Backend | None:
    """Returns the module backend.py, if its kernels take these operands."""
    return _kernels_for("backend", x) if weight.element in _CODES else None


def invariant_backend_for(x: Tensor, *others: Tensor) -> Any:
    """Returns the module invariant.py, if its kernels take these operands."""
    return _kernels_for("invariant", x) if all(other.dtype in _FLOATS for other in others) else None


def _kernels_for(module: str, x: Tensor) -> Any:
    if scaled_mm.capability(x.device) >= (8, 0):
        return _import(module) if x.dtype in _FLOATS else None
    if x.is_cuda:
        _warn_of_slow_path("an NVIDIA GPU of compute capability 8.0")
    return None


@functools.cache
def _import(module: str) -> Any:
    try:
        kernels = importlib.import_module(f"{__name__}.{module}")
    except ImportError as error:
        _warn_of_slow_path(f"Triton ({error})")
        return None
    logger.info("GPU kernels: Triton, from %s", kernels.__name__)
    return kernels


@functools.cache
def _warn_of_slow_path(missing: str) -> None:
    warnings.warn(f"tpquant is on its slow plain-torch path: its GPU kernels need {missing}", stacklevel=2)
