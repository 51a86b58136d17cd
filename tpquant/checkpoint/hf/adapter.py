"""Adds a checkpoint's peft adapter to a model whose weights are not read yet, and knows peft's names for weights."""

import importlib.util
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from tpquant.checkpoint.hf import skeleton
from tpquant.checkpoint.io.json_files import read_json
from tpquant.checkpoint.io.safetensors_reader import read_headers
from tpquant.checkpoint.lazy.stored import Stored
from tpquant.nn import modules

# peft repeats these as it loads an adapter, and they take what they compute out of the base's weights.
_CHANGING_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq")
PREFIX = "base_model.model."  # of the names in a PeftModel


def add(model: Any, weights: Mapping[str, Stored], config_file: Path, weights_file: Path) -> dict[str, Stored]:
    """Injects the adapter's layers, unmerged, as `from_pretrained` does. Returns every weight's source by new name."""
    _check_model(model, config_file.parent)
    entries, _ = read_headers(weights_file)
    # transformers does not know DoRA's stored name for this, and would leave the magnitudes as they start.
    entries = {re.sub(r"(lora_magnitude_vector)$", r"\1.weight", name): entry for name, entry in entries.items()}
    matched = skeleton.add_adapter(model, weights, _read_config(config_file), entries)
    unfit = f"{weights_file} does not fit this {type(model).__name__} and {config_file.name}"
    if matched.misshapen:
        name, shape = min(matched.misshapen.items())
        raise ValueError(f"{unfit}: {name} has the shape {list(shape)}, not {list(model.get_parameter(name).shape)}")
    if matched.unexpected:
        raise ValueError(f"{unfit}: nothing would use {min(matched.unexpected)}")
    for slots in modules.stored_slots(model):
        if slots[0].fqn not in matched.sources:
            raise ValueError(f"{unfit}: it lacks {slots[0].fqn}")
    return matched.sources


def name_in_base(name: str) -> str:
    """Returns the name that a weight had before peft wrapped its layer and its model."""
    if modules.is_adapter_part(name):  # the adapters of one module's parameters are nested, and differ only in depth
        return name.removeprefix(PREFIX)
    return _without(name, "base_layer", "original_module").removeprefix(PREFIX)


class SlotsByPeftName:
    """Finds a model's weights by their names in a PeftModel, its base, or the state dict of the active adapter.

    The model itself may be a PeftModel, a transformers model with an adapter in it, or have no adapter.
    """

    def __init__(self, model: nn.Module, slots: Mapping[str, modules.Slot]) -> None:
        self._in_base = {name_in_base(name): slot for name, slot in slots.items()}
        layers: list[Any] = [layer for layer in model.modules() if type(layer).__module__.startswith("peft.")]
        active = {name for layer in layers for name in getattr(layer, "active_adapters", ())}
        self._in_adapter: dict[str, modules.Slot] = {}
        for name, slot in slots.items():
            if len(active) == 1 and active <= {*name.split(".")}:
                key = _without(name, *active, "modules_to_save").removeprefix(PREFIX)
                self._in_adapter[key] = self._in_adapter[_without_doras_suffix(key)] = slot
        self._are_an_adapters = False

    def note(self, names: Iterable[str]) -> None:
        """Looks at the names to come. One in `modules_to_save` means the trained copy among an adapter's names."""
        self._are_an_adapters |= any(name in self._in_adapter and name not in self._in_base for name in names)

    def get(self, name: str) -> modules.Slot | None:
        in_adapter, in_base = self._in_adapter.get(name.removeprefix(PREFIX)), self._in_base.get(name_in_base(name))
        return (in_adapter or in_base) if name.startswith(PREFIX) or self._are_an_adapters else (in_base or in_adapter)


def _without_doras_suffix(name: str) -> str:
    return re.sub(r"(lora_magnitude_vector)\.weight$", r"\1", name)


def _without(name: str, *parts: str) -> str:
    return ".".join(part for part in name.split(".") if part not in parts)


def _check_model(model: Any, folder: Path) -> None:
    is_plain = all(type(weight) is nn.Parameter and (weight.is_meta or weight.is_cpu) for weight in model.parameters())
    if not (hasattr(type(model), "load_adapter") and is_plain) or hasattr(model, "peft_config"):
        raise ValueError(
            f"{folder} holds a peft adapter, so model= must be a transformers model on the CPU or the meta device, and "
            "not yet sharded, quantized or adapted. To go without the adapter, pass the base's .safetensors file"
        )


def _read_config(file: Path) -> Any:
    if not importlib.util.find_spec("peft"):
        raise ImportError(f"{file.parent} holds a peft adapter; install peft to load it")
    import peft

    start = str(read_json(file).get("init_lora_weights"))
    if start.lower().startswith(_CHANGING_THE_BASE):
        raise NotImplementedError(
            f"{file} has init_lora_weights={start!r}, which changes the base's weights. Save the adapter as a plain "
            "LoRA, with peft's path_initial_model_for_weight_conversion, or merge it"
        )
    try:
        config = peft.PeftConfig.from_pretrained(str(file.parent))
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"peft cannot read {file}: {error!r}") from error
    if config.is_prompt_learning or config.is_adaption_prompt or getattr(config, "alora_invocation_tokens", None):
        raise NotImplementedError(
            f"{file} is an adapter that works only within a PeftModel; load the base model, and then the adapter "
            "with peft.PeftModel.from_pretrained"
        )
    return config
