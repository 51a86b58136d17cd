"""State dicts of sharded models."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from tpquant._support import torch_private
from tpquant.nn import modules
from tpquant.nn.shards import groups_of, mark_of, marked_slots
from tpquant.nn.weights import converted_like
from tpquant.parallel.state.held_shard import HeldShard, local_part
from tpquant.parallel.state.reshard import Entry, resharded
from tpquant.sharding.region import as_dtensor, region_of, with_local
from tpquant.tensor.regrid import as_whole


@torch.no_grad()
def full_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """Returns the state dict that the unsharded model would have, still quantized. Every rank calls it and gets it."""
    state = model.state_dict()
    keys = {modules.plain_name(key): key for key in state}
    for slots in modules.slots_by_parameter(model):
        if names := [keys[name] for slot in slots if (name := modules.plain_name(slot.fqn)) in keys]:
            state.update(dict.fromkeys(names, gather_slot(slots[0])))
    return {name: value.full_tensor() if isinstance(value, DTensor) else value for name, value in state.items()}


def gather_slot(slot: modules.Slot) -> Tensor:
    return gather(slot.get().detach(), slot)


def gather(tensor: Tensor, slot: modules.Slot) -> Tensor:
    """Returns the whole of the parameter in `slot`, or of a tensor that is split like it, on every rank."""
    if isinstance(tensor, DTensor):
        tensor = as_whole(torch.cat([tensor.full_tensor()]))  # a finished copy, with no padding behind it
    if (mark := mark_of(slot)) is None:
        return tensor
    layout, mesh = mark
    dim, widest = layout.dim, max(layout.sizes)
    padded = F.pad(tensor, (0, 0) * (tensor.ndim - 1 - dim) + (0, widest - tensor.shape[dim])).contiguous()
    shape = [widest * mesh.size() if d == dim else size for d, size in enumerate(tensor.shape)]
    shards = as_dtensor(padded, mesh, [Shard(dim)], shape).full_tensor()
    pieces = [shards.narrow(dim, rank * widest + start, count) for rank, start, count in layout.sources()]
    return as_whole(torch.cat(pieces, dim))


def install_hooks(module: nn.Module) -> None:
    module.register_state_dict_post_hook(mark_shards)
    module.register_load_state_dict_pre_hook(localize)


def install_model_hook(model: nn.Module) -> None:
    if reshard not in torch_private.load_state_dict_pre_hooks(model):
        model.register_load_state_dict_pre_hook(reshard)


def mark_shards(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    for slot in marked_slots(module):
        value = state[prefix + slot.attribute].detach()
        state[prefix + slot.attribute] = HeldShard(torch_private.local_tensor(value), region_of(value, mark_of(slot)))


@torch.no_grad()
def reshard(module: nn.Module, state: dict[str, Any], prefix: str, *unused: Any) -> None:
    """Cuts shards that were saved in another layout as the module's parameters are cut, before any is loaded."""
    given = {key: value for key, value in state.items() if isinstance(value, HeldShard | DTensor)}
    if not given:
        return
    torch_private.reshard_fsdp(module)
    names = (name for name, _ in module.named_parameters(remove_duplicate=False))
    by_name = {modules.plain_name(prefix + name): modules.slot_named(module, name) for name in names}
    slots = {key: by_name[name] for key in given if (name := modules.plain_name(key)) in by_name}
    entries = {key: Entry(given[key], slot.get(), mark_of(slot)) for key, slot in slots.items()}
    state.update(resharded(entries, groups_of(module)))
    for key, (_, parameter, mark) in entries.items():
        if not (mark or isinstance(parameter, DTensor)):  # `localize` does not run for a module with no style
            state[key] = local_part(state[key], region_of(parameter), key)


@torch.no_grad()
def localize(module: nn.Module, state: dict[str, Any], prefix: str, *unused: Any) -> None:
    """Lets a sharded module load whole tensors or its own shards, float or quantized."""
    for attribute, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        name = prefix + attribute
        slot = modules.Slot(module, attribute, name)
        if isinstance(state.get(name), Tensor) and (mark_of(slot) or isinstance(parameter, DTensor)):
            region = region_of(parameter, mark_of(slot))
            local = local_part(state[name], region, name)
            state[name] = with_local(
                parameter, converted_like(local, region, torch_private.local_tensor(parameter), name)
            )
