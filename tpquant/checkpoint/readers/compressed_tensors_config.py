"""Checks and interprets the `quantization_config` of a compressed-tensors checkpoint."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from tpquant.checkpoint.readers.keys import ANY, AUTO_ROUND_NOTES, EVERY_NAME, any_of, check_keys
from tpquant.checkpoint.readers.parts import warn_of_float_activations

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
                warn_of_float_activations(f"{inputs.get('num_bits', 8)}-bit activations")
            continue
        if inputs.get("num_bits", 8) != 8:
            refuse(f"{inputs['num_bits']}-bit activations beside 8-bit weights")
        if weights.get("actorder") in ("group", "dynamic", True):
            refuse("reordered groups (actorder) of 8-bit weights")
        if not inputs.get("symmetric", True):
            refuse("activations with zero points")
        if inputs.get("group_size") and weights and inputs["group_size"] != block_shape_of(weights)[1]:
            refuse("activation groups that differ from the weights' groups")
    check_keys(scheme, _KEYS)


def groups_for(module: str, scheme: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Returns the groups that target a module, in the library's order: by name, by sorted pattern, by class."""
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


def element_of(args: Mapping[str, Any]) -> torch.dtype:
    return torch.float8_e4m3fn if args.get("type") == "float" else torch.int8


def block_shape_of(args: Mapping[str, Any]) -> tuple[int, int]:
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
