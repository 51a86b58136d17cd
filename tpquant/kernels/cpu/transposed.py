"""A float input times the transpose of an integer weight, which is how a layer gives its input a gradient.

The compiled library dequantizes a panel of the stored rows at a time, and torch multiplies by it.
"""

import torch
from torch import Tensor

from tpquant.kernels.cpu.linear import dequantize
from tpquant.kernels.cpu.linear import supports as supports_as_stored
from tpquant.kernels.interface import Weight, as_matrix
from tpquant.kernels.reference.linear import activation_scales, finish, prepare

__all__ = ["accumulate", "activation_scales", "finish", "linear", "prepare", "supports"]
_PANEL_ELEMENTS = 1 << 19  # so that it stays in cache


def supports(x: Tensor, weight: Weight) -> bool:
    if not x.is_cpu or weight.spec.activations or not (weight.element == torch.int8 or weight.spec.is_nested):
        return False
    return supports_as_stored(x, weight.transposed())


def accumulate(x: Tensor, weight: Weight, x_scales: Tensor | None) -> Tensor:
    stored, rows = weight.transposed(), as_matrix(x).float()
    sums, height = rows.new_zeros(len(rows), weight.outputs), max(1, _PANEL_ELEMENTS // max(1, stored.inputs))
    for start in range(0, stored.outputs, height):
        count = min(height, stored.outputs - start)
        sums.addmm_(rows[:, start : start + count], dequantize(stored.rows(start, count)))
    return sums.view(*x.shape[:-1], weight.outputs)


def linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    return finish(accumulate(x, weight, None), weight, bias, None, x.dtype)
