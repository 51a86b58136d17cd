"""Turns torchao's quantized tensors into ours, with the same codes and scales."""

from typing import Any

import torch
from torch import Tensor

from tpquant.formats import nibbles, torchao_names
from tpquant.formats.elements import INT4, MIDDLE_CODE, byte_weight_dtypes
from tpquant.formats.grid import weight_grid
from tpquant.tensor.codes import Codes
from tpquant.tensor.quantized import assemble
from tpquant.tensor.scales import Scales


def adopted(tensor: Any, name: str) -> Tensor:
    """Returns a torchao tensor as a `QuantizedTensor`, and any other tensor as it is."""
    if not torchao_names.is_torchao(tensor):
        return tensor
    torchao_names.check_tensor_kind(type(tensor).__name__, name)
    if type(tensor).__name__ in (torchao_names.PACKED_INT4, torchao_names.UNPACKED_INT4):
        return _four_bits(tensor, name)
    if tensor.ndim < 2 or tensor.qdata.dtype not in byte_weight_dtypes():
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
    return assemble(Codes.of(tensor.qdata.contiguous(), format.element), Scales(scale, grid), format, tensor.dtype)


def _four_bits(tensor: Any, name: str) -> Tensor:
    kind = type(tensor).__name__
    format = torchao_names.four_bit_format(kind, tensor.scale.dtype, lambda part: getattr(tensor, part, None), name)
    grid = weight_grid(tensor.ndim, torchao_names.four_bit_block(tensor.block_size, tensor.shape, name))
    if kind == torchao_names.PACKED_INT4:
        codes = (nibbles.unpack(tensor.qdata.view(torch.uint8)) + MIDDLE_CODE) & 15
        scale, extra = tensor.scale.mT, tensor.zero_point.mT.to(format.scale_dtype)
    else:
        codes, extra = (torchao_names.unsigned(part, name) for part in (tensor.qdata, tensor.zero_point))
        scale = tensor.scale
    scale, extra = (
        part.reshape(grid.counts(tensor.shape)).contiguous() for part in (scale.to(format.scale_dtype), extra)
    )
    return assemble(Codes.of(codes.contiguous(), INT4), Scales(scale, grid, extra, format.extra), format, tensor.dtype)
