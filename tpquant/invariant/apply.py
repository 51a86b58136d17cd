"""Installs the invariant modules, for good or for a while."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any, TypeVar

from torch import nn

from tpquant._support import torch_private
from tpquant.invariant import attention, recognition
from tpquant.parallel.styles import products
from tpquant.tensor import QuantizedTensor
from tpquant.tensor.linear import linear

M = TypeVar("M", bound=nn.Module)


def invariant_(model: M) -> M:
    """Makes each token's result independent of batch, padding, chunking, threads and world size. Returns the model.

    It replaces attention, norms, activations, rotary embeddings and routers, and warns of every module that it cannot
    vouch for. Linear layers need an exact preset, from `quantize_` or `quantize_for_training_`, before or after this.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"invariant_ takes an nn.Module; got {type(model).__name__}")
    _install(model, contextlib.ExitStack())
    named = list(model.named_modules())
    doubtful = [(name, module) for name, module in named if not recognition.is_vouched_for(module)]
    if doubtful:
        _warn("their results may depend on the batch or the world size", doubtful)
    layers = [(name, module) for name, module in named if recognition.is_product(module)]
    inexact = [(name, module) for name, module in layers if not recognition.is_exact_product(module)]
    if inexact and any(_has_format(module) for _, module in layers):  # else its preset is yet to come
        _warn("only an exact preset, such as int8-exact, makes a layer invariant", inexact)
    return model


@contextlib.contextmanager
def invariant_for_now(model: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        _install(model, undo)
        yield


def _install(model: nn.Module, undo: contextlib.ExitStack) -> None:
    module: Any
    for module in model.modules():
        if not products.replaced_forward(module) and (forward := recognition.replacement_for(module)):
            products.replace_forward(module, forward)
            undo.callback(products.restore_forward, module)
        if hasattr(module, "is_causal") and recognition.family_of(module):
            config = getattr(module.config, "whole", module.config)  # a rank's own head counts wrap the model's
            if config._attn_implementation != attention.NAME:
                undo.callback(setattr, config, "_attn_implementation", config._attn_implementation)
                config._attn_implementation = attention.NAME


def _has_format(layer: nn.Module) -> bool:
    weights = map(torch_private.stored_local, layer.parameters(recurse=False))
    return products.product_of(layer) is not linear or any(isinstance(x, QuantizedTensor) for x in weights)


def _warn(reason: str, named: list[tuple[str, nn.Module]]) -> None:
    names: dict[str, list[str]] = {}
    for name, module in named:
        names.setdefault(type(module).__name__, []).append(name or "the model itself")
    listed = (f"{kind} ({own[0]}{f' and {len(own) - 1} more' if own[1:] else ''})" for kind, own in names.items())
    warnings.warn(f"invariant_ cannot vouch for {', '.join(listed)}: {reason}", stacklevel=3)
