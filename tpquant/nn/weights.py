"""Chooses which of a model's weights to quantize, replaces them, and puts floats back."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tpquant._support import torch_private
from tpquant._support.heap import Trimmer
from tpquant.comm.agreement import failing_together
from tpquant.formats.configs import Config, block_of, config_for_head, format_of
from tpquant.formats.grid import Grid, weight_grid
from tpquant.nn import modules
from tpquant.nn.adapted import check_adapters
from tpquant.nn.coverage import warn_if_much_is_left
from tpquant.nn.keep_in_float import modules_kept_in_float
from tpquant.nn.modules import Slot
from tpquant.nn.shards import groups_of, slot_region
from tpquant.nn.shared_inputs import share_inputs_
from tpquant.sharding.region import Region, with_local
from tpquant.tensor import reordering, rounding
from tpquant.tensor.from_torchao import adopted
from tpquant.tensor.quantized import QuantizedTensor, check_quantizable
from tpquant.tensor.shard_rounding import fitted_format, quantize_region

Filter = Callable[[nn.Module, str], bool]


@torch.no_grad()
def quantize_weights_(
    model: nn.Module, chosen: list[list[Slot]], config: Config, importance: Mapping[str, Tensor] | None = None
) -> None:
    """Replaces the chosen weights with quantized ones.

    `importance` weighs the errors of each input, by the name of a weight's first holder.
    """
    weights = list(zip(chosen, [slot_region(slots[0]) for slots in chosen], configs_for(model, chosen, config)))
    with failing_together(*groups_of(model)):
        check_adapters(model, chosen)
        pending = [(slots, region, config) for slots, region, config in weights if _needs_quantizing(slots[0], config)]
    formats = [
        fitted_format(_floats(first), region, _grid_for(first, config), format_of(config), first.fqn)
        for (first, *_), region, config in pending
    ]
    trimmer = Trimmer()
    for (slots, region, config), format in zip(pending, formats):
        first, input_importance = slots[0], (importance or {}).get(slots[0].fqn)
        local = quantize_region(_floats(first), region, _grid_for(first, config), format, input_importance)
        modules.replace(slots, nn.Parameter(with_local(first.get(), local), requires_grad=False))
        trimmer.passed(region.numel)
    share_inputs_(model)
    torch_private.refresh_fsdp(model)


@torch.no_grad()
def dequantize_weights_(model: nn.Module, requires_grad: bool | None = None) -> None:
    """Replaces each quantized weight, ours or torchao's, with its floats. By default `requires_grad` stays."""
    holders = modules.slots_by_parameter(model)
    weights = [(slots, adopted(_floats(slots[0]), slots[0].fqn)) for slots in holders]  # it raises before any change
    while weights:  # so that the codes are freed as the floats come
        slots, local = weights.pop()
        if isinstance(local, QuantizedTensor):
            old, floats = slots[0].get(), local.dequantize().contiguous()
            is_trained = old.requires_grad if requires_grad is None else requires_grad
            modules.replace(slots, nn.Parameter(with_local(old, floats), is_trained))
    torch_private.refresh_fsdp(model)


def is_quantized(weight: Tensor) -> bool:
    """Whether it is a `QuantizedTensor`, or a DTensor of one."""
    return isinstance(torch_private.stored_local(weight), QuantizedTensor)


def default_filter(model: nn.Module) -> Filter:
    kept_in_float = modules_kept_in_float(model)

    def is_chosen(module: nn.Module, fqn: str) -> bool:
        is_matmul = modules.is_linear(module) or modules.is_experts(module)
        is_pefts = modules.is_adapter_part(fqn) or "modules_to_save" in fqn.split(".")
        return is_matmul and fqn not in kept_in_float and not is_pefts

    return is_chosen


def warn_of_floats(model: nn.Module) -> None:
    warn_if_much_is_left(
        model,
        lambda slot: is_quantized(slot.get()),
        "in float",
        "Only linear layers and stacks of experts are quantized, and no router or module that is kept in float32",
    )


def chosen_weights(model: nn.Module, filter_fn: Filter | None) -> list[list[Slot]]:
    """Returns the holders of each weight to quantize, a chosen one first."""
    is_chosen = filter_fn or default_filter(model)
    chosen = {
        modules.join(fqn, name)
        for fqn, module in model.named_modules()
        for name in modules.weight_names(module)
        if is_chosen(module, fqn)
    }
    if not chosen:
        among = "filter_fn chose no linear layer, embedding or experts" if filter_fn else "it has no linear layer"
        raise ValueError(f"nothing to quantize in this {type(model).__name__}: {among}")
    holders = modules.slots_by_parameter(model)
    if computed := chosen - {slot.fqn for slots in holders for slot in slots}:
        raise ValueError(f"{min(computed)} is not a parameter; remove its parametrization or filter it out")
    holders = [sorted(slots, key=lambda slot: slot.fqn not in chosen) for slots in holders]
    return [slots for slots in holders if slots[0].fqn in chosen]


def configs_for(model: nn.Module, chosen: list[list[Slot]], config: Config) -> list[Config]:
    """Returns each chosen weight's config, which for an output head can be a wider one."""
    if config_for_head(config) == config:
        return [config] * len(chosen)
    owners: list[Any] = [module for module in model.modules() if modules.is_transformers_model(module)]
    heads = [owner.get_output_embeddings() for owner in owners]
    in_heads = {module for head in heads if isinstance(head, nn.Module) for module in head.modules()}

    def is_head(holders: list[nn.Module]) -> bool:
        is_tied_to_embedding = any(isinstance(module, nn.Embedding) for module in holders)
        return any(modules.is_linear(module) and (is_tied_to_embedding or module in in_heads) for module in holders)

    return [config_for_head(config) if is_head([slot.module for slot in slots]) else config for slots in chosen]


def _grid_for(slot: Slot, config: Config) -> Grid:
    grid = weight_grid(slot.get().ndim, block_of(config))
    *stack, rows, cols = grid.axes
    return Grid((*stack, cols, rows)) if modules.stores_transposed(slot.module) else grid


@torch.no_grad()
def _needs_quantizing(slot: Slot, config: Config) -> bool:
    local = torch_private.local_tensor(slot.get())
    wanted = format_of(config), _grid_for(slot, config)
    if isinstance(local, QuantizedTensor) and (local.format.as_configured(), local.grid.home()) == wanted:
        return False
    check_quantizable(local, slot.fqn)
    check_finite(local, slot.fqn)
    return True


def check_finite(tensor: Tensor, name: str) -> None:
    if not math.isfinite(rounding.largest_magnitude(tensor)):
        raise ValueError(f"{name} holds NaN or infinity, so it cannot be quantized")


def _floats(slot: Slot) -> Tensor:
    return torch_private.local_tensor(slot.get()).detach()


def quantized_part(local: Tensor, slot: Slot, region: Region, config: Config) -> Tensor:
    """Floats for this rank's part of the weight in `slot`, quantized. Every rank calls it."""
    grid = _grid_for(slot, config)
    return quantize_region(local, region, grid, fitted_format(local, region, grid, format_of(config), slot.fqn))


def check_can_write(floats: Tensor | None, like: QuantizedTensor, name: str) -> None:
    """Raises if the weight that `like` is a part of cannot take these whole floats. None stands for unseen ones."""
    reordering.check_takes_floats(like, name)
    if floats is None:
        return
    whole = Region(tuple(floats.shape), tuple(((0, size),) for size in floats.shape), ())
    if fitted_format(floats.to(like.dtype), whole, like.grid.home(), like.format, name) != like.format:
        raise ValueError(f"{name} is now too large or too small for exact sums over groups; give it int8-exact")


def converted_like(local: Tensor, region: Region, like: Tensor, name: str, is_finite: bool = False) -> Tensor:
    """Floats for this rank's part of a weight, quantized if that weight, `like`, is. Every rank calls it.

    `is_finite` says that the caller has checked, which saves reading them once more.
    """
    if isinstance(local, QuantizedTensor) or not isinstance(like, QuantizedTensor):
        return local
    with failing_together(*region.groups):
        check_quantizable(local, name)
        reordering.check_takes_floats(like, name)
        local = local.to(local.device if like.is_meta else like.device, like.dtype)
        if not is_finite:
            check_finite(local, name)
    grid = like.grid.home()
    return quantize_region(local, region, grid, fitted_format(local, region, grid, like.format, name))
