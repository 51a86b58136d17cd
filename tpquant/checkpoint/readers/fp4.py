"""FP4 as gpt-oss (MXFP4) and NVIDIA's ModelOpt (NVFP4) publish it."""

from collections.abc import Mapping
from typing import Any

import torch

from tpquant.checkpoint.io.safetensors_reader import Entry
from tpquant.checkpoint.lazy.stored import Nibbles, Quantized, Stored
from tpquant.checkpoint.lazy.views import transposed
from tpquant.checkpoint.readers.keys import ANY, EVERY_NAME, any_of, check_keys
from tpquant.checkpoint.readers.parts import pop_part, skip_cache_scales, warn_of_float_activations
from tpquant.formats.configs import MX_BLOCK, NVFP4_BLOCK, PRESETS, format_of
from tpquant.formats.elements import FP4
from tpquant.formats.format import FACTOR, Format

_GPT_OSS_KEYS = any_of("quant_method modules_to_not_convert dequantize")
_FP4_ARGUMENTS = {"num_bits": (4,), "type": ("float",), "symmetric": (True,), **any_of("group_size dynamic strategy")}
_MODELOPT_KEYS = {
    **any_of("quant_method quant_algo quant_library producer group_size ignore exclude_modules"),
    **any_of("kv_cache_quant_algo kv_cache_quantized_layers kv_cache_schema_version kv_cache_deployment_supported"),
    "kv_cache_scheme": ANY,
    "has_zero_point": (False,),
    "pre_quant_scale": (False,),
    "config_groups": {EVERY_NAME: {"targets": ANY, "weights": _FP4_ARGUMENTS, "input_activations": _FP4_ARGUMENTS}},
}


def read_gpt_oss(entries: dict[str, Entry], scheme: Mapping[str, Any]) -> dict[str, Stored]:
    check_keys(scheme, _GPT_OSS_KEYS)
    weights: dict[str, Stored] = {}
    for name, blocks in list(entries.items()):
        if not name.endswith("_blocks"):
            continue
        stem, (*rows, count, block_bytes) = name.removesuffix("_blocks"), blocks.shape
        if (blocks.dtype, 2 * block_bytes) != (torch.uint8, MX_BLOCK):
            raise ValueError(f"{blocks} is {blocks.dtype} of {list(blocks.shape)}, which are no MXFP4 blocks")
        codes = Nibbles(entries.pop(name)._replace(shape=(*rows, count * block_bytes)))
        stack = Quantized(
            codes, pop_part(entries, blocks, f"{stem}_scales"), (1, MX_BLOCK), format_of(PRESETS["mxfp4"])
        )
        weights[stem] = transposed(stack)  # the model has its inputs first
    return weights


def read_modelopt(entries: dict[str, Entry], scheme: Mapping[str, Any]) -> dict[str, Quantized]:
    algorithm = scheme.get("quant_algo")
    if algorithm not in ("NVFP4", "W4A16_NVFP4"):
        raise NotImplementedError(f"this ModelOpt checkpoint has the quant_algo {algorithm!r}; tpquant reads NVFP4")
    if smoothed := next((entry for name, entry in entries.items() if name.endswith("pre_quant_scale")), None):
        raise NotImplementedError(f"{smoothed} rescales a layer's input, which tpquant does not read")
    check_keys(scheme, _MODELOPT_KEYS)
    if algorithm == "NVFP4":
        warn_of_float_activations("4-bit activations")
    skip_cache_scales(entries, bool(scheme.get("kv_cache_quant_algo") or scheme.get("kv_cache_scheme")))
    format, block = Format(FP4, "e4m3", None, extra=FACTOR), (1, scheme.get("group_size") or NVFP4_BLOCK)
    weights = {}
    for name, codes in list(entries.items()):
        if codes.dtype == torch.uint8 and len(codes.shape) > 1:
            scale, factor = (pop_part(entries, codes, name + part) for part in ("_scale", "_scale_2"))
            weights[name] = Quantized(Nibbles(codes), scale, block, format, factor, is_stored_as_linear=True)
            entries.pop(name.removesuffix("weight") + "input_scale", None)
    return weights
