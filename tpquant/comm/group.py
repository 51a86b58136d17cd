"""The ranks that take part in a collective."""

from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from tpquant._support import torch_private

Ranks = DeviceMesh | dist.ProcessGroup | None


class Group(NamedTuple):
    """A process group as plain values, which can be copied and can sit in a compiled graph."""

    name: str
    rank: int
    size: int
    compress: bool = False  # whether its forward sums travel as int8

    @property
    def sum(self) -> str:
        return "compressed_sum" if self.compress else "sum"


def as_mesh(ranks: Ranks, device_type: str = "cpu") -> DeviceMesh:
    """Returns a mesh as it is, or one for a process group or (with None) all ranks, on `device_type` if it can be."""
    if isinstance(ranks, DeviceMesh):
        return ranks
    if ranks is None and not dist.is_initialized():
        raise RuntimeError(
            "there are no ranks to shard over; run this under tpquant.spawn, or after "
            "torch.distributed.init_process_group"
        )
    group = dist.group.WORLD if ranks is None else ranks
    if not isinstance(group, dist.ProcessGroup):
        raise _not_a_mesh(ranks)
    offered = torch_private.device_types(group)
    return DeviceMesh.from_group(group, device_type if device_type in offered else offered[0])


def group_of(mesh: DeviceMesh | dist.ProcessGroup) -> Group:
    if isinstance(mesh, dist.ProcessGroup):
        return Group(mesh.group_name, mesh.rank(), mesh.size())
    if not isinstance(mesh, DeviceMesh):
        raise _not_a_mesh(mesh)
    if mesh.ndim != 1:
        raise ValueError(f"expected a 1-D mesh, but this one is {mesh.shape}; pass one dim, as in mesh['tp']")
    return group_along(mesh, 0)


def group_along(mesh: DeviceMesh, dim: int) -> Group:
    return Group(mesh.get_group(dim).group_name, mesh.get_local_rank(dim), mesh.size(dim))


def exchange(value: Any, group: Group | dist.ProcessGroup) -> list[Any]:
    """Returns every rank's small Python value, in rank order."""
    process_group = torch_private.process_group(group.name) if isinstance(group, Group) else group
    values = [value] * process_group.size()
    if len(values) > 1:
        dist.all_gather_object(values, value, group=process_group)
    return values


def _not_a_mesh(value: object) -> TypeError:
    return TypeError(
        f"mesh must be a DeviceMesh or a process group; got {type(value).__name__}. "
        "To run on 2 ranks, call tpquant.spawn(fn, 2), which passes fn their mesh"
    )
