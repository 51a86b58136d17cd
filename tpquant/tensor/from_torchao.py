"""Turns torchao's quantized tensors into ours, with the same codes and scales."""

from typing import Any

import torch
from torch import Tensor

from tpquant.formats import torchao_names
from tpquant.formats.casts import LARGEST
from tpquant.formats.configs import Format
from tpquant.formats.grid import weight_grid
from tpquant.tensor.quantized import assemble


def adopted(tensor: Any, name: str) -> Tensor:
    """Any other tensor is returned as it is."""
    if not torchao_names.is_torchao(tensor):
        return tensor
    kind = type(tensor).__name__
    if kind not in ("Int8Tensor", "Float8Tensor") or tensor.ndim < 2 or tensor.qdata.dtype not in LARGEST:
        raise NotImplementedError(f"{name} is a torchao {kind}; tpquant takes Int8Tensor and Float8Tensor matrices")
    for part in ("zero_point", "act_quant_zero_point", "act_pre_scale"):
        if (value := getattr(tensor, part, None)) is not None and (value.is_meta or value.any()):
            raise NotImplementedError(f"{name} has torchao's {part}, which has no equivalent")
    activations = static_scale = None
    if options := tensor.act_quant_kwargs:
        if tensor.qdata.stride(-1) > 1:
            raise NotImplementedError(f"{name} is transposed, and quantizes activations; transpose it afterwards")
        torchao_names.require_defaults(options, {"granularity", "float8_dtype"})
        activations = getattr(options, "float8_dtype", torch.int8)
        if (calibrated := getattr(tensor, "act_quant_scale", None)) is not None:
            if calibrated.numel() != 1:
                raise NotImplementedError(f"{name} has static {options.granularity} activation scales")
            static_scale = calibrated.item()
    grid = weight_grid(tensor.ndim, torchao_names.block(tensor.block_size, tensor.shape, name))
    scale = tensor.scale.float().reshape(grid.counts(tensor.shape))
    format = Format(tensor.qdata.dtype, "float", activations, static_scale)
    return assemble(tensor.qdata.contiguous(), scale, grid, format, tensor.dtype)
