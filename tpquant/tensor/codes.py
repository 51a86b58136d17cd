"""A quantized tensor's codes. Only this file and the kernels know how they lie in memory."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tpquant.formats.elements import element_of

TensorOp = Callable[[Tensor], Tensor]


class Codes(NamedTuple):
    """Shapes, strides and the ops given to these methods count codes, however many bytes those take."""

    stored: Tensor

    @staticmethod
    def of(values: Tensor) -> "Codes":
        """From a tensor with an element for each code."""
        if not element_of(values.dtype).for_weights:
            raise ValueError(f"a weight cannot have codes of {values.dtype}")
        return Codes(values)

    @property
    def shape(self) -> torch.Size:
        return self.stored.shape

    @property
    def device(self) -> torch.device:
        return self.stored.device

    def stride(self) -> tuple[int, ...]:
        return self.stored.stride()

    def storage_offset(self) -> int:
        return self.stored.storage_offset()  # type: ignore[return-value]

    def values(self) -> Tensor:
        """The number that each code stands for, before it is scaled."""
        return self.stored

    def unpacked(self) -> Tensor:
        """A uint8 for each code, which every op and transport takes. Zero stands for zero."""
        return self.stored.view(torch.uint8)

    def repacked(self, unpacked: Tensor) -> "Codes":
        """Other codes of this kind."""
        return Codes(unpacked.view(self.stored.dtype))

    def viewed(self, op: TensorOp) -> "Codes":
        return Codes(op(self.stored))

    def copied(self, op: TensorOp) -> "Codes":
        return self.repacked(op(self.unpacked()))

    def write(self, source: "Codes", non_blocking: bool = False) -> None:
        self.unpacked().copy_(source.unpacked(), non_blocking)

    def magnitudes(self) -> Tensor:
        """Unsigned bytes that are zero exactly where a code stands for zero."""
        return self.unpacked() if element_of(self.stored.dtype).is_integer else self.unpacked() & 0x7F

    def are_finite(self) -> bool:
        first_special = element_of(self.stored.dtype).first_special
        return not (first_special and self.stored.numel() and self.magnitudes().max() >= first_special)
