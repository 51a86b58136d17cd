"""Makes torch's optimizers, and its scaling and clipping of gradients, safe for shards that are not DTensors.

An optimizer takes such a shard for a whole tensor, so a checkpoint of its state would give every rank the
moments of one. It therefore gets hooks at its first step, which mark that state as the model's is marked.
"""

import functools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from tpquant._support import patches, torch_private
from tpquant.comm.collectives import all_max
from tpquant.comm.group import Group
from tpquant.nn import replaced
from tpquant.nn.shards import mark_of, slot_region
from tpquant.parallel.state import clip
from tpquant.parallel.state.held_shard import HeldShard, local_part
from tpquant.parallel.state.reshard import Entry, resharded
from tpquant.parallel.styles.base import LIVE_SITES, held_shards
from tpquant.sharding.region import Mark, Region, groups_holding, region_of, with_local

# Their update of an element depends on other elements, which another rank may hold.
_NOT_ELEMENTWISE = (torch.optim.Adafactor, torch.optim.LBFGS, torch.optim.Muon)


@functools.cache
def watch() -> None:
    patches.before_every_optimizer_step(_before_step)
    patches.wrap_gradient_unscaling(_unscale_together)
    patches.wrap_clipping(
        total_norm=clip.total_norm, scale_gradients=clip.scale_gradients, clip_values=clip.clip_values
    )


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    replaced.follow(optimizer)
    # A group can be added at any time.
    if optimizer.__dict__.get("_tpquant_prepared_groups") != len(optimizer.param_groups):
        patches.outside_the_graph(_prepare)(optimizer)


def _prepare(optimizer: Optimizer) -> None:
    has_shards = bool(_regions(optimizer))
    if has_shards and isinstance(optimizer, _NOT_ELEMENTWISE):
        raise NotImplementedError(
            f"{type(optimizer).__name__} would take uneven, repeated or packed shards for whole weights; "
            "use an elementwise optimizer such as AdamW"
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
    if has_shards or not ours.isdisjoint(map(id, _parameters(optimizer))):
        _localize(optimizer)  # what was loaded before this step, or kept from before the model was sharded
    optimizer.__dict__["_tpquant_prepared_groups"] = len(optimizer.param_groups)


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _unscale_together(unscale: Any, scaler: Any, args: Any, kwargs: Any) -> dict[torch.device, Tensor]:
    """Unscales so that all ranks skip the step if one overflows. `GradScaler` cannot mix DTensors with others."""
    (optimizer, *others), held = args, held_shards()
    replaced.follow(optimizer)
    parameters = _parameters(optimizer)
    split = {id(parameter) for site in LIVE_SITES if site.layouts for parameter in site.module.parameters(False)}
    if split.isdisjoint(map(id, parameters)):
        return unscale(*args, **kwargs)
    stand_ins = []
    for grad in (torch_private.stored_local(parameter.grad) for parameter in parameters if parameter.grad is not None):
        stand_ins.append(grad.detach())
        stand_ins[-1].grad = grad
    overflows = unscale(SimpleNamespace(param_groups=[{"params": stand_ins}]), *others, **kwargs)
    groups = [
        group for parameter in parameters for group in groups_holding(parameter, mark_of(held.get(id(parameter))))
    ]
    for group in dict.fromkeys(groups):
        for overflow in overflows.values():
            overflow.copy_(all_max(overflow, group))
    return overflows


def _regions(optimizer: Optimizer) -> dict[int, tuple[Tensor, Region]]:
    """Returns the shards among its parameters, by their position in its state dict."""
    held = held_shards()
    return {i: (p, slot_region(held[id(p)])) for i, p in enumerate(_parameters(optimizer)) if id(p) in held}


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
    """Cuts state that has a whole parameter's shape, as that parameter is cut."""
    held, groups = held_shards(), list[Group]()
    entries, places = dict[str, Entry](), dict[str, tuple[dict[str, Any], str]]()
    for index, parameter in enumerate(_parameters(optimizer)):
        mark, state = mark_of(held.get(id(parameter))), optimizer.state.get(parameter, {})
        groups += groups_holding(parameter, mark)
        for key, value in state.items():
            if _needs_cutting(value, parameter, mark):
                name = f"the optimizer's {key} of parameter {index}"
                entries[name], places[name] = Entry(value, parameter, mark), (state, key)
    moved = resharded(entries, list(dict.fromkeys(groups)))
    for name, entry in entries.items():
        (state, key), local = places[name], local_part(moved.get(name, entry.value), entry.wanted, name)
        state[key] = with_local(entry.parameter, local.to(entry.parameter.device))


def _needs_cutting(value: Any, parameter: Tensor, mark: Mark | None) -> bool:
    """Whether state stands for the whole parameter, and may not be this rank's part of it yet."""
    if not isinstance(value, Tensor) or value.ndim != parameter.ndim:
        return False
    if isinstance(value, DTensor) and any(placement.is_partial() for placement in value.placements):
        return False
    is_alike = value.shape == parameter.shape and isinstance(value, DTensor) == isinstance(parameter, DTensor)
    if is_alike and not isinstance(value, HeldShard) and (mark or not isinstance(value, DTensor)):
        return False
    return value.shape == region_of(parameter, mark).shape


def _has_shape(value: Any, shape: tuple[int, ...]) -> bool:
    return isinstance(value, Tensor) and value.shape == shape
