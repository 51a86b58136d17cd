"""The torch function mode that an invariant model runs in.

Most calls are views or single roundings, and go straight on. Any other runs in the dispatch mode of aten_mode.py. That
one alone would be slow for the many, and the compiler cannot trace it: so it is entered inside a node of the graph.
"""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from tpquant._support import patches, torch_private
from tpquant._support.op_mode import OpMode
from tpquant._support.rebinding import with_globals
from tpquant.invariant import functions, known_ops, ops
from tpquant.invariant.aten_mode import ReplacingOps
from tpquant.nn import dispatch
from tpquant.nn.state import state_of
from tpquant.tensor import QuantizedTensor


def _with_in_place_forms(names: frozenset[str]) -> frozenset[str]:
    return names | {f"{name}_" for name in names}


_EXACT = _with_in_place_forms(known_ops.EXACT) | known_ops.PYTHON
_ARITHMETIC = _with_in_place_forms(known_ops.ARITHMETIC) | {"__rdiv__"}
_OPERATORS = {"__matmul__", "__rmatmul__", "__pow__", "__rpow__", "__ipow__"}
_BY_CALLER: dict[Any, Any] = {
    F.linear: ops.IN_A_LAYER,
    F.layer_norm: ops.IN_A_NORM_WITHOUT_GRADIENTS,
    F.instance_norm: ops.IN_AN_INSTANCE_NORM,
}
_IN_GRAPHS: dict[str, Callable[..., Any]] = {}


class Invariant(OpMode):
    """Replaces each op whose last bits could depend on shapes, strides or threads, or else raises."""

    is_strict = True

    @patches.never_compiled_alone
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return _traced(type(self), func, args, kwargs)
        name = getattr(func, "__name__", "")
        if name in _EXACT or (name in _ARITHMETIC and _is_one_rounding(args, kwargs)):
            return func(*args, **kwargs)
        return _run(func, self.is_strict, args, kwargs)


class InvariantWherePossible(Invariant):
    """Lets an unknown op run as it is, where nothing has promised equal bits."""

    is_strict = False


def _is_one_rounding(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    for x in args:
        if isinstance(x, complex) or (isinstance(x, torch.Tensor) and x.dtype.is_complex):
            return False
    return not kwargs


def _run(func: Any, is_strict: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if func is F.scaled_dot_product_attention:  # torch picks among several ops for it, by the operands' shapes
        return functions.scaled_dot_product_attention(*args, **kwargs)
    if func is F.multi_head_attention_forward:
        return _in_mode(Invariant if is_strict else InvariantWherePossible, _multi_head_attention(), *args, **kwargs)
    if func is F.linear and len(args) > 1 and type(args[1]) is QuantizedTensor:
        return func(*args, **kwargs)
    if torch_private.namespace_of(func) == "higher_order":  # control flow, mostly of a graph that the mode has traced
        if is_strict and "attention" in func.__name__:
            _refuse(func.__name__, "")
        return func(*args, **kwargs)
    caller = func if func in _BY_CALLER and not (func is F.layer_norm and torch.is_grad_enabled()) else None
    return torch_private.call_in_dispatch_mode(_aten_mode(caller, is_strict), func, *args, **kwargs)


@functools.cache
def _multi_head_attention() -> Callable[..., Any]:
    """Returns torch's function without its check for modes, so that the mode can see the calls inside it."""
    return with_globals(F.multi_head_attention_forward, {"has_torch_function": lambda operands: False})


@functools.cache
def _aten_mode(caller: Any, is_strict: bool) -> ReplacingOps:
    return ReplacingOps(_BY_CALLER.get(caller, ops.REPLACEMENTS), _refuse if is_strict else lambda op, reason: None)


def _traced(mode: type[Invariant], func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Does the mode's work while dynamo traces it."""
    how, key = _how_to_trace(func)
    if how == "as a node" or (how == "arithmetic" and not _is_one_rounding(args, kwargs)):
        return _run_in_graph(key, mode.is_strict, *args, **kwargs)
    if how == "as a method":  # dynamo cannot trace into the methods that torch writes in Python
        return getattr(args[0], key)(*args[1:], **kwargs)
    if how == "with functions":  # such as a checkpoint, whose function would otherwise run outside the mode
        args = tuple([functools.partial(_in_mode, mode, x) if callable(x) else x for x in args])
    return func(*args, **kwargs)


def _in_mode(mode: type[Invariant], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with mode():
        return function(*args, **kwargs)


@patches.constant_in_graph
def _how_to_trace(func: Any) -> tuple[str, str]:
    """Returns how to trace a call of this function, and the key or the name by which to make it."""
    name, namespace = getattr(func, "__name__", ""), torch_private.namespace_of(func)
    if namespace == "higher_order":
        return "with functions", ""
    if namespace is None:
        is_an_op = name in _OPERATORS or hasattr(F, name) or torch_private.returns_tensors(name)
        if name in _EXACT or not is_an_op:
            is_method = inspect.isfunction(func) and getattr(torch.Tensor, name, None) is func
            return "as a method" if is_method else "as it is", name
    elif namespace in known_ops.NAMESPACES:
        return "as it is", ""
    patches.keep_dynamo_out_of(_run_in_graph)
    key = f"{getattr(func, '__module__', None)}.{getattr(func, '__qualname__', func)}"
    _IN_GRAPHS[key] = func
    return "arithmetic" if name in _ARITHMETIC else "as a node", key


def _run_in_graph(key: str, is_strict: bool, /, *args: Any, **kwargs: Any) -> Any:
    return _run(_IN_GRAPHS[key], is_strict, args, kwargs)


def _refuse(op: Any, reason: str) -> None:
    """Raises, naming the module that is running. A hook may only be looking at values, so there it warns."""
    if torch_private.is_in_a_compiled_graph():  # the mode has traced it, so this op only serves a gradient
        return
    running, is_in_hook = _running_modules()
    where = "this model"
    if running:
        name = next((name for name, module in running[-1].named_modules() if module is running[0]), "")
        where = f"{name or 'the model'} ({type(running[0]).__name__})"
    why = f": {reason}" if reason else ""
    if is_in_hook:
        message = f"a hook on {where} calls {op}, whose last bits may depend on the batch or the world size{why}"
        warnings.warn(message, stacklevel=2)
    else:
        raise ops.NotInvariant(
            f"{where} calls {op}, which has no invariant version{why}. Write that step with other ops, or apply "
            "invariant_ only to the other modules"
        ) from None


def _running_modules() -> tuple[list[nn.Module], bool]:
    """Returns the modules on the call stack, the innermost first, and whether that one is running a hook."""
    running, is_in_hook, frame = list[nn.Module](), False, inspect.currentframe()
    while frame is not None:
        is_forward = frame.f_code is dispatch.dispatch.__code__
        module = frame.f_locals["module"] if is_forward else torch_private.module_called_in(frame)
        if module is not None:
            is_in_hook |= not running and not is_forward and _has_our_forward(module)
            running.append(module)
        frame = frame.f_back
    return running, is_in_hook


def _has_our_forward(module: nn.Module) -> bool:
    return state_of(module).op_mode is not None and isinstance(vars(module).get("forward"), dispatch.Dispatcher)
