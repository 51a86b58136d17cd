"""The compressed-tensors format, which vLLM and transformers load."""

import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tpquant.checkpoint.files import Entry
from tpquant.checkpoint.formats.reordered import regrouped
from tpquant.checkpoint.stored import (
    Box,
    Nibbles,
    Quantized,
    Stored,
    companion,
    require_zero,
    warn_of_wider_activations,
)
from tpquant.formats import nibbles
from tpquant.formats.configs import MX_BLOCK, NVFP4_BLOCK, PRESETS, format_of
from tpquant.formats.elements import FP4, INT4, is_packed
from tpquant.formats.format import DIVISOR, ZERO_POINT, Format, float_rule

E4M3 = torch.float8_e4m3fn


@dataclass(frozen=True)
class Packed:
    """int8 codes stored as `code + 128`, four to an int32."""

    words: Entry
    shape: tuple[int, ...]

    @staticmethod
    def of(entries: Mapping[str, Entry], words: Entry) -> "Packed":
        shape = tuple(companion(entries, words, words.name.removesuffix("packed") + "shape").read().tolist())
        if words.dtype != torch.int32 or words.shape != (*shape[:-1], -(-shape[-1] // 4)):
            raise ValueError(f"{words} has shape {list(words.shape)}, which does not pack 8-bit codes of {list(shape)}")
        return Packed(words, shape)

    def __str__(self) -> str:
        return str(self.words)

    def read(self, ranges: Box) -> Tensor:
        *rows, words = self.words.shape
        return self.words._replace(dtype=torch.int8, shape=(*rows, 4 * words)).read(ranges).bitwise_xor_(-128)


def packed_weight(entries: Mapping[str, Entry], words: Entry, block: tuple[int, int], format: Format) -> Quantized:
    """For a tensor named `weight_packed`."""

    def part(name: str) -> Entry:
        return companion(entries, words, words.name.removesuffix("packed") + name)

    if format.element == FP4:
        return Quantized(Nibbles(words), part("scale"), block, format, part("global_scale") if format.extra else None)
    if format.element != INT4:
        return Quantized(Packed.of(entries, words), part("scale"), block, format)
    *_, outputs, inputs = part("shape").read().tolist()
    zeros = Nibbles(part("zero_point"), dim=-2, size=outputs) if format.extra else None
    return Quantized(Nibbles(words, size=inputs), part("scale"), block, format, zeros)


def packed_parts(name: str, codes: Tensor, extra: Tensor | None, element: torch.dtype) -> dict[str, Tensor]:
    """What `packed_weight` reads, except for the scales."""
    if element == FP4:
        outer = {} if extra is None else {f"{name}_global_scale": extra.flatten()[:1].clone()}
        return {f"{name}_packed": nibbles.pack(codes), **outer}
    packed = _in_words(nibbles.pack(codes) if element == INT4 else codes ^ -128)
    zeros = {} if extra is None else {f"{name}_zero_point": _in_words(nibbles.pack(extra.T)).T}
    return {f"{name}_packed": packed, f"{name}_shape": torch.tensor(codes.shape), **zeros}


def _in_words(data: Tensor) -> Tensor:
    return F.pad(data, (0, -data.shape[-1] % 4)).flatten().view(torch.int32).view(len(data), -1)


def read(entries: Mapping[str, Entry], scheme: Mapping[str, Any]) -> dict[str, Quantized]:
    _check_supported(scheme)
    weights = {}
    for name, entry in entries.items():
        module, dot, kind = name.rpartition(".")
        if kind == "weight_packed" or (kind == "weight" and entry.dtype in (torch.int8, E4M3)):
            prefix, group = module + dot, _group_for(module, scheme)
            read_weight = _four_bit_weight if group["weights"].get("num_bits") == 4 else _byte_weight
            weights[prefix + "weight"] = read_weight(entries, entry, prefix, group)
    # The status is no guide: published checkpoints have codes under "frozen".
    if not weights and scheme.get("config_groups"):
        warnings.warn(
            "this compressed-tensors checkpoint still holds floats, so it loads as a float model and its scales go "
            "unused; pass a config to quantize it",
            stacklevel=2,
        )
    return weights


def _byte_weight(entries: Mapping[str, Entry], entry: Entry, prefix: str, group: Mapping[str, Any]) -> Quantized:
    is_in_words = entry.name.endswith("_packed")
    if prefix + "weight_g_idx" in entries:
        raise NotImplementedError(f"{entry} has reordered groups (weight_g_idx), which tpquant reads only with 4 bits")
    if is_in_words and not group["weights"].get("symmetric", True):
        raise NotImplementedError(f"{entry} has zero points; tpquant reads symmetric 8-bit quantization")
    require_zero(entries, prefix + "weight_zero_point")
    codes: Stored = Packed.of(entries, entry) if is_in_words else entry
    scale = companion(entries, entry, prefix + "weight_scale")
    inputs, static = group.get("input_activations"), None
    if inputs and not inputs.get("dynamic"):
        static = companion(entries, entry, prefix + "input_scale").read().item()
    rule = "rceil" if scale.dtype in (torch.uint8, torch.float8_e8m0fnu) else "float"
    format = Format(_element(group["weights"]), rule, _element(inputs) if inputs else None, static)
    return Quantized(codes, scale, _block(group["weights"]), format)


def _four_bit_weight(entries: Mapping[str, Entry], entry: Entry, prefix: str, group: Mapping[str, Any]) -> Quantized:
    args, block = group["weights"], _block(group["weights"])
    scale_dtype = companion(entries, entry, prefix + "weight_scale").dtype
    if not entry.name.endswith("_packed") or block[0] != 1:
        raise NotImplementedError(f"{entry} has 4-bit codes that are not packed or share scales between rows")
    if args.get("type") != "float":
        format = Format(INT4, float_rule(scale_dtype), None, extra=None if args.get("symmetric", True) else ZERO_POINT)
    elif not args.get("symmetric", True):
        raise NotImplementedError(f"{entry} is FP4 with zero points, which tpquant does not read")
    elif scale_dtype == E4M3:
        format = Format(FP4, "e4m3", None, extra=DIVISOR)
    else:
        format = Format(FP4, format_of(PRESETS["mxfp4"]).scale_rule, None)
    return regrouped(packed_weight(entries, entry, block, format), entries.get(prefix + "weight_g_idx"))


def _check_supported(scheme: Mapping[str, Any]) -> None:
    def refuse(what: str) -> None:
        raise NotImplementedError(f"this compressed-tensors checkpoint has {what}, which tpquant does not read")

    if scheme.get("transform_config"):
        refuse("rotations (transform_config)")
    if (sparsity := (scheme.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        refuse(f"{sparsity} sparsity")
    if scheme.get("kv_cache_scheme"):
        refuse("a quantized KV cache (kv_cache_scheme)")
    for name, group in (scheme.get("config_groups") or {}).items():
        if not isinstance(group, Mapping):
            refuse(f"only the preset name {name!r} in place of a scheme")
        weights, inputs = group.get("weights") or {}, group.get("input_activations") or {}
        if weights.get("num_bits", 8) not in (4, 8):
            refuse(f"{weights['num_bits']}-bit weights")
        if group.get("output_activations"):
            refuse("quantized outputs")
        if weights.get("num_bits") == 4:
            if inputs:
                warn_of_wider_activations(f"{inputs.get('num_bits', 8)}-bit activations")
            continue
        if inputs.get("num_bits", 8) != 8:
            refuse(f"{inputs['num_bits']}-bit activations beside 8-bit weights")
        if weights.get("actorder") in ("group", "dynamic", True):
            refuse("reordered groups (actorder) of 8-bit weights")
        if not inputs.get("symmetric", True):
            refuse("activations with zero points")
        if inputs.get("group_size") and weights and inputs["group_size"] != _block(weights)[1]:
            refuse("activation groups that differ from the weights' groups")


def _group_for(module: str, scheme: Mapping[str, Any]) -> Mapping[str, Any]:
    """Exact names come first, then patterns, then classes, which only a name can hint at here."""
    kind = "Embedding" if re.search(r"embed|wte|wpe", module.rpartition(".")[2]) else "Linear"
    tests = (
        lambda target: target == module,
        lambda target: target.startswith("re:") and re.match(target[3:], module),
        lambda target: target == kind,
        lambda target: target.isidentifier() and target[0].isupper(),
    )
    for test in tests:
        for group in (scheme.get("config_groups") or {}).values():
            if group.get("weights") and any(map(test, group["targets"])):
                return group
    raise ValueError(f"{module} is quantized, but no group in the checkpoint's quantization_config targets it")


def _element(args: Mapping[str, Any]) -> torch.dtype:
    return E4M3 if args.get("type") == "float" else torch.int8


def _block(args: Mapping[str, Any]) -> tuple[int, int]:
    size = args.get("group_size") or 0
    strategy = args.get("strategy") or ("group" if size > 0 else "channel" if size else "tensor")
    if strategy == "block":
        structure = args["block_structure"]
        rows, cols = map(int, structure.split("x") if isinstance(structure, str) else structure)
        return rows, cols
    strategy = "group" if strategy == "tensor_group" else strategy
    if strategy not in ("tensor", "channel", "group"):
        raise NotImplementedError(f"tpquant does not read the compressed-tensors strategy {strategy!r}")
    return {"tensor": (0, 0), "channel": (1, 0), "group": (1, size)}[strategy]


def describe(format: Format, block: tuple[int, int], shape: tuple[int, ...]) -> dict[str, Any] | None:
    """The config group for a weight, without its targets, or None if this format cannot hold it.

    int16 activations are left out: other readers then run weight-only, which is as close as they come.
    """
    rows, cols = block
    # Readers work the block size out from the shapes, which goes wrong for a ragged last block.
    ragged = any(size % part for size, part in zip(shape, block) if part)
    if is_packed(format.element):
        return None if len(shape) != 2 or ragged else _describe_four_bits(format, cols)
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
    """Activations are left out here too."""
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
    """Whether its codes are stored as `weight_packed`, with no `weight`."""
    return group["format"].endswith("pack-quantized")


def scheme_of(groups: Mapping[str, dict[str, Any]], ignored: list[str]) -> dict[str, Any]:
    """The `quantization_config` for these groups, by module name. vLLM wants the float layers listed too."""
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
