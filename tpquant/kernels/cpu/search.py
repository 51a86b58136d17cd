"""`reference.search` on the compiled library."""

import torch
from torch import Tensor

from tpquant.kernels.cpu import abi, native
from tpquant.kernels.cpu.abi import DTYPE_IDS
from tpquant.kernels.cpu.linear import FLOATS


def supports(matrix: Tensor) -> bool:
    return matrix.is_cpu and matrix.dtype in FLOATS and native.library() is not None


def search(matrix: Tensor, importance: Tensor | None, size: int, symmetric: bool, smallest: float) -> list[Tensor]:
    matrix = matrix if matrix.stride(1) == 1 else matrix.contiguous()
    rows, width = matrix.shape
    scales, zeros = (matrix.new_empty((rows, width // size), dtype=dtype) for dtype in (torch.float32, torch.uint8))
    importance = matrix.new_ones(width, dtype=torch.float32) if importance is None else importance.contiguous()
    call = abi.SearchCall(abi.Rows(matrix.data_ptr(), DTYPE_IDS[matrix.dtype], matrix.stride(0)))
    call.importance, call.scales, call.zeros = importance.data_ptr(), scales.data_ptr(), zeros.data_ptr()
    call.rows, call.width, call.size, call.threads = rows, width, size, torch.get_num_threads()
    call.symmetric, call.smallest = symmetric, smallest
    native.call("tpq_search", call)
    return [scales, zeros]


def search_nested(
    matrix: Tensor, row_scales: Tensor, importance: Tensor | None, size: int, codes: Tensor | None = None
) -> Tensor:
    """Returns the pairs. Given room for the `codes`, it fills that and `row_scales` while the rows are in cache."""
    matrix, row_scales = matrix if matrix.stride(1) == 1 else matrix.contiguous(), row_scales.contiguous()
    rows, width = matrix.shape
    pairs = matrix.new_empty((rows, -(-width // size)), dtype=torch.int16)
    importance = matrix.new_ones(width, dtype=torch.float32) if importance is None else importance.contiguous()
    call = abi.NestedSearchCall(abi.Rows(matrix.data_ptr(), DTYPE_IDS[matrix.dtype], matrix.stride(0)))
    call.importance, call.row_scales, call.pairs = importance.data_ptr(), row_scales.data_ptr(), pairs.data_ptr()
    call.rows, call.width, call.size, call.threads = rows, width, size, torch.get_num_threads()
    call.codes = None if codes is None else codes.data_ptr()
    native.call("tpq_search_nested", call)
    return pairs
