"""Tells the files of an earlier checkpoint of ours from whatever else a folder holds."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from tpquant.checkpoint.hf import companions
from tpquant.checkpoint.hf.companions import CONFIG, GENERATION_CONFIG
from tpquant.checkpoint.io import files
from tpquant.checkpoint.readers import native

_FILES_KEY = "tpquant_files"


class Owned(NamedTuple):
    names: set[str]  # the files that tpquant wrote, and nobody has changed since
    record: dict[str, str]  # the digest of each file that the model came with


def digests(contents: Mapping[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}


def metadata_for(record: Mapping[str, str]) -> dict[str, str]:
    """Records the files beside the weights. One with another digest is the user's."""
    return {_FILES_KEY: json.dumps(record, sort_keys=True)}


def weight_files(folder: Path) -> set[str]:
    """Returns the safetensors files that a reader of this folder could take for its weights, whoever wrote them."""
    return with_shards(folder, files.SINGLE, files.INDEX)


def with_shards(folder: Path, *names: str) -> set[str]:
    """Returns those of these files that the folder has, with the files that any index among them lists."""
    present = {path.name for path in folder.glob("*")}
    found = present.intersection(names)
    for name in [name for name in found if name.endswith(".index.json") and (folder / name).is_file()]:
        found |= present.intersection(companions.strings(companions.fields(folder / name).get("weight_map")))
    return found


def owned_files(folder: Path) -> Owned:
    weights = weight_files(folder)
    metadata = {name: _metadata(folder / name) for name in weights - {files.INDEX}}
    owned = {name for name in metadata if native.is_own(metadata[name])}
    if not owned:
        return Owned(set(), {})
    text = metadata[min(owned)].get(_FILES_KEY)
    shards = weights - {files.INDEX, files.SINGLE}
    owned |= {files.INDEX} if shards and shards <= owned else set()
    if text is None:  # an earlier release wrote it
        return Owned(owned | {CONFIG, GENERATION_CONFIG}, {})
    record = files.parse_json(text, f"the metadata {_FILES_KEY} in {folder}")
    # The names come from the folder, and not from the record, which could point anywhere.
    present = {path.relative_to(folder).as_posix(): path for pattern in ("*", "*/*") for path in folder.glob(pattern)}
    now = digests({name: path.read_bytes() for name, path in present.items() if name in record and path.is_file()})
    return Owned(owned | {name for name in now if now[name] == record[name]}, record)


def holds_floats(folder: Path) -> bool:
    """Whether the folder has weights, and tpquant has quantized none of them."""
    weights = weight_files(folder) - {files.INDEX}
    return bool(weights) and not any(native.has_quantized_weights(_metadata(folder / name)) for name in weights)


def is_home_of(folder: Path, source: Path) -> bool:
    """Whether the folder is `source` by any name, or holds weights that `source` links to."""
    homes = {source, *(file.resolve().parent for file in source.glob("*.safetensors"))}
    return folder.is_dir() and any(home.is_dir() and home.samefile(folder) for home in homes)


def _metadata(file: Path) -> dict[str, str]:
    try:
        return files.read_headers(file)[1]
    except (ValueError, OSError):
        return {}
