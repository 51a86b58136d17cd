"""Tells the files of an earlier checkpoint of ours from whatever else a folder holds."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from tpquant.checkpoint.io.file_names import CONFIG, GENERATION_CONFIG, INDEX, WEIGHTS
from tpquant.checkpoint.io.json_files import parse_json
from tpquant.checkpoint.io.safetensors_reader import read_headers
from tpquant.checkpoint.io.weight_files import weight_files
from tpquant.checkpoint.readers import native

_FILES_KEY = "tpquant_files"
# The earliest checkpoints have no such record. These are the files that `save` then wrote beside the weights.
_OWNED_IN_OLD_CHECKPOINTS = {CONFIG, GENERATION_CONFIG}


class Owned(NamedTuple):
    names: set[str]  # the files that tpquant wrote, and nobody has changed since
    record: dict[str, str]  # the digest of each file that the model came with


def digests(contents: Mapping[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}


def metadata_for(record: Mapping[str, str]) -> dict[str, str]:
    """Returns metadata that records the files beside the weights. One with another digest is then the user's."""
    return {_FILES_KEY: json.dumps(record, sort_keys=True)}


def owned_files(folder: Path) -> Owned:
    """Returns the files that an earlier save wrote here, which the next one may delete."""
    weights = weight_files(folder)
    metadata = {name: _metadata(folder / name) for name in weights - {INDEX}}
    owned = {name for name in metadata if native.is_native(metadata[name])}
    if not owned:
        return Owned(set(), {})
    text = metadata[min(owned)].get(_FILES_KEY)
    shards = weights - {INDEX, WEIGHTS}
    owned |= {INDEX} if shards and shards <= owned else set()
    if text is None:
        return Owned(owned | _OWNED_IN_OLD_CHECKPOINTS, {})
    record = parse_json(text, f"the metadata {_FILES_KEY} in {folder}")
    # The names come from the folder, and not from the record, which could point anywhere.
    present = {path.relative_to(folder).as_posix(): path for pattern in ("*", "*/*") for path in folder.glob(pattern)}
    now = digests({name: path.read_bytes() for name, path in present.items() if name in record and path.is_file()})
    return Owned(owned | {name for name in now if now[name] == record[name]}, record)


def holds_floats(folder: Path) -> bool:
    """Whether the folder has weights, and tpquant has quantized none of them."""
    weights = weight_files(folder) - {INDEX}
    return bool(weights) and not any(native.has_quantized_weights(_metadata(folder / name)) for name in weights)


def _metadata(file: Path) -> dict[str, str]:
    try:
        return read_headers(file)[1]
    except (ValueError, OSError):
        return {}
