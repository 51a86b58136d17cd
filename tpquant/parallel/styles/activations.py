"""Moves activations between placements. Styles compute on plain tensors; DTensors stop at their edge."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from tpquant.comm.collectives import all_gather, chunk_sizes, fan_out, sizes_along
from tpquant.parallel.styles.base import Share, Site

Placements = Placement | Sequence[Placement] | None


def single(placements: Placements) -> Placement | None:
    """Accepts a placement, or a sequence of one as torch's styles do."""
    if isinstance(placements, Sequence) and len(placements) == 1:
        (placements,) = placements
    if placements is not None and type(placements) not in (Shard, Replicate):
        raise ValueError(f"a layout must be one Shard or Replicate; got {placements!r}")
    return placements  # type: ignore[return-value]


def shard_dim(placement: Placement | None, ndim: int) -> int | None:
    if not isinstance(placement, Shard):
        return None
    if not -ndim <= placement.dim < ndim:
        raise RuntimeError(f"Shard({placement.dim}) is out of range for an activation with {ndim} dims")
    return placement.dim % ndim


def placement_of(site: Site, x: DTensor) -> Placement:
    if x.device_mesh != site.mesh:
        raise RuntimeError(f"{site.name} is sharded on {site.mesh}, but its input is on {x.device_mesh}")
    return x.placements[0]


def replicated(site: Site, x: Tensor, declared: Placement | None) -> Tensor:
    """All of `x`, as a plain tensor. A DTensor knows its placement; a plain tensor has the `declared` one."""
    if not isinstance(x, DTensor):
        dim = None if declared is None else shard_dim(declared, x.ndim)
        return x if dim is None else all_gather(x, dim, sizes_along(x, dim, site.group), site.group)
    placement = placement_of(site, x)
    if isinstance(placement, Shard):
        sizes = chunk_sizes(x.shape[placement.dim], site.group.size)
        return all_gather(x.to_local(), placement.dim, sizes, site.group)
    return x.to_local() if isinstance(placement, Replicate) else x.full_tensor().clone()


def own_chunk(site: Site, x: Tensor, dim: int) -> Tensor:
    sizes, rank = chunk_sizes(x.shape[dim], site.group.size), site.group.rank
    return fan_out(x, site.group).narrow(dim, sum(sizes[:rank]), sizes[rank])


def own_features(site: Site, x: Tensor, share: Share) -> Tensor:
    x = fan_out(x, site.group)
    return torch.cat([x[..., start:stop] for start, stop in share.ranges], -1)


def all_features(site: Site, x: Tensor, share: Share) -> Tensor:
    gathered = all_gather(x, -1, share.sizes, site.group)
    if share.is_in_order:
        return gathered
    return torch.cat([gathered.narrow(-1, start, count) for start, count in share.pieces], -1)


def placed(site: Site, x: Tensor, placement: Placement | None, as_dtensor: bool) -> Tensor:
    """From a tensor that every rank holds whole to the output that was asked for."""
    dim = None if placement is None else shard_dim(placement, x.ndim)
    local = x if dim is None else own_chunk(site, x, dim)
    return wrapped(site, local, dim, 0 if dim is None else x.shape[dim]) if as_dtensor else local


def wrapped(site: Site, local: Tensor, dim: int | None, size: int) -> Tensor:
    """A DTensor: replicated, or chunked along `dim`, where the whole has `size` entries."""
    if dim is None:
        return DTensor.from_local(local, site.mesh, [Replicate()], run_check=False)
    shape = [size if d == dim else other for d, other in enumerate(local.shape)]
    stride = [1]
    for inner in reversed(shape[1:]):
        stride.insert(0, stride[0] * inner)
    return DTensor.from_local(
        local.contiguous(),
        site.mesh,
        [Shard(dim)],
        run_check=False,
        shape=torch.Size(shape),
        stride=tuple(stride),
    )


def chunked_size(site: Site, local: Tensor, dim: int) -> int:
    """The whole size of a dim that is about to become a DTensor's, which can only be split as chunks."""
    sizes = sizes_along(local, dim, site.group)
    if not torch.compiler.is_compiling() and sizes != chunk_sizes(sum(sizes), site.group.size):
        raise RuntimeError(
            f"{site.name}: ranks hold {sizes} along dim {dim}, but a DTensor needs torch.chunk's sizes"
        )
    return sum(sizes)
