"""Gives one computation's value the gradient of another."""

from typing import Any

import torch
from torch import Tensor

from tpquant._support import torch_private


def with_gradient_of(plain: Tensor, value: Tensor) -> Tensor:
    if not torch.compiler.is_compiling() and torch_private.is_transformed():  # `torch.func` takes no such Function
        return value.detach() + (plain - plain.detach()).nan_to_num(0)
    return _WithGradientOf.apply(plain, value.detach())


class _WithGradientOf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plain: Tensor, value: Tensor) -> Tensor:
        return value.clone()  # autograd forbids changing an output that is also an input

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, None
