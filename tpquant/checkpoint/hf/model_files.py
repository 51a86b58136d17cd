"""The files that a transformers model in memory gives: its configs, and the code that it runs."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tpquant.checkpoint.io.file_names import CONFIG, GENERATION_CONFIG
from tpquant.formats.elements import dtype_name


def configs(model: Any, changes: Mapping[str, Any]) -> dict[str, bytes]:
    fields = json.loads(model.config.to_json_string())
    for key in ("quantization_config", "transformers_weights", "configuration_files"):
        fields.pop(key, None)  # it describes the files that the model came from
    fields |= {"architectures": [type(model).__name__.removeprefix("FSDP")], "dtype": dtype_name(model.dtype)}
    texts = {CONFIG: json.dumps(fields | dict(changes), indent=2) + "\n"}
    if getattr(model, "generation_config", None) is not None:
        texts[GENERATION_CONFIG] = model.generation_config.to_json_string()
    return {name: text.encode() for name, text in texts.items()}


def remote_code(model: Any) -> dict[str, bytes]:
    """Returns the code that `trust_remote_code` imported for this model, from transformers' own copy of it."""
    from transformers.dynamic_module_utils import get_relative_import_files
    from transformers.utils import TRANSFORMERS_DYNAMIC_MODULE_NAME

    imported = {cls.__module__ for cls in (*type(model).__mro__, type(model.config))}
    sources = [
        str(sys.modules[name].__file__) for name in imported if name.startswith(TRANSFORMERS_DYNAMIC_MODULE_NAME)
    ]
    files = [Path(file) for source in sources for file in (source, *get_relative_import_files(source))]
    return {file.name: file.read_bytes() for file in sorted(files)}
