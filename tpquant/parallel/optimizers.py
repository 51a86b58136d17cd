"""Makes torch's optimizers safe for shards that are not DTensors.

An optimizer takes such a shard for a whole tensor, so a checkpoint of its state would give every rank the
moments of one. It therefore gets hooks at its first step, which mark that state as the model's is marked.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tpquant import _torch
from tpquant.layout import Region, held_by, region_of, with_local
from tpquant.parallel.held_shard import HeldShard, local_part
from tpquant.parallel.styles.base import LIVE_SITES

# Their update of an element depends on other elements, which another rank may hold.
_NOT_ELEMENTWISE = (torch.optim.Adafactor, torch.optim.LBFGS, torch.optim.Muon)


@functools.cache
def watch() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if "_tpquant_prepared" not in optimizer.__dict__:
        (torch.compiler.disable(_prepare) if torch.compiler.is_compiling() else _prepare)(optimizer)


def _prepare(optimizer: Optimizer) -> None:
    has_shards = bool(_regions(optimizer))
    if has_shards and isinstance(optimizer, _NOT_ELEMENTWISE):
        raise NotImplementedError(
            f"{type(optimizer).__name__} would take uneven, repeated or packed shards for whole weights; "
            "use an elementwise optimizer such as AdamW"
        )
    optimizer.__dict__["_tpquant_prepared"] = True
    ours = {id(parameter) for site in LIVE_SITES for parameter in site.module.parameters(recurse=False)}
    for group in optimizer.param_groups:
        kinds = {isinstance(parameter, DTensor) for parameter in group["params"]}
        if len(kinds) > 1 and not ours.isdisjoint(map(id, group["params"])):
            # The multi-tensor kernels, which are the default on a GPU, cannot mix the two kinds.
            group.update({option: False for option in ("foreach", "fused") if option in group})
    if has_shards:
        optimizer.register_state_dict_post_hook(_mark_shards)
        optimizer.register_load_state_dict_post_hook(_localize)
        _localize(optimizer)  # what was loaded before this first step


def _regions(optimizer: Optimizer) -> dict[int, tuple[Tensor, Region]]:
    """The shards among its parameters, by their position in its state dict."""
    held = {id(getattr(site.module, name)): mark for site in LIVE_SITES for name, mark in held_by(site.module).items()}
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    return {index: (p, region_of(p, held[id(p)])) for index, p in enumerate(parameters) if id(p) in held}


def _mark_shards(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    states = state_dict["state"]
    for index, (parameter, region) in _regions(optimizer).items():
        if index in states:
            states[index] = {
                key: HeldShard(_torch.local_tensor(value), region) if _has_shape(value, parameter.shape) else value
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
