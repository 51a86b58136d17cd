"""Quantizes a model's weights in place, whole or already sharded."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tpquant._support import modules, torch_private
from tpquant._support.delicate import delicate_modules
from tpquant._support.heap import Trimmer
from tpquant._support.leftovers import warn_if_much_is_left
from tpquant._support.modules import Slot
from tpquant.comm.agreement import failing_together
from tpquant.comm.collectives import all_max
from tpquant.formats import casts
from tpquant.formats.configs import Config, block_of, format_of, resolve
from tpquant.formats.format import Format
from tpquant.formats.grid import Grid, weight_grid
from tpquant.sharding import maxima
from tpquant.sharding.region import Region, groups_of, slot_region, with_local
from tpquant.tensor import rounding
from tpquant.tensor.linear.sibling_hooks import share_inputs_
from tpquant.tensor.quantized import QuantizedTensor, check_quantizable, from_parts

M = TypeVar("M", bound=nn.Module)
Filter = Callable[[nn.Module, str], bool]


def quantize_(model: M, config: str | Config = "int8", filter_fn: Filter | None = None) -> M:
    """Replaces weights with frozen `QuantizedTensor`s, in place, and returns the model.

    On a sharded model every rank must call this, and gets the codes and scales that quantizing first would
    have given. If it raises, the model is unchanged.

    Args:
        config: A preset name, a config object, or one of torchao's int8 and float8 configs.
        filter_fn: `filter_fn(module, fqn)` chooses among linear layers, embeddings and stacks of experts.
            By default it takes all but embeddings, LoRA adapters, routers, and modules that the model keeps in
            float32. A tied weight is quantized if any holder is chosen.
    """
    config = resolve(config)
    if not isinstance(model, nn.Module):
        raise TypeError(f"quantize_ takes an nn.Module; for a {type(model).__name__} see QuantizedTensor.from_float")
    torch_private.reshard_fsdp(model)
    quantize_weights_(model, chosen_weights(model, filter_fn), config)
    if filter_fn is None:
        warn_of_floats(model)
    return model


def quantize_weights_(model: nn.Module, chosen: list[list[Slot]], config: Config) -> None:
    regions = [slot_region(slots[0]) for slots in chosen]
    with failing_together(*groups_of(model)):
        pending = [(slots, region) for slots, region in zip(chosen, regions) if _needs_quantizing(slots[0], config)]
    trimmer = Trimmer()
    for slots, region in pending:
        _replace(slots, region, config)
        trimmer.passed(region.numel)
    share_inputs_(model)
    torch_private.refresh_fsdp(model)


def default_filter(model: nn.Module) -> Filter:
    delicate = delicate_modules(model)

    def is_chosen(module: nn.Module, fqn: str) -> bool:
        has_products = modules.is_linear(module) or modules.is_experts(module)
        return has_products and fqn not in delicate and not modules.is_adapter_part(fqn)

    return is_chosen


def warn_of_floats(model: nn.Module) -> None:
    warn_if_much_is_left(
        model,
        lambda slot: isinstance(torch_private.stored_local(slot.get()), QuantizedTensor),
        "in float",
        "Only linear layers and stacks of experts are quantized, and no router or module that is kept in float32",
    )


def chosen_weights(model: nn.Module, filter_fn: Filter | None) -> list[list[Slot]]:
    """The holders of each weight to quantize, a chosen one first."""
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


def _grid_for(slot: Slot, config: Config) -> Grid:
    grid = weight_grid(slot.get().ndim, block_of(config))
    *stack, rows, cols = grid.axes
    return Grid((*stack, cols, rows)) if modules.stores_transposed(slot.module) else grid


@torch.no_grad()
def _needs_quantizing(slot: Slot, config: Config) -> bool:
    local = torch_private.local_tensor(slot.get())
    wanted = format_of(config), _grid_for(slot, config)
    if isinstance(local, QuantizedTensor) and (local.format, local.grid.home()) == wanted:
        return False
    check_quantizable(local, slot.fqn)
    check_finite(local, slot.fqn)
    return True


def check_finite(tensor: Tensor, name: str) -> None:
    if tensor.numel() and not tensor.is_meta and not torch.stack(tensor.aminmax()).float().isfinite().all():
        raise ValueError(f"{name} holds NaN or infinity, so it cannot be quantized")


@torch.no_grad()
def _replace(slots: list[Slot], region: Region, config: Config) -> None:
    old = slots[0].get()
    local = quantized_part(torch_private.local_tensor(old).detach(), slots[0], region, config)
    modules.replace(slots, nn.Parameter(with_local(old, local), requires_grad=False))


def quantized_part(local: Tensor, slot: Slot, region: Region, config: Config) -> Tensor:
    """Floats for this rank's part of the weight in `slot`, quantized. Every rank calls it."""
    return quantize_region(local, region, _grid_for(slot, config), format_of(config), slot.fqn)


def converted_like(local: Tensor, region: Region, like: Tensor, name: str) -> Tensor:
    """Floats for this rank's part of a weight, quantized if that weight, `like`, is. Every rank calls it."""
    if isinstance(local, QuantizedTensor) or not isinstance(like, QuantizedTensor):
        return local
    with failing_together(*region.groups):
        check_quantizable(local, name)
        local = local.to(local.device if like.is_meta else like.device, like.dtype)
        check_finite(local, name)
    return quantize_region(local, region, like.grid.home(), like.format, name)


def quantize_region(local: Tensor, region: Region, grid: Grid, format: Format, name: str) -> Tensor:
    """This rank's part of the quantized whole, whose grid is `grid`. Ranks exchange only cut blocks' maxima."""
    if not grid.axes[-1].is_input and grid.axes[-2].is_input:
        # Inputs go last in memory, where the kernels want them.
        *stack, cols, rows = grid.axes
        return quantize_region(local.mT, region.transposed(), Grid((*stack, rows, cols)), format, name).mT.detach()
    boxes, pieces = zip(*region.boxes(local))
    grids = [grid.cut_to(region.shape, box)[0].copied() for box in boxes]
    absmaxes = [casts.block_absmax(piece, own_grid.blocking) for piece, own_grid in zip(pieces, grids)]
    if not local.is_meta:
        maxima.over_region(absmaxes, list(boxes), region, grid)
    parts = [
        rounding.rounded(piece, absmax, own_grid, format) for piece, absmax, own_grid in zip(pieces, absmaxes, grids)
    ]
    quantized = region.joined([from_parts(codes, scales, format, local.dtype) for codes, scales in parts])
    if rounding.may_lose_rows(grid) and not local.is_meta:
        rounding.warn_of_lost_rows(_whole_nonzero_rows(local, quantized, region), name)
    return quantized


def _whole_nonzero_rows(floats: Tensor, quantized: Any, region: Region) -> Tensor:
    whole = floats.new_zeros((2, *region.shape[:-1]), dtype=torch.int32)
    rows = Region(tuple(whole.shape), (((0, 2),), *region.ranges[:-1]), ())
    for box, own in rows.boxes(rounding.nonzero_rows(floats, quantized.codes)):
        whole[tuple(slice(*edges) for edges in box)] = own
    for group in region.groups:
        whole = all_max(whole, group)
    return whole.bool()
