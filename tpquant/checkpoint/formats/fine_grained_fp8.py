"""FP8 checkpoints as DeepSeek and Qwen publish them."""

from collections.abc import Mapping
from typing import Any

import torch

from tpquant.checkpoint.files import Entry
from tpquant.checkpoint.stored import Quantized, companion
from tpquant.formats.configs import MX_BLOCK
from tpquant.formats.elements import fp8_dtypes
from tpquant.formats.format import Format


def read(entries: Mapping[str, Entry], scheme: Mapping[str, Any]) -> dict[str, Quantized]:
    if scheme.get("expert_dtype") == "fp4":
        raise NotImplementedError("this fp8 checkpoint has 4-bit (fp4) experts, which tpquant does not read")
    is_mx = scheme["quant_method"] == "mxfp8"
    block = scheme.get("weight_block_size", [1, MX_BLOCK] if is_mx else [128, 128]) or [0, 0]
    rule = "rceil" if is_mx or scheme.get("scale_fmt") == "ue8m0" else "float"
    weights = {}
    # Lists of skipped modules are often incomplete, so the dtype decides.
    for name, codes in entries.items():
        if codes.dtype not in fp8_dtypes():
            continue
        module, static = name.removesuffix(".weight"), None
        scale = companion(
            entries, codes, f"{name}_scale_inv", f"{name}_scale", f"{module}.scale", f"{module}.qscale_weight"
        )
        if scheme.get("activation_scheme") == "static":
            static = (
                companion(entries, codes, f"{module}.activation_scale", f"{module}.input_scale").read().max().item()
            )
        rows, cols = block if scale.shape not in ((), (1,)) else (0, 0)
        weights[name] = Quantized(codes, scale, (rows, cols), Format(codes.dtype, rule, torch.float8_e4m3fn, static))
    return weights
