"""The arguments of a call of a model, as a user gives them for an example or for calibration."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from tpquant._support import torch_private

Inputs = tuple[Any, ...] | list[Any] | Mapping[str, Any] | Tensor
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def arguments_of(inputs: Inputs) -> Arguments:
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    if not isinstance(inputs, tuple | list | Tensor):
        raise TypeError(f"example_inputs is a tuple of arguments or a dict of named ones; got {type(inputs).__name__}")
    return (inputs,) if isinstance(inputs, Tensor) else tuple(inputs), {}


def copied(arguments: Arguments, change: Callable[[Tensor], Tensor]) -> Arguments:
    """Returns a deep copy with `change(x)` for each tensor. A call may write to its arguments, or to a cache."""
    tensors = torch_private.tensors_in(arguments)
    return copy.deepcopy(arguments, {id(x): change(x) for x in tensors})
