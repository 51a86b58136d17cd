"""torchao's safetensors, read from the files' own metadata. torchao itself is not needed."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tpquant.checkpoint.io.json_files import parse_json
from tpquant.checkpoint.io.safetensors_reader import Entry
from tpquant.checkpoint.lazy.stored import Box, Nibbles, Quantized, Stored
from tpquant.checkpoint.lazy.views import transposed
from tpquant.checkpoint.readers.keys import ANY, any_of, check_keys
from tpquant.checkpoint.readers.parts import pop_part
from tpquant.formats import torchao_names
from tpquant.formats.elements import MIDDLE_CODE

# `quant_type` is the recipe, of which each tensor's own description has the outcome.
_KEYS = any_of(
    """quant_method quant_type quant_type_kwargs modules_to_not_convert include_input_output_embeddings
    untie_embedding_weights"""
)
_OBJECT = any_of("_type _version")
_ACTIVATIONS = {**any_of("granularity mapping_type float8_dtype mm_config kernel_preference"), "reduce_range": (False,)}
_ATTRIBUTES = {
    **any_of("block_size dtype shape mm_config kernel_preference reduce_range"),
    **any_of("target_dtype activation_dtype activation_quantization"),
    "act_quant_kwargs": {**_OBJECT, "_data": _ACTIVATIONS},
}
_DESCRIPTION = {**_OBJECT, "_tensor_data_names": ANY, "_data": _ATTRIBUTES}


def is_torchao(metadata: Mapping[str, str]) -> bool:
    return "tensor_names" in metadata


def read(entries: dict[str, Entry], metadata: Mapping[str, str], scheme: Mapping[str, Any]) -> dict[str, Quantized]:
    check_keys(scheme, _KEYS)
    weights = {}
    for name, text in metadata.items():
        description = parse_json(text, f"the metadata {name}") if text.startswith("{") else {}
        if description.get("_type", "Tensor") != "Tensor":
            weights[name] = _weight(entries, name, description["_type"], description["_data"])
            check_keys(description, _DESCRIPTION, name)
    return weights


def _weight(entries: dict[str, Entry], name: str, kind: str, attributes: Mapping[str, Any]) -> Quantized:
    torchao_names.check_tensor_kind(kind, name)
    module, dot, attribute = name.rpartition(".")
    prefix = f"{module}{dot}_{attribute}_"
    if prefix + "qdata" not in entries:
        raise ValueError(f"the checkpoint describes {name}, but has no {prefix}qdata")
    if kind in (torchao_names.PACKED_INT4, torchao_names.UNPACKED_INT4):
        return _four_bit_weight(entries, prefix, kind, attributes)
    codes, activations = entries.pop(prefix + "qdata"), None
    if options := (attributes.get("act_quant_kwargs") or {}).get("_data"):
        if "ASYMMETRIC" in json.dumps(options.get("mapping_type")):
            raise NotImplementedError(f"{codes} has asymmetric activations; tpquant reads symmetric quantization")
        activations = torch.int8 if kind == "Int8Tensor" else getattr(torch, options["float8_dtype"]["_data"])

    def read_part(part: str) -> Tensor | None:
        return entries.pop(prefix + part).read() if prefix + part in entries else None

    format = torchao_names.tensor_format(codes.dtype, activations, read_part, str(codes))
    block = torchao_names.block(attributes["block_size"], codes.shape, str(codes))
    return Quantized(codes, pop_part(entries, codes, prefix + "scale"), block, format)


def _four_bit_weight(entries: dict[str, Entry], prefix: str, kind: str, attributes: Mapping[str, Any]) -> Quantized:
    def get(name: str) -> Any:
        value = attributes.get(name, entries.get(prefix + name))
        is_dtype = isinstance(value, dict) and value["_type"] == "torch.dtype"
        return getattr(torch, value["_data"]) if is_dtype else value

    stored = entries.pop(prefix + "qdata")
    scale, zero = (pop_part(entries, stored, prefix + part) for part in ("scale", "zero_point"))
    format = torchao_names.four_bit_format(kind, scale.dtype, get, str(stored))
    codes: Stored = Nibbles(stored, added=MIDDLE_CODE) if kind == torchao_names.PACKED_INT4 else _Unsigned(stored)
    block = torchao_names.four_bit_block(attributes["block_size"], codes.shape, str(stored))
    if kind == torchao_names.PACKED_INT4:
        return Quantized(codes, transposed(scale), block, format, transposed(zero))
    return Quantized(codes, scale, block, format, _Unsigned(zero))


@dataclass(frozen=True)
class _Unsigned:
    signed: Entry

    @property
    def shape(self) -> tuple[int, ...]:
        return self.signed.shape

    def __str__(self) -> str:
        return str(self.signed)

    def read(self, ranges: Box) -> Tensor:
        return torchao_names.unsigned(self.signed.read(ranges), str(self))
