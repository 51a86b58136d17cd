"""Finds what a user's function can read besides its arguments, so that a change between two layers is noticed."""

import functools
import types
from collections import deque
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn

from tpquant.parallel.plan.trace.line_tracer import is_library
from tpquant.parallel.plan.trace.repeats import LayersDiffer
from tpquant.parallel.plan.trace.snapshots import CONSTANTS, Contents

# Their objects, such as configs and loggers, keep all their state in attributes.
_PLAIN_PACKAGES = {"torch", "transformers", "peft", "einops", "tpquant", "logging", "argparse", "typing"}
_DESCRIPTORS = (property, staticmethod, classmethod, functools.cached_property)


class OutsideState:
    """The globals, closures and class attributes that a function names, as they were when it was called.

    Raises `LayersDiffer` if it reaches state that cannot be compared, such as an iterator or a context variable.
    """

    def __init__(self, frame: types.FrameType, inside: Collection[nn.Module]) -> None:
        """`inside` are the modules of the layer that is running."""
        code, variables = frame.f_code, frame.f_locals
        self.name, self._inside = code.co_name, set(map(id, inside))
        self._names = {code.co_name, *code.co_names, *(text for text in code.co_consts if isinstance(text, str))}
        self._places: list[tuple[Mapping[str, Any], str]] = []
        self._visited: set[int] = set()
        self._add_table(frame.f_globals)
        for name, value in variables.items():
            if name in code.co_freevars or isinstance(value, nn.Module | type | types.ModuleType):
                self._visit(value)
        self._before = self._contents()

    def has_changed(self) -> bool:
        return not self._contents().is_same(self._before)

    def _contents(self) -> Contents:
        return Contents([table.get(name) for table, name in self._places])

    def _add_table(self, table: Mapping[str, Any]) -> None:
        for name in self._names & table.keys():
            self._places.append((table, name))
            self._visit(table[name])

    def _visit(self, value: Any) -> None:
        if isinstance(value, (*CONSTANTS, Tensor, *_DESCRIPTORS)) or id(value) in self._visited:
            return
        self._visited.add(id(value))
        if isinstance(value, type):
            for base in (base for base in value.__mro__ if not is_library(base.__module__)):
                self._add_table(vars(base))
        elif isinstance(value, types.ModuleType):
            self._add_table({} if is_library(value.__name__) else vars(value))
        elif isinstance(value, types.FunctionType):
            self._add_table(vars(value))
        elif isinstance(value, types.MethodType | types.BuiltinFunctionType):
            self._visit(value.__self__)
        elif isinstance(value, functools.partial):
            self._visit_all([value.func, *value.args, *value.keywords.values()])
        elif isinstance(value, dict | list | tuple | set | frozenset | deque):
            self._visit_all([*value, *value.values()] if isinstance(value, dict) else value)
        elif isinstance(value, nn.Module) and id(value) not in self._inside:
            raise LayersDiffer(f"{self.name} can reach a module outside its layer")
        elif all(map(_keeps_state_in_attributes, type(value).__mro__)):
            self._add_table(getattr(value, "__dict__", {}))
            self._visit(type(value))
        else:
            raise LayersDiffer(f"{self.name} uses a {type(value).__name__}, whose state cannot be watched")

    def _visit_all(self, values: Collection[Any]) -> None:
        for value in values:
            self._visit(value)


def _keeps_state_in_attributes(cls: type) -> bool:
    if cls in (object, types.SimpleNamespace) or cls.__module__.partition(".")[0] in {*_PLAIN_PACKAGES, "abc"}:
        return True
    return not is_library(cls.__module__) and not getattr(cls, "__slots__", None)
