"""Stored tensors that are cut, joined or rearranged. Reading a part of one reads little more than that part."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tpquant.checkpoint.lazy.stored import Box, Quantized, Stored
from tpquant.sharding.layout import Range, Ranges, length
from tpquant.sharding.region import Region
from tpquant.tensor.quantized import QuantizedTensor, from_parts

_COMPARED_AT_ONCE = 1 << 20  # elements


@dataclass(frozen=True, eq=False)
class View:
    parts: Sequence[Stored]

    def __str__(self) -> str:
        return str(self.parts[0]) if len(self.parts) == 1 else f"what is joined from {self.parts[0]} and others"


@dataclass(frozen=True, eq=False)
class Permuted(View):
    order: Sequence[int]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.parts[0].shape[dim] for dim in self.order)

    def read(self, ranges: Box) -> Tensor:
        source = tuple(ranges[self.order.index(dim)] for dim in range(len(ranges)))
        return self.parts[0].read(source).permute(*self.order).detach()


@dataclass(frozen=True, eq=False)
class Sliced(View):
    dim: int
    start: int
    size: int

    @property
    def shape(self) -> tuple[int, ...]:
        return _replaced(self.parts[0].shape, self.dim, self.size)

    def read(self, ranges: Box) -> Tensor:
        shifted = tuple((start + self.start, stop + self.start) for start, stop in ranges[self.dim])
        return self.parts[0].read(_replaced(ranges, self.dim, shifted))


@dataclass(frozen=True, eq=False)
class Joined(View):
    dim: int

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        others = [_replaced(part.shape, self.dim, 0) for part in self.parts]
        if len(set(others)) > 1:
            odd = self.parts[others.index(min(others, key=others.count))]
            raise ValueError(f"{odd} has another shape than the tensors that it is joined with")
        if len({quantization_of(part) is None for part in self.parts}) > 1:
            raise ValueError(f"only some of the tensors that are joined with {self.parts[0]} are quantized")
        return _replaced(others[0], self.dim, sum(part.shape[self.dim] for part in self.parts))

    def read(self, ranges: Box) -> Tensor:
        edges = list(itertools.pairwise([0, *itertools.accumulate(part.shape[self.dim] for part in self.parts)]))
        wanted = [
            (part, (max(start, first) - first, min(stop, end) - first))
            for start, stop in ranges[self.dim]
            for part, (first, end) in zip(self.parts, edges)
            if max(start, first) < min(stop, end)
        ]
        pieces = [part.read(_replaced(ranges, self.dim, (span,))) for part, span in wanted or [(self.parts[0], (0, 0))]]
        return torch.cat([self._with_common_format(piece) for piece in pieces], self.dim).detach()

    @functools.cached_property
    def _static_scale(self) -> float | None:
        """The calibrated input scale of the whole: the largest of its parts', which saturates no input."""
        scales = [leaf.format.static_scale for leaf in leaves(self) if isinstance(leaf, Quantized)]
        return max(filter(None, scales), default=None)

    def _with_common_format(self, piece: Tensor) -> Tensor:
        if not isinstance(piece, QuantizedTensor):
            return piece
        format = piece.format._replace(static_scale=self._static_scale)
        return from_parts(piece.codes, piece.scales, format, piece.dtype, piece.places)


@dataclass(frozen=True, eq=False)
class Reshaped(View):
    shape: tuple[int, ...]

    def read(self, ranges: Box) -> Tensor:
        old, new = self.parts[0].shape, self.shape
        # Only a run of dims in the middle differs. It holds the same elements before and after, in the same order.
        head = _common_length(old, new)
        tail = _common_length(old[head:][::-1], new[head:][::-1])
        run = range(head, len(new) - tail)
        for dim in run:
            if len(ranges[dim]) > 1:
                return torch.cat([self.read(_replaced(ranges, dim, (span,))) for span in ranges[dim]], dim).detach()
            if not length(ranges[dim]):
                return self.read(_replaced(ranges, dim, ((0, 1),))).narrow(dim, 0, 0).detach()
        wanted = torch.zeros(1, dtype=torch.int64, device="cpu")
        for dim in run:
            wanted = (wanted[:, None] * new[dim] + torch.arange(*ranges[dim][0], device="cpu")).flatten()
        first, cover = _covering(int(wanted[0]), int(wanted[-1]), old[head : len(old) - tail])
        block = self.parts[0].read((*ranges[:head], *((edges,) for edges in cover), *ranges[run.stop :]))
        sizes, covered = list(map(length, ranges)), math.prod(stop - start for start, stop in cover)
        if covered > len(wanted):
            block = block.reshape(*sizes[:head], covered, *sizes[run.stop :]).index_select(head, wanted - first)
        return block.reshape(sizes).detach()


@dataclass(frozen=True, eq=False)
class InMemory:
    tensor: Tensor
    name: str

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    def __str__(self) -> str:
        return self.name

    def read(self, ranges: Box) -> Tensor:
        return Region(self.shape, ranges, ()).take(self.tensor)


def transposed(stored: Stored) -> Permuted:
    *stack, rows, cols = range(len(stored.shape))
    return Permuted([stored], (*stack, cols, rows))


def leaves(stored: Stored) -> Iterator[Stored]:
    if not isinstance(stored, View):
        yield stored
        return
    for part in stored.parts:
        yield from leaves(part)


def quantization_of(stored: Stored) -> Quantized | None:
    first = next(leaves(stored))
    return first if isinstance(first, Quantized) else None


def everything(stored: Stored) -> Box:
    return tuple(((0, size),) for size in stored.shape)


def have_equal_values(one: Stored, other: Stored) -> bool:
    """Compares two stored tensors a few rows at a time, and stops at the first difference."""
    if one is other:
        return True
    if one.shape != other.shape or (quantization_of(one) is None) != (quantization_of(other) is None):
        return False
    boxes = [everything(one)]
    if one.shape and 0 not in one.shape:
        rows, *row_shape = one.shape
        height = max(1, _COMPARED_AT_ONCE // math.prod(row_shape))
        boxes = [_replaced(boxes[0], 0, ((top, min(rows, top + height)),)) for top in range(0, rows, height)]
    return all(torch.equal(_values(one.read(box)), _values(other.read(box))) for box in boxes)


def _values(tensor: Tensor) -> Tensor:
    return (tensor.dequantize() if isinstance(tensor, QuantizedTensor) else tensor).double()


def _replaced(values: tuple, index: int, value: int | Ranges) -> tuple:
    return (*values[:index], value, *values[index + 1 :])


def _common_length(one: Sequence[int], other: Sequence[int]) -> int:
    return len(list(itertools.takewhile(lambda sizes: sizes[0] == sizes[1], zip(one, other))))


def _covering(first: int, last: int, shape: Sequence[int]) -> tuple[int, list[Range]]:
    """Returns the smallest contiguous box that holds these flat indices: its first flat index, and its ranges."""
    if not shape:
        return 0, []
    stride = math.prod(shape[1:])
    top, bottom = first // stride, last // stride
    if top < bottom:
        return top * stride, [(top, bottom + 1), *((0, size) for size in shape[1:])]
    start, rest = _covering(first % stride, last % stride, shape[1:])
    return top * stride + start, [(top, top + 1), *rest]
