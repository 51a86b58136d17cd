"""Quantizes a model's weights in place, whole or already sharded, and turns them back into floats."""

from collections.abc import Iterable
from typing import Any, TypeVar

from torch import nn

from tpquant._support import torch_private
from tpquant.formats.configs import Config, Int4Config, resolve
from tpquant.invariant.apply import warn_of_inexact_layers
from tpquant.nn import modules
from tpquant.nn.state import state_of, update_state
from tpquant.nn.weights import (
    Filter,
    chosen_weights,
    dequantize_weights_,
    is_quantized,
    quantize_weights_,
    warn_of_floats,
)
from tpquant.training.calibration import input_importance
from tpquant.training.convert import remove_recipes_

M = TypeVar("M", bound=nn.Module)


def quantize_(
    model: M,
    config: str | Config = "int8",
    filter_fn: Filter | None = None,
    *,
    calibration: Iterable[Any] | None = None,
) -> M:
    """Replaces weights with frozen `QuantizedTensor`s, in place, and returns the model.

    On a sharded model every rank must call this, and gets the codes and scales that quantizing first would
    have given. If it raises, the model is unchanged.

    Args:
        config: A preset name, a config object, or one of torchao's int8 and float8 configs.
        filter_fn: `filter_fn(module, fqn)` chooses among linear layers, embeddings and stacks of experts.
            By default it takes all but embeddings, what peft trains, routers, and modules that the model keeps in
            float32. A tied weight is quantized if any holder is chosen.
        calibration: For int4, a few batches to run the model on, the same on every rank. Each is a tensor, a tuple
            of arguments or a dict of keyword arguments. Inputs that they show to be large are rounded with more care.
    """
    config = resolve(config)
    if not isinstance(model, nn.Module):
        raise TypeError(f"quantize_ takes an nn.Module; for a {type(model).__name__} see QuantizedTensor.from_float")
    if calibration is not None and not isinstance(config, Int4Config):
        raise ValueError("calibration guides the search for int4 scales, and only the int4 presets have one")
    torch_private.reshard_fsdp(model)
    chosen = chosen_weights(model, filter_fn)
    quantize_weights_(
        model, chosen, config, None if calibration is None else input_importance(model, chosen, calibration)
    )
    for slots in () if calibration is None else chosen:
        update_state(slots[0].module, is_calibrated=True)
    if filter_fn is None:
        warn_of_floats(model)
    warn_of_inexact_layers(model)
    return model


def dequantize_(model: M) -> M:
    """Makes a model a float one again, in place, and returns it. A sharded one stays sharded.

    Each quantized weight becomes the floats that it stands for, and trainable, unless the model has a peft adapter.
    A layer that trains in low precision loses its recipe, and keeps its float weight as it is.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"dequantize_ takes an nn.Module; a {type(model).__name__} may have a .dequantize() method")
    owners: list[Any] = [module for module in model.modules() if vars(module).get("hf_quantizer")]
    for owner in owners:
        if (method := owner.hf_quantizer.quantization_config.quant_method) not in ("tpquant", "torchao"):
            raise ValueError(
                f"from_pretrained gave this model the layers of {getattr(method, 'value', method)}; call its own "
                "dequantize(), or open the checkpoint with tpquant.load"
            )
    torch_private.reshard_fsdp(model)
    dequantize_weights_(model, requires_grad=not modules.has_peft_layers(model))
    remove_recipes_(model)
    for module in model.modules():
        update_state(module, is_calibrated=False)
    for owner in owners:
        owner.hf_quantizer.remove_quantization_config(owner)
    return model


def is_low_precision(model: nn.Module) -> bool:
    """Whether it has a quantized weight or a training recipe."""
    return any(map(is_quantized, model.parameters())) or any(state_of(module).linear_fn for module in model.modules())
