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
from tpquant.checkpoint.stored import Box, Quantized, Stored, companion, require_zero
from tpquant.formats.configs import MX_BLOCK
from tpquant.formats.format import Format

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


def pack(codes: Tensor) -> Tensor:
    return F.pad(codes ^ -128, (0, -codes.shape[-1] % 4)).contiguous().view(torch.int32)


def read(entries: Mapping[str, Entry], scheme: Mapping[str, Any]) -> dict[str, Quantized]:
    _check_supported(scheme)
    weights = {}
    for name, entry in entries.items():
        module, dot, kind = name.rpartition(".")
        if kind != "weight_packed" and not (kind == "weight" and entry.dtype in (torch.int8, E4M3)):
            continue
        prefix, group = module + dot, _group_for(module, scheme)
        if prefix + "weight_g_idx" in entries:
            raise NotImplementedError(f"{entry} has reordered groups (weight_g_idx), which tpquant does not read")
        if kind == "weight_packed" and not group["weights"].get("symmetric", True):
            raise NotImplementedError(f"{entry} has zero points; tpquant reads symmetric quantization")
        require_zero(entries, prefix + "weight_zero_point")
        codes: Stored = Packed.of(entries, entry) if kind == "weight_packed" else entry
        scale = companion(entries, entry, prefix + "weight_scale")
        inputs, static = group.get("input_activations"), None
        if inputs and not inputs.get("dynamic"):
            static = companion(entries, entry, prefix + "input_scale").read().item()
        rule = "rceil" if scale.dtype in (torch.uint8, torch.float8_e8m0fnu) else "float"
        format = Format(_element(group["weights"]), rule, _element(inputs) if inputs else None, static)
        weights[prefix + "weight"] = Quantized(codes, scale, _block(group["weights"]), format)
    # The status is no guide: published checkpoints have codes under "frozen".
    if not weights and scheme.get("config_groups"):
        warnings.warn(
            "this compressed-tensors checkpoint still holds floats, so it loads as a float model and its scales go "
            "unused; pass a config to quantize it",
            stacklevel=2,
        )
    return weights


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
        for what, args in (("weights", weights), ("activations", inputs)):
            if args.get("num_bits", 8) != 8:
                refuse(f"{args['num_bits']}-bit {what}")
        if weights.get("actorder") in ("group", "dynamic", True):
            refuse("reordered groups (actorder)")
        if not inputs.get("symmetric", True):
            refuse("activations with zero points")
        if group.get("output_activations"):
            refuse("quantized outputs")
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
