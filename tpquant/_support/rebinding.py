"""Runs another library's function with some of its global names replaced, and patches nothing."""

import types
from collections.abc import Callable, Mapping
from typing import Any


def with_globals(function: Callable[..., Any], replacements: Mapping[str, Any]) -> Callable[..., Any]:
    """Returns a copy of a function that finds `replacements` under those global names, with its decorators."""

    def rebound(inner: types.FunctionType) -> types.FunctionType:
        # Given a module's name, dynamo would look the globals up in that module.
        names = {name: value for name, value in inner.__globals__.items() if name != "__name__"}
        return _copy(inner, names | dict(replacements), inner.__closure__)

    return beneath_decorators(function, rebound)


def beneath_decorators(function: Callable[..., Any], change: Callable[[Any], Callable[..., Any]]) -> Callable[..., Any]:
    """Returns `change` of the undecorated function, under copies of the decorators that `functools.wraps` marks."""
    if not isinstance(function, types.FunctionType):
        raise TypeError(f"cannot copy {function!r}, which is not a Python function")
    if (wrapped := getattr(function, "__wrapped__", None)) is None:
        return change(function)
    cells = function.__closure__ or ()
    if not any(_holds(cell, wrapped) for cell in cells):
        raise TypeError(f"cannot see how the decorator of {function.__qualname__} calls it")
    inner = beneath_decorators(wrapped, change)
    closure = tuple(types.CellType(inner) if _holds(cell, wrapped) else cell for cell in cells)
    outer = _copy(function, function.__globals__, closure)
    vars(outer)["__wrapped__"] = inner
    return outer


def _holds(cell: types.CellType, value: Any) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # it is empty
        return False


def _copy(function: types.FunctionType, names: dict[str, Any], closure: Any) -> types.FunctionType:
    # Dynamo caches by code object, so the copy must not share one.
    copy = types.FunctionType(function.__code__.replace(), names, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__, copy.__annotations__ = function.__kwdefaults__, function.__annotations__
    copy.__module__, copy.__qualname__, copy.__doc__ = function.__module__, function.__qualname__, function.__doc__
    vars(copy).update(vars(function))
    return copy
