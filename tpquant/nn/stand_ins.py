"""Copies a model's modules but not its weights, so that something can be tried out and the model stay as it is."""

import copy
from collections import deque
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

from torch import Tensor, nn

from tpquant._support import torch_private
from tpquant.nn import modules, state


def copy_with_stand_ins(
    model: nn.Module,
    weight: Callable[[Tensor], Tensor],
    other: Callable[[Tensor], Tensor],
    copies: dict[int, Any] | None = None,
) -> nn.Module:
    """Returns a copy in evaluation mode, with `weight(x)` for each parameter and `other(x)` for each other tensor.

    `copies` is the memo of `deepcopy`. A module whose id is in it at the start is replaced, with all inside it.
    """
    copies, originals = {} if copies is None else copies, dict[int, nn.Module]()
    for module in (found := [model]):
        if id(module) not in copies and id(module) not in originals:
            originals[id(module)] = module
            found += module.children()
    for module in originals.values():
        fresh = (x for x in module.parameters(recurse=False) if id(x) not in copies)
        copies |= {id(x): modules.with_attributes_of(x, weight(x)) for x in fresh}
    for module in originals.values():
        for value in (*torch_private.own_buffers(module).values(), *vars(module).values()):
            if isinstance(value, Tensor) and id(value) not in copies:
                copies[id(value)] = other(value)
    copied = copy.deepcopy(model, copies)
    for module in copied.modules():
        if id(module) in originals:
            raise TypeError(f"a {type(module).__name__} cannot be copied, since its __deepcopy__ returns itself")
        for hooks in torch_private.forward_hook_tables(module):
            hooks.update({key: _isolated(hook, copies) for key, hook in hooks.items() if type(hook) is FunctionType})
    return copied.eval()


def release(copied: nn.Module) -> None:
    """Takes a copy apart, since its hooks and styles make reference cycles that would keep its tensors alive."""
    for module in copied.modules():
        vars(module).pop("forward", None)
        vars(module).pop(state.ATTRIBUTE, None)
        torch_private.own_parameters(module).clear()
        torch_private.own_buffers(module).clear()
        for hooks in torch_private.forward_hook_tables(module):
            hooks.clear()


def _isolated(hook: FunctionType, copies: dict[int, Any]) -> FunctionType:
    """Returns a copy of a hook that records into copies of its containers and tensors. `deepcopy` skips functions."""
    used = {
        name: _copied(hook.__globals__[name], copies) for name in hook.__code__.co_names if name in hook.__globals__
    }
    cells = tuple(
        cell if cell == CellType() else CellType(_copied(cell.cell_contents, copies)) for cell in hook.__closure__ or ()
    )
    defaults = tuple(_copied(value, copies) for value in hook.__defaults__ or ())
    isolated = FunctionType(hook.__code__, hook.__globals__ | used, None, defaults, cells)
    isolated.__kwdefaults__ = hook.__kwdefaults__
    return isolated


def _copied(value: Any, copies: dict[int, Any]) -> Any:
    if id(value) not in copies and isinstance(value, list | dict | set | deque):
        copies[id(value)] = container = copy.copy(value)
        if isinstance(container, dict):
            container.update({key: _copied(item, copies) for key, item in container.items()})
    elif id(value) not in copies and isinstance(value, Tensor):
        copies[id(value)] = value.detach().clone()
    return copies.get(id(value), value)
