"""The FP8 recipes: ways of casting the operands of a layer's three matmuls."""

import dataclasses
from typing import Any, NamedTuple

import torch

from tpquant.formats import configs, torchao_names
from tpquant.formats.configs import MX_BLOCK, Int4Config, Int8Config, MXConfig


class Recipe(NamedTuple):
    """How an FP8 recipe casts. Inputs and weights are e4m3, and scales run along the dim that a matmul sums over."""

    gradients: torch.dtype
    block: int | None  # the elements of a row that share a scale: 0 is all, and None is the whole matrix


RECIPES = {
    "tensorwise": Recipe(torch.float8_e5m2, None),
    "rowwise": Recipe(torch.float8_e4m3fn, 0),
    "mxfp8": Recipe(torch.float8_e4m3fn, MX_BLOCK),
}


INTEGER_PRESETS = [name for name, config in configs.PRESETS.items() if isinstance(config, Int8Config | Int4Config)]


def integer_config(recipe: Any) -> Int8Config | Int4Config | None:
    """Returns the config if this recipe asks for quantization-aware training, or else None."""
    is_torchaos = torchao_names.is_torchao(recipe) and type(recipe).__name__.startswith("Int8")
    config = configs.resolve(recipe) if is_torchaos or recipe in INTEGER_PRESETS else recipe
    return config if isinstance(config, Int8Config | Int4Config) else None


def resolve(recipe: Any) -> tuple[str, bool]:
    """Returns the recipe's name, and whether it must be emulated even on a device with FP8."""
    if isinstance(recipe, str):
        if recipe not in RECIPES:
            raise ValueError(f"unknown recipe {recipe!r}; choose from {', '.join([*RECIPES, *INTEGER_PRESETS])}")
        return recipe, False
    if isinstance(recipe, MXConfig):
        if recipe != MXConfig():
            raise NotImplementedError(f"the mxfp8 recipe is {MXConfig()}, and there is none for {recipe}")
        return "mxfp8", False
    if not any(cls.__name__ == "Float8LinearConfig" for cls in type(recipe).__mro__):
        raise TypeError(
            f"recipe must be one of {', '.join([*RECIPES, *INTEGER_PRESETS])}, an Int8Config, an Int4Config, an "
            f"MXConfig or torchao's Float8LinearConfig; got {recipe!r}"
        )
    if recipe.enable_fsdp_float8_all_gather:
        raise NotImplementedError("enable_fsdp_float8_all_gather has no equivalent: FSDP gathers the float weights")
    rounding = [f.name for f in dataclasses.fields(recipe) if f.name.startswith(("cast_config", "round_scales"))]
    differences = {
        name: [field for field in rounding if getattr(recipe, field) != getattr(recipe.from_recipe_name(name), field)]
        for name in ("tensorwise", "rowwise")
    }
    name, fields = min(differences.items(), key=lambda item: len(item[1]))
    if fields:
        raise NotImplementedError(
            f"this Float8LinearConfig differs from the {name} recipe in {', '.join(fields)}; "
            "tpquant has torchao's tensorwise and rowwise recipes as they are"
        )
    return name, recipe.emulate
