"""Quantized matrix products on plain tensors: one definition, and faster versions where they apply."""

from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from tpquant.kernels import cpu, cuda, reference
from tpquant.kernels.spec import LinearSpec

# Takes an input and a bias, and gives the layer's output, or None if they must take the ordinary way.
Direct = Callable[[Tensor, Tensor | None], Tensor | None]


def backend(x: Tensor, codes: Tensor, bias: Tensor | None = None) -> ModuleType:
    """The fastest module that has reference.py's functions for these operands."""
    return cpu if cpu.supports(x, codes, bias) else cuda.backend_for(x) or reference


def direct(codes: Tensor, scale: Tensor, spec: LinearSpec, dtype: torch.dtype) -> Direct | None:
    """`linear` for one weight with the least work on each call, if its backend has that."""
    if not (type(codes) is Tensor and codes.device == scale.device and codes.ndim == 2 and codes.numel()):
        return None
    module = backend(codes.new_empty(0, dtype=dtype), codes)
    return None if module is reference else module.Direct(codes, scale, spec, dtype)
