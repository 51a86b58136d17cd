"""Reads what `tpquant.save` writes, by the exact description of each weight in the files' metadata.

docs/saving.md specifies it. A change that older releases would misread needs a new version.
"""

from collections.abc import Mapping
from typing import Any

import torch

from tpquant.checkpoint.io.json_files import parse_json
from tpquant.checkpoint.io.safetensors_reader import Entry
from tpquant.checkpoint.lazy.stored import Nibbles, Quantized, Stored
from tpquant.checkpoint.lazy.views import transposed as transposed_view
from tpquant.checkpoint.readers import compressed_tensors
from tpquant.checkpoint.readers.compressed_tensors_config import check_scheme
from tpquant.checkpoint.readers.keys import ANY, any_of, check_keys
from tpquant.checkpoint.readers.parts import pop_part
from tpquant.checkpoint.readers.reordered import regrouped
from tpquant.formats.elements import is_packed
from tpquant.formats.format import Format

# 2 added 4-bit weights, 3 nested ones and 4 reordered groups. A checkpoint has the highest that any weight needs.
VERSIONS = ("1", "2", "3", "4")
VERSION_KEY, WEIGHT_KEY, TIED_KEY = "tpquant_version", "tpquant:", "tpquant_tied"
_FIELDS = any_of("element scale_rule activations static_scale block transposed extra inputs reordered nested")
_SCHEME_KEYS = {"quant_method": ANY, "version": (1,)}


def is_native(metadata: Mapping[str, str]) -> bool:
    return VERSION_KEY in metadata


def has_quantized_weights(metadata: Mapping[str, str]) -> bool:
    return any(key.startswith(WEIGHT_KEY) for key in metadata)


def tied_names(metadata: Mapping[str, str]) -> list[list[str]]:
    return parse_json(metadata.get(TIED_KEY, "[]"), f"the metadata {TIED_KEY}")


def retied(config: Mapping[str, Any], metadata: Mapping[str, str]) -> dict[str, Any]:
    """Returns the fields of config.json as the model had them. The file says that a quantized head is not tied."""
    is_untied = (config.get("quantization_config") or {}).get("quant_method") == "compressed-tensors" and any(
        # Only a head and an embedding differ in their last names. Layers that share a weight do not.
        len({name.split(".")[-2:][0] for name in names}) > 1
        for names in tied_names(metadata)
    )
    return {**config, "tie_word_embeddings": True} if is_untied else dict(config)


def read(entries: dict[str, Entry], metadata: Mapping[str, str], scheme: Mapping[str, Any]) -> dict[str, Stored]:
    if metadata[VERSION_KEY] not in VERSIONS:
        raise ValueError(
            f"{next(iter(entries.values())).file} has format version {metadata[VERSION_KEY]}, but this tpquant "
            f"reads versions {', '.join(VERSIONS)}; upgrade tpquant"
        )
    if scheme.get("quant_method") == "compressed-tensors":
        check_scheme(scheme)
    elif scheme.get("quant_method") == "tpquant":
        check_keys(scheme, _SCHEME_KEYS)
    weights: dict[str, Stored] = {}
    for key, text in metadata.items():
        name = key.removeprefix(WEIGHT_KEY)
        found = [entries[stored] for stored in (name, f"{name}_packed", f"{name}_qdata") if stored in entries]
        if name == key or not found:
            continue
        fields, entry = parse_json(text, f"the metadata {key} of {found[0].file}"), entries.pop(found[0].name)
        check_keys(fields, _FIELDS, key)
        if fields["static_scale"] is not None:
            entries.pop(name.removesuffix("weight") + "input_scale", None)  # a copy for other readers
        activations = fields["activations"] and getattr(torch, fields["activations"])
        format = Format(getattr(torch, fields["element"]), fields["scale_rule"], activations, fields["static_scale"])
        format, block = format._replace(extra=fields.get("extra")), tuple(fields["block"])
        if entry.name == f"{name}_packed":
            weight = compressed_tensors.packed_weight(entries, entry, block, format)
        else:
            codes: Stored = Nibbles(entry, size=fields["inputs"]) if is_packed(format.element) else entry
            extra = pop_part(entries, entry, f"{name}_extra") if format.extra else None
            weight = Quantized(codes, pop_part(entries, entry, f"{name}_scale"), block, format, extra)
            weight = regrouped(weight, pop_part(entries, entry, f"{name}_g_idx") if fields.get("reordered") else None)
        weights[name] = transposed_view(weight) if fields["transposed"] else weight
    for names in tied_names(metadata):
        # Copies, and an embedding's floats beside a head's codes, are there for other readers.
        copies = [table[name] for table in (weights, entries) for name in names if name in table]
        weights |= dict.fromkeys(names, copies[0]) if copies else {}
    return weights
