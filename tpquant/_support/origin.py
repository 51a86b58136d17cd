"""Finds which library wrote a piece of code."""

import functools
import types
from typing import Any

import wrapt
from torch import nn

from tpquant._support import torch_private


def package_of(code: Any) -> str:
    """Returns the top-level package that defines a function, a class, or an object's class."""
    if isinstance(code, (wrapt.FunctionWrapper, wrapt.BoundFunctionWrapper)):  # it poses as what it wraps
        return package_of(code._self_wrapper)
    if isinstance(code, functools.partial):
        return package_of(code.func)
    if isinstance(code, types.MethodType):
        return package_of(code.__func__)
    if isinstance(code, types.FunctionType):  # `functools.wraps` would give it another's `__module__`
        return code.__globals__.get("__name__", "").partition(".")[0]
    named = code if isinstance(code, (type, types.BuiltinFunctionType)) else type(code)
    return (named.__module__ or "").partition(".")[0]


def packages_of_hooks(module: nn.Module) -> set[str]:
    """Returns the packages whose hooks run before and after a module's `forward`."""
    hooks = (*torch_private.forward_pre_hooks(module), *torch_private.forward_hooks(module))
    return {package_of(hook.function) for hook in hooks}
