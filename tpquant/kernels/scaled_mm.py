"""Matmuls of two FP8 matrices: on tensor cores through `torch._scaled_mm`, or emulated in float32."""

from typing import NamedTuple

import torch
from torch import Tensor

from tpquant._support import torch_private

_ALIGNMENT = 16  # of the inputs and outputs, for cuBLASLt


class Scaled(NamedTuple):
    """Finite codes `[rows, inputs]`, and float32 scales: `[1, 1]`, `[rows, 1]`, or `[rows, blocks]` for MX."""

    codes: Tensor
    scale: Tensor

    def t(self) -> "Scaled":
        """Returns the transpose of a matrix that has one scale."""
        return Scaled(self.codes.t(), self.scale)


def capability(device: torch.device) -> tuple[int, int]:
    """An NVIDIA device's compute capability, and (0, 0) for any other device."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" and not torch.version.hip else (0, 0)


def is_supported(device: torch.device, mx: bool = False) -> bool:
    return capability(device) >= ((10, 0) if mx else (8, 9))


def emulated(left: Scaled, right: Scaled, dtype: torch.dtype, block: int = 0) -> Tensor:
    """`left @ right.T`"""
    computed_as = torch.promote_types(dtype, torch.float32)
    with torch.autocast(left.codes.device.type, enabled=False):
        return torch.mm(_decoded(left, block).to(computed_as), _decoded(right, block).to(computed_as).t()).to(dtype)


def on_device(left: Scaled, right: Scaled, dtype: torch.dtype, block: int = 0) -> Tensor:
    """`left @ right.T`, for any shapes. At most one of them is e5m2."""
    (rows, inputs), outputs = left.codes.shape, right.codes.shape[0]
    if torch_private.is_known(rows * inputs * outputs == 0):
        return left.scale.new_zeros((rows, outputs), dtype=dtype)
    width, height = round_up(inputs, _ALIGNMENT), round_up(outputs, _ALIGNMENT)
    a, b = padded(left.codes, rows, width), padded(right.codes, height, width).t()
    if block:
        scales = _swizzled(left.scale), _swizzled(right.scale)
    elif torch_private.is_known(left.scale.numel() * right.scale.numel() == 1):
        scales = left.scale.reshape(()), right.scale.reshape(())
    elif dtype == torch.bfloat16 and right.codes.dtype == torch.float8_e4m3fn and capability(a.device) >= (9, 0):
        scales = left.scale.expand(rows, 1).contiguous(), padded(right.scale.expand(outputs, 1), height, 1).view(1, -1)
    else:  # the kernel with a scale for each row has only those types
        one = left.scale.new_ones(())
        unscaled = torch_private.scaled_mm(a, b, one, one, out_dtype=torch.float32)[:, :outputs]
        return (unscaled * left.scale * right.scale.t()).to(dtype)
    computed_as = torch.float32 if dtype == torch.float64 else dtype
    return torch_private.scaled_mm(a, b, *scales, out_dtype=computed_as)[:, :outputs].to(dtype).contiguous()


def round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


def padded(matrix: Tensor, rows: int, cols: int) -> Tensor:
    """A row-major matrix of this size, with zeros added. It is the same one if that already fits."""
    fits = torch_private.is_known(matrix.shape[0] == rows) and torch_private.is_known(matrix.shape[1] == cols)
    if fits and matrix.storage_offset() % _ALIGNMENT == 0:
        return matrix.contiguous().view(-1).view(rows, cols)  # a dim of size 1 can have any stride
    plain = matrix.view(torch.uint8) if matrix.itemsize == 1 else matrix
    result = plain.new_zeros((rows, cols))
    result[: matrix.shape[0], : matrix.shape[1]] = plain
    return result.view(matrix.dtype)


def _swizzled(scale: Tensor) -> Tensor:
    """E8M0 scales in cuBLASLt's order: tiles of 128 rows and 4 blocks, with rows 32 apart side by side."""
    rows, blocks = round_up(scale.shape[0], 128), round_up(scale.shape[1], 4)
    exponents = padded((scale.view(torch.int32) >> 23).to(torch.uint8), rows, blocks)
    tiles = exponents.view(rows // 128, 4, 32, blocks // 4, 4).permute(0, 3, 2, 1, 4)
    return tiles.flatten().view(torch.float8_e8m0fnu)


def _decoded(matrix: Scaled, block: int) -> Tensor:
    values = _upcast(matrix.codes)
    if not block:
        return values.mul_(matrix.scale)
    return (values.unflatten(1, (matrix.scale.shape[1], block)) * matrix.scale.unsqueeze(-1)).flatten(1)


def _upcast(codes: Tensor) -> Tensor:
    if not codes.is_cpu or torch.compiler.is_compiling():
        return codes.float()
    # Moving the bits into a float16's places is five times faster than torch's eager conversion.
    bits = codes.view(torch.int8).to(torch.int16)
    if codes.dtype == torch.float8_e5m2:
        return bits.mul_(256).view(torch.float16).float()
    return bits.mul_(128).bitwise_and_(~0x4000).view(torch.float16).float().mul_(256)
