"""Marks a plain parameter as a shard, where no DTensor could describe it or none is wanted."""

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tpquant.nn.modules import Slot
from tpquant.sharding.layout import Layout

_MARKS = "_tpquant_held"  # pickled models have this name


def mark_shard(slot: Slot, layout: Layout, mesh: DeviceMesh) -> None:
    slot.module.__dict__.setdefault(_MARKS, {})[slot.attribute] = layout, mesh


def mark_of(slot: Slot) -> tuple[Layout, DeviceMesh] | None:
    return slot.module.__dict__.get(_MARKS, {}).get(slot.attribute)


def marked_slots(module: nn.Module) -> list[Slot]:
    """Among the module's own parameters."""
    return [Slot(module, attribute, attribute) for attribute in module.__dict__.get(_MARKS, {})]
