"""Reads the code that no dry run took, to see whether it could tell one rank's share from the whole width.

A variable is split if it differs between the two runs. Untaken code may change a split tensor element by element, as a
mask or dropout does. Any other use of a split variable, a split layer or a rewritten attribute counts against it.
"""

import ast
import inspect
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch
from torch import nn

from tpquant.parallel.plan.trace import line_tracer
from tpquant.parallel.plan.trace.line_tracer import Visits
from tpquant.parallel.plan.trace.needs import is_elementwise
from tpquant.parallel.plan.trace.snapshots import Checksum, Snapshot, are_alike

# They are not aten ops, or only call others.
_ALSO_ELEMENTWISE = {"dropout", "identity", "to", "type_as", "float", "half", "bfloat16", "contiguous", "detach"}
_SAME_ON_ALL_RANKS = {"dtype", "device", "ndim", "dim", "is_cuda", "requires_grad"}
_INTEGER = re.compile(r"-?\d")


@dataclass
class Scope:
    """What a split changes for one module's code."""

    module: nn.Module
    layers: Collection[str]  # full names
    attributes: Collection[str]  # that were rewritten, or hold a part for each head


def first_risk(code: CodeType, whole: Visits, local: Visits, scope: Scope) -> int | None:
    """Returns the line of untaken code in a function that might go wrong under the split."""
    if (body := line_tracer.body_of(code)) is None:
        names = {*scope.attributes, *(layer.rpartition(".")[2] for layer in scope.layers)}
        is_split = _split_variables(whole, local, code.co_firstlineno) or not names.isdisjoint(code.co_names)
        return code.co_firstlineno if is_split and line_tracer.has_jumps(code) else None
    for line, statement, node in _untaken(body, local.lines, code.co_firstlineno):
        reader = _Reader(scope, _split_variables(whole, local, line), _possible_activations(code, local, line))
        if not (reader.allows(statement) if node is statement else reader.allows_choice(node, statement)):
            return node.lineno
    return None


def methods_of(module: nn.Module) -> list[CodeType]:
    """Returns the methods that the user wrote and that are not overridden."""
    classes = filter(line_tracer.is_user_code, reversed(type(module).__mro__))
    methods = {name: value for cls in classes for name, value in vars(cls).items() if inspect.isfunction(value)}
    return [inspect.unwrap(method).__code__ for name, method in methods.items() if name != "__init__"]


def first_risk_in_backward(function: Any, whole: Visits, local: Visits, scope: Scope) -> int | None:
    """Returns a risky line of an `autograd.Function`'s `backward`. Any variable there may be split."""
    code = inspect.unwrap(function.backward).__code__
    if not _split_variables(whole, local, line_tracer.ENTRY):
        return None
    share: tuple[Snapshot, Snapshot] = [Checksum((2,), 0, 0)], [Checksum((1,), 0, 0)]
    reader, body = _Reader(scope, dict.fromkeys(code.co_varnames[1:], share)), line_tracer.body_of(code)
    values = ((statement.lineno, getattr(statement, "value", statement)) for statement in body or ())
    risks = (line for line, value in values if not reader.is_elementwise(value))
    return next(risks, None if body else code.co_firstlineno)


def first_call_of_a_layer(code: CodeType, scope: Scope) -> int | None:
    """Returns the line where a method that never ran calls a split layer. It may be a way in, such as `encode`."""
    reader = _Reader(scope, {})
    nodes = (node for statement in line_tracer.body_of(code) or () for node in ast.walk(statement))
    return next((node.lineno for node in nodes if isinstance(node, ast.Call) and reader.is_layer(node.func)), None)


def _untaken(body: list[ast.stmt], ran: set[int], line: int) -> Iterator[tuple[int, ast.stmt, Any]]:
    """Yields statements that did not run and expressions that might go another way, each after its branch's line."""
    for statement in body:
        if isinstance(statement, ast.Raise | ast.Assert):
            continue
        if ran.isdisjoint(range(statement.lineno, (statement.end_lineno or 0) + 1)):
            yield line, statement, statement
            continue
        bodies = line_tracer.inner_bodies(statement)
        line = statement.lineno if bodies else line
        for inner in bodies:
            is_one_line = inner[0].lineno == statement.lineno  # its line runs either way
            untaken = list(_untaken(inner, set() if is_one_line else ran, line))
            yield from untaken
            if isinstance(statement, ast.If | ast.While) and any(node is inner[0] for *_, node in untaken):
                yield line, statement, statement.test
        yield from ((statement.lineno, statement, choice) for choice in line_tracer.choices_in(statement))


def _split_variables(whole: Visits, local: Visits, line: int) -> dict[str, tuple[Snapshot, Snapshot]]:
    visits = zip(whole.variables.get(line, ()), local.variables.get(line, ()))
    values = ((name, one.get(name, []), other[name]) for one, other in visits for name in other)
    return {name: (one, other) for name, one, other in values if not are_alike(one, other)}


def _possible_activations(code: CodeType, visits: Visits, line: int) -> set[str]:
    """Returns the variables that are not known to be numbers or masks."""
    seen = (item for variables in visits.variables.get(line, ()) for item in variables.items())
    numbers = {name for name, value in seen if value and not any(isinstance(leaf, Checksum) for leaf in value)}
    names = (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
    return {name for name in names if name not in numbers and name != "self" and "mask" not in name}


@dataclass
class _Reader:
    scope: Scope
    split: dict[str, tuple[Snapshot, Snapshot]]
    activations: Collection[str] = ()

    def allows(self, node: Any) -> bool:
        match node:
            case ast.Raise() | ast.Assert() | ast.If(body=[ast.Raise()], orelse=[]):
                return True
            case ast.If(test, body, orelse):
                return self._is_whole(test) and all(map(self.allows, (*body, *orelse)))
            case ast.Assign([target], value) | ast.AugAssign(target, _, value) if self._is_split_tensor(target):
                is_matmul = isinstance(getattr(node, "op", None), ast.MatMult)
                return self.is_elementwise(value) and not is_matmul and not self._joins_more(value, target)
            case ast.Expr(ast.Call(ast.Attribute(target)) as call) if self._is_split_tensor(target):
                return self.is_elementwise(call) and not self._joins_more(call, target)  # in place
        return self._is_whole(node)

    def allows_choice(self, node: ast.expr, statement: ast.stmt) -> bool:
        if isinstance(node, ast.IfExp) and self._is_whole(node.test) and getattr(statement, "value", None) is node:
            return self.allows(statement)
        if isinstance(node, ast.IfExp) and all(
            _INTEGER.fullmatch(ast.unparse(arm)) for arm in (node.body, node.orelse)
        ):
            return self._is_whole(statement)  # it may be a dim
        return self._is_whole(node)

    def is_layer(self, node: ast.expr) -> bool:
        """Whether it spells a split layer, as `self.up` or `block.mlp[0]` may."""
        if not isinstance(node, ast.Attribute | ast.Subscript):
            return False
        _, *path = re.sub(r"\[([^]]*)\]", r".[\1]", ast.unparse(node)).split(".")
        parts = (part.strip("[]") if part[1:-1].isdigit() else "*" if "[" in part else part for part in path)
        pattern = re.escape(".".join(parts)).replace(r"\*", "[^.]+")
        is_named = any("[" not in part for part in path)
        return is_named and any(re.fullmatch(rf"(.*\.)?{pattern}", layer) for layer in self.scope.layers)

    def _joins_more(self, node: Any, target: Any) -> bool:
        """Whether it has another activation, which may be mixed, or a parameter, whose gradient would be partial."""
        match node:
            case ast.Name(name):
                return name != target.id and (name in self.activations or name in self.split)
            case ast.Attribute(_, name) if name in (*_SAME_ON_ALL_RANKS, "shape", "size"):
                return False
            case ast.Attribute(ast.Name("self"), name):
                held = getattr(self.scope.module, name, None)
                has_parameters = isinstance(held, nn.Module) and bool(list(held.parameters()))
                return held is None or isinstance(held, nn.Parameter) or has_parameters
            case ast.IfExp(_, body, orelse):
                return self._joins_more(body, target) or self._joins_more(orelse, target)
        return any(self._joins_more(child, target) for child in ast.iter_child_nodes(node))

    def _is_whole(self, node: Any) -> bool:
        """Whether it means the same on every rank as in the unsharded model."""
        match node:
            case ast.Name(name, ast.Load()):
                return name not in self.split
            case ast.Attribute(value, name) if name in _SAME_ON_ALL_RANKS and self._is_split_tensor(value):
                return True
            case ast.Compare(ast.Name(), [ast.Is() | ast.IsNot()], [ast.Constant()]):
                return True
            case ast.Subscript(ast.Attribute(x, "shape"), dim) | ast.Call(ast.Attribute(x, "size"), [dim]):
                if self._is_split_tensor(x) and _INTEGER.fullmatch(index := ast.unparse(dim)):
                    return len({shape[int(index) :][:1] for shape in self._shapes(x)}) == 1
            case ast.Attribute(value, "shape" | "size" | "numel") if self._is_split_tensor(value):
                return len(self._shapes(value)) == 1
            case ast.Attribute(_, name) if name in self.scope.attributes:
                return False
        return not self.is_layer(node) and all(map(self._is_whole, ast.iter_child_nodes(node)))

    def is_elementwise(self, node: Any) -> bool:
        if self._is_split_tensor(node) or self._is_whole(node):
            return True
        match node:
            case ast.BinOp(left, op, right) if not isinstance(op, ast.MatMult):
                operands = [left, right]
            case ast.Tuple(items):
                operands = items
            case ast.UnaryOp(_, operand):
                operands = [operand]
            case ast.Compare(left, _, others):
                operands = [left, *others]
            case ast.IfExp(test, body, orelse) if self._is_whole(test):
                operands = [body, orelse]
            case ast.Call(ast.Attribute(owner, name), args, keywords) if self._names_elementwise_op(owner, name):
                operands = [owner, *args, *(keyword.value for keyword in keywords)]
            case _:
                return False
        return all(map(self.is_elementwise, operands))

    def _names_elementwise_op(self, owner: ast.expr, name: str) -> bool:
        if ast.unparse(owner) == "self":
            function = getattr(self.scope.module, name, None)
            if line_tracer.is_user_code(function):
                return False
            name = getattr(function, "__name__", type(function).__name__).lower()
        elif ast.unparse(owner) not in ("F", "torch", "torch.nn.functional") and self._is_whole(owner):
            return False  # such as `statistics.add(x)`
        op = getattr(torch.ops.aten, name.rstrip("_"), None)
        # One that also has a reducing form, such as `max`, does not count.
        forms = [getattr(op, form) for form in ("default", "Tensor", "Scalar", "self") if hasattr(op, form)]
        return name in _ALSO_ELEMENTWISE or (bool(forms) and is_elementwise(forms[0]))

    def _is_split_tensor(self, node: Any) -> bool:
        both = self.split.get(node.id, ()) if isinstance(node, ast.Name) else ()
        return bool(both) and all(len(value) == 1 and isinstance(value[0], Checksum) for value in both)

    def _shapes(self, tensor: Any) -> set[tuple[int, ...]]:
        return {leaf.shape for (leaf,) in self.split[tensor.id] if isinstance(leaf, Checksum)}
