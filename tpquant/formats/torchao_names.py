"""Reads torchao's configs, granularities and tensors as plain values. They are known by name, with no import."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tpquant.formats.elements import FLOAT_DTYPES, INT4, MIDDLE_CODE
from tpquant.formats.format import OFFSET, ZERO_POINT, Format, float_rule

PACKED_INT4, UNPACKED_INT4 = "Int4Tensor", "IntxUnpackedToInt8Tensor"
_TENSORS = ("Int8Tensor", "Float8Tensor", PACKED_INT4, UNPACKED_INT4)
# Options that choose a kernel, and change no value.
_HARMLESS = {"set_inductor_config", "version", "mm_config", "kernel_preference", "alg_id"}
# For each config: its fields that name the weight's and the activations' dtypes, or those dtypes.
_CONFIGS: dict[str, tuple[Any, Any]] = {
    "Int8WeightOnlyConfig": (torch.int8, None),
    "Int8DynamicActivationInt8WeightConfig": (torch.int8, torch.int8),
    "Float8WeightOnlyConfig": ("weight_dtype", None),
    "Float8DynamicActivationFloat8WeightConfig": ("weight_dtype", "activation_dtype"),
}


def is_torchao(value: Any) -> bool:
    # torch.compile cannot trace the module of a built-in type.
    return not isinstance(value, (str, int, tuple)) and type(value).__module__.startswith("torchao.")


def granularity(value: Any) -> Any:
    """Returns torchao's granularity as our configs take it."""
    kind = type(value).__name__
    if kind == "PerTensor":
        return "tensor"
    if kind == "PerToken" or (kind == "PerRow" and value.dim == -1) or (kind == "PerAxis" and value.axis == 0):
        return "row"
    if kind == "PerGroup":
        return value.group_size
    if kind == "PerBlock" and len(value.block_size) == 2:
        return tuple(value.block_size)
    raise NotImplementedError(f"torchao's {value} has no equivalent; use PerTensor, PerRow, PerGroup or a 2-D PerBlock")


def config(value: Any) -> tuple[torch.dtype, Any, torch.dtype | None]:
    """The weight's dtype and granularity, and the activations' dtype."""
    kind = type(value).__name__
    if kind not in _CONFIGS:
        raise NotImplementedError(f"torchao's {kind} has no equivalent; tpquant takes {', '.join(_CONFIGS)}")
    element, activations = (getattr(value, item) if isinstance(item, str) else item for item in _CONFIGS[kind])
    require_defaults(value, {"granularity", *_CONFIGS[kind]})
    # A pair is the activations' and the weight's. Ours scales activations by token, or along the weight's blocks.
    weights = value.granularity[-1] if isinstance(value.granularity, list | tuple) else value.granularity
    return element, "row" if weights is None else granularity(weights), activations


def require_defaults(options: Any, understood: set[Any]) -> None:
    for field in dataclasses.fields(options):
        value = getattr(options, field.name)
        if field.name not in understood | _HARMLESS and value != field.default:
            raise NotImplementedError(f"torchao's {type(options).__name__}({field.name}={value}) has no equivalent")


def block(block_size: Sequence[int], shape: Sequence[int], name: str) -> tuple[int, int]:
    """Returns the `(outputs, inputs)` that share a scale under this `block_size`, where 0 spans the dim."""
    *stack, rows, cols = block_size
    if any(size != 1 for size in stack):
        raise NotImplementedError(f"{name} shares scales between the matrices of a stack")
    return 1 if rows == 1 else rows % shape[-2], cols % shape[-1]


def four_bit_block(block_size: Sequence[int], shape: Sequence[int], name: str) -> tuple[int, int]:
    rows, cols = block(block_size, shape, name)
    if rows != 1:
        raise NotImplementedError(f"{name} shares int4 scales between rows")
    return rows, cols


def check_tensor_kind(kind: str, name: str) -> None:
    if kind not in _TENSORS:
        raise NotImplementedError(f"{name} is a torchao {kind}; tpquant takes {', '.join(_TENSORS)}")


def four_bit_format(kind: str, scale_dtype: torch.dtype, get: Callable[[str], Any], name: str) -> Format:
    """Returns an int4 tensor's format. `get` gives its attribute or part by torchao's name, or None."""
    if kind == UNPACKED_INT4 and str(get("target_dtype")) != "torch.int4":
        raise NotImplementedError(f"{name} is a torchao {kind} of {get('target_dtype')}; tpquant takes one of int4")
    for option in ("act_pre_scale", "activation_quantization"):
        if get(option) is not None:
            raise NotImplementedError(f"{name} has torchao's {option}, which has no equivalent")
    if get("activation_dtype") not in (None, *FLOAT_DTYPES):
        raise NotImplementedError(
            f"{name} has torchao's {get('activation_dtype')} activations, which have no equivalent"
        )
    return Format(INT4, float_rule(scale_dtype), None, extra=OFFSET if kind == PACKED_INT4 else ZERO_POINT)


def unsigned(signed: Tensor, name: str) -> Tensor:
    """Shifts codes or zero points from -8..7 to 0..15."""
    if not signed.is_meta and ((signed < -8) | (signed > 7)).any():
        raise ValueError(f"{name} holds values outside int4's range")
    return (signed + MIDDLE_CODE).to(torch.uint8)


def tensor_format(
    element: torch.dtype, activations: torch.dtype | None, part: Callable[[str], Tensor | None], name: str
) -> Format:
    """Returns an 8-bit tensor's format. `part` gives what it stores beside its codes, by torchao's name."""
    for unsupported in ("zero_point", "act_quant_zero_point", "act_pre_scale"):
        if (value := part(unsupported)) is not None and (value.is_meta or value.any()):
            raise NotImplementedError(f"{name} has torchao's {unsupported}, which has no equivalent")
    calibrated = None if activations is None else part("act_quant_scale")
    if calibrated is not None and calibrated.numel() != 1:
        raise NotImplementedError(f"{name} has several static activation scales; tpquant takes one for a layer")
    return Format(element, "float", activations, None if calibrated is None else calibrated.item())
