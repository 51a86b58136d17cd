"""Notices any change to a model, other than new values in its tensors."""

import operator
from collections import OrderedDict
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from tpquant._support import torch_private
from tpquant._support.origin import package_of
from tpquant.kernels.memory import PLAIN
from tpquant.nn import modules
from tpquant.nn.state import ATTRIBUTE, state_of
from tpquant.tensor import QuantizedTensor

_SCALARS = {type(None), bool, int, float, str}
_TABLES = {dict, OrderedDict, set}
_SKIPPED = {"training", "_modules", ATTRIBUTE}
_BARE = nn.Module()
_OTHER_HOOKS = {name for name in vars(_BARE) if "backward" in name or "state_dict" in name}
State = tuple[list[Any], list[Any]]  # what is compared by identity, and by value


class Snapshot:
    """The state that a recorded step depends on. It holds the objects, so that none can take another's address."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.tensors: list[Tensor] = []  # the plain ones
        self._wrappers: list[Tensor] = []
        self._dicts: list[dict[Any, Any]] = []  # with the next two, all that it has looked into
        self._sequences: list[Any] = []
        self._empty_tables: list[Any] = []
        self._classes: dict[type, nn.Module] = {}  # with a module of each
        self._objects: list[Any] = []  # compared by identity
        self._values: list[Any] = _torch_settings()
        self._visited: set[int] = set()
        with torch_private.without_torch_functions():  # or each look at a quantized weight would call into Python
            self._add_model(model)
            self._first_glance = self._glance()

    def is_current(self) -> bool:
        """Whether the model is as it was. Every step asks, so it walks the model only if a glance shows a change."""
        with torch_private.without_torch_functions():
            if _are_same(self._glance(), self._first_glance):
                return True
        now = Snapshot(self._model)
        if is_same := _are_same((self._objects, self._values), (now._objects, now._values)):
            vars(self).update(vars(now))
        return is_same

    def versions(self) -> list[int]:
        with torch_private.without_torch_functions():
            return [*map(torch_private.version_of, self.tensors), *map(torch_private.version_of, self._wrappers)]

    def _glance(self) -> State:
        """Returns all that the known tables and tensors hold, with no Python for each."""
        objects = [*_global_hooks(), *map(_forward_of, self._classes.values()), *map(type, self._modules)]
        objects += chain.from_iterable(map(dict.values, self._dicts))
        objects += chain.from_iterable(self._sequences)
        objects += map(torch_private.stored_local, self._wrappers)
        values = [*_torch_settings(), any(self._empty_tables), *map(len, self._dicts), *map(len, self._sequences)]
        for describe in (Tensor.data_ptr, Tensor.size, Tensor.stride, operator.attrgetter("dtype")):
            values += map(describe, self.tensors)
        return objects, values

    def _add_model(self, model: nn.Module) -> None:
        self._objects += _global_hooks()
        self._modules = list(model.modules())
        for module in self._modules:
            self._objects += module, type(module)
            if type(module) not in self._classes:
                self._classes[type(module)] = module
                self._objects.append(_forward_of(module))
            attributes = vars(module)
            self._dicts.append(attributes)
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
                if kind in _TABLES and not value:
                    self._empty_tables += [] if name in _OTHER_HOOKS else [value]
                elif name in _SKIPPED:
                    self._dicts += [value] if value is children else []
                elif kind in _SCALARS:
                    self._values += name, value
                else:
                    self._values.append(name)
                    self._add(value)

    def _add(self, value: Any) -> None:
        if type(value) in _SCALARS:
            self._values.append(value)
            return
        self._objects.append(value)
        if isinstance(value, (dict, list, tuple, set)):
            if id(value) not in self._visited:
                self._visited.add(id(value))
                self._dicts.append(value) if isinstance(value, dict) else self._sequences.append(value)
                self._values.append(len(value))
                self._objects += value if isinstance(value, dict) else ()  # its keys
                for item in value.values() if isinstance(value, dict) else value:
                    self._add(item)
        elif isinstance(value, Tensor):
            self._wrappers += [value] if type(value) not in PLAIN else []
            self._add_tensor(torch_private.stored_local(value))
        elif not callable(value) and package_of(value) in ("transformers", "peft"):  # such as a config
            self._add(getattr(value, "__dict__", None))

    def _add_tensor(self, tensor: Tensor) -> None:
        """Setting `.data` keeps a tensor's identity, and may change all else."""
        if isinstance(tensor, QuantizedTensor):
            self._values += tensor.dtype, tensor.format, tensor.grid, tensor.packing
            self._wrappers.append(tensor)
            self._dicts.append(vars(tensor))
            for part in tensor.parts():
                self._add_tensor(part)
        elif type(tensor) in PLAIN and tensor.layout == torch.strided:
            self.tensors.append(tensor)
            self._values += tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _are_same(first: State, second: State) -> bool:
    return first[1] == second[1] and len(first[0]) == len(second[0]) and all(map(operator.is_, first[0], second[0]))


def _global_hooks() -> list[Any]:
    return [hook.function for hook in (*torch_private.forward_pre_hooks(_BARE), *torch_private.forward_hooks(_BARE))]


def _forward_of(module: nn.Module) -> Any:
    # Looking up a wrapped `forward` on its class would make a new object each time.
    return vars(modules.author_of(module))["forward"]


def _torch_settings() -> list[Any]:
    autocast = [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")]
    return [*autocast, torch.get_num_threads(), torch.get_default_dtype(), torch_private.has_custom_modes()]
