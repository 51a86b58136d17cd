"""Which rank holds which part of a tensor. Nothing here knows a number format."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from tpquant._support import torch_private
from tpquant._support.modules import Slot, slots_by_parameter
from tpquant.comm.collectives import chunk_sizes
from tpquant.comm.group import Group, group_along, group_of

Range = tuple[int, int]  # start, stop
Ranges = tuple[Range, ...]


class Layout(NamedTuple):
    """Rank r holds `ranges[r]` of `dim`, end to end. Ranks may overlap, and a range may be empty."""

    dim: int
    size: int
    ranges: tuple[Ranges, ...]

    @property
    def sizes(self) -> list[int]:
        return [length(own) for own in self.ranges]

    @property
    def is_chunked(self) -> bool:
        """Whether this is what DTensor's `Shard` means."""
        return self.ranges == end_to_end(chunk_sizes(self.size, len(self.ranges)))

    @property
    def overlaps(self) -> bool:
        return sum(self.sizes) > self.size

    @property
    def cuts(self) -> int:
        """Every cut is at a multiple of this; 0 if there is none."""
        return math.gcd(*(edge for own in self.ranges for edges in own for edge in edges if edge < self.size))

    def sources(self) -> list[tuple[int, int, int]]:
        """`(rank, local start, length)` for pieces that make up the whole dim in order, each element once."""
        held = sorted(
            (start, -stop, rank, local)
            for rank, own in enumerate(self.ranges)
            for (start, stop), local in with_local_starts(own)
        )
        pieces, done = [], 0
        for start, negative_stop, rank, local in held:
            if start <= done < -negative_stop:
                pieces.append((rank, local + done - start, -negative_stop - done))
                done = -negative_stop
        if done != self.size:
            raise ValueError(f"no rank holds index {done} of {self.size} along dim {self.dim}")
        return pieces


def end_to_end(sizes: Sequence[int]) -> tuple[Ranges, ...]:
    return tuple((edges,) for edges in itertools.pairwise([0, *itertools.accumulate(sizes)]))


def length(ranges: Ranges) -> int:
    return sum(stop - start for start, stop in ranges)


def indices(ranges: Ranges, device: torch.device | str) -> Tensor:
    return torch.cat([torch.arange(start, stop, device=device) for start, stop in ranges])


def with_local_starts(ranges: Ranges) -> list[tuple[Range, int]]:
    return list(zip(ranges, [0, *itertools.accumulate(stop - start for start, stop in ranges)]))


def take(tensor: Tensor, dim: int, ranges: Ranges) -> Tensor:
    """A copy of these ranges, end to end, with the dims in the same order in memory."""
    order = sorted(range(tensor.ndim), key=lambda d: -tensor.stride()[d])
    if tensor.is_contiguous():
        order.sort()
    pieces = [tensor.narrow(dim, start, stop - start).permute(order) for start, stop in ranges]
    joined = torch.cat(pieces, order.index(dim % tensor.ndim)).contiguous()
    return joined if order == sorted(order) else joined.permute([order.index(d) for d in range(tensor.ndim)]).detach()


class Held(NamedTuple):
    """Marks a plain parameter as a shard, where no DTensor could describe it or none is wanted."""

    layout: Layout
    mesh: DeviceMesh


def held_by(module: nn.Module) -> dict[str, Held]:
    return module.__dict__.get("_tpquant_held", {})


def held_of(slot: Slot) -> Held | None:
    return held_by(slot.module).get(slot.attribute)


def mark_held(module: nn.Module, attribute: str, held: Held) -> None:
    module.__dict__.setdefault("_tpquant_held", {})[attribute] = held


class Region(NamedTuple):
    """This rank's part of a tensor, however it came to be split."""

    shape: tuple[int, ...]  # of the whole
    ranges: tuple[Ranges, ...]  # for each dim
    groups: tuple[Group, ...]  # the ranks that hold the rest

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def boxes(self, local: Tensor) -> Iterator[tuple[Ranges, Tensor]]:
        """Each box of the whole that this rank holds: its range on every dim, and its view of `local`."""
        for box in itertools.product(*map(with_local_starts, self.ranges)):
            view = local
            for dim, ((start, stop), at) in enumerate(box):
                view = view if stop - start == view.shape[dim] else view.narrow(dim, at, stop - start)
            yield tuple(edges for edges, _ in box), view

    def take(self, whole: Tensor) -> Tensor:
        for dim, ranges in enumerate(self.ranges):
            whole = whole if ranges == ((0, self.shape[dim]),) else take(whole, dim, ranges)
        return whole

    def transposed(self) -> "Region":
        (*stack, rows, cols), (*stack_ranges, row_ranges, col_ranges) = self.shape, self.ranges
        return Region((*stack, cols, rows), (*stack_ranges, col_ranges, row_ranges), self.groups)


def region_of(tensor: Tensor, held: Held | None = None) -> Region:
    """For a plain tensor, any DTensor (FSDP's too), a held shard, or a held shard that FSDP split further."""
    shape = list(tensor.shape)
    ranges: list[Ranges] = [((0, size),) for size in shape]
    if held is not None:
        dim = held.layout.dim
        shape[dim], ranges[dim] = held.layout.size, held.layout.ranges[held.mesh.get_local_rank()]
    if isinstance(tensor, DTensor):
        if any(placement.is_partial() for placement in tensor.placements):
            raise ValueError(f"a DTensor with placements {tensor.placements} holds no finished values")
        for dim in {placement.dim for placement in tensor.placements if hasattr(placement, "dim")}:
            ranges[dim] = _local_ranges(tensor, dim, ranges[dim])
    return Region(tuple(shape), tuple(ranges), groups_holding(tensor, held))


def slot_region(slot: Slot) -> Region:
    return region_of(slot.get(), held_of(slot))


def groups_holding(tensor: Tensor, held: Held | None) -> tuple[Group, ...]:
    """The groups of ranks that a tensor is split over."""
    groups = [] if held is None else [group_of(held.mesh)]
    if isinstance(tensor, DTensor):
        groups += [group_along(tensor.device_mesh, i) for i, p in enumerate(tensor.placements) if hasattr(p, "dim")]
    return tuple(groups)


def groups_of(model: nn.Module) -> list[Group]:
    slots = (slots[0] for slots in slots_by_parameter(model))
    return list(dict.fromkeys(group for slot in slots for group in groups_holding(slot.get(), held_of(slot))))


def _local_ranges(tensor: DTensor, dim: int, ranges: Ranges) -> Ranges:
    """Has DTensor split the indices themselves, so that no placement's rule is written twice."""
    placements = [
        Replicate()
        if getattr(p, "dim", None) != dim
        else torch_private.StridedShard(0, split_factor=p.split_factor)
        if isinstance(p, torch_private.StridedShard)
        else Shard(0)
        for p in tensor.placements
    ]
    own = distribute_tensor(indices(ranges, "cpu"), tensor.device_mesh, placements, src_data_rank=None).to_local().cpu()
    if not len(own):
        return ((ranges[-1][1],) * 2,)
    breaks = [0, *((own.diff() != 1).nonzero().flatten() + 1).tolist(), len(own)]
    return tuple((int(own[first]), int(own[stop - 1]) + 1) for first, stop in itertools.pairwise(breaks))


def with_local(tensor: Tensor, local: Tensor) -> Tensor:
    """`local` in place of this rank's part of `tensor`: wrapped in the same way, if that is a DTensor."""
    if not isinstance(tensor, DTensor):
        return local
    return as_dtensor(local, tensor.device_mesh, tensor.placements, tensor.shape)


def as_dtensor(local: Tensor, mesh: DeviceMesh, placements: Sequence, shape: Sequence[int]) -> DTensor:
    """Wraps a shard with no communication. The whole is said to have its dims in the shard's memory order."""
    order = list(range(local.ndim))
    if not local.is_contiguous():
        order.sort(key=lambda d: -local.stride()[d])
    stride = torch.empty_permuted(shape, order, device="meta").stride()
    return DTensor.from_local(local, mesh, placements, run_check=False, shape=torch.Size(shape), stride=stride)
