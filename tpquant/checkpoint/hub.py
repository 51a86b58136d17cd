"""Finds a model's files, on disk or on the Hugging Face hub."""

import os
from pathlib import Path
from typing import Any

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]


def model_folder(source: str | os.PathLike, *, weights: bool = True) -> Path:
    path = Path(source).expanduser()
    if path.is_dir():
        return path
    name = os.fspath(source)
    if path.exists():
        raise NotADirectoryError(f"{name} is a file; pass the folder that holds the model")
    if not isinstance(source, str) or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise FileNotFoundError(f"there is no folder {name}")
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class LateBar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            # Nothing for a model that is already in the cache.
            super().__init__(*args, **options | {"delay": 2, "leave": False})

    patterns = _SMALL_FILES + ["model*.safetensors"] * weights
    try:
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"], tqdm_class=LateBar))
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(
            f"{name!r} is neither a folder nor a model that the Hugging Face hub would give: {reason}"
        ) from error
