"""The form in which a `QuantizedTensor` is pickled: only tensors and plain values, which outlive any class here."""

from typing import Any

import torch
from torch import Tensor

from tpquant.formats.format import Format
from tpquant.formats.grid import Axis, Grid, Hold
from tpquant.formats.nibbles import Packing
from tpquant.tensor import rounding
from tpquant.tensor.codes import Codes
from tpquant.tensor.scales import Scales, as_bytes

# 2 added packed codes, 3 nested weights and 4 reordered groups. A tensor is written as the first that can hold it.
PICKLE_VERSIONS = (1, 2, 3, 4)


def to_plain_values(tensor: Any) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """Returns the tensor's codes, its scales, and a description of all else."""
    description = {
        "version": 1,
        "axes": [tuple(axis) for axis in tensor.grid.axes],
        "hold": int(tensor.grid.hold is not Hold.WHOLE),
        "folded_from": tensor.grid.folded_from,
        "format": tuple(tensor.format)[:4],
        "dtype": tensor.dtype,
        "scale_dtype": tensor.scale.dtype,
        "is_parameter": isinstance(tensor, torch.nn.Parameter),
    }
    if tensor.format.sums_floats:  # a shard's own scales might not show it
        description["sums_floats"] = True
    if tensor.packing is not None:
        description |= {
            "version": 3 if tensor.format.is_nested else 2,
            "format": tuple(tensor.format),
            "extra": tensor.extra,
        }
        description["packing"] = tuple(tensor.codes.local_packing)
    if tensor.places is not None:
        description |= {"version": 4, "places": tensor.places}
    return as_bytes(tensor.qdata), as_bytes(tensor.scale), description


def from_plain_values(stored: Tensor, scale: Tensor, description: dict[str, Any]) -> tuple[Codes, Scales, Format]:
    """Returns the parts that `to_plain_values` was given, in this version or an earlier one."""
    if description["version"] not in PICKLE_VERSIONS:
        raise ValueError(f"this QuantizedTensor has format version {description['version']}; upgrade tpquant")
    axes = tuple(Axis(*axis) for axis in description["axes"])
    grid = Grid(axes, Hold.CUT if description["hold"] else Hold.WHOLE, description["folded_from"])
    format = Format(*description["format"])
    packing = Packing(*description["packing"]) if "packing" in description else None
    scales = Scales(scale.view(description["scale_dtype"]), grid, description.get("extra"), format.extra)
    codes = Codes.of(stored, format.element) if packing is None else Codes(stored, packing)
    if description.get("sums_floats"):
        format = format._replace(sums_floats=True)
    format = rounding.format_for_stored(lambda: scales.stored, codes.shape, grid, format, "a stored tensor")
    return codes, scales, format
