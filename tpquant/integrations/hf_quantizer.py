"""The quantizer behind transformers' `from_pretrained` and `save_pretrained`."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from tpquant import pickling
from tpquant._support import patches, torch_private
from tpquant.checkpoint import readers
from tpquant.checkpoint.io.safetensors_reader import read_headers
from tpquant.checkpoint.lazy.stored import Stored
from tpquant.checkpoint.lazy.views import quantization_of
from tpquant.checkpoint.readers.native import is_native
from tpquant.checkpoint.writers import native
from tpquant.comm.agreement import failing_together
from tpquant.formats.configs import Config, resolve
from tpquant.nn import modules
from tpquant.nn.shards import groups_of, slot_region
from tpquant.nn.shared_inputs import share_inputs_
from tpquant.nn.weights import (
    check_finite,
    chosen_weights,
    configs_for,
    default_filter,
    quantize_weights_,
    quantized_part,
    warn_of_floats,
)
from tpquant.parallel.state.state_dict import gather_slot
from tpquant.sharding.region import with_local
from tpquant.tensor import QuantizedTensor


class TransformersConfig(QuantizationConfigMixin):
    """A `quantization_config` for transformers.

    Args:
        config: A preset name or a config object, as for `quantize_`.
        modules_to_not_convert: Modules to leave in float, each by its full name or any run of that name's parts,
            such as "lm_head" or "layers.0". A tied weight stays in float if any of its holders is named.
    """

    def __init__(self, config: str | Config = "int8", modules_to_not_convert: Sequence[str] = ()) -> None:
        if isinstance(modules_to_not_convert, str):
            raise TypeError(f"modules_to_not_convert is a list of names; got {modules_to_not_convert!r}")
        self.quant_method = "tpquant"
        self.config: Config | None = resolve(config)
        self.modules_to_not_convert = list(modules_to_not_convert)

    def to_dict(self) -> dict[str, Any]:
        return native.quantization_config()  # the weights' files say how each is quantized

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **unused: Any) -> Any:
        stored = cls()
        stored.config = None
        return (stored, unused) if return_unused_kwargs else stored

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TransformersConfig) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"TransformersConfig({self.config}, {self.modules_to_not_convert})"


class Quantizer(HfQuantizer):
    is_trainable = is_compileable = True  # adapters train
    quantized_element_size = 1

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, device_map: Any = None, **unused: Any) -> None:
        places = {str(place) for place in device_map.values()} if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError("tpquant's weights cannot be offloaded; give a device_map with no disk or CPU part")
        if not self.pre_quantized and self.quantization_config.config is None:
            raise ValueError("pass quantization_config=tpquant.TransformersConfig(...), not a dict")

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: list[str], **unused: Any) -> None:
        self._match_stored(model, checkpoint_files) if self.pre_quantized else self._choose(model)

    def _match_stored(self, model: Any, checkpoint_files: list[str]) -> None:
        headers = [read_headers(Path(file)) for file in checkpoint_files]
        entries = {name: entry for found, _ in headers for name, entry in found.items()}
        metadata = {key: value for _, found in headers for key, value in found.items()}
        if not is_native(metadata):
            raise ValueError(f"the config says tpquant, but tpquant did not write {checkpoint_files[0]}")
        weights = readers.read_weights(entries, metadata, {})
        stored = {name: found for name, found in weights.items() if quantization_of(found)}
        shapes = {name: tuple(weight.shape) for name, weight in model.named_parameters(remove_duplicate=False)}
        # As for floats, a base model's checkpoint opens in a class with a head, and the other way round.
        prefix = f"{model.base_model_prefix}."
        self._stored: dict[str, Stored] = {}
        for name, found in stored.items():
            matches = [match for match in (name, prefix + name, name.removeprefix(prefix)) if match in shapes]
            if matches and shapes[matches[0]] != found.shape:
                raise ValueError(
                    f"{found} of shape {list(found.shape)} fits no weight of this {type(model).__name__}; "
                    "load it with the class that saved it"
                )
            self._stored |= dict.fromkeys(matches[:1], found)
        if stored and not self._stored:
            raise ValueError(f"no weight in {checkpoint_files[0]} is one of this {type(model).__name__}'s")
        self._names = set(self._stored)
        scales = {
            re.escape(f"{name}_{part}") for name in {*stored, *self._names} for part in ("scale", "extra", "g_idx")
        }
        patches.expect_stored_keys(model, scales)

    def _choose(self, model: Any) -> None:
        names = [f".{name}." for name, _ in model.named_modules()]
        for skipped in self.quantization_config.modules_to_not_convert:
            if not any(f".{skipped}." in name for name in names):
                raise ValueError(f"modules_to_not_convert has {skipped!r}, which matches no module")
        # Tied weights wait until transformers has tied them.
        self._tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        chosen = self._chosen_weights(model)
        configs = configs_for(model, chosen, self.quantization_config.config)
        self._configs = {slots[0].fqn: config for slots, config in zip(chosen, configs)}
        self._names = set(self._configs) - self._tied

    def _is_skipped(self, fqn: str) -> bool:
        return any(f".{name}." in f".{fqn}." for name in self.quantization_config.modules_to_not_convert)

    def _chosen_weights(self, model: Any) -> list[list[modules.Slot]]:
        by_default = default_filter(model)
        return chosen_weights(model, lambda module, fqn: by_default(module, fqn) and not self._is_skipped(fqn))

    def param_needs_quantization(self, model: Any, param_name: str, **unused: Any) -> bool:
        return param_name in self._names

    def get_quantize_ops(self) -> "Quantizer":
        return self

    @torch.no_grad()
    def convert(self, tensors: dict[str, Any], model: Any, full_layer_name: str, **unused: Any) -> dict[str, Tensor]:
        """Quantizes weights as they are read. Under tensor parallelism they are this rank's shards."""
        converted: dict[str, Tensor] = {}
        for name, value in tensors.items():
            local, name = value[0] if isinstance(value, list) else value, name if len(tensors) > 1 else full_layer_name
            if name in self._names:
                slot = modules.slot_named(model, name)
                region = slot_region(slot)
                with failing_together(*region.groups):
                    if local.shape != torch_private.stored_local(slot.get()).shape:
                        raise ValueError(f"{name} has shape {list(local.shape)}, which does not fit the model")
                    check_finite(local, name)
                local = quantized_part(local, slot, region, self._configs[name])
            converted[name] = nn.Parameter(local, requires_grad=name not in self._names)
        return converted

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any) -> list[Any]:
        from transformers.core_model_loading import WeightRenaming

        # Our files have the model's own names. The codes stand in for each weight until all is loaded.
        return [WeightRenaming("_qdata$", "")] if self.pre_quantized else weight_conversions

    def get_new_dtype(self, converter: Any, param: Any, dtype: torch.dtype | None) -> torch.dtype | None:
        is_fp8 = param.get_dtype().startswith("F8") if hasattr(param, "get_dtype") else param.itemsize == 1
        return None if is_fp8 else super().get_new_dtype(converter, param, dtype)

    @torch.no_grad()
    def _process_model_after_weight_loading(self, model: Any, **unused: Any) -> None:
        self._read_weights(model) if self.pre_quantized else self._finish_quantizing(model)

    def _read_weights(self, model: Any) -> None:
        for slots in modules.slots_by_parameter(model):
            if name := next((slot.fqn for slot in slots if slot.fqn in self._names), None):
                stand_in, stored, region = slots[0].get(), self._stored[name], slot_region(slots[0])
                ranges = region.ranges if region.groups else tuple(((0, size),) for size in stored.shape)
                local = stored.read(ranges).to(stand_in.device, model.config.dtype)
                modules.replace(slots, nn.Parameter(with_local(stand_in, local), requires_grad=False))
        del self._stored  # the quantizer stays on the model, and would carry these into a pickle
        share_inputs_(model)

    def _finish_quantizing(self, model: Any) -> None:
        # Only tied weights are left to do. Any other that is still a float is a new head, which is there to train.
        chosen = self._chosen_weights(model)
        tied = [slots for slots in chosen if slots[0].fqn in self._tied]
        wanted = [slots for slots in tied if not any(self._is_skipped(slot.fqn) for slot in slots)]
        quantize_weights_(model, wanted, self.quantization_config.config)
        for weight in model.parameters():
            if isinstance(torch_private.stored_local(weight), QuantizedTensor):
                weight.requires_grad_(False)
        if not self.quantization_config.modules_to_not_convert:
            warn_of_floats(model)

    @torch.no_grad()
    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):
            return None, {}  # only the adapter is saved
        holders = modules.stored_slots(model)
        state: dict[str, Tensor] = {}
        metadata = native.file_metadata(holders)
        writes = not any(group.rank for group in groups_of(model))
        for first, *_ in holders:
            whole = gather_slot(first)
            tensors, described = native.write(first.fqn, whole, None)
            state |= {name: tensor.cpu() for name, tensor in tensors.items()} if writes else {}
            metadata |= described
        patches.save_under_current_names(model)
        return state, metadata


pickling.register("tpquant", TransformersConfig=TransformersConfig)
pickling.register(Quantizer=Quantizer)
patches.register_with_transformers("tpquant", TransformersConfig, Quantizer)
