"""What DTensor and FSDP send through torch.distributed. Codes travel as bytes, and stay codes.

Shards of one tensor can start at different offsets into a block, so each grid travels with its scales.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from tpquant._support import torch_private
from tpquant.comm.group import exchange
from tpquant.formats.grid import Grid
from tpquant.tensor import ops_copy, regrid
from tpquant.tensor.quantized import QuantizedTensor, as_bytes, implements, unsupported

functional = torch_private.functional_collectives


class Scales(NamedTuple):
    """Everything but the codes."""

    raw: Tensor
    grid: Grid
    shape: tuple[int, ...]

    @staticmethod
    def of(x: QuantizedTensor) -> "Scales":
        return Scales(as_bytes(x.scale).to("cpu", copy=True), x.grid.copied(), tuple(x.shape))


def gathered(like: QuantizedTensor, codes: Tensor, shards: Sequence[Scales], dim: int) -> QuantizedTensor:
    raw, grids, shapes = zip(*shards)
    scale, grid = regrid.join_scales(raw, grids, shapes, dim)
    return like.rebuilt(codes.view(like.qdata.dtype), scale.to(codes.device).view(like.scale.dtype), grid)


@implements(functional.all_gather_into_tensor.default)
def all_gather(x: QuantizedTensor, size: int, group: Any) -> Tensor:
    def gather(part: Tensor) -> Tensor:
        return functional.wait_tensor(functional.all_gather_into_tensor(as_bytes(part).contiguous(), size, group))

    if torch_private.has_values(x.scale):
        shards = exchange(Scales.of(x), torch_private.process_group(group) if isinstance(group, str) else group)
    elif x.is_meta or all(axis.block == axis.home <= 1 for axis in x.grid.axes):
        shards = [Scales(raw, x.grid, tuple(x.shape)) for raw in gather(x.scale).chunk(size)]
    else:
        raise unsupported("gathering block scales inside torch.compile, where ranks cannot compare grids")
    stacked = gathered(x, gather(x.qdata), shards, 0)
    if len(x) == 1:  # DTensor joins single rows with a view, so each must be made of whole blocks
        stacked = regrid.with_whole_blocks(stacked)
    # Shards of another dim are only stacked for now. That dim stays refined, which tells `cat` to reunite it.
    return regrid.as_whole(stacked, except_dims=range(1, x.ndim))


@implements(functional.wait_tensor.default, "_c10d_functional._wrap_tensor_autograd.default")
def already_waited(x: QuantizedTensor) -> Tensor:
    return x.rebuilt(x.qdata, x.scale, x.grid)


@implements("_dtensor.shard_dim_alltoall.default")
def move_shard_dim(x: QuantizedTensor, gather_dim: int, shard_dim: int, name: Any) -> Tensor:
    group = torch_private.process_group(name) if isinstance(name, str) else name
    whole = ops_copy.cat(all_gather(x, group.size(), name).chunk(group.size()), gather_dim)
    return whole.chunk(group.size(), shard_dim)[group.rank()].clone(memory_format=torch.contiguous_format)


@implements(torch.ops.c10d.broadcast_.default)
def broadcast(tensors: list[QuantizedTensor], boxed: Any, root: int, *options: Any) -> Any:
    (x,), group = tensors, torch_private.unbox_process_group(boxed)
    scales: list[Any] = [Scales.of(x) if group.rank() == root else None]
    dist.broadcast_object_list(scales, group=group, group_src=root)
    codes = as_bytes(x.qdata).contiguous()
    dist.broadcast(codes, group=group, group_src=root)
    _receive(x, codes, scales[0])
    return tensors, torch_private.finished_work()


@implements(torch.ops.c10d.scatter_.default)
def scatter(outputs: list[QuantizedTensor], inputs: list[list[Any]], boxed: Any, root: int, *options: Any) -> Any:
    (x,), group = outputs, torch_private.unbox_process_group(boxed)
    shards = inputs[0] if group.rank() == root else None
    scales: list[Any] = [None]
    dist.scatter_object_list(scales, shards and [Scales.of(s) for s in shards], group=group, group_src=root)
    codes = torch.empty(x.shape, dtype=torch.uint8, device=x.device)
    dist.scatter(codes, shards and [as_bytes(s.qdata).contiguous() for s in shards], group=group, group_src=root)
    _receive(x, codes, scales[0])
    return outputs, torch_private.finished_work()


def _receive(x: QuantizedTensor, codes: Tensor, scales: Scales) -> None:
    scale = scales.raw.to(x.device).view(x.scale.dtype)
    received = x.rebuilt(codes.view(x.qdata.dtype), scale, scales.grid)
    if x.grid.blocking == scales.grid.blocking:
        ops_copy.copy_(x, received)
        scale, received.grid = x.scale, scales.grid._replace(hold=max(x.grid.hold, scales.grid.hold))
    else:
        # The buffer was allocated in the image of another shard.
        as_bytes(x.qdata).copy_(codes)
    QuantizedTensor.__init__(x, x.qdata, scale, received.grid, x.format, x.dtype)


def fsdp_pre_all_gather(
    self: QuantizedTensor, mesh: DeviceMesh, shape: Sequence[int], stride: Any, module: Any, policy: Any
) -> tuple[tuple[Tensor], Any]:
    """FSDP gathers only tensors that have the padded shard's shape, so the scales go separately."""
    shards = exchange(Scales.of(self), mesh.get_group(mesh.ndim - 1))
    dim = next((d for shard in shards for d, size in enumerate(shape) if shard.shape[d] != size), 0)
    codes = as_bytes(self.qdata)
    if missing := shards[0].shape[0] - len(codes):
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
    whole = regrid.coarsened(gathered(self, codes, shards, dim))
    if out is None:
        return QuantizedTensor(whole.qdata, whole.scale, whole.grid, whole.format, dtype), ()
    held: Any = torch_private.local_tensor(out)  # its codes are FSDP's own buffer, which is already filled
    QuantizedTensor.__init__(held, held.qdata, whole.scale, whole.grid, whole.format, dtype)
    return None


QuantizedTensor.fsdp_pre_all_gather = fsdp_pre_all_gather  # type: ignore[attr-defined]
QuantizedTensor.fsdp_post_all_gather = fsdp_post_all_gather  # type: ignore[attr-defined]
