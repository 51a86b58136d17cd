"""Stops transformers' `Trainer`, and so TRL's trainers, from training a quantized model that would hardly learn."""

from typing import Any

from torch import nn

from tpquant._support import patches
from tpquant.nn import modules
from tpquant.nn.weights import default_filter, is_quantized


def _train(train: Any, trainer: Any, args: Any, kwargs: Any) -> Any:
    model = modules.unwrapped(trainer.model)
    if any(map(is_quantized, model.parameters())) and (problem := _nothing_to_train(model)):
        raise ValueError(
            f"this {type(model).__name__} has nothing to train: its quantized weights are frozen, and {problem}. Add a "
            "LoRA adapter with peft, or train the float model with tpquant.quantize_for_training_, or call "
            "tpquant.dequantize_"
        )
    return train(*args, **kwargs)


def _nothing_to_train(model: nn.Module) -> str | None:
    """Returns what is left to train, if that is nothing, or only what quantizing happens to pass over."""
    floats = [parameter for parameter in model.parameters() if not is_quantized(parameter)]
    if not any(parameter.requires_grad for parameter in floats):
        return "no other parameter requires a gradient"
    if modules.has_peft_layers(model) or not all(parameter.requires_grad for parameter in floats):
        return None  # the user has chosen what trains
    is_layer = default_filter(model)
    for name, module in model.named_modules():
        if is_layer(module, name) and not all(is_quantized(getattr(module, w)) for w in modules.weight_names(module)):
            return None  # such as a new head
    return "only the likes of norms and embeddings would change (to train just some of those, freeze the others)"


patches.wrap_training(_train)
