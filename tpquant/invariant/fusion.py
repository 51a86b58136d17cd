"""Runs an RMS norm, an MLP's gate or a rotary embedding as one kernel, with the bits of the ops that it replaces.

A module qualifies if its `forward` runs the very ops of a template here, whatever it is called.
"""

import copy
import functools
import inspect
import itertools
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tpquant._support import torch_private
from tpquant._support.origin import package_of
from tpquant._support.rebinding import with_globals
from tpquant.invariant.formulas import Formula, Formulas
from tpquant.kernels import invariant as kernels
from tpquant.kernels.functions import Function
from tpquant.nn import dispatch
from tpquant.nn.state import ATTRIBUTE, state_of

_DTYPES = torch.float32, torch.bfloat16, torch.float16
_ACTIVATIONS: dict[Function, Callable[[Tensor], Tensor]] = {
    Function.SILU: F.silu,
    Function.GELU: F.gelu,
    Function.GELU_TANH: functools.partial(F.gelu, approximate="tanh"),
}
_ACTIVATION_NAMES = "act_fn", "activation_fn"
_NO_SETTINGS = "layer_idx", ATTRIBUTE
_ROTARY = "apply_rotary_pos_emb"
Forward = Callable[..., Any]


def fuse_(model: nn.Module) -> None:
    """Fuses what it can in an invariant model that needs no gradients, and whose modules will not change."""
    for module, forward in fusible_modules(model).items():
        dispatch.set_forward(module, forward)
    found: dict[type, Forward | None] = {}
    if all(map(kernels.can_rotate, {parameter.device for parameter in model.parameters()})):
        for module in filter(_runs_known_code, model.modules()):
            if type(module) not in found:
                found[type(module)] = _rotating_forward(type(module).forward)
            if found[type(module)] is not None:
                dispatch.set_forward(module, found[type(module)])


def fusible_modules(model: nn.Module) -> dict[nn.Module, Forward]:
    """Returns the model's RMS norms and gated MLPs, each with its fused `forward`."""
    by_kind, forwards = dict[Any, Forward | None](), dict[nn.Module, Forward]()
    for module in model.modules():
        if _runs_known_code(module) and (kind := _kind_of(module)) is not None:
            if kind not in by_kind:
                by_kind[kind] = _norm_forward(module) if not any(module.children()) else _mlp_forward(module)
            if forward := by_kind[kind]:
                forwards[module] = forward
    return forwards


def _runs_known_code(module: nn.Module) -> bool:
    is_known = package_of(type(module).forward) in ("torch", "transformers", "kernels")
    return is_known and not (state_of(module).forward or dispatch.patched_forward(module))


def _kind_of(module: Any) -> Any:
    """Returns all that its ops could depend on, or None if it is neither of the two shapes of module."""
    children = dict(module.named_children())
    if children:
        activation = next((children[name] for name in _ACTIVATION_NAMES if name in children), None)
        if "down_proj" not in children or activation is None or torch_private.has_hooks(activation):
            return None
        return (
            (type(module), *children, _settings(module), _kind_of_leaf(activation))
            if _runs_known_code(activation)
            else None
        )
    shapes = {name: parameter.ndim for name, parameter in module.named_parameters()}
    return _kind_of_leaf(module) if shapes in ({}, {"weight": 1}) and _epsilons(module) else None


def _kind_of_leaf(module: nn.Module) -> Any:
    # transformers' activations hold their function, often as a new partial each.
    functions = [
        repr(value)
        for value in vars(module).values()
        if isinstance(value, functools.partial | types.BuiltinFunctionType)
        and not isinstance(value, dispatch.Dispatcher)
    ]
    return type(module), _settings(module), *(x.shape for x in module.parameters()), *functions


def _settings(module: nn.Module) -> tuple[Any, ...]:
    kinds = int | float | str | tuple | None
    return tuple(
        (name, repr(value))
        for name, value in vars(module).items()
        if isinstance(value, kinds) and name not in _NO_SETTINGS
    )


def _epsilons(module: nn.Module) -> list[str]:
    return [name for name, value in vars(module).items() if "eps" in name and isinstance(value, float)]


def _formulas(function: Callable[[Formulas, torch.dtype], Tensor]) -> list[Formula] | None:
    """Returns what a function computes in each dtype, or None if it cannot run on made-up inputs."""
    try:
        return [Formulas().of(function, dtype) for dtype in _DTYPES]
    except Exception:
        return None


# Norms.


def _norm_forward(module: Any) -> Forward | None:
    has_gain = any(True for _ in module.parameters())
    width = len(module.weight) if has_gain else 8

    def run(norm: Callable[[Tensor, Any], Tensor], formulas: Formulas, dtype: torch.dtype) -> Tensor:
        gain = formulas.input("gain", torch.ones(width, dtype=dtype)) if has_gain else None
        return norm(formulas.input("x", torch.ones(1, 2, width, dtype=dtype)), gain)

    actual = _formulas(functools.partial(run, lambda x, gain: type(module).forward(_with(module, weight=gain), x)))
    for name, adds_one, rounds_early in itertools.product(_epsilons(module), (False, True), (True, False)):
        template = functools.partial(_norm_by_ops, getattr(module, name), adds_one, rounds_early)
        if actual is not None and actual == _formulas(functools.partial(run, template)):
            return functools.partial(_norm, name, has_gain, adds_one, rounds_early)
    return None


def _norm_by_ops(eps: float, adds_one: bool, rounds_early: bool, x: Tensor, gain: Tensor | None) -> Tensor:
    out = x.float()
    out = out * torch.rsqrt(out.pow(2).mean(-1, keepdim=True) + eps)
    if gain is None:
        return out.to(x.dtype)
    if rounds_early and not adds_one:
        return out.to(x.dtype) * gain
    return (out * (gain.float() + 1.0 if adds_one else gain.float())).to(x.dtype)


def _norm(eps: str, has_gain: bool, adds_one: bool, rounds_early: bool, module: Any, *args: Any, **kwargs: Any) -> Any:
    gain = module.weight if has_gain else None
    if len(args) != 1 or kwargs or not _suits(args[0], gain):
        return type(module).forward(module, *args, **kwargs)
    return kernels.normalize(args[0], gain, None, getattr(module, eps), False, adds_one, rounds_early and not adds_one)


# Gated MLPs.


def _mlp_forward(module: Any) -> Forward | None:
    def run(mlp: Callable[[Any, Tensor], Tensor], formulas: Formulas, dtype: torch.dtype) -> Tensor:
        # Only the activation runs, and outside its own mode. Any other child shows in the formula by its name.
        children = {
            name: functools.partial(type(child).forward, child) if name in _ACTIVATION_NAMES else formulas.opaque(name)
            for name, child in module.named_children()
        }
        return mlp(_with(module, **children), formulas.input("x", torch.ones(1, 2, 8, dtype=dtype)))

    actual = _formulas(functools.partial(run, type(module).forward))
    for function in _ACTIVATIONS:
        template = functools.partial(_mlp, functools.partial(_gated_by_ops, function))
        if actual is not None and actual == _formulas(functools.partial(run, template)):
            return functools.partial(_mlp, functools.partial(_gated, function))
    return None


def _mlp(gated: Callable[[Tensor, Tensor], Tensor], module: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 1 or kwargs:
        return type(module).forward(module, *args, **kwargs)
    (x,) = args
    gate, up = (
        module.gate_up_proj(x).chunk(2, -1)
        if hasattr(module, "gate_up_proj")
        else (module.gate_proj(x), module.up_proj(x))
    )
    return module.down_proj(gated(gate, up))


def _gated(function: Function, gate: Tensor, up: Tensor) -> Tensor:
    return kernels.elementwise(gate, up, int(function), 0.0) if _suits(gate, up) else _gated_by_ops(function, gate, up)


def _gated_by_ops(function: Function, gate: Tensor, up: Tensor) -> Tensor:
    return _ACTIVATIONS[function](gate) * up


# Rotary embeddings.


def _rotating_forward(forward: Forward) -> Forward | None:
    """Returns an attention's `forward` with one kernel in place of its module's rotary function."""
    inner: Any = inspect.unwrap(forward)
    if not isinstance(inner, types.FunctionType) or _ROTARY not in inner.__code__.co_names:
        return None

    def run(function: Callable[..., Any], formulas: Formulas, dtype: torch.dtype) -> Any:
        shapes = {"query": (2, 6, 5, 14), "key": (2, 3, 5, 14), "cos": (2, 5, 14), "sin": (2, 5, 14)}
        return function(*(formulas.input(name, torch.ones(shape, dtype=dtype)) for name, shape in shapes.items()))

    original: Any = inner.__globals__.get(_ROTARY)
    actual = _formulas(functools.partial(run, original))
    if actual is None or actual != _formulas(functools.partial(run, _rotated_by_ops)):
        return None
    try:
        return with_globals(forward, {_ROTARY: functools.partial(_rotated, original)})
    except TypeError:
        return None


def _rotated_by_ops(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    cos, sin, half = cos.unsqueeze(1), sin.unsqueeze(1), query.shape[-1] // 2
    return tuple(x * cos + torch.cat((-x[..., half:], x[..., :half]), dim=-1) * sin for x in (query, key))


def _rotated(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if len(args) != 4 or kwargs or not _suits_rotation(*args):
        return original(*args, **kwargs)
    query, key, cos, sin = args
    rotated = kernels.rotate(query[0].transpose(0, 1), key[0].transpose(0, 1), cos[0], sin[0])
    return tuple(x[None].transpose(1, 2) for x in rotated)


def _suits_rotation(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> bool:
    """Whether they are one row of tokens, whose heads lie side by side as they will in the kernel's results."""
    if not (_suits(cos, sin) and cos.ndim == 3 and cos.shape == sin.shape and len(cos) == 1 and cos.shape[2] % 2 == 0):
        return False
    return all(
        _suits(x, cos)
        and x.ndim == 4
        and (len(x), *x.shape[2:]) == cos.shape
        and x.stride(3) <= x.stride(1) <= x.stride(2)
        for x in (query, key)
    )


def _suits(x: Tensor, other: Tensor | None) -> bool:
    if type(x) is not Tensor or x.dtype not in _DTYPES:
        return False
    return other is None or (type(other) in (Tensor, nn.Parameter) and other.dtype == x.dtype)


def _with(module: nn.Module, **attributes: Any) -> Any:
    """Returns a copy with these in place of its parameters or children, which its other methods see too."""
    changed = copy.copy(module)
    vars(changed).update(attributes)
    return changed
