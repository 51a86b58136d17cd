"""Moves activations between placements. Styles compute on plain tensors; DTensors stop at their edge.

A placement is kept as the dim that is split, or None for replicated, which torch.compile can always follow.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from tpquant.comm.collectives import all_gather, chunk_sizes, fan_out, sizes_along
from tpquant.parallel.styles.base import Site
from tpquant.parallel.styles.dropout import unmarked
from tpquant.sharding.layout import Layout

Placements = Placement | Sequence[Placement] | None


def split_dim(placements: Placements, default: int | None) -> int | None:
    """Reads a style's option: a placement, or a sequence of one as torch's styles take."""
    if isinstance(placements, Sequence) and len(placements) == 1:
        (placements,) = placements
    if placements is None:
        return default
    if type(placements) not in (Shard, Replicate):
        raise ValueError(f"a layout must be one Shard or Replicate; got {placements!r}")
    return getattr(placements, "dim", None)


def wrap_dim(dim: int, x: Tensor) -> int:
    if not -x.ndim <= dim < x.ndim:
        raise RuntimeError(f"Shard({dim}) is out of range for an activation of shape {list(x.shape)}")
    return dim % x.ndim


def is_last(dim: int | None, x: Tensor) -> bool:
    return dim == -1 or dim == x.ndim - 1


def dtensor_dim(site: Site, x: DTensor) -> int | None:
    if x.device_mesh != site.mesh:
        raise RuntimeError(f"{site.name} is sharded on {site.mesh}, but its input is on {x.device_mesh}")
    placement = x.placements[0]
    return placement.dim if isinstance(placement, Shard) else None


def replicated(site: Site, x: Tensor, dim: int | None, gather: Callable[..., Tensor] = all_gather) -> Tensor:
    """Returns all of `x`, as a plain tensor. A DTensor knows how it is split; a plain tensor is split along `dim`."""
    if not isinstance(x, DTensor):
        x = unmarked(x)
        return x if dim is None else gather(x, dim, sizes_along(x, wrap_dim(dim, x), site.group), site.group)
    dim = dtensor_dim(site, x)
    if dim is not None:
        return gather(x.to_local(), dim, chunk_sizes(x.shape[dim], site.group.size), site.group)
    return x.to_local() if x.placements[0].is_replicate() else x.full_tensor().clone()


def local_chunk(site: Site, x: Tensor, dim: int) -> Tensor:
    sizes, rank = chunk_sizes(x.shape[dim], site.group.size), site.group.rank
    return fan_out(x, site.group).narrow(dim, sum(sizes[:rank]), sizes[rank])


def local_features(site: Site, x: Tensor, layout: Layout) -> Tensor:
    x = fan_out(x, site.group)
    return torch.cat([x[..., start:stop] for start, stop in layout.ranges[site.group.rank]], -1)


def all_features(site: Site, x: Tensor, layout: Layout) -> Tensor:
    sizes = layout.sizes
    gathered = all_gather(x, -1, sizes, site.group)
    if layout.is_in_order:
        return gathered
    pieces = [gathered.narrow(-1, sum(sizes[:rank]) + start, count) for rank, start, count in layout.sources()]
    return torch.cat(pieces, -1)


def placed(site: Site, x: Tensor, dim: int | None, as_dtensor: bool) -> Tensor:
    """Turns a tensor that every rank holds whole into the output that was asked for."""
    if dim is None:
        return DTensor.from_local(x, site.mesh, [Replicate()], run_check=False) if as_dtensor else x
    local = local_chunk(site, x, wrap_dim(dim, x))
    return wrapped(site, local, dim, x.shape[dim]) if as_dtensor else site.as_shard(local)


def wrapped(site: Site, local: Tensor, dim: int, size: int) -> Tensor:
    """Returns a DTensor that is chunked along `dim`, where the whole has `size` entries."""
    local, dim = unmarked(local), wrap_dim(dim, local)
    shape = [size if d == dim else other for d, other in enumerate(local.shape)]
    stride = [1]
    for inner in reversed(shape[1:]):
        stride.insert(0, stride[0] * inner)
    return DTensor.from_local(
        local.contiguous(), site.mesh, [Shard(dim)], run_check=False, shape=torch.Size(shape), stride=tuple(stride)
    )


def chunked_size(site: Site, local: Tensor, dim: int) -> int:
    """Returns the whole size of a dim that is about to become a DTensor's, and raises unless it is split as chunks."""
    sizes = sizes_along(local, dim, site.group)
    if not torch.compiler.is_compiling() and sizes != chunk_sizes(sum(sizes), site.group.size):
        raise RuntimeError(f"{site.name}: ranks hold {sizes} along dim {dim}, but a DTensor needs torch.chunk's sizes")
    return sum(sizes)
