"""Puts a model's linear layers on a low-precision recipe."""

from typing import Any, TypeVar

from torch import nn

from tpquant._support import modules, patches, torch_private
from tpquant.comm import collectives
from tpquant.parallel.styles import products
from tpquant.parallel.styles.base import site_of
from tpquant.quantize import Filter
from tpquant.tensor import QuantizedTensor
from tpquant.training import gather, linear, recipes

M = TypeVar("M", bound=nn.Module)


def quantize_for_training_(
    model: M, recipe: Any = "tensorwise", filter_fn: Filter | None = None, *, config: Any = None
) -> M:
    """Has linear layers compute their output and both gradients from FP8 operands. Returns the model.

    The parameters, and so the state dict and any optimizer, stay as they are. Call it before or after
    `parallelize`. A later call replaces the recipe.

    Args:
        recipe: "tensorwise", "rowwise" or "mxfp8". Or torchao's `Float8LinearConfig` for one of the
            first two, or `MXConfig()` for the last.
        filter_fn: `filter_fn(module, fqn)` chooses among the linear layers. By default it takes all.
        config: Another name for `recipe`, as torchao and `quantize_` have it.
    """
    if config is not None and recipe != "tensorwise":
        raise TypeError("config is another name for recipe; pass one of them")
    product = linear.LowPrecisionProduct(*recipes.resolve(recipe if config is None else config))
    if not isinstance(model, nn.Module):
        raise TypeError(f"quantize_for_training_ takes an nn.Module; got {type(model).__name__}")
    layers: dict[str, Any] = {
        fqn or type(module).__name__: module
        for fqn, module in model.named_modules()
        if modules.is_linear(module) and (filter_fn is None or filter_fn(module, fqn))
    }
    if not layers:
        among = "filter_fn chose no linear layer" if filter_fn else "it has no linear layer"
        raise ValueError(f"nothing to train in low precision in this {type(model).__name__}: {among}")
    for name, layer in layers.items():
        if isinstance(torch_private.stored_local(layer.weight), QuantizedTensor):
            raise ValueError(f"{name} is quantized and frozen, but training needs float weights; filter it out")
        site = site_of(layer)
        if not modules.is_plain_linear(layer) or (site.patched_forward if site else products.patched_forward(layer)):
            raise ValueError(f"{name} has a forward of its own, which a recipe would bypass; filter it out")
    patches.keep_dynamo_out_of(linear.product, gather.cast_and_gather, collectives.with_summed_gradient)
    for layer in layers.values():
        products.install(layer, product)
    return model
