"""The gradient norm of a sharded model."""

from collections import defaultdict

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate

from tpquant._support import modules, torch_private
from tpquant.comm.collectives import all_sum
from tpquant.comm.group import Group
from tpquant.sharding.layout import indices
from tpquant.sharding.marks import mark_of
from tpquant.sharding.region import groups_holding, region_of


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    """Scales all gradients so that their 2-norm is at most `max_norm`, and returns the norm that they had.

    Every rank calls it, and gets the unsharded model's norm as a plain tensor.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"clip_grad_norm_ takes the model, which knows how it is split; got {type(model).__name__}")
    grads, squares = [], defaultdict[tuple[Group, ...], list[Tensor]](list)
    for slot, *_ in modules.slots_by_parameter(model):
        if (grad := slot.get().grad) is not None:
            grads.append(torch_private.local_tensor(grad))
            squares[groups_holding(grad, slot)].append(_sum_of_squares(_finished(grad), slot))
    total = torch.zeros(())
    for groups, parts in squares.items():
        subtotal = torch.stack(parts).sum()
        for group in groups:
            subtotal = all_sum(subtotal, group)
        total = total + subtotal
    norm = total.sqrt()
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)  # as torch.nn.utils has it
    for grad in grads:
        grad.mul_(factor)
    return norm


def _finished(grad: Tensor) -> Tensor:
    """Stock styles leave some gradients as partial sums."""
    if not isinstance(grad, DTensor) or not any(placement.is_partial() for placement in grad.placements):
        return grad
    return grad.redistribute(placements=[Replicate() if p.is_partial() else p for p in grad.placements])


def _sum_of_squares(grad: Tensor, slot: modules.Slot) -> Tensor:
    local = torch_private.local_tensor(grad)
    layout, _ = mark_of(slot) or (None, None)
    if layout is None or not layout.overlaps:
        return torch.linalg.vector_norm(local, dtype=torch.promote_types(local.dtype, torch.float32)).square()
    # A head that several ranks repeat counts once.
    dim = layout.dim
    holders = torch.cat([indices(own, local.device) for own in layout.ranges]).bincount()
    own_holders = holders[indices(region_of(grad, slot).ranges[dim], local.device)]
    return (local.float().square().movedim(dim, -1) / own_holders).sum()
