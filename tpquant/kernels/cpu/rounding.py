"""`block_absmax` and `encode` of formats/casts.py on the compiled library, in one threaded pass each.

They take tensors whose blocks lie along the last dim alone, and return None for any other.
"""

from typing import Any

import torch
from torch import Tensor

from tpquant._support import oplib
from tpquant._support.heap import with_huge_pages
from tpquant.formats.casts import Blocking
from tpquant.formats.elements import INT4
from tpquant.formats.format import EXTRAS, ROW_SCALE, ZERO_POINT
from tpquant.formats.grid import block_count
from tpquant.kernels.cpu import abi, native
from tpquant.kernels.cpu.abi import DTYPE_IDS
from tpquant.kernels.cpu.linear import FLOATS
from tpquant.kernels.cpu.search import search_nested
from tpquant.kernels.memory import is_readable


def block_absmax(x: Tensor, blocking: Blocking) -> Tensor | None:
    if not _supports(x, blocking):
        return None
    out = x.new_empty((*x.shape[:-1], block_count(x.shape[-1], *blocking[-1])), dtype=torch.float32)
    _run("tpq_absmax", x, blocking, abi.Weight(), out)
    return out


def encode(
    x: Tensor, scale: Tensor, blocking: Blocking, element: torch.dtype, extra: Tensor | None, kind: str | None
) -> Tensor | None:
    """Returns int8 codes, or int4 codes two to a byte."""
    if not _supports(x, blocking) or (scale.dtype not in FLOATS and kind != ROW_SCALE):
        return None
    fills_bytes = element == INT4 and kind in (None, ZERO_POINT, ROW_SCALE) and x.shape[-1] % 2 == 0
    if not (fills_bytes or element == torch.int8):
        return None
    weight = abi.Weight(dtype=DTYPE_IDS[element], scale_dtype=DTYPE_IDS[scale.dtype])
    scales = _as_rows(scale)
    weight.scale, (weight.scale_row_stride, weight.scale_col_stride) = scales.data_ptr(), scales.stride()
    if extra is not None:
        extras, weight.spec.extra = _as_rows(extra.expand(scale.shape)), EXTRAS.index(kind)
        weight.extra, (weight.extra_row_stride, weight.extra_col_stride) = extras.data_ptr(), extras.stride()
    out = x.new_empty((*x.shape[:-1], x.shape[-1] // (1 + fills_bytes)), dtype=torch.uint8 if fills_bytes else element)
    _run("tpq_encode", x, blocking, weight, with_huge_pages(out))
    return out


def round_nested(x: Tensor, blocking: Blocking) -> tuple[Tensor, Tensor, Tensor] | None:
    """Returns the codes, pairs and row scales of a whole matrix: both passes and the search between them, as one."""
    size, offset = blocking[-1]
    if not _supports(x, blocking) or x.ndim != 2 or x.shape[1] % 2 or size < 2 or offset:
        return None
    codes = with_huge_pages(x.new_empty((len(x), x.shape[1] // 2), dtype=torch.uint8))
    row_scales = x.new_empty((len(x), 1), dtype=torch.float32)
    return codes, search_nested(x, row_scales, None, size, codes), row_scales


def _supports(x: Tensor, blocking: Blocking) -> bool:
    if oplib.needs_dispatcher(x) or not (x.is_cpu and x.dtype in FLOATS and x.ndim and x.numel()):
        return False
    return all(block == 1 for block, _ in blocking[:-1]) and is_readable(x) and native.library() is not None


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _run(kernel: str, x: Tensor, blocking: Blocking, weight: Any, out: Tensor) -> None:
    rows = _as_rows(x if x.stride(-1) == 1 else x.contiguous())
    weight.outputs, weight.inputs = rows.shape
    weight.spec.col_block, weight.spec.col_offset = blocking[-1]
    floats = abi.Rows(rows.data_ptr(), DTYPE_IDS[rows.dtype], rows.stride(0))
    native.call(kernel, abi.RoundingCall(floats, weight, out.data_ptr(), torch.get_num_threads()))
