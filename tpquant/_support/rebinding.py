"""Runs another library's function with some of its global names replaced, and patches nothing."""

import types
from collections.abc import Callable, Mapping
from typing import Any


def with_globals(function: Callable[..., Any], replacements: Mapping[str, Any]) -> Callable[..., Any]:
    """Returns a copy of a function that finds `replacements` under those global names.

    Decorators made with `functools.wraps` are copied too, so that they call the copy.
    """
    if not isinstance(function, types.FunctionType):
        raise TypeError(f"cannot replace the globals of {function!r}, which is not a Python function")
    if (wrapped := getattr(function, "__wrapped__", None)) is None:
        # Given a module's name, dynamo would look the globals up in that module.
        names = {name: value for name, value in function.__globals__.items() if name != "__name__"}
        return _copy(function, names | dict(replacements), function.__closure__)
    cells = function.__closure__ or ()
    if not any(_holds(cell, wrapped) for cell in cells):
        raise TypeError(f"cannot see how the decorator of {function.__qualname__} calls it")
    inner = with_globals(wrapped, replacements)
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
