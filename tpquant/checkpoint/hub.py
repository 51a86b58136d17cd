"""Finds a model's files, on disk or on the Hugging Face hub."""

import glob
import os
from pathlib import Path
from typing import Any

from tpquant.checkpoint import files

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
CHAT_TEMPLATES = "additional_chat_templates"


def model_folder(
    source: str | os.PathLike, *, weights: bool = True, code: bool = False, revision: str | None = None
) -> Path:
    """With `code`, a hub repository's Python files are fetched too. Nothing runs them here."""
    path, name = Path(source).expanduser(), os.fspath(source)
    if path.is_dir():
        if revision is not None:
            raise ValueError(f"{name} is a folder, which has no revision {revision!r}; a revision is for a hub id")
        return path
    if path.exists():
        raise NotADirectoryError(f"{name} is a file; pass the folder that holds the model")
    if not isinstance(source, str) or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise FileNotFoundError(f"there is no folder {name}")
    folder = _download(name, revision, _SMALL_FILES + ["*.py"] * code + [files.SINGLE] * weights, ["*/*"])
    commit, patterns = folder.name, [f"{CHAT_TEMPLATES}/*.jinja"]  # a branch may have moved on by now
    if weights and not (folder / files.SINGLE).exists():
        if (folder / files.INDEX).exists():
            patterns += map(glob.escape, set(files.read_index(folder).values()))
        else:
            _download(name, commit, ["*.safetensors"], ["*/*"])
    return _download(name, commit, patterns, [])


def _download(name: str, revision: str | None, wanted: list[str], unwanted: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError
    from huggingface_hub.utils import tqdm

    class LateBar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            # Nothing for a model that is already in the cache.
            super().__init__(*args, **options | {"delay": 2, "leave": False})

    try:
        return Path(
            snapshot_download(
                name, revision=revision, allow_patterns=wanted, ignore_patterns=unwanted, tqdm_class=LateBar
            )
        )
    except GatedRepoError as error:
        raise PermissionError(
            f"{name} is gated. Ask for access on its page on the Hugging Face hub, and then log in with "
            "`hf auth login` or by setting HF_TOKEN"
        ) from error
    except RevisionNotFoundError as error:
        raise FileNotFoundError(f"{name} has no branch, tag or commit {revision!r}") from error
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(
            f"{name!r} is neither a folder nor a model that the Hugging Face hub would give: {reason}"
        ) from error
