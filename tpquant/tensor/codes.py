"""A quantized tensor's codes. Only this file and the kernels know how they lie in memory."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tpquant.formats import nibbles
from tpquant.formats.elements import FP4, element_of, is_packed
from tpquant.formats.nibbles import Packing

TensorOp = Callable[[Tensor], Tensor]


class Codes(NamedTuple):
    """Codes and their layout. Shapes, strides and the ops given to these methods count codes, not bytes.

    Packed codes have the strides that a byte for each would have. `stored` is then the contiguous bytes from the one
    with the first code to the one with the last, so a view can start or end within a byte.
    """

    stored: Tensor
    packing: Packing | None = None

    @staticmethod
    def of(values: Tensor, element: torch.dtype) -> "Codes":
        """Makes codes from a tensor with a byte for each."""
        if not element_of(element).for_weights:
            raise ValueError(f"a weight cannot have codes of {element}")
        if not is_packed(element):
            return Codes(values.view(element))
        packing = Packing(element, tuple(values.shape), torch.empty_like(values, device="meta").stride(), 0)
        in_order = values.permute(packing.memory_order).reshape(-1)
        return Codes(nibbles.pack(in_order).view(packing.byte_shape), packing)

    @staticmethod
    def of_rows(stored: Tensor, element: torch.dtype) -> "Codes":
        """Makes codes from contiguous rows that are already as they are stored: with 4 bits, two to a byte."""
        if not is_packed(element):
            return Codes(stored)
        shape = (*stored.shape[:-1], 2 * stored.shape[-1])
        packing = Packing(element, shape, tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape))), 0)
        return Codes(stored.view(packing.byte_shape), packing)

    @property
    def element(self) -> torch.dtype:
        return self.stored.dtype if self.packing is None else self.packing.element

    @property
    def shape(self) -> torch.Size:
        return self.stored.shape if self.packing is None else torch.Size(self.packing.shape)

    @property
    def device(self) -> torch.device:
        return self.stored.device

    @property
    def local_packing(self) -> Packing:
        """The packing, with its offset counted from the start of `stored`."""
        assert self.packing is not None
        return self.packing._replace(offset=self.packing.offset % 2)

    def stride(self) -> tuple[int, ...]:
        return self.stored.stride() if self.packing is None else self.packing.stride

    def storage_offset(self) -> int:
        return self.stored.storage_offset() if self.packing is None else self.packing.offset  # type: ignore[return-value]

    def values(self) -> Tensor:
        """A byte for each code, as `casts` takes them."""
        return self.stored if self.packing is None else self.unpacked()

    def unpacked(self) -> Tensor:
        """A uint8 for each code, which every op and transport takes."""
        return self.stored.view(torch.uint8) if self.packing is None else nibbles.read(self.stored, self.local_packing)

    def repacked(self, unpacked: Tensor) -> "Codes":
        """Returns other codes of this element type, from a uint8 for each."""
        return Codes.of(unpacked, self.element)

    def viewed(self, op: TensorOp) -> "Codes":
        if (old := self.packing) is None:
            return Codes(op(self.stored))
        layout = op(torch.empty(old.offset + old.span, device="meta").as_strided(old.shape, old.stride, old.offset))
        new = Packing(old.element, tuple(layout.shape), layout.stride(), layout.storage_offset())  # type: ignore[arg-type]
        skipped = new.offset // 2 - old.offset // 2 if new.span else 0
        return Codes(self.stored.view(-1).narrow(0, skipped, new.byte_count).view(new.byte_shape), new)

    def copied(self, op: TensorOp) -> "Codes":
        return self.repacked(op(self.unpacked()))

    def copied_in_order(self, op: TensorOp) -> "Codes":
        """Copies with an op that leaves each code in its place, such as a move to another device."""
        if self.packing is not None and self.packing.fills_its_bytes:
            return Codes(op(self.stored), self.local_packing)
        return self.copied(op)

    def rows(self, indices: Tensor) -> "Codes":
        """A copy of these rows of a matrix, for which no other row is unpacked."""
        packing = self.packing
        if packing is None or packing.stride[1] != 1 or packing.byte_shape != (packing.shape[0], packing.shape[1] // 2):
            return self.copied(lambda codes: codes.index_select(0, indices))
        width = packing.shape[1]
        return Codes(
            self.stored.index_select(0, indices), Packing(packing.element, (len(indices), width), (width, 1), 0)
        )

    def write(self, source: "Codes", non_blocking: bool = False) -> None:
        if self.packing is None:
            self.unpacked().copy_(source.unpacked(), non_blocking)
        elif self.packing.fills_its_bytes and self.local_packing == source.local_packing:
            self.stored.copy_(source.stored, non_blocking)
        elif self.packing.span:
            with_neighbours = nibbles.unpack(self.stored)
            _, shape, stride, offset = self.local_packing
            with_neighbours.as_strided(shape, stride, offset).copy_(source.unpacked())
            self.stored.copy_(nibbles.pack(with_neighbours))

    def magnitudes(self) -> Tensor:
        """Unsigned bytes that are zero exactly where a code stands for zero. Not for codes with zero points."""
        if element_of(self.element).is_integer:
            return self.unpacked()
        return self.unpacked() & (0x7 if self.element == FP4 else 0x7F)

    def are_finite(self) -> bool:
        first_special = element_of(self.element).first_special
        return not (first_special and self.stored.numel() and self.magnitudes().max() >= first_special)
