"""Gives one computation's value the gradient of another."""

from typing import Any

import torch
from torch import Tensor


def with_gradient_of(plain: Tensor, value: Tensor) -> Tensor:
    return _WithGradientOf.apply(plain, value.detach())


class _WithGradientOf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plain: Tensor, value: Tensor) -> Tensor:
        return value.clone()  # autograd forbids changing an output that is also an input

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, None
