"""Turns a tensor that every rank has into a DTensor, with no communication."""

from collections.abc import Sequence

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from tpquant.comm.collectives import chunk_sizes
from tpquant.sharding.layout import end_to_end, take
from tpquant.sharding.region import as_dtensor
from tpquant.tensor.from_torchao import adopted


def shard(tensor: Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> DTensor:
    """Returns this rank's part of `tensor`, quantized or plain, as a DTensor that has its own memory.

    Every rank must pass the same values. `placements` has a `Shard` or `Replicate` for each dim of the mesh.
    """
    if isinstance(tensor, DTensor) or not isinstance(tensor, Tensor):
        raise TypeError(f"shard takes a whole tensor, not a {type(tensor).__name__}; a DTensor has .redistribute()")
    if isinstance(placements, Placement) or len(placements) != mesh.ndim:
        raise ValueError(f"a mesh of shape {mesh.shape} needs a list of {mesh.ndim} placement(s); got {placements}")
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        raise ValueError(f"this rank is not in {mesh}")
    placements = [_checked(placement, tensor) for placement in placements]
    local = adopted(tensor, "the tensor").detach()
    for placement, index, count in zip(placements, coordinate, mesh.shape):
        if isinstance(placement, Shard):
            ranges = end_to_end(chunk_sizes(local.shape[placement.dim], count))[index]
            local = take(local, placement.dim, ranges)
    if all(placement.is_replicate() for placement in placements):
        local = local.clone()
    return as_dtensor(local, mesh, placements, tensor.shape).requires_grad_(tensor.requires_grad)  # type: ignore[return-value]


def _checked(placement: Placement, tensor: Tensor) -> Placement:
    if isinstance(placement, Replicate):
        return placement
    if type(placement) is not Shard:
        raise ValueError(f"shard takes Shard and Replicate placements; got {placement!r}")
    if not -tensor.ndim <= placement.dim < tensor.ndim:
        raise ValueError(f"{placement!r} is out of range for a tensor of shape {list(tensor.shape)}")
    return Shard(placement.dim % tensor.ndim)
