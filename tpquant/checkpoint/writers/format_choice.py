"""Decides whether a model can be written as compressed-tensors, so that transformers and vLLM open it rightly."""

import copy
import inspect
import re
from typing import Any

import torch
from torch import nn

from tpquant._support import torch_private
from tpquant.checkpoint.hf import skeleton
from tpquant.checkpoint.writers import compressed_tensors, native
from tpquant.nn import modules
from tpquant.nn.modules import Slot
from tpquant.nn.shards import slot_region
from tpquant.tensor import QuantizedTensor
from tpquant.tensor.from_torchao import adopted

ConfigGroups = dict[str, dict[str, Any]]  # each weight's compressed-tensors config group, by the weight's name


def quantized_weight(slots: list[Slot]) -> QuantizedTensor | None:
    local = adopted(torch_private.stored_local(slots[0].get()), slots[0].fqn)
    return local if isinstance(local, QuantizedTensor) else None


def has_quantized_weight(holders: list[list[Slot]]) -> bool:
    return any(quantized_weight(slots) is not None for slots in holders)


def compressed_tensors_groups(model: nn.Module, holders: list[list[Slot]]) -> ConfigGroups:
    """Returns each quantized weight's config group, or nothing unless the format can hold them all.

    An embedding that is tied to a head gets no group.
    """
    groups: ConfigGroups = {}
    for slots in holders:
        if (weight := quantized_weight(slots)) is None:
            continue
        if not all(modules.is_plain_linear(s.module) or isinstance(s.module, nn.Embedding) for s in slots):
            return {}
        layers = [slot for slot in slots if not isinstance(slot.module, nn.Embedding)]
        format = weight.format if layers else weight.format._replace(activations=None, static_scale=None)
        group = compressed_tensors.describe(format, native.layout_of(weight)[0], slot_region(slots[0]).shape)
        if group is None or any(modules.is_conv1d(slot.module) for slot in slots):
            return {}
        if weight.packing is not None and not (layers and _has_one_outer_scale_at_most(weight)):
            return {}
        if not layers and compressed_tensors.is_packed_group(group):
            group |= {"format": "naive-quantized"}  # transformers cannot build an embedding whose weight is packed
        groups |= {slot.fqn: group for slot in layers or slots}
    is_transformers = hasattr(model, "base_model_prefix")
    return groups if not (groups and is_transformers) or _transformers_opens(model, holders, groups) else {}


def config_changes(model: nn.Module, holders: list[list[Slot]], groups: ConfigGroups) -> dict[str, Any]:
    if not groups:
        return {"quantization_config": native.quantization_config()} if has_quantized_weight(holders) else {}
    by_module = {name.removesuffix(".weight"): group for name, group in groups.items()}
    layers = [modules.plain_name(name) for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    scheme = compressed_tensors.scheme_of(by_module, ignored=[name for name in layers if name not in by_module])
    if _loads_as_floats(model, groups):
        scheme |= {"dequantize": True}
    else:
        for group in scheme["config_groups"].values():
            group["targets"] += _targets_in_base_model(model, group["targets"])
    return {"quantization_config": scheme} | _untying(holders, groups)


def _loads_as_floats(model: Any, groups: ConfigGroups) -> bool:
    """Whether to have transformers decompress the weights as it reads them, which it can for a single scheme.

    Otherwise it waits for the model's first call, which sentence-transformers bypasses, and makes bfloat16 of MX
    weights in any model. But only that way does it round activations.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping

    if any(len(conversion.target_patterns) > 1 for conversion in get_model_conversion_mapping(model)):
        return False  # it cannot decompress in a model whose published weights it splits
    if _are_mixed(groups) or any("weight" in name.removesuffix("weight") for name, _ in model.named_parameters()):
        return False  # it finds a weight's parts by that word, wherever it is in a name
    first = next(iter(groups.values()))
    gets_wrong_dtype = first["format"].startswith("mx") and model.dtype != torch.bfloat16
    return not first["input_activations"] or _is_headless(model) or gets_wrong_dtype


def _targets_in_base_model(model: Any, names: list[str]) -> list[str]:
    """Returns a pattern for the same layers in `AutoModel`, which would otherwise take their codes for weights."""
    prefix = f"{model.base_model_prefix}."
    inner = [re.escape(name.removeprefix(prefix)) for name in names if name.startswith(prefix)]
    return [f"re:({re.escape(prefix)})?({'|'.join(inner)})$"] if inner else []


def _are_mixed(groups: ConfigGroups) -> bool:
    first, *others = groups.values()
    return any(group != first for group in others)


def _is_headless(model: nn.Module) -> bool:
    return getattr(model, "base_model", None) is model


def _untying(holders: list[list[Slot]], groups: ConfigGroups) -> dict[str, Any]:
    """Returns the config change that unties a quantized head, which other readers cannot tie."""
    for slots in holders:
        if any(slot.fqn in groups for slot in slots) and len(slots) > 1 and any(map(_is_embedding, slots)):
            return {"tie_word_embeddings": False}
    return {}


def _has_one_outer_scale_at_most(weight: QuantizedTensor) -> bool:
    """Whether the weight has at most one outer scale. A fused weight can have one from each of its layers."""
    outer = weight.extra if weight.scales.has_outer_scale else None
    return outer is None or outer.is_meta or len(outer.unique()) <= 1


def _is_embedding(slot: Slot) -> bool:
    return isinstance(slot.module, nn.Embedding)


def _transformers_opens(model: Any, holders: list[list[Slot]], groups: ConfigGroups) -> bool:
    """Tries on a model with no weights what transformers will do with these layers."""
    from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

    if _is_headless(model) and _are_mixed(groups):
        return False  # sentence-transformers could not run it
    if any(type(module).__name__ in MODULES_TO_PATCH_FOR_QUANTIZATION for module in model.modules()):
        return False  # it would swap these for modules with other parameters
    model_class = skeleton.class_of(model)
    if model_class is None:
        return True
    config = copy.deepcopy(model.config)
    if _untying(holders, groups):
        if "tie_word_embeddings" in inspect.getsource(model_class.forward):
            return False  # some models scale their logits only if they are tied
        config = type(config).from_dict(config.to_dict() | _untying(holders, groups))
    vars(config).pop("quantization_config", None)
    # Not through `from_pretrained`, whose patches would reach the program's other threads during a background save.
    with torch.device("meta"):
        reopened = model_class(config)
    if any(name in groups for pair in reopened.all_tied_weights_keys.items() for name in pair):
        return False
    for name, group in groups.items():
        if compressed_tensors.is_packed_group(group):
            torch_private.own_parameters(reopened.get_submodule(name.removesuffix(".weight"))).pop("weight", None)
    try:
        skeleton.initialize_again(reopened)
    except AttributeError:
        return False  # the model's own code looks for a weight that packing has taken away
    return True
