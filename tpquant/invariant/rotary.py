"""Keeps the frequencies of transformers' rotary embeddings the same for every call."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from tpquant._support import op_mode
from tpquant._support.checks import require
from tpquant.invariant.overridden import Overridden
from tpquant.nn.state import state_of, update_state


def is_rotary(module: nn.Module) -> bool:
    """Whether it is one of the usual kind, which takes its frequencies from buffers and its kind from a config."""
    if not {"rope_type", "config"} <= vars(module).keys():
        return False
    has_buffers = all(hasattr(module, f"{_prefix(kind)}original_inv_freq") for kind in layer_types(module))
    return has_buffers and list(inspect.signature(module.forward).parameters)[1:2] == ["position_ids"]


def layer_types(module: Any) -> list[str | None]:
    return list(module.rope_type) if isinstance(module.rope_type, dict) else [None]


def forward(module: Any, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Runs the class's `forward` with float32 frequencies, and without the decorator that adapts them to the length."""
    layer_type = next(iter((*args, *kwargs.values())), None) if isinstance(module.rope_type, dict) else None
    prefix = _prefix(layer_type)
    if limit := fixed_length(module, layer_type):
        message = f"this model's rotary frequencies change after {limit} tokens, so it is invariant only up to there"
        require((position_ids < limit).all(), message)
    frequencies = _frequencies(module, prefix + ("original_inv_freq" if limit else "inv_freq"))
    fixed = Overridden(module, **{f"{prefix}inv_freq": frequencies})
    with torch.no_grad():
        return _undecorated(type(module).forward)(fixed, x, position_ids, *args, **kwargs)


def fixed_length(module: Any, layer_type: str | None) -> int | None:
    """Returns the length up to which the frequencies of this kind of layer are fixed, if there is one."""
    kind = module.rope_type[layer_type] if layer_type else module.rope_type
    if kind == "longrope":
        parameters = module.config.rope_parameters
        return (parameters[layer_type] if layer_type else parameters)["original_max_position_embeddings"]
    return module.original_max_seq_len if "dynamic" in kind else None


def _prefix(layer_type: str | None) -> str:
    return f"{layer_type}_" if layer_type else ""


def _undecorated(function: Any) -> Any:
    return _undecorated(function.__wrapped__) if hasattr(function, "__wrapped__") else function


def _frequencies(module: Any, name: str) -> Tensor:
    """Returns the frequencies as they were in float32.

    `model.bfloat16()` rounds them and loading in bfloat16 does not, which would set a trainer apart.
    """
    held = getattr(module, name)
    if held.dtype == torch.float32:
        return held
    fresh = state_of(module).frequencies.get((name, held.device))
    fresh = _unrounded(module, name) if fresh is None else fresh
    return torch.where((fresh.to(held.dtype) == held).all(), fresh, held)  # a user may have set others


@op_mode.outside
def _unrounded(module: Any, name: str) -> Tensor:
    device = getattr(module, name).device
    with torch.device("cpu"), torch.inference_mode(False):
        fresh = getattr(type(module)(module.config), name).to(device)
    update_state(module, frequencies={**state_of(module).frequencies, (name, device): fresh})
    return fresh
