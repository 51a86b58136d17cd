"""Quantized matrix products on plain tensors: one definition, and faster versions where they apply."""

from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from tpquant.formats.casts import block_count
from tpquant.kernels import cpu, cuda, reference
from tpquant.kernels.spec import LinearSpec

_CODE_DTYPES = (torch.int8, torch.float8_e4m3fn, torch.float8_e5m2)
_SCALE_DTYPES = (torch.float32, torch.float8_e8m0fnu)

# Takes an input and a bias, and gives the layer's output, or None if they must take the ordinary way.
Direct = Callable[[Tensor, Tensor | None], Tensor | None]


def backend(x: Tensor, codes: Tensor, bias: Tensor | None = None) -> ModuleType:
    """The fastest module that has reference.py's functions for these operands."""
    return cpu if cpu.supports(x, codes, bias) else cuda.backend_for(x) or reference


def check_weight(codes: Tensor, scale: Tensor, spec: LinearSpec) -> None:
    """The kernels read raw memory, and a swap of `.data` can leave any tensor in the place of these."""
    outputs, inputs = codes.shape[-2:]
    counts = block_count(outputs, spec.row_block, spec.row_offset), block_count(inputs, spec.col_block, spec.col_offset)
    if scale.shape[-2:] != counts or scale.dtype not in _SCALE_DTYPES or codes.dtype not in _CODE_DTYPES:
        raise RuntimeError(
            f"this weight's parts have been changed: {codes.dtype} codes of {list(codes.shape)} do not go with "
            f"{scale.dtype} scales of {list(scale.shape)}. Assign a whole QuantizedTensor instead"
        )


def direct(codes: Tensor, scale: Tensor, spec: LinearSpec, dtype: torch.dtype) -> Direct | None:
    """`linear` for one weight with the least work on each call, if its backend has that."""
    if codes.is_meta or codes.device != scale.device or codes.ndim != 2 or not codes.numel():
        return None
    check_weight(codes, scale, spec)
    module = backend(codes.new_empty(0, dtype=dtype), codes)
    return None if module is reference else module.Direct(codes, scale, spec, dtype)
