"""Turns torchao's quantized tensors into ours, with the same codes and scales."""

from typing import Any

import torch
from torch import Tensor

from tpquant.formats import torchao_names
from tpquant.formats.elements import weight_dtypes
from tpquant.formats.grid import weight_grid
from tpquant.tensor.quantized import assemble


def adopted(tensor: Any, name: str) -> Tensor:
    """Any other tensor is returned as it is."""
    if not torchao_names.is_torchao(tensor):
        return tensor
    torchao_names.check_tensor_kind(type(tensor).__name__, name)
    if tensor.ndim < 2 or tensor.qdata.dtype not in weight_dtypes():
        raise NotImplementedError(f"{name} is a torchao tensor of {tensor.qdata.dtype} {list(tensor.shape)}")
    activations = None
    if options := tensor.act_quant_kwargs:
        if tensor.qdata.stride(-1) > 1:
            raise NotImplementedError(f"{name} is transposed, and quantizes activations; transpose it afterwards")
        torchao_names.require_defaults(options, {"granularity", "float8_dtype"})
        activations = getattr(options, "float8_dtype", torch.int8)
    format = torchao_names.tensor_format(
        tensor.qdata.dtype, activations, lambda part: getattr(tensor, part, None), name
    )
    grid = weight_grid(tensor.ndim, torchao_names.block(tensor.block_size, tensor.shape, name))
    scale = tensor.scale.float().reshape(grid.counts(tensor.shape))
    return assemble(tensor.qdata.contiguous(), scale, grid, format, tensor.dtype)
