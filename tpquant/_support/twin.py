"""Copies a model's modules but not its weights, so that something can be tried out and the model stay as it is."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from tpquant._support import torch_private


def twin_of(model: nn.Module, weight: Callable[[Tensor], Tensor], other: Callable[[Tensor], Tensor]) -> nn.Module:
    """In evaluation mode. `weight` gives what stands for each parameter, and `other` for each other tensor."""
    stand_ins: dict[int, Any] = {id(parameter): weight(parameter) for parameter in model.parameters()}
    for module in model.modules():
        for value in (*torch_private.own_buffers(module).values(), *vars(module).values()):
            if isinstance(value, Tensor) and id(value) not in stand_ins:
                stand_ins[id(value)] = other(value)
    return copy.deepcopy(model, stand_ins).eval()
