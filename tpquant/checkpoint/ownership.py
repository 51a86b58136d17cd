"""Tells the files of an earlier checkpoint of ours from whatever else a folder holds."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from tpquant.checkpoint import files
from tpquant.checkpoint.companions import CONFIG, GENERATION_CONFIG
from tpquant.checkpoint.formats import own

_FILES_KEY = "tpquant_files"


def metadata_for(contents: Mapping[str, bytes]) -> dict[str, str]:
    """Records the files beside the weights. One that has changed since is the user's."""
    return {_FILES_KEY: json.dumps({name: _digest(content) for name, content in contents.items()})}


def weight_files(folder: Path) -> set[str]:
    """Those that a reader of this folder could take for its weights, whoever wrote them."""
    if not folder.is_dir():
        return set()
    names = {name for name in (files.SINGLE, files.INDEX) if (folder / name).exists()}
    try:
        listed = set(files.read_index(folder).values()) if files.INDEX in names else set()
    except (ValueError, OSError):
        return names
    return names | {path.name for path in folder.iterdir() if path.name in listed}


def owned_files(folder: Path) -> set[str]:
    """Paths in the folder."""
    if not folder.is_dir():
        return set()
    weights = weight_files(folder)
    metadata = {name: _metadata(folder / name) for name in weights - {files.INDEX}}
    owned = {name for name in metadata if own.is_own(metadata[name])}
    if not owned:
        return set()
    record = metadata[min(owned)].get(_FILES_KEY)
    shards = weights - {files.INDEX, files.SINGLE}
    owned |= {files.INDEX} if shards and shards <= owned else set()
    if record is None:  # an earlier release wrote it
        return owned | {CONFIG, GENERATION_CONFIG}
    digests = files.parse_json(record, f"the metadata {_FILES_KEY} in {folder}")
    # The names come from the folder, and not from the record, which could point anywhere.
    present = {path.relative_to(folder).as_posix(): path for pattern in ("*", "*/*") for path in folder.glob(pattern)}
    recorded = {name: path for name, path in present.items() if name in digests and path.is_file()}
    return owned | {name for name, path in recorded.items() if _digest(path.read_bytes()) == digests[name]}


def _metadata(file: Path) -> dict[str, str]:
    try:
        return files.read_headers(file)[1]
    except (ValueError, OSError):
        return {}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
