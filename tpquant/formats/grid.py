"""Which scale each element uses, and how that changes when a tensor is cut, joined or reshaped.

Integer arithmetic only: nothing here touches a tensor.
"""

import enum
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple


class Hold(enum.Enum):
    """How much of its blocks a tensor has to itself, which decides what may be written to it."""

    WHOLE = enum.auto()  # all of them
    CUT = enum.auto()  # it has its own scales, but they also cover elements that it does not hold
    SHARED = enum.auto()  # a view whose scales are in use by neighbours in the same memory
    REFILLING = enum.auto()  # a checkpoint is about to overwrite every element, neighbours too

    def copied(self) -> "Hold":
        """Returns a copy's hold. It has no neighbours in its memory, but its blocks are as incomplete as before."""
        return Hold.WHOLE if self is Hold.WHOLE else Hold.CUT


def narrowest(*holds: Hold) -> Hold:
    """The hold of a view that was cut in all these ways."""
    for hold in (Hold.REFILLING, Hold.SHARED, Hold.CUT):
        if hold in holds:
            return hold
    return Hold.WHOLE


def block_count(size: int, block: int, offset: int) -> int:
    if not block:
        return 1
    return (offset + size + block - 1) // block if size else 0


class Axis(NamedTuple):
    """The blocks along one dim. A block size of 0 spans the dim."""

    block: int
    home: int  # the block size it was quantized with; joining tensors can refine `block` to a divisor of it
    phase: int = 0  # where the first element was in the tensor as quantized; if home is 0, where in its block
    is_input: bool = False  # the dim that a layer sums over, along which activations are quantized

    @property
    def offset(self) -> int:
        return self.phase % self.block if self.block else 0

    def count(self, size: int) -> int:
        return block_count(size, self.block, self.offset)

    def at(self, start: int) -> "Axis":
        """The same blocks, seen from `start` elements further on."""
        if self.home > 1:
            return self._replace(phase=self.phase + start)
        return self._replace(phase=(self.phase + start) % self.block if self.block else 0)

    def with_block(self, block: int) -> "Axis":
        return self._replace(block=block).at(0)

    def starts(self, size: int) -> list[int]:
        """The first element of each block."""
        return [max(0, index * self.block - self.offset) for index in range(self.count(size))]

    def block_of(self, element: int) -> int:
        return (self.offset + element) // self.block if self.block else 0


SPANNING = Axis(0, 0)
SEPARATE = Axis(1, 1)


class Grid(NamedTuple):
    axes: tuple[Axis, ...]
    hold: Hold = Hold.WHOLE
    # Set on a view that no grid can express, such as 2-D blocks flattened: the shape that `axes` describe.
    folded_from: tuple[int, ...] | None = None

    @property
    def blocking(self) -> list[tuple[int, int]]:
        return [(axis.block, axis.offset) for axis in self.axes]

    def counts(self, shape: Sequence[int]) -> list[int]:
        return [axis.count(size) for axis, size in zip(self.axes, shape)]

    def with_axis(self, dim: int, axis: Axis | None, hold: Hold = Hold.WHOLE) -> "Grid":
        """Replaces one axis, or drops it."""
        replacement = () if axis is None else (axis,)
        return Grid((*self.axes[:dim], *replacement, *self.axes[dim + 1 :]), narrowest(self.hold, hold))

    def home(self) -> "Grid":
        """The grid of the whole tensor that this one was cut from."""
        return Grid(tuple(Axis(axis.home, axis.home, 0, axis.is_input) for axis in self.axes))

    def copied(self) -> "Grid":
        return self._replace(hold=self.hold.copied())

    def cut_to(self, shape: Sequence[int], box: Sequence[tuple[int, int]]) -> tuple["Grid", tuple[slice, ...]]:
        """Returns the grid of a box, which is a start and a stop on each dim, and the scales that it touches."""
        cuts = [cut(axis, size, start, stop) for axis, size, (start, stop) in zip(self.axes, shape, box)]
        axes, touched, holds = zip(*cuts)
        return Grid(axes, narrowest(*holds)), touched


def weight_grid(ndim: int, block: tuple[int, int]) -> Grid:
    """Returns the grid of a weight `[..., outputs, inputs]`. Each matrix of a stack has its own scales."""
    rows, cols = block
    axes = (*[SEPARATE] * (ndim - 2), Axis(rows, rows), Axis(cols, cols, is_input=True))
    return Grid(axes[-ndim:])


def cut(axis: Axis, size: int, start: int, stop: int, step: int = 1) -> tuple[Axis, slice, Hold]:
    """Returns the axis of the elements `start:stop:step`, the scales they touch, and their hold on those."""
    length = len(range(start, stop, step))
    if length == size:
        return axis, slice(None), Hold.WHOLE
    edges = [edge for edge in (start, stop) if 0 < edge < size] if length else []

    def splits(block: int) -> bool:
        return block != 1 and (not block or step > 1 or any((axis.phase + edge) % block for edge in edges))

    hold = Hold.WHOLE
    if splits(axis.block):
        hold = Hold.SHARED
    elif splits(axis.home):
        hold = Hold.CUT
    if not axis.block:
        return axis, slice(None), hold
    first = axis.block_of(start)
    if step == 1 or length <= 1:
        sliced = axis.at(start)
        return sliced, slice(first, first + sliced.count(length)), hold
    if step % axis.block == 0:
        stride = step // axis.block
        return picked(axis), slice(first, first + (length - 1) * stride + 1, stride), hold
    if axis.block % step:
        raise NotImplementedError(
            f"a step of {step} through blocks of {axis.block} cannot be a view; use index_select to copy"
        )
    block = axis.block // step
    sliced = Axis(block, block, axis.at(start).offset // step, axis.is_input)
    return sliced, slice(first, first + sliced.count(length)), hold


def picked(axis: Axis) -> Axis:
    """Returns the axis of elements in any order. Each brings its own scale, unless all have the same."""
    return axis._replace(block=1, phase=0) if axis.block else axis


def joined(axes: Sequence[Axis], sizes: Sequence[int]) -> Axis:
    """The coarsest axis with a boundary wherever these, laid end to end, have one."""
    first = axes[0]
    steps, position = [first.block], first.phase + sizes[0]
    for axis, size in zip(axes[1:], sizes[1:]):
        steps += [axis.block, position, axis.offset]
        position += size
    return _refined(axes, steps)


def may_reunite(axes: Sequence[Axis], sizes: Sequence[int]) -> bool:
    """Whether pieces laid end to end could be parts of the same blocks, and not just have equal scales."""
    pieces = [(axis, size) for axis, size in zip(axes, sizes) if size]
    in_order = all(axis.at(size).phase == after.phase for (axis, size), (after, _) in itertools.pairwise(pieces))
    return in_order or any(axis.block != axis.home for axis in axes)


def overlaid(axes: Sequence[Axis]) -> Axis:
    """The coarsest axis with a boundary wherever these, laid side by side, have one."""
    steps = [axis.block for axis in axes] + [axis.phase - axes[0].phase for axis in axes if axis.block]
    return _refined(axes, steps)


def _refined(axes: Sequence[Axis], steps: list[int]) -> Axis:
    home = math.gcd(*(axis.home for axis in axes))
    return axes[0]._replace(home=home).with_block(math.gcd(home, *steps))


def reshaped(axes: Sequence[Axis], old: Sequence[int], new: Sequence[int]) -> tuple[Axis, ...] | None:
    """The axes of a view with another shape, or None if no grid can express it."""
    if 0 in old:
        return tuple(axes) if len(old) == len(new) else (SEPARATE,) * len(new)
    result: list[Axis] = []
    sources = [(axis, size) for axis, size in zip(axes, old) if size != 1]
    targets = [size for size in new if size != 1]
    while sources:  # take dims from the right of both shapes until they hold equally many elements
        merged: Axis | None
        merged, size = sources.pop()
        parts = [targets.pop()]
        while merged is not None and size != math.prod(parts):
            if size < math.prod(parts):
                outer, outer_size = sources.pop()
                merged, size = _merged(outer, outer_size, merged, size), size * outer_size
            else:
                parts.append(targets.pop())
        for part in parts[:-1]:
            split = merged and _split(merged, size, part)
            if split is None:
                return None
            merged, size = split[0], size // part
            result.append(split[1])
        if merged is None:
            return None
        result.append(merged)
    # Dims of size 1 keep their axes, counted from the right, so that a one-row weight stays a weight.
    singles = [axis for axis, size in zip(axes, old) if size == 1]
    kept = []
    for size in reversed(new):
        if size != 1:
            kept.append(result.pop(0))
        else:
            kept.append(singles.pop() if singles else SEPARATE)
    return tuple(reversed(kept))


def _merged(outer: Axis, outer_size: int, inner: Axis, inner_size: int) -> Axis | None:
    if inner.block and inner_size % inner.block == 0 and not inner.offset and outer.count(outer_size) == outer_size:
        return inner._replace(phase=0)
    if inner.count(inner_size) == 1:
        block = outer.block * inner_size
        return Axis(block, inner.home and block, outer.offset * inner_size, inner.is_input)
    return None


def _split(axis: Axis, size: int, inner_size: int) -> tuple[Axis, Axis] | None:
    if axis.count(size) == 1:
        return SPANNING, SPANNING._replace(is_input=axis.is_input)
    if axis.block % inner_size == 0 and axis.offset % inner_size == 0:
        block = axis.block // inner_size
        return Axis(block, block, axis.offset // inner_size), SPANNING._replace(is_input=axis.is_input)
    if inner_size % axis.block == 0 and not axis.offset:
        return SEPARATE, Axis(axis.block, axis.block, 0, axis.is_input)
    return None
