"""Sets a model up for FP8 training or quantization-aware training (QAT)."""

from collections import defaultdict
from typing import Any, TypeVar

from torch import nn

from tpquant._support import patches, torch_private
from tpquant.comm import collectives
from tpquant.invariant.apply import warn_of_inexact_layers
from tpquant.nn import dispatch, experts, fused_heads, modules
from tpquant.nn.adapted import check_adapters
from tpquant.nn.keep_in_float import modules_kept_in_float
from tpquant.nn.state import state_of
from tpquant.nn.weights import Filter, chosen_weights, configs_for, quantize_weights_
from tpquant.tensor import QuantizedTensor
from tpquant.training import gather, linear, recipes, straight_through
from tpquant.training.straight_through import StraightThrough

M = TypeVar("M", bound=nn.Module)


def quantize_for_training_(
    model: M, recipe: Any = "tensorwise", filter_fn: Filter | None = None, *, config: Any = None
) -> M:
    """Has layers compute in low precision from their float weights. Returns the model.

    The parameters, and so the state dict and any optimizer, stay as they are. Call it before or after
    `parallelize`. A later call replaces the recipe.

    Args:
        recipe: "tensorwise", "rowwise" or "mxfp8" computes the output and both gradients from FP8 operands. So does
            torchao's `Float8LinearConfig` for one of the first two, or `MXConfig()` for the last. An integer preset
            or config is quantization-aware training: it computes the very output that `quantize_` would give, and
            passes gradients straight through.
        filter_fn: `filter_fn(module, fqn)` chooses among the linear layers, by default all but routers and those that
            the model keeps in float32. Under an integer preset it chooses as in `quantize_`.
        config: Another name for `recipe`, as torchao and `quantize_` have it.
    """
    if config is not None and recipe != "tensorwise":
        raise TypeError("config is another name for recipe; pass one of them")
    recipe = recipe if config is None else config
    if not isinstance(model, nn.Module):
        raise TypeError(f"quantize_for_training_ takes an nn.Module; got {type(model).__name__}")
    layers: dict[str, tuple[nn.Module, linear.TrainingLinearFn]]
    if integers := recipes.integer_config(recipe):
        chosen = chosen_weights(model, filter_fn)
        check_adapters(model, chosen, is_straight_through=True)
        layers = {
            modules.parent_of(slot.fqn) or type(model).__name__: (slot.module, StraightThrough.of(weight_config))
            for tied, weight_config in zip(chosen, configs_for(model, chosen, integers))
            for slot in tied
        }
    else:
        in_fp8 = linear.Float8Linear(*recipes.resolve(recipe))
        layers = {name: (layer, in_fp8) for name, layer in _linear_layers(model, filter_fn).items()}
    for name, (layer, _) in layers.items():
        _check_trainable(name, layer)
    patches.keep_dynamo_out_of(
        *(linear.float8_linear, straight_through.straight_through_linear, straight_through.rounded_table),
        *(gather.cast_and_gather, collectives.with_summed_gradient),
    )
    for layer, linear_fn in layers.values():
        dispatch.set_linear_fn(layer, linear_fn)
        if isinstance(layer, nn.Embedding):
            dispatch.set_forward(layer, straight_through.embedding_forward)
        elif modules.is_experts(layer):
            dispatch.set_forward(layer, experts.experts_forward)
    fused_heads.guard(model)
    warn_of_inexact_layers(model)
    return model


def remove_recipes_(model: nn.Module) -> None:
    """Undoes `quantize_for_training_`."""
    for layer in (module for module in model.modules() if state_of(module).linear_fn is not None):
        dispatch.set_linear_fn(layer, None)
        if state_of(layer).op_mode is None or isinstance(layer, nn.Embedding):  # invariant experts still need theirs
            dispatch.set_forward(layer, None)


def round_weights_(model: nn.Module) -> None:
    """Quantizes each straight-through layer's weight as its recipe does, so that the model computes the same."""
    torch_private.reshard_fsdp(model)
    chosen = defaultdict(list)
    for slots in modules.slots_by_parameter(model):
        if config := straight_through.straight_through_config(slots[0]):
            chosen[config].append(slots)
    for config, holders in chosen.items():
        quantize_weights_(model, holders, config)


def _linear_layers(model: nn.Module, filter_fn: Filter | None) -> dict[str, nn.Module]:
    kept_in_float = modules_kept_in_float(model)
    layers = {
        fqn or type(module).__name__: module
        for fqn, module in model.named_modules()
        if modules.is_linear(module) and (filter_fn(module, fqn) if filter_fn else fqn not in kept_in_float)
    }
    if not layers:
        among = "filter_fn chose no linear layer" if filter_fn else "it has no linear layer"
        raise ValueError(f"nothing to train in low precision in this {type(model).__name__}: {among}")
    return layers


def _check_trainable(name: str, layer: nn.Module) -> None:
    if any(
        isinstance(torch_private.stored_local(weight), QuantizedTensor) for weight in layer.parameters(recurse=False)
    ):
        raise ValueError(f"{name} is quantized and frozen, but training needs float weights; filter it out")
    is_known = modules.is_plain_linear(layer) or modules.is_experts(layer) or isinstance(layer, nn.Embedding)
    if not is_known or dispatch.patched_forward(layer):
        raise ValueError(f"{name} has a forward of its own, which a recipe would bypass; filter it out")
