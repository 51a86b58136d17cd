"""The files that go beside a transformers model's weights: its configs, its tokenizer and its own code."""

import json
import warnings
from collections.abc import Mapping
from typing import Any

from tpquant.checkpoint.hub import CHAT_TEMPLATES, model_folder
from tpquant.formats.elements import dtype_name

CONFIG, GENERATION_CONFIG, TOKENIZER_CONFIG = "config.json", "generation_config.json", "tokenizer_config.json"
_TOKENIZER_FILES = (
    "*token*.json",
    "*.model",
    "*.tiktoken",
    "vocab.*",
    "merges.txt",
    "chat_template.*",
    f"{CHAT_TEMPLATES}/*.jinja",
    "*processor_config.json",
)


def configs(model: Any, changes: Mapping[str, Any]) -> dict[str, bytes]:
    fields = json.loads(model.config.to_json_string())
    fields.pop("quantization_config", None)
    fields |= {"architectures": [type(model).__name__.removeprefix("FSDP")], "dtype": dtype_name(model.dtype)}
    texts = {CONFIG: json.dumps(fields | dict(changes), indent=2) + "\n"}
    if getattr(model, "generation_config", None) is not None:
        texts[GENERATION_CONFIG] = model.generation_config.to_json_string()
    return {name: text.encode() for name, text in texts.items()}


def from_origin(model: Any, *, with_tokenizer: bool) -> dict[str, bytes]:
    """What is copied from where the model came from, by its path in the folder."""
    if not model.config.name_or_path:
        return {}
    has_own_code = bool(getattr(model.config, "auto_map", None))
    try:
        origin = model_folder(model.config.name_or_path, weights=False, code=has_own_code)
    except OSError as error:
        warnings.warn(f"saving without a tokenizer: {error}", stacklevel=2)
        return {}
    patterns = [*_TOKENIZER_FILES * with_tokenizer, *["*.py"] * has_own_code]
    found = {file for pattern in patterns for file in origin.glob(pattern) if file.is_file()}
    return {file.relative_to(origin).as_posix(): file.read_bytes() for file in sorted(found)}
