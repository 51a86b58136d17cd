"""Launches a Triton kernel for half the host's time that Triton's own lookup takes."""

from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from tpquant.kernels.cuda.problem import is_aligned

Grid = tuple[int, int, int]


class Launcher:
    """A kernel with its last arguments bound. The first call compiles it, and later ones reuse that code unchecked.

    So every call must pass the same types, at the same alignment, and the kernel must not specialize on an integer
    that changes.
    """

    def __init__(self, kernel: Any, *, warps: int = 4, fuses_multiply_add: bool = False, **bound: Any) -> None:
        self.kernel = kernel
        self.bound = tuple(bound[name] for name in kernel.arg_names[-len(bound) :])
        self.options = {"num_warps": warps, "enable_fp_fusion": fuses_multiply_add}
        self._compiled: Any = None

    def __call__(self, grid: Grid, *arguments: Any) -> None:
        if self._compiled is None:
            self._compiled = self.kernel[grid](*arguments, *self.bound, **self.options)
        else:
            self._compiled[grid](*arguments, *self.bound)


class Descriptor(TensorDescriptor):
    """A TMA descriptor without Triton's check of the alignment on each call, which choice.py has made."""

    def __post_init__(self) -> None:
        pass


def packed(tensor: Tensor) -> Tensor:
    """Returns the tensor contiguous and aligned, as a launcher needs it. It is for inputs, never for a weight."""
    if tensor.is_contiguous() and is_aligned(tensor):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def tiles_in(size: int, tile: int) -> int:
    # triton.cdiv costs a microsecond, since it also serves inside kernels.
    return (size + tile - 1) // tile
