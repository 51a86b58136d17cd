"""Writes the compressed-tensors format: its config groups, and its packed codes."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tpquant.formats import nibbles
from tpquant.formats.configs import MX_BLOCK, NVFP4_BLOCK
from tpquant.formats.elements import FP4, INT4, is_packed
from tpquant.formats.format import DIVISOR, ZERO_POINT, Format

E4M3 = torch.float8_e4m3fn


def describe(format: Format, block: tuple[int, int], shape: tuple[int, ...]) -> dict[str, Any] | None:
    """Returns the config group for a weight, without its targets, or None if this format cannot hold it.

    int16 activations are left out: other readers then run weight-only, which is as close as they come.
    """
    rows, cols = block
    # Readers work the block size out from the shapes, which goes wrong for a ragged last block.
    ragged = any(size % part for size, part in zip(shape, block) if part)
    if is_packed(format.element):
        # compressed-tensors no longer reads reordered groups, whose block is given as one input.
        return None if len(shape) != 2 or ragged or cols == 1 else _describe_four_bits(format, cols)
    has_known_types = {format.element, format.activations} <= {torch.int8, torch.int16, E4M3, None}
    is_float = format.element == E4M3
    if len(shape) != 2 or ragged or not has_known_types or (rows > 1 and not is_float):
        return None
    common: dict[str, Any] = {"num_bits": 8, "type": "float" if is_float else "int", "symmetric": True}
    in_groups: dict[str, Any] = {"strategy": "group", "group_size": cols}
    if rows > 1:
        weights = common | {"strategy": "block", "block_structure": [rows, cols]}
    elif cols:
        weights = common | in_groups
    else:
        weights = common | {"strategy": "channel" if rows else "tensor"}
    inputs = None
    if format.static_scale is not None:
        inputs = common | {"strategy": "tensor", "dynamic": False}
    elif format.activations not in (None, torch.int16):
        inputs = common | {"dynamic": True} | (in_groups if cols else {"strategy": "token"})
    layout = common["type"]
    if inputs is None:
        layout = "naive" if is_float else "pack"
    if format.scale_rule != "float":
        if block != (1, MX_BLOCK):
            return None
        layout = "mxfp8"
        for args in filter(None, (weights, inputs)):
            args["scale_dtype"] = "torch.uint8"
    return {"weights": weights, "input_activations": inputs, "format": f"{layout}-quantized"}


def _describe_four_bits(format: Format, size: int) -> dict[str, Any] | None:
    """Returns the config group for a 4-bit weight, as weight-only."""
    weights: dict[str, Any] = {
        "num_bits": 4,
        "type": "float",
        "symmetric": True,
        "strategy": "group",
        "group_size": size,
    }
    if format.element == INT4 and format.extra in (None, ZERO_POINT):
        layout = "pack"
        weights |= {"type": "int", "symmetric": format.extra is None}
        weights |= {} if size else {"strategy": "channel", "group_size": None}
    elif (format.element, format.extra, size) == (FP4, DIVISOR, NVFP4_BLOCK):
        layout = "nvfp4-pack"
        weights |= {"strategy": "tensor_group", "scale_dtype": str(E4M3)}
    elif (format.element, format.extra, size) == (FP4, None, MX_BLOCK):
        layout = "mxfp4-pack"
        weights |= {"scale_dtype": "torch.uint8"}
    else:
        return None
    return {"weights": weights, "input_activations": None, "format": f"{layout}-quantized"}


def is_packed_group(group: Mapping[str, Any]) -> bool:
    """Whether a group's codes are stored as `weight_packed`, with no `weight`."""
    return group["format"].endswith("pack-quantized")


def scheme_of(groups: Mapping[str, dict[str, Any]], ignored: list[str]) -> dict[str, Any]:
    """Returns the `quantization_config` for these groups, by module name. vLLM wants the float layers listed too."""
    distinct = [group for index, group in enumerate(groups.values()) if group not in list(groups.values())[:index]]
    layouts = {group["format"] for group in distinct}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
        "config_groups": {
            f"group_{index}": {"targets": [name for name in groups if groups[name] == group], **group}
            for index, group in enumerate(distinct)
        },
        "ignore": ignored,
    }


def packed_parts(name: str, codes: Tensor, extra: Tensor | None, element: torch.dtype) -> dict[str, Tensor]:
    """Returns the tensors of a weight whose codes are stored as `weight_packed`, except for its scales."""
    if element == FP4:
        outer = {} if extra is None else {f"{name}_global_scale": extra.flatten()[:1].clone()}
        return {f"{name}_packed": nibbles.pack(codes), **outer}
    packed = _in_words(nibbles.pack(codes) if element == INT4 else codes ^ -128)
    zeros = {} if extra is None else {f"{name}_zero_point": _in_words(nibbles.pack(extra.T)).T}
    return {f"{name}_packed": packed, f"{name}_shape": torch.tensor(codes.shape), **zeros}


def _in_words(data: Tensor) -> Tensor:
    return F.pad(data, (0, -data.shape[-1] % 4)).flatten().view(torch.int32).view(len(data), -1)
