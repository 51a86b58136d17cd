"""A weight as a checkpoint keeps it: in one tensor or several, but able to give any rank its part."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from tpquant.checkpoint.files import Entry
from tpquant.formats import casts
from tpquant.formats.format import Format
from tpquant.formats.grid import weight_grid
from tpquant.sharding.layout import Ranges
from tpquant.sharding.region import Region
from tpquant.tensor.codes import Codes
from tpquant.tensor.quantized import assemble
from tpquant.tensor.scales import as_bytes

Box = tuple[Ranges, ...]


class Stored(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self, ranges: Box) -> Tensor: ...


@dataclass(frozen=True)
class Quantized:
    """Codes `[..., outputs, inputs]` and their scales. It reads as a float32 QuantizedTensor."""

    codes: Stored
    scale: Entry
    block: tuple[int, int]
    format: Format

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def __str__(self) -> str:
        return str(self.codes)

    def read(self, ranges: Box) -> Tensor:
        codes, grid = self.codes.read(ranges), weight_grid(len(self.shape), self.block)
        if codes.dtype != self.format.element:
            raise ValueError(f"{self} is {codes.dtype}, but the checkpoint's config says {self.format.element}")
        # The kernels decode FP8 by moving bits, which would turn these codes into numbers.
        if not Codes.of(codes).are_finite():
            raise ValueError(f"{self} holds NaN or infinity")
        region, scale, pieces = Region(self.shape, ranges, ()), self._scales(grid.counts(self.shape)), []
        for box, own_codes in region.boxes(codes):
            own_grid, touched = grid.cut_to(self.shape, box)
            own_scale = as_bytes(scale)[touched].clone().view(scale.dtype)
            pieces.append(assemble(own_codes.contiguous(), own_scale, own_grid.copied(), self.format, torch.float32))
        return region.joined(pieces)

    def _scales(self, counts: list[int]) -> Tensor:
        scale = self.scale.read()
        if [size for size in scale.shape if size != 1] != [size for size in counts if size != 1]:
            raise ValueError(
                f"{self.scale} has shape {list(scale.shape)}, but a weight of {list(self.shape)} needs {counts}"
            )
        scale = (scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale).reshape(counts)
        values = casts.scale_values(scale).float()
        if not values.isfinite().all():
            raise ValueError(f"{self.scale} holds NaN or infinity")
        if self.format.scale_rule == "float":
            return values
        if scale.dtype != torch.float8_e8m0fnu:
            scale = values.to(torch.float8_e8m0fnu)
        if not torch.equal(casts.scale_values(scale), values):
            raise ValueError(f"{self.scale} should hold powers of two")
        return scale


def companion(entries: Mapping[str, Entry], of: Entry, *names: str) -> Entry:
    """The first of these tensors that exists."""
    for name in names:
        if name in entries:
            return entries[name]
    raise ValueError(f"{of} is quantized, but the checkpoint has no {names[0]}")


def require_zero(entries: Mapping[str, Entry], name: str) -> None:
    if name in entries and as_bytes(entries[name].read()).any():
        raise NotImplementedError(f"{entries[name]} has non-zero zero points; tpquant reads symmetric quantization")
