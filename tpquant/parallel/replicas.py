"""Says so when what should be the same on every rank is not. Each of these can be harmless, so none raises."""

import warnings
from collections.abc import Collection

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from tpquant._support import modules
from tpquant.comm.agreement import post_and_collect
from tpquant.comm.group import Group, exchange
from tpquant.sharding.marks import mark_of
from tpquant.tensor import QuantizedTensor

# Two, since a new adapter passes no gradient on in the first.
COMPARED_BACKWARD_PASSES = 2
_WAIT_SECONDS = 10
_SAMPLED_ELEMENTS = 64  # along each dim


def warn_of_different_weights(model: nn.Module, group: Group, skipped: Collection[str]) -> None:
    own = {
        name: _sample(parameter).double().sum().item()
        for name, parameter in model.named_parameters()
        if name not in skipped and _is_comparable(parameter) and not modules.is_adapter_part(name)
    }
    everyones = exchange({name: repr(value) for name, value in own.items()}, group)  # as text, NaN equals NaN
    if different := [name for name in own if len({values[name] for values in everyones if name in values}) > 1]:
        warnings.warn(
            f"the ranks hold different values for {_listed(different)}. Unless weights are loaded next, give every "
            "rank the same seed before building the model",
            stacklevel=3,
        )


def warn_of_different_gradients(model: nn.Module, group: Group) -> None:
    """A parameter that every rank holds whole needs its whole gradient on each, or the copies drift apart."""
    whole = [slots[0] for slots in modules.slots_by_parameter(model) if mark_of(slots[0]) is None]
    grads = {slot.fqn: slot.get().grad for slot in whole}
    own = {name: _summary(grad) for name, grad in grads.items() if grad is not None and _is_comparable(grad)}
    everyones = post_and_collect(group, "tpquant/gradients", own, _WAIT_SECONDS)
    different = [name for name in own if any(_differ(own[name], theirs.get(name, own[name])) for theirs in everyones)]
    if different:
        warnings.warn(
            f"the ranks have different gradients for {_listed(different)}, which each of them holds whole. A module "
            "that sees only this rank's tokens needs the style sequence_parallel, and one that sees only its "
            "features replicated_with_grad_allreduce. Also check that all ranks have the same inputs and seed",
            stacklevel=1,
        )


def _is_comparable(tensor: Tensor) -> bool:
    is_ours = type(tensor) in (Tensor, nn.Parameter, QuantizedTensor)
    return is_ours and not isinstance(tensor, DTensor) and not tensor.is_meta and tensor.layout == torch.strided


def _sample(weight: Tensor) -> Tensor:
    corner = weight.detach()[(slice(_SAMPLED_ELEMENTS),) * weight.ndim]
    return corner.dequantize() if isinstance(corner, QuantizedTensor) else corner


def _summary(grad: Tensor) -> tuple[float, float]:
    wide = torch.promote_types(grad.dtype, torch.float32)
    return torch.linalg.vector_norm(grad, dtype=wide).item(), grad.sum(dtype=wide).abs().item()


def _differ(one: tuple[float, float], other: tuple[float, float]) -> bool:
    """A GPU's atomic sums differ in their last bits."""
    return any(abs(ours - theirs) > 1e-2 * max(one[0], other[0]) for ours, theirs in zip(one, other))


def _listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
