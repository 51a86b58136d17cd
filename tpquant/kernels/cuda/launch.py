"""Launches Triton kernels and allocates their outputs, in as little of the host's time as possible."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from tpquant._support import torch_private
from tpquant.kernels.cuda.problem import ALIGNMENT

Grid = tuple[int, int, int]
_NO_CONTEXT = contextlib.nullcontext()
_MOST_LAUNCHERS = 4096
_REGISTERS = 1 << 16  # of a multiprocessor
_launchers: dict[tuple[Any, ...], "Launcher"] = {}


class Launcher:
    """A kernel with its last arguments bound. The first call compiles it, and later ones reuse that code unchecked.

    So every call must be on the same device and pass the same types, at the same alignment, and the kernel must not
    specialize on an integer that changes. `avoids_spills` stops ptxas from trading registers for occupancy.
    """

    def __init__(
        self,
        kernel: Any,
        *,
        warps: int = 4,
        fuses_multiply_add: bool = False,
        avoids_spills: bool = False,
        **bound: Any,
    ) -> None:
        self.kernel = kernel
        self.bound = tuple(bound[name] for name in kernel.arg_names[len(kernel.arg_names) - len(bound) :])
        self.options = {"num_warps": warps, "enable_fp_fusion": fuses_multiply_add}
        if avoids_spills:
            self.options["maxnreg"] = min(_REGISTERS // (32 * warps), 255)
        self._kept: tuple[Any, ...] | None = None

    def __call__(self, grid: Grid, *arguments: Any) -> None:
        if self._kept is not None:
            run, stream_of, device, handles, _ = self._kept
            run(*grid, stream_of(device), *handles, *arguments, *self.bound)
        elif (compiled := self.kernel[grid](*arguments, *self.bound, **self.options)) is not None:  # else interpreted
            handles = compiled.function, compiled.packed_metadata, None, None, None  # no hooks, nor data for them
            self._kept = compiled.run, torch_private.gpu_stream_getter(), torch_private.current_gpu(), handles, compiled


class Descriptor(TensorDescriptor):
    """A TMA descriptor without Triton's check of the alignment on each call, which choice.py has made."""

    def __post_init__(self) -> None:
        pass


def launch(
    kernel: Any, grid: Grid, arguments: tuple[Any, ...], warps: int, variant: tuple[Any, ...] = (), /, **bound: Any
) -> None:
    """Launches a kernel on its first argument's device, through a `Launcher` that is kept for these types.

    `variant` has what Triton specializes on, if that can change for arguments of these types.
    """
    if all(grid):
        first, types = arguments[0], [getattr(x, "dtype", None) or type(x) for x in arguments]
        # Triton takes a lock to hash a kernel, so its Python function stands for it.
        key = kernel.fn, first.device, warps, variant, *types, *bound.items()
        if (launcher := _launchers.get(key)) is None:
            if len(_launchers) == _MOST_LAUNCHERS:
                _launchers.clear()
            launcher = _launchers[key] = Launcher(kernel, warps=warps, **bound)
        with on_device_of(first):
            launcher(grid, *arguments)


def on_device_of(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Returns `torch.cuda.device_of(x)`, or something quicker if that would change nothing."""
    return torch.cuda.device_of(x) if x.is_cuda and x.get_device() != torch_private.current_gpu() else _NO_CONTEXT


def allocator_for(device: torch.device) -> Callable[[tuple[int, ...], torch.dtype], Tensor]:
    """Returns a quick `torch.empty` of a plain tuple and a dtype, to call while `device` is the current one."""
    if device.type != "cuda":
        return lambda shape, dtype: torch.empty(shape, dtype=dtype, device=device)
    return lambda shape, dtype: torch_private.empty_on_current_gpu(shape, _contiguous_strides(shape), dtype)


@functools.lru_cache(maxsize=4096)
def _contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def packed(tensor: Tensor) -> Tensor:
    """Returns the tensor contiguous and aligned, as a launcher needs it. It is for inputs, never for a weight."""
    if tensor.is_contiguous() and not tensor.data_ptr() % ALIGNMENT:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def tiles_in(size: int, tile: int) -> int:
    # triton.cdiv costs a microsecond, since it also serves inside kernels.
    return (size + tile - 1) // tile
