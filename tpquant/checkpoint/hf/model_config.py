"""Turns the fields of a config.json into transformers' config, and finds the class of its model."""

import json
import logging
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from tpquant.checkpoint.io.file_names import CONFIG
from tpquant.checkpoint.io.hub import Repository
from tpquant.checkpoint.io.json_files import read_json

_SCHEME_KEYS = ("quantization_config", "compression_config")
# Some writers keep the scheme in a file of its own.
SCHEME_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
# A config builds a module, a list entry or a row of a table for each of these. No real model nears the limits.
_COUNT_LIMITS = {
    re.compile(r"(.*_)?(layers|depths?)|(.*_)?(num|n)_(\w+_)?(layer|blocks?|stages)"): 2048,
    re.compile(r"(.*_)?(num|n)_(\w+_)?experts|.*_experts?_num"): 65_536,
    re.compile(r"(.*_)?(heads?|groups?|per_tok(en)?|top_?k)"): 65_536,
    re.compile(r"(.*_)?(head_(dim|size)|d_(kv|head|conv)|kv_channels|rotary_dim|conv_kernel)|chunk_size"): 65_536,
    re.compile(r"(.*_)?(state_size|d_state)|mamba_chunk_size"): 4096,
    re.compile(r"max_seq_len|n_positions|n_ctx"): 1 << 21,
    re.compile(r"num_labels"): 1_000_000,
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


def quantization_scheme(folder: Path, fields: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the quantization config, or nothing for floats. A multimodal model may have it in `text_config`."""
    for holder in (fields, fields.get("text_config")):
        for key in _SCHEME_KEYS:
            if isinstance(holder, Mapping) and holder.get(key):
                if not isinstance(holder[key], Mapping):
                    raise ValueError(f"{key} in config.json must be a JSON object; got {holder[key]!r:.80}")
                return holder[key]
    for name, method in SCHEME_FILES.items():
        if fields and (folder / name).exists():
            described = read_json(folder / name)
            inner = described.get("quantization")
            return {"quant_method": method, **(inner if isinstance(inner, Mapping) else described)}
    return {}


def parse(repository: Repository, fields: Mapping[str, Any], trust_remote_code: bool) -> tuple[Any, Any]:
    """Returns the config, as that of a float model, and the model's class."""
    transformers, file = import_transformers(), repository.folder / CONFIG
    options = repository.options
    _check_counts(fields, file)
    runs_remote_code = trust_remote_code and "auto_map" in fields
    if not runs_remote_code and str(fields.get("model_type")) not in transformers.CONFIG_MAPPING:
        remedy = (
            "it needs the checkpoint's own code: pass trust_remote_code=True to run that"
            if "auto_map" in fields
            else "upgrade transformers, or pass your own module as model="
        )
        raise ValueError(f"{file} has the unknown model_type {fields.get('model_type')!r}; {remedy}")
    try:
        if runs_remote_code:
            config = transformers.AutoConfig.from_pretrained(
                repository.root, subfolder=options.subfolder, trust_remote_code=True, **options.access
            )
        else:
            config = _config_from(fields)
    except ImportError:
        raise
    except Exception as error:
        raise ValueError(f"transformers cannot read {file}: {error}") from error
    for holder in (config, getattr(config, "text_config", None)):
        for key in _SCHEME_KEYS:
            getattr(holder, "__dict__", {}).pop(key, None)
    vars(config).pop("transformers_weights", None)  # it is true of this repository alone
    config.name_or_path = str(repository.folder)
    named = getattr(transformers, str((config.architectures or ["_"])[0]), None)
    if not runs_remote_code and isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
        return config, named
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    if runs_remote_code and auto.__name__ in fields["auto_map"]:
        return config, _remote_class(auto, fields["auto_map"][auto.__name__], repository)
    with torch.device("meta"):  # an auto class says what it stands for only by building one
        model = auto.from_config(config, trust_remote_code=trust_remote_code)
    return model.config, type(model)


def _remote_class(auto: Any, reference: str, repository: Repository) -> Any:
    """Imports the model's class from the checkpoint's code, as an auto class does."""
    from transformers.dynamic_module_utils import get_class_from_dynamic_module
    from transformers.models.auto.auto_factory import add_generation_mixin_to_remote_model

    model_class = get_class_from_dynamic_module(reference, repository.root, **repository.options.access)
    model_class.register_for_auto_class(auto)
    return add_generation_mixin_to_remote_model(model_class)


def _config_from(fields: Mapping[str, Any]) -> Any:
    # Only from a file does transformers decode infinities and map old model types. The original may have a BOM.
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "config.json").write_text(json.dumps(fields))
        return import_transformers().AutoConfig.from_pretrained(scratch, trust_remote_code=False)


def _check_counts(fields: Mapping[str, Any], file: Path) -> None:
    for key, count in _numbers(fields, ""):
        for pattern, limit in _COUNT_LIMITS.items():
            if count > limit and pattern.fullmatch(key):
                raise ValueError(f"{file} has {key} of {count:,}, but tpquant takes at most {limit:,}")


def _numbers(value: Any, key: str) -> Iterator[tuple[str, float]]:
    """Yields each number, with the nearest key above it."""
    if isinstance(value, int | float):
        yield key, value
    elif isinstance(value, Mapping | list):
        for inner_key, item in value.items() if isinstance(value, Mapping) else ((key, item) for item in value):
            yield from _numbers(item, inner_key)
