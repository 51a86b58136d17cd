"""What `tpquant.save` writes: compressed-tensors where that fits, and always an exact description of its own.

docs/checkpoints.md specifies it. A change that older releases would misread needs a new VERSION.
"""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tpquant._support.modules import Slot
from tpquant.checkpoint.files import Entry, parse_json
from tpquant.checkpoint.formats import compressed_tensors
from tpquant.checkpoint.stored import Quantized, Stored, companion
from tpquant.checkpoint.views import transposed as transposed_view
from tpquant.formats.elements import dtype_name
from tpquant.formats.format import Format
from tpquant.tensor.quantized import QuantizedTensor
from tpquant.tensor.scales import as_bytes

VERSION = 1
_VERSION_KEY, _WEIGHT_KEY, _TIED_KEY = "tpquant_version", "tpquant:", "tpquant_tied"


def is_own(metadata: Mapping[str, str]) -> bool:
    return _VERSION_KEY in metadata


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
    return {"quant_method": "tpquant", "version": VERSION}


def file_metadata(holders: list[list[Slot]]) -> dict[str, str]:
    tied = [[slot.fqn for slot in slots] for slots in holders if len(slots) > 1]
    return {_VERSION_KEY: str(VERSION), _TIED_KEY: json.dumps(tied)}


def read(entries: Mapping[str, Entry], metadata: Mapping[str, str]) -> dict[str, Stored]:
    if not metadata[_VERSION_KEY].isdigit() or int(metadata[_VERSION_KEY]) > VERSION:
        raise ValueError(
            f"{next(iter(entries.values())).file} has format version {metadata[_VERSION_KEY]}, but this tpquant "
            f"reads up to version {VERSION}; upgrade tpquant"
        )
    weights: dict[str, Stored] = {}
    for key, text in metadata.items():
        name = key.removeprefix(_WEIGHT_KEY)
        found = [entries[stored] for stored in (name, f"{name}_packed", f"{name}_qdata") if stored in entries]
        if name == key or not found:
            continue
        fields, entry = parse_json(text, f"the metadata {key} of {found[0].file}"), found[0]
        codes: Stored = compressed_tensors.Packed.of(entries, entry) if entry.name == f"{name}_packed" else entry
        activations = fields["activations"] and getattr(torch, fields["activations"])
        format = Format(getattr(torch, fields["element"]), fields["scale_rule"], activations, fields["static_scale"])
        weight = Quantized(codes, companion(entries, entry, f"{name}_scale"), tuple(fields["block"]), format)
        weights[name] = transposed_view(weight) if fields["transposed"] else weight
    for names in tied_names(metadata):
        # Copies, and an embedding's floats beside a head's codes, are there for other readers.
        copies = [table[name] for table in (weights, entries) for name in names if name in table]
        weights |= dict.fromkeys(names, copies[0]) if copies else {}
    return weights


def layout_of(weight: QuantizedTensor) -> tuple[tuple[int, int], bool]:
    """The `(outputs, inputs)` block that a weight was quantized with, and whether inputs come first."""
    rows, cols = weight.grid.axes[-2:]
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
    codes, scale = matrix.codes.values(), as_bytes(matrix.scales.stored)
    format, block = weight.format, (rows.block, cols.block)
    if group is None:
        tensors = {f"{name}_qdata": codes}  # other readers must not take these codes for a float weight
    elif group["format"] == "pack-quantized":
        tensors = {f"{name}_packed": compressed_tensors.pack(codes), f"{name}_shape": torch.tensor(codes.shape)}
    else:
        tensors = {name: codes}
    tensors[f"{name}_scale"] = scale.flatten() if scale.numel() == 1 and block == (0, 0) else scale
    if group and group["input_activations"] and format.static_scale is not None:
        tensors[name.removesuffix("weight") + "input_scale"] = torch.tensor([format.static_scale])
    fields = format._asdict() | {"element": dtype_name(format.element), "activations": dtype_name(format.activations)}
    return tensors, {_WEIGHT_KEY + name: json.dumps(fields | {"block": block, "transposed": transposed})}
