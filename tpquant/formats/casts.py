"""The arithmetic of block quantization, in plain torch. Eager, compiled and native code give these bits."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tpquant.formats.elements import element_of
from tpquant.formats.grid import block_count

# For each dim: the block size (0 spans the dim), and how far into its first block the tensor starts.
Blocking = Sequence[tuple[int, int]]

# The bits of a float32. An E8M0 scale is its exponent alone.
_MANTISSA_BITS = 23
_MANTISSA_MASK = (1 << _MANTISSA_BITS) - 1
_SMALLEST_E8M0_BITS = 1 << 22  # byte 0 stands for 2^-127, a subnormal


def block_absmax(x: Tensor, blocking: Blocking) -> Tensor:
    """The largest magnitude in each block, as float32. A block with a NaN gives NaN."""
    counts = [block_count(size, *axis) for size, axis in zip(x.shape, blocking)]
    if x.numel() == 0:
        return x.new_zeros(counts, dtype=torch.float32)
    x = x.abs()
    for dim in reversed(range(x.ndim)):
        block, offset = blocking[dim]
        if counts[dim] == 1:
            x = x.amax(dim, keepdim=True)
        elif block > 1:
            tail = counts[dim] * block - offset - x.shape[dim]
            if offset or tail:
                x = F.pad(x, (0, 0) * (x.ndim - 1 - dim) + (offset, tail))
            x = x.unflatten(dim, (counts[dim], block)).amax(dim + 1)
    return x.float().contiguous()


def scale_for(absmax: Tensor, element: torch.dtype, rule: str) -> Tensor:
    """The scale of each block: float32, or E8M0 under the rules "floor" and "rceil"."""
    if rule == "floor":
        exponent = (absmax.view(torch.int32) >> _MANTISSA_BITS) - element_of(element).max_exponent
    else:
        # Compilers multiply by a constant's reciprocal. In float64 that still rounds to the true quotient.
        scale = (absmax.double() / element_of(element).largest).float()
        if rule == "float":
            return scale.clamp(min=2.0**-126)
        bits = scale.view(torch.int32)
        rounded_up = (bits + _MANTISSA_MASK) >> _MANTISSA_BITS
        exponent = torch.where(bits <= _SMALLEST_E8M0_BITS, 0, rounded_up)
    return exponent.clamp(0, 254).to(torch.uint8).view(torch.float8_e8m0fnu)


def scale_values(scale: Tensor) -> Tensor:
    """Scales as float32."""
    if scale.dtype != torch.float8_e8m0fnu:
        return scale
    bits = scale.view(torch.uint8).to(torch.int32) << _MANTISSA_BITS
    return bits.clamp(min=_SMALLEST_E8M0_BITS).view(torch.float32)


def spread(scale: Tensor, shape: Sequence[int], blocking: Blocking) -> Tensor:
    """Float scales repeated over their blocks, ready to broadcast against `shape`."""
    scale = scale_values(scale)
    for dim, (block, offset) in enumerate(blocking):
        if block > 1 and scale.shape[dim] != 1:
            elements = torch.arange(offset, offset + shape[dim], device=scale.device)
            scale = scale.index_select(dim, elements // block)
    return scale


def encode(x: Tensor, scale: Tensor, blocking: Blocking, element: torch.dtype) -> Tensor:
    """Codes: rounded to nearest with ties to even, and saturating."""
    return round_to(x.to(torch.float32, copy=True).div_(spread(scale, x.shape, blocking)), element)


def round_to(scaled: Tensor, element: torch.dtype) -> Tensor:
    """The last step of `encode`. It overwrites `scaled`."""
    largest = element_of(element).largest
    scaled.nan_to_num_(0.0).clamp_(-largest, largest)
    return (scaled if element.is_floating_point else scaled.round_()).to(element)


def decode(codes: Tensor, scale: Tensor, blocking: Blocking) -> Tensor:
    return codes.float().mul_(spread(scale, codes.shape, blocking))
