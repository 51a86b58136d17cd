"""Sets up the policy and the reference model, so that both compute what a sampler does."""

from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from tpquant._support import patches
from tpquant.formats.configs import Config
from tpquant.invariant.apply import invariant_
from tpquant.invariant.kv_dtype import kv_dtype_for
from tpquant.nn.weights import Filter, default_filter, is_quantized
from tpquant.quantize import quantize_
from tpquant.training.convert import quantize_for_training_


def has_adapters(model: nn.Module) -> bool:
    return hasattr(model, "peft_config")


def set_up_(model: nn.Module, config: Config, is_frozen: bool, kv_dtype: torch.dtype | None = None) -> None:
    """Makes the model exact and invariant. Unless `is_frozen`, it keeps its float weights, and rounds them on use."""
    for module in model.modules():
        patches.remove_trainer_forwards(module)
    if is_frozen:
        quantize_(model, config, _base_filter(model) if has_adapters(model) else None)
    else:
        quantize_for_training_(model, config)
    invariant_(model, kv_dtype_for(model, kv_dtype))


def _base_filter(model: nn.Module) -> Filter:
    """Leaves in float what an adapter trains or has added, such as its copies of `modules_to_save`."""
    is_chosen = default_filter(model)
    added = [getattr(module, name) for module in model.modules() for name in _added_names(module)]
    in_adapters = {inner for part in added if isinstance(part, nn.Module) for inner in part.modules()}

    def is_in_the_base(module: nn.Module, fqn: str) -> bool:
        is_trained = any(x.requires_grad for x in module.parameters(recurse=False) if x.ndim > 1)
        return is_chosen(module, fqn) and module not in in_adapters and not is_trained

    return is_in_the_base


def _added_names(module: nn.Module) -> list[str]:
    return [name for name in getattr(module, "adapter_layer_names", ()) if hasattr(module, name)]


def keep_base_out_of_fsdp_(model: nn.Module, plugin: Any, dtype: torch.dtype | None) -> None:
    """Leaves the quantized layers whole. The sampler needs all of them, so shards would only be a second copy."""
    layers = [
        module
        for module in model.modules()
        if any(map(is_quantized, module.parameters(recurse=False)))
        and not any(x.requires_grad for x in module.parameters())
    ]
    for layer in layers if dtype else ():
        layer.to(dtype)  # FSDP casts only what it shards
    plugin.ignored_modules = layers


def without_tied_codes(model: nn.Module) -> RemovableHandle:
    """Leaves a tied quantized weight out of the state dict under its second name, for the length of a `with`.

    torch takes that name for a weight that trains, and could not load it again.
    """
    first = dict(model.named_parameters())
    tied = [name for name, x in model.named_parameters(remove_duplicate=False) if is_quantized(x) and name not in first]

    def drop(module: nn.Module, state: dict[str, Any], *_: Any) -> None:
        for name in tied:
            state.pop(name, None)

    return model.register_state_dict_post_hook(drop)
