"""Questions about a weight that may be plain, quantized, or a DTensor of either."""

from torch import Tensor

from tpquant._support import torch_private
from tpquant.formats.grid import Grid
from tpquant.kernels.interface import LinearSpec, linear_spec
from tpquant.tensor.quantized import QuantizedTensor


def is_exact(tensor: Tensor) -> bool:
    """Whether a layer with this weight gives the same bits at every world size."""
    spec = _spec_as_a_layer(tensor)
    return spec is not None and spec.exact


def refuses_compress(tensor: Tensor) -> bool:
    spec = _spec_as_a_layer(tensor)
    return spec is not None and spec.refuses_compress


def _spec_as_a_layer(tensor: Tensor) -> LinearSpec | None:
    local = torch_private.stored_local(tensor)
    if not isinstance(local, QuantizedTensor) or local.spec is None:
        return None
    *stack, rows, cols = local.grid.axes
    return linear_spec(Grid((*stack, cols, rows)), local.format) if rows.is_input else local.spec


def stored_bytes(tensor: Tensor) -> int:
    """The memory that this rank's part of a tensor takes."""
    local = torch_private.stored_local(tensor)
    return sum(part.nbytes for part in local.parts()) if isinstance(local, QuantizedTensor) else local.nbytes
