"""Notices any change to a model, other than new values in its tensors."""

import operator
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from tpquant._support import torch_private
from tpquant._support.origin import package_of
from tpquant.nn import modules
from tpquant.nn.state import ATTRIBUTE, state_of
from tpquant.tensor import QuantizedTensor

_SCALARS = {type(None), bool, int, float, str}
_TABLES = {dict, OrderedDict, set}
_SKIPPED = {"training", "_modules", ATTRIBUTE}


class Snapshot:
    """The state that a recorded step depends on. It holds the objects, so that none can take another's address."""

    def __init__(self, model: nn.Module) -> None:
        self._objects: list[Any] = []  # compared by identity
        self._values: list[Any] = _torch_settings()
        self._visited: set[int] = set()
        with torch_private.without_torch_functions():  # or each look at a quantized weight would call into Python
            self._add_model(model)

    def _add_model(self, model: nn.Module) -> None:
        for hook in (*torch_private.forward_pre_hooks(model), *torch_private.forward_hooks(model)):
            self._objects.append(hook.function)  # the global ones are among them
        classes = set()
        for module in model.modules():
            self._objects += module, type(module)
            if type(module) not in classes:
                classes.add(type(module))
                # Looking up a wrapped `forward` on its class would make a new object each time.
                self._objects.append(vars(modules.author_of(module))["forward"])
            attributes = vars(module)
            if ATTRIBUTE in attributes:
                state = state_of(module)  # its other fields are caches and records, which no step depends on
                self._objects += (
                    state.op_mode,
                    state.site,
                    state.patched_forward,
                    state.forward,
                    state.linear_fn,
                    state.kv_dtype,
                    state.watch,
                )
            children = attributes["_modules"]  # the loop comes to their attributes later
            self._objects += *children, *children.values()
            # Most of a module's attributes are empty tables of hooks.
            for name, value in attributes.items():
                kind = type(value)
                if (kind in _TABLES and not value) or name in _SKIPPED:
                    continue
                if kind in _SCALARS:
                    self._values += name, value
                else:
                    self._values.append(name)
                    self._add(value)

    def matches(self, other: "Snapshot") -> bool:
        return (
            self._values == other._values
            and len(self._objects) == len(other._objects)
            and all(map(operator.is_, self._objects, other._objects))
        )

    def _add(self, value: Any) -> None:
        if type(value) in _SCALARS:
            self._values.append(value)
            return
        self._objects.append(value)
        if isinstance(value, (dict, list, tuple, set)):
            if value and id(value) not in self._visited:
                self._visited.add(id(value))
                self._values.append(len(value))
                self._objects += value if isinstance(value, dict) else ()  # its keys
                for item in value.values() if isinstance(value, dict) else value:
                    self._add(item)
        elif isinstance(value, Tensor):
            self._add_tensor(torch_private.stored_local(value))
        elif not callable(value) and package_of(value) in ("transformers", "peft"):  # such as a config
            self._add(getattr(value, "__dict__", None))

    def _add_tensor(self, tensor: Tensor) -> None:
        """Setting `.data` keeps a tensor's identity, and may change all else."""
        if isinstance(tensor, QuantizedTensor):
            self._values += tensor.dtype, tensor.format, tensor.grid, tensor.packing
            for part in tensor.parts():
                self._add_tensor(part)
        elif type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided:
            self._values += tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _torch_settings() -> list[Any]:
    autocast = [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")]
    return [*autocast, torch.get_num_threads(), torch.get_default_dtype(), torch_private.has_custom_modes()]
