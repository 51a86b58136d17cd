"""How a shard that is no DTensor appears in a state dict, so that no checkpoint takes it for the whole."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from tpquant._support import patches, torch_private
from tpquant.comm.collectives import all_max
from tpquant.sharding.layout import Ranges, merged
from tpquant.sharding.region import Region, region_of
from tpquant.tensor.wrapper_subclass import WrapperSubclass

aten = torch.ops.aten


class HeldShard(WrapperSubclass):
    """Has the whole tensor's shape, and speaks `torch.distributed.checkpoint`'s protocol for its boxes.

    Attributes:
        local: What this rank holds. It shares memory with the parameter.
    """

    local: Tensor
    region: Region
    remedy = "this state dict entry holds one rank's shard; use tpquant.save or tpquant.full_state_dict"

    def __new__(cls, local: Tensor, region: Region) -> Any:
        stride = torch.empty(region.shape, device="meta").stride()
        return torch_private.make_wrapper(cls, local, local.dtype, region.shape, stride)

    def __init__(self, local: Tensor, region: Region) -> None:
        self.local, self.region = local, region

    def __repr__(self) -> str:  # type: ignore[override]
        return f"HeldShard(shape={list(self.shape)}, ranges={self.region.ranges}, local={self.local})"

    def parts(self) -> list[Tensor]:
        return [self.local]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return restore, (self.local, self.region.shape, self.region.ranges)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    __torch_function__ = torch_private.no_torch_function  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        shard, kwargs = args[0], kwargs or {}
        if func in (aten.detach.default, aten.clone.default, aten._to_copy.default, aten.empty_like.default):
            return HeldShard(func(shard.local, **kwargs), shard.region)
        if func is aten.is_pinned.default:
            return shard.local.is_pinned()
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        raise NotImplementedError(
            f"{func} needs the whole tensor, but this state dict entry holds one rank's shard. "
            "Use its .local, or tpquant.full_state_dict(model)."
        )

    def _boxes(self, local: Tensor) -> dict[torch.Size, Tensor]:
        boxes = self.region.boxes(local)
        return {torch.Size(start for start, _ in box): view for box, view in boxes if view.numel()}

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        return [ChunkStorageMetadata(offsets, view.shape) for offsets, view in self._boxes(self.local).items()]

    def __create_write_items__(self, fqn: str, owner: Any) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        properties = TensorProperties(self.dtype)
        return [
            WriteItem(
                MetadataIndex(fqn, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        local = self.local
        return self._boxes(local.__get_tensor_shard__(index) if hasattr(local, "__get_tensor_shard__") else local)[
            index.offset
        ]


def is_shard(value: Any) -> bool:
    """Whether a state dict's entry may hold less than the whole tensor on some rank."""
    if isinstance(value, DTensor):
        return not all(placement.is_replicate() for placement in value.placements)
    return isinstance(value, HeldShard)


def as_held(shard: Tensor) -> HeldShard:
    return shard if isinstance(shard, HeldShard) else HeldShard(torch_private.local_tensor(shard), region_of(shard))


def is_same_part(ranges: tuple[Ranges, ...], others: tuple[Ranges, ...]) -> bool:
    return [*map(merged, ranges)] == [*map(merged, others)]


def local_part(value: Tensor, region: Region, name: str) -> Tensor:
    if value.shape != region.shape:
        raise ValueError(f"{name} has shape {list(region.shape)} unsharded, but was given {list(value.shape)}")
    if not is_shard(value):
        return region.take(torch_private.local_tensor(value).detach())
    given = as_held(value)
    if not is_same_part(given.region.ranges, region.ranges):
        raise ValueError(
            f"{name} was sharded differently: this rank needs {region.ranges} but was given {given.region.ranges}. "
            "Load whole tensors, or reshard with torch.distributed.checkpoint"
        )
    return given.local


def gathered(tensor: Tensor) -> Tensor:
    """Returns the whole of a state dict's entry. If that is a shard, every rank that holds one calls this."""
    if isinstance(tensor, DTensor):
        return torch.cat([tensor.full_tensor().unsqueeze(0)])[0]  # a finished copy
    if not isinstance(tensor, HeldShard):
        return tensor
    # Ranks that repeat a part hold the same values for it.
    whole = tensor.local.new_full(tensor.shape, -torch.inf)
    for box, piece in tensor.region.boxes(tensor.local):
        whole[tuple(slice(*edges) for edges in box)] = piece
    for group in tensor.region.groups:
        whole = all_max(whole, group)
    return whole


def restore(local: Tensor, shape: tuple[int, ...], ranges: Any) -> HeldShard:
    """Unpickles a HeldShard."""
    return HeldShard(local, Region(shape, ranges, ()))


patches.allow_in_safe_pickles(restore)
