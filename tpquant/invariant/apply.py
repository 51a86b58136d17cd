"""Installs the invariant modules, for good or for a while."""

import contextlib
import copy
import warnings
from collections.abc import Iterator
from typing import Any, TypeVar

from torch import nn

from tpquant._support import patches, torch_private
from tpquant.invariant import attention, forwards, recognition
from tpquant.linear import linear
from tpquant.nn import dispatch
from tpquant.nn.state import state_of
from tpquant.tensor import QuantizedTensor

M = TypeVar("M", bound=nn.Module)


def invariant_(model: M) -> M:
    """Makes a model batch-invariant, in place, and returns it.

    Each token's result is then independent of the batch, padding, chunking, threads and world size.

    It replaces attention, norms, activations, rotary embeddings and routers, and warns of every module that it does not
    support. Linear layers need an exact preset, from `quantize_` or `quantize_for_training_`, before or after this.
    The model gets its own copy of its config, so that no other model is affected.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"invariant_ takes an nn.Module; got {type(model).__name__}")
    install(model)
    if unsupported := [
        (name, module) for name, module in model.named_modules() if not recognition.is_supported(module)
    ]:
        _warn("the last bits of their results may depend on the batch or the world size", unsupported, stacklevel=3)
    warn_of_inexact_layers(model)
    return model


def warn_of_inexact_layers(model: nn.Module) -> None:
    """Names the layers whose last bits vary, if the model has had both `invariant_` and a preset."""
    if not any(map(_has_invariant_forward, model.modules())):
        return
    layers = [(name, module) for name, module in model.named_modules() if recognition.is_matmul(module)]
    inexact = [(name, module) for name, module in layers if not recognition.is_exact_matmul(module)]
    if inexact and any(_has_format(module) for _, module in layers):
        _warn("only an exact preset, such as int8-exact, fixes a layer's last bits", inexact, stacklevel=4)


@contextlib.contextmanager
def invariant_for_now(model: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        _install(model, undo)
        yield


def install(model: nn.Module) -> None:
    """Does what `invariant_` does, without its warnings."""
    _install(model, contextlib.ExitStack())


def _install(model: nn.Module, undo: contextlib.ExitStack) -> None:
    for module in model.modules():
        if not state_of(module).forward and (forward := recognition.replacement_for(module)):
            dispatch.set_forward(module, forward)
            undo.callback(dispatch.set_forward, module, None)
    attentions: list[Any] = [
        inner for inner in model.modules() if "is_causal" in vars(inner) and recognition.family_of(inner)
    ]
    if any(module.config._attn_implementation != attention.NAME for module in attentions):
        _copy_configs(model, undo)
        for module in attentions:
            config = getattr(module.config, "whole", module.config)  # a rank's own head counts wrap the model's
            patches.select_attention(config, attention.NAME)


def _copy_configs(model: nn.Module, undo: contextlib.ExitStack) -> None:
    """Gives the model copies of its configs, which other models may hold too. Modules that shared one still do."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        if hasattr(config := vars(module).get("config"), "_attn_implementation"):
            undo.callback(patches.replace_config, module, config)
            patches.replace_config(module, copy.deepcopy(config, copies))


def _has_invariant_forward(module: nn.Module) -> bool:
    forward = state_of(module).forward
    return getattr(getattr(forward, "func", forward), "__globals__", None) is vars(forwards)


def _has_format(layer: nn.Module) -> bool:
    weights = map(torch_private.stored_local, layer.parameters(recurse=False))
    return dispatch.linear_fn_of(layer) is not linear or any(isinstance(x, QuantizedTensor) for x in weights)


def _warn(reason: str, named: list[tuple[str, nn.Module]], stacklevel: int) -> None:
    names: dict[str, list[str]] = {}
    for name, module in named:
        names.setdefault(type(module).__name__, []).append(name or "the model itself")
    listed = (f"{kind} ({first}{f' and {len(rest)} more' if rest else ''})" for kind, (first, *rest) in names.items())
    warnings.warn(f"invariant_ does not support {', '.join(listed)}: {reason}", stacklevel=stacklevel)
