"""The gradient norm of a sharded model, for tpquant's `clip_grad_norm_` and for torch's."""

import functools
import math
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate
from torch.utils.hooks import unserializable_hook

from tpquant._support import patches, torch_private
from tpquant.comm.collectives import all_max, all_sum
from tpquant.comm.group import Group
from tpquant.nn import modules, replaced
from tpquant.nn.shards import mark_of
from tpquant.parallel.styles.base import LIVE_SITES, held_shards
from tpquant.sharding.layout import indices
from tpquant.sharding.region import groups_holding, region_of

# How a tensor is split, in values that can stand in a compiled graph: the groups that hold the rest of it, and if ranks
# repeat a head, its dim and the number of ranks that hold each of this rank's indices.
Split = tuple[tuple[tuple[Any, ...], ...], int, tuple[int, ...]]
# By their memory, the gradients that autograd has computed for shards that are not DTensors: the module and attribute.
_gradients: "weakref.WeakKeyDictionary[Any, tuple[weakref.ref[nn.Module], str]]" = weakref.WeakKeyDictionary()


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    """Scales all gradients so that their 2-norm is at most `max_norm`, and returns the norm that they had.

    Every rank calls it, and gets the unsharded model's norm as a plain tensor.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"clip_grad_norm_ takes the model, which knows how it is split; got {type(model).__name__}")
    slots = [slots[0] for slots in modules.slots_by_parameter(model) if slots[0].get().grad is not None]
    grads: list[Any] = [slot.get().grad for slot in slots]
    norm = _norm(grads, [_split_of(grad, slot) for grad, slot in zip(grads, slots)], 2.0)
    _scale(grads, max_norm, norm)
    return norm


def total_norm(
    original: Callable[..., Tensor],
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Runs in place of `torch.nn.utils.get_total_norm`, and calls that for the tensors that it is right for."""
    tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    if not (splits := _splits_of(*tensors)):
        return original(tensors, norm_type, error_if_nonfinite, foreach)
    norm = _norm(tensors, splits, float(norm_type))
    return original([norm], 2.0, error_if_nonfinite)


def scale_gradients(
    original: Callable[..., None],
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    total_norm: Tensor,
    foreach: bool | None = None,
) -> None:
    """Runs in place of `torch.nn.utils.clip_grads_with_norm_`."""
    parameters = _current([parameters] if isinstance(parameters, Tensor) else list(parameters))
    grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
    if isinstance(total_norm, DTensor) or not any(isinstance(grad, DTensor) for grad in grads):
        original(parameters, max_norm, total_norm, foreach)
    else:
        _scale(grads, max_norm, total_norm)


def clip_values(
    original: Callable[..., None], parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None
) -> None:
    """Runs in place of `torch.nn.utils.clip_grad_value_`, whose kernels cannot mix DTensors with other tensors."""
    parameters = _current([parameters] if isinstance(parameters, Tensor) else list(parameters))
    for kind in (True, False):
        if alike := [parameter for parameter in parameters if isinstance(parameter, DTensor) == kind]:
            original(alike, clip_value, foreach)


def _current(parameters: list[Tensor]) -> list[Tensor]:
    """Returns the parameters, unless the model has since replaced any."""
    if not torch.compiler.is_compiling() and any(replaced.current(old) is not old for old in parameters):
        raise RuntimeError(
            "these parameters were listed before the model was sharded or quantized, which replaces them; "
            "pass model.parameters() anew"
        )
    return parameters


def note_gradients_of_shards() -> None:
    """Has gradients be recognized as shards even if they never become a `.grad`, as `torch.autograd.grad`'s do not."""
    for slot in held_shards().values():
        parameter = slot.get()
        hooks = (getattr(hook, "func", None) for hook in torch_private.gradient_hooks(parameter))
        if parameter.requires_grad and parameter.is_leaf and _note_gradient not in hooks:
            hook = functools.partial(_note_gradient, weakref.ref(slot.module), slot.attribute)
            parameter.register_hook(unserializable_hook(hook))


def _note_gradient(module: "weakref.ref[nn.Module]", attribute: str, grad: Tensor | None) -> None:
    if type(grad) is Tensor and grad.layout == torch.strided and torch_private.is_plain_eager():
        _gradients[grad.untyped_storage()] = module, attribute


def _source_of(grad: Tensor) -> modules.Slot | None:
    """Returns the shard that autograd computed this gradient for, if any."""
    if type(grad) is not Tensor or grad.layout != torch.strided or grad.untyped_storage() not in _gradients:
        return None
    reference, attribute = _gradients[grad.untyped_storage()]
    module = reference()
    return None if module is None else modules.Slot(module, attribute, attribute)


@patches.constant_in_graph
def _splits_of(*tensors: Tensor) -> tuple[Split, ...]:
    """Returns how each of these parameters or gradients is split. Empty if torch knows that itself."""
    shards = held_shards().values()
    slots = {_place(x): slot for slot in shards for x in (slot.get(), slot.get().grad) if x is not None}
    found = [slots.get(_place(tensor)) or _source_of(tensor) for tensor in tensors]
    meshes = {getattr(tensor, "device_mesh", None) for tensor in tensors}
    if not any(found) and (len(meshes) < 2 or not LIVE_SITES):
        return ()
    return tuple(map(_split_of, tensors, found))


def _place(tensor: Tensor) -> Any:
    """Returns a key that is the same for a tensor and its `.detach()` or `.data`, an empty one too."""
    local = torch_private.stored_local(tensor)
    return (
        (local.untyped_storage(), local.storage_offset(), local.shape) if local.layout == torch.strided else id(local)
    )


def _split_of(tensor: Tensor, slot: modules.Slot | None) -> Split:
    mark = mark_of(slot)
    groups = tuple(map(tuple, groups_holding(tensor, mark)))
    layout, _ = mark or (None, None)
    if layout is None or not layout.overlaps:
        return groups, 0, ()
    holders = torch.cat([indices(ranges, "cpu") for ranges in layout.ranges]).bincount()
    return groups, layout.dim, tuple(holders[indices(region_of(tensor, mark).ranges[layout.dim], "cpu")].tolist())


def _norm(tensors: list[Tensor], splits: Iterable[Split], order: float) -> Tensor:
    if order <= 0:
        raise ValueError(f"the norm of a sharded model's gradients needs a positive norm_type; got {order}")
    parts: dict[Any, list[Tensor]] = {}
    for tensor, (groups, dim, holders) in zip(tensors, splits):
        parts.setdefault(groups, []).append(_power(torch_private.local_tensor(_finished(tensor)), order, dim, holders))
    is_max, total = math.isinf(order), torch.zeros(())
    for groups, powers in parts.items():
        subtotal = torch.stack(powers).max() if is_max else torch.stack(powers).sum()
        for group in groups:
            subtotal = (all_max if is_max else all_sum)(subtotal, Group(*group))
        total = torch.maximum(total, subtotal) if is_max else total + subtotal
    return total if is_max else total ** (1 / order)


def _finished(grad: Tensor) -> Tensor:
    """Reduces a gradient that torch's styles have left as partial sums."""
    if not isinstance(grad, DTensor) or not any(placement.is_partial() for placement in grad.placements):
        return grad
    return grad.redistribute(placements=[Replicate() if p.is_partial() else p for p in grad.placements])


def _power(local: Tensor, order: float, dim: int, holders: tuple[int, ...]) -> Tensor:
    """Returns the sum of the magnitudes to this power, or for infinity the largest."""
    wide = torch.promote_types(local.dtype, torch.float32)
    if not local.numel():
        return local.new_zeros((), dtype=wide)
    if math.isinf(order):
        return local.abs().max().to(wide)
    if not holders:
        return torch.linalg.vector_norm(local, order, dtype=wide) ** order
    holder_counts = torch.tensor(holders, device=local.device)  # a head that several ranks repeat counts once
    return (local.to(wide).abs().pow(order).movedim(dim, -1) / holder_counts).sum()


def _scale(grads: list[Tensor], max_norm: float, norm: Tensor) -> None:
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)  # as torch.nn.utils has it
    for grad in grads:
        local = grad.to_local() if isinstance(grad, DTensor) else grad
        local.mul_(factor.to(local.device))
