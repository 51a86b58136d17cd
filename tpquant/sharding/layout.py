"""How all ranks divide one dim."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tpquant.comm.collectives import chunk_sizes

Range = tuple[int, int]  # start, stop
Ranges = tuple[Range, ...]


class Layout(NamedTuple):
    """How a dim is split: rank r holds `ranges[r]`, end to end. Ranks may overlap, and a range may be empty."""

    dim: int
    size: int
    ranges: tuple[Ranges, ...]

    @property
    def sizes(self) -> list[int]:
        return [length(held) for held in self.ranges]

    @property
    def is_chunked(self) -> bool:
        """Whether this is what DTensor's `Shard` means."""
        return self.ranges == end_to_end(chunk_sizes(self.size, len(self.ranges)))

    @property
    def overlaps(self) -> bool:
        return sum(self.sizes) > self.size

    @property
    def cuts(self) -> int:
        """The largest number that every cut is a multiple of, or 0 if there is no cut."""
        return math.gcd(*(edge for held in self.ranges for edges in held for edge in edges if edge < self.size))

    @property
    def is_in_order(self) -> bool:
        """Whether the ranks' parts, laid end to end, are the whole."""
        done = 0
        for held in self.ranges:
            for start, stop in held:
                if start != done and stop > start:
                    return False
                done += stop - start
        return True

    def sources(self) -> list[tuple[int, int, int]]:
        """Returns `(rank, local start, length)` for pieces that make up the whole dim in order, each element once."""
        pieces, done = [], 0
        while done < self.size:
            rank, local_start, count = self._longest_run_from(done)
            pieces.append((rank, local_start, count))
            done += count
        return pieces

    def _longest_run_from(self, index: int) -> tuple[int, int, int]:
        longest = (0, 0, 0)
        for rank, held in enumerate(self.ranges):
            for (start, stop), local_start in with_local_starts(held):
                if start <= index < stop and stop - index > longest[2]:
                    longest = (rank, local_start + index - start, stop - index)
        if not longest[2]:
            raise ValueError(f"no rank holds index {index} of {self.size} along dim {self.dim}")
        return longest


def end_to_end(sizes: Sequence[int]) -> tuple[Ranges, ...]:
    return tuple((edges,) for edges in itertools.pairwise([0, *itertools.accumulate(sizes)]))


def length(ranges: Ranges) -> int:
    return sum(stop - start for start, stop in ranges)


def merged(ranges: Ranges) -> Ranges:
    """Returns the same indices in the fewest ranges."""
    runs: list[Range] = []
    for start, stop in ranges:
        if runs and runs[-1][1] == start:
            start = runs.pop()[0]
        runs += [(start, stop)] if stop > start else []
    return tuple(runs)


def indices(ranges: Ranges, device: torch.device | str) -> Tensor:
    return torch.cat([torch.arange(start, stop, device=device) for start, stop in ranges])


def with_local_starts(ranges: Ranges) -> list[tuple[Range, int]]:
    return list(zip(ranges, [0, *itertools.accumulate(stop - start for start, stop in ranges)]))


def take(tensor: Tensor, dim: int, ranges: Ranges) -> Tensor:
    """Returns a copy of these ranges, end to end, with the dims in the same order in memory."""
    order = sorted(range(tensor.ndim), key=lambda d: -tensor.stride()[d])
    if tensor.is_contiguous():
        order.sort()
    pieces = [tensor.narrow(dim, start, stop - start).permute(order) for start, stop in ranges]
    joined = torch.cat(pieces, order.index(dim % tensor.ndim)).contiguous()
    if order == sorted(order):
        return joined
    return joined.permute([order.index(d) for d in range(tensor.ndim)]).detach()
