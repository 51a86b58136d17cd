"""A weight as a checkpoint keeps it: in one tensor or several, but able to give any rank its part."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from tpquant.checkpoint.io.safetensors_reader import Entry
from tpquant.formats import casts, nibbles, units
from tpquant.formats.elements import is_packed
from tpquant.formats.format import DIVISOR, OUTER_SCALES, ZERO_POINT, Format
from tpquant.formats.grid import Grid, weight_grid
from tpquant.sharding.layout import Ranges
from tpquant.sharding.region import Region
from tpquant.tensor import reordering, rounding
from tpquant.tensor.codes import Codes
from tpquant.tensor.quantized import assemble
from tpquant.tensor.scales import Scales, as_bytes, grid_of_box

Box = tuple[Ranges, ...]  # the ranges to read along each dim


class Stored(Protocol):
    """A tensor of which any part can be read."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self, ranges: Box) -> Tensor: ...


@dataclass(frozen=True)
class Nibbles:
    """4-bit codes, packed along one dim into words of any size, from the lowest bits up. It reads a uint8 for each."""

    words: Entry
    dim: int = -1
    size: int | None = None  # of that dim, if the last word may not be full
    places: tuple[int, ...] | None = None  # where in a word each of its codes is, if not in order
    added: int = 0  # to each code, modulo 16
    restore: Callable[[Tensor], Tensor] | None = None  # undoes what the writer did to whole words

    def __post_init__(self) -> None:
        if self.words.dtype not in (torch.uint8, torch.int8, torch.int32) or len(self.words.shape) < 2:
            raise ValueError(f"{self} is {self.words.dtype} of {list(self.words.shape)}, which holds no 4-bit codes")
        if -(-self.shape[self.dim] // self._per_word) != self.words.shape[self.dim]:
            raise ValueError(f"{self} has shape {list(self.words.shape)}, which does not pack {self.size} 4-bit codes")

    def __str__(self) -> str:
        return str(self.words)

    @property
    def shape(self) -> tuple[int, ...]:
        shape = list(self.words.shape)
        shape[self.dim] = shape[self.dim] * self._per_word if self.size is None else self.size
        return tuple(shape)

    @property
    def _per_word(self) -> int:
        return 2 * self.words.dtype.itemsize

    def read(self, ranges: Box) -> Tensor:
        pieces, word_ranges = [], list(ranges)
        for start, stop in ranges[self.dim]:
            word_ranges[self.dim] = ((start // self._per_word, -(-stop // self._per_word)),)
            words = self.words.read(tuple(word_ranges)).movedim(self.dim, -1)
            words = words if self.restore is None else self.restore(words)
            codes = nibbles.unpack(words.reshape(-1, 1).view(torch.uint8)).view(*words.shape, self._per_word)
            codes = codes if self.places is None else codes[..., self.places]
            pieces.append(codes.flatten(-2).narrow(-1, start % self._per_word if stop > start else 0, stop - start))
        codes = (pieces[0] if len(pieces) == 1 else torch.cat(pieces, -1)).movedim(-1, self.dim)
        return (codes + self.added) & 15 if self.added else codes


@dataclass(frozen=True)
class Quantized:
    """Codes `[..., outputs, inputs]` and their scales. It reads as a float32 QuantizedTensor."""

    codes: Stored  # a byte for each
    scale: Stored
    block: tuple[int, int]
    format: Format
    extra: Stored | None = None  # an outer scale may be kept once for many blocks
    scale_divides: bool = False
    is_stored_as_linear: bool = False  # even if its module keeps its inputs first
    unit_bits: int = 0  # if set, scales are rounded to these units as they are read, and are known to suit exact sums

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def __str__(self) -> str:
        return str(self.codes)

    def check_shapes(self) -> None:
        """Raises unless there is a scale for each block. It reads nothing."""
        self._check_blocks(self.scale)
        if self.extra is not None and self.format.extra not in OUTER_SCALES:
            self._check_blocks(self.extra)

    def read(self, ranges: Box) -> Tensor:
        values, element = self.codes.read(ranges), self.format.element
        region, pieces = Region(self.shape, ranges, ()), []
        if values.dtype != (torch.uint8 if is_packed(element) else element):
            raise ValueError(f"{self} is {values.dtype}, but the checkpoint's config says {element}")
        for box, box_values in region.boxes(values):
            codes = Codes.of(box_values.contiguous(), element)
            # The kernels decode FP8 by moving bits, which would turn these codes into numbers.
            if not codes.are_finite():
                raise ValueError(f"{self} holds NaN or infinity")
            box_grid, touched = grid_of_box(self._grid, self.format, self.shape, box)
            blocks = tuple((span.indices(count)[:2],) for span, count in zip(touched, self._counts))
            scales = Scales(self._scales(blocks), box_grid, self._extras(blocks), self.format.extra)
            pieces.append(assemble(codes, scales, self._fitted_format, torch.float32))
        return reordering.sorted_by_group(region.joined(pieces))

    @property
    def _grid(self) -> Grid:
        return weight_grid(len(self.shape), self.block)

    @property
    def _counts(self) -> list[int]:
        return self._grid.counts(self.shape)

    @functools.cached_property
    def _fitted_format(self) -> Format:
        if self.unit_bits:
            return self.format
        all_scales = functools.partial(self._scales, tuple(((0, count),) for count in self._counts))
        return rounding.format_for_stored(all_scales, self.shape, self._grid, self.format, str(self))

    def _check_blocks(self, part: Stored) -> None:
        """Raises unless `part` has a value for each block. Writers differ in which dims of size 1 they keep."""
        if [size for size in part.shape if size != 1] != [size for size in self._counts if size != 1]:
            raise ValueError(
                f"{part} has shape {list(part.shape)}, but a weight of {list(self.shape)} needs {self._counts}"
            )

    def _by_block(self, part: Stored, blocks: Box) -> Tensor:
        self._check_blocks(part)
        return (part._replace(shape=tuple(self._counts)) if isinstance(part, Entry) else part).read(blocks)

    def _scales(self, blocks: Box) -> Tensor:
        scale = self._by_block(self.scale, blocks)
        scale = scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale
        values = _finite(casts.scale_values(scale), self.scale)
        if self.scale_divides:
            scale = values = values.reciprocal()
            if not values.isfinite().all():
                raise ValueError(f"{self.scale} divides the codes, so it should not hold zero")
        if self.unit_bits:
            scale = values = units.nearest(values, self.unit_bits)
        if scale.dtype != self.format.scale_dtype:
            scale = values.to(self.format.scale_dtype)
        if not torch.equal(casts.scale_values(scale), values):
            wanted = "powers of two" if scale.dtype == torch.float8_e8m0fnu else f"values of {scale.dtype}"
            raise ValueError(f"{self.scale} should hold {wanted}")
        return as_bytes(scale).contiguous().view(scale.dtype)

    def _extras(self, blocks: Box) -> Tensor | None:
        if self.extra is None:
            return None
        if self.format.extra in OUTER_SCALES:
            return self._outer_scales(self.extra, blocks)
        extra = self._by_block(self.extra, blocks).contiguous()
        return extra if self.format.extra == ZERO_POINT else _finite(extra.to(self.format.scale_dtype), self.extra)

    def _outer_scales(self, stored: Stored, blocks: Box) -> Tensor:
        shape = (1,) * len(self._counts) if stored.shape in ((), (1,)) else stored.shape
        if len(shape) != len(self._counts) or any(size not in (1, count) for size, count in zip(shape, self._counts)):
            raise ValueError(f"{stored} has shape {list(shape)}, which fits no weight of {list(self.shape)}")
        assert isinstance(stored, Entry)
        outer = stored._replace(shape=shape).read(
            tuple(((0, 1),) if size == 1 else ranges for size, ranges in zip(shape, blocks))
        )
        if (_finite(outer, stored) < 0).any() or (self.format.extra == DIVISOR and not outer.all()):
            raise ValueError(f"{stored} should be above zero")
        *rows, cols = (stop - start for ((start, stop),) in blocks)
        return outer.float().expand(*rows, min(cols, outer.shape[-1])).contiguous()


def _finite(values: Tensor, source: Stored) -> Tensor:
    if not values.isfinite().all():
        raise ValueError(f"{source} holds NaN or infinity")
    return values
