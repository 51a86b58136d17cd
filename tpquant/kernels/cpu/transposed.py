"""A float input times the transpose of an integer weight, which is how a layer gives its input a gradient.

The compiled library dequantizes a panel of the stored rows at a time, and torch multiplies by it.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from tpquant.kernels.cpu.linear import dequantize
from tpquant.kernels.cpu.linear import supports as supports_as_stored
from tpquant.kernels.interface import Weight, as_matrix
from tpquant.kernels.reference.linear import activation_scales, finish, prepare

__all__ = ["accumulate", "activation_scales", "finish", "linear", "prepare", "supports"]
_PANEL_BYTES = 2 << 20  # so that it stays in cache
_HAS_BFLOAT16 = torch.cpu.get_capabilities().get("avx512_bf16", False)


def supports(x: Tensor, weight: Weight) -> bool:
    if not x.is_cpu or weight.spec.activations or not (weight.element == torch.int8 or weight.spec.is_nested):
        return False
    return supports_as_stored(x, weight.transposed())


def accumulate(x: Tensor, weight: Weight, x_scales: Tensor | None) -> Tensor:
    rows = as_matrix(x).float()
    sums = rows.new_zeros(len(rows), weight.outputs)
    for columns, panel in _panels(rows, weight):
        sums.addmm_(columns, panel)
    return sums.view(*x.shape[:-1], weight.outputs)


def linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    return finish(accumulate(x, weight, None), weight, bias, None, x.dtype)


def takes_bfloat16(grad: Tensor, weight: Weight) -> bool:
    is_one_matrix = weight.ends is None and weight.inputs > 0
    return _HAS_BFLOAT16 and grad.dtype == torch.bfloat16 and is_one_matrix and supports(grad, weight)


def in_bfloat16(grad: Tensor, weight: Weight) -> Tensor:
    """Like `linear`, with a faster matmul. It rounds the weight and each panel's sums, so it is only for gradients."""
    with torch.autocast("cpu", enabled=False):
        products = (columns @ panel for columns, panel in _panels(as_matrix(grad), weight))
        sums = next(products)
        for product in products:
            sums = sums.float().add_(product)
    return sums.to(grad.dtype).view(*grad.shape[:-1], weight.outputs)


def _panels(rows: Tensor, weight: Weight) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields some columns of the input, and the part of the weight that they multiply, in their dtype."""
    stored = weight.transposed()
    height = max(1, _PANEL_BYTES // rows.itemsize // max(1, stored.inputs))
    for start in range(0, stored.outputs, height):
        count = min(height, stored.outputs - start)
        yield rows[:, start : start + count], dequantize(stored.rows(start, count), rows.dtype)
