"""Collectives over a 1-D device mesh. They are out of place, differentiable, and they compile.

CPU ranks on one host use shared memory; all others use the mesh's process group.
"""

from typing import Literal

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from tpquant.comm import collectives
from tpquant.comm.agreement import check_same_call
from tpquant.comm.group import group_of

__all__ = ["all_gather", "all_reduce", "fan_out", "reduce_scatter"]


def all_reduce(x: Tensor, mesh: DeviceMesh, op: Literal["sum", "max"] = "sum", *, compress: bool = False) -> Tensor:
    """Returns the sum or maximum of `x` over the ranks. A sum's backward is the identity; a maximum has none.

    With `compress`, a sum of floats travels as block-scaled int8: rounded, but the same on every rank.
    """
    if op not in ("sum", "max"):
        raise ValueError(f"op must be 'sum' or 'max'; got {op!r}")
    if compress and (op != "sum" or not x.is_floating_point()):
        raise ValueError(f"only a sum of floats can be compressed; got a {op} of {x.dtype}")
    group = group_of(mesh)._replace(compress=compress)
    check_same_call(x, group.sum if op == "sum" else op, group)
    out = collectives.all_sum(x, group) if op == "sum" else collectives.all_max(x, group)
    return out if group.size > 1 else out.clone()


def fan_out(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """Returns `x`, with a backward pass that all-reduces its gradient. This is Megatron's `f` operator."""
    return collectives.fan_out(x, group_of(mesh))


def all_gather(x: Tensor, mesh: DeviceMesh, dim: int = 0) -> Tensor:
    """Returns the ranks' tensors joined along `dim`, where their sizes may differ."""
    group, dim = group_of(mesh), _from_the_front(dim, x)
    check_same_call(x, "all_gather", group, uneven_dim=dim)
    out = collectives.all_gather(x, dim, collectives.sizes_along(x, dim, group), group)
    return out if group.size > 1 else out.clone()


def reduce_scatter(x: Tensor, mesh: DeviceMesh, dim: int = 0) -> Tensor:
    """Returns this rank's `torch.chunk` of the sum of `x` over the ranks."""
    group, dim = group_of(mesh), _from_the_front(dim, x)
    check_same_call(x, f"reduce_scatter along dim {dim}", group)
    out = collectives.reduce_scatter(x, dim, collectives.chunk_sizes(x.shape[dim], group.size), group)
    return out if group.size > 1 else out.clone()


def _from_the_front(dim: int, x: Tensor) -> int:
    if not -x.ndim <= dim < x.ndim:
        raise IndexError(f"dim {dim} is out of range for a tensor of {x.ndim} dims")
    return dim % x.ndim
