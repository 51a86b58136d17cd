"""A quantized tensor's scales, on their grid. Only this file and the kernels know what a block stores."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tpquant.formats import casts
from tpquant.formats.grid import Grid
from tpquant.tensor.codes import Codes, TensorOp


class Scales(NamedTuple):
    """The ops given to these methods see a tensor with an element for each block."""

    stored: Tensor
    grid: Grid

    @property
    def shape(self) -> torch.Size:
        return self.stored.shape

    def on(self, grid: Grid) -> "Scales":
        return Scales(self.stored, grid)

    def viewed(self, op: TensorOp, grid: Grid) -> "Scales":
        return Scales(op(self.stored), grid)

    def copied(self, op: TensorOp, grid: Grid | None = None) -> "Scales":
        return Scales(op(as_bytes(self.stored)).view(self.stored.dtype), self.grid.copied() if grid is None else grid)

    @staticmethod
    def cat(pieces: Sequence["Scales"], dim: int, grid: Grid) -> "Scales":
        joined = torch.cat([as_bytes(piece.stored) for piece in pieces], dim)
        return Scales(joined.view(pieces[0].stored.dtype), grid)

    def write(self, source: "Scales") -> None:
        as_bytes(self.stored).copy_(as_bytes(source.stored))

    def multiply(self, factor: float) -> None:
        self.stored.copy_(self.stored.float() * factor)

    def differ_from(self, other: "Scales") -> Tensor:
        """A flag for each block."""
        return as_bytes(self.stored) != as_bytes(other.stored).to(self.stored.device)

    def decode(self, codes: Codes) -> Tensor:
        """As float32."""
        values = codes.values().reshape(self.grid.folded_from or codes.shape)
        return casts.decode(values, self.stored, self.grid.blocking).reshape(codes.shape)

    def __reduce__(self) -> Any:
        # Ranks send these to each other, and plain pickle cannot read E8M0 back.
        return _from_bytes, (as_bytes(self.stored), self.stored.dtype, self.grid)


def _from_bytes(raw: Tensor, dtype: torch.dtype, grid: Grid) -> Scales:
    return Scales(raw.view(dtype), grid)


def as_bytes(tensor: Tensor) -> Tensor:
    """One-byte floats as uint8, which more ops and all transports accept. `.view(dtype)` undoes it."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
