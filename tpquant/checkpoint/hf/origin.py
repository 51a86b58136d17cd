"""Records the folder that a model was read from, so that `save` copies that model's tokenizer and no other.

A model's `name_or_path` cannot tell: it leaves out the revision, the subfolder, the cache and the working directory.
"""

import contextlib
import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from tpquant.checkpoint.hf import auxiliary_files
from tpquant.checkpoint.io.file_names import CHAT_TEMPLATES, CONFIG, TOKENIZER_CONFIG
from tpquant.checkpoint.io.paths import holds_weights_of, is_in_hub_cache
from tpquant.checkpoint.io.weight_files import weight_files
from tpquant.nn.state import state_of, update_state


class SourceFiles(NamedTuple):
    """The files of the tokenizer, the processor and the like that a model came with."""

    contents: dict[str, bytes]  # by path in the folder
    tokenizer: set[str]  # which of them are the tokenizer's
    why_lost: str = ""  # if there may have been some, but they cannot be found for certain


def remember(model: Any, folder: Path, *, fetched: bool = True) -> None:
    """Records the folder, and the size and time of each file in it.

    Args:
        fetched: False if a hub repository's tokenizer has not been downloaded yet, and may be later.
    """
    folder = folder.resolve()
    paths = [*folder.glob("*"), *folder.glob(f"{CHAT_TEMPLATES}/*")]
    stamps = {path.relative_to(folder).as_posix(): _stamp(path) for path in paths}
    update_state(model, origin=(str(folder), stamps, fetched))


def is_known(model: Any) -> bool:
    return state_of(model).origin is not None


def came_from(model: Any, folder: Path) -> bool:
    """Whether the model was read from this folder, or through links to its weights."""
    return is_known(model) and holds_weights_of(folder, Path(state_of(model).origin[0]))


def still_holds(model: Any, folder: Path) -> bool:
    """Whether the folder has the very weight files that the model was read from."""
    if not came_from(model, folder):
        return False
    stamps = state_of(model).origin[1]
    return all(stamps.get(name) == _stamp(folder / name) for name in weight_files(folder))


def read_source_files(model: Any) -> SourceFiles:
    """Returns the files that were beside the model's weights when it was loaded. It makes no request."""
    if not is_known(model):
        name = model.config.name_or_path
        return SourceFiles({}, set(), f"tpquant did not see {name} being loaded" if name else "")
    path, stamps, fetched = state_of(model).origin
    folder = Path(path)

    def find(name: str) -> Path | None:
        file = folder / name
        was_recorded = "/" not in name or name.startswith(CHAT_TEMPLATES)
        # A commit's files never change, though more of them can arrive.
        is_new_download = name not in stamps and is_in_hub_cache(folder)
        if was_recorded and name != CONFIG and not is_new_download and stamps.get(name) != _stamp(file):
            raise OSError(f"{file} is not as it was when the model was loaded")
        return file if file.is_file() else None

    try:
        names = auxiliary_files.names(find)
        if links := sorted(name for name in names if not _stays_with_the_model(folder, name)):
            warnings.warn(f"not copying {', '.join(links)} from {folder}: links to other files outside", stacklevel=2)
        contents = {name: (folder / name).read_bytes() for name in sorted(names.difference(links))}
        found = SourceFiles(contents, auxiliary_files.tokenizer_names(find))
    except OSError as error:
        return SourceFiles({}, set(), str(error))
    if is_in_hub_cache(folder) and not fetched and found.contents.keys() <= {TOKENIZER_CONFIG}:
        return SourceFiles({}, set(), f"none has been downloaded to {folder}")
    return found


def _stays_with_the_model(folder: Path, name: str) -> bool:
    """Whether a file is in the folder, or links into the hub's cache or to the same file of another model."""
    file = (folder / name).resolve()
    return (
        file.is_relative_to(folder)
        or file.as_posix().endswith(f"/{name}")
        or any(parent.name == "blobs" for parent in file.parents)
    )


def _stamp(path: Path) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        status = os.stat(path)
        return status.st_size, status.st_mtime_ns
    return None
