"""The quantized tensor. Importing the `ops_*` modules registers their handlers."""

from tpquant.tensor import ops_collective, ops_copy, ops_view  # noqa: F401
from tpquant.tensor.quantized import QuantizedTensor

__all__ = ["QuantizedTensor"]
