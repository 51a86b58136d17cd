"""Writes new float weights into a live model."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from tpquant import _torch, modules
from tpquant.comm.agreement import failing_together
from tpquant.comm.group import Group, exchange
from tpquant.layout import groups_of, slot_region
from tpquant.modules import Slot
from tpquant.parallel.held_shard import local_part
from tpquant.quantize import check_finite, converted_like
from tpquant.tensor.quantized import QuantizedTensor, check_quantizable


@torch.no_grad()
def update_weights_(model: nn.Module, named_tensors: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]) -> None:
    """Shards and requantizes whole float tensors into the memory that the model has, so nothing recompiles.

    Every rank passes the same tensors in the same order. A dict or list is checked before anything changes.
    An iterator is taken a tensor at a time, so only one has to exist, and an error leaves the earlier ones applied.
    """
    _torch.reshard_fsdp(model)
    holders = modules.stored_slots(model)
    slots, groups = {slot.fqn: slot for tied in holders for slot in tied}, groups_of(model)
    pairs = list(named_tensors.items()) if isinstance(named_tensors, Mapping) else named_tensors
    for batch in [pairs] if isinstance(pairs, list | tuple) else ([pair] for pair in pairs):
        batch = [(modules.plain_name(name), tensor) for name, tensor in batch]
        _check(batch, slots, groups)
        for name, tensor in batch:
            target, region = _torch.local_tensor(slots[name].get()), slot_region(slots[name])
            target.copy_(converted_like(local_part(tensor, region, name), region, target, name))


def _check(batch: Iterable[tuple[str, Tensor]], slots: dict[str, Slot], groups: list[Group]) -> None:
    with failing_together(*groups):
        for name, tensor in batch:
            if name not in slots:
                raise ValueError(f"the model has no parameter or buffer named {name}")
            target, local = _torch.local_tensor(slots[name].get()), local_part(tensor, slot_region(slots[name]), name)
            if isinstance(target, QuantizedTensor):
                check_quantizable(local, name)
                check_finite(local.to(target.dtype), name)
    names = [name for name, _ in batch]
    if any(other != names for group in groups for other in exchange(names, group)):
        raise ValueError("ranks passed update_weights_ different names, or the same ones in another order")
