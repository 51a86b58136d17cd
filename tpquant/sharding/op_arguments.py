"""A layout and its group as an op takes them: a list of integers, and a name."""

import itertools
from collections.abc import Sequence

from tpquant.comm.group import Group
from tpquant.sharding.layout import Layout


def encode_split(group: Group, layout: Layout) -> tuple[list[int], str]:
    numbers = [group.rank, int(group.compress), layout.dim, layout.size]
    for own in layout.ranges:
        numbers.append(len(own))
        for start, stop in own:
            numbers += [start, stop]
    return numbers, group.name


def decode_split(numbers: Sequence[int], name: str) -> tuple[Group, Layout]:
    rank, compress, dim, size, *rest = numbers
    by_rank, remaining = [], iter(rest)
    for count in remaining:
        edges = list(itertools.islice(remaining, 2 * count))
        by_rank.append(tuple(zip(edges[::2], edges[1::2])))
    return Group(name, rank, len(by_rank), bool(compress)), Layout(dim, size, tuple(by_rank))
