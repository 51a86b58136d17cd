"""Quantizes a model's weights in place, whole or already sharded."""

from collections.abc import Iterable
from typing import Any, TypeVar

from torch import nn

from tpquant._support import torch_private
from tpquant.formats.configs import Config, Int4Config, resolve
from tpquant.invariant.apply import warn_of_inexact_layers
from tpquant.nn.weights import Filter, chosen_weights, quantize_weights_, warn_of_floats
from tpquant.training.calibration import input_importance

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
            By default it takes all but embeddings, LoRA adapters, routers, and modules that the model keeps in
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
    if filter_fn is None:
        warn_of_floats(model)
    warn_of_inexact_layers(model)
    return model
