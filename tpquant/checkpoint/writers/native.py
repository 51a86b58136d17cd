"""Writes a weight's tensors, and the metadata that describes them exactly. docs/saving.md specifies both."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tpquant._support import torch_private
from tpquant.checkpoint.readers.native import TIED_KEY, VERSION_KEY, WEIGHT_KEY
from tpquant.checkpoint.writers import compressed_tensors
from tpquant.formats import nibbles
from tpquant.formats.elements import dtype_name
from tpquant.nn.modules import Slot
from tpquant.tensor.from_torchao import adopted
from tpquant.tensor.quantized import QuantizedTensor
from tpquant.tensor.scales import as_bytes


def quantization_config() -> dict[str, Any]:
    """Returns the `quantization_config` for a checkpoint that is not in the compressed-tensors format."""
    return {"quant_method": "tpquant", "version": 1}


def file_metadata(holders: list[list[Slot]]) -> dict[str, str]:
    tied = [[slot.fqn for slot in slots] for slots in holders if len(slots) > 1]
    weights = [adopted(torch_private.stored_local(slots[0].get()), slots[0].fqn) for slots in holders]
    return {VERSION_KEY: max(map(_version_for, weights), default="1"), TIED_KEY: json.dumps(tied)}


def _version_for(weight: Tensor) -> str:
    if not isinstance(weight, QuantizedTensor) or weight.packing is None:
        return "1"
    return "3" if weight.format.is_nested else "4" if layout_of(weight)[0] == (1, 1) else "2"


def layout_of(weight: QuantizedTensor) -> tuple[tuple[int, int], bool]:
    """Returns the `(outputs, inputs)` block that a weight was quantized with, and whether inputs come first."""
    rows, cols = weight.grid.axes[-2:]
    if weight.places is not None:  # no two neighbours need share a scale
        return (1, 1), rows.is_input
    return ((cols.home, rows.home), True) if rows.is_input else ((rows.home, cols.home), False)


def write(name: str, weight: Tensor, group: Mapping[str, Any] | None) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Returns the tensors and the metadata for a whole weight. `group` is its compressed-tensors group, if any."""
    if not isinstance(weight, QuantizedTensor):
        return {name: weight}, {}
    _, transposed = layout_of(weight)
    matrix: Any = weight.mT if transposed else weight
    *stack, rows, cols = matrix.grid.axes
    if any(axis.offset for axis in matrix.grid.axes) or any(a.count(n) != n for a, n in zip(stack, matrix.shape)):
        raise ValueError(f"{name} is a slice that starts partway into a scale block, which cannot be saved")
    # Scales that a checkpoint gave separately, such as those of gate and up, can need a finer block.
    codes, scale = matrix.in_order().codes.values(), matrix.scale
    scale = as_bytes(scale) if scale.dtype == torch.float8_e8m0fnu else scale
    format, block = weight.format, (rows.block, cols.block)
    if group is None:  # other readers must not take these codes for a float weight
        tensors = {f"{name}_qdata": codes if matrix.packing is None else nibbles.pack(codes)}
        tensors |= {} if matrix.extra is None else {f"{name}_extra": matrix.extra}
    elif compressed_tensors.is_packed_group(group):
        tensors = compressed_tensors.packed_parts(name, codes, matrix.extra, format.element)
    else:
        tensors = {name: codes}
    tensors[f"{name}_scale"] = scale.flatten() if scale.numel() == 1 and block == (0, 0) else scale
    if group and group["input_activations"] and format.static_scale is not None:
        tensors[name.removesuffix("weight") + "input_scale"] = torch.tensor([format.static_scale])
    fields = {
        "element": dtype_name(format.element),
        "scale_rule": format.scale_rule,
        "activations": dtype_name(format.activations),
        "static_scale": format.static_scale,
        "block": block,
        "transposed": transposed,
    }
    fields |= {} if matrix.packing is None else {"extra": format.extra, "inputs": codes.shape[-1]}
    if format.is_nested:  # a release that reads version 4 but not 3 refuses this field
        fields["nested"] = True
    if matrix.places is not None:
        tensors[f"{name}_g_idx"], fields["reordered"] = matrix.places.squeeze(-2) // cols.block, True
    return tensors, {WEIGHT_KEY + name: json.dumps(fields)}
