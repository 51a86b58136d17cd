"""torchao's safetensors, read from the files' own metadata. torchao itself is not needed."""

import json
from collections.abc import Mapping
from typing import Any

import torch

from tpquant.checkpoint.files import Entry, parse_json
from tpquant.checkpoint.stored import Quantized, companion, require_zero
from tpquant.formats import torchao_names
from tpquant.formats.configs import Format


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
    if kind not in ("Int8Tensor", "Float8Tensor"):
        raise NotImplementedError(f"{name} is a torchao {kind}; tpquant reads Int8Tensor and Float8Tensor")
    module, dot, attribute = name.rpartition(".")
    part = f"{module}{dot}_{attribute}_"
    if part + "qdata" not in entries:
        raise ValueError(f"the checkpoint describes {name}, but has no {part}qdata")
    codes = entries[part + "qdata"]
    require_zero(entries, part + "zero_point")
    require_zero(entries, part + "act_quant_zero_point")
    if part + "act_pre_scale" in entries:
        raise NotImplementedError(f"{codes} scales its input first (act_pre_scale), which tpquant does not do")
    block = torchao_names.block(attributes["block_size"], codes.shape, str(codes))
    activations = static = None
    if options := (attributes.get("act_quant_kwargs") or {}).get("_data"):
        granularity = options["granularity"]["_type"]
        if "ASYMMETRIC" in json.dumps(options.get("mapping_type")):
            raise NotImplementedError(f"{codes} has asymmetric activations; tpquant reads symmetric quantization")
        if part + "act_quant_scale" in entries and granularity == "PerTensor":
            static = entries[part + "act_quant_scale"].read().item()
        elif part + "act_quant_scale" in entries:
            raise NotImplementedError(f"{codes} has static {granularity} activation scales")
        activations = torch.int8 if kind == "Int8Tensor" else getattr(torch, options["float8_dtype"]["_data"])
    return Quantized(
        codes, companion(entries, codes, part + "scale"), block, Format(codes.dtype, "float", activations, static)
    )
