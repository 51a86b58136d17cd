"""Says how a module's parameters are sharded: as DTensors, or as plain tensors that are marked in its state.

A parameter is marked where no DTensor could describe its shard, or none is wanted.
"""

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tpquant.comm.group import Group
from tpquant.nn.modules import Slot, slots_by_parameter
from tpquant.nn.state import state_of, update_state
from tpquant.sharding.layout import Layout
from tpquant.sharding.region import Mark, Region, groups_holding, region_of


def mark_shard(slot: Slot, layout: Layout, mesh: DeviceMesh) -> None:
    update_state(slot.module, shards={**state_of(slot.module).shards, slot.attribute: (layout, mesh)})


def mark_of(slot: Slot | None) -> Mark | None:
    return None if slot is None else state_of(slot.module).shards.get(slot.attribute)


def marked_slots(module: nn.Module) -> list[Slot]:
    """Returns the marked parameters of this module, without those of its children."""
    return [Slot(module, attribute, attribute) for attribute in state_of(module).shards]


def slot_region(slot: Slot) -> Region:
    """Returns the part of a parameter that this rank holds."""
    return region_of(slot.get(), mark_of(slot))


def slot_groups(slot: Slot) -> tuple[Group, ...]:
    """Returns the groups of ranks that a parameter is split over."""
    return groups_holding(slot.get(), mark_of(slot))


def groups_of(model: nn.Module) -> list[Group]:
    """Returns the groups of ranks that any of a model's parameters is split over."""
    return list(dict.fromkeys(group for slots in slots_by_parameter(model) for group in slot_groups(slots[0])))
