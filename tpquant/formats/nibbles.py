"""Two 4-bit codes to a byte. The one that comes first in memory is the low half."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tpquant.formats.elements import ELEMENTS, element_of


class Packing(NamedTuple):
    """Where each code of a tensor lies in a run of bytes. Strides and the offset count codes."""

    element: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @property
    def span(self) -> int:
        """The codes from the first to the last, with all that lie between."""
        if 0 in self.shape:
            return 0
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.stride))

    @property
    def byte_count(self) -> int:
        return (self.offset % 2 + self.span + 1) // 2 if self.span else 0

    @property
    def memory_order(self) -> list[int]:
        """The dims, from the outermost to the one whose neighbours share a byte."""
        return sorted(range(len(self.shape)), key=lambda dim: (-self.stride[dim], self.shape[dim] == 1))

    @property
    def fills_its_bytes(self) -> bool:
        """Whether these codes have no gaps between them, and share no byte with any other."""
        expected = 1
        for dim in reversed(self.memory_order):
            if self.shape[dim] > 1 and self.stride[dim] != expected:
                return False
            expected *= self.shape[dim]
        return expected > 0 and expected % 2 == 0 and self.offset % 2 == 0

    @property
    def byte_shape(self) -> tuple[int, ...]:
        """The dims in memory order with the last halved, if rows are whole bytes. Otherwise a flat run."""
        sizes = [self.shape[dim] for dim in self.memory_order]
        if self.fills_its_bytes and sizes[-1] % 2 == 0:
            return (*sizes[:-1], sizes[-1] // 2)
        return (self.byte_count,)

    def narrowed(self, dim: int, start: int, count: int) -> "Packing":
        shape = list(self.shape)
        shape[dim] = count
        return self._replace(shape=tuple(shape), offset=self.offset + start * self.stride[dim])

    def selected(self, index: int) -> "Packing":
        """Returns the packing of one index of the first dim."""
        return Packing(self.element, self.shape[1:], self.stride[1:], self.offset + index * self.stride[0])

    def transposed(self) -> "Packing":
        (*stack, rows, cols), (*stack_strides, row_stride, col_stride) = self.shape, self.stride
        return self._replace(shape=(*stack, cols, rows), stride=(*stack_strides, col_stride, row_stride))


def pack(codes: Tensor) -> Tensor:
    """Packs the last dim two codes to a byte. An odd row ends in a zero."""
    if codes.shape[-1] % 2:
        codes = F.pad(codes, (0, 1))
    return (codes[..., 0::2] | codes[..., 1::2] << 4).contiguous()


def unpack(packed: Tensor) -> Tensor:
    """Unpacks the last dim to a uint8 for each code."""
    if not packed.numel():
        return packed.new_empty((*packed.shape[:-1], 2 * packed.shape[-1]))
    pairs = packed.flatten().to(torch.int16)
    return ((pairs | pairs << 4) & 0x0F0F).view(torch.uint8).view(*packed.shape[:-1], -1)


def read(packed: Tensor, packing: Packing) -> Tensor:
    """The codes that `packing` describes, with its offset counted from the start of `packed`."""
    if not math.prod(packing.shape):
        return packed.new_empty(packing.shape)
    touched = packed.view(-1).narrow(0, packing.offset // 2, packing.byte_count)
    return unpack(touched).as_strided(packing.shape, packing.stride, packing.offset % 2)


def encode_packing(packing: Packing | None) -> list[int]:
    """Returns the packing as integers, which an op can take."""
    if packing is None:
        return []
    return [ELEMENTS.index(element_of(packing.element)), packing.offset, *packing.shape, *packing.stride]


def decode_packing(numbers: Sequence[int]) -> Packing | None:
    if not numbers:
        return None
    place, offset, *layout = numbers
    ndim = len(layout) // 2
    return Packing(ELEMENTS[place].dtype, tuple(layout[:ndim]), tuple(layout[ndim:]), offset)
