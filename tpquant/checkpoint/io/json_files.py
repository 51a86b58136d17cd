"""Reads JSON that may be damaged or untrusted."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tpquant.checkpoint.io.paths import check_is_file

# The index of a model with a trillion parameters has about 15 MB, and a config is nested some 6 deep.
_LARGEST_JSON_BYTES, _DEEPEST_JSON = 128 << 20, 64


def read_json(path: Path, as_object: Any = None) -> dict[str, Any]:
    """Returns the object in a JSON file. `as_object` is json's `object_pairs_hook`."""
    check_is_file(path)
    if path.stat().st_size > _LARGEST_JSON_BYTES:
        raise ValueError(f"{path} is larger than {_LARGEST_JSON_BYTES >> 20} MiB, the most that tpquant reads as JSON")
    value = parse_json(path.read_bytes(), str(path), as_object)  # from bytes, json finds the encoding and any BOM
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return value


def parse_json(text: str | bytes, name: str, as_object: Any = None) -> Any:
    too_deep = ValueError(f"{name} is nested more than {_DEEPEST_JSON} deep")
    try:
        value = json.loads(text, object_pairs_hook=as_object)
    except ValueError as error:
        raise ValueError(f"{name} is not valid JSON: {error}") from None
    except RecursionError:
        raise too_deep from None
    level = [value]
    for _ in range(_DEEPEST_JSON):
        inner = (item for outer in level if isinstance(outer, dict | list) for item in _items(outer))
        level = [item for item in inner if isinstance(item, dict | list)]
    if level:
        raise too_deep
    return value


def _items(container: dict | list) -> Any:
    return container.values() if isinstance(container, dict) else container


def fields_or_empty(file: Path | None) -> dict[str, Any]:
    """Returns the object in a JSON file, or an empty one if the file is missing or damaged."""
    try:
        value = json.loads(file.read_bytes()) if file else None
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def strings_in(value: Any) -> Iterator[str]:
    """Yields every string in a JSON value."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)
