"""What DTensor and FSDP send through torch.distributed. Codes travel as bytes, and stay codes.

Shards of one tensor can start at different offsets into a block, so each grid travels with its scales.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from tpquant._support import torch_private
from tpquant.comm.group import exchange
from tpquant.formats.grid import narrowest
from tpquant.tensor import ops_copy, regrid, reordering
from tpquant.tensor.quantized import QuantizedTensor, from_parts, implements, unsupported
from tpquant.tensor.scales import Scales

functional = torch_private.functional_collectives

Description = tuple[Scales, tuple[int, ...]]  # all of a shard but its codes: its scales, and its shape


def _described(x: QuantizedTensor) -> Description:
    return x.scales.copied(lambda blocks: blocks.to("cpu", copy=True)), tuple(x.shape)


def _gathered(like: QuantizedTensor, unpacked: Tensor, shards: Sequence[Description], dim: int) -> QuantizedTensor:
    pieces, shapes = zip(*shards)
    scales = regrid.join_scales(pieces, shapes, dim).copied(lambda blocks: blocks.to(unpacked.device))
    return from_parts(like.codes.repacked(unpacked), scales, like.format, like.dtype)


@implements(functional.all_gather_into_tensor.default)
def all_gather(x: QuantizedTensor, size: int, group: Any) -> Tensor:
    def gather(part: Tensor) -> Tensor:
        return functional.wait_tensor(functional.all_gather_into_tensor(part.contiguous(), size, group))

    if regrid.has_values(x):
        shards = exchange(_described(x), torch_private.process_group(group) if isinstance(group, str) else group)
    elif x.is_meta or all(axis.block == axis.home <= 1 for axis in x.grid.axes):
        everyones, rows = x.scales.copied(gather), x.scales.shape[0]
        scales_by_rank = [
            everyones.viewed(operator.itemgetter(slice(r * rows, (r + 1) * rows)), x.grid) for r in range(size)
        ]
        shards = [(scales, tuple(x.shape)) for scales in scales_by_rank]
    else:
        raise unsupported("gathering block scales inside torch.compile, where ranks cannot compare grids")
    stacked = _gathered(x, gather(x.codes.unpacked()), shards, 0)
    if len(x) == 1:  # DTensor joins single rows with a view, so each must be made of whole blocks
        refined = [dim for dim, axis in enumerate(stacked.grid.axes) if axis.block != axis.home]
        stacked = regrid.with_whole_blocks(stacked, refined)
    # Shards of another dim are only stacked for now. That dim stays refined, which tells `cat` to reunite it.
    return regrid.as_whole(stacked, except_dims=range(1, x.ndim))


@implements(functional.wait_tensor.default, "_c10d_functional._wrap_tensor_autograd.default", reordered=True)
def already_waited(x: QuantizedTensor) -> Tensor:
    return x.rebuilt(x.codes, x.scales)


@implements("_dtensor.shard_dim_alltoall.default")
def move_shard_dim(x: QuantizedTensor, gather_dim: int, shard_dim: int, name: Any) -> Tensor:
    group = torch_private.process_group(name) if isinstance(name, str) else name
    whole = ops_copy.cat(all_gather(x, group.size(), name).chunk(group.size()), gather_dim)
    return whole.chunk(group.size(), shard_dim)[group.rank()].clone(memory_format=torch.contiguous_format)


@implements(torch.ops.c10d.broadcast_.default, reordered=True)
def broadcast(tensors: list[QuantizedTensor], boxed: Any, root: int, *options: Any) -> Any:
    (x,), group = tensors, torch_private.unbox_process_group(boxed)
    in_order = x.in_order()
    described: list[Any] = [_described(in_order) if group.rank() == root else None]
    dist.broadcast_object_list(described, group=group, group_src=root)
    codes = in_order.codes.unpacked().contiguous()
    dist.broadcast(codes, group=group, group_src=root)
    _receive(x, codes, described[0])
    return tensors, torch_private.finished_work()


@implements(torch.ops.c10d.scatter_.default, reordered=True)
def scatter(outputs: list[QuantizedTensor], inputs: list[list[Any]], boxed: Any, root: int, *options: Any) -> Any:
    (x,), group = outputs, torch_private.unbox_process_group(boxed)
    shards = [shard.in_order() for shard in inputs[0]] if group.rank() == root else None
    described: list[Any] = [None]
    dist.scatter_object_list(described, shards and [_described(s) for s in shards], group=group, group_src=root)
    codes = torch.empty(x.shape, dtype=torch.uint8, device=x.device)
    dist.scatter(codes, shards and [s.codes.unpacked().contiguous() for s in shards], group=group, group_src=root)
    _receive(x, codes, described[0])
    return outputs, torch_private.finished_work()


def _receive(x: QuantizedTensor, unpacked: Tensor, description: Description) -> None:
    sent, _ = description
    codes, scales = x.codes.repacked(unpacked), sent.copied(lambda blocks: blocks.to(x.device))
    if x.places is not None:
        ops_copy.copy_(x, from_parts(codes, scales, x.format, x.dtype))
    elif x.grid.blocking == scales.grid.blocking:
        ops_copy.copy_(x, x.rebuilt(codes, scales))
        x.adopt(x.scales.on(scales.grid._replace(hold=narrowest(x.grid.hold, scales.grid.hold))))
    else:  # the buffer was allocated in the image of another shard
        x.codes.write(codes)
        x.adopt(scales)


def fsdp_pre_all_gather(
    self: QuantizedTensor, mesh: DeviceMesh, shape: Sequence[int], stride: Any, module: Any, policy: Any
) -> tuple[tuple[Tensor], Any]:
    """Gives FSDP the codes to gather. It takes only the padded shard's shape, so the scales go separately."""
    self = reordering.for_any_groups(self)
    shards = exchange(_described(self), mesh.get_group(mesh.ndim - 1))
    shapes = [shard_shape for _, shard_shape in shards]
    dim = next((d for shard in shapes for d, size in enumerate(shape) if shard[d] != size), 0)
    codes = self.codes.unpacked()
    if missing := shapes[0][0] - len(self):
        codes = torch.cat([codes, codes.new_zeros(missing, *codes.shape[1:])])
    return (codes,), (shards, dim, shape)


def fsdp_post_all_gather(
    self: QuantizedTensor,
    outputs: tuple[Tensor],
    metadata: Any,
    dtype: torch.dtype,
    *,
    out: Tensor | None = None,
) -> Any:
    shards, dim, shape = metadata
    codes = outputs[0].view(-1)[: torch.Size(shape).numel()].view(shape)
    whole = regrid.coarsened(_gathered(self, codes, shards, dim))
    repacked = () if whole.packing is None else (whole.qdata,)  # else the codes are FSDP's own buffer
    if out is None:
        return from_parts(whole.codes, whole.scales, whole.format, dtype), repacked
    held: Any = torch_private.local_tensor(out)
    if repacked:
        held.qdata.data.copy_(whole.qdata)  # autograd has saved these bytes, and they are what they were
    held.adopt(whole.scales)
    return None


QuantizedTensor.fsdp_pre_all_gather = fsdp_pre_all_gather  # type: ignore[attr-defined]
QuantizedTensor.fsdp_post_all_gather = fsdp_post_all_gather  # type: ignore[attr-defined]
