"""Quantized matrix products on plain tensors: one definition, and faster versions where they apply."""

from types import ModuleType

from torch import Tensor

from tpquant.kernels import cpu, cuda, reference


def backend(x: Tensor, codes: Tensor, bias: Tensor | None = None) -> ModuleType:
    """The fastest module that has reference.py's functions for these operands."""
    return cpu if cpu.supports(x, codes, bias) else cuda if cuda.supports(x) else reference
