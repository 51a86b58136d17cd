"""Merges peft's adapters into a quantized, straight-through or sharded base.

peft still does the merging, on whole floats. The result stays in float: an adapter's changes are mostly smaller than a
step between two codes, so quantizing again would round much of its effect away.
"""

import contextlib
import inspect
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from tpquant._support import patches, torch_private
from tpquant.checkpoint import adapter_base
from tpquant.comm.group import exchange
from tpquant.nn import modules
from tpquant.nn.shards import groups_of, mark_of, slot_region
from tpquant.nn.weights import is_quantized
from tpquant.parallel.state import adapters
from tpquant.parallel.state.state_dict import gather_slot
from tpquant.parallel.styles.base import site_of
from tpquant.quantize import dequantize_, is_low_precision
from tpquant.training.convert import round_weights_

_LEAST_KEPT = 0.95  # of an adapter's changes, after they are rounded to a half-precision dtype


def _merge_and_unload(merge_and_unload: Any, tuner: Any, args: Any, kwargs: Any) -> Any:
    model = tuner.model
    was_rounded = is_low_precision(model)
    if not (was_rounded or _is_sharded(model)):
        return _without_its_name(merge_and_unload(*args, **kwargs))
    names = inspect.signature(merge_and_unload).bind(*args, **kwargs).arguments.get("adapter_names")
    adapters.follow_waiting(model)
    round_weights_(model)  # the adapter has learned on the rounded ones
    dequantize_(model)
    _untie_adapted_weights(model)
    if (kept := _share_kept(model, names)) < _LEAST_KEPT:
        warnings.warn(
            f"the merged model is in float32, since half precision would keep only {kept:.0%} of the adapter's changes",
            stacklevel=2,
        )
        model.float()
    merged = merge_and_unload(*args, **kwargs)
    if modules.is_transformers_model(merged) and getattr(merged.config, "tie_word_embeddings", False):
        head = merged.get_output_embeddings()  # peft compares addresses, which DTensors lack
        merged.config.tie_word_embeddings = head is None or head.weight is merged.get_input_embeddings().weight
    if was_rounded and modules.is_transformers_model(merged):
        setattr(merged.config, adapter_base.MERGED, True)
    return _without_its_name(merged)


def _unload(unload: Any, tuner: Any, args: Any, kwargs: Any) -> Any:
    is_merged = any(getattr(layer, "merged", False) for layer in _adapted_layers(tuner.model))
    model = unload(*args, **kwargs)
    return _without_its_name(model) if is_merged else model


def _without_its_name(merged: Any) -> Any:
    """Keeps a later adapter from naming the unmerged checkpoint as its base. The tokenizer's origin is still that."""
    if modules.is_transformers_model(merged):
        merged.name_or_path = ""
    return merged


def _is_sharded(model: nn.Module) -> bool:
    return any(map(site_of, model.modules()))


def _adapted_layers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(type(module), "get_base_layer")]


def _untie_adapted_weights(model: nn.Module) -> None:
    """Gives each adapted layer a weight of its own. An adapter on a head would otherwise change the embedding too."""
    adapted = {layer.get_base_layer() for layer in _adapted_layers(model)}
    for slots in modules.slots_by_parameter(model):
        for slot in [slot for slot in slots if slot.module in adapted][: len(slots) - 1]:
            setattr(slot.module, slot.attribute, nn.Parameter(slot.get().detach().clone(), slot.get().requires_grad))
    torch_private.refresh_fsdp(model)


@torch.no_grad()
def _share_kept(model: nn.Module, names: list[str] | None) -> float:
    """Returns how much of LoRA's changes would outlast the rounding of each sum to half precision."""
    kept = total = 0.0
    for layer in _adapted_layers(model):
        known = [*getattr(layer, "lora_A", ()), *getattr(layer, "lora_embedding_A", ())]
        chosen = [name for name in names or layer.active_adapters if name in known]
        base, attribute = layer.get_base_layer(), getattr(layer, "parameter_name", "weight")
        if not chosen or attribute not in modules.weight_names(base) or getattr(base, attribute).itemsize > 2:
            continue
        with _whole_parameters(layer):
            weight = getattr(base, attribute)
            change = torch.stack([layer.get_delta_weight(name).float() for name in chosen]).sum(0)
            kept += (((weight + change).to(weight.dtype).float() - weight) * change).sum().item()
            total += change.square().sum().item()
    share = kept / total if total else 1.0
    for group in groups_of(model):
        share = min(exchange(share, group))
    return share


@contextlib.contextmanager
def _whole_parameters(layer: nn.Module) -> Iterator[None]:
    """Gives a layer whole parameters meanwhile, and then writes this rank's part of each back. Every rank calls it."""
    shards = [
        (slot, slot.get(), slot_region(slot))
        for slots in modules.slots_by_parameter(layer)
        for slot in slots
        if (mark_of(slot) or isinstance(slot.get(), DTensor)) and not is_quantized(slot.get())
    ]
    wholes = [nn.Parameter(gather_slot(slot), requires_grad=False) for slot, _, _ in shards]
    for (slot, _, _), whole in zip(shards, wholes):
        setattr(slot.module, slot.attribute, whole)
    try:
        yield
        with torch.no_grad():
            for slot, shard, region in shards:
                torch_private.local_tensor(shard).copy_(region.take(slot.get()))
    finally:
        for slot, shard, _ in shards:
            setattr(slot.module, slot.attribute, shard)


@contextlib.contextmanager
def _around_a_layers_merge(onload_layer: Any, instance: None, args: Any, kwargs: Any) -> Iterator[None]:
    layer = args[0] if args else kwargs["layer"]
    is_adapted = adapters.is_wrapper(layer) or hasattr(type(layer), "unload_and_optionally_merge_module")
    with (
        onload_layer(layer),
        _whole_parameters(layer) if is_adapted and _is_sharded(layer) else contextlib.nullcontext(),
    ):
        yield


def _merge_in_place(merge: Any, owner: nn.Module, args: Any, kwargs: Any) -> Any:
    """Refuses a merge that would leave the layers quantized, as one that is to be undone later must."""
    if any(is_low_precision(layer.get_base_layer()) for layer in _adapted_layers(owner)):
        raise NotImplementedError(
            "merging into layers that stay quantized would round much of the adapter's effect away. Call "
            "merge_and_unload, which gives a float model, or first tpquant.dequantize_"
        )
    adapters.follow_waiting(owner)
    return merge(*args, **kwargs)


patches.wrap_peft_merging(
    merge_and_unload=_merge_and_unload,
    unload=_unload,
    merge_in_place=_merge_in_place,
    around_a_layer=_around_a_layers_merge,
)
