"""Checks, while the model is traced, that a template depends on nothing that would differ for its repeats.

It must leave no state behind, since its repeats would not. It must find the state that they would. And its index may
only pick its place in a KV cache.
"""

import ast
import functools
import sys
from collections import defaultdict
from types import CodeType, FrameType
from typing import Any

from torch import nn

from tpquant.parallel.plan.trace import line_tracer
from tpquant.parallel.plan.trace.outside_state import OutsideState
from tpquant.parallel.plan.trace.repeats import LayersDiffer
from tpquant.parallel.plan.trace.replay import Replayer
from tpquant.parallel.plan.trace.snapshots import CONSTANTS, Contents, attributes_of

_NOT_THE_MODELS = {"tpquant", *sys.stdlib_module_names}
_TAKE_A_CACHE = {"causal_conv1d_forward"}  # transformers' functions that only hand the index on to it


class Watch:
    def __init__(self, copy: nn.Module, replayer: Replayer) -> None:
        self._repeats, self._stand_ins = replayer.repeats, replayer.stand_ins
        self._modules = {name: list(copy.get_submodule(name).modules()) for name in self._repeats.by_template}
        self._states = {name: self._state_of(name) for name in self._modules}
        self._stand_in_attributes = {name: dict(vars(layer)) for name, layer in self._stand_ins.items()}
        self._objects = {name: self._objects_in(name) for name in self._modules}
        self._object_states = {name: Contents(objects) for name, objects in self._objects.items()}
        self._outside: dict[str, list[OutsideState]] = defaultdict(list)  # by template
        self._checked: dict[str, set[CodeType]] = defaultdict(set)
        self._template: str | None = None  # the one that is running
        self._arguments: tuple[Any, Contents] | None = None

    def entered(self, template: str, arguments: Any) -> None:
        self._check_state(template)
        self._template, self._arguments = template, (arguments, Contents(arguments))

    def left(self, template: str) -> None:
        assert self._arguments is not None
        (arguments, before), self._template, self._arguments = self._arguments, None, None
        self._check_state(template)
        if not Contents(arguments).is_same(before):
            raise LayersDiffer(f"{template} changes an argument")

    def called(self, frame: FrameType) -> None:
        """Takes note of the call of any Python function."""
        template, code = self._template, frame.f_code
        if template is None or code in self._checked[template]:
            return
        self._checked[template].add(code)
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package in _NOT_THE_MODELS:
            return
        for attribute in self._repeats.index_attributes[template]:
            is_named = attribute in code.co_names or attribute in filter(_is_text, code.co_consts)
            if is_named and not (package == "transformers" and _only_picks_a_cache_entry(code, attribute)):
                raise LayersDiffer(f"{code.co_name} in {template} reads {attribute}")
        if not line_tracer.is_library(package) and package != "kernels":  # which only wraps transformers' functions
            self._outside[template].append(OutsideState(frame, self._modules[template]))

    def replayed(self, name: str) -> None:
        template = self._repeats.templates[name]
        self._check_stand_in(name)
        if not Contents(self._objects[template]).is_same(self._object_states[template]):
            raise LayersDiffer(f"an object that {template} holds has changed by the time of {name}")
        for state in self._outside[template]:
            if state.has_changed():
                raise LayersDiffer(f"something that {state.name} uses has changed by the time of {name}")

    def finished(self) -> None:
        for name in self._stand_ins:
            self._check_stand_in(name)

    def _state_of(self, template: str) -> Contents:
        return Contents([attributes_of(module) for module in self._modules[template]])

    def _objects_in(self, template: str) -> list[Any]:
        """Returns the attribute values that other code could change in place, such as a config."""
        values = (value for module in self._modules[template] for value in attributes_of(module).values())
        return list({id(value): value for value in values if not _is_constant(value)}.values())

    def _check_state(self, template: str) -> None:
        if not self._state_of(template).is_same(self._states[template]):
            raise LayersDiffer(f"an attribute or a buffer of {template} changes as the model runs")

    def _check_stand_in(self, name: str) -> None:
        now, before = vars(self._stand_ins[name]), self._stand_in_attributes[name]
        if now.keys() != before.keys() or any(now[key] is not value for key, value in before.items()):
            raise LayersDiffer(f"an attribute of {name} changes as the model runs")


def _is_constant(value: Any) -> bool:
    return isinstance(value, CONSTANTS) or (isinstance(value, tuple) and all(map(_is_constant, value)))


def _is_text(constant: Any) -> bool:
    return isinstance(constant, str)


@functools.cache
def _only_picks_a_cache_entry(code: CodeType, attribute: str) -> bool:
    """Whether all uses are like `past_key_values.update(k, v, self.layer_idx)` or `cache.layers[self.layer_idx]`."""
    nodes = [node for statement in line_tracer.body_of(code) or () for node in ast.walk(statement)]
    keys: list[ast.expr] = []
    for node in nodes:
        if isinstance(node, ast.Call) and (_is_on_a_cache(node.func) or ast.unparse(node.func) in _TAKE_A_CACHE):
            keys += [*node.args, *(keyword.value for keyword in node.keywords)]
        elif isinstance(node, ast.Subscript) and _is_on_a_cache(node.value):
            keys.append(node.slice)
    uses = [node for node in nodes if attribute in (getattr(node, "attr", None), getattr(node, "value", None))]
    return bool(uses) and all(use in keys for use in uses)


def _is_on_a_cache(node: ast.expr) -> bool:
    root = node
    while isinstance(root, ast.Attribute | ast.Subscript):
        root = root.value
    return root is not node and isinstance(root, ast.Name) and ("cache" in root.id or "past" in root.id)
