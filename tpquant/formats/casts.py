"""The arithmetic of block quantization, in plain torch. Eager, compiled and native code give these bits."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tpquant.formats import nested
from tpquant.formats.elements import FP4, INT4, MIDDLE_CODE, element_of
from tpquant.formats.format import DIVISOR, FACTOR, OFFSET, ROW_SCALE, ZERO_POINT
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
    """Returns scales as float32."""
    if scale.dtype != torch.float8_e8m0fnu:
        return scale.float()
    bits = scale.view(torch.uint8).to(torch.int32) << _MANTISSA_BITS
    return bits.clamp(min=_SMALLEST_E8M0_BITS).view(torch.float32)


def spread(scale: Tensor, shape: Sequence[int], blocking: Blocking) -> Tensor:
    """Float scales repeated over their blocks, ready to broadcast against `shape`."""
    return repeated(scale_values(scale), shape, blocking)


def repeated(by_block: Tensor, shape: Sequence[int], blocking: Blocking) -> Tensor:
    for dim, (block, offset) in enumerate(blocking):
        if block > 1 and by_block.shape[dim] != 1:
            by_block = by_block.unsqueeze(dim + 1).expand(*by_block.shape[: dim + 1], block, *by_block.shape[dim + 1 :])
            by_block = by_block.flatten(dim, dim + 1).narrow(dim, offset if shape[dim] else 0, shape[dim])
    return by_block


def encode(
    x: Tensor,
    scale: Tensor,
    blocking: Blocking,
    element: torch.dtype,
    extra: Tensor | None = None,
    kind: str | None = None,
) -> Tensor:
    """Quantizes to codes, rounding to nearest with ties to even, and saturating. `kind` says what `extra` is."""
    if extra is not None and kind == ROW_SCALE:
        steps, bases = (spread(part, x.shape, blocking) for part in nested.steps_and_bases(scale))
        scaled = x.to(torch.float32, copy=True).div_(spread(extra, x.shape, blocking)).sub_(bases).div_(steps)
        return scaled.nan_to_num_(0.0).round_().clamp_(0, nested.LARGEST_CODE).to(torch.uint8)
    steps = spread(_with_outer_scale(scale, extra, kind), x.shape, blocking)
    scaled = x.to(torch.float32, copy=True).div_(steps)
    if element != INT4:
        return round_to(scaled, element)
    zero: Tensor | int = MIDDLE_CODE
    if extra is not None:  # the offsets that we choose are whole steps
        zero = spread(extra if kind == ZERO_POINT else MIDDLE_CODE - (extra / scale).nan_to_num(0.0), x.shape, blocking)
    return scaled.nan_to_num_(0.0).round_().add_(zero).clamp_(0, 15).to(torch.uint8)


def round_to(scaled: Tensor, element: torch.dtype) -> Tensor:
    """Rounds scaled values to codes, which is the last step of `encode`. It overwrites `scaled`."""
    largest = element_of(element).largest
    scaled.nan_to_num_(0.0).clamp_(-largest, largest)
    if element == FP4:
        return _fp4_codes(scaled)
    return (scaled if element.is_floating_point else scaled.round_()).to(element)


def code_values(codes: Tensor, element: torch.dtype) -> Tensor:
    """Returns what the codes stand for before scaling, as a new float32 tensor."""
    if element == INT4:
        return codes.float().sub_(MIDDLE_CODE)
    if element == FP4:
        # Moved into place, a code is a float16 with too small an exponent.
        bits = codes.to(torch.int16)
        return ((bits & 7) << 9 | (bits >> 3) * -0x8000).view(torch.float16).float().mul_(2.0**14)
    return codes.float()


def decode(
    codes: Tensor,
    scale: Tensor,
    blocking: Blocking,
    element: torch.dtype | None = None,
    extra: Tensor | None = None,
    kind: str | None = None,
) -> Tensor:
    """Dequantizes to float32. `element` is needed for unpacked 4-bit codes, whose dtype does not say it."""
    if extra is not None and kind == ROW_SCALE:
        return expand_nested(codes, scale, blocking).float().mul_(spread(extra, codes.shape, blocking))
    values = code_values(codes, element or codes.dtype)
    if extra is not None and kind == ZERO_POINT:
        values.sub_(spread(extra.float() - MIDDLE_CODE, codes.shape, blocking))
    values.mul_(spread(_with_outer_scale(scale, extra, kind), codes.shape, blocking))
    if extra is not None and kind == OFFSET:
        values.add_(spread(extra, codes.shape, blocking))
    return values


def expand_nested(codes: Tensor, pairs: Tensor, blocking: Blocking) -> Tensor:
    """Returns the int8 codes that a nested weight's unpacked codes stand for."""
    # Bytes wrap around, and the result fits one.
    steps, bases = (repeated(part.to(torch.uint8), codes.shape, blocking) for part in nested.steps_and_bases(pairs))
    return (codes * steps + bases).view(torch.int8)


def _with_outer_scale(scale: Tensor, extra: Tensor | None, kind: str | None) -> Tensor:
    if extra is not None and kind == FACTOR:
        return scale_values(scale) * extra
    if extra is not None and kind == DIVISOR:
        return scale_values(scale) / extra.clamp(min=2.0**-126)  # padding has zeros for both
    return scale


def _fp4_codes(values: Tensor) -> Tensor:
    """Rounds to E2M1 codes. Their magnitudes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6: the step doubles at 2 and at 4."""
    size = values.abs()
    # Each line counts steps rightly in its own stretch, and counts too many outside it.
    codes = torch.minimum((size * 2).round(), torch.minimum(size.round() + 2, (size * 0.5).round() + 4))
    return codes.to(torch.uint8) | values.signbit().to(torch.uint8) << 3
