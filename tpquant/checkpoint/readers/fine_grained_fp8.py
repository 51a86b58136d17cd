"""FP8 checkpoints as DeepSeek and Qwen publish them, and as vLLM's tools and GPTQModel write them."""

from collections.abc import Mapping
from typing import Any

import torch

from tpquant.checkpoint.io.safetensors_reader import Entry
from tpquant.checkpoint.lazy.stored import Quantized
from tpquant.checkpoint.readers.keys import AUTO_ROUND_NOTES, EVERY_NAME, GPTQ_FAMILY_NOTES, any_of, check_keys
from tpquant.checkpoint.readers.parts import pop_part, skip_cache_scales
from tpquant.formats.configs import MX_BLOCK
from tpquant.formats.elements import fp8_dtypes
from tpquant.formats.format import Format

_ELEMENT_NAMES = ("fp8", "e4m3", "e5m2", "float8_e4m3fn", "float8_e5m2")
_KEYS = {
    **GPTQ_FAMILY_NOTES,
    **AUTO_ROUND_NOTES,
    **any_of("weight_block_size modules_to_convert ignored_layers dequantize pack_dtype group_size"),
    **any_of("data_type act_data_type act_dynamic act_group_size act_sym"),  # auto-round repeats the scheme in these
    **dict.fromkeys(["fmt", "format", "checkpoint_format"], _ELEMENT_NAMES),
    "bits": (8,),
    "act_bits": (8,),
    "expert_dtype": ("fp8",),
    "activation_scheme": ("dynamic", "static"),
    "kv_cache_scheme": ("static",),
    "scale_fmt": ("float", "ue8m0"),
    "weight_scale_method": ("tensor", "row", "block"),
    "weight_scale_semantics": ("inverse", "multiplier"),
    "dynamic": {EVERY_NAME: {"format": _ELEMENT_NAMES}},
}


def read(entries: dict[str, Entry], scheme: Mapping[str, Any]) -> dict[str, Quantized]:
    if scheme.get("expert_dtype") == "fp4":
        raise NotImplementedError("this fp8 checkpoint has 4-bit (fp4) experts, which tpquant does not read")
    check_keys(scheme, _KEYS)
    options = {key: value.lower() for key, value in scheme.items() if isinstance(value, str)}
    is_mx = scheme["quant_method"] == "mxfp8"
    block = scheme.get("weight_block_size", [1, MX_BLOCK] if is_mx else [128, 128]) or [0, 0]
    block = [1, 0] if options.get("weight_scale_method") == "row" else block
    rule = "rceil" if is_mx or options.get("scale_fmt") == "ue8m0" else "float"
    # GPTQModel quantizes only weights, and stores them as an nn.Linear's.
    is_gptqmodel = "weight_scale_method" in options and "activation_scheme" not in options
    activations = None if is_gptqmodel else torch.float8_e4m3fn
    weights = {}
    # Lists of skipped modules are often incomplete, so the dtype decides.
    for name, codes in [(name, entry) for name, entry in entries.items() if entry.dtype in fp8_dtypes()]:
        module, static = name.removesuffix(".weight"), None
        scale = pop_part(
            entries, codes, f"{name}_scale_inv", f"{name}_scale", f"{module}.scale", f"{module}.qscale_weight"
        )
        if options.get("activation_scheme") == "static":
            static = pop_part(entries, codes, f"{module}.activation_scale", f"{module}.input_scale").read().max().item()
        rows, cols = block if scale.shape not in ((), (1,)) else (0, 0)
        weights[name] = Quantized(
            codes,
            scale,
            (rows, cols),
            Format(codes.dtype, rule, activations, static),
            scale_divides=options.get("weight_scale_semantics") == "inverse",
            is_stored_as_linear=is_gptqmodel,
        )
    skip_cache_scales(entries)
    return weights
