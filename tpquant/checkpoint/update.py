"""Writes new float weights into a live model."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from tpquant._support import torch_private
from tpquant.checkpoint.hf import adapter
from tpquant.checkpoint.hf.disk_names import Piece, disk_names
from tpquant.comm.agreement import failing_together
from tpquant.comm.group import exchange
from tpquant.nn import modules
from tpquant.nn.modules import Slot
from tpquant.nn.shards import groups_of, mark_of, slot_region
from tpquant.nn.weights import check_can_write, check_finite, converted_like
from tpquant.parallel.state.held_shard import HeldShard, gathered, local_part
from tpquant.sharding.layout import Range, with_local_starts
from tpquant.sharding.region import Region
from tpquant.tensor.quantized import QuantizedTensor, check_quantizable

_DDP_PREFIX = "module."


@torch.no_grad()
def update_weights_(model: nn.Module, named_tensors: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]) -> None:
    """Shards and requantizes float tensors into the memory that the model has, so nothing recompiles.

    Every rank passes the same tensors in the same order. A dict or list is checked before anything changes.
    An iterator is taken a tensor at a time, so only one has to exist, and an error leaves the earlier ones applied.

    Names are the model's, also with what DDP or `torch.compile` add, those of its checkpoint on disk, or any that peft
    gives. A tensor is whole, or sharded in any way: it is then gathered when its turn comes. One that is quantized as
    the model's is copied.
    """
    _check_arguments(model, named_tensors)
    torch_private.reshard_fsdp(model)
    update = _Update(modules.unwrapped(model))
    pairs = list(named_tensors.items()) if isinstance(named_tensors, Mapping) else named_tensors
    try:
        for batch in [pairs] if isinstance(pairs, list | tuple) else ([pair] for pair in pairs):
            for target, tensor in update.checked(batch):
                update.write(target, tensor)
        update.write_incomplete()
    finally:
        update.forget_pieces()


def _check_arguments(model: object, named_tensors: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"update_weights_ takes the model to write into, not a {type(model).__name__}. "
            "A Generator sees the new weights of the model that it was made from"
        )
    if isinstance(named_tensors, nn.Module | Tensor | str) or not isinstance(named_tensors, Iterable):
        raise TypeError(
            f"update_weights_ takes tensors by name, not a {type(named_tensors).__name__}; "
            "pass the trained model's state_dict()"
        )


def _named(pair: object) -> tuple[str, Tensor]:
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
        raise TypeError(
            f"update_weights_ takes pairs of a name and a tensor, but got a {type(pair).__name__}; "
            "pass the trained model's state_dict()"
        )
    return pair[0], pair[1]


class _Update:
    """One call of `update_weights_`. It holds each piece of a fused weight until the others have come."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._groups = model, groups_of(model)
        self._slots = {slot.fqn: slot for tied in modules.stored_slots(model) for slot in tied}
        self._peft_names = adapter.SlotsByPeftName(model, self._slots)
        # Parts of fused weights that wait for their other pieces, in the order they came.
        self._waiting: dict[tuple[str, Range | None], list[Piece]] = {}

    def checked(self, batch: Iterable[tuple[str, Tensor]]) -> list[tuple[Slot | Piece, Tensor]]:
        with failing_together(*self._groups):
            named = list(map(_named, batch))
            self._peft_names.note(modules.plain_name(name).removeprefix(_DDP_PREFIX) for name, _ in named)
            found = [(self._target_of(name, tensor), tensor) for name, tensor in named]
            for target, tensor in found:
                self._check_values(target, tensor)
            _check_ties([(target, tensor) for target, tensor in found if isinstance(target, Slot)])
        names = [target.fqn if isinstance(target, Slot) else target.name for target, _ in found]
        if any(other != names for group in self._groups for other in exchange(names, group)):
            raise ValueError("ranks passed update_weights_ different names, or the same ones in another order")
        return found

    def write(self, target: Slot | Piece, tensor: Tensor) -> None:
        if isinstance(target, Slot):
            region, shard = slot_region(target), torch_private.local_tensor(target.get())
            local = local_part(tensor if _is_split_like(tensor, target) else gathered(tensor), region, target.fqn)
            was_checked = not isinstance(tensor, DTensor)  # partial sums may overflow
            if not _is_held_already(local, target):
                shard.copy_(converted_like(local, region, shard, target.fqn, is_finite=was_checked))
            return
        names = disk_names(self._model)
        assert names is not None
        target.tensor = gathered(tensor).detach()
        self._waiting |= {use: names.pieces_of[use] for use in target.uses}
        for use in target.uses:
            if all(piece.tensor is not None for piece in names.pieces_of[use]):
                self._write_fused(*use)
        if target.tensor is not None:  # it has to wait, and the caller may use its memory again
            target.tensor = target.tensor.to("cpu", copy=True)

    def write_incomplete(self) -> None:
        for use in list(self._waiting):
            self._write_fused(*use)

    def forget_pieces(self) -> None:
        for piece in (piece for pieces in self._waiting.values() for piece in pieces):
            piece.tensor = None

    def _write_fused(self, name: str, expert: Range | None) -> None:
        names, slot = disk_names(self._model), self._slots[name]
        assert names is not None
        shard, region = torch_private.local_tensor(slot.get()), slot_region(slot)
        ranges = region.ranges
        if expert is not None:
            index = expert[0]
            places = [at + index - start for (start, stop), at in with_local_starts(ranges[0]) if start <= index < stop]
            count = len(places[:1])  # this rank may not hold the expert, and still has to take part
            shard, ranges = shard.narrow(0, sum(places[:1]), count), (((index, index + count),), *ranges[1:])
            region = Region((1, *region.shape[1:]), (((0, count),), *ranges[1:]), region.groups)
        new, pieces = names.weights[name].read(ranges).to(shard.device, shard.dtype), self._waiting.pop((name, expert))
        if any(piece.tensor is None for piece in pieces):
            new = torch.where(new.isnan(), shard.dequantize() if isinstance(shard, QuantizedTensor) else shard, new)
        shard.copy_(converted_like(new, region, shard, name))
        for piece in pieces:
            if not any(use in self._waiting for use in piece.uses):
                piece.tensor = None

    def _target_of(self, given: str, tensor: Tensor) -> Slot | Piece:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{given} must be a tensor; got {type(tensor).__name__}")
        plain = modules.plain_name(given)
        spellings = [plain, plain.removeprefix(_DDP_PREFIX), _DDP_PREFIX + plain]
        slot = next((self._slots[name] for name in spellings if name in self._slots), None)
        slot = slot or self._peft_names.get(spellings[1])
        if slot is not None and slot_region(slot).shape == tensor.shape:
            return slot
        names = disk_names(self._model)
        if names and (piece := names.piece(spellings[1])) and piece.uses:
            return piece
        if slot is None and names:
            slot = self._slots.get(names.renamed(spellings[1]) or "")
        if slot is None:
            remedy = ". It is an adapter's: add that adapter to the model, or pass the weights of merge_and_unload()"
            raise ValueError(f"the model has no parameter or buffer named {plain}{remedy * ('lora_' in plain)}")
        return slot

    def _check_values(self, target: Slot | Piece, tensor: Tensor) -> None:
        slot = target if isinstance(target, Slot) else self._slots[target.uses[0][0]]
        name, shape = (slot.fqn, slot_region(slot).shape) if isinstance(target, Slot) else (target.name, target.shape)
        if tensor.shape != shape:
            raise ValueError(f"{name} has shape {list(shape)} unsharded, but was given {list(tensor.shape)}")
        if isinstance(tensor, HeldShard) and not tensor.region.groups:
            local_part(tensor, slot_region(slot), name)  # raises unless it fits, since it cannot be gathered
        local = tensor.local if isinstance(tensor, HeldShard) else torch_private.stored_local(tensor)
        if local.is_meta:
            raise ValueError(f"{name} is on the meta device, so it has no values")
        shard = torch_private.stored_local(slot.get())
        if isinstance(local, QuantizedTensor) and isinstance(shard, QuantizedTensor) and slot is target:
            return _check_same_format(tensor, local, slot)
        if isinstance(shard, QuantizedTensor) or isinstance(target, Piece):
            check_quantizable(local, name)
            check_finite(local.to(shard.dtype), name)
        if isinstance(shard, QuantizedTensor):
            check_can_write(tensor if local is tensor and slot is target else None, shard, name)


def _check_same_format(tensor: Tensor, local: QuantizedTensor, slot: Slot) -> None:
    """Raises unless a quantized tensor, such as the base in a peft model's state dict, can be copied as it is."""
    shard: Any = torch_private.stored_local(slot.get())
    if (local.format, local.grid.home()) != (shard.format, shard.grid.home()):
        raise ValueError(f"{slot.fqn} is already quantized, as {local}, but the model has {shard}; pass floats")
    if isinstance(tensor, HeldShard) and tensor.region.ranges != slot_region(slot).ranges:
        raise ValueError(f"{slot.fqn} is quantized, and sharded in another way; pass tpquant.full_state_dict(trainer)")


def _is_held_already(local: Tensor, slot: Slot) -> bool:
    """Whether these are the values of an adapted layer's quantized weight, which a second rounding could change.

    peft stores those of an adapted head or embedding beside the adapter. All ranks agree.
    """
    shard = torch_private.stored_local(slot.get())
    if "base_layer" not in slot.fqn.split(".") or not isinstance(shard, QuantizedTensor):
        return False
    is_held = not isinstance(local, QuantizedTensor) and torch.equal(shard.to(local.dtype), local.to(shard.device))
    for group in slot_region(slot).groups:
        is_held = all(exchange(is_held, group))
    return is_held


def _check_ties(found: list[tuple[Slot, Tensor]]) -> None:
    first: dict[int, tuple[Slot, Tensor]] = {}
    for slot, tensor in found:
        other_slot, other = first.setdefault(id(slot.get()), (slot, tensor))
        are_plain = all(type(x) in (Tensor, nn.Parameter) for x in (tensor, other))
        if are_plain and slot.fqn != other_slot.fqn and not torch.equal(tensor, other.to(tensor)):
            raise ValueError(f"{other_slot.fqn} and {slot.fqn} are tied in the model, but were given different values")


def _is_split_like(tensor: Tensor, slot: Slot) -> bool:
    """Whether a tensor is sharded as the slot's is. All ranks agree, since they would have to gather together."""
    target = slot.get()
    if isinstance(tensor, HeldShard):
        fits = tensor.region.ranges == slot_region(slot).ranges
        for group in tensor.region.groups:
            fits = all(exchange(fits, group))
        return fits
    if not (isinstance(tensor, DTensor) and isinstance(target, DTensor)) or mark_of(slot):
        return False
    return (tensor.device_mesh, tensor.placements) == (target.device_mesh, target.placements)
