"""The compressed-tensors format, which vLLM and transformers load."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tpquant.checkpoint.io.files import Entry
from tpquant.checkpoint.lazy.stored import Box, Nibbles, Quantized, Stored, companion, warn_of_wider_activations
from tpquant.checkpoint.readers.keys import ANY, AUTO_ROUND_NOTES, EVERY_NAME, any_of, check_keys
from tpquant.checkpoint.readers.reordered import regrouped
from tpquant.formats import nibbles
from tpquant.formats.configs import MX_BLOCK, NVFP4_BLOCK, PRESETS, format_of
from tpquant.formats.elements import FP4, INT4, is_packed
from tpquant.formats.format import DIVISOR, ZERO_POINT, Format, float_rule
from tpquant.tensor.scales import as_bytes

E4M3 = torch.float8_e4m3fn

_LAYOUTS = (
    "dense",
    "fakequant",
    "mixed-precision",
    *(f"{kind}-quantized" for kind in ("int", "float", "naive", "pack", "nvfp4-pack", "mxfp4-pack", "mxfp8")),
)
_ARGUMENTS = {
    **any_of("num_bits symmetric group_size strategy block_structure scale_dtype zp_dtype observer observer_kwargs"),
    "type": ("int", "float"),
    "dynamic": (False, True, "local"),
    "actorder": (False, True, "weight", "static", "group", "dynamic"),
}
_GROUP = {
    "targets": ANY,
    "format": _LAYOUTS,
    "weights": _ARGUMENTS | {"dynamic": (False,)},
    "input_activations": _ARGUMENTS,
}
_KEYS = {
    **AUTO_ROUND_NOTES,
    **any_of("quant_method version quantization_status global_compression_ratio ignore"),
    **any_of("run_compressed dequantize use_optimized_inference"),  # transformers' own options
    "format": _LAYOUTS,
    "config_groups": {EVERY_NAME: _GROUP},
    "sparsity_config": any_of("format targets ignore global_sparsity sparsity_structure registry_requires_subclass"),
}


@dataclass(frozen=True)
class Packed:
    """int8 codes stored as `code + 128`, four to an int32."""

    words: Entry
    shape: tuple[int, ...]

    @staticmethod
    def of(entries: dict[str, Entry], words: Entry) -> "Packed":
        shape = tuple(companion(entries, words, words.name.removesuffix("packed") + "shape").read().tolist())
        if words.dtype != torch.int32 or words.shape != (*shape[:-1], -(-shape[-1] // 4)):
            raise ValueError(f"{words} has shape {list(words.shape)}, which does not pack 8-bit codes of {list(shape)}")
        return Packed(words, shape)

    def __str__(self) -> str:
        return str(self.words)

    def read(self, ranges: Box) -> Tensor:
        *rows, words = self.words.shape
        return self.words._replace(dtype=torch.int8, shape=(*rows, 4 * words)).read(ranges).bitwise_xor_(-128)


def packed_weight(entries: dict[str, Entry], words: Entry, block: tuple[int, int], format: Format) -> Quantized:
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


def read(entries: dict[str, Entry], scheme: Mapping[str, Any]) -> dict[str, Quantized]:
    check_scheme(scheme)
    layers: dict[str, dict[str, Entry]] = defaultdict(dict)
    for name, entry in entries.items():
        layers[name.rpartition(".")[0]][name] = entry
    weights = {}
    # The status is no guide: published checkpoints have codes under "frozen".
    for module, parts in layers.items():
        prefix = module + "." if module else ""
        codes = parts.get(prefix + "weight_packed", parts.get(prefix + "weight"))
        if codes is not None and (codes.name.endswith("_packed") or codes.dtype in (torch.int8, E4M3)):
            weights[prefix + "weight"], left = _best_fit(parts, codes, prefix, _groups_for(module, scheme))
            for name in parts.keys() - left:
                del entries[name]
        elif codes is not None and prefix + "weight_scale" in parts:
            raise _not_compressed(str(codes))
    if not weights and scheme.get("config_groups"):
        raise _not_compressed("this compressed-tensors checkpoint")
    return weights


def _not_compressed(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"{what} still holds floats that its config says to round, and tpquant reads only codes. Save it with "
        "save_compressed=True, or for the float model remove quantization_config from its config.json"
    )


def _best_fit(
    parts: dict[str, Entry], codes: Entry, prefix: str, groups: list[Mapping[str, Any]]
) -> tuple[Quantized, set[str]]:
    """The weight under the first group that explains the most of a layer's tensors, and the names of the others.

    Writers have ordered overlapping targets in different ways, so the order only breaks ties.
    """
    fits, errors = [], []
    for group in groups:
        left = {name: entry for name, entry in parts.items() if entry is not codes}
        read_weight = _four_bit_weight if group["weights"].get("num_bits") == 4 else _byte_weight
        try:
            fits.append((read_weight(left, codes, prefix, group), set(left)))
        except (NotImplementedError, ValueError) as error:
            errors.append(error)
    if not fits:
        raise errors[0]
    return min(fits, key=lambda fit: len(fit[1]))


def _byte_weight(entries: dict[str, Entry], entry: Entry, prefix: str, group: Mapping[str, Any]) -> Quantized:
    is_in_words = entry.name.endswith("_packed")
    if prefix + "weight_g_idx" in entries:
        raise NotImplementedError(f"{entry} has reordered groups (weight_g_idx), which tpquant reads only with 4 bits")
    if is_in_words and not group["weights"].get("symmetric", True):
        raise NotImplementedError(f"{entry} has zero points; tpquant reads symmetric 8-bit quantization")
    element = _element(group["weights"])
    if (torch.int8 if is_in_words else entry.dtype) != element:
        raise ValueError(f"{entry} is {entry.dtype}, but the checkpoint's config says {element}")
    for part in ("weight_zero_point", "input_zero_point"):
        _require_symmetric(entries.pop(prefix + part, None))
    codes: Stored = Packed.of(entries, entry) if is_in_words else entry
    entries.pop(prefix + "weight_shape", None)
    scale = companion(entries, entry, prefix + "weight_scale")
    inputs, static = group.get("input_activations"), None
    if inputs and not inputs.get("dynamic"):
        if (calibrated := companion(entries, entry, prefix + "input_scale").read()).numel() != 1:
            raise NotImplementedError(f"{entry} has several static activation scales; tpquant takes one for a layer")
        static = calibrated.item()
    rule = "rceil" if scale.dtype in (torch.uint8, torch.float8_e8m0fnu) else "float"
    format = Format(element, rule, _element(inputs) if inputs else None, static)
    weight = Quantized(codes, scale, _block(group["weights"]), format)
    weight.check_shapes()
    return weight


def _require_symmetric(zeros: Entry | None) -> None:
    """Older writers store zero points of zero under a symmetric scheme too."""
    if zeros is not None and as_bytes(zeros.read()).any():
        raise NotImplementedError(
            f"{zeros} has non-zero zero points; tpquant reads those only for int4 weights that are not symmetric"
        )


def _four_bit_weight(entries: dict[str, Entry], entry: Entry, prefix: str, group: Mapping[str, Any]) -> Quantized:
    args, block = group["weights"], _block(group["weights"])
    scale_dtype = companion(dict(entries), entry, prefix + "weight_scale").dtype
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
    if entry.dtype != (torch.int32 if format.element == INT4 else torch.uint8):
        raise ValueError(f"{entry} is {entry.dtype}, which does not pack the config's 4-bit {args.get('type', 'int')}s")
    weight = packed_weight(entries, entry, block, format)
    weight.check_shapes()
    _require_symmetric(entries.pop(prefix + "weight_zero_point", None))
    for part in ("scale", "zero_point", "global_scale") if group.get("input_activations") else ():
        entries.pop(f"{prefix}input_{part}", None)  # its inputs stay in float
    if args.get("actorder") in ("group", "dynamic", True) and prefix + "weight_g_idx" not in entries:
        raise ValueError(f"{entry} has reordered groups (actorder), but the checkpoint has no {prefix}weight_g_idx")
    return regrouped(weight, entries.pop(prefix + "weight_g_idx", None))


def check_scheme(scheme: Mapping[str, Any]) -> None:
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
    check_keys(scheme, _KEYS)


def _groups_for(module: str, scheme: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The groups that target a module, in the library's order: its name, patterns by the alphabet, then classes."""
    kind = "Embedding" if re.search(r"embed|wte|wpe", module.rpartition(".")[2]) else "Linear"
    tests = (
        lambda target: target == module,
        lambda target: target.startswith("re:") and re.match(target[3:], module),
        lambda target: target == kind,  # only a name can hint at a class here
        lambda target: target.isidentifier() and target[0].isupper(),
    )
    # Of groups with the same target, the last counts.
    groups = [group for group in reversed((scheme.get("config_groups") or {}).values()) if group.get("weights")]
    targets = sorted(((target, group) for group in groups for target in group["targets"]), key=lambda pair: pair[0])
    if found := {id(group): group for test in tests for target, group in targets if test(target)}:
        return list(found.values())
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
