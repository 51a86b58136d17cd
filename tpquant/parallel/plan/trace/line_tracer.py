"""Records which lines of the user's Python a dry run takes, and the variables wherever it could branch."""

import ast
import contextlib
import dis
import functools
import linecache
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn

from tpquant._support import torch_private
from tpquant.parallel.plan.trace.snapshots import Snapshot, snapshot

# Their branches are for caches, masks and kernels, and treat each head alike. Tests compare them with the whole model.
_LIBRARIES = {"torch", "transformers", "tpquant", "peft", "einops", "numpy", *sys.stdlib_module_names}
_INLINE_FUNCTIONS = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_APPLY = torch.autograd.Function.apply.__code__
ENTRY = 0


@dataclass
class Visits:
    """What ran of one function, in the calls of one module."""

    lines: set[int] = field(default_factory=set)
    # By the first line of a statement that can branch: the variables before it, each time.
    variables: dict[int, list[dict[str, Snapshot]]] = field(default_factory=lambda: defaultdict(list))
    autograd_function: Any = None  # whose `forward` this is. Its arguments are the variables at ENTRY.


class LineTracer:
    def __init__(self, running: list[str]) -> None:
        """`running` is the live list of the modules that are being called."""
        self.visits: dict[tuple[str, CodeType], Visits] = defaultdict(Visits)
        self.on_call: Callable[[FrameType], None] | None = None  # gets the calls of libraries too
        self._running = running

    def tracing(self) -> AbstractContextManager[None]:
        return _traced_by(self._called)

    def pausing(self) -> AbstractContextManager[None]:
        """Pauses this tracer, but no other, such as a debugger's."""
        return _traced_by(None) if sys.gettrace() == self._called else contextlib.nullcontext()

    def _called(self, frame: FrameType, event: str, argument: Any) -> Any:
        if self.on_call:
            self.on_call(frame)
        if not self._running or is_library(frame.f_globals.get("__name__")):
            return None
        visits = self.visits[self._running[-1], frame.f_code]
        if frame.f_back and frame.f_back.f_code is _APPLY:
            visits.autograd_function = frame.f_back.f_locals["cls"]
            visits.variables[ENTRY].append(_variables(frame))
        return functools.partial(self._stepped, visits)

    def _stepped(self, visits: Visits, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "line":
            visits.lines.add(frame.f_lineno)
            if start := _branching_lines(frame.f_code).get(frame.f_lineno):
                visits.variables[start].append(_variables(frame))
        return frame.f_trace


def is_user_code(function_or_class: Any) -> bool:
    inner = getattr(function_or_class, "func", function_or_class)  # of a partial
    return not is_library(getattr(inner, "__module__", None) or "builtins")


def runs_user_code(module: nn.Module) -> bool:
    """Whether it has any in its class, in a hook, or in a function that it holds."""
    hooks = (hook for table in torch_private.forward_hook_tables(module) for hook in table.values())
    return any(map(is_user_code, (type(module), *hooks, *filter(callable, vars(module).values()))))


@functools.cache
def body_of(code: CodeType) -> list[ast.stmt] | None:
    """Returns a function's statements, or None if it has no source, as at the prompt."""
    found: list[ast.stmt] = []
    linecache.checkcache(code.co_filename)
    for node in _functions_in("".join(linecache.getlines(code.co_filename))).get(code.co_firstlineno, ()):
        if isinstance(node, ast.FunctionDef):
            found += node.body if node.name == code.co_name else []
        elif code.co_name.startswith("<"):
            found.append(ast.copy_location(ast.Return(node.body if isinstance(node, ast.Lambda) else node), node))
    return found or None


def inner_bodies(statement: ast.stmt) -> list[list[ast.stmt]]:
    if isinstance(statement, _DEFINITIONS):
        return []  # they run as functions of their own
    clauses = [statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
    return [body for part in clauses for name in ("body", "orelse", "finalbody") if (body := getattr(part, name, None))]


def choices_in(statement: ast.stmt) -> list[ast.expr]:
    """Returns its expressions that may go more than one way, which a line tracer cannot tell apart."""
    parts = () if isinstance(statement, _DEFINITIONS) else ast.iter_child_nodes(statement)
    nodes = (node for part in parts if isinstance(part, ast.expr) for node in ast.walk(part))
    return [node for node in nodes if isinstance(node, ast.expr) and _is_choice(node)]


def has_jumps(code: CodeType) -> bool:
    return any(instruction.is_jump_target for instruction in dis.get_instructions(code))


@contextlib.contextmanager
def _traced_by(function: Any) -> Iterator[None]:
    before = sys.gettrace()
    sys.settrace(function)
    try:
        yield
    finally:
        sys.settrace(before)


def _variables(frame: FrameType) -> dict[str, Snapshot]:
    return {name: snapshot(value) for name, value in frame.f_locals.items()}


def _is_choice(node: ast.expr) -> bool:
    match node:  # such as `self.activations[name](x)`
        case ast.Call(ast.Subscript(_, key)) | ast.Call(ast.Call(ast.Name("getattr"), [_, key, *_])):
            return any(isinstance(part, ast.Name) for part in ast.walk(key))
    return isinstance(node, ast.IfExp | ast.BoolOp)


@functools.cache
def is_library(module_name: str | None) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


@functools.lru_cache(16)
def _functions_in(source: str) -> dict[int, list[Any]]:
    """Returns the functions in a file, by their first line."""
    found = defaultdict(list)
    with contextlib.suppress(SyntaxError):  # the file has changed since it was imported
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, (ast.FunctionDef, *_INLINE_FUNCTIONS)):
                found[min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))].append(node)
    return found


@functools.cache
def _branching_lines(code: CodeType) -> dict[int, int]:
    """Maps each line of a statement that can branch, not counting its inner bodies, to its first line."""
    if (body := body_of(code)) is None:
        return {line: code.co_firstlineno for *_, line in code.co_lines() if line and has_jumps(code)}
    lines, statements = dict[int, int](), list(body)
    for statement in statements:
        bodies = inner_bodies(statement)
        statements += [inner for block in bodies for inner in block]
        if bodies or choices_in(statement):
            last = max(bodies[0][0].lineno - 1, statement.lineno) if bodies else statement.end_lineno or 0
            lines |= dict.fromkeys(range(statement.lineno, last + 1), statement.lineno)
    return lines
