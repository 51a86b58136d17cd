"""Builds a transformers model with no weights, and matches a checkpoint's names to it."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tpquant.checkpoint.stored import Stacked, Stored

_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.weight")
_EXPERT_PARTS: dict[str, list[tuple[str, ...]]] = {
    "gate_up_proj": [("gate_proj", "up_proj"), ("w1", "w3")],
    "down_proj": [("down_proj",), ("w2",)],
}


def import_transformers() -> Any:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)  # it imports torchao if that is installed, which logs about its GPU kernels
    try:
        import transformers.modeling_utils
    except ImportError as error:
        raise ImportError(f"this needs transformers; install tpquant with its [models] extra ({error})") from error
    finally:
        logging.disable(before)
    return transformers


def build(folder: Path, fields: Mapping[str, Any], dtype: torch.dtype | None, trust_remote_code: bool) -> Any:
    """Parameters are on the meta device. Buffers are real, since checkpoints leave some of them out."""
    transformers = import_transformers()
    fields = {key: value for key, value in fields.items() if key not in ("quantization_config", "compression_config")}
    if trust_remote_code and "auto_map" in fields:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
    elif fields.get("model_type") in transformers.CONFIG_MAPPING:
        config = transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(fields)
    else:
        remedy = (
            "it needs the checkpoint's own code: pass trust_remote_code=True to run that"
            if "auto_map" in fields
            else "upgrade transformers, or pass your own module as model="
        )
        raise ValueError(f"{folder / 'config.json'} has the unknown model_type {fields.get('model_type')!r}; {remedy}")
    config.name_or_path = str(folder)
    dtype = dtype or config.dtype or torch.float32
    named = getattr(transformers, (config.architectures or [""])[0] or "_", None)
    hook = nn.modules.module.register_module_parameter_registration_hook(_on_meta)  # type: ignore[arg-type]
    try:
        if named is not None and not (trust_remote_code and "auto_map" in fields):
            model = named._from_config(config, dtype=dtype)
        else:
            model = transformers.AutoModelForCausalLM.from_config(
                config, dtype=dtype, trust_remote_code=trust_remote_code
            )
    finally:
        hook.remove()
    return model.eval()


def read_generation_config(model: Any, fields: Mapping[str, Any]) -> None:
    model.generation_config = import_transformers().GenerationConfig.from_dict(dict(fields))


def _on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
    return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)


def renamed(weights: Mapping[str, Stored], model: Any) -> dict[str, Stored]:
    """Adds each weight under today's name for it, with one tensor for each expert joined into stacks."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    renamings = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
    known = dict.fromkeys([*dict(model.named_parameters(remove_duplicate=False)), *dict(model.named_buffers())], True)
    result = {
        rename_source_key(name, renamings, [], model.base_model_prefix, known)[0]: w for name, w in weights.items()
    }
    experts: dict[str, dict[int, dict[str, Stored]]] = defaultdict(lambda: defaultdict(dict))
    for name, weight in result.items():
        if match := _EXPERT.fullmatch(name):
            experts[match[1]][int(match[2])][match[3]] = weight
    for module, by_index in experts.items():
        for stack, choices in _EXPERT_PARTS.items():
            for parts in choices:
                if all(part in by_index[index] for index in range(max(by_index) + 1) for part in parts):
                    result[f"{module}.{stack}"] = Stacked(
                        [[by_index[i][part] for part in parts] for i in range(len(by_index))]
                    )
    return {**result, **weights}
