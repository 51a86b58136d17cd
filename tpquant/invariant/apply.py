"""Has a model run in the invariant mode, and gives transformers' modules what ops alone cannot."""

import copy
import sys
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from tpquant._support import patches, torch_private
from tpquant.invariant import attention, positions, rotary
from tpquant.invariant.kv_dtype import check_kv_dtype, set_kv_dtype
from tpquant.invariant.mode import Invariant, InvariantWherePossible
from tpquant.linear import linear
from tpquant.nn import dispatch, experts, modules
from tpquant.nn.state import state_of
from tpquant.tensor import QuantizedTensor
from tpquant.tensor.queries import is_exact

M = TypeVar("M", bound=nn.Module)
Named = list[tuple[str, nn.Module]]


def invariant_(model: M, kv_dtype: torch.dtype | None = None) -> M:
    """Makes a model batch-invariant, in place, and returns it.

    Each token's result is then independent of the batch, padding, chunking, threads and world size.

    Inside the model's forward pass, and nowhere else, it replaces each op whose last bits depend on those. An op that
    it cannot replace raises when it runs. Quantized layers need an exact preset, before or after this. The model gets
    its own copy of its config, so that no other model is affected.

    Args:
        kv_dtype: torch.float16, torch.bfloat16 or torch.int8. Attention then rounds keys and values as a `Generator`'s
            cache of that type does, and gradients pass straight through. It replaces any earlier call's setting.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"invariant_ takes an nn.Module; got {type(model).__name__}")
    _refuse_patches_that_hide_padding(model)
    if scripted := [name for name, module in model.named_modules() if isinstance(module, torch.jit.ScriptModule)]:
        raise TypeError(f"{scripted[0] or 'the model'} is TorchScript, whose ops invariant_ cannot replace")
    check_kv_dtype(model, kv_dtype)
    _drop_hub_kernels(model)
    install(model)
    set_kv_dtype(model, kv_dtype)
    if patched := [(name, module) for name, module in model.named_modules() if _misses_its_forward(module)]:
        _warn("each has a forward of its own, so its last bits may depend on padding or the cache", patched, 3)
    warn_of_inexact_layers(model)
    return model


def _drop_hub_kernels(model: nn.Module) -> None:
    """`from_pretrained` puts them in by default, and their ops cannot be replaced."""
    module: Any
    for module in model.modules():
        if modules.is_transformers_model(module) and getattr(module, "use_kernels", False):
            module.use_kernels = False


def warn_of_inexact_layers(model: nn.Module) -> None:
    """Names the invariant model's layers whose format lets their last bits vary."""
    if inexact := [(name, layer) for name, layer in inexact_layers(model) if state_of(layer).op_mode is Invariant]:
        _warn("only an exact preset, such as int8-exact, fixes a quantized layer's last bits", inexact, 4)
    summed = [(name, layer) for name, layer in model.named_modules() if _adds_floats_across_ranks(layer)]
    if summed and has_exact_preset(model):
        _warn("the ranks add their floats. Quantize the model before sharding it, and they will not", summed, 4)


def _adds_floats_across_ranks(layer: nn.Module) -> bool:
    """Whether it is an invariant float layer whose inputs are split."""
    state = state_of(layer)
    if (
        state.op_mode is not Invariant
        or state.site is None
        or state.site.group.size == 1
        or _is_exact(layer) is not None
    ):
        return False
    layout = state.site.layouts.get("down_proj" if modules.is_experts(layer) else "weight")
    if layout is None or not (modules.is_linear(layer) or modules.is_experts(layer)):
        return False
    return layout.dim == modules.is_experts(layer) + (not modules.stores_transposed(layer))


def inexact_layers(model: nn.Module) -> Named:
    return [(name, layer) for name, layer in model.named_modules() if _is_exact(layer) is False]


def has_exact_preset(model: nn.Module) -> bool:
    """Whether some of its layers are quantized or have a recipe, and all of those are exact."""
    return {_is_exact(module) for module in model.modules()} - {None} == {True}


def mode_for(model: nn.Module) -> type[Invariant]:
    """Returns the mode for a model whose user has not asked for one. Only an exact preset promises equal bits."""
    return Invariant if has_exact_preset(model) else InvariantWherePossible


def install(model: nn.Module, mode: type[Invariant] = Invariant) -> None:
    """Does what `invariant_` does, without its warnings. A module that is invariant already keeps its mode."""
    _copy_global_activations(model)
    for module in model.modules():
        if isinstance(module, torch.jit.ScriptModule):
            continue
        state = state_of(module)
        if not (state.forward or dispatch.patched_forward(module)) and (forward := _forward_for(module)):
            dispatch.set_forward(module, forward)
        is_container = type(module).forward is nn.Module.forward and "forward" not in vars(module)
        if state.op_mode is not Invariant and not is_container and modules.unwrapped(module) is module:
            dispatch.set_op_mode(module, mode)
    if attentions := list(attention.replaceable(model)):
        _copy_configs(model)
        for module in attentions:
            config = getattr(module.config, "whole", module.config)  # a rank's own head counts wrap the model's
            patches.select_attention(config, attention.NAME)


def _forward_for(module: nn.Module) -> Callable[..., Any] | None:
    if modules.is_experts(module):
        return experts.experts_forward
    return rotary.forward if rotary.is_rotary(module) else positions.forward_for(module)


def _misses_its_forward(module: nn.Module) -> bool:
    if not dispatch.patched_forward(module) or state_of(module).forward:
        return False
    return _forward_for(module) not in (None, positions.with_boundaries)  # nearly every head passes those on itself


def _refuse_patches_that_hide_padding(model: nn.Module) -> None:
    """Raises if a base model or a recurrent layer could not get the `forward` that handles padding and packing."""
    for name, module in model.named_modules():
        replacement = getattr(_forward_for(module), "func", None) if _misses_its_forward(module) else None
        if replacement in (positions.positioned, positions.with_actions):
            raise ValueError(
                f"{name or 'the model'} has a forward of its own, so invariant_ cannot keep padding and packed "
                "sequences from changing its results. Call invariant_ first, and then wrap the forward that it has set"
            )


def _copy_configs(model: nn.Module) -> None:
    """Gives the model copies of its configs, which other models may hold too. Modules that shared one still do."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        if hasattr(config := vars(module).get("config"), "_attn_implementation"):
            patches.replace_config(module, copy.deepcopy(config, copies))


def _copy_global_activations(model: nn.Module) -> None:
    """XLM holds the very `gelu` that other models call as a function, and they must not get its mode."""
    activations = sys.modules.get("transformers.activations")
    shared = {id(value) for value in vars(activations).values()} if activations else set()
    for module in list(model.modules()):
        for name, child in module.named_children():
            if id(child) in shared:
                setattr(module, name, copy.deepcopy(child))


def _is_exact(module: nn.Module) -> bool | None:
    """Whether a layer's format or recipe is exact. None for a float layer, or any other module."""
    if not (modules.is_linear(module) or modules.is_experts(module)):
        return None
    if (linear_fn := dispatch.linear_fn_of(module)) is not linear:
        return getattr(linear_fn, "is_exact", False)
    weights = [
        x for x in module.parameters(recurse=False) if isinstance(torch_private.stored_local(x), QuantizedTensor)
    ]
    return all(map(is_exact, weights)) if weights else None


def _warn(reason: str, named: Named, stacklevel: int) -> None:
    names: dict[str, list[str]] = {}
    for name, module in named:
        names.setdefault(type(module).__name__, []).append(name or "the model itself")
    listed = (f"{kind} ({first}{f' and {len(rest)} more' if rest else ''})" for kind, (first, *rest) in names.items())
    warnings.warn(f"invariant_ does not support {', '.join(listed)}: {reason}", stacklevel=stacklevel)
