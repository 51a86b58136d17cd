"""Makes torch's optimizers, and its scaling and clipping of gradients, safe for shards that are not DTensors.

An optimizer takes such a shard for a whole tensor, so a checkpoint of its state would give every rank the
moments of one. It therefore gets hooks at its first step, which mark that state as the model's is marked.
"""

import functools
import warnings
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.utils.weak import WeakTensorKeyDictionary

from tpquant._support import patches, torch_private
from tpquant._support.modules import Slot
from tpquant.comm.collectives import all_max
from tpquant.parallel.held_shard import HeldShard, local_part
from tpquant.parallel.styles.base import LIVE_SITES
from tpquant.sharding.marks import marked_slots
from tpquant.sharding.region import Region, groups_holding, region_of, with_local

# Their update of an element depends on other elements, which another rank may hold.
_NOT_ELEMENTWISE = (torch.optim.Adafactor, torch.optim.LBFGS, torch.optim.Muon)
_replaced_parameters = WeakTensorKeyDictionary()  # to their names


@functools.cache
def watch() -> None:
    patches.before_every_optimizer_step(_before_step)
    patches.wrap_gradient_unscaling(_unscale_together)
    patches.wrap_total_norm(_warn_of_plain_shards)


def note_replaced(parameter: Tensor, name: str) -> None:
    _replaced_parameters[parameter] = name


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    # A group can be added at any time.
    if optimizer.__dict__.get("_tpquant_prepared_groups") != len(optimizer.param_groups):
        (torch.compiler.disable(_prepare) if torch.compiler.is_compiling() else _prepare)(optimizer)


def _prepare(optimizer: Optimizer) -> None:
    has_shards = bool(_regions(optimizer))
    if has_shards and isinstance(optimizer, _NOT_ELEMENTWISE):
        raise NotImplementedError(
            f"{type(optimizer).__name__} would take uneven, repeated or packed shards for whole weights; "
            "use an elementwise optimizer such as AdamW"
        )
    optimizer.__dict__["_tpquant_prepared_groups"] = len(optimizer.param_groups)
    if stale := [_replaced_parameters[p] for p in _parameters(optimizer) if p in _replaced_parameters]:
        warnings.warn(
            f"this optimizer holds {stale[0]} as it was before it was sharded, so it will not update the model; "
            "build the optimizer after parallelize",
            stacklevel=2,
        )
    ours = {id(parameter) for site in LIVE_SITES for parameter in site.module.parameters(recurse=False)}
    for group in optimizer.param_groups:
        kinds = {isinstance(parameter, DTensor) for parameter in group["params"]}
        if len(kinds) > 1 and not ours.isdisjoint(map(id, group["params"])):
            # The multi-tensor kernels, which are the default on a GPU, cannot mix the two kinds.
            group.update({option: False for option in ("foreach", "fused") if option in group})
    if ours and "_tpquant_hooks" not in optimizer.__dict__:
        optimizer.__dict__["_tpquant_hooks"] = True
        optimizer.register_state_dict_post_hook(_mark_shards)
        optimizer.register_load_state_dict_post_hook(_localize)
    _localize(optimizer)  # what was loaded before this step


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _held_shards() -> dict[int, Slot]:
    """By the parameter's id."""
    return {id(slot.get()): slot for site in LIVE_SITES for slot in marked_slots(site.module)}


def _unscale_together(unscale: Any, scaler: Any, args: Any, kwargs: Any) -> dict[torch.device, Tensor]:
    """`GradScaler` must skip the step on all ranks if one overflows. It also cannot mix DTensors with others."""
    (optimizer, *others), held = args, _held_shards()
    parameters = _parameters(optimizer)
    split = {id(parameter) for site in LIVE_SITES if site.layouts for parameter in site.module.parameters(False)}
    if split.isdisjoint(map(id, parameters)):
        return unscale(*args, **kwargs)
    stand_ins = []
    for grad in (torch_private.stored_local(parameter.grad) for parameter in parameters if parameter.grad is not None):
        stand_ins.append(grad.detach())
        stand_ins[-1].grad = grad
    overflows = unscale(SimpleNamespace(param_groups=[{"params": stand_ins}]), *others, **kwargs)
    groups = [group for parameter in parameters for group in groups_holding(parameter, held.get(id(parameter)))]
    for group in dict.fromkeys(groups):
        for overflow in overflows.values():
            overflow.copy_(all_max(overflow, group))
    return overflows


def _warn_of_plain_shards(total_norm: Any, tensors: Any, *others: Any, **kwargs: Any) -> Tensor:
    tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    shards = [
        slot for slot in _held_shards().values() if any(group.size > 1 for group in groups_holding(slot.get(), slot))
    ]
    shard_grads = {id(slot.get().grad) for slot in shards}
    if not shard_grads.isdisjoint(map(id, tensors)):
        warnings.warn(
            "torch's clip_grad_norm_ takes this model's uneven, repeated or packed shards for whole weights, so each "
            "rank gets another, wrong norm; use tpquant.clip_grad_norm_(model, max_norm)",
            stacklevel=2,
        )
    return total_norm(tensors, *others, **kwargs)


def _regions(optimizer: Optimizer) -> dict[int, tuple[Tensor, Region]]:
    """The shards among its parameters, by their position in its state dict."""
    held = _held_shards()
    return {i: (p, region_of(p, held[id(p)])) for i, p in enumerate(_parameters(optimizer)) if id(p) in held}


def _mark_shards(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    states = state_dict["state"]
    for index, (parameter, region) in _regions(optimizer).items():
        if index in states:
            states[index] = {
                key: HeldShard(torch_private.local_tensor(value), region)
                if _has_shape(value, parameter.shape)
                else value
                for key, value in states[index].items()
            }


@torch.no_grad()
def _localize(optimizer: Optimizer) -> None:
    for parameter, region in _regions(optimizer).values():
        state = optimizer.state.get(parameter, {})
        for key, value in state.items():
            if _has_shape(value, region.shape) and (isinstance(value, HeldShard) or value.shape != parameter.shape):
                state[key] = with_local(parameter, local_part(value, region, f"the optimizer's {key}"))


def _has_shape(value: Any, shape: tuple[int, ...]) -> bool:
    return isinstance(value, Tensor) and value.shape == shape
