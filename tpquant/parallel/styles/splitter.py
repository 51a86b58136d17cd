"""Decides where a width is cut. Layers that feed each other ask the same splitter, so their cuts agree."""

from collections.abc import Sequence

from tpquant.comm.collectives import chunk_sizes
from tpquant.sharding.layout import Layout, Ranges, end_to_end

# Vector loops may round their ragged tail differently, so cuts at these multiples keep the bits the same.
_UNITS = (64, 32, 16)


class Splitter:
    """Splits evenly where the world size divides a width, and otherwise at round numbers."""

    def __init__(self, world_size: int) -> None:
        self.world_size = world_size

    def layout(self, dim: int, size: int, parts: int | Sequence[int] = 1, summed: bool = False) -> Layout:
        """Splits `size` entries of `dim`.

        Args:
            parts: For a fused weight, a count of equal parts or their proportions. Each part is split.
            summed: The ranks' results will be added up, so no entry may be on two of them.
        """
        shares = [1] * parts if isinstance(parts, int) else list(parts)
        if not shares or min(shares) < 1 or any(size * share % sum(shares) for share in shares):
            raise ValueError(f"a width of {size} cannot be divided into the parts {parts}")
        by_rank: list[Ranges] = [()] * self.world_size
        start = 0
        for share in shares:
            width = size * share // sum(shares)
            for rank, ranges in enumerate(self._ranges(width, summed)):
                by_rank[rank] += tuple((start + first, start + stop) for first, stop in ranges)
            start += width
        return Layout(dim, size, tuple(by_rank))

    def _ranges(self, width: int, summed: bool) -> tuple[Ranges, ...]:
        for unit in _UNITS if width % self.world_size else ():
            if width % unit == 0 and width // unit >= self.world_size:
                return end_to_end([count * unit for count in balanced(width // unit, self.world_size)])
        return end_to_end(chunk_sizes(width, self.world_size))


class ChunkSplitter(Splitter):
    """Splits as DTensor does."""

    def _ranges(self, width: int, summed: bool) -> tuple[Ranges, ...]:
        return end_to_end(chunk_sizes(width, self.world_size))


class GivenSplitter(Splitter):
    """Follows the sizes that the ranks already hold, for a width that is their total."""

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__(len(sizes))
        self.sizes = sizes

    def _ranges(self, width: int, summed: bool) -> tuple[Ranges, ...]:
        return end_to_end(self.sizes if width == sum(self.sizes) else chunk_sizes(width, self.world_size))


def balanced(total: int, parts: int) -> list[int]:
    """Sizes that differ by at most one, the larger first."""
    return [total // parts + (part < total % parts) for part in range(parts)]
