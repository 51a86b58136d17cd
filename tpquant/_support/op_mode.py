"""The base of `invariant_`'s torch function mode, and the way out of it for tpquant's own kernels."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from tpquant._support import torch_private

F = TypeVar("F", bound=Callable[..., Any])


class OpMode(TorchFunctionMode):
    """A mode that replaces a model's ops. Like any mode, it holds for one thread, and only while it is entered."""


def is_on() -> bool:
    return any(isinstance(mode, OpMode) for mode in torch_private.function_modes())


def outside(function: F) -> F:
    """Has a function run with torch's own ops. In a compiled graph, kernels are single ops and need no such care."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or not (modes := torch_private.function_modes()):
            return function(*args, **kwargs)
        torch_private.set_function_modes([mode for mode in modes if not isinstance(mode, OpMode)])
        try:
            return function(*args, **kwargs)
        finally:
            torch_private.set_function_modes(modes)

    return run  # type: ignore[return-value]
