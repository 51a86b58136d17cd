"""Copies a model's modules and shares all that they hold, so that the copy can be set up differently and run."""

import functools
import types
from typing import Any

from torch import nn

from tpquant._support import torch_private
from tpquant._support.origin import package_of
from tpquant.nn.state import ATTRIBUTE, state_of, update_state

_Copies = dict[int, nn.Module]  # by the id of the original
# A model may not run at all without their hooks, which gather, move or prune its weights.
_LIBRARIES = {"tpquant", "torch", "transformers", "peft", "accelerate", "deepspeed"}


def shallow_copy(model: nn.Module, with_users_hooks: bool = True) -> Any:
    """Returns new modules with the model's weights and hooks, without any compiling or data parallelism around them.

    A user's code notices no difference: a hook is given the model's own module, and an attribute that a hook or a
    `forward` sets shows on both.
    """
    copies: _Copies = {id(module): object.__new__(type(module)) for module in model.modules()}
    for module in model.modules():
        copy = copies[id(module)]
        vars(copy).update({name: _rebound(value, copies) for name, value in vars(module).items()})
        state = state_of(module)
        if state.site is not None:
            patched_forward = _rebound(state.patched_forward, copies)
            update_state(copy, site=state.site.on_shallow_copy(copy), patched_forward=patched_forward)
        torch_private.set_children(copy, lambda child: copies[id(child)])
        torch_private.set_call(copy, _LinkedCall(module, copy, with_users_hooks))
        if (inner := _wrapped_by(module)) is not None:
            vars(copy)["forward"] = copies[id(inner)]
    return copies[id(model)]


def unlink_(copy: nn.Module) -> None:
    """Stops sharing attributes with the model, which costs time on each call and which only a user's code needs."""
    for module in copy.modules():
        torch_private.copy_parameter_table(module)  # peft and styles swap weights for the length of a forward
        if not torch_private.has_hooks(module):
            torch_private.set_call(module, None)


def _wrapped_by(module: nn.Module) -> nn.Module | None:
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return module.module
    return next((child for name, child in module.named_children() if name in torch_private.WRAPPED_MODULE_NAMES), None)


def _rebound(value: Any, copies: _Copies, with_closure: bool = True) -> Any:
    """Returns `value`, calling the copies wherever it called the model's modules."""
    if not callable(value):
        return value
    value = torch_private.uncompiled(value)
    if isinstance(value, nn.Module):
        return copies.get(id(value), value)
    if isinstance(value, types.MethodType) and id(value.__self__) in copies:
        return types.MethodType(_rebound(value.__func__, copies, with_closure), copies[id(value.__self__)])
    if isinstance(value, functools.partial):
        function, *args = (_rebound(part, copies, with_closure) for part in (value.func, *value.args))
        partial = type(value)(function, *args, **value.keywords)
        vars(partial).update(vars(value))
        return partial
    if isinstance(value, types.FunctionType) and value.__closure__ and with_closure:
        closure = tuple(_rebound_cell(cell, copies) for cell in value.__closure__)
        function = types.FunctionType(value.__code__, value.__globals__, None, value.__defaults__, closure)
        function.__kwdefaults__ = value.__kwdefaults__
        return functools.update_wrapper(function, value)
    return value


def _rebound_cell(cell: types.CellType, copies: _Copies) -> types.CellType:
    """Rebinds a closure's variable if it holds the `forward` that a wrapper replaced. Others stay shared."""
    if cell != types.CellType() and isinstance(cell.cell_contents, types.MethodType | functools.partial):
        return types.CellType(_rebound(cell.cell_contents, copies, with_closure=False))
    return cell


class _LinkedCall:
    """Runs a copy's `forward` between the original's hooks, and carries new attributes from one to the other."""

    def __init__(self, module: nn.Module, copy: nn.Module, with_users_hooks: bool) -> None:
        self._module, self._copy, self._seen = module, copy, dict(vars(module))
        self._with_users_hooks = with_users_hooks

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, output, started = self._module, None, []
        try:
            for hook in torch_private.forward_pre_hooks(module):
                if hook.takes_kwargs:
                    args, kwargs = self._run(hook, args, kwargs) or (args, kwargs)
                elif (result := self._run(hook, args, kwargs)) is not None:
                    args = result if isinstance(result, tuple) else (result,)
            output = self._forward(args, kwargs)
            for hook in torch_private.forward_hooks(module):
                started.append(hook)
                if (result := self._run(hook, args, kwargs, output)) is not None:
                    output = result
            return output
        except BaseException:
            for hook in torch_private.forward_hooks(module):
                if hook.is_always_called and hook not in started:
                    self._run(hook, args, kwargs, output)
            raise

    def _run(self, hook: torch_private.Hook, args: Any, kwargs: Any, *output: Any) -> Any:
        package = package_of(hook.function)
        if not (self._with_users_hooks or package in _LIBRARIES):
            return None
        # tpquant's own hooks ask whether the module that runs is training.
        module = self._copy if package == "tpquant" else self._module
        return hook.function(module, args, *[kwargs] * hook.takes_kwargs, *output)

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module, copy = vars(self._module), vars(self._copy)
        copy.update(_changes(self._seen, module))
        self._seen, before = dict(module), dict(copy)
        output = self._copy.forward(*args, **kwargs)
        module.update(_changes(before, copy))
        return output


def _changes(before: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """Returns the attributes that were set, other than the mode and tpquant's own."""
    changed = (name for name, value in now.items() if name not in before or before[name] is not value)
    return {name: now[name] for name in changed if name not in ("training", ATTRIBUTE)}
