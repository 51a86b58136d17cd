"""What `tpquant.save` writes: compressed-tensors where that fits, and always an exact description of its own.

docs/saving.md specifies it. A change that older releases would misread needs a new version.
"""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tpquant._support import torch_private
from tpquant.checkpoint.io.files import Entry, parse_json
from tpquant.checkpoint.lazy.stored import Nibbles, Quantized, Stored, companion
from tpquant.checkpoint.lazy.views import transposed as transposed_view
from tpquant.checkpoint.readers import compressed_tensors
from tpquant.checkpoint.readers.keys import any_of, check_keys
from tpquant.checkpoint.readers.reordered import regrouped
from tpquant.formats import nibbles
from tpquant.formats.elements import dtype_name, is_packed
from tpquant.formats.format import Format
from tpquant.nn.modules import Slot
from tpquant.tensor.from_torchao import adopted
from tpquant.tensor.quantized import QuantizedTensor
from tpquant.tensor.scales import as_bytes

# 2 added 4-bit weights, and 4 reordered groups. 3 is reserved. A checkpoint is written as the first that can hold it.
VERSIONS = ("1", "2", "4")
_VERSION_KEY, _WEIGHT_KEY, _TIED_KEY = "tpquant_version", "tpquant:", "tpquant_tied"
_FIELDS = any_of("element scale_rule activations static_scale block transposed extra inputs reordered")


def is_own(metadata: Mapping[str, str]) -> bool:
    return _VERSION_KEY in metadata


def has_quantized_weights(metadata: Mapping[str, str]) -> bool:
    return any(key.startswith(_WEIGHT_KEY) for key in metadata)


def tied_names(metadata: Mapping[str, str]) -> list[list[str]]:
    return parse_json(metadata.get(_TIED_KEY, "[]"), f"the metadata {_TIED_KEY}")


def retied(config: Mapping[str, Any], metadata: Mapping[str, str]) -> dict[str, Any]:
    """The fields of config.json as the model had them. Other readers are told that a quantized head is not tied."""
    is_untied = (config.get("quantization_config") or {}).get("quant_method") == "compressed-tensors" and any(
        # Only a head and an embedding differ in their last names. Layers that share a weight do not.
        len({name.split(".")[-2:][0] for name in names}) > 1
        for names in tied_names(metadata)
    )
    return {**config, "tie_word_embeddings": True} if is_untied else dict(config)


def quantization_config() -> dict[str, Any]:
    """For config.json, where the checkpoint is no compressed-tensors one."""
    return {"quant_method": "tpquant", "version": 1}


def file_metadata(holders: list[list[Slot]]) -> dict[str, str]:
    tied = [[slot.fqn for slot in slots] for slots in holders if len(slots) > 1]
    weights = [adopted(torch_private.stored_local(slots[0].get()), slots[0].fqn) for slots in holders]
    return {_VERSION_KEY: max(map(_version_for, weights), default="1"), _TIED_KEY: json.dumps(tied)}


def _version_for(weight: Tensor) -> str:
    if not isinstance(weight, QuantizedTensor) or weight.packing is None:
        return "1"
    return "4" if layout_of(weight)[0] == (1, 1) else "2"


def read(entries: dict[str, Entry], metadata: Mapping[str, str], scheme: Mapping[str, Any]) -> dict[str, Stored]:
    if metadata[_VERSION_KEY] not in VERSIONS:
        raise ValueError(
            f"{next(iter(entries.values())).file} has format version {metadata[_VERSION_KEY]}, but this tpquant "
            f"reads versions {', '.join(VERSIONS)}; upgrade tpquant"
        )
    if scheme.get("quant_method") == "compressed-tensors":
        compressed_tensors.check_scheme(scheme)
    weights: dict[str, Stored] = {}
    for key, text in metadata.items():
        name = key.removeprefix(_WEIGHT_KEY)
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
            extra = companion(entries, entry, f"{name}_extra") if format.extra else None
            weight = Quantized(codes, companion(entries, entry, f"{name}_scale"), block, format, extra)
            weight = regrouped(weight, companion(entries, entry, f"{name}_g_idx") if fields.get("reordered") else None)
        weights[name] = transposed_view(weight) if fields["transposed"] else weight
    for names in tied_names(metadata):
        # Copies, and an embedding's floats beside a head's codes, are there for other readers.
        copies = [table[name] for table in (weights, entries) for name in names if name in table]
        weights |= dict.fromkeys(names, copies[0]) if copies else {}
    return weights


def layout_of(weight: QuantizedTensor) -> tuple[tuple[int, int], bool]:
    """The `(outputs, inputs)` block that a weight was quantized with, and whether inputs come first."""
    rows, cols = weight.grid.axes[-2:]
    if weight.places is not None:  # no two neighbours need share a scale
        return (1, 1), rows.is_input
    return ((cols.home, rows.home), True) if rows.is_input else ((rows.home, cols.home), False)


def write(name: str, weight: Tensor, group: Mapping[str, Any] | None) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the metadata for a whole weight. `group` is its compressed-tensors scheme, if one is used."""
    if not isinstance(weight, QuantizedTensor):
        return {name: weight}, {}
    _, transposed = layout_of(weight)
    matrix: Any = weight.mT if transposed else weight
    *stack, rows, cols = matrix.grid.axes
    if any(axis.offset for axis in matrix.grid.axes) or any(a.count(n) != n for a, n in zip(stack, matrix.shape)):
        raise ValueError(f"{name} is a slice that starts partway into a scale block, which cannot be saved")
    # Scales that a checkpoint gave separately, such as those of gate and up, can need a finer block.
    codes, scale = matrix.in_order().codes.values(), matrix.scale
    scale = as_bytes(scale) if scale.dtype == torch.float8_e8m0fnu else scale
    format, block = weight.format, (rows.block, cols.block)
    if group is None:  # other readers must not take these codes for a float weight
        tensors = {f"{name}_qdata": codes if matrix.packing is None else nibbles.pack(codes)}
        tensors |= {} if matrix.extra is None else {f"{name}_extra": matrix.extra}
    elif compressed_tensors.is_packed_group(group):
        tensors = compressed_tensors.packed_parts(name, codes, matrix.extra, format.element)
    else:
        tensors = {name: codes}
    tensors[f"{name}_scale"] = scale.flatten() if scale.numel() == 1 and block == (0, 0) else scale
    if group and group["input_activations"] and format.static_scale is not None:
        tensors[name.removesuffix("weight") + "input_scale"] = torch.tensor([format.static_scale])
    fields = {
        "element": dtype_name(format.element),
        "scale_rule": format.scale_rule,
        "activations": dtype_name(format.activations),
        "static_scale": format.static_scale,
        "block": block,
        "transposed": transposed,
    }
    fields |= {} if matrix.packing is None else {"extra": format.extra, "inputs": codes.shape[-1]}
    if matrix.places is not None:
        tensors[f"{name}_g_idx"], fields["reordered"] = matrix.places.squeeze(-2) // cols.block, True
    return tensors, {_WEIGHT_KEY + name: json.dumps(fields)}
