"""Copies a model's modules but not its weights, so that something can be tried out and the model stay as it is."""

import copy
from collections import deque
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

from torch import Tensor, nn

from tpquant._support import torch_private


def copy_with_stand_ins(
    model: nn.Module, weight: Callable[[Tensor], Tensor], other: Callable[[Tensor], Tensor]
) -> nn.Module:
    """In evaluation mode. `weight` gives what stands for each parameter, and `other` for each other tensor."""
    stand_ins: dict[int, Any] = {id(parameter): weight(parameter) for parameter in model.parameters()}
    for module in model.modules():
        for value in (*torch_private.own_buffers(module).values(), *vars(module).values()):
            if isinstance(value, Tensor) and id(value) not in stand_ins:
                stand_ins[id(value)] = other(value)
    twin = copy.deepcopy(model, stand_ins).eval()
    for module in twin.modules():
        for hooks in torch_private.forward_hook_tables(module):
            hooks.update({key: _isolated(own, stand_ins) for key, own in hooks.items() if type(own) is FunctionType})
    return twin


def _isolated(hook: FunctionType, copies: dict[int, Any]) -> FunctionType:
    """A copy of a hook, which records into copies of its containers and tensors. `deepcopy` leaves functions alone."""

    def copied(value: Any) -> Any:
        if id(value) not in copies and isinstance(value, list | dict | set | deque):
            copies[id(value)] = own = copy.copy(value)
            if isinstance(own, dict):
                own.update({key: copied(item) for key, item in own.items()})
        elif id(value) not in copies and isinstance(value, Tensor):
            copies[id(value)] = value.detach().clone()
        return copies.get(id(value), value)

    used = {name: copied(hook.__globals__[name]) for name in hook.__code__.co_names if name in hook.__globals__}
    cells = tuple(
        cell if cell == CellType() else CellType(copied(cell.cell_contents)) for cell in hook.__closure__ or ()
    )
    isolated = FunctionType(
        hook.__code__, hook.__globals__ | used, None, tuple(map(copied, hook.__defaults__ or ())), cells
    )
    isolated.__kwdefaults__ = hook.__kwdefaults__
    return isolated
