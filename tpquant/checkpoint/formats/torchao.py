"""torchao's safetensors, read from the files' own metadata. torchao itself is not needed."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tpquant.checkpoint.files import Entry, parse_json
from tpquant.checkpoint.stored import Quantized, companion
from tpquant.formats import torchao_names


def is_torchao(metadata: Mapping[str, str]) -> bool:
    return "tensor_names" in metadata


def read(entries: Mapping[str, Entry], metadata: Mapping[str, str]) -> dict[str, Quantized]:
    weights = {}
    for name, text in metadata.items():
        description = parse_json(text, f"the metadata {name}") if text.startswith("{") else {}
        if description.get("_type", "Tensor") != "Tensor":
            weights[name] = _weight(entries, name, description["_type"], description["_data"])
    return weights


def _weight(entries: Mapping[str, Entry], name: str, kind: str, attributes: Mapping[str, Any]) -> Quantized:
    torchao_names.check_tensor_kind(kind, name)
    module, dot, attribute = name.rpartition(".")
    prefix = f"{module}{dot}_{attribute}_"
    if prefix + "qdata" not in entries:
        raise ValueError(f"the checkpoint describes {name}, but has no {prefix}qdata")
    codes, activations = entries[prefix + "qdata"], None
    if options := (attributes.get("act_quant_kwargs") or {}).get("_data"):
        if "ASYMMETRIC" in json.dumps(options.get("mapping_type")):
            raise NotImplementedError(f"{codes} has asymmetric activations; tpquant reads symmetric quantization")
        activations = torch.int8 if kind == "Int8Tensor" else getattr(torch, options["float8_dtype"]["_data"])

    def read_part(part: str) -> Tensor | None:
        return entries[prefix + part].read() if prefix + part in entries else None

    format = torchao_names.tensor_format(codes.dtype, activations, read_part, str(codes))
    block = torchao_names.block(attributes["block_size"], codes.shape, str(codes))
    return Quantized(codes, companion(entries, codes, prefix + "scale"), block, format)
