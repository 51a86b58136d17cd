"""`TPContext` says how one call of a linear layer is split across the ranks."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from tpquant.comm.group import Group
from tpquant.sharding.layout import Layout


class TPContext(NamedTuple):
    group: Group
    layout: Layout  # of the weight's outputs or inputs
    splits_inputs: bool = False
    reduces: bool = False  # the ranks add their partial sums; without this, that is left to the caller
    scatter_dim: int | None = None  # each rank then keeps its `torch.chunk` of this leading dim


NO_TP = TPContext(Group("", rank=0, size=1), Layout(dim=0, size=0, ranges=((),)))


def encode_tp(tp: TPContext) -> tuple[list[int], str]:
    """Returns the context as integers and a group name, which an op or a node of a compiled graph can take."""
    group, layout = tp.group, tp.layout
    flags = group.compress, tp.splits_inputs, tp.reduces, tp.scatter_dim is not None
    numbers = [int(flag) for flag in flags] + [tp.scatter_dim or 0, group.rank, layout.dim, layout.size]
    for ranges in layout.ranges:
        numbers.append(len(ranges))
        for start, stop in ranges:
            numbers += [start, stop]
    return numbers, group.name


def decode_tp(numbers: Sequence[int], group_name: str) -> TPContext:
    """The inverse of `encode_tp`."""
    compress, splits_inputs, reduces, scatters, scatter_dim, rank, dim, size, *rest = numbers
    ranges_by_rank, remaining = [], iter(rest)
    for count in remaining:
        edges = list(itertools.islice(remaining, 2 * count))
        ranges_by_rank.append(tuple(zip(edges[::2], edges[1::2])))
    group = Group(group_name, rank, len(ranges_by_rank), bool(compress))
    layout = Layout(dim, size, tuple(ranges_by_rank))
    return TPContext(group, layout, bool(splits_inputs), bool(reduces), scatter_dim if scatters else None)
