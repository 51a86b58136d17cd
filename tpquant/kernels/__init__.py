"""Kernels on plain tensors: one definition in `reference`, and faster backends where they apply."""

import torch
from torch import Tensor

from tpquant.kernels import cpu, cuda, reference
from tpquant.kernels.cpu import transposed
from tpquant.kernels.experts import OneByOne
from tpquant.kernels.interface import Backend, Prepared, Weight
from tpquant.kernels.memory import is_readable


def backend_for(x: Tensor, weight: Weight, bias: Tensor | None = None) -> Backend:
    """Returns the fastest backend that takes these operands."""
    backend: Backend = reference
    if cpu.supports(x, weight, bias):
        backend = cpu
    elif transposed.supports(x, weight):
        backend = transposed
    elif gpu := cuda.backend_for(x, weight):
        return gpu  # its kernels find each expert's tokens themselves, so that the host does not wait
    return backend if weight.ends is None else OneByOne(backend)


def prepare(weight: Weight, dtype: torch.dtype) -> Prepared | None:
    codes = weight.codes
    if codes.device != weight.scale.device or len(weight.shape) != 2 or not codes.numel():
        return None
    if not all(is_readable(part) for part in (codes, weight.scale, weight.extra) if part is not None):
        return None
    weight.check()
    return backend_for(codes.new_empty(0, dtype=dtype), weight).prepare(weight, dtype)
