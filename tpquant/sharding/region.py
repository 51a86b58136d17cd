"""One rank's part of a tensor, however it came to be split: by a DTensor, by a layout of ours, or by both."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor

from tpquant._support import torch_private
from tpquant.comm.group import Group, group_along, group_of
from tpquant.sharding.layout import Layout, Ranges, indices, take, with_local_starts

Mark = tuple[Layout, DeviceMesh]  # says that a plain tensor is a shard, and of what


class Region(NamedTuple):
    shape: tuple[int, ...]  # of the whole
    ranges: tuple[Ranges, ...]  # for each dim
    groups: tuple[Group, ...]  # the ranks that hold the rest

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_whole(self) -> bool:
        return not self.groups and all(ranges == ((0, size),) for ranges, size in zip(self.ranges, self.shape))

    def boxes(self, local: Tensor) -> Iterator[tuple[Ranges, Tensor]]:
        """Yields each box of the whole that this rank holds: its range on every dim, and its view of `local`."""
        for box in itertools.product(*map(with_local_starts, self.ranges)):
            view = local
            for dim, ((start, stop), at) in enumerate(box):
                view = view if stop - start == view.shape[dim] else view.narrow(dim, at, stop - start)
            yield tuple(edges for edges, _ in box), view

    def joined(self, pieces: Sequence[Tensor]) -> Tensor:
        """Returns this rank's part, from a tensor for each of `boxes`."""
        for dim in reversed(range(len(self.shape))):
            if (count := len(self.ranges[dim])) > 1:
                pieces = [torch.cat([*pieces[start : start + count]], dim) for start in range(0, len(pieces), count)]
        return pieces[0]

    def take(self, whole: Tensor) -> Tensor:
        for dim, ranges in enumerate(self.ranges):
            whole = whole if ranges == ((0, self.shape[dim]),) else take(whole, dim, ranges)
        return whole

    def transposed(self) -> "Region":
        (*stack, rows, cols), (*stack_ranges, row_ranges, col_ranges) = self.shape, self.ranges
        return Region((*stack, cols, rows), (*stack_ranges, col_ranges, row_ranges), self.groups)


def region_of(tensor: Tensor, mark: Mark | None = None) -> Region:
    """Returns this rank's part of a tensor. `mark` is that of the parameter that the tensor is, or goes with."""
    shape = list(tensor.shape)
    ranges: list[Ranges] = [((0, size),) for size in shape]
    if mark:
        layout, mesh = mark
        shape[layout.dim], ranges[layout.dim] = layout.size, layout.ranges[mesh.get_local_rank()]
    if isinstance(tensor, DTensor):
        if any(placement.is_partial() for placement in tensor.placements):
            raise ValueError(f"a DTensor with placements {tensor.placements} holds no finished values")
        for dim in {placement.dim for placement in tensor.placements if hasattr(placement, "dim")}:
            ranges[dim] = _local_ranges(tensor, dim, ranges[dim])
    return Region(tuple(shape), tuple(ranges), groups_holding(tensor, mark))


def groups_holding(tensor: Tensor, mark: Mark | None) -> tuple[Group, ...]:
    """Returns the groups of ranks that a tensor is split over."""
    groups = []
    if mark:
        _, mesh = mark
        groups.append(group_of(mesh))
    if isinstance(tensor, DTensor):
        groups += [group_along(tensor.device_mesh, i) for i, p in enumerate(tensor.placements) if hasattr(p, "dim")]
    return tuple(groups)


def _local_ranges(tensor: DTensor, dim: int, ranges: Ranges) -> Ranges:
    """Has DTensor split the indices themselves, so that no placement's rule is written twice."""
    placements = [_along_dim_0(placement, dim) for placement in tensor.placements]
    held = (
        distribute_tensor(indices(ranges, "cpu"), tensor.device_mesh, placements, src_data_rank=None).to_local().cpu()
    )
    if not len(held):
        return ((ranges[-1][1],) * 2,)
    breaks = [0, *((held.diff() != 1).nonzero().flatten() + 1).tolist(), len(held)]
    return tuple((int(held[first]), int(held[stop - 1]) + 1) for first, stop in itertools.pairwise(breaks))


def _along_dim_0(placement: Placement, dim: int) -> Placement:
    """Returns the placement that splits a vector as this one splits `dim`."""
    if getattr(placement, "dim", None) != dim:
        return Replicate()
    if isinstance(placement, torch_private.StridedShard):
        return torch_private.StridedShard(0, split_factor=placement.split_factor)
    return Shard(0)


def with_local(tensor: Tensor, local: Tensor) -> Tensor:
    """Returns `local` in place of this rank's part of `tensor`: wrapped in the same way, if that is a DTensor."""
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
