"""`x @ weight.T + bias` for any weight, whole or split: the way in for `F.linear`, aten's matmuls and styles."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from tpquant._support import torch_private
from tpquant.comm.collectives import needs_grad
from tpquant.linear import stages
from tpquant.linear.autograd import differentiable
from tpquant.linear.context import NO_TP, TPContext
from tpquant.tensor.places import sorted_input
from tpquant.tensor.quantized import TORCH_FUNCTIONS, QuantizedTensor, as_weight


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, tp: TPContext = NO_TP) -> Tensor:
    """Computes `F.linear`, and then the reduction across ranks that `tp` asks for.

    `F.linear` on a quantized weight is intercepted before torch decomposes it into ops that round before the bias.
    """
    if tp.reduces:
        if isinstance(weight, QuantizedTensor):
            return quantized_linear(input, weight, bias, tp)
        return stages.finish_floats(F.linear(input, weight), bias, tp)

    if type(weight) is QuantizedTensor and not (torch.compiler.is_compiling() or torch_private.is_observed()):
        # The backend's own shortcut for the commonest call.
        tracked = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (input, weight, bias))
        if not tracked and (prepared := weight.prepared) and (out := prepared(input, bias)) is not None:
            return out

    if not any(isinstance(operand, QuantizedTensor) for operand in (input, weight, bias)):
        return F.linear(input, weight, bias)
    with torch_private.without_subclass_functions():
        if not _is_a_frozen_layer(input, weight, bias):
            return F.linear(input, weight, bias)  # torch splits it into the matmuls of aten.py
    return quantized_linear(input, weight, bias)  # type: ignore[arg-type]


def quantized_linear(
    x: Tensor, weight: QuantizedTensor, bias: Tensor | None = None, tp: TPContext = NO_TP, ends: Tensor | None = None
) -> Tensor:
    """Computes the layer for a quantized weight, or for a stack whose experts' runs of tokens stop at `ends`."""
    with torch_private.without_subclass_functions():
        x = to_compute_dtype(x, weight.dtype)
    # On one rank, a weight that wants a gradient has come through aten's `mm`, which provides it.
    return _matmul(x, weight, bias, tp, ends, is_trained=tp.reduces and needs_grad(weight))


def experts_linear(x: Tensor, stack: QuantizedTensor, tp: TPContext, ends: Tensor) -> Tensor:
    """Computes a stack's layer, and the stack's gradient, for a caller that has not come through aten."""
    return _matmul(to_compute_dtype(x, stack.dtype), stack, None, tp, ends, is_trained=needs_grad(stack))


def _matmul(
    x: Tensor, weight: Any, bias: Tensor | None, tp: TPContext, ends: Tensor | None, is_trained: bool
) -> Tensor:
    if weight.places is not None and (is_trained or not weight.grid.axes[-1].is_input):
        # `places` is GPTQ's act-order permutation, in which the gradient or the output would come out. This copy
        # undoes it, and autograd can follow that.
        weight = weight.index_select(0, torch.arange(len(weight), device=x.device))
    x, operands = x if x.layout == torch.strided else x.to_dense(), as_weight(weight, ends)
    if weight.places is not None:
        stages.check_operands(x, operands.outputs, weight.places.shape[-1], bias, weight.places)
        x = sorted_input(x, weight.places, operands.inputs, ends)
    return differentiable(x, operands, bias, tp, weight if is_trained else None)


def to_compute_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the input in the dtype that the layer computes in."""
    if x.dtype == dtype and not torch_private.is_any_autocast_enabled():
        return x
    if x.is_floating_point() and not x.is_meta and torch.is_autocast_enabled(x.device.type):
        return x.to(torch.get_autocast_dtype(x.device.type))
    if x.dtype != dtype:
        raise RuntimeError(f"the input's dtype is {x.dtype} but the weight's is {dtype}; convert one with .to()")
    return x


def _is_a_frozen_layer(x: Tensor, weight: Tensor, bias: Any) -> bool:
    if not isinstance(weight, QuantizedTensor) or weight.ndim != 2 or weight.spec is None or needs_grad(weight):
        return False
    if isinstance(x, (QuantizedTensor, DTensor)) or isinstance(bias, (QuantizedTensor, DTensor)):
        return False
    return bias is None or bias.shape == weight.shape[:1]


TORCH_FUNCTIONS[F.linear] = linear
